"""The rule of a warmup that sets itself.

The rate doubles until one update moves the model's output by a tenth: its foothold. From there it
climbs on a clock. A low signal slows the clock and lowers the rate by one factor, the pace.
Updates that move the output by much more than a tenth slow the clock alone.

Simpler rules fell short. A scale from the signal's first fall misses classifiers and fine-tunes. A
rate that only waits, and never falls, collapses the default model. A brake on the signal's share of
its highest value lets a classifier reach its peak as it leaves the plateau.
"""

import math
import textwrap
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from normlab.core.readings import ROUNDING, Fallback

_FIRST_SHARE = 2**-10
_SAFE_CHANGE = 0.1
_LOWEST_FOOTHOLD = 2**-8  # a token that starts at zero changes wholly at any rate
_CLOCK_AT_FOOTHOLD, _CLIMB = 12.0, 1.5  # the rate grows as this power of the clock
_BRAKE = 1 / 8  # the pace is this power of the signal
_RECOVERY = 0.05  # of the way back in a step, since a model is fragile as it leaves its plateau
_WIDE_CHANGE = 0.15  # language models stay near it at their best rates, and harm begins at 0.3
_SLOWEST_CLOCK = 1 / 8
_STEPS_AT_PEAK = 32  # before it stops looking, since the signal may fall late
_PLATEAU_SIGNAL = 1e-2
_MOST_BLIND_STEPS, _MOST_PLATEAU_STEPS = 8, 1000
_PASTE_ERROR = 0.1

FALLBACK_STEPS = 1000
LONGEST_WARMUP = _MOST_PLATEAU_STEPS + FALLBACK_STEPS
_FIXED_RAMP = f"so the rate rises from there as in a linear warmup of {FALLBACK_STEPS:,} steps."
FALLBACKS: dict[Fallback, str] = {
    "unmeasured": f"the automatic warmup could not measure the model, {_FIXED_RAMP}",
    "plateau": f"the model was still on its plateau after {_MOST_PLATEAU_STEPS:,} steps of "
    f"automatic warmup, {_FIXED_RAMP}",
}


class Response(NamedTuple):
    """What an update did to the model. NaN is no news."""

    signal: float = math.nan
    change: float = math.nan  # of what the head reads, as a share of its size


@dataclass
class Ramp:
    shares: list[float] = field(default_factory=lambda: [_FIRST_SHARE])  # of the peak, by update
    foothold: float | None = None  # a share too, and over 1 if the peak is mild
    clock: float = _CLOCK_AT_FOOTHOLD
    pace: float = 1.0
    signal: float = 1.0
    was_blank: bool = False  # the last reading showed only rounding
    next_reading: int = 0
    blind_steps: int = 0
    plateau_steps: int = 0
    fallback: Fallback | None = None
    change: float = 0.0  # in the last few readings
    peak: float = 0.0  # the highest rate that the shares have been of
    peak_since: int = 0
    lowest_foothold: float = _LOWEST_FOOTHOLD

    @property
    def share(self) -> float:
        """The share of the peak for the coming update."""
        return self.shares[-1]

    @property
    def length(self) -> int | None:
        """The updates before the peak; None while the rate is under it."""
        if self.share < 1:
            return None
        return max(step for step, share in enumerate(self.shares, start=1) if share < 1)

    @property
    def is_done(self) -> bool:
        if self.fallback:
            return self.share == 1
        is_settled = len(self.shares) - self.peak_since >= _STEPS_AT_PEAK
        return is_settled and min(self.shares[-_STEPS_AT_PEAK:]) == 1

    @property
    def is_on_plateau(self) -> bool:
        return self.signal < _PLATEAU_SIGNAL

    @property
    def is_seeking(self) -> bool:
        return self.foothold is None and not self.fallback

    @property
    def is_reading_due(self) -> bool:
        """Whether the model is to be read before and after the coming update."""
        return self.is_seeking or (not self.fallback and len(self.shares) >= self.next_reading)

    def follow(self, rate: float) -> None:
        """Take the script's own rate for the coming update, since that may be rising too."""
        if rate > self.peak > 0:
            self.peak_since = len(self.shares)
            if self.foothold is not None and not self.fallback:
                self.foothold *= self.peak / rate
                self.shares[-1] = min(1.0, self._share_at(self.foothold))
        self.peak = max(self.peak, rate)

    def advance(self, response: Response) -> None:
        """Move on, after an update."""
        if self.is_reading_due:
            self.next_reading = len(self.shares) + max(2, len(self.shares) // 12)
        if self.fallback:
            share = self.share + 1 / FALLBACK_STEPS
        elif self.foothold is None:
            share = self._seek_foothold(response)
        else:
            self._set_pace(response.signal)
            if math.isfinite(response.change):
                self.change += (response.change - self.change) / 2
            share = self._climb(self.foothold)
        self.shares.append(min(1.0, share))

    def as_code(self) -> str:
        rest = np.arange(self.share, 1, 1 / FALLBACK_STEPS).tolist()  # if it is still on its way
        shares = [*self.shares[: self.length or -1], *rest, 1.0]
        knots = _knots(shares)
        lines = [f"steps = {knots}", f"shares = {[float(f'{shares[k]:.2g}') for k in knots]}"]
        return "\n".join(
            [
                "import numpy, torch",
                *(textwrap.fill(line, 96, subsequent_indent="    ") for line in lines),
                "def warmup(step):  # multiply your decay by it",
                "    return float(numpy.interp(step, steps, shares))",
                "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warmup)",
            ]
        )

    def _seek_foothold(self, response: Response) -> float:
        if not (response.signal > ROUNDING and math.isfinite(response.change)):
            self.blind_steps += 1
            if self.blind_steps == _MOST_BLIND_STEPS:
                self.fallback = "unmeasured"
            return self.share
        self._set_pace(response.signal)
        if response.change <= _SAFE_CHANGE and self.share < 1:
            return 2 * self.share
        # A frozen backbone does not change at all.
        foothold = self.share * _SAFE_CHANGE / max(response.change, ROUNDING)
        self.foothold = max(foothold, self.lowest_foothold)
        return self._climb(self.foothold)

    def _set_pace(self, signal: float) -> None:
        if not math.isnan(signal):
            if signal > ROUNDING or self.was_blank:  # one batch may hold a single example, repeated
                self.signal = signal
            self.was_blank = signal <= ROUNDING
        allowed = self.signal**_BRAKE
        self.pace = min(allowed, self.pace * (allowed / self.pace) ** _RECOVERY)

    def _climb(self, foothold: float) -> float:
        ease = (_WIDE_CHANGE / max(self.change, _WIDE_CHANGE)) ** 3
        self.clock += self.pace * max(_SLOWEST_CLOCK, ease)
        self.plateau_steps += self.is_on_plateau
        if self.plateau_steps == _MOST_PLATEAU_STEPS:
            self.fallback = "plateau"
        return self._share_at(foothold)

    def _share_at(self, foothold: float) -> float:
        return foothold * self.pace * math.pow(self.clock / _CLOCK_AT_FOOTHOLD, _CLIMB)


def _knots(shares: list[float]) -> list[int]:
    """A few steps, between which straight lines stay close to every share."""
    knots = sorted({0, len(shares) - 1})
    while True:
        lines = np.interp(range(len(shares)), knots, [shares[knot] for knot in knots])
        errors = abs(lines / shares - 1)
        if errors.max() < _PASTE_ERROR:
            return knots
        knots = sorted([*knots, int(errors.argmax())])
