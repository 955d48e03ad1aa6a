"""The result, page and files of a watched run, and of several side by side."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from normlab.core.paths import command_line
from normlab.core.readings import MEASURES, Reading, WatchRecord, WatchStatus, scalars
from normlab.core.store.folder import PAGE, Store
from normlab.core.text import count, number, percent, rate_text
from normlab.reporting.files import write_report
from normlab.reporting.finding import Answer
from normlab.reporting.frames import Frame, as_frame, block_frame, to_csv
from normlab.reporting.results import Result
from normlab.reporting.summary import Summary, Table
from normlab.reporting.tensorboard import Scalars
from normlab.reporting.watched_figures import compared_figures, watch_figures

_MEANINGS = {
    "learning": "The predictions fit their own labels better than others', and no fault stands.",
    "plateau": "No gain from the input shows yet, and no fault. Many runs leave such a plateau.",
    "collapsed": "The model has stopped reading its input.",
    "diverged": "The loss has left the range in which a run can learn.",
    "failing": "A fault stands, or the run is worse than it was.",
    "unknown": "No fault shows, but nothing that was measured can prove that it learns.",
}
_ENDINGS = {"stopped": "Stopped by the watcher", "interrupted": "Interrupted", "killed": "Killed"}
_ACTIONS = {
    "skip": "skipped {}",
    "cap": "held the rate",
    "rewind": "went back",
    "give-up": "gave up",
}
_TROUBLES = ("collapsed", "diverged", "failing")
_UNLISTED = ("name", "command", "stack_ends", "updates_ahead", "updated", "restraint")
_CURVE_COLUMNS = ("step", "rate", "train_loss", "gain")
_MOST_ROWS = 24


@dataclass(frozen=True, repr=False, kw_only=True)
class WatchResult(Result):
    status: WatchStatus
    signal: float | None
    finding: str
    findings: list[dict[str, Any]]  # each with code, step, message, remedy, until and cause
    # each with its `step`, `cause`, `message`, `action` (`skip`, `cap`, `rewind` or `give-up`),
    # `back_to`, `scale`, `held_at` and `times`
    rescues: list[dict[str, Any]]
    # what to put in the script after a rescue: `text`, `peak`, `warmup`, `cap`, `clip`,
    # `skips_non_finite` and `drops_non_finite_inputs`
    advice: dict[str, Any] | None
    steps: int
    ending: str  # `running`, `finished`, `stopped`, `killed` or `interrupted`
    error: str
    resumes: list[int]  # the steps from which it was resumed
    command: str  # without its values, apart from numbers, the program and its script
    model: str
    parameters: int
    blocks: list[str]
    notes: list[str]  # whatever could not be measured
    readings: list[dict[str, Any]]  # the first 24, the last 24, and an even spread: 160 at most


@dataclass(frozen=True, repr=False, kw_only=True)
class ComparisonResult(Result):
    finding: str
    watched: list[dict[str, Any]]  # each run's document, with its folder


def watch_result(record: WatchRecord, folder: Path | None) -> WatchResult:
    answer = Answer(_headline(record), _story(record))
    summary = Summary(
        f"How is {record.name or 'the model'} training?",
        answer,
        [*_rescue_table(record), *_block_table(record)],
        [*record.notes, *(f"It was resumed from step {step:,}." for step in record.resumes)],
        record.command,
        is_alarming=_is_in_trouble(record),
        updated=record.updated,
        is_running=record.ending == "running",
    )
    curves = [
        {"step": each.step, "rate": each.rate, "train_loss": each.loss, "gain": each.gain}
        for each in record.readings
    ]
    return WatchResult(
        _summary=summary,
        _figures=watch_figures(record),
        _frames={
            "curves": partial(as_frame, curves, _CURVE_COLUMNS),
            "blocks": partial(block_frame, [*record.readings]),
        },
        report_path=folder / PAGE if folder else None,
        finding=str(answer),
        command=command_line(record.command),
        **{name: value for name, value in asdict(record).items() if name not in _UNLISTED},
    )


def save_watch(
    store: Store, record: WatchRecord, warn: Callable[[str], None], exports: bool
) -> WatchResult:
    """Write a watched run's report. Without `exports`, the figures are on the page only."""
    result = watch_result(record, store.out)
    table = to_csv(_readings_frame(record))
    return write_report(store, result, result._figures, warn, table, exports=exports)


def save_comparison(
    store: Store, records: Mapping[str, WatchRecord], warn: Callable[[str], None]
) -> ComparisonResult:
    """Write one report of several watched runs, which are keyed by their folders' labels."""
    rows = []
    for label, record in records.items():
        last = record.readings[-1] if record.readings else Reading(step=0)
        rates = [each.rate for each in record.readings if each.rate is not None]
        findings = [f"{each.code} at {each.step:,}" for each in record.findings]
        findings += [f"rescue at {each.step:,}: {each.action}" for each in record.rescues]
        ending = _ENDINGS.get(record.ending, "Still running" * (record.ending == "running"))
        rows.append(
            [
                label,
                record.status + f"; {ending.lower()}" * bool(ending),
                f"{record.steps:,}",
                rate_text(max(rates)) if rates else "n/a",
                number(last.loss),
                "n/a" if last.gain is None else percent(max(0, last.gain)),
                "\n".join(findings) or "none",
            ]
        )
    troubled = [index for index, each in enumerate(records.values()) if _is_in_trouble(each)]
    headers = ["Run", "Status", "Steps", "Peak rate", "Last loss", "Gain", "Findings"]
    learning = sum(r.status == "learning" and not _is_in_trouble(r) for r in records.values())
    answer = Answer(
        f"Of {len(records)} runs, {learning} learning and {len(troubled)} in trouble.",
        [f"{label}: {each.findings[0]}" for label, each in records.items() if each.findings],
    )
    table = Table("The runs", headers, rows, alarming=frozenset(troubled))
    result = ComparisonResult(
        _summary=Summary("Watched runs, side by side", answer, [table], []),
        finding=str(answer),
        watched=[{"folder": n} | watch_result(own, None).to_dict() for n, own in records.items()],
    )
    return write_report(store, result, compared_figures(records), warn)


def watch_scalars(record: WatchRecord) -> Scalars:
    return [
        (r.step, {"train/loss": r.loss, "train/rate": r.rate, "train/gain": r.gain} | scalars(r))
        for r in record.readings
    ]


def _is_in_trouble(record: WatchRecord) -> bool:
    return record.status in _TROUBLES or record.ending in ("interrupted", "killed")


def _headline(record: WatchRecord) -> str:
    steps = count(record.steps, "step")
    if record.ending not in _ENDINGS:
        saves = sum(each.action != "give-up" for each in record.rescues)
        steps += f" and {count(saves, 'rescue')}" * bool(saves)
        return f"After {steps}: {record.status}. {_MEANINGS[record.status]}"
    is_crash = record.error and not record.error.startswith("KeyboardInterrupt")
    ending = f"Crashed with {record.error}," if is_crash else _ENDINGS[record.ending]
    return f"{ending} after {steps}. Its status until then: {record.status}."


def _story(record: WatchRecord) -> list[str]:
    """The findings and rescues in their order. A finding that a rescue ended needs no remedy."""
    answered = {(each.cause, each.step) for each in record.rescues if each.action == "skip"}
    rewinds = {each.step for each in record.rescues if each.action == "rewind"}
    told = [
        (each.step, each.message if is_answered else str(each))
        for each in record.findings
        for is_answered in [each.until in rewinds or (each.code, each.step) in answered]
    ]
    told += [(each.step, each.message) for each in record.rescues]
    advice = [record.advice.text] if record.advice else []
    return [*(text for _, text in sorted(told, key=lambda pair: pair[0])), *advice]


def _rescue_table(record: WatchRecord) -> list[Table]:
    rows = [
        [
            f"{each.step:,}",
            each.cause,
            _ACTIONS[each.action].format(count(each.times, "update")),
            "none" if each.back_to is None else f"{each.back_to + 1:,} to {each.step:,}",
            percent(each.scale),
        ]
        for each in record.rescues
    ]
    headers = ["Step", "Cause", "Rescue", "Steps undone", "Of the script's rate"]
    note = "A checkpoint from steps that were undone holds weights that the run has given up."
    return [Table("Rescues", headers, rows, note)] * bool(rows)


def _block_table(record: WatchRecord) -> list[Table]:
    if not record.readings or not record.blocks:
        return []
    last = next((r for r in reversed(record.readings) if any(r.gradient)), record.readings[-1])
    measures = ("signal", "gradient", "update", "logit", "entropy")
    names = [name for name in measures if any(getattr(last, name))]
    stride = -(-len(record.blocks) // _MOST_ROWS)
    rows = [
        [f"{index + 1}: {record.blocks[index]}", *(number(getattr(last, n)[index]) for n in names)]
        for index in range(len(record.blocks))[::-stride][::-1]
    ]
    if "signal" in names and last.head is not None:
        rows.append(["Head", number(last.head), *[""] * (len(names) - 1)])
    note = f"{record.model}, with {count(record.parameters, 'weight')}. The charts tell more."
    return [Table(f"At step {last.step:,}", ["Block", *map(str.capitalize, names)], rows, note)]


def _readings_frame(record: WatchRecord) -> Frame:
    """A row for each block of each reading, and one for its head."""
    rows = []
    for reading in record.readings:
        shared = {"step": reading.step, "rate": reading.rate, "loss": reading.loss}
        for index in range(len(record.blocks)):
            measured = {n: own[index] for n in MEASURES if index < len(own := getattr(reading, n))}
            rows.append(shared | {"block": index + 1} | measured)
        rows.append(shared | {"block": "head", "signal": reading.head})
    return as_frame(rows, ("step", "rate", "loss", "block", *MEASURES))
