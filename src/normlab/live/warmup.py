"""The automatic warmup of a live model: how it responds to each update moves the ramp on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from normlab.core.errors import describe_exception
from normlab.core.text import percent, sentence
from normlab.live import ranks
from normlab.live.capture import Call, Capture, Replay
from normlab.probe.aside import SidePass, relative_change
from normlab.probe.guard import Guard
from normlab.probe.monitor import FEWEST_EXAMPLES
from normlab.probe.ramp import FALLBACKS, Ramp, Response
from normlab.probe.recorder import Recorder

_MOST_STRANGERS = 10_000


class Warmup:
    """Gives each update the ramp's share, and the ramp the model's response."""

    def __init__(self, model: nn.Module, ramp: Ramp, say: Callable[[str], None]) -> None:
        self.ramp, self.gauge, self._model, self._say = ramp, Gauge(model), model, say
        self._counts = False  # the update that is under way
        self._listen()

    def _listen(self) -> None:
        if not self.ramp.fallback and not self.ramp.is_done:
            self.gauge.start()

    def before_update(self, optimizer: Optimizer, rate: float) -> float:
        """The share of `rate`, which is the highest that the update would otherwise have."""
        ramp = self.ramp
        self._listen()
        # A checkpoint loader may step at a rate of zero, only to have the optimizer's state made.
        self._counts = rate > 0 and not ramp.is_done
        # A gradient scaler steps a fused optimizer even when it wants the update skipped.
        if self._counts and ramp.is_seeking and getattr(optimizer, "found_inf", None):
            self._counts = False
        if self._counts:
            ramp.follow(rate)
            if ramp.is_reading_due:
                self.gauge.read_before()
        return ramp.share

    def after_update(self, is_on_time: bool) -> None:
        ramp, response, had_fallen_back = self.ramp, Response(), self.ramp.fallback
        counts, self._counts = self._counts and is_on_time, False
        if counts and ramp.is_reading_due:
            response = Response(*ranks.geometric_means(self.gauge.read(), self._model))
        self.gauge.end_step()
        if not counts:
            return
        ramp.advance(response)
        if ramp.fallback and not had_fallen_back:
            cause = self.gauge.trouble if ramp.fallback == "unmeasured" else ""
            self._say(f"{sentence(FALLBACKS[ramp.fallback])} {cause}".strip())
        if ramp.fallback or ramp.is_done:
            self.gauge.stop()


def how_it_went(ramp: Ramp) -> str:
    if ramp.length is None:
        return (
            f"The run ended during its automatic warmup, after {len(ramp.shares) - 1:,} steps and "
            f"at {percent(ramp.share)} of its own rate. Train longer, or lower the peak by as much."
        )
    said = f"The warmup took {ramp.length:,} steps."
    if ramp.is_on_plateau and not ramp.fallback:
        said += f" The model has not left its plateau yet: its signal is {ramp.signal:.0e}."
    return said


class Gauge:
    """Reads how a model responds to an update, on that update's own batches."""

    def __init__(self, model: nn.Module) -> None:
        self.trouble = ""  # why the last reading gave nothing
        self._model, self._modules = model, set[nn.Module]()
        self._capture: Capture | None = None
        self._sizes = WeakKeyDictionary[nn.Module, int]()  # other models are called too
        self._earlier: list[Call] = []  # kept only while one step has too few examples
        self._strangers = 0  # calls of other models' modules, since the last of this one
        self._before: Tensor | None = None  # what the head read before this update

    def start(self) -> None:
        if self._capture is None:
            self._modules, self._strangers, self._capture = set(), 0, Capture(self._is_wanted)

    def stop(self) -> None:
        if self._capture:
            self._capture.close()
        self._capture, self._earlier = None, []
        self._sizes.clear()

    def read_before(self) -> None:
        """Note what the head reads before an update, so that `read` can tell the change."""
        if self._before is None and (heard := self._replayed()):
            self._before = heard[1][-1].head_stream

    def read(self) -> Response:
        if not (heard := self._replayed()):
            return Response()
        side_pass, recorders = heard
        change = relative_change(self._before, recorders[-1].head_stream)
        if self._size(side_pass.model) < self._size(self._model):
            self.trouble = (
                f"Its parts are called one by one, and only its {type(side_pass.model).__name__} "
                "was seen. Call them all in one module's forward."
            )
            change = change or math.nan  # a head alone reads the same input again
        return Response(side_pass.lowest_signal(recorders), change)

    def _replayed(self) -> tuple[SidePass, Sequence[Recorder]] | None:
        self.trouble = (
            "No training call of it was seen: it may be inside a compiled function, or not be the "
            "model that is trained."
        )
        if self._capture is None:
            return None
        # A model that cannot be run again can still be trained.
        with self._capture.paused(), Guard(self._note_fault):
            if not (calls := self._calls()):
                return None
            replay = Replay(calls[0].module, is_alone=False)
            self.trouble = "Its batches have no two examples that differ, or are not finite."
            earlier = (replace(calls[0], args=c.args, kwargs=c.kwargs) for c in self._earlier)
            for call in [*calls, *earlier]:
                replay.offer(call)
            return (replay.side_pass, replay.listen()) if replay.calls else None
        return None

    def end_step(self) -> None:
        self._before = None
        if self._capture is None:
            return
        with self._capture.paused():
            calls = self._calls()
            self._capture.calls.clear()
        is_few = sum(call.examples for call in calls) < FEWEST_EXAMPLES
        with Guard(self._note_fault):
            kept = [*map(Call.copied, calls), *self._earlier] if is_few else []
            self._earlier = kept[: FEWEST_EXAMPLES - 1]

    def _note_fault(self, error: Exception) -> None:
        self.trouble = f"Running it again failed. {describe_exception(error)}"

    def _calls(self) -> list[Call]:
        calls = [*self._capture.calls] if self._capture else []
        return [call for call in calls if self._is_largest(call.module)]

    def _is_wanted(self, module: nn.Module) -> bool:
        """Whether to catch its call. The gauge of a copy that is never trained stops in time."""
        is_wanted = self._is_largest(module)
        self._strangers = 0 if is_wanted else self._strangers + 1
        if self._strangers > _MOST_STRANGERS:
            self.stop()
        return is_wanted

    def _is_largest(self, module: nn.Module) -> bool:
        """True for the largest module called so far. It may wrap the model, or be a part of it."""
        if module not in self._sizes:
            self._sizes[module] = self._size(module)
        return 0 < self._sizes[module] == max(self._sizes.values())

    def _size(self, module: nn.Module) -> int:
        """How many of the model's trained weights it holds."""
        self._modules = self._modules or set(self._model.modules())  # late, for one being unpickled
        own = (part for part in module.modules() if part in self._modules)
        trained = (w for part in own for w in part.parameters(recurse=False) if w.requires_grad)
        return sum(1 if nn.parameter.is_lazy(w) else max(1, w.numel()) for w in trained)
