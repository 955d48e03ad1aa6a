"""Which run a recipe needs next, to find its best rate and the highest at which it starts."""

import math
from collections.abc import Sequence

from normlab.reporting.cells import CellRuns
from normlab.reporting.intervals import minus
from normlab.studies.check.start import Look, highest_safe, next_rate

Step = tuple[float, Sequence[int]]  # a rate, and the seeds to run at it

MOST_ADDED_RATES = 6
_MOST_CONFIRMED = 3
_LOOK_SEEDS = 2
_USUAL_RATIO = 2.0


def toward_best(cells: Sequence[CellRuns], seeds: Sequence[int], given: int) -> Step | None:
    """The first seed goes on past the grid's edge until its best rate is inside.

    The other seeds then run at that rate; if one fails there, the next best takes its place.
    Their spread shows whether the edges are really worse, or the first seed must go further.
    """
    cells = sorted(cells, key=lambda cell: cell.spec.train.lr)
    rates, first = [cell.spec.train.lr for cell in cells], seeds[0]
    trained = [cell for cell in cells if cell.stored[first].status == "trained"]
    ranked = sorted(trained, key=lambda cell: cell.scores[first])[:_MOST_CONFIRMED]
    best = next((cell for cell in ranked if cell.trains), None)
    if best:
        edge = open_edge(cells, best)
        is_low, is_high = edge is cells[0], edge is cells[-1]
    else:
        are_slow = [cell.stored[first].status == "plateau" for cell in cells]
        is_low, is_high = not (ranked or are_slow[0]), all(are_slow)
    if (is_low or is_high) and len(cells) < given + MOST_ADDED_RATES:
        outer, *inner = rates if is_low else rates[::-1]
        ratio = outer / inner[0] if inner else _USUAL_RATIO ** (-1 if is_low else 1)
        rate = float(f"{outer * ratio:.3g}")
        if rate not in rates:
            return rate, [first]
    return (best.spec.train.lr, seeds) if best and len(best.record.runs) < len(seeds) else None


def open_edge(cells: Sequence[CellRuns], best: CellRuns) -> CellRuns | None:
    """The better end of a sweep, if it trails `best` by no more than the seeds of `best` differ."""
    spread = max(best.scores.values()) - min(best.scores.values())
    ends = [cell for cell in (cells[0], cells[-1]) if cell.trains]
    gaps = [(max(minus(c.scores, best.scores).values(), default=math.inf), c) for c in ends]
    gap, edge = min(gaps, key=lambda pair: pair[0], default=(math.inf, None))
    return edge if edge is best or gap < spread else None


def toward_highest(cells: Sequence[CellRuns], seeds: Sequence[int]) -> Step | None:
    """The search of `check --quick` on one seed. A second seed must confirm its answer."""
    looks = as_looks(cells)
    if rate := next_rate(looks):
        return rate, seeds[:1]
    safe = highest_safe(looks)
    if safe and len(safe.runs) < len(seeds[:_LOOK_SEEDS]):
        return safe.rate, seeds[:_LOOK_SEEDS]
    return None


def as_looks(cells: Sequence[CellRuns]) -> list[Look]:
    return [Look(cell, cell.runs) for cell in cells]
