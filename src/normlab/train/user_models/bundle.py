"""A snapshot of a target's code, pickle or config, from which any process can build it.

Every run of a command then trains the same code, even if its file is edited meanwhile. A config is
read within limits that keep a mistake from hanging the machine.
"""

import ast
import base64
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import io
import json
import marshal
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cloudpickle

from normlab.core.errors import GATED, InputError, describe_exception, is_gated
from normlab.core.paths import is_library, user_path
from normlab.core.records import Record
from normlab.core.store.files import digest, writing
from normlab.core.task import is_built
from normlab.train.data.decoding import identify
from normlab.train.data.labelled import LabelledTable

LARGEST_CONFIG = 10_000_000  # characters; one with 21,000 class names has 2 million
DEEPEST_NESTING = 32
MOST_LAYERS = 2048  # or experts. Each is built as Python objects, even where it has no weights.
_CHECK_NAME = "Check the name and the network; a model of your own is written file.py:name."
_COUNT_OF_MODULES = re.compile(r"(^|[._])(layers?|blocks|depths?|experts)$")
_BOOKKEEPING = ("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl")
# A pickle names the modules that it refers to. Hashing their released names keeps runs' names.
_RELEASED_MODULES = {
    "normlab.core.errors": "normlab.errors",
    "normlab.core.task": "normlab.task",
    "normlab.model.placements.rules": "normlab.placements.rules",
    __name__: "normlab.user_models.pickling",
}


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
    home, colon, name = target.rpartition(":")
    if not (colon and name.replace(".", "_").isidentifier()) or Path(target).exists():
        path = str(user_path(target).resolve()) if user_path(target).exists() else target
        text, trust = _hub_config(target), trust_remote_code
        return Bundle(target=target, kind="hub", content=text, path=path, trust_remote_code=trust)
    folders = [str(Path.cwd())]  # where imports look first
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


def _sources(names: Iterable[str], folders: list[str]) -> dict[str, Source]:
    return {name: _read(file) for name, file in own_modules(names, folders).items()}


def _read(file: Path) -> Source:
    try:
        text = importlib.util.decode_source(content := file.read_bytes())
        checksum = hashlib.sha256(content).hexdigest()
        return Source(path=str(file.resolve()), text=text, sha256=checksum)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except (SyntaxError, UnicodeError) as error:
        raise InputError(f"{file} is not UTF-8. Save it as UTF-8.") from error


def _with_path(folders: list[str]) -> list[str]:
    own = [str(Path(entry).absolute()) for entry in sys.path]
    return folders + [entry for entry in own if not is_library(entry)]


def _config_path(target: str) -> Path:
    """A config's file, downloaded if need be. The hub is never asked for a mistaken path."""
    path = user_path(target)
    suffix = path.suffix.lower()
    if suffix == ".py":
        raise InputError(f"Name the function in {target} that builds the model: {target}:NAME.")
    if path.is_dir() and not (path / "config.json").is_file():
        raise InputError(f"{target} has no config.json. Name a Hugging Face model's folder.")
    if path.is_file() and suffix != ".json":
        raise InputError(f"{target} is no config.json. Load weights in a factory: file.py:name.")
    if path.exists():
        return path / "config.json" if path.is_dir() else path
    if suffix == ".json" or target.startswith((".", "/", "~")) or target.count("/") > 1:
        raise InputError(f"{target} does not exist. Check the path.")
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(target, "config.json"))
    except Exception as error:
        raise refusal(target, "read the config of", error) from error


def _hub_config(target: str) -> str:
    with identify(_config_path(target)).open() as file:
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


def write_bundle(bundle: Bundle, folder: Path) -> str:
    """Save a bundle in `folder`, and return the name of its file."""
    name = f"{digest(bundle.model_dump())[:20]}.json"
    with writing(folder / name):
        (folder / name).write_text(json.dumps(bundle.model_dump()), encoding="ascii")
    return name


def read_bundle(path: Path) -> Bundle:
    return Bundle.model_validate(json.loads(path.read_bytes()))


def refusal(name: str, action: str, error: Exception, remedy: str = _CHECK_NAME) -> InputError:
    """Explain an error from Hugging Face's libraries."""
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
    return InputError(f"Cannot {action} {name}. {cause} {remedy}")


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


def own_modules(names: Iterable[str], folders: Sequence[str] = ()) -> dict[str, Path]:
    """The files of those modules and packages that are the user's own, and of all they import.

    `folders` are searched before `sys.path`. Nothing is imported.
    """
    files: dict[str, Path] = {}
    waiting, seen = set(names), set()
    while waiting:
        seen.add(name := waiting.pop())
        for module, file in _files_of(name, folders):
            files[module] = file
            waiting |= imported_names(file.read_bytes()) - seen
    return dict(sorted(files.items()))


@functools.lru_cache(maxsize=4096)  # every target and part of a study may import one package
def imported_names(source: str | bytes) -> frozenset[str]:
    """The top-level modules that `source` names in an import."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # running it reports the fault
        return frozenset()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [n.module for n in nodes if isinstance(n, ast.ImportFrom) and n.module and not n.level]
    return frozenset(name.partition(".")[0] for name in names)


def _files_of(name: str, folders: Sequence[str]) -> Iterator[tuple[str, Path]]:
    if not name.isidentifier() or name == "__main__":
        return
    spec = importlib.machinery.PathFinder.find_spec(name, [*folders, *sys.path])
    if spec is None and name not in sys.stdlib_module_names:
        try:
            spec = importlib.util.find_spec(name)  # an editable install has a finder of its own
        except (ImportError, ValueError):
            return
    if spec is None:
        return
    if spec.submodule_search_locations is None:
        if spec.origin and spec.origin.endswith(".py") and not is_library(spec.origin):
            yield name, Path(spec.origin)
        return
    for folder in map(Path, spec.submodule_search_locations):
        for file in () if is_library(str(folder)) else folder.rglob("*.py"):
            parts = [name, *file.relative_to(folder).with_suffix("").parts]
            if all(part.isidentifier() for part in parts) and not is_library(str(file)):
                yield ".".join(parts).removesuffix(".__init__"), file


class Pickled(NamedTuple):
    content: bytes
    id: str
    imports: set[str]  # the top-level modules that it refers to
    is_whole: bool  # else the user's modules are imported afresh from their files


def pickle_object(target: object) -> Pickled:
    """Pickle the user's modules by value, to keep whatever a notebook has changed in them."""
    with contextlib.suppress(Exception):
        return _pickled(target, _is_own_module)
    try:
        return _pickled(target, _is_unimportable)
    except Exception as error:
        raise InputError(
            f"The model or task cannot be sent to a worker. {describe_exception(error)}. Create "
            "open files, locks and generators inside its functions, or name a file.py:factory."
        ) from error


def tensors_sha256(tensors: Iterable[Any]) -> str:
    content = hashlib.sha256()
    for tensor in tensors:
        flat = tensor.detach().cpu().reshape(-1).clone()
        content.update(bytes(flat.view(sys.modules["torch"].uint8).numpy()))
    return content.hexdigest()


def _pickled(target: object, is_by_value: Callable[[str], bool]) -> Pickled:
    whole: dict[str, types.ModuleType] = {}
    with contextlib.ExitStack() as registered:
        while True:
            hasher = _Hasher(whole)
            hasher.dump(target)
            if not (more := [name for name in hasher.modules - {*whole} if is_by_value(name)]):
                break
            for name in more:
                whole[name] = sys.modules[name]
                cloudpickle.register_pickle_by_value(whole[name])
                registered.callback(cloudpickle.unregister_pickle_by_value, whole[name])
        _Pickler(content := io.BytesIO()).dump(target)
    imports = {name.partition(".")[0] for name in hasher.modules if not _is_unimportable(name)}
    return Pickled(
        content.getvalue(), hasher.hash.hexdigest(), imports, is_by_value is _is_own_module
    )


def _is_own_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name != "__main__" and file.endswith(".py") and not is_library(file)


def _is_unimportable(name: str) -> bool:
    """Whether a module is the user's, and was loaded from where no import would find it."""
    return _is_own_module(name) and name not in dict(_files_of(name.partition(".")[0], []))


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, types.CodeType):  # cloudpickle would drop the file that errors name
            return marshal.loads, (marshal.dumps(item),)
        if isinstance(item, functools._lru_cache_wrapper):  # it would be pickled by name
            home = item.__module__
            if home == "__main__" or home in cloudpickle.list_registry_pickle_by_value():
                return _cached, (item.__wrapped__, item.cache_parameters())
        return super().reducer_override(item)


class _Hasher(_Pickler):
    """Hashes a pickle, less what changes between processes: addresses, ids and cell numbers."""

    def __init__(self, whole: dict[str, types.ModuleType]) -> None:
        self.hash = hashlib.sha256()
        self.modules: set[str] = set()
        self._whole = {*whole, "__main__"}
        self._classes: set[type] = set()
        super().__init__(types.SimpleNamespace(write=self.hash.update))

    def persistent_id(self, item: Any) -> Any:
        if type(item) is str:  # pickle would record whether two equal strings are one object
            text = _RELEASED_MODULES.get(item, item).encode(errors="replace")
            return int.from_bytes(hashlib.sha256(text).digest())
        if isinstance(item, types.ModuleType):
            self.modules.add(item.__name__)
        elif isinstance(item, type | types.FunctionType | functools._lru_cache_wrapper):
            self.modules.add(str(item.__module__))
        if isinstance(item, types.CodeType):
            return item.co_code, item.co_consts, item.co_names, item.co_varnames
        if type(item) in (set, frozenset):
            return sorted(item, key=repr)
        if isinstance(item, type) and (
            item.__module__ in self._whole or "<locals>" in item.__qualname__
        ):
            return self._class_content(item)
        torch = sys.modules.get("torch")
        if torch and isinstance(item, torch.Tensor) and item.layout == torch.strided:
            return str(item.dtype), tuple(item.shape), bytes.fromhex(tensors_sha256([item]))
        return None

    def _class_content(self, kind: type) -> Any:
        if kind in self._classes:
            return [kind.__qualname__]
        self._classes.add(kind)
        members = [pair for pair in vars(kind).items() if pair[0] not in _BOOKKEEPING]
        return [kind.__qualname__, kind.__bases__, members]
