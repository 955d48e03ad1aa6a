"""Run a live model again on batches that it has had: for `--replay`, and for AutoWarmup."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from normlab.core.errors import describe_exception
from normlab.live.capture import Call, Capture
from normlab.probe import internals
from normlab.probe.aside import Probe, relative_change
from normlab.probe.monitor import FEWEST_EXAMPLES
from normlab.probe.ramp import Response
from normlab.probe.recorder import Recorder
from normlab.probe.tensors import tensors_in


class Replay:
    def __init__(self, model: nn.Module, is_alone: bool) -> None:
        self.probe = Probe(internals.unwrapped(model), is_alone=is_alone)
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
    """Of its first tensor. A mask, with its infinities, is never first."""
    first = next(tensors_in(value), None)
    return first is None or bool(internals.local(first).isfinite().all())


class Gauge:
    """Reads how a model responds to an update, on that update's own batches."""

    def __init__(self, model: nn.Module) -> None:
        self.trouble = ""  # why the last reading gave nothing
        self._model, self._modules = model, set[nn.Module]()
        self._capture: Capture | None = None
        self._sizes = WeakKeyDictionary[nn.Module, int]()  # other models are called too
        self._earlier: list[Call] = []  # kept only while one step has too few examples
        self._before: Tensor | None = None  # what the head read before this update

    def start(self) -> None:
        if self._capture is None:
            self._modules, self._capture = set(self._model.modules()), Capture(self._is_largest)

    def stop(self) -> None:
        if self._capture:
            self._capture.close()
        self._capture, self._earlier = None, []
        self._sizes.clear()

    def read_before(self) -> None:
        """Call it before the update, to learn its change too."""
        if self._before is None and (heard := self._listen()):
            self._before = heard[1][-1].head_stream

    def read(self) -> Response:
        if not (heard := self._listen()):
            return Response()
        probe, recorders = heard
        change = relative_change(self._before, recorders[-1].head_stream)
        if self._size(probe.model) < self._size(self._model):
            self.trouble = (
                f"Its parts are called one by one, and only its {type(probe.model).__name__} "
                "was seen. Call them all in one module's forward."
            )
            change = change or math.nan  # a head alone reads the same input again
        return Response(probe.lowest_signal(recorders), change)

    def _listen(self) -> tuple[Probe, Sequence[Recorder]] | None:
        self.trouble = (
            "No training call of it was seen: it may be inside a compiled function, or not be the "
            "model that is trained."
        )
        if self._capture is None:
            return None
        with self._capture.paused():
            if not (calls := self._calls()):
                return None
            replay = Replay(calls[0].module, is_alone=False)
            self.trouble = "Its batches have no two examples that differ, or are not finite."
            try:
                for call in [*calls, *(_beside(calls[0], each) for each in self._earlier)]:
                    replay.offer(call)
                return (replay.probe, replay.listen()) if replay.calls else None
            except Exception as error:  # a model that cannot be replayed can still be trained
                self.trouble = f"Running it again failed. {describe_exception(error)}"
                return None

    def end_step(self) -> None:
        self._before = None
        if self._capture is None:
            return
        with self._capture.paused():
            calls = self._calls()
            self._capture.calls.clear()
        is_few = sum(call.examples for call in calls) < FEWEST_EXAMPLES
        kept = [*map(Call.copied, calls), *self._earlier] if is_few else []
        self._earlier = kept[: FEWEST_EXAMPLES - 1]

    def saved_batches(self) -> list[Any]:
        return [(call.args, call.kwargs) for call in self._earlier]

    def restore_batches(self, batches: list[Any]) -> None:
        self._earlier = [Call(self._model, args, kwargs) for args, kwargs in batches]

    def _calls(self) -> list[Call]:
        calls = [*self._capture.calls] if self._capture else []
        return [call for call in calls if self._is_largest(call.module)]

    def _is_largest(self, module: nn.Module) -> bool:
        """Of the modules called so far. It may wrap the model, or be the part that is called."""
        if module not in self._sizes:
            self._sizes[module] = self._size(module)
        return 0 < self._sizes[module] == max(self._sizes.values())

    def _size(self, module: nn.Module) -> int:
        """How many of the model's trained weights it holds."""
        own = (part for part in module.modules() if part in self._modules)
        weights = (w for part in own for w in part.parameters(recurse=False))
        return sum(max(1, w.numel()) for w in weights if w.requires_grad)


def _beside(call: Call, earlier: Call) -> Call:
    """The earlier inputs, where this call's are: a checkpoint may have moved them."""
    device = next((each.device for each in tensors_in([call.args, call.kwargs])), None)
    args, kwargs = internals.tree_map_only(
        Tensor, lambda t: t.to(device), (earlier.args, earlier.kwargs)
    )
    return replace(call, args=args, kwargs=kwargs)
