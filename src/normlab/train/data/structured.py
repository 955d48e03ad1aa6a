"""Rows of JSON Lines, JSON and Parquet files."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from normlab.core.errors import InputError
from normlab.train.data.columns import Row
from normlab.train.data.decoding import TextFile

_LARGEST_JSON = 100_000_000  # characters; unlike JSON Lines, it cannot be read as a stream
_SAID = ("content", "value", "text", "parts")  # the keys of OpenAI's, ShareGPT's and Gemini's chats


def json_lines_rows(file: TextFile) -> Iterator[Row]:
    with file.open() as text:
        for number, line in enumerate(text, start=1):
            if not line.strip():
                continue
            try:
                value = json.loads(line.lstrip("\ufeff"))
            except (ValueError, RecursionError) as error:
                remedy = "Fix or remove it" if line.endswith("\n") else "The file looks truncated"
                if number == 1 and line.lstrip().startswith("["):
                    remedy = "If the whole file is one JSON list, end its name with .json"
                cause = getattr(error, "msg", error)
                raise InputError(
                    f"{file.path}, line {number}: not valid JSON ({cause}). {remedy}."
                ) from error
            yield _row(file.path, f"line {number}", value)


def json_rows(file: TextFile) -> Iterator[Row] | None:
    """The rows of a .json file that holds a list or JSON Lines; None for any other."""
    with file.open() as text:
        content = text.read(_LARGEST_JSON + 1).lstrip()
    first_line, _, rest = content.partition("\n")
    if first_line.startswith("{") and first_line.rstrip().endswith("}") and rest.strip():
        return json_lines_rows(file)
    if not content.startswith("["):
        return None
    if len(content) > _LARGEST_JSON:
        raise InputError(f"{file.path} is a JSON list of over 100 MB. Save it as JSON Lines.")
    try:
        items = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file.path} is not valid JSON, or is truncated: {error}.") from error
    return (_row(file.path, f"item {number}", item) for number, item in enumerate(items, start=1))


def parquet_rows(path: Path) -> Iterator[Row]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise InputError(
            f"Reading {path} needs normlab's `parquet` extra. Add it with: pip install pyarrow"
        ) from error
    try:
        with parquet.ParquetFile(path) as table:
            batches = (batch.to_pylist() for batch in table.iter_batches(batch_size=256))
            for number, value in enumerate(itertools.chain.from_iterable(batches), start=1):
                yield _row(path, f"row {number}", value)
    except (ArrowException, OSError) as error:
        raise InputError(f"{path} is truncated, or is not Parquet: {error}") from error


def _row(path: Path, place: str, value: Any) -> Row:
    if isinstance(value, str):
        return place, {"text": value}
    if turns := _conversation(value):
        return place, {"messages": turns}
    if not isinstance(value, dict):
        raise InputError(
            f'{path}, {place}: expected an object such as {{"text": "..."}}, '
            f"not {type(value).__name__}."
        )
    return place, dict(_flattened(value))


def _flattened(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, item in value.items():
        if isinstance(item, dict) and item:
            yield from _flattened(item, f"{prefix}{name}.")
        else:
            turns = _conversation(item)
            yield prefix + name, item if turns is None else turns


def _conversation(turns: Any) -> str | None:
    """What the turns of a chat say, one to a line; None for any other value."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return None
    if turns and not any(key in turn for turn in turns for key in _SAID):
        return None
    said = (next(filter(None, map(turn.get, _SAID)), "") for turn in turns)
    # A turn may have parts, such as text and pictures; a call of a tool says nothing.
    texts = (each if isinstance(each, str) else _conversation(each) for each in said)
    return "\n".join(filter(None, texts))
