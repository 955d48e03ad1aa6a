"""The status of a trial, from its signal and its baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from normlab.core.readings import Reading, Snapshot
from normlab.core.records import CurvePoint, RunStatus, score_of
from normlab.probe.judging import thresholds as limit
from normlab.probe.judging.judge import Judge

_FEWEST_FOR_AN_ERROR = 4  # batches


@dataclass(frozen=True)
class Score:
    """A validation loss beside what is reached without reading the input."""

    loss: float
    baseline: float | None = None
    margin: float = limit.BEATS_BASELINE  # by which the loss must lie under the baseline
    uniform: float | None = None  # the loss of a uniform guess, for text
    in_nats: bool = True
    is_blind: bool = False  # another example's predictions do exactly as well

    @property
    def reads_input(self) -> bool:
        return self.baseline is not None and self.loss < self.baseline - self.margin


def beyond_chance(gains: Sequence[float], margin: float) -> float:
    """The margin, or two standard errors of the batches' gains if that is more."""
    if len(gains) < _FEWEST_FOR_AN_ERROR or not all(map(math.isfinite, gains)):
        return margin
    return max(margin, 2 * stdev(gains) / math.sqrt(len(gains)))


class TrialJudge(Judge):
    """The judge with a trial's further evidence: a validation loss, and its baseline."""

    def __init__(
        self,
        initial_loss: float,
        snapshots: Sequence[Snapshot],
        curve: Sequence[CurvePoint] = (),
        stack_ends: Sequence[int] = (),
        low_precision: bool = False,
    ) -> None:
        super().__init__(stack_ends)
        self.initial_loss, self.curve, self.low_precision = initial_loss, curve, low_precision
        for snapshot in snapshots:
            points = [point for point in curve if self.step < point.step <= snapshot.step]
            rate = points[-1].rate if points else None
            loss = _mean_loss(points) if snapshot.step else initial_loss
            self.add_reading(
                Reading(**vars(snapshot), rate=rate, loss=loss, low_precision=low_precision)
            )

    def weigh_gradients(self, snapshots: Sequence[Snapshot]) -> None:
        """Count the gradient ratio too, as a watched run does. It tells a collapse sooner."""
        for snapshot in snapshots:
            self.ratio.add(snapshot.step, snapshot.gradient, is_gaining=False)
        self._judge_collapse()

    @property
    def is_signal_gone(self) -> bool:
        return limit.is_gone(self.signal.value, self.low_precision)

    @property
    def is_signal_weak(self) -> bool:
        return self.signal.value is not None and self.signal.value < limit.WEAK

    def lead(self, score: Score) -> float:
        """By how many margins it beats its baseline, or else its start. 0 unless it is learning."""
        has_improved = score.loss < self.initial_loss or self._fits_training_data(score)
        if not has_improved or self.step < limit.FEWEST_STEPS or self.outcome(score) != "trained":
            return 0.0
        if score.baseline is None:
            return -self._rise(score.loss, score) / limit.BEATS_BASELINE
        return (score.baseline - score.loss) / score.margin

    def outcome(self, score: Score) -> RunStatus:
        """The run's status at its end, where one that has been learning is called trained."""
        if not math.isfinite(score.loss):
            return "diverged"
        rise = self._rise(score.loss, score)
        is_worse = rise > limit.BEATS_BASELINE and not self._fits_training_data(score)
        if score.uniform is None:
            is_far_worse = is_worse and rise > math.log(2)
        else:
            is_far_worse = score.loss > max(self.initial_loss, score.uniform)
        if is_far_worse:
            return "diverged"
        if self.is_signal_gone or score.is_blind:
            return "collapsed"
        if score.reads_input:
            return "diverged" if is_worse else "trained"
        if self.status == "collapsed" or self._has_faded():
            return "collapsed"
        if is_worse:
            return "diverged"
        return "trained" if score.baseline is None and rise < -limit.BEATS_BASELINE else "plateau"

    def _has_faded(self) -> bool:
        has_fallen = 10 * (self.signal.value or 0) < self.signal.highest
        return self.is_signal_weak and has_fallen and self.step >= limit.FAINT_STEPS

    def _rise(self, loss: float, score: Score) -> float:
        return score_of(loss, score.in_nats) - score_of(self.initial_loss, score.in_nats)

    def _fits_training_data(self, score: Score) -> bool:
        """True if the training loss fell: then a higher validation loss is only overfitting."""
        loss = _mean_loss([point for point in self.curve if point.step > 0.8 * self.step])
        return loss is not None and self._rise(loss, score) < -limit.BEATS_BASELINE


def _mean_loss(points: Sequence[CurvePoint]) -> float | None:
    losses = [point.loss for point in points if point.loss is not None]
    return fmean(losses) if losses else None
