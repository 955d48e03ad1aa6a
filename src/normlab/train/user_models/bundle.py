"""A snapshot of a target's code or config, from which any process can build it.

Every run of a command then trains the same code, even if its file is edited meanwhile. A config is
read within limits that keep a mistake from hanging the machine.
"""

import base64
import importlib.util
import json
import re
import sys
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from normlab.core.errors import GATED, InputError, describe_exception, is_gated
from normlab.core.paths import is_library, user_path
from normlab.core.records import Record
from normlab.core.store.files import digest, writing
from normlab.core.task import is_built
from normlab.train.data.decoding import identify
from normlab.train.data.labelled import LabelledTable
from normlab.train.user_models.pickling import imported_names, own_modules, pickle_object

LARGEST_CONFIG = 10_000_000  # characters; one with 21,000 class names has 2 million
DEEPEST_NESTING = 32
MOST_LAYERS = 2048  # or experts. Each is built as Python objects, even where it has no weights.
_COUNT_OF_MODULES = re.compile(r"(^|[._])(layers?|blocks|depths?|experts)$")


class Source(Record):
    path: str
    text: str
    sha256: str  # of the file's bytes


class Bundle(Record):
    target: str
    kind: Literal["file", "module", "hub", "object"]
    content: str = ""  # the file's source, the config's JSON, or a pickle in base 64
    content_id: str = ""  # in place of a pickle, whose bytes differ from one process to the next
    path: str = ""
    modules: dict[str, Source] = {}  # the user's own modules that it imports
    folders: list[str] = []  # for imports that no `import` statement shows
    trust_remote_code: bool = False
    notes: list[str] = []
    table: LabelledTable | None = None  # to fine-tune on

    @property
    def home(self) -> str:
        """The file or module before the colon."""
        return self.target.rpartition(":")[0] or self.target

    @property
    def id(self) -> str:
        """A hash of the code, which does not depend on where it is kept."""
        name = {"file": self.target.rpartition(":")[2], "module": self.target}.get(self.kind)
        texts = {module: source.text for module, source in self.modules.items()}
        tables = [self.table.model_dump()] if self.table else []
        return digest([self.kind, name, self.content_id or self.content, texts, *tables])[:20]


def resolve_target(
    target: str, objects: Mapping[str, object] | None = None, trust_remote_code: bool = False
) -> Bundle:
    """Bundle what a target names. `objects` holds Python targets under their labels."""
    if objects and target in objects:
        return _bundle_object(target, objects[target])
    if target.startswith("<"):
        raise InputError(f"{target} stands for a Python object. Repeat its study from Python.")
    if not _names_a_factory(target):
        _check_hub_path(target)
        path = str(user_path(target).resolve()) if user_path(target).exists() else target
        text, trust = _hub_config(target), trust_remote_code
        return Bundle(target=target, kind="hub", content=text, path=path, trust_remote_code=trust)
    home, folders = target.rpartition(":")[0], [str(Path.cwd())]  # where imports look first
    if not home.endswith(".py"):
        modules = _sources({home.partition(".")[0]}, folders)
        return Bundle(target=target, kind="module", modules=modules, folders=_with_path(folders))
    if not user_path(home).is_file():
        raise InputError(f"{home} does not exist. Check the path.")
    folders.insert(0, str(user_path(home).resolve().parent))
    source = _read(user_path(home))
    return Bundle(
        target=target,
        kind="file",
        content=source.text,
        path=source.path,
        modules=_sources(imported_names(source.text), folders),
        folders=_with_path(folders),
    )


def _bundle_object(label: str, target: object) -> Bundle:
    if is_built(target):
        raise InputError(
            "Every trial starts from fresh weights, so pass a function that builds the model, "
            f"such as `lambda: {type(target).__name__}(...)`, and not the model itself."
        )
    pickled = pickle_object(target)
    reimported = (
        f"The modules behind {label} could not be sent as they are, so each run imports them from "
        "their files. Any change made to them since their import does not count."
    )
    return Bundle(
        target=label,
        kind="object",
        content=base64.b64encode(pickled.content).decode(),
        content_id=pickled.id,
        modules=_sources(pickled.imports, []),
        folders=_with_path([]),
        notes=[] if pickled.is_whole else [reimported],
    )


def _sources(names: set[str], folders: list[str]) -> dict[str, Source]:
    return {name: _read(file) for name, file in own_modules(names, folders).items()}


def _read(file: Path) -> Source:
    try:
        text = importlib.util.decode_source(content := file.read_bytes())
        return Source(path=str(file.resolve()), text=text, sha256=sha256(content).hexdigest())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except (SyntaxError, UnicodeError) as error:
        raise InputError(f"{file} is not UTF-8. Save it as UTF-8.") from error


def _with_path(folders: list[str]) -> list[str]:
    own = [str(Path(entry).absolute()) for entry in sys.path]
    return folders + [entry for entry in own if not is_library(entry)]


def _hub_config(target: str) -> str:
    path = user_path(target)
    if not path.exists():
        path = _download_config(target)
    with identify(path / "config.json" if path.is_dir() else path).open() as file:
        text = file.read(LARGEST_CONFIG + 1)
    if len(text) > LARGEST_CONFIG:
        raise InputError(f"{target} is too large: the limit for a config is 10 MB.")
    try:
        config = json.loads(text)
    except RecursionError:
        raise _too_deep(target) from None
    except ValueError as error:
        raise InputError(f"{target} is not valid JSON: {error}.") from None
    check_limits(config, target)
    if not isinstance(config, dict) or not config.keys() & {"model_type", "auto_map"}:
        raise InputError(f'{target} has no "model_type", so it is no Hugging Face config.')
    return json.dumps(config, sort_keys=True)


def most_positions(bundle: Bundle) -> int | None:
    """The longest sequence that a Hugging Face model takes, if its config states one."""
    config = json.loads(bundle.content) if bundle.kind == "hub" else {}
    most = config.get("max_position_embeddings", config.get("n_positions"))
    return most if isinstance(most, int) and most > 1 else None


def _download_config(name: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except Exception as error:
        raise refusal(name, "read the config of", error) from error


def write_bundle(bundle: Bundle, folder: Path) -> str:
    """Save a bundle in `folder`, and return the name of its file."""
    name = f"{digest(bundle.model_dump())[:20]}.json"
    with writing(folder / name):
        (folder / name).write_text(json.dumps(bundle.model_dump()), encoding="ascii")
    return name


def read_bundle(path: Path) -> Bundle:
    return Bundle.model_validate(json.loads(path.read_bytes()))


def _names_a_factory(target: str) -> bool:
    _, colon, name = target.rpartition(":")
    return bool(colon) and name.replace(".", "_").isidentifier() and not Path(target).exists()


def _check_hub_path(target: str) -> None:
    """Say what is wrong with a path, rather than ask the hub for it."""
    path = user_path(target)
    suffix = path.suffix.lower()
    if suffix == ".py":
        raise InputError(f"Name the function in {target} that builds the model: {target}:NAME.")
    if path.is_dir() and not (path / "config.json").is_file():
        raise InputError(f"{target} has no config.json. Name a Hugging Face model's folder.")
    is_path = suffix == ".json" or target.startswith((".", "/", "~")) or target.count("/") > 1
    if is_path and not path.exists():
        raise InputError(f"{target} does not exist. Check the path.")
    if path.is_file() and suffix != ".json":
        raise InputError(
            f"{target} is no config.json. For saved weights, write a factory: file.py:name."
        )


def refusal(name: str, action: str, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        return InputError(
            f"{name} needs its own code, which would run on this machine. If you trust it, pass "
            "--trust-remote-code."
        )
    if "Validation error for" in str(error):
        return InputError(f"Correct the config of {name}. {' '.join(str(error).split())[:400]}")
    if is_gated(error):
        return InputError(f"{name} {GATED}")
    cause = describe_exception(error).partition("\n")[0][:400]
    return InputError(
        f"Cannot {action} {name}. {cause} Check the name and the network; a model of your own is "
        "written file.py:name."
    )


def check_limits(value: Any, target: str, name: str = "", depth: int = 0) -> None:
    if depth > DEEPEST_NESTING:
        raise _too_deep(target)
    if isinstance(value, dict):
        for key, item in value.items() if name != "label2id" else ():
            check_limits(item, target, key, depth + 1)
    elif isinstance(value, list):
        for item in value:
            check_limits(item, target, name, depth + 1)
    elif isinstance(value, int) and value > MOST_LAYERS and _COUNT_OF_MODULES.search(name):
        raise InputError(f"{target} has {name} = {value:,}, and the limit is {MOST_LAYERS:,}.")


def _too_deep(target: str) -> InputError:
    return InputError(f"{target} is nested too deeply: the limit is {DEEPEST_NESTING} levels.")
