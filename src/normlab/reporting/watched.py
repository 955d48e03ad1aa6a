"""The result, page and files of a watched run."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from normlab.core.paths import command_line
from normlab.core.readings import MEASURES, Reading, Status, WatchRecord, scalars
from normlab.core.store.folder import PAGE, Store
from normlab.core.text import count, number
from normlab.reporting.figure import (
    DASHES,
    GREY,
    PALETTE,
    Figure,
    Line,
    Spec,
    layer,
    quantity,
    short,
    tooltip,
)
from normlab.reporting.files import write_report
from normlab.reporting.finding import Answer
from normlab.reporting.frames import Frames, as_frame, block_frame
from normlab.reporting.heatmaps import heatmap
from normlab.reporting.line_layout import early_step_axis, line_layers
from normlab.reporting.measures import CAPTIONS
from normlab.reporting.results import Result
from normlab.reporting.summary import Summary, Table
from normlab.reporting.tensorboard import Scalars

TOO_EARLY = (
    "the loss is not falling, and it is too early to tell. The input still reaches the output, "
    "and many runs leave such a plateau."
)
_ENDINGS = {
    "running": "The run had not ended when this was written.",
    "stopped": "The watcher stopped the run.",
    "interrupted": "The run ended with an error or was interrupted.",
}
_MOST_ROWS = 24
_UNLISTED = ("name", "command", "stack_ends", "notes")

Series = dict[str, list[float | None]]  # by label, with a value for each reading


@dataclass(frozen=True, repr=False, kw_only=True)
class WatchResult(Result):
    status: Status
    signal: float | None
    finding: str
    findings: list[dict[str, Any]]  # each with code, step, message and remedy
    steps: int
    ending: str
    error: str
    command: str
    model: str
    parameters: int
    blocks: list[str]
    notes: list[str]
    readings: list[dict[str, Any]]


def watch_result(record: WatchRecord, folder: Path | None) -> WatchResult:
    details = [f"{alarm.message} {alarm.remedy}" for alarm in record.findings]
    finding = Answer(
        f"After {count(record.steps, 'step')}: {record.status}. {_meaning(record)}", details
    )
    notes = [*record.notes, *filter(None, [_ENDINGS.get(record.ending)])]
    title = f"Is {record.name or 'the model'} still reading its input?"
    return WatchResult(
        _summary=Summary(title, finding, _tables(record), notes, record.command),
        _figures=watch_figures(record),
        _frames=_frames(list(record.readings)),
        report_path=folder / PAGE if folder else None,
        finding=str(finding),
        command=command_line(record.command),
        notes=notes,
        **{name: value for name, value in asdict(record).items() if name not in _UNLISTED},
    )


def save_watch(
    store: Store, record: WatchRecord, warn: Callable[[str], None], exports: bool
) -> WatchResult:
    """Without `exports`, the figures are on the page only."""
    result = watch_result(record, store.out)
    return write_report(store, result, result._figures, warn, _to_csv(record), exports=exports)


def watch_scalars(record: WatchRecord) -> Scalars:
    return [
        (each.step, {"train/loss": each.loss, "train/rate": each.rate} | scalars(each))
        for each in record.readings
    ]


def _frames(readings: Sequence[Reading]) -> Frames:
    curves = [{"step": r.step, "rate": r.rate, "train_loss": r.loss} for r in readings]
    return {
        "curves": partial(as_frame, curves, ("step", "rate", "train_loss")),
        "blocks": partial(block_frame, readings),
    }


def _meaning(record: WatchRecord) -> str:
    if record.status == "collapsed":
        return "The model has stopped reading its input."
    if record.status == "diverged":
        return "The loss has left the range in which a run can learn."
    if record.signal is None:
        return "The signal was not measured, so there is no telling whether the input is read."
    if record.status == "learning":
        return "The loss has fallen, and the output depends on the input."
    return "It is too early to tell. The input still reaches the output, but no gain shows yet."


def _tables(record: WatchRecord) -> list[Table]:
    if not record.readings or not record.blocks:
        return []
    last = next((r for r in reversed(record.readings) if r.head), record.readings[-1])
    names = [
        name for name in ("signal", "gradient", "update", "logit", "entropy") if getattr(last, name)
    ]
    stride = -(-len(record.blocks) // _MOST_ROWS)
    rows = [
        [f"{index + 1}: {record.blocks[index]}", *(number(getattr(last, n)[index]) for n in names)]
        for index in range(len(record.blocks))[::-stride][::-1]
    ]
    if last.head is not None:
        rows.append(["Head", number(last.head), *[""] * (len(names) - 1)])
    note = (
        f"{record.model}, with {count(record.parameters, 'weight')}. The signal is the share of a "
        "block's output that depends on the input. The charts explain the other columns."
    )
    return [Table(f"At step {last.step:,}", ["Block", *map(str.capitalize, names)], rows, note)]


def _to_csv(record: WatchRecord) -> str:
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(["step", "rate", "loss", "block", *MEASURES])
    for reading in record.readings:
        opening = [reading.step, reading.rate, reading.loss]
        for index in range(len(record.blocks)):
            values = (getattr(reading, name)[index : index + 1] or [None] for name in MEASURES)
            table.writerow([*opening, index + 1, *(value for [value] in values)])
        table.writerow(
            [*opening, "head", *(reading.head if n == "signal" else None for n in MEASURES)]
        )
    return text.getvalue()


def watch_figures(record: WatchRecord) -> list[Figure]:
    readings = record.readings
    signals: Series = {"at the head": [reading.head for reading in readings]}
    for end in record.stack_ends[-3:]:
        signals[f"after block {end}"] = [r.signal[end - 1] if r.signal else None for r in readings]
    log_scale = {"scale": {"type": "log"}, "axis": {"format": "~e", "tickCount": 8}}
    rates = {"domainMax": 1.1 * max((each.rate or 0 for each in readings), default=0) or 1}
    lines = [
        _over_steps(
            record,
            Figure(
                "head-signal",
                "The signal that reaches the output",
                "The share that depends on the input, on a logarithmic scale. A dip that comes "
                "back is harmless. Early steps are stretched, and a dashed line marks a finding.",
            ),
            signals,
            quantity("value", "signal", **log_scale),
        ),
        _over_steps(
            record,
            Figure(
                "loss",
                "The training loss",
                "What the script passed to backward(), averaged between readings. It falls at "
                "first even in a doomed run, which learns how common each answer is.",
            ),
            {"loss": [reading.loss for reading in readings]},
            quantity("value", "loss", scale={"zero": False}),
        ),
        _over_steps(
            record,
            Figure("schedule", "The learning rate", "As really applied, in the highest group."),
            {"rate": [reading.rate for reading in readings]},
            quantity("value", "learning rate", axis={"tickCount": 4, "format": "~g"}, scale=rates),
        ),
    ]
    maps = [heatmap(measure, {"": readings}) for measure in CAPTIONS if measure != "likeness"]
    return [figure for figure in (lines[0], maps[0], *lines[1:], *maps[1:]) if figure]


def _over_steps(record: WatchRecord, figure: Figure, series: Series, y: Spec) -> Figure | None:
    rows = [
        {"series": label, "step": reading.step, "value": short(value)}
        for label, values in series.items()
        for reading, value in zip(record.readings, values, strict=True)
        if value is not None
    ]
    if not rows:
        return None
    lines = [Line(*look) for look in zip(series, PALETTE, DASHES, strict=False)]
    x = early_step_axis(record.steps)
    curves = line_layers(lines, rows, x, y, tooltip(step="step", value=y["title"]), "series")
    marks = [{"step": alarm.step, "code": alarm.code} for alarm in record.findings]
    encoding = {"x": x, "tooltip": tooltip(code="finding", step="step")}
    rules = layer("rule", encoding, color=GREY, strokeDash=[4, 3], clip=True)
    panel = {"height": 220, "layer": [{"data": {"values": marks}, **rules}, curves]}
    return Figure(figure.name, figure.title, figure.reading, [panel], lines)
