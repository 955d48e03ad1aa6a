"""Rows of CSV and TSV files, as spreadsheets and scripts write them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from normlab.core.errors import InputError
from normlab.core.text import count
from normlab.train.data.decoding import TextFile
from normlab.train.data.tables import Row, is_number, same_name

_ROWS_TO_SNIFF = 50
_LONGEST_NAME = 60  # a longer cell is data, not a header
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_GAPS = ("", "-", "na", "n/a", "null")


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True
    padded: bool = False  # a space follows each delimiter


@dataclass(frozen=True)
class _Layout:
    dialect: _Dialect
    names: list[str]
    above: int  # rows of titles and remarks
    header_rows: int
    fit: tuple[bool, bool, float]  # higher is likelier


def delimited_rows(file: TextFile, usual: str, field: str, notes: list[str]) -> Iterator[Row]:
    """The rows under the likeliest layout that fits the whole file."""
    csv.field_size_limit(2**31 - 1)
    dialects = [_Dialect(delimiter) for delimiter in dict.fromkeys(usual + _DELIMITERS)]
    # Many TSV files are raw: a quote in them is only a character.
    dialects += [_Dialect("\t", quoted=False), _Dialect(_NO_DELIMITER)]
    layouts = [layout for d in dialects if (layout := _sniff(file, d, field or "text"))]
    layouts.sort(key=lambda layout: layout.fit, reverse=True)
    errors = []
    for layout in layouts:
        # A broken table must be reported, not read as another table that happens to parse.
        if layout.names != layouts[0].names:
            continue
        try:
            layout = _raw_if_quotes_join_rows(file, layout, sum(1 for _ in _rows(file, layout)))
        except InputError as error:
            errors.append(error)
            continue
        if layout.above:
            notes.append(f"{file.path}: skipped {count(layout.above, 'row')} above the header.")
        if layout.header_rows == 2:
            notes.append(f"{file.path}: skipped the row under the header, as part of it.")
        if not layout.header_rows:
            notes.append(f"{file.path} has no header row, so its columns are named 1, 2, ...")
        return _rows(file, layout)
    if errors:
        raise errors[0]
    return iter(())


def _raw_if_quotes_join_rows(file: TextFile, layout: _Layout, rows: int) -> _Layout:
    """If every line of a TSV is a whole row, two stray quotes must not swallow those between."""
    if layout.dialect != _Dialect("\t") or len(layout.names) < 2:
        return layout
    raw = replace(layout, dialect=_Dialect("\t", quoted=False))
    lines = itertools.islice(_records(file, raw.dialect, False), raw.above + raw.header_rows, None)
    widths = Counter(len(cells) for _, cells in lines)
    return raw if set(widths) == {len(raw.names)} and widths.total() > rows else layout


def _records(file: TextFile, dialect: _Dialect, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its first line and without its trailing empty cells."""
    with file.open() as text:
        reader = csv.reader(
            text,
            delimiter=dialect.delimiter,
            quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
            skipinitialspace=dialect.padded,
            strict=strict,
        )
        line = 1
        try:
            for cells in reader:
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            cause = (
                "a quoted cell never closes, so the file is truncated or a quote is missing"
                if "end of data" in str(error)
                else f"the row is not valid CSV ({error}); a quote inside a cell must be doubled"
            )
            raise InputError(f"{file.path}, line {line}: {cause}.") from error


def _sniff(file: TextFile, dialect: _Dialect, wanted: str) -> _Layout | None:
    records = itertools.islice(_records(file, dialect, strict=False), _ROWS_TO_SNIFF)
    rows = [cells for _, cells in records]
    if not rows:
        return None
    width, agreeing = Counter(map(len, rows)).most_common(1)[0]
    named = [i for i in range(min(10, len(rows))) if _names_column(rows, i, wanted)]
    wide = [i for i, row in enumerate(rows) if len(row) >= width]
    headers = named or [i for i in wide[:3] if i < 10 and _could_be_header(rows[i])]
    if headers and not named and _is_like_the_rest(rows[headers[0]], rows[headers[0] + 1 :]):
        headers = []
    if headers and not named and wide[0] < headers[0] and not rows[wide[0]][0].startswith("#"):
        headers = []
    if not headers:
        names = [str(number) for number in range(1, max(map(len, rows)) + 1)]
        has_columns = width > 1 and agreeing > 0.9 * len(rows)
        return _Layout(dialect, names, 0, 0, (False, has_columns, agreeing / len(rows) / 2))
    header, above = rows[headers[0]], headers[0]
    padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    if padded and not dialect.padded:
        return _sniff(file, replace(dialect, padded=True), wanted)
    body = rows[above:]
    share = sum(len(row) == len(header) for row in body) / len(body)
    fit = (bool(named), len(header) > 1, share)
    return _Layout(dialect, _distinct(header), above, 1 + _continues_header(body[1:]), fit)


def _is_like_the_rest(row: list[str], below: list[list[str]]) -> bool:
    """Whether a short row is data: it has a sentence, or a label or kind of id that recurs."""
    for index, cell in enumerate(row):
        others = {re.sub(r"\d+", "0", each[index]) for each in below if len(each) == len(row)}
        is_sentence = " " in cell.strip() and cell.endswith((".", "!"))
        if is_sentence or (cell and re.sub(r"\d+", "0", cell) in others and row not in below):
            return True
    return False


def _continues_header(rows: list[list[str]]) -> bool:
    """Whether the first row has only names, and one of them stands over a column of numbers."""
    if len(rows) < 3 or not _could_be_header(rows[0]) or _is_like_the_rest(rows[0], rows[1:]):
        return False
    has_phrase = any(" " in cell.strip() for cell in rows[0])  # beside a gap, it is a row's text
    return any(
        all(index < len(row) and is_number(row[index]) for row in rows[1:])
        for index, cell in enumerate(rows[0])
        if not (has_phrase and cell.strip().casefold() in _GAPS)
    )


def _names_column(rows: list[list[str]], index: int, wanted: str) -> bool:
    """Whether a row is a header with this name, rather than data that has it as a value."""
    row = rows[index]
    if not any(same_name(cell, wanted) for cell in row):
        return False
    if not any(len(above) == len(row) and _could_be_header(above) for above in rows[:index]):
        return True
    recurs = any(same_name(cell, wanted) for below in rows[index + 1 :] for cell in below)
    return _could_be_header(row) and not recurs


def _could_be_header(cells: list[str]) -> bool:
    if len(cells) == 1 and any(delimiter in cells[0] for delimiter in _DELIMITERS):
        return False
    return not cells[0].startswith("# ") and not any(
        len(cell) > _LONGEST_NAME
        or set(cell) & set('\n"')
        or is_number(cell)
        or cell.count(" ") > 4
        for cell in cells
    )


def _distinct(header: list[str]) -> list[str]:
    names = [cell.strip() for cell in header]
    return [
        name if name and name not in names[:i] else f"{name}{i + 1}" for i, name in enumerate(names)
    ]


def _rows(file: TextFile, layout: _Layout) -> Iterator[Row]:
    records = _records(file, layout.dialect, strict=True)
    for line, cells in itertools.islice(records, layout.above + layout.header_rows, None):
        if len(cells) > len(layout.names):
            raise InputError(
                f"{file.path}, line {line}: the row has {len(cells)} cells, and the table has "
                f"{len(layout.names)} columns. Quote any cell that holds the delimiter."
            )
        yield f"line {line}", dict(itertools.zip_longest(layout.names, cells))
