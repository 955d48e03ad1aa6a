"""Student's t intervals over seeds. With so few seeds, a bootstrap would be far too narrow."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from normlab.core.records import perplexity
from normlab.core.text import number

LEVEL = 0.95

BySeed = Mapping[int, float]


@dataclass(frozen=True)
class Estimate:
    """A mean over `seeds` seeds. One seed gives no interval."""

    mean: float
    seeds: int
    low: float | None = None
    high: float | None = None

    def __neg__(self) -> "Estimate":
        if self.low is None or self.high is None:
            return Estimate(-self.mean, self.seeds)
        return Estimate(-self.mean, self.seeds, -self.high, -self.low)

    def above(self, bound: float) -> bool:
        return self.low is not None and self.low > bound

    def below(self, bound: float) -> bool:
        return self.high is not None and self.high < bound

    @property
    def value_text(self) -> str:
        return number(perplexity(self.mean))

    @property
    def interval_text(self) -> str:
        if self.low is None:
            return "no interval"
        return f"{number(perplexity(self.low))} to {number(perplexity(self.high))}"

    def __str__(self) -> str:
        if self.low is None:
            return f"{self.value_text} times (one seed, so no interval)"
        return f"{self.value_text} times ({LEVEL:.0%} interval {self.interval_text})"


def estimate(values: Sequence[float], comparisons: int = 1) -> Estimate | None:
    """The intervals of `comparisons` such estimates all hold together (Bonferroni)."""
    if not values:
        return None
    mean = statistics.fmean(values)
    if len(values) == 1:
        return Estimate(mean, 1)
    from scipy.special import stdtrit  # slow to import, and one seed does not need it

    quantile = float(stdtrit(len(values) - 1, 1 - (1 - LEVEL) / 2 / comparisons))
    half = quantile * statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(mean, len(values), mean - half, mean + half)


def minus(first: BySeed, second: BySeed) -> dict[int, float]:
    """Differences paired by seed, over the seeds that both have."""
    return {seed: value - second[seed] for seed, value in first.items() if seed in second}


def over_seeds(values: BySeed, comparisons: int = 1) -> Estimate | None:
    return estimate(list(values.values()), comparisons)
