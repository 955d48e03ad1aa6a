"""What warmup is worth to each placement, and how a recipe fares across learning rates."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from normlab.core.labels import cell_label, factor_label
from normlab.core.records import Record
from normlab.core.spec import PLACEMENT, RATE, WARMUP
from normlab.reporting.cells import CellRuns, Factors, grouped
from normlab.reporting.intervals import Estimate, minus, over_seeds


class GridRecord(Record):
    seeks_best: bool = False  # so only each recipe's best rate has every seed


def model_name(cell: CellRuns) -> str:
    if cell.record.target:
        return "the stand-in" if cell.spec.model.stand_in else "the model"
    return cell_label({PLACEMENT: cell.factors.get(PLACEMENT, cell.spec.model.placement)})


@dataclass(frozen=True)
class WarmupPair:
    """One recipe with its shortest warmup, usually none, and with the longest that trains."""

    short: CellRuns
    long: CellRuns

    @property
    def placement(self) -> str:
        name = self.short.factors.get(PLACEMENT, self.short.spec.model.placement)
        return "" if self.short.record.target else str(name)

    @property
    def name(self) -> str:
        return model_name(self.short)

    @property
    def without(self) -> str:
        if self.short.spec.train.warmup == 0:
            return "without warmup"
        return f"with {factor_label(WARMUP, self.short.factors[WARMUP])}"

    @property
    def penalties(self) -> dict[int, float]:
        return minus(self.short.scores, self.long.scores)

    @property
    def needs_warmup(self) -> bool:
        return self.short.fails and self.long.trains

    @property
    def always_trains(self) -> bool:
        return self.short.trains and self.long.trains

    @property
    def never_trains(self) -> bool:
        return self.short.fails and self.long.fails


@dataclass(frozen=True)
class Interaction:
    """The penalty of dropping warmup in `pair`, less that in `reference`, paired by seed."""

    where: Factors
    pair: WarmupPair
    reference: WarmupPair
    difference: Estimate

    @property
    def verdict(self) -> Literal["matters-more", "matters-less", "cannot-tell"]:
        # Two failed arms look alike only because a failure cannot get any worse.
        if self.pair.never_trains or self.reference.never_trains:
            return "cannot-tell"
        if self.difference.above(0):
            return "matters-more"
        return "matters-less" if self.difference.below(0) else "cannot-tell"


def warmup_pair(cells: Sequence[CellRuns]) -> WarmupPair | None:
    """From cells that differ in warmup alone; None unless a seed has finished at both ends."""
    automatic = [cell for cell in cells if cell.spec.train.has_auto_warmup]
    fixed = [cell for cell in cells if not cell.spec.train.has_auto_warmup]
    if not fixed:
        return None
    short, *longer = sorted(fixed, key=lambda cell: cell.spec.train.fixed_warmup)
    longer = [cell for cell in longer if cell.spec.train.warmup != short.spec.train.warmup]
    if short.spec.train.warmup == 0:  # beside any other, an automatic one may be the shorter
        longer = automatic + longer
    if not longer:
        return None
    pair = WarmupPair(short, ([cell for cell in longer if cell.trains] or longer)[-1])
    return pair if pair.penalties else None


def warmup_pairs(cells: Sequence[CellRuns]) -> dict[Factors, list[WarmupPair]]:
    """The placements' pairs, under each combination of the other varied keys."""
    found = {
        where: [
            pair for arms in grouped(group, across=[WARMUP]).values() if (pair := warmup_pair(arms))
        ]
        for where, group in grouped(cells, across=[WARMUP, PLACEMENT]).items()
    }
    return {where: pairs for where, pairs in found.items() if pairs}


def interactions(cells: Sequence[CellRuns]) -> list[Interaction]:
    """Each placement against pre-norm, or else the first. The intervals hold together."""
    compared = []
    for where, pairs in warmup_pairs(cells).items():
        reference = next((pair for pair in pairs if pair.placement == "pre"), pairs[0])
        compared += [(where, pair, reference) for pair in pairs if pair is not reference]
    return [
        Interaction(where, pair, reference, difference)
        for where, pair, reference in compared
        if (difference := over_seeds(minus(pair.penalties, reference.penalties), len(compared)))
    ]


def best_cell(cells: Sequence[CellRuns]) -> CellRuns:
    """Among those with the most seeds planned: means over different seeds cannot be compared."""
    return min(cells, key=lambda cell: (-len(cell.record.runs), cell.mean_score))


@dataclass(frozen=True)
class RateSweep:
    """Cells that differ in the rate alone, lowest first. Each has at least one result."""

    factors: Factors
    cells: list[CellRuns]

    @property
    def highest_rate(self) -> float | None:
        """The highest rate at which every seed trained."""
        return max((cell.spec.train.lr for cell in self.cells if cell.trains), default=None)

    @property
    def best(self) -> CellRuns:
        return best_cell(self.cells)

    @property
    def best_is_on_edge(self) -> bool:
        return self.best is self.cells[0] or self.best is self.cells[-1]

    @property
    def sensitivity(self) -> float:
        """Wortsman et al. 2023: the mean over rates of min(final, initial loss), less the best."""
        losses = [_no_worse_than_at_init(cell) for cell in self.cells]
        return statistics.fmean(losses) - min(losses)


@dataclass(frozen=True)
class Window:
    """The rates at which a recipe trains in every seed with warmup, and in none without."""

    factors: Factors
    rates: list[float]
    tried: list[float]
    mixed: list[float]  # where the seeds of an arm disagree


def rate_sweeps(cells: Sequence[CellRuns]) -> list[RateSweep]:
    scored = [cell for cell in cells if cell.scores and RATE in cell.factors]
    return [
        RateSweep(factors, sorted(group, key=lambda cell: cell.spec.train.lr))
        for factors, group in grouped(scored, across=[RATE]).items()
        if len(group) > 1
    ]


def windows(cells: Sequence[CellRuns]) -> list[Window]:
    found = []
    swept = [cell for cell in cells if RATE in cell.factors]
    for factors, group in grouped(swept, across=[RATE, WARMUP]).items():
        arms = grouped(group, across=[WARMUP]).values()
        pairs = {pair.short.spec.train.lr: pair for each in arms if (pair := warmup_pair(each))}
        if pairs:
            deciding = [rate for rate, pair in pairs.items() if pair.needs_warmup]
            mixed = [
                rate
                for rate, pair in pairs.items()
                if not all(c.trains or c.fails for c in (pair.short, pair.long))
            ]
            found.append(Window(factors, sorted(deciding), sorted(pairs), sorted(mixed)))
    return found


def _no_worse_than_at_init(cell: CellRuns) -> float:
    return statistics.fmean(
        min(
            (cell.score(loss) for loss in (run.loss, run.initial_loss) if loss is not None),
            default=cell.cap(run),
        )
        for run in cell.runs
    )
