"""Measures of a block's weights: their gradient, and how far one update moves them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_SAMPLED = 1021  # entries of each weight, about; a copy of them all could exhaust the memory


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, as a plain dense tensor. Reading a DTensor would wait for other ranks."""
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def weights_in(*optimizers: torch.optim.Optimizer) -> list[Tensor]:
    return [w for each in optimizers for group in each.param_groups for w in group["params"]]


def gradient_norm(gradients: Sequence[Tensor | None]) -> float:
    """The norm of a block's gradient; NaN where a gate at zero leaves its matrices with none."""
    present = [local(gradient) for gradient in gradients if gradient is not None]
    matrices = [gradient for gradient in present if gradient.ndim >= 2]
    if not present or (matrices and not any(gradient.any() for gradient in matrices)):
        return math.nan
    return float(torch.nn.utils.get_total_norm(present))


class WeightChange:
    """Made before an update. Afterwards it gives each block's change over its size."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._blocks = blocks
        self._before = [_sample(block) for block in blocks]

    def relative_sizes(self) -> list[float]:
        return [
            ((_sample(block) - before).norm() / before.norm()).item()
            for block, before in zip(self._blocks, self._before, strict=True)
        ]


def _sample(block: nn.Module) -> Tensor:
    """The trainable matrices at one stride. Gains near 1 would outweigh them, and hardly move."""
    trained = [local(weight) for weight in block.parameters() if weight.requires_grad]
    weights = [weight for weight in trained if weight.ndim > 1] or trained or [torch.zeros(1)]
    stride = max(weight.numel() for weight in weights) // _SAMPLED | 1  # odd: not one column
    sample = torch.cat([weight.reshape(-1)[::stride] for weight in weights])
    return sample.abs() if sample.is_complex() else sample.float()
