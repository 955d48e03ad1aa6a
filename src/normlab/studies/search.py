"""A study's runs as rungs of the search, for the highest safe rate and for the best one.

With `search.best_rate`, the first seed goes up to 6 rates past the grid's edge until its best is
inside, and the others run at that rate. So that seed flatters every recipe a little. Quick looks
find the highest rate that starts without warmup.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from normlab.core.readings import Start
from normlab.core.records import Issue, RunRecord
from normlab.core.spec import RATE
from normlab.core.text import rounded
from normlab.probe.judging.look import has_dipped
from normlab.probe.judging.thresholds import FEWEST_STEPS, SAFE_MARGIN, WEAK
from normlab.reporting.cells import CellRuns, Factors, by_rate, grouped, minus
from normlab.studies.ladder import Rung, around, highest_learning, toward_edge, toward_learning

NextRuns = tuple[float, Sequence[int]]  # a rate, and the seeds to run at it

LOOK_SEEDS = 2
MOST_ADDED_RATES = 6  # to a grid, in search of its best
_MOST_CONFIRMED = 3  # best rates, each of which may fail in a later seed
_USUAL_RATIO = 2.0  # between rates, if a grid has only one
_MOST_RATES = 8  # of the looks
_MOST_FRUITLESS = 3  # rates that are unclear, and so slow to try; or any, for a faulty model
# The faults that can keep a model from learning at any rate. Others only make it worse.
_BLOCKING = (
    "backward-fails",
    "broken-norm",
    "detached-skip",
    "logits-too-large",
    "mixes-batch",
    "non-finite",
    "output-is-softmax",
    "skip-bypasses-sublayer",
    "skip-counted-twice",
    "unregistered-weights",
)


@dataclass(frozen=True)
class Look:
    """The runs without warmup at one rate. A whole trial takes the place of its seed's look."""

    cell: CellRuns
    runs: Collection[RunRecord]

    @property
    def rate(self) -> float:
        return self.cell.rate

    @property
    def failures(self) -> list[RunRecord]:
        # Without a signal, as in release 0.1.0, a collapse cannot be told from a plateau.
        proven = (run for run in self.runs if not run.is_judged_by_loss_alone)
        diverged = [run for run in self.runs if run.status == "diverged"]
        return [run for run in proven if run.status == "collapsed"] + diverged

    @property
    def start(self) -> Start:
        """What the search goes by: one seed that fails is a collapse."""
        if self.failures:
            return "collapses"
        is_done = len(self.runs) >= max(1, len(self.cell.record.runs))
        is_long_enough = self.cell.spec.train.steps >= FEWEST_STEPS
        trains = all(run.status == "trained" and not run.is_marginal for run in self.runs)
        return "learns" if is_done and is_long_enough and trains else "unclear"

    @property
    def answer(self) -> Start:
        """What the user is told. Looks whose seeds disagree are at the edge, and so unclear."""
        is_proven = not self.cell.is_look or any(run not in self.cell.runs for run in self.failures)
        is_split = 0 < len(self.failures) < len(self.runs)
        return "unclear" if is_split and not is_proven else self.start

    @property
    def is_slow(self) -> bool:
        """True if it is unclear though healthy, so that a higher rate is likelier to start."""
        return self.start == "unclear" and all(
            (run.signal is None or run.signal >= WEAK)
            and not has_dipped([each.head for each in run.snapshots])
            and (run.loss or 0) <= (run.initial_loss or 0)
            for run in self.runs
        )


def rungs_of(looks: Sequence[Look]) -> list[Rung]:
    return [Rung(look.rate, look.start, look.is_slow) for look in looks]


def highest_start(looks: Sequence[Look]) -> float | None:
    return highest_learning(rungs_of(looks))


def split_looks(cells: Sequence[CellRuns]) -> tuple[list[CellRuns], list[Look]]:
    """The whole trials, and the looks: first at the user's rate, then in the search's order."""
    trials = [cell for cell in cells if not cell.is_look]
    first, *others = [cell for cell in cells if cell.is_look] or trials[:1]
    by_seed = {run.seed: run for run in [*first.runs, *trials[0].runs]}
    return trials, [Look(first, [*by_seed.values()]), *(Look(c, c.runs) for c in others)]


def next_rate(looks: Sequence[Look]) -> float | None:
    """The rate to look at next: up or down until the outcome changes, then once in between."""
    safe, first = highest_start(looks), looks[0]
    is_faulty = not safe and bool(blocking_faults(first.cell))
    fruitless = sum(is_faulty or look.start == "unclear" for look in looks)
    is_spent = len(looks) >= _MOST_RATES or fruitless >= _MOST_FRUITLESS
    if is_spent or first.cell.spec.train.steps < FEWEST_STEPS:
        return None
    if not all(look.cell.is_done for look in looks) or all(map(never_read_input, first.runs)):
        return None
    return toward_edge(rungs_of(looks))


def safe_rate(looks: Sequence[Look]) -> float | None:
    """The highest rate that is safe without warmup, with its margin under the edge."""
    return rounded(highest / SAFE_MARGIN, 2) if (highest := highest_start(looks)) else None


def blocking_faults(cell: CellRuns) -> list[Issue]:
    return [issue for issue in cell.findings if issue.code in _BLOCKING]


def never_read_input(run: RunRecord) -> bool:
    if run.loss is None or run.baseline is None or run.signal is not None:
        return False
    head = run.snapshots[0].head
    return math.isclose(run.baseline, run.loss, rel_tol=1e-6) or (head or 1) < 1e-12


def toward_best(cells: Sequence[CellRuns], seeds: Sequence[int], given: int) -> NextRuns | None:
    """The next step toward the best rate, given a grid of `given` rates to start from.

    The first seed goes on past the grid's edge until its best rate is inside. The other seeds
    then run at that rate; if one fails there, the next best takes its place.
    Their spread shows whether the edges are really worse, or the first seed must go further.
    """
    cells = by_rate(cells)
    rates, first = [cell.rate for cell in cells], seeds[0]
    trained = [cell for cell in cells if cell.stored[first].status == "trained"]
    ranked = sorted(trained, key=lambda cell: cell.scores[first])[:_MOST_CONFIRMED]
    best = next((cell for cell in ranked if cell.trains), None)
    is_slow = [cell.stored[first].status == "plateau" for cell in cells]
    rungs = [Rung(rate, "unclear", slow) for rate, slow in zip(rates, is_slow, strict=True)]
    edge = open_edge(cells, best) if best else None
    is_low = edge is cells[0] if best else not is_slow[0]
    outer, *inner = rates if is_low else rates[::-1]
    stride = max(outer / inner[0], inner[0] / outer) if inner else _USUAL_RATIO
    if best:
        rate = around(edge.rate, rungs, stride, digits=3) if edge else None
    else:
        rate = None if ranked else toward_learning(rungs, stride, digits=3)
    if rate and rate not in rates and len(cells) < given + MOST_ADDED_RATES:
        return rate, [first]
    return (best.rate, seeds) if best and len(best.record.runs) < len(seeds) else None


def open_edge(cells: Sequence[CellRuns], best: CellRuns) -> CellRuns | None:
    """The better end of a sweep, if it trails `best` by no more than the seeds of `best` differ."""
    spread = max(best.scores.values()) - min(best.scores.values())
    ends = [cell for cell in (cells[0], cells[-1]) if cell.trains]
    gaps = [(max(minus(c.scores, best.scores).values(), default=math.inf), c) for c in ends]
    gap, edge = min(gaps, key=lambda pair: pair[0], default=(math.inf, None))
    return edge if edge is best or gap < spread else None


def toward_highest(looks: Sequence[Look], seeds: Sequence[int]) -> NextRuns | None:
    """The next step of `next_rate` on one seed, and at its end a second seed to confirm it."""
    if rate := next_rate(looks):
        return rate, seeds[:1]
    safe, both = highest_start(looks), seeds[:LOOK_SEEDS]
    is_unconfirmed = any(look.rate == safe and len(look.runs) < len(both) for look in looks)
    return (safe, both) if safe and is_unconfirmed else None


def looks_by_recipe(cells: Sequence[CellRuns]) -> dict[Factors, list[Look]]:
    groups = grouped((cell for cell in cells if cell.is_look), across=[RATE])
    return {recipe: [Look(cell, cell.runs) for cell in own] for recipe, own in groups.items()}
