"""The course of the loss: when it leaves its trend, what changed there, and whether it is back."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from normlab.core.readings import Cause, Step
from normlab.probe.judging import thresholds as limit
from normlab.probe.judging.rates import Rates


class Gain(NamedTuple):
    """The gain of some steps, as a share of the loss that ignoring the input gives."""

    share: float
    error: float

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "Gain | None":
        rows = [(each.gain, each.fit or 0.0) for each in steps if each.gain is not None]
        total, blind = sum(gain for gain, _ in rows), sum(gain + fit for gain, fit in rows)
        if len(rows) < 4 or not 0 < blind < math.inf:
            return None
        deviations = (gain - total / blind * (gain + fit) for gain, fit in rows)
        return cls(total / blind, math.hypot(*deviations) / blind)

    @property
    def is_real(self) -> bool:
        return self.share > max(limit.GAINING, limit.STANDARD_ERRORS * self.error)


def median(values: Iterable[float | None]) -> float:
    """The median of the values that are known; 0 if none is."""
    ordered = sorted(value for value in values if value is not None)
    return ordered[len(ordered) // 2] if ordered else 0.0


class Trend(NamedTuple):
    """How some steps went."""

    step: int  # the last of them
    loss: float
    spread: float
    gradient: list[float]  # of each block, and then of the whole model
    gain: Gain | None
    highest_gradient: float = 0.0

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "Trend":
        losses = [each.loss or 0.0 for each in steps]
        level = median(losses)
        # From the upper quartile, since losses are skewed and a few may be wild.
        spread = (sorted(losses)[len(losses) * 3 // 4] - level) / 0.6745
        norms = ([*each.gradient, each.gradient_norm] for each in steps[-16:])
        gradient = [*map(median, itertools.zip_longest(*norms))]
        highest = max(each.gradient_norm or 0.0 for each in steps)
        return cls(steps[-1].step, level, spread, gradient, Gain.of(steps), highest)


@dataclass
class Leap:
    """A time in which the loss is over its trend."""

    onset: int
    found: int  # the step at which it was noticed
    before: Trend
    cause: Cause
    is_gradual: bool
    evidence: Step  # with the largest gradient around the onset
    is_fault: bool  # it is not, as long as a plan could explain it
    is_back: bool = False


class Course:
    def __init__(self, rates: Rates) -> None:
        self.leap: Leap | None = None
        self.first: float | None = None  # the first loss of this phase
        self.level = 0.0  # of the last few steps
        self.has_floor = True  # unlike a policy gradient's loss, whose level means nothing
        self._rates, self._steps = rates, deque[Step](maxlen=limit.WINDOW + limit.SLOW_LEAP_STEPS)
        self.has_big_logits = False  # in attention, which have grown since the start
        self.resumed_at: int | None = None
        self.gained_at: int | None = None  # the last step of this phase with a gain
        self._start = 0.0  # the loss from which progress counts
        self._trend: Trend | None = None
        self._best: Trend | None = None
        self._tasks: set[tuple[str, bool]] = set()

    def resume(self, first: float, trend: Trend) -> None:
        """Go on from an earlier process's run."""
        self.first, self._start, self._trend, self._best = first, first, trend, trend

    def add(self, step: Step) -> None:
        if (loss := step.loss) is None:
            return
        task = step.task, step.is_scaled
        if self._tasks and task not in self._tasks and len(self._tasks) < limit.MOST_TASKS:
            self._begin_phase()
        self._tasks.add(task)
        self._steps.append(step)
        self.first = loss if self.first is None else self.first
        self.has_floor &= loss >= 0
        recent = [*itertools.islice(reversed(self._steps), limit.SLOW_LEAP_STEPS)][::-1]
        self.level = median(each.loss for each in recent[-limit.LEAP_STEPS :])
        if self.leap and self.leap.is_back:
            self.leap = None
        if self.leap:
            self._follow(self.leap, recent)
        elif self.has_floor:
            if step.step % 8 == 0:
                self._learn_trend()
            trend = self._trend
            # Only a run that has got somewhere can fall back. A GAN's loss wanders from the start.
            if trend and ((trend.gain and trend.gain.is_real) or self.has_fallen):
                self.leap = self._find_leap(trend, recent)

    @property
    def recent_loss(self) -> float:
        return median(each.loss for each in [*self._steps][-limit.SLOW_LEAP_STEPS :])

    def has_lost(self, leap: Leap) -> bool:
        """Whether a leap has cost half of what had been learned."""
        before, gain = leap.before, Gain.of([*self._steps][-limit.SLOW_LEAP_STEPS :])
        if before.gain and before.gain.is_real and gain:
            return gain.share < before.gain.share / 2
        rise = max(self.margin(before), (self._start - before.loss) / 4)
        return self.recent_loss > before.loss + rise

    @property
    def has_fallen(self) -> bool:
        best = self._best
        return best is not None and best.loss + 2 * best.spread < (1 - 2 * limit.LEAP) * self._start

    def margin(self, trend: Trend) -> float:
        """By how much the loss must rise over a trend to matter."""
        return limit.LEAP * max(trend.loss, self._start - trend.loss)

    def _begin_phase(self) -> None:
        """Forget the loss so far, which says nothing of what comes."""
        self._steps.clear()
        self.leap = self._trend = self._best = self.first = self.gained_at = None
        self._start, self.has_floor = 0.0, True

    def _learn_trend(self) -> None:
        settled = [*self._steps][: -limit.SLOW_LEAP_STEPS]
        if len(settled) >= limit.FEWEST_STEPS:
            self._trend = trend = Trend.of(settled)
            # A first loss that is huge only from a poor init is no measure of progress.
            self._start = self._start or min(self.first or 0.0, 3 * trend.loss + trend.spread)
            if self._best is None or trend.loss < self._best.loss or self._rates.is_restarting:
                self._best = trend

    def _find_leap(self, trend: Trend, recent: list[Step]) -> Leap | None:
        if len(recent) < limit.LEAP_STEPS:
            return None
        margin, slow = self.margin(trend), median(each.loss for each in recent)
        is_sudden = self.level > trend.loss + max(margin, 4 * trend.spread)
        if is_sudden or (len(recent) > 8 and slow > trend.loss + max(margin, 2 * trend.spread)):
            return self._explain(trend, recent)
        best = self._best
        if best and min(slow, trend.loss) > best.loss + max(self.margin(best), best.spread):
            if _has_kept_gain(best, self._steps) or self._rates.is_restarting:
                self._best = trend  # as when the targets move, or a weight in the loss grows
            elif self._is_harmed(best, self._steps):
                return Leap(best.step, recent[-1].step, best, "", True, recent[-1], is_fault=True)
        return None

    def _explain(self, trend: Trend, recent: list[Step]) -> Leap | None:
        """The leap with its cause; None if it was only a few bad batches."""
        losses = [(each.loss or 0.0) - trend.loss for each in recent]
        rise = max(self.level - trend.loss, self.margin(trend))
        # The onset is where the steps from there on are, in sum, furthest over half the rise.
        clipped = [min(loss, rise) - rise / 2 for loss in losses]
        start = max(range(len(losses)), key=lambda index: sum(clipped[index:]))
        if len(losses) - start < limit.LEAP_STEPS:
            return None
        onset, after = recent[start].step, recent[start:]
        evidence = max(recent[: start + 1], key=lambda each: each.gradient_norm or 0.0)
        later = median(each.gradient_norm for each in after[1:])
        wild = max(limit.WILD * trend.gradient[-1], limit.JUMP * trend.highest_gradient)
        is_wild = (evidence.gradient_norm or 0) > wild > 0 and (
            evidence is not after[0] or (evidence.gradient_norm or 0) > limit.WILD * later
        )
        # New data raises the loss at once. Damage takes a few updates to build up.
        is_abrupt = max(losses[start : start + 2]) > rise / 2 > median(losses[:start][-3:]) * 2
        is_abrupt &= median(losses[start + 2 :]) < 2 * max(losses[start : start + 2])
        jump = self._rates.jump
        cause: Cause = "batch" if is_abrupt else ""
        if self.resumed_at is not None and onset <= self.resumed_at + 1:
            cause = "weights"
        elif jump and onset - limit.WINDOW < jump.step <= recent[-1].step:
            cause = "rate"
        elif is_wild:
            cause = "gradient"
        elif self._were_weights_replaced(onset):
            if after[0].has_fresh_optimizer:  # training starts over, as for the next fold
                self._begin_phase()
                return None
            cause = "weights"
        if not is_abrupt and not is_wild:
            evidence = max(after, key=lambda each: each.gradient_norm or 0.0)
        is_planned = cause == "batch" or (cause in ("", "rate") and self._rates.is_restarting)
        is_fault = not is_planned and not _has_kept_gain(trend, after)
        is_fault &= bool(cause) or self._is_harmed(trend, after)
        return Leap(onset, recent[-1].step, trend, cause, False, evidence, is_fault)

    def _is_harmed(self, before: Trend, steps: Iterable[Step]) -> bool:
        """Whether a rise with no known cause did harm. Harder data costs some of the gain too."""
        gain = Gain.of([*steps][-limit.FEWEST_STEPS :])
        if before.gain is None or gain is None or self._rates.is_climbing or self.has_big_logits:
            return True
        return gain.share < before.gain.share / 2

    def _were_weights_replaced(self, onset: int) -> bool:
        norms = [(each.step, each.weight_norm) for each in self._steps if each.weight_norm]
        changes = {step: abs(new - old) for (_, old), (step, new) in itertools.pairwise(norms)}
        sudden = changes.pop(onset, 0.0)
        return sudden > limit.WILD * max(changes.values(), default=math.inf)

    def _follow(self, leap: Leap, recent: list[Step]) -> None:
        before, length = leap.before, recent[-1].step - leap.onset + 1
        since_onset = [each for each in recent if each.step >= leap.onset]
        slow = median(each.loss for each in since_onset)
        back = before.loss + max(self.margin(before) / 2, before.spread)
        if leap.is_gradual:  # what crept up must also stay down
            slow = max(slow, median(each.loss for each in self._steps))
        if len(since_onset) == limit.SLOW_LEAP_STEPS and max(slow, self.level) < back:
            leap.is_back = True
            self._steps = deque(since_onset[-1:], self._steps.maxlen)
        elif not leap.is_fault and len(since_onset) == limit.SLOW_LEAP_STEPS:
            # New data or a warm restart leaves some of the gain. Losing it all is no plan.
            gain = Gain.of(since_onset)
            if leap.cause == "batch" and self._rates.is_climbing:
                leap.cause = ""  # a rate at a new high may do harm at once, too
            if before.gain and before.gain.is_real and gain:
                leap.is_fault = gain.share < min(limit.GAINING, 2 * gain.error) or (
                    leap.cause != "batch" and gain.share < before.gain.share / 2
                )
            elif not gain:  # a loss far over its first value is one of another kind
                leap.is_fault = (before.loss + self._start) / 2 < slow < 3 * self._start
            if not leap.is_fault and length >= limit.WINDOW:
                self._begin_phase()
        elif leap.is_fault and leap.cause == "batch" and length >= limit.WINDOW:
            gain = Gain.of([*self._steps][-limit.FEWEST_STEPS :])
            if gain and gain.is_real:  # it was a new task after all
                self._begin_phase()


def _has_kept_gain(before: Trend, steps: Iterable[Step]) -> bool:
    """True if the gain has stayed, so that only the scale of the loss has changed."""
    gain = Gain.of([*steps][-limit.FEWEST_STEPS :])
    if before.gain is None or gain is None or not before.gain.is_real:
        return False
    return gain.share > before.gain.share - limit.GAINING
