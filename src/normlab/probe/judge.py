"""Judge a run from its readings alone. docs/watch.md states the rules and how well they do."""

import math
from collections.abc import Sequence

from normlab.core.readings import Alarm, Reading, Status
from normlab.core.records import ROUNDING, is_gone

_FAINT, _FAINT_STEPS = 1e-4, 128  # runs come back from it, but not after so long at full rate
_HEALTHY = 1e-2
_GAIN = 0.03  # of the loss
_FIRST_PRAISE = 32  # steps; until then a doomed run may look well
_HUGE_LOGIT, _LOGIT_GROWTH = 5e3, 10
_EXPLOSION = 100  # times the first loss


class Judge:
    def __init__(self, stack_ends: Sequence[int] = ()) -> None:
        self.status: Status = "plateau"
        self.signal: float | None = None  # the lowest, of the head and each stack's last block
        self.weakest_end = 0  # the number of the lowest of those blocks
        self.lost_since = self.plateau_steps = 0
        self._stacks = dict(zip([0, *stack_ends], stack_ends, strict=False))  # first index: end
        self._live_ends: set[int] = set()
        self._is_head_live = False
        self._highest_signal = self._highest_rate = self._first_logit = 0.0
        self._gone_since: int | None = None
        self._faint_since: int | None = None
        self._rising_until = 0  # the last step of the warmup
        self._loss = _LossTrend()

    @property
    def is_blind(self) -> bool:
        """No reading has shown any difference between the examples."""
        return not self._live_ends and not self._is_head_live

    def add(self, reading: Reading) -> list[Alarm]:
        self._find_signal(reading)
        self._loss.add(reading, is_signal_low=self.signal is not None and self.signal < _HEALTHY)
        if (reading.rate or 0) > self._highest_rate:
            self._highest_rate, self._rising_until = reading.rate or 0, reading.step
        explosion = self._loss.explosion(reading)
        if explosion:
            self.status = "diverged"
        elif self.signal is not None:
            self.status = self._status(reading, self.signal)
        elif self.status != "collapsed":
            self.status = "plateau"
        is_flat = self.status == "plateau" and self.signal is not None
        self.plateau_steps = (reading.step - self._loss.flat_since) * is_flat
        return [*filter(None, [self._huge_logits(reading), explosion])]

    def _find_signal(self, reading: Reading) -> None:
        """A stack that has never read the input, as one over learned queries, cannot lose it."""
        signals = dict(enumerate(reading.signal, start=1))
        self._live_ends |= {
            end for first, end in self._stacks.items() if (signals.get(first + 1) or 0) > ROUNDING
        }
        ends = {end: value for end in sorted(self._live_ends) if (value := signals.get(end))}
        # A decoder that is cut off from its input is the effect, where an encoder is the cause.
        faded = (end for end, value in ends.items() if value < _FAINT)
        self.weakest_end = next(faded, min(ends, key=ends.__getitem__, default=0))
        self._is_head_live |= (reading.head or 0) > ROUNDING
        head = reading.head if self._is_head_live else None
        signal = min(filter(None, [head, *ends.values()]), default=None)
        self._highest_signal = max(self._highest_signal, signal or 0)
        self.signal = signal

    def _status(self, reading: Reading, signal: float) -> Status:
        step = reading.step
        is_lost = is_gone(signal, reading.low_precision)
        # A fresh classifier starts this low, so it must also have fallen.
        is_faint = is_lost or signal < min(_FAINT, self._highest_signal / 10)
        self._gone_since = _since(self._gone_since, step, is_lost)
        self._faint_since = _since(self._faint_since, step, is_faint)
        if self._faint_since is not None:
            stalled_since = max(self._faint_since, self._rising_until, self._loss.flat_since)
            is_twice_gone = self._gone_since is not None and self._gone_since < step
            if self.status != "collapsed" and (
                is_twice_gone or step - stalled_since >= _FAINT_STEPS
            ):
                self.lost_since = (
                    self._faint_since if self._gone_since is None else self._gone_since
                )
                return "collapsed"
        if signal >= _HEALTHY and step >= _FIRST_PRAISE and self._loss.has_gained:
            return "learning"
        return "collapsed" if self.status == "collapsed" and signal < _HEALTHY else "plateau"

    def _huge_logits(self, reading: Reading) -> Alarm | None:
        """Some pretrained models have logits in the thousands, and are sound."""
        logits = {block: logit for block, logit in enumerate(reading.logit, start=1) if logit}
        if not logits:
            return None
        block = max(logits, key=logits.__getitem__)
        self._first_logit = self._first_logit or logits[block]
        if logits[block] < max(_HUGE_LOGIT, _LOGIT_GROWTH * self._first_logit):
            return None
        return Alarm(
            code="attention-logits-grow",
            step=reading.step,
            message=f"By step {reading.step:,} the largest attention logit, in block {block}, has "
            f"grown from {self._first_logit:.3g} to {logits[block]:,.0f}. Such attention picks "
            "one token, and passes back almost no gradient.",
            remedy="Lower the rate, or normalize the queries and keys (QK-norm).",
        )


class _LossTrend:
    def __init__(self) -> None:
        self.flat_since, self.has_gained = 0, False
        self._first: float | None = None
        self._lowest = self._to_beat = math.inf
        self._exploded_since: int | None = None

    def add(self, reading: Reading, is_signal_low: bool) -> None:
        """A fall while the signal is low is no gain: it is how common each answer is."""
        if (loss := reading.loss) is None:
            return
        if self._first is None:
            self._first = self._lowest = self._to_beat = loss
        if _is_below(loss, self._lowest):
            self._lowest, self.flat_since = loss, reading.step
        if is_signal_low:
            self._to_beat, self.has_gained = loss, False
        self.has_gained = (self.has_gained or _is_below(loss, self._to_beat)) and loss < self._first
        # A policy gradient's loss starts near zero, and may go anywhere.
        is_exploded = loss > _EXPLOSION * max(1, abs(self._first))
        self._exploded_since = _since(self._exploded_since, reading.step, is_exploded)

    def explosion(self, reading: Reading) -> Alarm | None:
        since = self._exploded_since
        if since is None or reading.step < max(_FIRST_PRAISE, since + 1) or reading.loss is None:
            return None
        return Alarm(
            code="loss-explodes",
            step=reading.step,
            message=f"Since step {since:,} the loss has been over {_EXPLOSION} times its first "
            f"value. It has gone from {self._first:.3g} to {reading.loss:.3g}.",
            remedy="Lower the rate, add warmup or clip the gradients.",
        )


def _since(since: int | None, step: int, holds: bool) -> int | None:
    """The step from which a condition has held without a break."""
    return None if not holds else step if since is None else since


def _is_below(loss: float, mark: float) -> bool:
    return loss < mark - _GAIN * abs(mark)
