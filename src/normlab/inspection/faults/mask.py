"""Do later tokens reach earlier outputs, in a model whose attention has a causal mask?"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from normlab.core.records import Issue
from normlab.inspection.attention import is_attention
from normlab.inspection.faults.reruns import Reruns, changed
from normlab.inspection.graph import PASSABLE, Node, Role, upstream

_SHORTEST = 3  # tokens


def mask_leaks(reruns: Reruns, nodes: Sequence[Node], inputs: Sequence[Node]) -> Iterator[Issue]:
    masked, length = next(_causal_steps(nodes), (None, 0))
    original = reruns.output({}) if masked else None
    if masked is None or original is None:
        return
    # An encoder's input may be as long, but the first masked attention does not read it.
    behind = upstream([masked], lambda node: node.live_inputs)
    lookups = [n.inputs[1] for n in behind if n.role is Role.SOURCE and len(n.inputs) > 1]
    read = {*behind, *upstream(lookups, lambda node: node.inputs)}
    tokens = next(
        (n for n, node in enumerate(inputs) if node in read and length in node.shape), None
    )
    if tokens is None:
        return
    given, cut, leaks = reruns.inputs[tokens], length - length // 2, []
    for axis in (axis for axis in (1, 0, 2) if axis < given.ndim and given.shape[axis] == length):
        after = {tokens: _with_other_ending(given, axis, cut)}
        output = reruns.output(after)
        if output is None or output.shape != original.shape:
            return
        if not _reaches_back(original, output, length, cut):
            return
        leaks.append(after)
    if leaks:
        where = reruns.first_place({}, leaks[0], lambda a, b: _reaches_back(a, b, length, cut))
        yield Issue(
            "mask-leaks",
            f"Attention has a causal mask ({masked.line}), and yet earlier outputs change when "
            f"only later tokens do.{where}",
            "Put minus infinity above the diagonal of the scores, before a softmax over the last "
            "axis, in every block. Pad convolutions on the left, and normalize each token alone.",
        )


def _causal_steps(nodes: Sequence[Node]) -> Iterator[tuple[Node, int]]:
    """Each operation that brings a triangular mask into attention, and the mask's length."""
    for attention in filter(is_attention, nodes):
        if "attention" in attention.name:
            is_causal = any(a is True for a in (*attention.arguments, *attention.keywords.values()))
            if is_causal and attention.inputs[0].shape[-2] >= _SHORTEST:
                yield attention, attention.inputs[0].shape[-2]
            steps = [attention]
        else:
            steps = upstream([attention], lambda n: [u for u in n.users if u.role in PASSABLE])
        for step in steps:
            masks = (each.value for each in step.inputs if each.value is not None)
            yield from ((step, mask.shape[-1]) for mask in masks if _is_triangular(mask))


def _is_triangular(mask: Tensor) -> bool:
    """Either way up, since one of the faults is a mask that hides the past."""
    if mask.ndim < 2 or not _SHORTEST <= mask.shape[-1] == mask.shape[-2]:
        return False
    first = mask.detach()[(0,) * (mask.ndim - 2)].float()
    for square in (first, first.T):
        hidden = square[torch.ones_like(square, dtype=torch.bool).triu(1)]
        is_mask = hidden.max() < -1e3 or len(square.unique()) == 2
        is_even = hidden.max() < -1e3 or hidden.min() == hidden.max()
        if is_mask and is_even and ((square[1, 0] - hidden[0]).abs() > 0.5):
            return bool(hidden.max() >= -1e3 or square[1, 0] > -1e3)
    return False


def _with_other_ending(tokens: Tensor, axis: int, cut: int) -> Tensor:
    """Ids come from elsewhere in the batch, so that they are valid."""
    ending = tokens.narrow(axis, cut, tokens.shape[axis] - cut)
    if tokens.is_floating_point():
        other = 1 - ending.flip(-1)
    else:
        other = torch.where(ending == tokens.max(), tokens.min(), tokens.max())
    return torch.cat([tokens.narrow(axis, 0, cut), other], dim=axis)


def _reaches_back(old: Tensor, new: Tensor, length: int, cut: int) -> bool:
    """Whether something changed that is before the cut on every axis that might be time."""
    moved = changed(old, new)
    if length not in moved.shape and moved.ndim == 2 and len(moved) % length == 0:
        layouts = [moved.unflatten(0, sizes) for sizes in ((-1, length), (length, -1))]
    else:
        layouts = [moved] if length in moved.shape else []
    earlier = (m[tuple(slice(cut if n == length else n) for n in m.shape)] for m in layouts)
    return bool(layouts) and all(bool(each.any()) for each in earlier)
