"""The status of a trial, from its signal and its baseline. docs/results.md states the rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from normlab.core.readings import Reading
from normlab.core.records import COLLAPSE_MARGIN, CurvePoint, Snapshot, Status, is_gone, score_of
from normlab.probe.judge import Judge

MARGIN = -math.log(1 - COLLAPSE_MARGIN)
WEAK_SIGNAL = 3e-3
FEWEST_STEPS = 32  # for a start to count: a doomed run may look well until then
_PATIENCE = 128  # steps; a healthy run's signal may dip at first
_FEWEST_FOR_AN_ERROR = 4  # batches


@dataclass(frozen=True)
class Score:
    """A validation loss beside what is reached without reading the input."""

    loss: float
    baseline: float | None = None
    margin: float = MARGIN  # by which the loss must lie under the baseline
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


class Course:
    """A trial so far, as the judge sees it."""

    def __init__(
        self,
        initial_loss: float,
        snapshots: Sequence[Snapshot],
        curve: Sequence[CurvePoint] = (),
        stack_ends: Sequence[int] = (),
        low_precision: bool = False,
    ) -> None:
        self.initial_loss, self.curve, self.low_precision = initial_loss, curve, low_precision
        self.judge, self.step, self._highest_signal = Judge(stack_ends), 0, 0.0
        for snapshot in snapshots:
            points = [point for point in curve if self.step < point.step <= snapshot.step]
            rate = points[-1].rate if points else None
            loss = _mean_loss(points) if snapshot.step else initial_loss
            self.judge.add(
                Reading(**dict(snapshot), rate=rate, loss=loss, low_precision=low_precision)
            )
            self.step = snapshot.step
            self._highest_signal = max(self._highest_signal, self.judge.signal or 0)

    @property
    def is_signal_gone(self) -> bool:
        return is_gone(self.judge.signal, self.low_precision)

    @property
    def is_signal_weak(self) -> bool:
        return self.judge.signal is not None and self.judge.signal < WEAK_SIGNAL

    def is_learning(self, score: Score) -> bool:
        """Positive evidence: it beats the baseline, and is better than it began."""
        has_improved = score.loss < self.initial_loss or self._fits_training_data(score)
        return has_improved and self.status(score) == "trained"

    def status(self, score: Score) -> Status:
        if not math.isfinite(score.loss):
            return "diverged"
        rise = self._rise(score.loss, score)
        is_worse = rise > MARGIN and not self._fits_training_data(score)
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
        if self.judge.status == "collapsed" or self._has_faded():
            return "collapsed"
        if is_worse:
            return "diverged"
        return "trained" if score.baseline is None and rise < -MARGIN else "plateau"

    def _has_faded(self) -> bool:
        has_fallen = 10 * (self.judge.signal or 0) < self._highest_signal
        return self.is_signal_weak and has_fallen and self.step >= _PATIENCE

    def _rise(self, loss: float, score: Score) -> float:
        return score_of(loss, score.in_nats) - score_of(self.initial_loss, score.in_nats)

    def _fits_training_data(self, score: Score) -> bool:
        """Then a validation loss that has risen shows overfitting, and no failure to train."""
        loss = _mean_loss([point for point in self.curve if point.step > 0.8 * self.step])
        return loss is not None and self._rise(loss, score) < -MARGIN


def _mean_loss(points: Sequence[CurvePoint]) -> float | None:
    losses = [point.loss for point in points if point.loss is not None]
    return fmean(losses) if losses else None
