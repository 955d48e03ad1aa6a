"""The search over learning rates: it reads the rates tried so far, and names the next."""

import math
from collections.abc import Sequence
from typing import Protocol

from normlab.core.readings import Start
from normlab.core.text import rounded

RATE_STEP = 3.0
_FINE = 2.0  # two rates that are this near need none between them


class Rung(Protocol):
    """What was seen at one rate."""

    @property
    def rate(self) -> float: ...

    @property
    def start(self) -> Start: ...

    @property
    def is_slow(self) -> bool:
        """Unclear though healthy, so that a higher rate is likelier to start than a lower one."""


def highest_learning(rungs: Sequence[Rung]) -> float | None:
    """The highest rate that learns, among those under every rate that collapsed."""
    ceiling = min((each.rate for each in rungs if each.start == "collapses"), default=math.inf)
    safe = [each.rate for each in rungs if each.start == "learns" and each.rate < ceiling]
    return max(safe, default=None)


def toward_edge(rungs: Sequence[Rung], stride: float = RATE_STEP) -> float | None:
    """The next rate: further until the outcome changes, then between.

    `stride` is while none learns.
    """
    ladder, safe = sorted(rungs, key=lambda each: each.rate), highest_learning(rungs)
    if safe:
        above = [each.rate for each in ladder if each.rate > safe]
        return between(safe, above[0]) if above else rounded(safe * RATE_STEP, 2)
    if not ladder[0].is_slow:
        return rounded(ladder[0].rate / stride, 2)
    if ladder[-1].is_slow:
        return rounded(ladder[-1].rate * stride, 2)
    high = next(index for index, each in enumerate(ladder) if not each.is_slow)
    low, top = ladder[high - 1].rate, ladder[high].rate
    return between(low, top) if top > _FINE * RATE_STEP * low else None


def around(best: float, rungs: Sequence[Rung]) -> float | None:
    """The next rate that it takes to have a neighbour on each side of the best, the upper first."""
    for side in (RATE_STEP, 1 / RATE_STEP):
        distances = (math.log(each.rate / best, side) for each in rungs)
        if not any(0 < distance < 1.2 for distance in distances):
            return rounded(best * side, 2)
    return None


def between(low: float, high: float) -> float | None:
    return rounded(math.sqrt(low * high), 2) if high > _FINE * low else None
