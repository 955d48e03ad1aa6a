"""Reads a table of texts with labels, and holds some of its texts out.

Labels are classes if they are words, or whole numbers that are at most 20 or count from 0. Other
numbers are a quantity, which is standardized. A row with no label, or with a mark such as NA among
numbers, is left out. Up to 50,000 rows are drawn, and a tenth of their texts, from 32 to 512, is
held out.
"""

import math
import random
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from normlab.core.errors import InputError
from normlab.core.records import Record
from normlab.core.spec import DataSpec
from normlab.train.data.decoding import TextFile
from normlab.train.data.reading import CORPORA, locate, rows_or_text
from normlab.train.data.tables import texts_and_labels

_MOST_ROWS, _MOST_HELD_OUT = 50_000, 512  # a trial sees no more
_FEWEST_ROWS, _FEWEST_HELD_OUT = 64, 32
_FEWEST_OF_A_CLASS = 4
_LONGEST_TEXT = 8000  # characters
_MOST_NUMBERED_CLASSES = 20  # more whole numbers than this are a quantity, unless they count from 0
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
# Its group is the mark between the thousands, as in 1,250.5 or 1 250,5.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([., '’])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_UNITS = re.compile(r"(?:^|(?<=^-))[$€£¥]\s*|\s*[%$€£¥]$")
# The marks of pandas, R, SQL and spreadsheets for a missing value.
_NO_LABEL = re.compile(r"|nan|n/a|#n/a|null|<na>|<null>|\\n|#[\w/]+[!?]")
# Among numbers these mean the same. Among words each may be a class.
_NO_NUMBER = re.compile(r"n\.?a|none|nil|nat|missing|unknown|[-+]?inf|\W+")
_MAY_BE_A_CLASS = ("none", "nil", "unknown")


class _Example(NamedTuple):
    text: str
    label: str | float
    place: str  # such as "line 7"


class LabelledTable(Record):
    """Texts with labels: the index of a class or, without classes, a standardized number."""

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
        held_out = _unseen(_sample(spec.validation, spec, notes), train, spec.validation, notes)
    else:
        train, held_out = _split_by_text(train, spec.source)
    labels = [row.label for row in train + held_out]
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
    rows = [(row.text, values[row.label]) for row in train + held_out]
    return LabelledTable(train=rows[: len(train)], validation=rows[len(train) :], classes=classes)


def _key(text: str) -> str:
    return " ".join(text.casefold().split())


def _split_by_text(rows: list[_Example], source: str) -> tuple[list[_Example], list[_Example]]:
    """All rows with one text go to one side, or a model could pass by learning them by heart."""
    sizes = Counter(_key(row.text) for row in rows)
    if len(sizes) < _FEWEST_ROWS:
        raise InputError(
            f"{source} has only {len(sizes)} different texts. Give at least {_FEWEST_ROWS}."
        )
    wanted = min(_MOST_HELD_OUT, max(_FEWEST_HELD_OUT, len(sizes) // 10))
    chosen = set(sorted(sizes, key=sizes.__getitem__)[:wanted])  # a frequent text stays in training
    held_out = [row for row in rows if _key(row.text) in chosen]
    return [row for row in rows if _key(row.text) not in chosen], held_out[:_MOST_HELD_OUT]


def _unseen(
    rows: list[_Example], train: list[_Example], source: str, notes: list[str]
) -> list[_Example]:
    seen = {_key(row.text) for row in train}
    if not (unseen := [row for row in rows if _key(row.text) not in seen]):
        raise InputError(f"Every text of {source} is in the training table too. Give other rows.")
    if len(unseen) < len(rows):
        notes.append(f"{source}: left out {len(rows) - len(unseen):,} that training has too.")
    return unseen[:_MOST_HELD_OUT]


def _sample(source: str, spec: DataSpec, notes: list[str]) -> list[_Example]:
    """The rows in a fixed random order, since tables often come sorted by their label."""
    is_file = source not in CORPORA and (path := locate(source)).is_file()
    rows = rows_or_text(path, spec, spec.label, notes) if is_file else None
    if rows is None or isinstance(rows, TextFile):
        raise InputError(
            f"--label needs a table, and {source} is none. Give --data a CSV, TSV, Excel, JSON "
            "Lines or Parquet file."
        )
    kept: list[tuple[str, str, str]] = []
    unlabelled, seen, draw = [], 0, random.Random(0)
    for place, text, written in texts_and_labels(path, rows, spec.field, spec.label, notes):
        if _NO_LABEL.fullmatch(word := _normalized(written, f"{path}, {place}")):
            unlabelled.append(place)
            continue
        seen += 1
        if (slot := len(kept) if seen <= _MOST_ROWS else draw.randrange(seen)) < _MOST_ROWS:
            kept[slot : slot + 1] = [(text.strip()[:_LONGEST_TEXT], word, place)]  # a reservoir
    if not kept:
        raise InputError(f"{path} has no row with a label in {spec.label!r}.")
    if unlabelled:
        notes.append(
            f"{path}: left out {len(unlabelled):,} with no label, first at {unlabelled[0]}."
        )
    roles = _roles_of_marks([word for _, word, _ in kept])
    examples = [_Example(text, _label(word, roles, f"{path}, {at}"), at) for text, word, at in kept]
    examples = _without_gaps(examples, path, notes)
    draw.shuffle(examples)
    return examples


def _without_gaps(rows: list[_Example], path: Path, notes: list[str]) -> list[_Example]:
    """Drop the rows that mark a gap among numbers, and refuse a stray word in a quantity."""
    numbers = [row.label for row in rows if isinstance(row.label, float)]
    words = [row for row in rows if isinstance(row.label, str)]
    gaps = [row for row in words if _NO_NUMBER.fullmatch(str(row.label))]
    strays = [row for row in words if not _NO_NUMBER.fullmatch(str(row.label))]
    if len(set(numbers)) < 2 or len(numbers) < len(strays):
        return rows
    if strays and _is_quantity(numbers):
        raise InputError(
            f"{path}, {strays[0].place}: the label {str(strays[0].label)[:40]!r} is no number, "
            "though most are. Mend it, or leave its cell empty."
        )
    if strays:  # beside 1, 2 and "3+", "none" is a class too
        gaps = [row for row in gaps if row.label not in _MAY_BE_A_CLASS]
    if gaps:
        notes.append(
            f"{path}: left out {len(gaps):,} with no number, such as {gaps[0].label!r} at "
            f"{gaps[0].place}."
        )
    left_out = set(gaps)
    return [row for row in rows if row not in left_out]


def _is_quantity(numbers: Sequence[float]) -> bool:
    distinct = len(set(numbers))
    are_indices = max(numbers) <= distinct <= len(numbers) / 2 and min(numbers) >= 0
    are_few = distinct <= _MOST_NUMBERED_CLASSES
    return not (all(number.is_integer() for number in numbers) and (are_few or are_indices))


def _normalized(written: Any, place: str) -> str:
    """A label as text, which is the same for "Good" and " good"."""
    if isinstance(written, list | dict):
        raise InputError(f"{place}: the label is a {type(written).__name__}. Give each row one.")
    return "" if written is None else unicodedata.normalize("NFKC", str(written)).strip().casefold()


def _possible_numbers(word: str) -> dict[str, float]:
    """The numbers that a label may stand for, by its thousands separator: 1,250 has two."""
    digits, scale = _UNITS.sub("", word.replace("−", "-")), 100 if word.endswith("%") else 1
    spellings = {"": digits} if _NUMBER.fullmatch(digits) else {}
    if grouped := _GROUPED.fullmatch(digits):
        spellings[grouped[1]] = digits.replace(grouped[1], "")
    numbers = {mark: float(each.replace(",", ".")) / scale for mark, each in spellings.items()}
    return {mark: number for mark, number in numbers.items() if math.isfinite(number)}


def _roles_of_marks(words: list[str]) -> tuple[set[str], set[str]]:
    """The thousands separators and the decimal marks in the numbers that are not ambiguous."""
    separators, decimals = set[str](), set[str]()
    for word in set(words):
        if len(numbers := _possible_numbers(word)) == 1:
            separators |= numbers.keys()
            decimals |= {".", ","}.intersection(word) - numbers.keys()
    return separators, decimals


def _label(word: str, roles: tuple[set[str], set[str]], place: str) -> str | float:
    """The number or the class that a label stands for. Its column tells how to read 1,250."""
    numbers, (separators, decimals) = _possible_numbers(word), roles
    if len(numbers) < 2:
        return next(iter(numbers.values()), word.removesuffix(".") or word)
    mark = "," if "," in numbers else "."
    if mark in separators - decimals:
        return numbers[mark]
    if mark in decimals or (mark == "." and "," not in decimals):
        return numbers[""]
    raise InputError(
        f"{place}: {word} could have a decimal mark or a thousands separator. Write the labels "
        "with decimal points, and without separators."
    )


def _encoded(labels: Sequence[str | float], spec: DataSpec) -> tuple[dict[str | float, float], int]:
    distinct = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
    numbers = [label for label in labels if isinstance(label, float)]
    if len(distinct) < 2:
        raise InputError(
            f"{spec.source}: every row has the same {spec.label!r}. Name another column."
        )
    if len(numbers) == len(labels) and _is_quantity(numbers):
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
