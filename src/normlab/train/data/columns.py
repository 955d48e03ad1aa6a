"""Finds the text column in rows of any format, and reads it."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from normlab.core.errors import InputError
from normlab.train.data.decoding import NoTextError, clean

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


def column_text(path: Path, rows: Iterable[Row], field: str, notes: list[str]) -> Iterator[str]:
    """The text of each row, with a blank line between rows."""
    for number, (_, text, _) in enumerate(texts_and_labels(path, rows, field, "", notes)):
        yield "\n\n" * bool(number) + text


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
        count = "1 row" if blank == 1 else f"{blank:,} rows"
        notes.append(f"{path}: skipped {count} with no text in {column!r}, first at {first_blank}.")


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
