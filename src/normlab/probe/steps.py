"""Turn the numbers that have come from the device into the steps that the judge reads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from normlab.core.readings import ROUNDING, Reading, Setup, Step
from normlab.probe.courier import Numbers
from normlab.probe.gain import LossGraph, Tally
from normlab.probe.recorder import Recorder, as_stored, by_block
from normlab.probe.weights import Place, Sampled, Unmoved, WeightChange, joined_norm


@dataclass
class OpenStep:
    """What has been taken of a step whose numbers are still on the device."""

    row: Step
    is_reading: bool
    losses: list[LossGraph] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    measured: list[Sampled] = field(default_factory=list)
    recorders: list[Recorder] = field(default_factory=list)
    carried: dict[Place, Tensor] = field(default_factory=dict)  # norms of gradients left in place
    change: WeightChange | None = None
    updaters: set[int] = field(default_factory=set)  # the optimizers' ids
    is_low_precision: bool = False


class StepReader:
    def __init__(
        self, blocks: int, setup: Setup, unmoved: Unmoved, deliver: Callable[[Step], None]
    ) -> None:
        self.has_unmoved = False  # at the last check of the weights
        self._blocks, self._setup, self._unmoved, self._deliver = blocks, setup, unmoved, deliver
        self._was_scaled = False
        self._since_reading: list[Step] = []

    def read(self, step: OpenStep, numbers: Numbers) -> None:
        row = step.row
        scale = self._add_losses(row, step.losses, numbers)
        sizes = numbers["norms"].tolist() if "norms" in numbers else []
        weights, sizes = sizes[len(step.measured) :], sizes[: len(step.measured)]
        row.weight_norm = math.hypot(*weights) if weights else None
        parts: list[list[tuple[float, bool]]] = [[] for _ in range(self._blocks + 1)]
        for (place, stride, stands_for), size in zip(step.measured, sizes, strict=True):
            whole = size * (stride * stands_for) ** 0.5 / scale
            parts[place.block].append((whole, place.is_matrix))
            if not math.isfinite(size) and math.isfinite(row.loss or 0):
                row.origin = f"It arises in the backward pass, at or just after {place.name}."
        *row.gradient, outside = map(joined_norm, parts)
        row.gradient_norm = math.hypot(*filter(None, [*row.gradient, outside])) if sizes else None
        row.carries_gradient = any(numbers[n].any() for n in numbers if n.startswith("carried "))
        rates = [float(each.max()) for name, each in numbers.items() if name.startswith("rate ")]
        row.rate = max([*rates, row.rate or 0.0]) if rates else row.rate
        if "updates" in numbers:
            self._setup.earlier_updates = max(0, int(numbers["updates"].max()) - 1)
        if step.is_reading or not self._unmoved.has_seen_gradients:
            self._unmoved.note_gradients([each.place for each in step.measured], sizes)
        if not row.is_skipped:
            self._since_reading.append(row)
            if row.unmoved is not None:
                row.unmoved = self._unmoved.causes(numbers)
                self.has_unmoved = bool(row.unmoved)
        if step.is_reading:
            self._add_reading(row, numbers, step.is_low_precision)
        self._deliver(row)

    def read_end(self, steps: int, numbers: Numbers) -> None:
        self._deliver(Step(step=steps, is_skipped=True, unmoved=self._unmoved.causes(numbers)))

    def _add_losses(self, row: Step, losses: Sequence[LossGraph], numbers: Numbers) -> float:
        """Fill in the loss and the gain, and return a gradient scaler's factor, or 1."""
        scale, values, tallies = None, list[float](), list[Tally]()
        for number, loss in enumerate(losses):
            own = {name: numbers[f"{number} {name}"] for name in loss.tensors}
            scale = loss.scale(own, self._was_scaled)
            self._was_scaled = row.is_scaled = scale is not None
            values += [own["loss"].item() / (scale or 1)] if own else []
            tallies += filter(None, [loss.tally(own)])
            row.task = row.task or loss.task
        row.loss = sum(values) if values else None
        if pairs := sum(each.pairs for each in tallies):
            row.gain = sum(each.gain for each in tallies if each.pairs) / pairs
            row.fit = sum(each.fit for each in tallies if each.pairs) / pairs
        if counts := [each.labels for each in tallies if each.labels is not None]:
            row.labels = sum(counts)
        extremes = {label for each in tallies for label in (each.lowest, each.highest)}
        if len(extremes) == 1 and float(label := extremes.pop()).is_integer():
            row.sole_label = int(label)
        return scale or 1

    def _add_reading(self, row: Step, numbers: Numbers, is_low_precision: bool) -> None:
        blocks, rows, self._since_reading = self._blocks, self._since_reading, []
        measures = by_block(numbers, blocks)
        self._setup.input_signal = as_stored(numbers.get("input signal"))
        self._setup.input_size = as_stored(numbers.get("input size"))
        if (self._setup.input_signal or 1) <= ROUNDING:  # one example, repeated, shows no signal
            measures |= {"signal": [None] * blocks, "head": None}
        losses = [each.loss for each in rows if each.loss is not None and math.isfinite(each.loss)]
        gains = [(each.gain, each.fit or 0) for each in rows if each.gain is not None]
        blind = sum(gain + fit for gain, fit in gains)
        row.reading = Reading(
            step=row.step if row.step > 1 else 0,  # the first pass comes before any update
            rate=row.rate,
            share=row.share,
            loss=sum(losses) / len(losses) if losses else None,
            highest_loss=max(losses, default=None),
            gain=as_stored(sum(gain for gain, _ in gains) / blind) if blind > 0 else None,
            gradient=[*map(as_stored, row.gradient)],
            update=[as_stored(numbers.get(f"update {index}")) for index in range(blocks)],
            low_precision=is_low_precision,
            **measures,
        )
        shares = [float(numbers[name]) for name in ("copied", "copied ahead") if name in numbers]
        row.copied, row.setup = max(shares, default=None), replace(self._setup)
