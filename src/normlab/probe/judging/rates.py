"""The learning rates that were really applied: their history, and whether they are stuck."""

import math
from collections import deque
from typing import NamedTuple

from normlab.core.readings import Setup
from normlab.core.text import rate_text
from normlab.probe.judging import thresholds as limit

_USUAL_WARMUP = 200  # steps; it is the default study's


class Jump(NamedTuple):
    step: int
    before: float
    after: float
    is_restart: bool  # it goes no higher than the rate has been before


class Rates:
    """Follows the rate of the group with the highest one, in constant memory."""

    def __init__(self) -> None:
        self.latest: float | None = None
        self.first = self.highest = 0.0
        self.highest_since = self._changes = self._last_alive = self._step = 0
        self.jump: Jump | None = None  # the last
        self._recent = deque[float](maxlen=limit.JUMP_STEPS)
        self._peak_before_jump = self._doubled_to = 0.0
        self.warmed_since = 0  # the last step at which its highest value had doubled
        self._climbed_back = -math.inf  # the last step at which it rose towards an old peak

    def add(self, step: int, rate: float | None, may_jump: bool = True) -> None:
        """Take a step's rate. After unknown steps, or from a rate controller, a rise is no jump."""
        if rate is None:
            return
        if not may_jump:
            self._recent.clear()
        if self.latest is None:
            self.first = rate
        self._changes += self.latest is not None and rate != self.latest
        self._step = step
        self._find_jump(step, rate)
        if rate > self.highest and self._climbed_back != step:
            self.highest, self.highest_since = rate, step
        if rate > 2 * self._doubled_to:
            self._doubled_to, self.warmed_since = rate, step
        if rate > max(limit.NO_RATE, limit.DECAYED_AWAY * self.highest):
            self._last_alive = step
        self.latest = rate

    def go_on_from(self, step: int) -> None:
        """Count from this step, after steps that were undone."""
        self._step = self._last_alive = self.warmed_since = step

    def _find_jump(self, step: int, rate: float) -> None:
        low = min(self._recent, default=rate)
        if self.latest is not None and self.latest < rate <= 1.1 * self.highest:
            is_old_peak = self.highest_since < step - limit.JUMP_STEPS
            self._climbed_back = step if is_old_peak else self._climbed_back
        if step > limit.FEWEST_STEPS and rate > limit.JUMP * low and rate > (self.latest or 0):
            jump = self.jump
            if jump is None or step - jump.step >= limit.JUMP_STEPS:
                jump, self._peak_before_jump = Jump(step, low, rate, True), self.highest
            self.jump = jump._replace(after=rate, is_restart=rate <= 1.1 * self._peak_before_jump)
        self._recent.append(rate)

    @property
    def is_restarting(self) -> bool:
        """True in a warm restart or a cycle's rise, and for a while after it."""
        return self._step - self._climbed_back < 2 * limit.WINDOW and (
            self.highest_since < self._climbed_back
        )

    @property
    def _is_jump_to_blame(self) -> bool:
        jump = self.jump
        is_still_high = jump and not jump.is_restart and (self.latest or 0) > 2 * jump.before
        return self.has_just_jumped or bool(is_still_high)

    @property
    def has_just_jumped(self) -> bool:
        return self.jump is not None and self._step - self.jump.step < limit.WINDOW

    @property
    def is_climbing(self) -> bool:
        return self.had_warmup and self._step - self.highest_since < limit.JUMP_STEPS

    @property
    def had_warmup(self) -> bool:
        return self.first < self.highest / 2

    def history(self) -> str:
        if self.latest is None:
            return "No optimizer tells its rate."
        if self.jump and self._is_jump_to_blame:
            step, before, after, _ = self.jump
            return (
                f"At step {step:,} the rate jumped from {rate_text(before)} to {rate_text(after)}."
            )
        if self.had_warmup:
            return f"The rate rose to {rate_text(self.highest)} over {self.highest_since:,} steps."
        return f"The rate was {rate_text(self.highest)} from the first step."

    def gentler(self, step: int, setup: Setup) -> str:
        """What to change after too high a rate did harm at `step`."""
        if self.latest is None:
            return "make the updates ten times smaller."
        if self.jump and self._is_jump_to_blame:
            return (
                f"go back to a checkpoint from before step {self.jump.step:,}, and keep the rate "
                f"at {rate_text(self.jump.before)} there. Look at what sets it at that step."
            )
        lower = f"lower the {'peak ' * self.had_warmup}rate to {rate_text(self.highest / 10)}"
        if setup.has_auto_warmup:
            return f"{lower}."
        if self.had_warmup and step > 2 * self.highest_since + limit.WINDOW:
            return f"go back to a checkpoint from before step {step:,}, and {lower}."
        length = max(_USUAL_WARMUP, 4 * self.highest_since * self.had_warmup)
        warm = "lengthen the warmup to" if self.had_warmup else "try a warmup of"
        automatic = "normlab.AutoWarmup(optimizer, model)"
        if setup.scheduled_peak:
            automatic = "normlab.AutoWarmup(optimizer, model, scheduler), stepped in its place,"
        return f"{lower}, or {warm} {length:,} steps. {automatic} finds a warmup by itself."

    def stuck(self, step: int, setup: Setup, has_no_gain: bool) -> tuple[str, str] | None:
        """The evidence and the remedy, if the rate is stuck near zero."""
        if self.latest is None or step < limit.RATE_PATIENCE:
            return None
        peak = setup.scheduled_peak
        # A resumed run may be at the end of a long decay.
        is_far_under = self.highest <= limit.NEAR_ZERO * peak and not setup.earlier_updates
        is_low = self.highest <= limit.NO_RATE or (is_far_under and self.highest < limit.SOUND_RATE)
        is_low |= has_no_gain and step >= 2 * limit.WINDOW and self.highest < limit.TINY_RATE
        # A warmup changes the rate at nearly every step, however low it starts.
        if is_low and self._changes <= step // 4:
            meant = f", where the scheduler was given {rate_text(peak)}" * bool(peak)
            moved = f"changed in only {self._changes}" if self._changes else "not changed in any"
            return (
                f"The rate is {rate_text(self.latest)}{meant}. It has {moved} of {step:,} steps.",
                "If the schedule counts steps, call scheduler.step() after every optimizer.step(). "
                "If it counts epochs, this may be as you meant it."
                if peak
                else "If a schedule sets it, give that the step's number, and not the epoch's. "
                "Otherwise try a rate of 3e-4.",
            )
        if not is_low and step - self._last_alive >= max(limit.RATE_PATIENCE, step // 5):
            return (
                f"The rate has been at or near zero since step {self._last_alive + 1:,}, down from "
                f"{rate_text(self.highest)}.",
                "Give the scheduler the run's whole length, in the unit that it is stepped in: it "
                "seems to count epochs, or too few steps."
                if peak
                else "Nothing more will be learned: end the run, or give the rate a floor.",
            )
        return None
