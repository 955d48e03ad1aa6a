"""Run a live model again on batches that it has had: for `--replay` and the warmup."""

from typing import Any

from torch import nn

from normlab.live.capture import Call
from normlab.probe import internals
from normlab.probe.aside import SidePass
from normlab.probe.monitor import FEWEST_EXAMPLES
from normlab.probe.recorder import Recorder
from normlab.probe.tensors import tensors_in


class Replay:
    def __init__(self, model: nn.Module, is_alone: bool) -> None:
        self.probe = SidePass(internals.unwrapped(model), is_alone=is_alone)
        self.calls: list[Call] = []
        self._is_sharded = internals.is_sharded(model)

    def offer(self, call: Call) -> None:
        """Keeps the first calls, until they hold enough examples to compare."""
        # Every rank must run a sharded model equally often, whatever its own batches hold.
        if sum(each.examples for each in self.calls) >= (
            2 if self._is_sharded else FEWEST_EXAMPLES
        ):
            return
        given = tensors_in([call.args, call.kwargs])
        if self._is_sharded or not any(each.isnan().any() for each in given):
            self.calls.append(call.copied())

    def listen(self) -> list[Recorder]:
        return self.probe.listen(call.repeat for call in self.calls)

    def origin_of_nan(self, call: Call) -> str:
        """The first module whose output is not finite on this call."""
        given = [
            *tensors_in([call.args, call.kwargs])
        ]  # after the first, masks may hold infinities
        if not _is_finite(given[:1]) or any(tensor.isnan().any() for tensor in given):
            return "The model's input is already not finite."
        names = {module: name for name, module in self.probe.model.named_modules()}
        origins: list[str] = []

        def check(module: nn.Module, inputs: Any, output: Any) -> None:
            if not origins and not _is_finite(output):
                name = internals.plain_name(names.get(module, "")) or "the model's own forward"
                where = "in" if _is_finite(inputs) else "just before"
                origins.append(f"It first arises {where} {name} ({type(module).__name__}).")

        with self.probe.running(), nn.modules.module.register_module_forward_hook(check):
            is_sound = _is_finite(call.repeat())
        if origins and not is_sound:
            return origins[0]
        return "It arises in the loss, or in a layer that acts only in training."


def _is_finite(value: Any) -> bool:
    """True if the first tensor is finite. A mask, with its infinities, is never first."""
    first = next(tensors_in(value), None)
    return first is None or bool(internals.local(first).isfinite().all())
