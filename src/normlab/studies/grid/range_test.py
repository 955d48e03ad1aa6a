"""A range test: the rate rises for the whole run, to show how high a rate each recipe survives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from normlab.core.records import RunRecord, perplexity
from normlab.core.text import listing, number
from normlab.reporting.cells import CellRuns
from normlab.reporting.finding import Finding
from normlab.reporting.intervals import Estimate, estimate
from normlab.reporting.summary import Table
from normlab.reporting.tables import INTERVAL, estimate_columns

_MARGIN = math.log(1.05)
_LATE = 0.9  # of the peak rate


@dataclass(frozen=True)
class Survival:
    cell: CellRuns
    log_rate: Estimate | None  # None if a seed never gained on its start
    lowest: float  # the mean over seeds of each run's lowest score

    @property
    def outlasts_ramp(self) -> bool:
        peak = self.cell.spec.train.lr
        return self.log_rate is not None and math.exp(self.log_rate.mean) > _LATE * peak

    @property
    def stops_at_unigram(self) -> bool:
        unigram = self.cell.data.baselines.unigram if self.cell.data else math.inf
        return self.log_rate is not None and self.lowest > math.log(unigram) - _MARGIN


def survivals(cells: Sequence[CellRuns]) -> list[Survival]:
    """Highest first. None unless every cell's warmup is its whole run, with validation."""
    trains = [cell.spec.train for cell in cells]
    if not all(train.validate_every and train.warmup == train.steps for train in trains):
        return []
    found = []
    for cell in (cell for cell in cells if cell.scores):
        rates, lowest = zip(*(_last_gain(cell, run) for run in cell.runs), strict=True)
        log_rate = estimate([*map(math.log, rates)]) if all(rates) else None
        found.append(Survival(cell, log_rate, fmean(lowest)))
    return sorted(found, key=lambda each: -each.log_rate.mean if each.log_rate else math.inf)


def _last_gain(cell: CellRuns, run: RunRecord) -> tuple[float, float]:
    """The rate at the first validation near the run's lowest score, and that score.

    The rate is 0 if that is the validation before any update.
    """
    start = cell.cap(run) if run.initial_loss is None else cell.score(run.initial_loss)
    scored = [(p.rate, cell.score(p.loss)) for p in run.validation if p.loss is not None]
    scored.insert(0, (0.0, start))
    lowest = min(score for _, score in scored)
    return next(rate for rate, score in scored if score <= lowest + _MARGIN), lowest


def survival_table(found: Sequence[Survival]) -> Table:
    rows = []
    for each in found:
        rate, interval = estimate_columns(each.log_rate)
        rate += " (edge)" * each.outlasts_ramp
        rows.append([each.cell.label, rate, interval, number(perplexity(each.lowest))])
    measure = found[0].cell.measure
    return Table(
        "The highest rate survived",
        ["Cell", "Rate", INTERVAL, f"Lowest {measure}"],
        rows,
        f"The rate at which validation {measure} first comes within {math.expm1(_MARGIN):.0%} of "
        "the run's lowest: beyond it, the run stalls or gets worse. The geometric mean over seeds.",
    )


def survival_finding(found: Sequence[Survival]) -> Finding:
    def named(test: Callable[[Survival], bool], text: str) -> list[str]:
        labels = [f"“{each.cell.label}”" for each in found if test(each)]
        return [text.format(listing(labels))] if labels else []

    rates = [
        f"“{each.cell.label}” gains up to {each.log_rate.value_text}"
        for each in found
        if each.log_rate
    ]
    said = []
    if rates:
        said.append(f"As the rate rises, {', and '.join(rates[:1] + rates[1:][-1:])}.")
        said.append("A run also stops gaining once it has learned what it can, whatever its rate.")
    said += named(
        lambda each: not each.log_rate,
        "A run of {} never gained on its start: the ramp ends too low, or rises too fast.",
    )
    said += named(lambda each: each.outlasts_ramp, "The ramp ends too low to tell for {}.")
    said += named(lambda each: each.stops_at_unigram, "Nothing beyond the unigram is gained by {}.")
    return Finding(said[0], said[1:])
