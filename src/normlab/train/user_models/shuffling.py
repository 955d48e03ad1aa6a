"""Score a batch with the predictions made for other examples: the baseline of any task.

A task's batches and loss are opaque, so its labels cannot be shuffled. The outputs of its layers
can be: each is replaced by what the same layer gave for another batch.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normlab.probe.blocks import find_stacks

Outputs = dict[nn.Module, list[Tensor]]  # of each layer, call by call


@contextlib.contextmanager
def recording(model: nn.Module) -> Iterator[Outputs]:
    outputs: Outputs = defaultdict(list)

    def record(layer: nn.Module, output: Tensor) -> Tensor:
        outputs[layer].append(output.detach().clone())
        return output

    with _hooked(model, record):
        yield outputs


def rolled(outputs: Outputs) -> Outputs:
    """For a batch that must lend to itself: each row gets its neighbour's."""
    return {layer: [each.roll(1, 0) for each in calls] for layer, calls in outputs.items()}


@contextlib.contextmanager
def replacing(model: nn.Module, donors: Sequence[Outputs]) -> Iterator[None]:
    """The rows take turns among the donors, since all of one batch may share a label."""
    calls: Counter[nn.Module] = Counter()

    def replace(layer: nn.Module, output: Tensor) -> Tensor:
        lent = [each[layer][calls[layer] % len(each[layer])] for each in donors if each.get(layer)]
        lent = [_tiled(each, output.shape) for each in lent if each.ndim == output.ndim]
        calls[layer] += 1
        for turn, other in enumerate(lent[1:], start=1):
            lent[0][turn :: len(lent)] = other[turn :: len(lent)]
        return lent[0] if lent else output

    with _hooked(model, replace):
        yield


def _tiled(tensor: Tensor, shape: torch.Size) -> Tensor:
    """A copy, repeated or cut along each axis: batches differ in their rows and lengths."""
    for axis, size in enumerate(shape):
        indices = torch.arange(size, device=tensor.device) % tensor.shape[axis]
        tensor = tensor.index_select(axis, indices)
    return tensor


@contextlib.contextmanager
def _hooked(model: nn.Module, change: Callable[[nn.Module, Tensor], Tensor]) -> Iterator[None]:
    """Hooks the last block of each stack, and every layer with weights outside the stacks."""

    def hook(layer: nn.Module, _inputs: Any, output: Any) -> Any:
        is_sequence = type(output) in (tuple, list) and len(output) > 0
        first = output[0] if is_sequence else output
        is_dense = isinstance(first, Tensor) and first.layout == torch.strided
        if not is_dense or first.is_nested or not first.is_floating_point():
            return output
        changed = change(layer, first) if first.ndim and first.numel() else first
        return type(output)([changed, *output[1:]]) if is_sequence else changed

    stacks = find_stacks(model)
    inside = {module for stack in stacks for block in stack for module in block.modules()}
    outside = [m for m in model.modules() if m not in inside and [*m.parameters(recurse=False)]]
    with contextlib.ExitStack() as hooks:
        for layer in [*(stack[-1] for stack in stacks), *outside]:
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(hook))
        yield
