"""The rows of JSON, Parquet, CSV and spreadsheet files, and the column that holds their text.

csv.Sniffer is not used: it picks the wrong delimiter for four of the tested forms of a table.
"""

import csv
import io
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from normlab.core.errors import InputError
from normlab.core.text import count
from normlab.train.data.decoding import NoTextError, TextFile, clean, open_bytes

# A row and where it is, such as "line 7".
Row = tuple[str, Mapping[str, Any]]
# The cells of a CSV file's or a sheet's row, and its number.
_Cells = tuple[int, list[str]]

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
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # JSON can hold one, and it is no character
_LARGEST_JSON = 100_000_000  # characters; unlike JSON Lines, it cannot be read as a stream
_SAID = ("content", "value", "text", "parts")  # the keys of OpenAI's, ShareGPT's and Gemini's chats
_ROWS_TO_SNIFF = 50
_LONGEST_NAME = 60  # a longer cell is data, not a header
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_Dialect = dict[str, Any]  # arguments of csv.reader
_RAW_TSV = {"delimiter": "\t", "quoting": csv.QUOTE_NONE}  # in many, a quote is only a character
_GAPS = ("", "-", "na", "n/a", "null")


def texts_and_labels(
    path: Path, rows: Iterable[Row], field: str, label: str, notes: list[str]
) -> Iterator[tuple[str, str, Any]]:
    """The place, the text and any label of each row that has text."""
    remaining = iter(rows)
    sample = list(itertools.islice(remaining, _ROWS_TO_GUESS_FROM))
    if not sample:
        raise NoTextError(path, "is empty: it has no rows")
    names = list(dict.fromkeys(name for _, row in sample for name in row))

    def named(wanted: str, key: str) -> str:
        if (column := wanted if wanted in names else _match(names, wanted)) is None:
            remedy = f"Set {key} to one of: {', '.join(names)}."
            raise NoTextError(path, f"has no column {wanted!r}", remedy)
        return column

    if label:
        names.remove(label := named(label, "--label"))
    parts = [field] if _match(names, field) else re.split("[+,]", field)
    columns = [named(p, "data.field") for p in parts] if field else _guess_text(path, names, sample)
    column = "+".join(columns)
    if not field and (len(names) > 1 or not _same_name(column, "text")):
        notes.append(f"{path}: reading the column {column!r}. Set data.field for another.")
    has_text, blank, first_blank = False, 0, ""
    for place, row in itertools.chain(sample, remaining):
        value = "\n".join(filter(str.strip, (_text(path, place, row, each) for each in columns)))
        if not value:
            blank, first_blank = blank + 1, first_blank or place
            continue
        if _SURROGATE.search(value):
            raise InputError(f"{path}, {place}: the text has half of a surrogate pair. Remove it.")
        yield place, clean(value), _cell(row, label) if label else None
        has_text = True
    if not has_text:
        raise NoTextError(path, f"is empty: no row has text in {column!r}")
    if blank:
        skipped = f"{count(blank, 'row')} with no text in {column!r}"
        notes.append(f"{path}: skipped {skipped}, first at {first_blank}.")


def _text(path: Path, place: str, row: Mapping[str, Any], column: str) -> str:
    value = _cell(row, column)
    if (text := "" if value is None else _said(value)) is None:
        raise InputError(
            f"{path}, {place}: {column!r} holds {type(value).__name__}, not text. "
            "Fix the row, or set data.field to another column."
        )
    return text


def _cell(row: Mapping[str, Any], column: str) -> Any:
    return row[column] if column in row else row.get(_match(row, column) or "")


def _is_number(text: str) -> bool:
    try:
        float(text.replace(",", ""))
    except ValueError:
        return False
    return True


def _same_name(first: str, second: str) -> bool:
    return clean(first).strip().casefold() == clean(second).strip().casefold()


def _match(names: Iterable[str], wanted: str) -> str | None:
    return next((name for name in names if _same_name(name, wanted)), None)


def _guess_text(path: Path, names: list[str], sample: list[Row]) -> list[str]:
    """The columns of a usual shape of data, or else the only column of prose."""
    strings = {
        name: [v for _, row in sample if (v := _said(row.get(name)) or "").strip()]
        for name in names
    }
    lists = {name for name in names if any(isinstance(row.get(name), list) for _, row in sample)}
    wordy = [n for n in names if 2 * sum(not _is_number(v) for v in strings[n]) > len(strings[n])]
    filled = [n for n in names if any(_said(row.get(n)) for _, row in sample)]
    for shape in _USUAL_SHAPES:
        if _match(wordy, shape[0]) and _match(filled, shape[-1]):  # an answer may be a number
            return [column for name in shape if (column := _match(filled, name))]
    wordy = [name for name in wordy if name not in lists] or wordy
    # Failing prose, short phrases will do. Identifiers will not, unless there is nothing else.
    phrases = [n for n in wordy if len(names) == 1 or any(map(_has_words, strings[n]))]
    fitting = [name for name in wordy if _is_prose(strings[name])] or phrases
    if not fitting:
        reason = f"has no column of text among: {', '.join(names) or 'no others'}"
        raise NoTextError(path, reason, "Add one, or name it in data.field.")
    if len(fitting) > 1:
        raise InputError(
            f"{path} has several columns that could be the text. Choose one with "
            f"--set data.field=NAME, from: {', '.join(fitting)}. Or join them: {'+'.join(fitting)}."
        )
    return fitting


def _has_words(value: str) -> bool:
    return " " in value or not value.isascii()


def _is_prose(values: list[str]) -> bool:
    """True if the values are long, and unlike identifiers or addresses."""
    spaced = sum(map(_has_words, values))
    return sum(map(len, values)) >= _SHORTEST_PROSE * len(values) and 2 * spaced > len(values)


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
    return _said(turns) if not turns or any(k in turn for turn in turns for k in _SAID) else None


def _said(value: Any) -> str | None:
    """The text of a string, a number, a turn or a list of them. None for anything else."""
    if isinstance(value, float) and not math.isfinite(value):  # how pandas writes a gap
        return ""
    if isinstance(value, str | int | float):
        return _as_shown(value)
    if isinstance(value, dict):  # a picture or a call of a tool says nothing
        return next(filter(None, (_said(value.get(key)) for key in _SAID)), None)
    if not isinstance(value, list):
        return None
    is_vector = len(value) > 1 and all(isinstance(each, int | float) for each in value)
    texts = [*filter(None, map(_said, value))]
    return None if is_vector else "\n".join(texts)


def _as_shown(cell: Any) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


class _Layout(NamedTuple):
    """Where a table begins among rows of cells, and what its columns are called."""

    names: list[str]
    header: list[str]  # its cells; none if the columns are only numbered
    above: int  # rows of titles and remarks
    start: int  # rows before the data
    fit: tuple[bool, bool, float]  # higher is likelier


def sheet_rows(path: Path, column: str, notes: list[str]) -> Iterator[Row]:
    """The rows of a workbook's only visible sheet, or of the only one that has this column."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheets: dict[str, list[_Cells]] = {}
    try:
        with open_bytes(path) as file:
            book = CalamineWorkbook.from_filelike(io.BytesIO(file.read()))
        for sheet in (s for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible):
            values = book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
            shown = enumerate((_trimmed([*map(_as_shown, row)]) for row in values), start=1)
            sheets[sheet.name] = [(number, cells) for number, cells in shown if cells]
    except CalamineError as error:
        reason = f"is damaged, locked by a password, or no workbook ({error})"
        raise NoTextError(path, reason, "Save it again.") from error
    filled, wanted = [name for name in sheets if sheets[name]], column or "text"
    fitting = [n for n in filled if any(_match(cells, wanted) for _, cells in sheets[n][:10])]
    if len(fitting := fitting or filled) > 1:
        reason = f"has several sheets that could be the table: {', '.join(fitting)}"
        raise NoTextError(path, reason, "Save one of them in a file of its own.")
    if len(filled) > 1:
        notes.append(f"{path}: reading the sheet {fitting[0]!r}.")
    rows = sheets[fitting[0]] if fitting else []
    return _named_rows(path, rows, _find_layout(rows, wanted), "row", notes)


def delimited_rows(file: TextFile, usual: str, column: str, notes: list[str]) -> Iterator[Row]:
    """The rows under the likeliest delimiter that fits the whole file."""
    csv.field_size_limit(2**31 - 1)
    dialects: list[_Dialect] = [{"delimiter": each} for each in dict.fromkeys(usual + _DELIMITERS)]
    dialects += [_RAW_TSV, {"delimiter": _NO_DELIMITER}]
    guesses = [_sniffed(file, dialect, column or "text") for dialect in dialects]
    guesses.sort(key=lambda guess: guess[1].fit, reverse=True)
    errors = []
    # A broken table must be reported, not read as another table that happens to parse.
    for dialect, layout in (each for each in guesses if each[1].names == guesses[0][1].names):
        try:
            rows = _count_rows(file, dialect, layout)
        except InputError as error:
            errors.append(error)
            continue
        is_raw = dialect == {"delimiter": "\t"} and _quotes_join_rows(file, layout, rows)
        cells = _split(file, _RAW_TSV if is_raw else dialect, strict=True)
        return _named_rows(file.path, cells, layout, "line", notes)
    raise errors[0]


def _sniffed(file: TextFile, dialect: _Dialect, wanted: str) -> tuple[_Dialect, _Layout]:
    """The layout under a dialect, which skips a space after each delimiter if the header has it."""
    layout = _find_layout(_split(file, dialect), wanted)
    if len(layout.header) > 1 and all(cell.startswith(" ") for cell in layout.header[1:]):
        dialect = dialect | {"skipinitialspace": True}
        layout = _find_layout(_split(file, dialect), wanted)
    return dialect, layout


def _count_rows(file: TextFile, dialect: _Dialect, layout: _Layout) -> int:
    """Count the rows of data, and refuse one that is broken or too wide."""
    rows = 0
    for line, cells in itertools.islice(_split(file, dialect, strict=True), layout.start, None):
        if len(cells) > len(layout.names):
            raise InputError(
                f"{file.path}, line {line}: the row has {len(cells)} cells, and the table has "
                f"{len(layout.names)} columns. Quote any cell that holds the delimiter."
            )
        rows += 1
    return rows


def _quotes_join_rows(file: TextFile, layout: _Layout, rows: int) -> bool:
    """True if every line of a TSV is a whole row, yet two stray quotes swallow those between."""
    if len(layout.names) < 2:
        return False
    lines = itertools.islice(_split(file, _RAW_TSV), layout.start, None)
    widths = Counter(len(cells) for _, cells in lines)
    return set(widths) == {len(layout.names)} and widths.total() > rows


def _split(file: TextFile, dialect: _Dialect, strict: bool = False) -> Iterator[_Cells]:
    """The cells of each row that is not empty, with its first line."""
    with file.open() as text:
        lines = (each.lstrip("\ufeff") for each in text)  # joined files keep their marks
        reader, line = csv.reader(lines, strict=strict, **dialect), 1
        try:
            for cells in map(_trimmed, reader):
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


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _named_rows(
    path: Path, rows: Iterable[_Cells], layout: _Layout, unit: str, notes: list[str]
) -> Iterator[Row]:
    """The rows of data. Where tables were joined end to end, the header's repeats are left out."""
    if layout.above:
        notes.append(f"{path}: skipped {count(layout.above, 'row')} above the header.")
    if layout.start == layout.above + 2:
        notes.append(f"{path}: skipped the row under the header, as part of it.")
    if layout.names and not layout.header:
        notes.append(f"{path} has no header row, so its columns are named 1, 2, ...")
    return (
        (f"{unit} {number}", dict(itertools.zip_longest(layout.names, cells[: len(layout.names)])))
        for number, cells in itertools.islice(rows, layout.start, None)
        if cells != layout.header
    )


def _find_layout(numbered: Iterable[_Cells], wanted: str) -> _Layout:
    """The header is the row that names the wanted column, or else the first that looks like one."""
    rows = [cells for _, cells in itertools.islice(numbered, _ROWS_TO_SNIFF)]
    if not rows:
        return _Layout([], [], 0, 0, (False, False, 0))
    width, agreeing = Counter(map(len, rows)).most_common(1)[0]
    named = [i for i in range(min(10, len(rows))) if _names_column(rows, i, wanted)]
    above = named[0] if named else _likely_header(rows, width)
    if above is None:
        names = [str(number) for number in range(1, max(map(len, rows)) + 1)]
        has_columns = width > 1 and agreeing > 0.9 * len(rows)
        return _Layout(names, [], 0, 0, (False, has_columns, agreeing / len(rows) / 2))
    header, *body = table = rows[above:]
    fit = (bool(named), len(header) > 1, sum(len(row) == len(header) for row in table) / len(table))
    return _Layout(_distinct(header), header, above, above + 1 + _continues_header(body), fit)


def _likely_header(rows: list[list[str]], width: int) -> int | None:
    """The index of the first full row, if it has only names. Remarks with a # may come before."""
    full = [index for index, row in enumerate(rows) if len(row) >= width]
    index = next((i for i in full[:3] if i < 10 and _could_be_header(rows[i])), None)
    if index is None or _is_like_the_rest(rows[index], rows[index + 1 :]):
        return None
    return index if index == full[0] or rows[full[0]][0].startswith("#") else None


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
        all(index < len(row) and _is_number(row[index]) for row in rows[1:])
        for index, cell in enumerate(rows[0])
        if not (has_phrase and cell.strip().casefold() in _GAPS)
    )


def _names_column(rows: list[list[str]], index: int, wanted: str) -> bool:
    """Whether a row is a header with this name, rather than data that has it as a value."""
    row = rows[index]
    if not any(_same_name(cell, wanted) for cell in row):
        return False
    if wanted.isdecimal() and 0 < int(wanted) <= len(row):  # also a column's name without a header
        return index == 0 and not any(map(_has_words, row))
    if not any(len(above) == len(row) and _could_be_header(above) for above in rows[:index]):
        return True
    recurs = any(_same_name(cell, wanted) for below in rows[index + 1 :] for cell in below)
    return _could_be_header(row) and not recurs


def _could_be_header(cells: list[str]) -> bool:
    if len(cells) == 1 and any(delimiter in cells[0] for delimiter in _DELIMITERS):
        return False
    return not cells[0].startswith("# ") and not any(
        len(cell) > _LONGEST_NAME
        or set(cell) & set('\n"')
        or _is_number(cell)
        or cell.count(" ") > 4
        for cell in cells
    )


def _distinct(header: list[str]) -> list[str]:
    names = [cell.strip() for cell in header]
    return [
        name if name and name not in names[:i] else f"{name}{i + 1}" for i, name in enumerate(names)
    ]
