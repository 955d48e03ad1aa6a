"""The learning rates that were really applied, and whether they are stuck."""

from collections.abc import Collection

from torch.optim import Optimizer

from normlab.core.readings import Alarm
from normlab.live.auto_warmup import WARMED_UP

_PATIENCE = 24  # steps
_NEAR_ZERO = 0.05  # of the rate that a scheduler was given
_SOUND_RATE = 1e-4  # a scheduler may be given 1, to set the whole rate itself
_NO_RATE = 1e-9
_DECAYED_AWAY = 1e-5  # of the highest rate


class Rates:
    """Of the group with the highest rate, in constant memory."""

    def __init__(self) -> None:
        self.latest: float | None = None
        self.first = self.highest = self._intended = 0.0
        self.highest_since = self._changes = self._last_alive = 0
        self.is_automatic = False  # an AutoWarmup sets them
        self._is_resumed = False  # then a low rate may be the end of a long decay

    def add(self, step: int, optimizers: Collection[Optimizer]) -> None:
        groups = [g for each in optimizers for g in each.param_groups if g.get("lr") is not None]
        if not groups:
            return
        group = max(groups, key=lambda group: float(group["lr"]))
        rate = float(group["lr"])
        self._intended = float(group.get("max_lr") or group.get("initial_lr") or 0.0)
        if self.latest is None:
            self.first = rate
            self.is_automatic = any(each in WARMED_UP for each in optimizers)
            states = (state for each in optimizers for state in each.state.values())
            self._is_resumed = any(float(each.get("step", 0)) > step + 1 for each in states)
        self._changes += self.latest is not None and rate != self.latest
        if rate > self.highest:
            self.highest, self.highest_since = rate, step
        if rate > max(_NO_RATE, _DECAYED_AWAY * self.highest):
            self._last_alive = step
        self.latest = rate

    @property
    def had_warmup(self) -> bool:
        return self.first < self.highest / 2

    def stuck(self, step: int) -> Alarm | None:
        if self.latest is None or step < _PATIENCE:
            return None
        # A warmup changes the rate at nearly every step, however low it starts.
        is_low = self.highest <= _NO_RATE or (
            self.highest <= _NEAR_ZERO * self._intended
            and self.highest < _SOUND_RATE
            and not self._is_resumed
        )
        if is_low and self._changes <= step // 4:
            meant = f", where the scheduler was given {self._intended:.3g}" * bool(self._intended)
            moved = f"changed in only {self._changes}" if self._changes else "not changed in any"
            message = f"The rate is {self.latest:.3g}{meant}. It has {moved} of {step:,} steps."
            remedy = (
                "If the schedule counts steps, call scheduler.step() after every optimizer.step(). "
                "If it counts epochs, this may be as you meant it."
                if self._intended
                else "Set the optimizer's rate above zero."
            )
            return Alarm(code="rate-stuck", step=step, message=message, remedy=remedy)
        if not is_low and step - self._last_alive >= max(_PATIENCE, step // 5):
            return Alarm(
                code="rate-stuck",
                step=step,
                message=f"The rate has been at or near zero since step {self._last_alive + 1:,}, "
                f"down from {self.highest:.3g}.",
                remedy="Give the scheduler the run's whole length, in the unit that it is stepped "
                "in: it seems to count epochs, or too few steps."
                if self._intended
                else "Nothing more will be learned: end the run, or give the rate a floor.",
            )
        return None
