"""Studies to and from TOML text, and changes to them from the command line."""

import json
import os
import textwrap
import tomllib
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from normlab.core.errors import InputError, suggest
from normlab.core.paths import python_file, user_path
from normlab.core.spec import ARGS, CONSTANTS, KEYS, PART_KEYS, SECTIONS, TARGET
from normlab.studies.design.grid import SEARCHES, Study
from normlab.train.data.decoding import identify
from normlab.train.data.reading import CORPORA
from normlab.train.settings import choices, flatten

LARGEST_FILE = 1_000_000  # bytes
_BUNDLED = Path(__file__).parents[1] / "bundled"
_TEXT_KEYS = ("title", "data.source", "data.validation", "data.field", "model.target")
# The keys that may hold a path, each with the words that are none.
_PATH_KEYS: dict[str, Container[str]] = {
    "data.source": CORPORA,
    "data.validation": CORPORA,
    TARGET: (),
    "data.tokenizer": ("bpe", "bytes"),
}


def bundled_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUNDLED.glob("*.toml"), key=lambda p: p.stem)}


def load_study(reference: str | os.PathLike[str]) -> Study:
    """A bundled study by name, or a TOML file."""
    bundled = bundled_studies()
    path = user_path(reference)
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file can raise)
        path = bundled.get(str(reference), path)
    try:
        size = path.stat().st_size if path.is_file() else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if size is None:
        raise InputError(
            f"The study {reference} does not exist: it is no file, and no bundled study. "
            f"{suggest(path.stem, bundled)}"
        )
    if size > LARGEST_FILE:
        raise InputError(
            f"{path} has {size:,} bytes, and the limit for a study file is {LARGEST_FILE:,}. "
            "If it is a text to train on, pass it with --data."
        )
    with identify(path).open() as file:
        text = file.read(LARGEST_FILE)
    try:
        return study_from_table(path.stem, tomllib.loads(text), path.parent)
    except tomllib.TOMLDecodeError as error:
        cause = str(error).replace("end of document", f"line {len(text.splitlines())}, the end")
        raise InputError(f"{path} is not valid TOML: {cause}.{_toml_hint(cause)}") from None
    except RecursionError:
        raise InputError(f"{path} nests its lists or tables too deeply.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def study_from_table(name: str, table: Mapping[str, Any], folder: Path = Path()) -> Study:
    """A study from what a TOML file would hold. Its paths are relative to `folder`."""
    varied = table.get("vary", {})
    if not isinstance(varied, Mapping):
        raise InputError("vary must be a table, such as [vary] and then train.warmup = [0, 100].")
    fixed = dict(flatten({key: value for key, value in table.items() if key != "vary"}))
    vary = dict(flatten(varied))
    for key, value in fixed.items():
        if isinstance(value, list) and key not in ("seeds", "why.candidates"):
            raise InputError(f"{key} is a list. To vary it, put `{key} = {value}` under [vary].")
    for key, value in vary.items():
        if not isinstance(value, list | tuple):
            raise InputError(f"Under [vary], {key} needs a list, such as [{toml_value(value)}].")
    study = Study(name, overridden=tuple(key for key in fixed if key in vary))
    for changes in (fixed, vary):
        study = study.changed({key: _anchored(key, v, folder) for key, v in changes.items()})
    return study


def parse_assignment(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is TOML, a bare word, or a list of bare words."""
    key, equals, written = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise InputError(f"--set {text}: write KEY=VALUE, such as --set train.lr=1e-3.")
    value = _parse_value(written)
    return key, written if key in _TEXT_KEYS and not isinstance(value, str | list) else value


def _parse_value(written: str) -> Any:
    try:
        return tomllib.loads(f"value = {written}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        if written.startswith("[") and written.endswith("]") and "[" not in written[1:]:
            return [_parse_value(item.strip()) for item in written[1:-1].split(",") if item.strip()]
        return written


def _anchored(key: str, value: Any, folder: Path) -> Any:
    """A path as seen from the study file, so that the study runs from any folder."""
    if isinstance(value, list):
        return [_anchored(key, item, folder) for item in value]
    if isinstance(value, Mapping):
        return {name: _anchored(name, item, folder) for name, item in flatten(value)}
    if not isinstance(value, str) or not value or value.startswith("~"):
        return value
    file = python_file(value) or "" if key in (TARGET, *PART_KEYS) else ""
    if key in _PATH_KEYS and value not in _PATH_KEYS[key]:
        file = file or value
    # A path that only exists from the working folder is left as it is.
    found = file and os.path.exists(folder / file)  # noqa: PTH110 (Path.exists can raise)
    return str(folder / file) + value.removeprefix(file) if found else value


def _toml_hint(cause: str) -> str:
    if "Invalid value" in cause:
        return ' Words need straight double quotes, as in "post", and a switch is true or false.'
    if "Unescaped" in cause or "hex value" in cause:
        return " Write a Windows path in single quotes, or with forward slashes."
    return ""


def toml_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key} = {toml_value(item)}' for key, item in value.items())}}}"
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")


def to_toml(study: Study, commented: bool = False) -> str:
    """The study as a file. With `commented`, every key is listed with its meaning."""
    counted = study.seeds == tuple(range(len(study.seeds)))
    lines = [f"title = {toml_value(study.title)}"] if study.title else []
    lines.append(f"seeds = {toml_value(len(study.seeds) if counted else study.seeds)}")
    listed = [key for key in KEYS if commented or key in study.fixed]
    listed += [key for key in study.fixed if key.startswith((ARGS, CONSTANTS))]
    for section in SECTIONS:
        keys = [key for key in listed if key.startswith(f"{section}.")]
        lines += ["", f"[{section}]"] if keys else []
        lines += [line for key in keys for line in _key_lines(study, key, commented)]
    if study.vary:
        lines += ["", "[vary]"]
        lines += ["# Every combination runs with every seed."] if commented else []
        lines += [f"{key} = {toml_value(levels)}" for key, levels in study.vary.items()]
    if study.search or commented:
        lines += ["", "[search]"]
        for key, meaning in SEARCHES.items():
            line = f"{key.partition('.')[2]} = {toml_value(key in study.search)}"
            line = line if key in study.search else f"# {line}"
            lines += [f"{line:<26} # {meaning}"] if commented else [line] * (key in study.search)
    if study.candidates:
        lines += ["", "[why]", f"candidates = {toml_value(study.candidates)}"]
    return "\n".join(lines) + "\n"


def _key_lines(study: Study, key: str, commented: bool) -> list[str]:
    value = study.fixed[key] if key in study.fixed else KEYS[key].default
    line = f"{key.partition('.')[2]} = {toml_value(value)}"
    if not commented or key not in KEYS:
        return [line]
    meaning = ": ".join(filter(None, [KEYS[key].description, ", ".join(choices(key))]))
    meaning += ", or file.py:name" * (key in PART_KEYS[1:])
    meaning += " (varied below)" * (key in study.vary)
    line = line if key in study.fixed else f"# {line}"
    return textwrap.wrap(f"{line:<26} # {meaning}", 100, subsequent_indent=" " * 27 + "# ")
