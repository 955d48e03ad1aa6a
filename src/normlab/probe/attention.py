"""The size and entropy of attention logits, also where a fused kernel never forms them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from normlab.probe.guard import Guard
from normlab.probe.internals import is_plain, local, tree_map_only, unobserved
from normlab.probe.tensors import tensors_in

_MOST_EXAMPLES, _MOST_QUERIES = 2, 32  # so that the cost is linear in the context
_MASKED = -5e3  # old models mask by adding -10,000


class AttentionMeasures(NamedTuple):
    numbers: Tensor  # the largest logit, the mean entropy, and 1 if the first query sees ahead
    examples: int  # 0 if they are folded into the heads
    positions: int
    is_time_major: bool  # in memory, where that shows


class AttentionMode(TorchFunctionMode):
    """Tells `on_attention` of each attention that runs. It changes no result."""

    def __init__(self, on_attention: Callable[[AttentionMeasures], None]) -> None:
        super().__init__()
        self.on_attention = on_attention

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and func in _LOGITS:
            with Guard():  # an attention in a form that we do not know must still run
                self._read(_LOGITS[func], args, kwargs)  # first, in case it is overwritten
        return func(*args, **kwargs)

    def _read(self, logits_of: Callable[..., Tensor | None], args: Any, kwargs: Any) -> None:
        first = args[0] if args else next(tensors_in(kwargs))
        if first.is_meta or first.is_nested or not is_plain(first):
            return
        with unobserved(first.device.type):
            if type(first) is not Tensor:
                args, kwargs = tree_map_only(Tensor, local, (args, kwargs))
            first, logits = local(first), logits_of(*args, **kwargs)
            if logits is None or not logits.numel():
                return
            entropy = torch.special.entr(logits.softmax(-1)).sum(-1).nanmean()
            sees_ahead = logits[(0,) * (logits.ndim - 1)][1 % logits.shape[-1]] > _MASKED
            numbers = torch.stack([logits.max(), entropy, sees_ahead])
            if logits_of is _of_multi_head:
                layout = first.shape[1], len(first), False
            elif first.ndim > 3:
                layout = len(first), first.shape[-2], first.stride(-2) > first.stride(0)
            else:
                layout = 0, first.shape[-2], False
            self.on_attention(AttentionMeasures(numbers, *layout))


def _sampled(rows: Tensor) -> Tensor:
    """A few examples and queries of (b, heads, queries, any), or of a mask for it."""
    rows = rows[:_MOST_EXAMPLES] if rows.ndim > 3 else rows
    return rows[..., :: math.ceil(rows.shape[-2] / _MOST_QUERIES), :]


def _of_softmax(input: Tensor, dim: int | None = None, *_: Any, **__: Any) -> Tensor | None:
    """The logits of an attention. A router's softmax has no head axis, nor a square shape."""
    is_attention = input.ndim > 3 or (input.ndim == 3 and input.shape[1] == input.shape[2])
    return _sampled(input).float() if is_attention and dim in (-1, input.ndim - 1) else None


def _of_fused(
    query: Tensor,
    key: Tensor,
    value: Tensor | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    key = key[:_MOST_EXAMPLES] if key.ndim > 3 else key
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
    logits = _sampled(query).float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        return logits.masked_fill_(_future(query.shape[-2], key.shape[-2], key.device), -math.inf)
    if attn_mask is None:
        return logits
    mask = _sampled(torch.atleast_2d(attn_mask))
    return logits.where(mask, -math.inf) if mask.dtype == torch.bool else logits + mask


@functools.lru_cache(maxsize=2)
def _future(queries: int, keys: int, device: torch.device) -> Tensor:
    sampled = _sampled(torch.arange(queries, device=device)[:, None])
    return sampled < torch.arange(keys, device=device)


def _of_multi_head(query: Tensor, key: Tensor, *args: Any, **options: Any) -> Tensor | None:
    """Measure attention as nn.MultiheadAttention calls it: (t, b, d) inputs, and additive masks."""
    if query.ndim != 3 or len(args) < 5:
        return None
    _, width, heads, weight, bias = args[:5]
    weights = weight.chunk(3) if weight is not None else [options[f"{n}_proj_weight"] for n in "qk"]
    biases = (bias if bias is not None else weights[0].new_zeros(3 * width)).chunk(3)
    examples = query.shape[1]
    query, key = (
        functional.linear(x[:, :_MOST_EXAMPLES], w, b).unflatten(2, (heads, -1)).permute(1, 2, 0, 3)
        for x, w, b in zip((query, key), weights, biases, strict=False)
    )
    mask = query.new_zeros(1, 1, 1, 1)
    if (given := options.get("attn_mask")) is not None:
        mask = mask + (given if given.ndim == 2 else given.unflatten(0, (examples, heads)))
    if (padding := options.get("key_padding_mask")) is not None:
        mask = mask + padding[:, None, None]
    return _of_fused(query, key, attn_mask=mask)


_LOGITS: dict[Any, Callable[..., Tensor | None]] = {
    functional.scaled_dot_product_attention: _of_fused,
    functional.multi_head_attention_forward: _of_multi_head,
    functional.softmax: _of_softmax,
    torch.softmax: _of_softmax,
    Tensor.softmax: _of_softmax,
}
