"""Reads a built-in corpus, a file or a folder: into one cleaned text, or into labelled rows."""

import math
import os
import random
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from normlab.core.errors import InputError, suggest
from normlab.core.paths import user_path
from normlab.core.records import Record
from normlab.core.spec import DataSpec
from normlab.core.store.folder import STORE_NAME
from normlab.train.data.decoding import NoTextError, TextFile, clean, clean_chunks, identify
from normlab.train.data.tables import (
    Row,
    delimited_rows,
    json_lines_rows,
    json_rows,
    parquet_rows,
    texts_and_labels,
)
from normlab.train.data.tokenizing import Spool

_COMPRESSED = (".gz", ".bz2", ".xz")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_OUTPUTS = (STORE_NAME, "report.html", "results.json", "results.csv", "figures")
_NOTES_SHOWN = 20
CORPORA = {
    "python-docs": "The Python language reference that ships with CPython. Needs no download.",
    "tinyshakespeare": "1 MB of Shakespeare, gathered by Andrej Karpathy. Downloaded once.",
}

SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/"
    "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
_MOST_ROWS, _MOST_HELD_OUT = 50_000, 512  # a trial sees no more
_FEWEST_ROWS, _FEWEST_HELD_OUT = 64, 32
_FEWEST_OF_A_CLASS = 4
_LONGEST_TEXT = 8000  # characters
_MOST_NUMBERED_CLASSES = 20  # more whole numbers than this are a quantity, unless they count from 0
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_NO_LABEL = ("", "nan", "n/a", "#n/a", "null")

_Labelled = list[tuple[str, str | float]]


def read_text(source: str, spec: DataSpec, spool: Spool, notes: list[str]) -> None:
    """Put the text of `source` in `spool`, and note whatever was guessed or left out."""
    if source == "python-docs":
        spool.write(clean(python_docs()))
        return
    path = fetch_shakespeare() if source == "tinyshakespeare" else locate(source)
    if path.is_dir():
        _read_folder(path, spec, spool, notes)
    else:
        _read_file(path, spec, spool, notes)


def locate(source: str) -> Path:
    path = user_path(source)
    try:
        if source and (path.is_file() or path.is_dir()):
            return path
        if source and path.exists():
            raise InputError(f"{source} is a pipe or a device. Save its text to a file first.")
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}.") from error
    raise InputError(
        f"The data {source!r} does not exist: it is no file, folder or built-in corpus. "
        f"Check the path, or name a corpus. {suggest(source, CORPORA)}"
    )


def _read_file(path: Path, spec: DataSpec, spool: Spool, notes: list[str]) -> None:
    content = _rows_or_text(path, spec, spec.field, notes)
    if isinstance(content, TextFile):
        chunks = clean_chunks(content)
        if spec.field:
            notes.append(f"{path} is read as plain text, so data.field does not apply to it.")
    else:
        rows = enumerate(texts_and_labels(path, content, spec.field, "", notes))
        chunks = ("\n\n" * bool(number) + text for number, (_, text, _) in rows)
    has_text = False
    for chunk in chunks:
        has_text = has_text or bool(chunk.strip())
        spool.write(chunk)
    if not has_text:
        raise NoTextError(path, "is empty: it has only white space")


def _rows_or_text(
    path: Path, spec: DataSpec, column: str, notes: list[str]
) -> Iterator[Row] | TextFile:
    """A table's rows, or else the file as text. The name of a `column` helps to find a header."""
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()
    if suffix == ".parquet":
        return parquet_rows(path)
    file = identify(path, spec.encoding)
    if file.note:
        notes.append(file.note)
    if suffix in (".jsonl", ".ndjson"):
        return json_lines_rows(file)
    if suffix in _DELIMITERS:
        return delimited_rows(file, _DELIMITERS[suffix], column, notes)
    if suffix == ".json":
        if (rows := json_rows(file)) is not None:
            return rows
        notes.append(f"{path} is no list of rows, so it is read as plain text.")
    return file


def _read_folder(folder: Path, spec: DataSpec, spool: Spool, notes: list[str]) -> None:
    skipped: list[str] = []
    remarks: list[str] = []
    read = 0
    held_out = user_path(spec.validation).resolve() if spec.validation else None
    for path in _files(folder, held_out, skipped, set()):
        start = spool.size
        try:
            spool.write("\n\n" if read else "")
            _read_file(path, spec, spool, remarks)
            read += 1
        except NoTextError as error:
            spool.truncate(start)
            skipped.append(f"Skipped {path}: it {error.reason}.")
    if not read:
        causes = "".join(f" {cause}" for cause in skipped[:3])
        raise InputError(f"{folder} is empty of text.{causes} Pass a folder with text files.")
    notes.append(f"{folder}: read {read:,} of its files, and skipped {len(skipped):,}.")
    for group, kind in ((skipped, "were skipped"), (remarks, "have a note like these")):
        notes += group[:_NOTES_SHOWN]
        if len(group) > _NOTES_SHOWN:
            notes.append(f"{len(group) - _NOTES_SHOWN:,} more files in {folder} {kind}.")


def _files(
    folder: Path, held_out: Path | None, skipped: list[str], seen: set[Path]
) -> Iterator[Path]:
    """Every file below `folder`, in an order that is the same on every system."""
    seen.add(folder.resolve())
    try:
        entries = sorted(folder.iterdir(), key=lambda p: unicodedata.normalize("NFC", p.name))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
    for path in entries:
        if reason := _reason_to_skip(path, held_out, seen):
            skipped.append(f"Skipped {path}: it {reason}.")
        elif path.is_dir():
            yield from _files(path, held_out, skipped, seen)
        else:
            yield path


def _reason_to_skip(path: Path, held_out: Path | None, seen: set[Path]) -> str | None:
    if path.name.startswith("."):
        return "is hidden"
    if not path.is_file() and not path.is_dir():
        return "is a broken link, a pipe or a device"
    if path.resolve() == held_out:
        return "is the validation text"
    if path.resolve() in seen:
        return "links to a folder that was already read"
    beside_a_store = path.name in _OUTPUTS and (path.parent / STORE_NAME).is_dir()
    if beside_a_store or (path / STORE_NAME).is_dir():
        return "holds normlab's own results"
    return None


def python_docs() -> str:
    """The reference without its repeated paragraphs, which would leak into validation."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise InputError(
            "This Python was built without its reference text (pydoc_data). Pass --data FILE."
        ) from error
    paragraphs = (part.strip("\n") for key in sorted(topics) for part in topics[key].split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs)))


def fetch_shakespeare() -> Path:
    import pooch

    pooch.get_logger().setLevel("WARNING")
    try:
        path = pooch.retrieve(
            SHAKESPEARE_URL,
            known_hash=f"sha256:{SHAKESPEARE_SHA256}",
            fname="tinyshakespeare.txt",
            path=os.environ.get("NORMLAB_CACHE") or pooch.os_cache("normlab"),
        )
    except (OSError, ValueError) as error:
        cause = "the download failed" if isinstance(error, OSError) else "its checksum is wrong"
        raise InputError(
            f"Cannot get tinyshakespeare: {cause} ({type(error).__name__}). If you are offline, "
            f"pass a file with --data FILE. The text is at {SHAKESPEARE_URL}"
        ) from error
    return Path(path)


class LabelledTable(Record):
    """A label is the index of its class or, where there are none, a standardized number."""

    train: list[tuple[str, float]]
    validation: list[tuple[str, float]]
    classes: int


def read_labelled(spec: DataSpec, notes: list[str]) -> LabelledTable:
    train = _sample(spec.source, spec, notes)
    if len(train) < _FEWEST_ROWS:
        raise InputError(
            f"{spec.source} has only {len(train)} labelled rows. Give at least {_FEWEST_ROWS}."
        )
    if spec.validation:
        held_out = _sample(spec.validation, spec, notes)[:_MOST_HELD_OUT]
    else:
        cut = min(_MOST_HELD_OUT, max(_FEWEST_HELD_OUT, len(train) // 10))
        held_out, train = train[:cut], train[cut:]
    labels = [label for _, label in train + held_out]
    values, classes = _encoded(labels, spec)
    kind = f"{classes:,} classes" if classes else "a number, by its squared error"
    notes.append(
        f"{spec.source}: predicting {spec.label!r} ({kind}) from {len(train):,} rows, and "
        f"validating on {len(held_out):,}."
    )
    rarest, times = Counter(labels).most_common()[-1]
    if classes and times < _FEWEST_OF_A_CLASS:
        notes.append(
            f"{spec.source}: the class {rarest!r} has only {times} of these rows. If it is a typo, "
            "mend it."
        )
    rows = [(text, values[label]) for text, label in train + held_out]
    return LabelledTable(train=rows[: len(train)], validation=rows[len(train) :], classes=classes)


def _sample(source: str, spec: DataSpec, notes: list[str]) -> _Labelled:
    """In a fixed random order, since tables often come sorted by their label."""
    is_file = source not in CORPORA and (path := locate(source)).is_file()
    rows = _rows_or_text(path, spec, spec.label, notes) if is_file else None
    if rows is None or isinstance(rows, TextFile):
        raise InputError(
            f"--label needs a table, and {source} is none. Give --data a CSV, TSV, JSON Lines or "
            "Parquet file."
        )
    kept: _Labelled = []
    unlabelled, seen, draw = [], 0, random.Random(0)
    commas: dict[bool, str] = {}  # the first number with a comma, by whether that is ambiguous
    for place, text, written in texts_and_labels(path, rows, spec.field, spec.label, notes):
        if (label := _label(written, f"{path}, {place}")) is None:
            unlabelled.append(place)
            continue
        if isinstance(label, float) and "," in (number := str(written).strip()):
            commas.setdefault(bool(_THOUSANDS_OR_DECIMAL.fullmatch(number)), f"{place}: {number}")
        seen += 1
        if (slot := len(kept) if seen <= _MOST_ROWS else draw.randrange(seen)) < _MOST_ROWS:
            kept[slot : slot + 1] = [(text.strip()[:_LONGEST_TEXT], label)]  # reservoir sampling
    if commas.keys() == {True}:
        raise InputError(
            f"{path}, {commas[True]} could have a decimal comma or a thousands separator. Write "
            "the labels without commas."
        )
    if not kept:
        raise InputError(f"{path} has no row with a label in {spec.label!r}.")
    if unlabelled:
        notes.append(
            f"{path}: left out {len(unlabelled):,} with no label, first at {unlabelled[0]}."
        )
    draw.shuffle(kept)
    return kept


def _label(written: Any, place: str) -> str | float | None:
    """The same for 1, "1" and "1.0", and for "Good." and " good"."""
    if isinstance(written, list | dict):
        raise InputError(f"{place}: the label is a {type(written).__name__}. Give each row one.")
    word = "" if written is None else unicodedata.normalize("NFKC", str(written)).strip().casefold()
    if _NUMBER.fullmatch(word) and math.isfinite(number := float(word.replace(",", "."))):
        return number
    return None if word in _NO_LABEL else word.removesuffix(".") or word


def _encoded(labels: Sequence[str | float], spec: DataSpec) -> tuple[dict[str | float, float], int]:
    distinct = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
    numbers = [label for label in labels if isinstance(label, float)]
    if len(distinct) < 2:
        raise InputError(
            f"{spec.source}: every row has the same {spec.label!r}. Name another column."
        )
    if len(numbers) == len(labels):
        are_indices = max(numbers) <= len(distinct) <= len(labels) / 2 and min(numbers) >= 0
        are_few = len(distinct) <= _MOST_NUMBERED_CLASSES
        if not (all(number.is_integer() for number in numbers) and (are_few or are_indices)):
            mean, spread = statistics.fmean(numbers), statistics.pstdev(numbers)
            return {number: (number - mean) / spread for number in numbers}, 0
    if len(distinct) > len(labels) / 2:
        words = [label for label in distinct if isinstance(label, str)]
        raise InputError(
            f"{spec.source}: {spec.label!r} has {len(distinct):,} different values in "
            f"{len(labels):,} rows, such as {words[0][:40]!r}, so it holds neither classes nor "
            "numbers alone. Name another column, or mend those rows."
        )
    return {label: index for index, label in enumerate(distinct)}, len(distinct)
