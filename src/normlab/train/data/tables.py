"""The rows of JSON Lines, JSON and Parquet files, and the text column in rows of any format."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from normlab.core.errors import InputError
from normlab.core.text import count
from normlab.train.data.decoding import NoTextError, TextFile, clean

# A row and where it is, such as "line 7".
Row = tuple[str, Mapping[str, Any]]

_ROWS_TO_GUESS_FROM = 1000
_SHORTEST_PROSE = 20  # mean characters; labels, names and dates are shorter
# The columns of plain, chat and instruction data. Those between the ends may be missing.
_USUAL_SHAPES = (
    ("text",),
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "input", "context", "output"),
    ("instruction", "input", "context", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
)
_LARGEST_JSON = 100_000_000  # characters; unlike JSON Lines, it cannot be read as a stream
_SAID = ("content", "value", "text", "parts")  # the keys of OpenAI's, ShareGPT's and Gemini's chats


def texts_and_labels(
    path: Path, rows: Iterable[Row], field: str, label: str, notes: list[str]
) -> Iterator[tuple[str, str, Any]]:
    """The place, the text and any label of each row that has text."""
    remaining = iter(rows)
    sample = list(itertools.islice(remaining, _ROWS_TO_GUESS_FROM))
    if not sample:
        raise NoTextError(path, "is empty: it has no rows")
    names = list(dict.fromkeys(name for _, row in sample for name in row))
    if label:
        names.remove(label := _named(path, names, label, "--label"))
    if field:
        parts = [field] if _match(names, field) else re.split("[+,]", field)
        columns = [_named(path, names, part, "data.field") for part in parts]
    else:
        columns = _guessed(path, names, sample)
    column = "+".join(columns)
    if not field and (len(names) > 1 or not same_name(column, "text")):
        notes.append(f"{path}: reading the column {column!r}. Set data.field for another.")
    has_text, blank, first_blank = False, 0, ""
    for place, row in itertools.chain(sample, remaining):
        value = "\n".join(filter(str.strip, (_text(path, place, row, each) for each in columns)))
        if not value:
            blank, first_blank = blank + 1, first_blank or place
            continue
        yield place, _checked(path, place, value), _cell(row, label) if label else None
        has_text = True
    if not has_text:
        raise NoTextError(path, f"is empty: no row has text in {column!r}")
    if blank:
        skipped = f"{count(blank, 'row')} with no text in {column!r}"
        notes.append(f"{path}: skipped {skipped}, first at {first_blank}.")


def _text(path: Path, place: str, row: Mapping[str, Any], column: str) -> str:
    value = _cell(row, column)
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    if value is not None and not isinstance(value, str):
        raise InputError(
            f"{path}, {place}: {column!r} holds {type(value).__name__}, not text. "
            "Fix the row, or set data.field to another column."
        )
    return value or ""


def _cell(row: Mapping[str, Any], column: str) -> Any:
    return row[column] if column in row else row.get(_match(row, column) or "")


def is_number(text: str) -> bool:
    try:
        float(text.replace(",", ""))
    except ValueError:
        return False
    return True


def same_name(first: str, second: str) -> bool:
    return clean(first).strip().casefold() == clean(second).strip().casefold()


def _match(names: Iterable[str], wanted: str) -> str | None:
    return next((name for name in names if same_name(name, wanted)), None)


def _named(path: Path, names: list[str], field: str, key: str) -> str:
    column = field if field in names else _match(names, field)
    if column is None:
        raise NoTextError(
            path, f"has no column {field!r}", f"Set {key} to one of: {', '.join(names)}."
        )
    return column


def _guessed(path: Path, names: list[str], sample: list[Row]) -> list[str]:
    strings = {
        name: [v for _, row in sample if isinstance(v := row.get(name), str) and v.strip()]
        for name in names
    }
    wordy = [n for n in names if 2 * sum(not is_number(v) for v in strings[n]) > len(strings[n])]
    for shape in _USUAL_SHAPES:
        if _match(wordy, shape[0]) and _match(wordy, shape[-1]):
            return [column for name in shape if (column := _match(wordy, name))]
    # Failing prose, short phrases will do. Identifiers will not, unless there is nothing else.
    phrases = [n for n in wordy if len(names) == 1 or any(map(_has_words, strings[n]))]
    fitting = [name for name in wordy if _is_prose(strings[name])] or phrases
    if not fitting:
        raise NoTextError(
            path,
            f"has no column of text among: {', '.join(names)}",
            "Add one, or name it in data.field.",
        )
    if len(fitting) > 1:
        raise InputError(
            f"{path} has several columns that could be the text. Choose one with "
            f"--set data.field=NAME, from: {', '.join(fitting)}. Or join them: {'+'.join(fitting)}."
        )
    return fitting


def _has_words(value: str) -> bool:
    return " " in value or not value.isascii()


def _is_prose(values: list[str]) -> bool:
    """Long, and unlike an identifier or an address."""
    spaced = sum(map(_has_words, values))
    return sum(map(len, values)) >= _SHORTEST_PROSE * len(values) and 2 * spaced > len(values)


def _checked(path: Path, place: str, value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{path}, {place}: the text has half of a surrogate pair, which is no character. "
            "Remove it."
        ) from error
    return clean(value)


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
