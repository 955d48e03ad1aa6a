"""A result's measurements as tidy tables: one row an observation, one column a variable."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
Runs = Sequence[tuple[CellRuns, RunRecord]]

_BLOCK_COLUMNS = ("step", "block", *MEASURES)
_CURVE_COLUMNS = ("step", "rate", "train_loss", "validation_loss")
_MEASURED = ("loss", "perplexity", "bits_per_byte", "grad_ratio", "initial_loss", "steps_trained")
_RUN_COLUMNS = ("seed", "status", *_MEASURED, "resumed_from_step", "seconds", "id", "error")
_LATER_RUN_COLUMNS = ("parameters", "signal", "stopped_early", "warmup_steps")  # keep their order
_FORMULA_STARTS = ("=", "+", "-", "@")


def study_frames(runs: Runs) -> Frames:
    return {
        "runs": partial(_with_factors, runs, _run_rows, _RUN_COLUMNS + _LATER_RUN_COLUMNS),
        "curves": partial(_with_factors, runs, _curve_rows, ("seed", *_CURVE_COLUMNS, "id")),
        "blocks": partial(_with_factors, runs, _run_block_rows, ("seed", *_BLOCK_COLUMNS, "id")),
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
    return as_frame(_block_rows(snapshots), _BLOCK_COLUMNS)


def _block_rows(snapshots: Iterable[Snapshot]) -> Iterator[Row]:
    for snapshot in snapshots:
        measured = {name: getattr(snapshot, name) for name in MEASURES}
        for index in range(max(map(len, measured.values()))):
            values = {name: own[index] for name, own in measured.items() if index < len(own)}
            yield {"step": snapshot.step, "block": index + 1, **values}


def to_csv(frame: Frame) -> str:
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(frame)
    table.writerows(map(_inert, row) for row in zip(*frame.values(), strict=True))
    return text.getvalue()


def _with_factors(
    runs: Runs, rows_of: Callable[[CellRuns, RunRecord], Iterable[Row]], columns: Sequence[str]
) -> Frame:
    keys = varied_keys(cell for cell, _ in runs)
    rows = (
        cell.factors | {"seed": run.seed, "id": run.id} | row
        for cell, run in runs
        for row in rows_of(cell, run)
    )
    frame = as_frame(rows, [*keys, *columns])
    return frame | {key: _of_one_type(frame[key]) for key in keys}


def _of_one_type(levels: list[Any]) -> list[Any]:
    """The levels in one type, since polars refuses a column such as [0, "auto"]."""
    kinds = {type(level) for level in levels if level is not None}
    if len(kinds) < 2:
        return levels
    convert: Callable[[Any], Any] = float if kinds == {int, float} else value_label
    return [None if level is None else convert(level) for level in levels]


def _run_rows(cell: CellRuns, run: RunRecord) -> Iterator[Row]:
    yield run_fields(cell, run)


def _curve_rows(_cell: CellRuns, run: RunRecord) -> list[Row]:
    rows: dict[int, Row] = {p.step: {"rate": p.rate, "train_loss": p.loss} for p in run.curve}
    for step, loss in run.validation_losses.items():
        rows.setdefault(step, {})["validation_loss"] = loss
    for point in run.validation:
        rows[point.step].setdefault("rate", point.rate)
    return [{"step": step, **rows[step]} for step in sorted(rows)]


def _run_block_rows(_cell: CellRuns, run: RunRecord) -> Iterator[Row]:
    return _block_rows(run.snapshots)


def _inert(value: Any) -> Any:
    """A CSV value that no spreadsheet runs as a formula: an apostrophe goes before such text."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text[:1] == "\t" else text
