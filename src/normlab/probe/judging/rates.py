"""The learning rates that were really applied: their history, and whether they are stuck."""

from normlab.core.readings import Setup
from normlab.core.text import rate_text
from normlab.probe.judging import thresholds as limit

_USUAL_WARMUP = 200  # steps; it is the default study's


class Rates:
    """Of the group with the highest rate, in constant memory."""

    def __init__(self) -> None:
        self.latest: float | None = None
        self.first = self.highest = 0.0
        self.highest_since = self._changes = self._last_alive = 0

    def add(self, step: int, rate: float | None) -> None:
        if rate is None:
            return
        if self.latest is None:
            self.first = rate
        self._changes += self.latest is not None and rate != self.latest
        if rate > self.highest:
            self.highest, self.highest_since = rate, step
        if rate > max(limit.NO_RATE, limit.DECAYED_AWAY * self.highest):
            self._last_alive = step
        self.latest = rate

    @property
    def had_warmup(self) -> bool:
        return self.first < self.highest / 2

    def history(self) -> str:
        if self.latest is None:
            return "No optimizer tells its rate."
        if self.had_warmup:
            return f"The rate rose to {rate_text(self.highest)} over {self.highest_since:,} steps."
        return f"The rate was {rate_text(self.highest)} from the first step."

    def gentler(self, step: int, setup: Setup) -> str:
        """What to change after too high a rate did harm at `step`."""
        if self.latest is None:
            return "make the updates ten times smaller."
        lower = f"lower the {'peak ' * self.had_warmup}rate to {rate_text(self.highest / 10)}"
        if setup.has_auto_warmup:
            return f"{lower}."
        if self.had_warmup and step > 2 * self.highest_since + limit.WINDOW:
            return f"go back to a checkpoint from before step {step:,}, and {lower}."
        length = max(_USUAL_WARMUP, 4 * self.highest_since * self.had_warmup)
        warm = "lengthen the warmup to" if self.had_warmup else "warm the rate up over"
        automatic = "normlab.AutoWarmup(optimizer, model)"
        if setup.scheduled_peak:
            automatic = "normlab.AutoWarmup(optimizer, model, scheduler), stepped in its place,"
        return f"{warm} {length:,} steps, or {lower}. {automatic} finds a warmup by itself."

    def stuck(self, step: int, setup: Setup) -> tuple[str, str] | None:
        """The evidence and the remedy."""
        if self.latest is None or step < limit.RATE_PATIENCE:
            return None
        peak = setup.scheduled_peak
        # A resumed run may be at the end of a long decay.
        is_far_under = self.highest <= limit.NEAR_ZERO * peak and not setup.earlier_updates
        is_low = self.highest <= limit.NO_RATE or (is_far_under and self.highest < limit.SOUND_RATE)
        # A warmup changes the rate at nearly every step, however low it starts.
        if is_low and self._changes <= step // 4:
            meant = f", where the scheduler was given {rate_text(peak)}" * bool(peak)
            moved = f"changed in only {self._changes}" if self._changes else "not changed in any"
            return (
                f"The rate is {rate_text(self.latest)}{meant}. It has {moved} of {step:,} steps.",
                "If the schedule counts steps, call scheduler.step() after every optimizer.step(). "
                "If it counts epochs, this may be as you meant it."
                if peak
                else "Set the optimizer's rate above zero.",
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
