"""Record per-block measures from the forward and backward passes of any module."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.records import Snapshot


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


def gradient_norm(gradients: Sequence[Tensor | None]) -> float:
    """The norm of a block's gradient; NaN where a gate at zero leaves its matrices with none."""
    present = [gradient for gradient in gradients if gradient is not None]
    matrices = [gradient for gradient in present if gradient.ndim >= 2]
    if not present or (matrices and not any(gradient.any() for gradient in matrices)):
        return math.nan
    return float(torch.nn.utils.get_total_norm(present))


# Each is a field of Snapshot.
_STREAM_MEASURES = {"stream": stream_size, "likeness": likeness}


class Recorder:
    """Listens to the blocks while its `with` block is open. It runs nothing and changes nothing."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self.blocks = blocks
        self._streams: dict[nn.Module, Tensor] = {}
        self._hooks = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for block in self.blocks:
            if not isinstance(block, torch.jit.ScriptModule):  # these take no hooks
                self._hooks.enter_context(block.register_forward_hook(self._keep))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def snapshot(
        self, step: int, gradients: Mapping[Tensor, Tensor | None] | None = None
    ) -> Snapshot:
        """The measures of the latest pass. Gradients are read from `.grad` unless given."""
        outputs = [self._streams.get(block) for block in self.blocks]
        values = {
            name: [math.nan if output is None else measure(output) for output in outputs]
            for name, measure in _STREAM_MEASURES.items()
        }
        values["gradient"] = [
            gradient_norm(
                [w.grad if gradients is None else gradients.get(w) for w in b.parameters()]
            )
            for b in self.blocks
        ]
        rounded = {name: [float(f"{v:.6g}") for v in row] for name, row in values.items()}
        return Snapshot.model_validate({"step": step, **rounded})

    def _keep(self, block: nn.Module, _inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(output, Tensor) and output.is_floating_point():
            self._streams[block] = output.detach()


def take_snapshot(
    model: nn.Module, blocks: Sequence[nn.Module], loss: Callable[[], Tensor], step: int
) -> Snapshot:
    """Record one extra pass in eval mode. Weights, `.grad` and modes stay as they were."""
    weights = [weight for block in blocks for weight in block.parameters() if weight.requires_grad]
    gradients: dict[Tensor, Tensor | None] = {}
    with evaluating(model), Recorder(blocks) as recorder:
        if weights:
            measured = loss()
            # Reentrant checkpointing, and cuDNN's recurrent layers in eval mode, refuse this.
            with contextlib.suppress(RuntimeError):
                found = torch.autograd.grad(measured, weights, allow_unused=True)
                gradients.update(zip(weights, found, strict=True))
    return recorder.snapshot(step, gradients)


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
