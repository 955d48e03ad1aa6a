"""Record per-block measures from the forward and backward passes of any module."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.core.records import ROUNDING, Snapshot
from normlab.probe.attention import AttentionLogits
from normlab.probe.signal import Signal
from normlab.probe.tensors import examples_in, tensors_in
from normlab.probe.weights import gradient_norm

_TORCH_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def stream_size(stream: Tensor) -> float:
    """The root mean square of a stream's entries."""
    return stream.float().square().mean().sqrt().item()


def likeness(stream: Tensor) -> float:
    """The mean cosine between two different tokens of a sequence, for a stream (b, t, d)."""
    if stream.ndim != 3 or stream.shape[1] < 2:
        return math.nan
    directions = functional.normalize(stream.float(), dim=-1)
    length = stream.shape[1]
    all_pairs = directions.sum(dim=1).square().sum(dim=-1)
    with_itself = directions.square().sum(dim=(1, 2))
    return ((all_pairs - with_itself) / (length * (length - 1))).mean().item()


def relative_change(before: Tensor | None, after: Tensor | None) -> float:
    """NaN if there is nothing to compare."""
    if before is None or after is None or before.shape != after.shape:
        return math.nan
    return float((after - before).norm() / before.norm())


class SignalRecorder:
    """Listens to a model while its `with` block is open. It runs nothing and changes nothing.

    It takes the signal at the head, and after those of the blocks that are `measured`.
    """

    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], measured: Sequence[nn.Module]
    ) -> None:
        self.model, self.blocks, self._measured = model, blocks, measured
        self.saw_16_bits = self._has_run_a_block = False
        self._signals: dict[nn.Module, Signal] = defaultdict(Signal)
        self._running: nn.Module | None = None  # the block
        self._last: nn.Module | None = None  # the block, or the layer of the head, that ran last
        self._last_stream: Tensor | None = None
        self._examples, self._is_time_first = 0, False
        self._keep: Tensor | None = None
        self._hooks = contextlib.ExitStack()

    def __enter__(self) -> Self:
        inside = {module for block in self.blocks for module in block.modules()}
        hooked = [m for m in self.model.modules() if not isinstance(m, torch.jit.ScriptModule)]
        add = self._hooks.enter_context
        for module in hooked:
            if module is self.model:
                add(module.register_forward_pre_hook(self._start_pass, with_kwargs=True))
            if module in self.blocks:
                add(module.register_forward_pre_hook(self._start_block))
                add(module.register_forward_hook(self._end_block))
            elif module not in inside and isinstance(getattr(module, "weight", None), Tensor):
                add(module.register_forward_hook(self._end_layer))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def signals(self) -> list[float]:
        """Of each measured block and then the head, between the examples of all passes."""
        head = math.nan if self._last is None else self._signals[self._last].value
        return [*(self._signals[block].value for block in self._measured), head]

    def lowest_signal(self) -> float:
        """A stack that shows only rounding is left out, as one over learned queries must be."""
        *ends, head = self.signals()
        known = [each for each in ends if each > ROUNDING] + [head] * (not math.isnan(head))
        return min(known, default=math.nan)

    def head_stream(self) -> Tensor | None:
        """What the head's signal was taken from in the latest pass."""
        return None if self._last_stream is None else self._last_stream.float().clone()

    def _start_pass(self, _model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._examples, self._keep = examples_in([args, kwargs]), None
        for name, mask in kwargs.items():
            if isinstance(mask, Tensor) and mask.ndim == 2 and self._keep is None:
                if name == "attention_mask":
                    self._keep = mask > 0
                elif name.endswith("padding_mask"):
                    self._keep = mask == 0

    def _start_block(self, block: nn.Module, _inputs: Any) -> None:
        self._running, self._has_run_a_block = block, True

    def _end_block(self, block: nn.Module, _inputs: Any, output: Any) -> None:
        self._running = None
        if block in self._measured and (stream := _stream_after(block, output)) is not None:
            self._add_block(block, stream)

    def _add_block(self, block: nn.Module, stream: Tensor) -> None:
        if isinstance(block, _TORCH_LAYERS) and not block.self_attn.batch_first:
            self._examples, self._is_time_first = stream.shape[1], True
        self._add_signal(block, stream)

    def _end_layer(self, layer: Any, inputs: Any, output: Any) -> None:
        """The head's signal is what the last matrix reads, or what the last norm gives."""
        stream = _first_stream(inputs if layer.weight.ndim > 1 else output)
        is_after_blocks = self._running is None and (self._has_run_a_block or not self.blocks)
        # One row for many examples is a constant, such as a learned temperature's.
        if stream is not None and is_after_blocks and (stream[..., 0].numel() >= self._examples):
            self._add_signal(layer, stream)

    def _add_signal(self, module: nn.Module, stream: Tensor) -> None:
        examples = self._examples
        if stream.ndim == 3 and stream.shape[1] == examples:
            is_swapped = self._is_time_first or len(stream) != examples
            stream = stream.transpose(0, 1) if is_swapped else stream
        elif stream.ndim == 2 and examples and len(stream) % examples == 0:
            stream = stream.unflatten(0, (examples, -1))
        self._signals[module].add(stream, self._keep)
        self._last, self._last_stream = module, stream
        self.saw_16_bits |= stream.element_size() < 4


class Recorder(SignalRecorder):
    """Takes every measure of every block."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        super().__init__(model, blocks, measured=blocks)
        self._values: dict[nn.Module, dict[str, float]] = defaultdict(dict)

    def __enter__(self) -> Self:
        super().__enter__()
        self._hooks.enter_context(AttentionLogits(self._on_attention))
        return self

    def snapshot(
        self, step: int, gradients: Sequence[float] = (), updates: Sequence[float] = ()
    ) -> Snapshot:
        """The signal compares the examples of all passes. The rest is of the latest pass."""
        values = {
            name: [self._values[block].get(name, math.nan) for block in self.blocks]
            for name in ("stream", "likeness", "logit", "entropy")
        }
        values |= {"signal": self.signals(), "gradient": list(gradients), "update": list(updates)}
        rounded = {name: [float(f"{v:.6g}") for v in row] for name, row in values.items()}
        head = rounded["signal"].pop()
        return Snapshot.model_validate({"step": step, "head": head, **rounded})

    def _start_block(self, block: nn.Module, inputs: Any) -> None:
        super()._start_block(block, inputs)
        self._values[block] = {}

    def _on_attention(self, logit: float, entropy: float) -> None:
        """Of a block's attentions, the one with the largest logit is kept."""
        if self._running is not None:
            values = self._values[self._running]
            if logit > values.get("logit", -math.inf):
                values |= {"logit": logit, "entropy": entropy}

    def _add_block(self, block: nn.Module, stream: Tensor) -> None:
        super()._add_block(block, stream)
        self._values[block] |= {"stream": stream_size(stream), "likeness": likeness(stream)}


def _stream_after(block: Any, output: Any) -> Tensor | None:
    """normlab's own blocks may carry several streams, and put them side by side when asked."""
    is_own = hasattr(block, "measured_stream")
    return _first_stream(block.measured_stream(output) if is_own else output)


def _first_stream(value: Any) -> Tensor | None:
    first = next(tensors_in(value), None)
    is_stream = first is not None and first.is_floating_point() and first.ndim > 1
    return first.detach() if first is not None and is_stream and first.numel() else None


def take_snapshot(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    loss: Callable[[], Tensor],
    step: int,
    updates: Sequence[float] = (),
    with_gradients: bool = True,
) -> Snapshot:
    """Record one extra pass in eval mode. Weights, `.grad` and modes stay as they were."""
    differentiated = blocks if with_gradients else []
    weights = [w for block in differentiated for w in block.parameters() if w.requires_grad]
    gradients: dict[Tensor, Tensor | None] = {}
    with evaluating(model):
        with Recorder(model, blocks) as recorder:
            measured = loss()
        # Reentrant checkpointing, and cuDNN's recurrent layers in eval mode, refuse this.
        with contextlib.suppress(RuntimeError):
            found = torch.autograd.grad(measured, weights, allow_unused=True) if weights else ()
            gradients.update(zip(weights, found, strict=True))
    norms = [gradient_norm([*map(gradients.get, block.parameters())]) for block in blocks]
    return recorder.snapshot(step, norms, updates)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, then give each submodule its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:  # parents first; a module may do work in its train()
            if module.training != training:
                module.train(training)
