"""Whether a model starts without warmup, and the highest rate at which it does."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from normlab.core.records import RunRecord
from normlab.probe.judging.thresholds import FEWEST_STEPS, WEAK
from normlab.reporting.cells import CellRuns
from normlab.studies.check.suspects import blocking_faults, never_read_input

Start = Literal["collapses", "learns", "unclear"]
_RATE_STEP, _MOST_RATES = 3, 8
_MOST_FRUITLESS = 3  # rates that are unclear, and so slow to try; or any, for a faulty model


@dataclass(frozen=True)
class Look:
    """The runs without warmup at one rate. A whole trial takes the place of its seed's look."""

    cell: CellRuns
    runs: Collection[RunRecord]

    @property
    def rate(self) -> float:
        return self.cell.spec.train.lr

    @property
    def failures(self) -> list[RunRecord]:
        # Without a signal, as in release 0.1.0, a collapse cannot be told from a plateau.
        proven = (run for run in self.runs if not run.is_judged_by_loss_alone)
        diverged = [run for run in self.runs if run.status == "diverged"]
        return [run for run in proven if run.status == "collapsed"] + diverged

    @property
    def start(self) -> Start:
        if self.failures:
            return "collapses"
        is_done = len(self.runs) >= max(1, len(self.cell.record.runs))
        is_long_enough = self.cell.spec.train.steps >= FEWEST_STEPS
        trains = all(run.status == "trained" for run in self.runs)
        return "learns" if is_done and is_long_enough and trains else "unclear"

    @property
    def is_slow(self) -> bool:
        """Unclear though healthy, so that a higher rate is likelier to start than a lower one."""
        return self.start == "unclear" and all(
            (run.signal is None or run.signal >= WEAK)
            and (run.loss or 0) <= (run.initial_loss or 0)
            for run in self.runs
        )


def split_looks(cells: Sequence[CellRuns]) -> tuple[list[CellRuns], list[Look]]:
    """The whole trials, and the looks: first at the user's rate, then in the search's order."""
    trials = [cell for cell in cells if cell.record.until != "start"]
    first, *others = [cell for cell in cells if cell.record.until == "start"] or trials[:1]
    by_seed = {run.seed: run for run in [*first.runs, *trials[0].runs]}
    return trials, [Look(first, [*by_seed.values()]), *(Look(c, c.runs) for c in others)]


def highest_safe(looks: Sequence[Look]) -> Look | None:
    """A rate above one that collapsed is not safe, whatever its own seeds did."""
    ceiling = min((look.rate for look in looks if look.start == "collapses"), default=math.inf)
    safe = [look for look in looks if look.start == "learns" and look.rate < ceiling]
    return max(safe, key=lambda look: look.rate, default=None)


def next_rate(looks: Sequence[Look]) -> float | None:
    """Steps up or down until the outcome changes, then halves that step once."""
    ladder, safe, first = sorted(looks, key=lambda look: look.rate), highest_safe(looks), looks[0]
    is_faulty = not safe and bool(blocking_faults(first.cell))
    fruitless = sum(is_faulty or look.start == "unclear" for look in looks)
    is_spent = len(looks) >= _MOST_RATES or fruitless >= _MOST_FRUITLESS
    if is_spent or first.cell.spec.train.steps < FEWEST_STEPS:
        return None
    if not all(look.cell.is_done for look in looks) or all(map(never_read_input, first.runs)):
        return None
    if safe and (above := [look.rate for look in ladder if look.rate > safe.rate]):
        return _rounded(math.sqrt(safe.rate * above[0])) if above[0] > 2 * safe.rate else None
    if not safe and not ladder[0].is_slow:
        return _rounded(ladder[0].rate / _RATE_STEP)
    return _rounded(ladder[-1].rate * _RATE_STEP) if safe or ladder[-1].is_slow else None


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
