"""Whether a model has stopped reading its input, by its signal or by its gradient."""

import math
from collections.abc import Sequence

from normlab.core.readings import ROUNDING, BlockPlacement, Reading
from normlab.core.text import rate_text
from normlab.probe.judging import thresholds as limit


def since(start: int | None, step: int, holds: bool) -> int | None:
    """The step from which a condition has held without a break."""
    return None if not holds else step if start is None else start


class Signal:
    """Follows the signal: the sharper evidence, but one that dropout hides from a real pass."""

    def __init__(self, stacks: Sequence[range]) -> None:
        self.value: float | None = None  # the lowest, of the head and each stack's last block
        self.highest = 0.0
        self.lost_since: int | None = None
        self._stacks, self._live = stacks, set[range]()
        self._weakest: range | None = None
        self._is_head_live = False
        self._gone_since: int | None = None
        self._faint_since: int | None = None
        self._highest_rate, self._loss_to_beat = 0.0, math.inf
        self._last_progress = 0  # the last step at which the rate rose or the loss fell

    def add(self, reading: Reading) -> None:
        step, rate, loss = reading.step, reading.rate or 0, reading.loss
        if loss is not None and loss < self._loss_to_beat:
            self._loss_to_beat, self._last_progress = loss - limit.PROGRESS * abs(loss), step
        if rate > self._highest_rate:
            self._highest_rate, self._last_progress = rate, step
        self.value = value = self._lowest(reading)
        if value is None:
            return
        self.highest = max(self.highest, value)
        is_gone = limit.is_gone(value, reading.low_precision)
        # A fresh classifier starts this low, so it must also have fallen.
        is_faint = is_gone or value < min(limit.FAINT, self.highest / 10)
        gone = self._gone_since = since(self._gone_since, step, is_gone)
        faint = self._faint_since = since(self._faint_since, step, is_faint)
        if value >= limit.HEALTHY:
            self.lost_since = None
        elif faint is not None and self.lost_since is None:
            is_stalled = step - max(faint, self._last_progress) >= limit.FAINT_STEPS
            if is_stalled or (gone is not None and gone < step):
                self.lost_since = faint if gone is None else gone

    def go_on_from(self, step: int) -> None:
        """Count from this step, after steps that were undone."""
        self._last_progress = step

    def _lowest(self, reading: Reading) -> float | None:
        """The lowest signal that counts. A stack that has never read the input cannot lose it."""
        signals = dict(enumerate(reading.signal))
        self._live |= {own for own in self._stacks if (signals.get(own.start) or 0) > ROUNDING}
        live = (stack for stack in self._stacks if stack in self._live)
        ends = {stack: value for stack in live if (value := signals.get(stack[-1]))}
        # A decoder that is cut off from its input is the effect, where an encoder is the cause.
        faded = (stack for stack, value in ends.items() if value < limit.FAINT)
        self._weakest = next(faded, min(ends, key=ends.__getitem__, default=None))
        self._is_head_live |= (reading.head or 0) > ROUNDING
        head = reading.head if self._is_head_live else None
        return min(filter(None, [head, *ends.values()]), default=None)

    def describe(
        self, reading: Reading, names: Sequence[str], families: Sequence[BlockPlacement]
    ) -> str:
        stack = self._weakest
        text = f"Since step {self.lost_since:,} the output{_of(stack, self._stacks, names)} no "
        text += "longer depends on the input."
        if stack is None:
            return text
        # The unbroken fall that ends at the stack's last block.
        sound = (n + 1 for n in stack if (reading.signal[n] or 0) >= limit.HEALTHY)
        faded = range(max(sound, default=stack.start), stack.stop)
        place = _blocks(faded, families) if faded else "the head, after the last block"
        return f"{text} It is lost in {place}."


class GradientRatio:
    """Follows the last block's gradient over the first's, which dropout does not hide."""

    def __init__(self, stacks: Sequence[range]) -> None:
        self.value: float | None = None  # the highest of any stack, at the last step
        self.lost_since: int | None = None
        self._stacks, self._steepest = stacks, range(0)
        self._steep_since: int | None = None
        self._level_since: int | None = None

    def add(self, step: int, gradient: Sequence[float | None], is_gaining: bool) -> None:
        """Take a step. A model that gains reads its input, so its last stack counts as sound."""
        ratios = {}
        for stack in self._stacks:
            # A block that is frozen, skipped or behind a closed gate has no gradient.
            norms = [*filter(None, gradient[stack.start : stack.stop])]
            if len(norms) > 1 and math.isfinite(ratio := norms[-1] / norms[0]):
                ratios[stack] = 1.0 if is_gaining and stack == self._stacks[-1] else ratio
        if not ratios:
            return
        self._steepest = max(ratios, key=ratios.__getitem__)
        self.value = ratios[self._steepest]
        steep = self._steep_since = since(self._steep_since, step, self.value > limit.STEEP)
        level = self._level_since = since(self._level_since, step, self.value < limit.LEVEL)
        if level is not None and step - level >= limit.FEWEST_STEPS:
            self.lost_since = None
        elif steep is not None and step - steep + 1 >= limit.STEEP_STEPS:
            self.lost_since = self.lost_since or steep

    def describe(self, names: Sequence[str], families: Sequence[BlockPlacement]) -> str:
        stack, share = self._steepest, rate_text(1 / (self.value or 1), digits=1)
        return (
            f"Since step {self.lost_since:,} the output{_of(stack, self._stacks, names)} no longer "
            f"depends on the input: block {stack.start + 1} gets {share} of the gradient that "
            f"block {stack.stop} gets. It is lost in {_blocks(stack, families)}."
        )


def _of(stack: range | None, stacks: Sequence[range], names: Sequence[str]) -> str:
    """Name a stack that is not the model's last."""
    if stack is None or stack == stacks[-1] or not names:
        return ""
    return f" of {names[stack[-1]].rpartition('.')[0]}"


def _blocks(blocks: range, families: Sequence[BlockPlacement]) -> str:
    found = set(families[blocks.start : blocks.stop])
    family = found.pop() if len(found) == 1 else ""
    if len(blocks) == 1:
        return f"block {blocks.stop}" + f", which is {family}" * bool(family)
    return f"blocks {blocks.start + 1} to {blocks.stop}" + f", which are {family}" * bool(family)
