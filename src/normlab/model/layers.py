"""The parts of a block. Shapes use b for batch, t for time, d for width and h for heads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.core.errors import InputError
from normlab.core.spec import ModelSpec

MakeNorm = Callable[[int], nn.Module]  # from a width

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu-tanh": partial(nn.GELU, approximate="tanh"),
    "relu": nn.ReLU,
    "swiglu": nn.SiLU,
}


class DynamicTanh(nn.Module):
    """A squashing function that stands in for a norm and takes no statistics."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(0.5))
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * torch.tanh(self.slope * x) + self.bias


def built_in_norm(spec: ModelSpec) -> MakeNorm:
    if spec.norm == "dyt":
        return DynamicTanh
    return partial({"layernorm": nn.LayerNorm, "rmsnorm": nn.RMSNorm}[spec.norm], eps=spec.norm_eps)


class Norms(nn.ModuleList):
    """A norm for each call of a rule's `norm`. The first pass makes them, as wide as needed."""

    def __init__(self, make_norm: MakeNorm) -> None:
        super().__init__()
        self.make_norm, self.is_complete = make_norm, False

    def in_turn(self, rule: Callable[[Callable[[Tensor], Tensor]], Any]) -> Any:
        norms, calls = list(self), 0

        def norm(x: Tensor) -> Any:
            nonlocal calls
            if not self.is_complete:
                norms.append(self.make_norm(x.shape[-1]).eval())
            calls += 1
            return norms[calls - 1](x) if calls <= len(norms) else x

        stream = rule(norm)
        if calls != len(norms):
            raise InputError(
                f"The rule called `norm` {len(norms)} times in one pass and {calls} times in "
                "another, so their weights would be mixed up. To skip a branch, multiply it by 0."
            )
        if not self.is_complete:
            self.extend(norms)
            self.is_complete = True
        return stream


def position_angles(length: int, width: int) -> Tensor:
    """The angle of each position at each of width / 2 frequencies: (t, width / 2)."""
    frequencies = 10_000.0 ** (-torch.arange(0, width, 2) / width)
    return torch.outer(torch.arange(length), frequencies)


class Rotary(nn.Module):
    """Turns each pair of channels, one from each half of a head, by its position's angle."""

    cos: Tensor
    sin: Tensor

    def __init__(self, context: int, head_width: int) -> None:
        super().__init__()
        angles = position_angles(context, head_width)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:  # (b, h, t, d / h)
        cos, sin = self.cos[: x.shape[2]], self.sin[: x.shape[2]]
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(nn.Module):
    """Causal multi-head self-attention."""

    def __init__(self, spec: ModelSpec, make_norm: MakeNorm, qkv_norm: bool) -> None:
        super().__init__()
        head_width = spec.width // spec.heads
        self.heads, self.dropout = spec.heads, spec.dropout
        self.qkv = nn.Linear(spec.width, 3 * spec.width, bias=spec.biases)
        self.query_norm = make_norm(head_width) if spec.qk_norm or qkv_norm else None
        self.key_norm = make_norm(head_width) if spec.qk_norm or qkv_norm else None
        self.value_norm = make_norm(head_width) if qkv_norm else None
        self.rotary = Rotary(spec.context, head_width) if spec.positions == "rotary" else None
        self.out = nn.Linear(spec.width, spec.width, bias=spec.biases)

    def forward(self, x: Tensor) -> Tensor:  # (b, t, d)
        parts = self.qkv(x).unflatten(-1, (3, self.heads, -1))  # (b, t, 3, h, d / h)
        query, key, value = (part.transpose(1, 2) for part in parts.unbind(2))  # (b, h, t, d / h)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if self.value_norm is not None:
            value = self.value_norm(value)
        if self.rotary is not None:
            query, key = self.rotary(query), self.rotary(key)
        dropout = self.dropout if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True
        )
        return functional.dropout(self.out(mixed.transpose(1, 2).flatten(2)), dropout)


class MLP(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        gated = spec.activation == "swiglu"
        self.dropout = spec.dropout
        self.up = nn.Linear(spec.width, spec.hidden, bias=spec.biases)
        self.gate = nn.Linear(spec.width, spec.hidden, bias=spec.biases) if gated else None
        self.activation = _ACTIVATIONS[spec.activation]()
        self.out = nn.Linear(spec.hidden, spec.width, bias=spec.biases)

    def forward(self, x: Tensor) -> Tensor:  # (b, t, d)
        if self.gate is None:
            hidden = self.activation(self.up(x))
        else:
            hidden = self.activation(self.gate(x)) * self.up(x)
        return functional.dropout(self.out(hidden), self.dropout, self.training)
