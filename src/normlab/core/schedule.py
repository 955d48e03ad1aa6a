"""The learning rate as a pure function of the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, assert_never

Decay = Literal["constant", "cosine", "linear", "inverse-sqrt"]
OwnDecay = Callable[[int, int], float]  # from a step and the steps, both after the warmup


@dataclass(frozen=True)
class Schedule:
    """A linear warmup to `peak`, then a decay. `floor` is a share of the peak."""

    peak: float
    steps: int
    warmup: int
    decay: Decay | OwnDecay
    floor: float

    def rate(self, step: int) -> float:
        """The rate of update number `step`, counted from 0."""
        if step < self.warmup:
            return self.peak * (step + 1) / self.warmup
        if callable(self.decay):
            return self.peak * self.decay(step - self.warmup, self.steps - self.warmup)
        progress = (step - self.warmup) / (self.steps - self.warmup)
        match self.decay:
            case "constant":
                return self.peak
            case "cosine":
                return self._above_floor(math.cos(math.pi * progress / 2) ** 2)
            case "linear":
                return self._above_floor(1 - progress)
            case "inverse-sqrt":
                # The 2017 schedule takes its timescale from the warmup. An arm without warmup
                # would then lose its rate at once, and the two arms could not be compared.
                timescale = max(self.warmup, self.steps / 10, 1)
                return self.peak * min(1.0, math.sqrt(timescale / (step + 1)))
        assert_never(self.decay)

    def _above_floor(self, height: float) -> float:
        return self.peak * (self.floor + (1 - self.floor) * height)
