"""Which states a rescue keeps, and which of them it goes back to."""

import math
from dataclasses import dataclass, replace

from normlab.probe.judging import thresholds as limit
from normlab.probe.judging.judge import Judge


@dataclass
class UpdatePath:
    """The updates that have led to the present weights, without those that were undone."""

    steps: int = 0
    highest_rate: float = 0.0
    warmup: int = 0  # the steps that it took to come near that rate
    slope: float = math.inf  # of the steepest linear warmup that stays under these rates
    near: float = 0.0

    def add(self, rate: float) -> None:
        self.steps, self.highest_rate = self.steps + 1, max(self.highest_rate, rate)
        if rate > self.near:
            self.near, self.warmup = 1.02 * rate, self.steps
            if self.steps >= limit.FEWEST_STEPS:  # the first few are a search for the foothold
                self.slope = min(self.slope, rate / self.steps)


@dataclass(eq=False)
class Mark:
    """A kept state, and how the run was then."""

    name: int
    step: int  # updates made until then
    judge: bytes
    path: UpdatePath
    loss: float
    has_learned: bool
    rate: float  # that the last update had
    returns: int = 0
    undone: int = 0  # updates before it, which its optimizer has not counted


class Marks:
    def __init__(self) -> None:
        self.kept, self.path, self._names = list[Mark](), UpdatePath(), 0

    @property
    def is_due(self) -> bool:
        return not self.kept or self.path.steps - self.kept[-1].path.steps >= self.gap

    @property
    def gap(self) -> int:
        return max(limit.STATE_GAPS[0], min(limit.STATE_GAPS[1], self.path.steps // 16))

    def add(self, judge: Judge, step: int, rate: float, needed: Mark | None) -> list[int]:
        """Mark the present state, and return the names of any to drop for it, never `needed`."""
        self._names += 1
        is_good = has_learned(judge) and not judge.course.has_big_logits
        loss, path = judge.course.recent_loss, replace(self.path)
        self.kept.append(Mark(self._names, step, judge.saved(), path, loss, is_good, rate))
        is_full = len(self.kept) > limit.KEPT_STATES
        return [self.kept.pop(self._least_needed(needed)).name] if is_full else []

    def best_before(self, onset: int) -> Mark:
        """The last state that had learned and has about the lowest loss, or else the first."""
        latest = onset - limit.SLOW_LEAP_STEPS  # damage is done before it shows
        earlier = [each for each in self.kept if each.step < latest and each.returns < 2]
        if not (learned := [each for each in earlier if each.has_learned]):
            return self.kept[0]
        best = min(each.loss for each in learned)
        return [each for each in learned if each.loss <= best + limit.PROGRESS * abs(best)][-1]

    def drop_after(self, step: int) -> list[int]:
        names = [each.name for each in self.kept if each.step > step]
        self.kept = [each for each in self.kept if each.step <= step]
        return names

    def _least_needed(self, needed: Mark | None) -> int:
        """The state to drop, so that the ages of the rest are spread, each a few times the last."""
        kept, now = self.kept, self.path.steps
        is_old = kept[1].has_learned and now - kept[1].path.steps >= 8 * self.gap
        if is_old and kept[0] is not needed:
            return 0
        ages = [math.log1p(now - each.path.steps) for each in kept]
        best = self.best_before(kept[-2].step + limit.SLOW_LEAP_STEPS)
        inner = [index for index in range(1, len(kept) - 2) if kept[index] not in (best, needed)]
        inner = inner or [len(kept) - 2]
        return min(inner, key=lambda index: ages[index - 1] - ages[index + 1])


def has_learned(judge: Judge) -> bool:
    """True if the run has gained or, where no gain is measured, if its loss has fallen."""
    if judge.gain is None:
        return judge.course.has_fallen
    return judge.gain.is_real and judge.step >= limit.FEWEST_STEPS
