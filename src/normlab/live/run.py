"""Follow one model's training: count its steps, take readings, and raise alarms."""

import cmath
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from normlab.core.errors import describe_exception
from normlab.core.readings import Alarm, Reading
from normlab.core.records import Snapshot
from normlab.live import sharding
from normlab.live.capture import Call
from normlab.live.non_finite import backward_origin, forward_origin, is_finite
from normlab.live.probe import Probe
from normlab.live.rates import Rates
from normlab.live.records import WatchRecord
from normlab.live.sampling import next_reading, thin
from normlab.live.unmoved import Unmoved
from normlab.probe.weights import WeightChange, gradient_norm, local, weights_in

_NON_FINITE_IN_A_ROW = 20  # a gradient scaler skips a few such steps unharmed
_WEIGHT_CHECKS = (32, 128, 512)  # steps


class Run:
    def __init__(self, probe: Probe, record: WatchRecord, note: Callable[[str], None]) -> None:
        self.probe, self.record, self.note = probe, record, note
        self.rates, self.alarms = Rates(), list[Alarm]()
        self.is_diverged, self.can_replay = False, True
        self._weights = set(probe.model.parameters())
        self._optimizers: dict[Optimizer, None] = {}
        self._stepped: set[Optimizer] = set()  # in this step
        self._awaited: set[Optimizer] = set()  # those of the last step
        self._due = next_reading(0)
        self._losses, self._non_finite = _Losses(), 0
        self._gradients: list[float] = []
        self._change: WeightChange | None = None
        self._unmoved: Unmoved | None = None
        # A NaN spreads to every earlier gradient, so one small weight stands guard for all.
        early = probe.blocks[0] if probe.blocks else probe.model
        trainable = [w for m in (early, probe.model) for w in m.parameters() if w.requires_grad]
        self._sentinel = min(trainable[:4], key=Tensor.numel, default=None)
        if probe.is_sharded and not sharding.every_rank_watches():
            self._cannot_replay("A sharded model can be measured only if every rank watches.")

    def after_backward(
        self, call: Call | None, loss: Tensor | None, scale: float | None
    ) -> Reading | None:
        if call:
            self.probe.offer(call)
        value = math.nan if loss is None else loss.item() / (scale or 1)
        if loss is not None:
            self._losses.add(value, scale)
            self._check_finite(call, value, is_scaled=scale is not None)
        is_first = not self.record.readings
        if is_first or self.record.steps + 1 >= self._due:
            self._change = WeightChange(self.probe.blocks)
            self._gradients = [
                gradient_norm([weight.grad for weight in block.parameters()]) / (scale or 1)
                for block in self.probe.blocks
            ]
            if self._unmoved:
                self._unmoved.after_backward()
        if is_first and not sharding.has_flat_shards(self.probe.model):
            return self._read(updates=[])
        return None

    def owns(self, optimizer: Optimizer) -> bool:
        return optimizer in self._optimizers or not self._weights.isdisjoint(weights_in(optimizer))

    def after_step(self, optimizer: Optimizer) -> Reading | None:
        """A step is over when every optimizer that took part in the last one has stepped."""
        record = self.record
        if optimizer in self._stepped or not self._stepped or self._replaces_one(optimizer):
            self._awaited = self._stepped if optimizer in self._stepped else set()
            self._stepped = set()
            record.steps += 1
        self._stepped.add(optimizer)
        self._optimizers[optimizer] = None
        self._losses.close_step(record.steps)
        if not self._stepped >= self._awaited:
            return None
        self.rates.add(record.steps, self._stepped)
        if record.steps < self._due:
            return None
        self._optimizers = dict.fromkeys([*self._optimizers][-16:])  # some loops make one a step
        reached = [step for step in _WEIGHT_CHECKS if self._due <= step <= record.steps]
        self._due = next_reading(record.steps)
        reading = self._read(self._change.relative_sizes() if self._change else [])
        self.alarms += filter(None, [self.rates.stuck(record.steps)])
        if self._unmoved and reached:
            self._check_weights(self._unmoved)
        return reading

    def check_never_stepped(self) -> None:
        if self._unmoved and not self.record.steps:
            self._unmoved.forget_moved()
            alarm = self._unmoved.alarm(0, [], is_warm=False)
            if alarm:
                remedy = f"Call optimizer.step() after each backward pass. {alarm.remedy}"
                self.alarms.append(alarm.model_copy(update={"remedy": remedy}))
            else:
                self.note("No torch optimizer has updated the model, so it cannot be judged.")

    def _replaces_one(self, optimizer: Optimizer) -> bool:
        is_new = optimizer not in self._optimizers
        return is_new and not set(weights_in(optimizer)).isdisjoint(weights_in(*self._stepped))

    def _read(self, updates: Sequence[float]) -> Reading:
        step, snapshot = self.record.steps, None
        if self.can_replay and self.probe.calls:
            try:
                snapshot = self._snapshot(step, updates)
            except Exception as error:
                self._cannot_replay(f"Running the model again failed. {describe_exception(error)}.")
        if snapshot is None:
            gradients, empty = [*self._gradients], list[Any]()
            snapshot = Snapshot(
                step=step, gradient=gradients, update=[*updates], stream=empty, likeness=empty
            )
        reading = Reading(
            **vars(snapshot),
            rate=self.rates.latest,
            loss=self._losses.take_mean(),
            low_precision=self.probe.has_low_precision,
        )
        self._gradients, self._change = [], None
        self.record.readings.append(reading)
        thin(self.record.readings)
        return reading

    def _snapshot(self, step: int, updates: Sequence[float]) -> Snapshot:
        if self.record.readings or sharding.has_flat_shards(self.probe.model):
            return self.probe.snapshot(step, self._gradients, updates)
        ran: list[nn.Module] = []
        with nn.modules.module.register_module_forward_pre_hook(lambda m, _: ran.append(m)):
            snapshot = self.probe.snapshot(step, self._gradients, updates)
        self._unmoved = Unmoved(self.probe, ran)
        self._unmoved.after_backward()
        return snapshot

    def _cannot_replay(self, reason: str) -> None:
        self.can_replay = False
        self.note(f"The signal is not measured, so a collapse would go unseen. {reason}")

    def _check_weights(self, unmoved: Unmoved) -> None:
        step, rates = self.record.steps, self.rates
        unmoved.forget_moved()
        is_warm = rates.highest_since < step - 16 and not rates.stuck(step)
        self.alarms += filter(None, [unmoved.alarm(step, self._optimizers, is_warm)])
        self._unmoved = unmoved if step < _WEIGHT_CHECKS[-1] else None

    def _check_finite(self, call: Call | None, loss: float, is_scaled: bool) -> None:
        """A scaler expects some gradients to overflow, and skips their steps."""
        gradient = None if is_scaled or self._sentinel is None else self._sentinel.grad
        # One sum is the quickest test, and this runs at every step.
        if math.isfinite(loss) and (gradient is None or _is_finite_sum(gradient)):
            self._non_finite, self.is_diverged = 0, False
            return
        self._non_finite += 1
        self.is_diverged = self._non_finite >= _NON_FINITE_IN_A_ROW or (
            not is_finite(self._sentinel)
        )
        if any(alarm.code == "non-finite" for alarm in self.record.findings):
            return
        step, is_backward = self.record.steps + 1, math.isfinite(loss)
        origin, remedy = (
            backward_origin(self.probe)
            if is_backward
            else forward_origin(self.probe, call if self.can_replay else None)
        )
        what = (
            "a gradient is not finite, though the loss is" if is_backward else f"the loss is {loss}"
        )
        message = f"At step {step:,} {what}. {origin}"
        self.alarms.append(Alarm(code="non-finite", step=step, message=message, remedy=remedy))


def _is_finite_sum(tensor: Tensor) -> bool:
    return cmath.isfinite(local(tensor).sum().item()) or is_finite(tensor)  # a sum may overflow


class _Losses:
    """A step's loss is the sum of what went into its backward passes."""

    def __init__(self) -> None:
        self._pending = self._total = 0.0
        self._scale: float | None = None
        self._steps = self._last_step = 0

    def add(self, loss: float, scale: float | None) -> None:
        """A scaler that skips a step changes its scale, and that step's loss must not count."""
        self._pending = loss + (self._pending if scale == self._scale else 0)
        self._scale = scale

    def close_step(self, step: int) -> None:
        if math.isfinite(self._pending) and self._pending:
            self._total += self._pending
            self._steps += step != self._last_step
            self._last_step = step
        self._pending = 0.0

    def take_mean(self) -> float | None:
        mean = self._total / self._steps if self._steps else None
        self._total, self._steps = 0.0, 0
        return mean
