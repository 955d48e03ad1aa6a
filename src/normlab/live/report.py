"""The result, page and files of a watched run."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from normlab.core.paths import command_line
from normlab.core.readings import Reading, Status
from normlab.core.records import MEASURES
from normlab.core.store.folder import Store
from normlab.core.text import count, number
from normlab.live.figures import watch_figures
from normlab.live.records import WatchRecord
from normlab.reporting.files import PAGE, write_report
from normlab.reporting.finding import Finding
from normlab.reporting.frames import Frames, as_frame, block_frame
from normlab.reporting.results import Result
from normlab.reporting.summary import Summary, Table
from normlab.reporting.tensorboard import Scalars, snapshot_scalars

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


@dataclass(frozen=True, repr=False, kw_only=True)
class WatchResult(Result):
    status: Status
    signal: float | None
    finding: str
    findings: list[dict[str, Any]]  # each with code, step, message and remedy
    steps: int
    ending: str
    command: str
    model: str
    parameters: int
    blocks: list[str]
    notes: list[str]
    readings: list[dict[str, Any]]


def watch_result(record: WatchRecord, store: Store | None) -> WatchResult:
    details = [f"{alarm.message} {alarm.remedy}" for alarm in record.findings]
    finding = Finding(
        f"After {count(record.steps, 'step')}: {record.status}. {_meaning(record)}", details
    )
    notes = [*record.notes, *filter(None, [_ENDINGS.get(record.ending)])]
    title = f"Is {record.name or 'the model'} still reading its input?"
    return WatchResult(
        _summary=Summary(title, finding, _tables(record), notes, record.command),
        _figures=watch_figures(record),
        _frames=_frames(list(record.readings)),
        report_path=store.out / PAGE if store else None,
        finding=str(finding),
        command=command_line(record.command),
        notes=notes,
        **record.model_dump(exclude={"name", "command", "stack_ends", "notes"}),
    )


def save_watch(
    store: Store, record: WatchRecord, warn: Callable[[str], None], exports: bool
) -> WatchResult:
    """Without `exports`, the figures are on the page only."""
    result = watch_result(record, store)
    return write_report(store, result, result._figures, warn, _to_csv(record), exports=exports)


def watch_scalars(record: WatchRecord) -> Scalars:
    return [
        (each.step, {"train/loss": each.loss, "train/rate": each.rate} | snapshot_scalars(each))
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
