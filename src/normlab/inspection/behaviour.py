"""Tests a function with numbers: is it a norm, of which kind, and over which entries?"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from normlab.inspection.records import NormKind

Function = Callable[[Tensor], Tensor]

# Large enough that any usual epsilon vanishes, and small enough that a softmax does not saturate.
_SCALE = 8.0
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Behaviour:
    kind: NormKind
    group: Tensor  # the entries that share a statistic with the first one


def norm_behaviour(function: Function, shape: tuple[int, ...]) -> Behaviour | None:
    """A norm ignores the scale of its input, by taking a statistic over a group of entries."""
    samples = [_sample(shape, seed) for seed in range(4)]
    results = [function(x).reshape(shape) for x in samples]
    x, y = samples[0], results[0]
    if _close(y, results[1]) or not _close(function(3 * x).reshape(shape), y):
        return None
    nudged = x.clone()
    nudged.view(-1)[0] += 30 * _SCALE
    group = (function(nudged).reshape(shape) - y).abs() > 1e-6 * y.abs().mean()
    if int(group.sum()) < 2:
        return None
    axes = [axis for axis in range(len(shape)) if int(group.movedim(axis, 0)[1:].sum())]
    kinds: tuple[NormKind, NormKind] = ("layernorm", "rmsnorm")
    for kind in kinds:
        plain = [_standardized(x, axes, centred=kind == "layernorm") for x in samples]
        if _is_affine(torch.stack(plain), torch.stack(results)):
            return Behaviour(kind, group)
    return Behaviour("other", group)


def growth(function: Function, shape: tuple[int, ...]) -> float:
    """By what factor the output's spread grows when the input is tripled. A norm gives 1."""
    x, y = _sample(shape, 0), _sample(shape, 1)
    small, large = ((function(k * x) - function(k * y)).norm() for k in (1, 3))
    return float(large / small)


def squashes(function: Function, shape: tuple[int, ...]) -> bool:
    """Like Dynamic Tanh: it levels off on both sides, evenly about its value at zero."""
    far_below, below, zero, above, far_above = (
        function(torch.full(shape, level)) for level in (-1e5, -1e4, 0.0, 1e4, 1e5)
    )
    rise = above - zero
    return (
        _close(far_above - zero, rise)
        and _close(zero - far_below, rise)
        and _close(zero - below, rise)
    )


def _sample(shape: tuple[int, ...], seed: int) -> Tensor:
    """Its mean and spread differ from row to row, so that unlike norms give unlike results."""
    generator = torch.Generator().manual_seed(seed)
    rows = (*shape[:-1], 1)
    spread, mean = (
        1 + 2 * torch.rand(rows, generator=generator),
        torch.randn(rows, generator=generator),
    )
    return _SCALE * (torch.randn(shape, generator=generator) * spread + 2 * mean + seed - 1.5)


def _standardized(x: Tensor, axes: list[int], centred: bool) -> Tensor:
    x = x - x.mean(axes, keepdim=True) if centred else x
    return x / x.square().mean(axes, keepdim=True).sqrt()


def _is_affine(inputs: Tensor, outputs: Tensor) -> bool:
    """Whether each entry's outputs, over the samples on axis 0, lie on a line in its inputs."""
    inputs, outputs = inputs - inputs.mean(0), outputs - outputs.mean(0)
    slope = (inputs * outputs).sum(0) / inputs.square().sum(0).clamp_min(1e-12)
    return _close(slope * inputs, outputs, _TOLERANCE / 4)


def _close(got: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    return bool((got - expected).norm() < tolerance * expected.norm())
