"""How a rescue holds a script back: it lowers the peak, holds a jump, and skips wild updates."""

import math
from collections import deque

from normlab.core.readings import Ceiling, Restraint, WatchRecord
from normlab.core.text import rounded
from normlab.probe.judging import thresholds as limit
from normlab.probe.judging.course import median
from normlab.probe.judging.judge import Judge
from normlab.probe.judging.marks import has_learned


class Reins:
    """Decides the share of the script's own rate for each update, and records it."""

    def __init__(self, record: WatchRecord) -> None:
        self.share, self.highest, self.highest_since = 1.0, 0.0, 0  # apart from a capped jump
        self._record, self._recent = record, deque[float](maxlen=limit.JUMP_STEPS)
        self._harmful: float | None = None  # while a climb from the start looks for its peak
        self._climbed = 0

    @property
    def restraint(self) -> Restraint:
        self._record.restraint = self._record.restraint or Restraint()
        return self._record.restraint

    @property
    def _is_capped(self) -> bool:
        return bool(self._record.restraint and self.restraint.cap)

    def begins_jump(self, step: int, rate: float) -> bool:
        last = self._recent[-1] if self._recent else 0.0
        is_first = last <= limit.JUMP * min(self._recent, default=0.0)
        is_jump = step > limit.FEWEST_STEPS and rate > limit.JUMP * last > 0
        return is_jump and is_first and not self._is_capped

    def passes_old_peak(self, step: int, rate: float) -> bool:
        """True where a slow climb may begin: long after the warmup, the rate is at a new high."""
        is_late = step - self.highest_since > limit.WINDOW
        return rate > self.highest > 0 and is_late and not self._is_capped

    def is_wild(self, rate: float, last: float, highest: float, judge: Judge) -> bool:
        """True for a rise that no model bears, so that its harm need not be waited for."""
        if self._record.restraint and self.restraint.peak:  # it has failed at a lower rate
            return rate > limit.JUMP * highest
        is_vast = judge.largest_update * rate > limit.WILD_CHANGE * last
        return rate > limit.WILD_JUMP * highest and is_vast and has_learned(judge)

    def cap(self, last: float, highest: float) -> float:
        """Hold a jump, given the script's own rates before it, and return the held rate."""
        rate = max(last, highest / limit.PEAK_CUT)  # a jump may follow a decay to nothing
        self.restraint.cap, self.highest = Ceiling(rate), highest
        return rate

    def lower(self, peak: float) -> None:
        """From here on the rate is at most this, and goes on decaying as the script has it."""
        self.restraint.peak, self._harmful = Ceiling(peak), None

    def look_for_peak(self, harmful: float) -> None:
        """Let the coming climb find its peak: of a fresh model, its own scale tells most."""
        self.lower(harmful)
        self._harmful, self._climbed = harmful, 0

    def release(self) -> None:
        self._record.restraint, self._harmful, self.share = None, None, 1.0

    def resume(self, rate: float) -> None:
        """Go on after a resume. If the user has lowered the rate too, that must not count twice."""
        if (peak := self.restraint.peak) and rate < peak.latest:
            peak.highest *= rate / peak.latest

    def follow_climb(self, judge: Judge, foothold: float | None, applied: float) -> bool:
        """Move a peak that is being sought from the warmup's foothold; False if none is."""
        peak, harmful = self.restraint.peak, self._harmful
        if peak is None or harmful is None or foothold is None:
            return False
        self._climbed += 1
        top = min(harmful, max(limit.USUAL_PEAK * foothold, math.sqrt(foothold * harmful)))
        top = min(top, 2 * limit.USUAL_PEAK * foothold)
        held = limit.PLATEAU_PEAK * foothold * 2 ** (self._climbed / limit.NO_GAIN_STEPS)
        if judge.course.has_big_logits:
            self.lower(min(peak.rate, applied / 2))
        elif self._climbed == 1 or not has_learned(judge):
            peak.rate = min(top, held)
        else:
            peak.rate = min(top, peak.rate * limit.PEAK_GROWTH)
        return True

    def take(self, step: int, rate: float) -> float:
        """Take the script's rate for an update, and return the share that the update may have."""
        self._recent.append(rate)
        restraint, share = self._record.restraint, 1.0
        if restraint and (cap := restraint.cap):
            is_over = rate < cap.latest / limit.JUMP and rate <= 2 * cap.rate
            restraint.cap, share = (None, 1.0) if is_over else (cap, cap.share_of(rate))
        if rate * share > self.highest:
            self.highest, self.highest_since = rate * share, step
        if restraint and restraint.peak:
            share *= restraint.peak.share_of(rate * share)
        self.share = share
        return share


class Gradients:
    """Follows each update's gradient norm, after any clipping, to tell a wild one."""

    def __init__(self) -> None:
        self.skips = 0  # in a row
        self.clip: float | None = None  # a norm that would tame them, once one has been wild
        # Whether the run has gone on by itself after one that was not finite. Then it was a batch.
        self.has_bad_batches = self.has_spoiled_buffers = False
        self._norms, self._highest = deque[float](maxlen=limit.WINDOW), 0.0
        self._was_finite = True

    def fault_of(self, norm: float) -> tuple[str, str] | None:
        """The cause for which to skip this update, and the words for what its gradient is."""
        norms, was_finite, self._was_finite = self._norms, self._was_finite, math.isfinite(norm)
        wild = limit.WILD * median(norms) if self.clip else limit.WILD_UPDATE * self._highest
        is_wild = len(norms) >= limit.HABIT_STEPS and norm > wild > 0
        if math.isfinite(norm) and (not is_wild or self.skips >= limit.MOST_SKIPS):
            self.has_bad_batches |= self.skips > 0 and not was_finite
            if is_wild:  # for so long that it is the loss's scale that has changed
                norms.clear()
                self.clip = None
            self.skips, self._highest = 0, max(self._highest, norm)
            norms.append(norm)
            return None
        self.skips += 1
        if not math.isfinite(norm):
            return "non-finite", "not finite"
        self.tighten()
        times = rounded(norm / (median(norms) or self._highest), 2)
        return "wild-gradient", f"{times:,.0f} times its usual size"

    def tighten(self) -> None:
        """From here on, a gradient is compared with the usual one, and not with the largest."""
        self.clip = self.clip or rounded(3 * median(self._norms), 1) or 1.0
