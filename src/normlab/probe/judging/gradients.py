"""Which updates a rescue skips: those whose gradient is not finite, or is wild."""

import math
from collections import deque

from normlab.core.text import rounded
from normlab.probe.judging import thresholds as limit
from normlab.probe.judging.course import median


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
