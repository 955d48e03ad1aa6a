"""Studies as TOML text: the record of one that ran, and a commented one to start from."""

import json
import os
import textwrap
from collections.abc import Mapping
from typing import Any

from normlab.core.spec import ARGS, CONSTANTS, KEYS, PART_KEYS, SECTIONS
from normlab.studies.design.grid import SEARCHES, Study
from normlab.train.settings import choices


def toml_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key} = {toml_value(item)}' for key, item in value.items())}}}"
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")


def to_toml(study: Study, commented: bool = False) -> str:
    """With `commented`, every key is listed with its meaning, and unset ones are commented out."""
    counted = study.seeds == tuple(range(len(study.seeds)))
    lines = [f"title = {toml_value(study.title)}"] if study.title else []
    lines.append(f"seeds = {toml_value(len(study.seeds) if counted else study.seeds)}")
    for section in SECTIONS:
        keys = [key for key in KEYS if key.startswith(f"{section}.")]
        body = [
            line
            for key in keys
            if commented or key in study.fixed
            for line in _key_lines(study, key, commented)
        ]
        if section == "model":
            args = {
                key: value
                for key, value in study.fixed.items()
                if key.startswith((ARGS, CONSTANTS))
            }
            body += [f"{k.removeprefix('model.')} = {toml_value(v)}" for k, v in args.items()]
        lines += ["", f"[{section}]", *body] if body else []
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
    field = KEYS[key]
    line = f"{key.partition('.')[2]} = {toml_value(study.fixed.get(key, field.default))}"
    if not commented:
        return [line]
    meaning = str(field.description) + (f": {', '.join(choices(key))}" if choices(key) else "")
    meaning += ", or file.py:name" * (key in PART_KEYS[1:])
    meaning += " (varied below)" * (key in study.vary)
    line = line if key in study.fixed else f"# {line}"
    return textwrap.wrap(f"{line:<26} # {meaning}", 100, subsequent_indent=" " * 27 + "# ")
