"""Read how a model in a live loop responds to an update, on that update's own batches."""

import math
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from normlab.core.errors import describe_exception
from normlab.live.capture import Call, Capture
from normlab.live.probe import FEWEST_EXAMPLES, Probe
from normlab.probe.ramp import Response
from normlab.probe.recorder import SignalRecorder, relative_change
from normlab.probe.tensors import examples_in, tensors_in


class Gauge:
    def __init__(self, model: nn.Module) -> None:
        self.trouble = ""  # why the last reading gave nothing
        self._model, self._modules = model, set[nn.Module]()
        self._capture: Capture | None = None
        self._probe: Probe | None = None
        self._sizes = WeakKeyDictionary[nn.Module, int]()  # other models are called too
        self._earlier: list[Call] = []  # kept only while one step has too few examples
        self._before: Tensor | None = None  # what the head read before this update

    def start(self) -> None:
        if self._capture is None:
            self._modules, self._capture = set(self._model.modules()), Capture(self._is_largest)

    def stop(self) -> None:
        if self._capture:
            self._capture.close()
        self._capture, self._probe, self._earlier = None, None, []
        self._sizes.clear()

    def read_before(self) -> None:
        """Call it before the update, to learn its change too."""
        if self._before is None and (recorder := self._listen()):
            self._before = recorder.head_stream()

    def read(self) -> Response:
        if not (recorder := self._listen()):
            return Response()
        change = relative_change(self._before, recorder.head_stream())
        if self._size(recorder.model) < self._size(self._model):
            self.trouble = (
                f"Its parts are called one by one, and only its {type(recorder.model).__name__} "
                "was seen. Call them all in one module's forward."
            )
            change = change or math.nan  # a head alone reads the same input again
        return Response(recorder.lowest_signal(), change)

    def _listen(self) -> SignalRecorder | None:
        calls = self._calls()
        if not (self._capture and calls):
            self.trouble = (
                "No training call of it was seen: it may be inside a compiled function, or not be "
                "the model that is trained."
            )
            return None
        if self._probe is None or self._probe.called is not calls[0].module:
            self._probe = Probe(calls[0].module)
        self.trouble = "Its batches have no two examples that differ, or are not finite."
        try:
            with self._capture.paused():
                for call in [*calls, *(_beside(calls[0], each) for each in self._earlier)]:
                    self._probe.offer(call)
                return self._probe.listen()
        except Exception as error:  # a model that cannot be replayed can still be trained
            self.trouble = f"Running it again failed. {describe_exception(error)}"
            return None
        finally:
            self._probe.calls.clear()

    def end_step(self) -> None:
        self._before = None
        if self._capture is None:
            return
        with self._capture.paused():
            calls = self._calls()
            self._capture.calls.clear()
        is_few = sum(examples_in([call.args, call.kwargs]) for call in calls) < FEWEST_EXAMPLES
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
    args, kwargs = tree_map_only(Tensor, lambda t: t.to(device), (earlier.args, earlier.kwargs))
    return replace(call, args=args, kwargs=kwargs)
