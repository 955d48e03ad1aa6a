"""A result's measurements as tidy tables: one row an observation, one column a variable."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from normlab.core.labels import value_label
from normlab.core.readings import MEASURES, Snapshot
from normlab.core.records import RunRecord, perplexity
from normlab.core.text import printable
from normlab.reporting.cells import CellRuns, varied_keys

Frame = dict[str, list[Any]]  # columns by name
Frames = Mapping[str, Callable[[], Frame]]  # made on request, since `blocks` can be large
Row = dict[str, Any]
CellsAndRuns = Sequence[tuple[CellRuns, RunRecord]]

_BLOCK_COLUMNS = ("step", "block", *MEASURES)
_CURVE_COLUMNS = ("step", "rate", "train_loss", "validation_loss")
_MEASURED = ("loss", "perplexity", "bits_per_byte", "grad_ratio", "initial_loss", "steps_trained")
_RUN_COLUMNS = (
    "seed",
    "status",
    *_MEASURED,
    "resumed_from_step",
    "seconds",
    "id",
    "error",
    "parameters",
    "signal",
    "stopped_early",
    "warmup_steps",
)
_FORMULA_STARTS = ("=", "+", "-", "@")


def study_frames(runs: CellsAndRuns) -> Frames:
    def curves(_: CellRuns, run: RunRecord) -> Frame:
        return as_frame(_curve_rows(run), _CURVE_COLUMNS)

    def blocks(_: CellRuns, run: RunRecord) -> Frame:
        return block_frame(run.snapshots)

    def results(cell: CellRuns, run: RunRecord) -> Frame:
        return as_frame([run_fields(cell, run)], _RUN_COLUMNS)

    return {
        "runs": partial(_with_factors, runs, results, _RUN_COLUMNS),
        "curves": partial(_with_factors, runs, curves, ("seed", *_CURVE_COLUMNS, "id")),
        "blocks": partial(_with_factors, runs, blocks, ("seed", *_BLOCK_COLUMNS, "id")),
    }


def run_fields(cell: CellRuns, run: RunRecord) -> dict[str, Any]:
    return {
        "factors": cell.factors,
        **run.model_dump(exclude={"curve", "validation", "snapshots", "predictions"}),
        "perplexity": perplexity(run.loss) if cell.in_nats else None,
        "bits_per_byte": cell.bits_per_byte(run.loss),
        "data": cell.record.data,
    }


def as_frame(rows: Iterable[Row], columns: Sequence[str]) -> Frame:
    listed = list(rows)
    return {name: [row.get(name) for row in listed] for name in columns}


def block_frame(snapshots: Iterable[Snapshot]) -> Frame:
    frame: Frame = {name: [] for name in _BLOCK_COLUMNS}
    for snapshot in snapshots:
        measured = {name: getattr(snapshot, name) for name in MEASURES}
        blocks = max(map(len, measured.values()))
        frame["step"] += [snapshot.step] * blocks
        frame["block"] += range(1, blocks + 1)
        for name, values in measured.items():
            frame[name] += values + [None] * (blocks - len(values))
    return frame


def to_csv(frame: Frame) -> str:
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(frame)
    table.writerows(zip(*map(_inert, frame.values()), strict=True))
    return text.getvalue()


def _with_factors(
    runs: CellsAndRuns, frame_of: Callable[[CellRuns, RunRecord], Frame], columns: Sequence[str]
) -> Frame:
    keys = varied_keys(cell for cell, _ in runs)
    frame: Frame = {name: [] for name in (*keys, *columns)}
    for cell, run in runs:
        own, shared = frame_of(cell, run), cell.factors | {"seed": run.seed, "id": run.id}
        rows = len(next(iter(own.values())))
        for name, column in frame.items():
            column += own[name] if name in own else [shared.get(name)] * rows
    return frame | {key: _of_one_type(frame[key]) for key in keys}


def _of_one_type(levels: list[Any]) -> list[Any]:
    """The levels in one type, since polars refuses a column such as [0, "auto"]."""
    kinds = set(map(type, levels)) - {type(None)}
    if len(kinds) < 2:
        return levels
    convert: Callable[[Any], Any] = float if kinds == {int, float} else value_label
    return [None if level is None else convert(level) for level in levels]


def _curve_rows(run: RunRecord) -> list[Row]:
    rows: dict[int, Row] = {p.step: {"rate": p.rate, "train_loss": p.loss} for p in run.curve}
    for step, loss in run.validation_losses.items():
        rows.setdefault(step, {})["validation_loss"] = loss
    for point in run.validation:
        rows[point.step].setdefault("rate", point.rate)
    return [{"step": step, **rows[step]} for step in sorted(rows)]


def _inert(column: list[Any]) -> list[Any]:
    """Values that no spreadsheet runs as a formula: an apostrophe goes before such text."""
    if str not in set(map(type, column)):
        return column
    texts = {value: printable(value) for value in set(column) if isinstance(value, str)}
    for value, text in texts.items():
        if text.lstrip().startswith(_FORMULA_STARTS) or text[:1] == "\t":
            texts[value] = f"'{text}"
    return [texts.get(value, value) for value in column]
