"""The one search over learning rates: it reads the rates tried so far, and names the next.

`check`, a study and the check of a command each train those rates in their own way.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from normlab.core.readings import Start
from normlab.core.text import rounded

RATE_STEP = 3.0
_FINE = 2.0  # two rates that are this near need none between them


class Rung(NamedTuple):
    """What was seen at one rate."""

    rate: float
    start: Start
    is_slow: bool = False  # so that a higher rate is likelier to learn than a lower one
    loss: float = math.inf
    gain: float = 0.0


def highest_learning(rungs: Sequence[Rung]) -> float | None:
    """The highest rate that learns, among those under every rate that collapsed."""
    ceiling = min((each.rate for each in rungs if each.start == "collapses"), default=math.inf)
    safe = [each.rate for each in rungs if each.start == "learns" and each.rate < ceiling]
    return max(safe, default=None)


def toward_edge(rungs: Sequence[Rung], stride: float = RATE_STEP) -> float | None:
    """The next rate on the way to the highest that learns. `stride` is for while none does."""
    if not (safe := highest_learning(rungs)):
        return toward_learning(rungs, stride)
    above = [each.rate for each in rungs if each.rate > safe]
    return between(safe, min(above)) if above else rounded(safe * RATE_STEP, 2)


def toward_learning(rungs: Sequence[Rung], stride: float, digits: int = 2) -> float | None:
    """The next rate while none learns: down until one is slow, up until one fails, then between."""
    ladder = sorted(rungs)
    if not ladder[0].is_slow:
        return rounded(ladder[0].rate / stride, digits)
    if all(each.is_slow for each in ladder):
        return rounded(ladder[-1].rate * stride, digits)
    high = next(index for index, each in enumerate(ladder) if not each.is_slow)
    low, top = ladder[high - 1].rate, ladder[high].rate
    return between(low, top) if top > _FINE * RATE_STEP * low else None


def around(
    best: float, rungs: Sequence[Rung], stride: float = RATE_STEP, digits: int = 2
) -> float | None:
    """The next rate that it takes to have a neighbour on each side of the best, the upper first."""
    for side in (stride, 1 / stride):
        distances = (math.log(each.rate / best, side) for each in rungs)
        if not any(0 < distance < 1.2 for distance in distances):
            return rounded(best * side, digits)
    return None


def between(low: float, high: float) -> float | None:
    return rounded(math.sqrt(low * high), 2) if high > _FINE * low else None
