"""The result and figures of a `check`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from normlab.analysis.cells import CellRuns
from normlab.analysis.intervals import minus, over_seeds
from normlab.analysis.labels import value_label
from normlab.experiments.check.finding import need_finding, rule_of_thumb
from normlab.experiments.check.snippets import pytorch_lines, transformers_lines
from normlab.experiments.check.verdict import (
    CheckRecord,
    Need,
    Verdict,
    assess,
    suffices,
    with_stalls,
)
from normlab.records import StudyRecord
from normlab.reporting.figure import PALETTE, Figure
from normlab.reporting.heatmaps import depth_figures
from normlab.reporting.lines import loss_figure, schedule_figure
from normlab.reporting.results import EstimateFields, StudyResult, exponentiated, study_result
from normlab.reporting.summary import Summary, Table
from normlab.reporting.tables import INTERVAL, cell_table, estimate_columns
from normlab.spec import RATE, WARMUP

_OTHER_RATES = "Other rates, with warmup"


@dataclass(frozen=True, repr=False, kw_only=True)
class CheckResult(StudyResult):
    verdict: Verdict
    warmup: int | None  # the shortest that sufficed
    steps_trained: int
    gap: EstimateFields | None
    rule_of_thumb: int | None
    rate_that_trains: float | None
    holds_for: dict[str, Any]
    thresholds: dict[str, float]
    stand_in: bool
    out_of_time: bool
    paste: dict[str, str] | None


def check_report(
    study: StudyRecord, cells: Sequence[CellRuns], notes: list[str]
) -> tuple[CheckResult, list[Figure]]:
    rules = CheckRecord.model_validate(study.experiment[1])
    need = assess(rules, cells)
    on, best = need.with_warmup, need.shortest
    finding = need_finding(need, rules)
    off = with_stalls(need.without_warmup, on, rules)
    tables = [cell_table([off, on])]
    if any("stalled" in with_stalls(cell, on, rules).outcome for cell in cells):
        meaning = "A stalled run came less than half as far from its start as its pair with warmup."
        tables = [replace(tables[0], note=f"{tables[0].note} {meaning}")]
    tables += [_warmup_table(need, rules)] if need.shorter else []
    if need.other_rates:
        tables.append(replace(cell_table(_by_rate(need)), title=_OTHER_RATES, note=""))
    writers = {"pytorch": pytorch_lines, "transformers": transformers_lines}
    paste = {library: lines(best) for library, lines in writers.items() if best}
    text = "\n\n".join(paste.values())
    summary = Summary(study.title, finding, tables, notes, study.command, paste=text)
    result = CheckResult(
        **vars(study_result(study, cells, summary)),
        verdict=need.verdict,
        warmup=best.spec.train.warmup if best else None,
        steps_trained=sum(run.steps_trained for cell in cells for run in cell.runs),
        gap=exponentiated(need.gap),
        rule_of_thumb=rule_of_thumb(on),
        rate_that_trains=need.better_rate.spec.train.lr if need.better_rate else None,
        holds_for={
            "lr": on.spec.train.lr,
            "steps": on.spec.train.steps,
            "batch": on.spec.train.batch if on.data else None,
            "context": on.spec.model.context if on.data else None,
            "seeds": [run.seed for run in on.runs],
            "clip": on.spec.train.clip,
            "schedule": on.spec.train.schedule,
        },
        thresholds={"needs": rules.needs, "helps": rules.helps},
        stand_in=on.spec.model.stand_in,
        out_of_time=rules.out_of_time,
        paste=paste or None,
    )
    return result, _figures(need)


def _figures(need: Need) -> list[Figure]:
    arms = [cell for cell in (need.without_warmup, need.with_warmup) if cell.scores]
    if not arms:
        return []
    figures = [loss_figure(arms)]
    searched = [need.with_warmup, *need.shorter] if need.shorter else _by_rate(need)
    searched.sort(key=lambda cell: cell.stored is not need.with_warmup.stored)
    if len(drawn := [cell for cell in searched if cell.scores][: len(PALETTE) - 1]) > 1:
        # The first colour stays with the arm that has no warmup.
        title = "Shorter warmups" if need.shorter else _OTHER_RATES
        figures.append(replace(loss_figure(drawn, first_colour=1), name="search", title=title))
    return [*figures, schedule_figure(arms), *depth_figures(arms)]


def _by_rate(need: Need) -> list[CellRuns]:
    """The arm with warmup and the other rates, labelled by rate alone."""
    cells = sorted([need.with_warmup, *need.other_rates], key=lambda cell: -cell.spec.train.lr)
    return [cell.relabelled({RATE: cell.spec.train.lr}) for cell in cells]


def _warmup_table(need: Need, rules: CheckRecord) -> Table:
    on = need.with_warmup
    enough = [suffices(cell, on, rules) for cell in need.shorter]
    rows = [
        [
            value_label(cell.factors[WARMUP]),
            with_stalls(cell, on, rules).outcome,
            cell.loss.value_text if cell.loss else "n/a",
            *estimate_columns(over_seeds(minus(cell.scores, on.scores))),
            "yes" if is_enough else "no" if cell.is_done else "not known",
        ]
        for cell, is_enough in zip(need.shorter, enough, strict=True)
    ]
    return Table(
        "Shorter warmups",
        ["Warmup", "Status", on.measure.capitalize(), "Gap", INTERVAL, "Suffices"],
        rows,
        f"The gap is to a warmup of {on.factors[WARMUP]}. One suffices if every seed trains and "
        f"its mean gap is at most {rules.helps:g}. Take more than the shortest for a margin.",
        frozenset(index for index, is_enough in enumerate(enough) if not is_enough),
    )
