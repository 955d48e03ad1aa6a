"""Norms that do not do a norm's work."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from normlab.core.records import Issue
from normlab.core.text import count
from normlab.inspection.behaviour import growth
from normlab.inspection.graph import Node, Role, upstream
from normlab.inspection.joins import Join
from normlab.inspection.norms import piece_ending_at
from normlab.inspection.scales import chain
from normlab.inspection.stacks import Stack

_FUSED = ("layer_norm", "group_norm", "rms_norm")
_SPREADS = ("var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm")
_NEAR_ZERO = 0.1
_ONE_FEATURE = "takes its statistics over a single number, so its output has lost its input"
_NOT_NORMALIZING = "takes statistics, and does not normalize"
_REMEDIES = {
    _ONE_FEATURE: "Project the input to a wider stream first, or drop this norm.",
    _NOT_NORMALIZING: "It should be (x - mean) / sqrt(var + eps), or x / sqrt(mean(x * x) + eps), "
    "with an eps near 1e-5.",
}


def mark_broken_norms(nodes: Sequence[Node], joins: Sequence[Join]) -> None:
    """Where a norm would sit. Inside a branch, a statistic may as well serve a gate."""
    stream = {node for join in joins for end in (join.fork, join.node) for node, _ in chain(end)}
    for node in nodes:
        is_fused = node.name.endswith(_FUSED)
        if is_fused and _group_size(node) == 1:
            node.flaw = _ONE_FEATURE
        elif node.role is Role.OPAQUE and (piece := piece_ending_at(node)):
            spreads = [each for each in piece.nodes if _is_spread(each)]
            if any(each.size == each.live_inputs[0].size for each in spreads):
                node.flaw = _ONE_FEATURE
            elif is_fused or (spreads and chain(piece.entry)[-1][0] in stream):
                with contextlib.suppress(Exception):  # someone else's kernel may refuse to replay
                    factor = growth(piece, piece.entry.shape)
                    evidence = f"3 times the input gives {factor:.2g} times the output"
                    node.flaw = f"{_NOT_NORMALIZING}: {evidence}" * (abs(factor - 1) > 0.05)


def broken_norms(
    nodes: Sequence[Node], stacks: Sequence[Stack], parameters: Mapping[str, Tensor] | None
) -> Iterator[Issue]:
    """`parameters` are given if they may be fresh."""
    if flawed := [node for node in nodes if node.flaw]:
        flaw = flawed[0].flaw
        yield _issue(flawed, flaw, _REMEDIES[flaw.partition(":")[0]])
    if overflowing := [node for node in nodes if node.norm and _overflows(node)]:
        yield _issue(
            overflowing,
            "overflows while it takes its statistics, so its output is zero or NaN",
            "Take them in float32: x.float(), and cast the result back.",
        )
    # A small gain at a branch's end is a known way to start, as in Swin V2.
    units = [unit for stack in stacks for unit in stack.units]
    placed = [n for u in units for b in u.branches for n in (*b.opening, *u.stream_norms)]
    placed += [node for stack in stacks for node in stack.final_norms]
    if parameters and (faint := [n for n in dict.fromkeys(placed) if _is_faint(n, parameters)]):
        yield _issue(
            faint,
            f"starts with gains near zero, so its output has a size of {faint[0].rms:.2g}, not 1",
            "Leave the norms' gains at 1: draw only the matrices (p.ndim > 1) at random.",
        )


def is_drawn_around_zero(gain: Tensor) -> bool:
    """As by an init that draws every parameter alike. Trained gains are mostly positive."""
    gain = gain.detach().float()
    return gain.numel() > 1 and bool(gain.mean().abs() < 0.75 * gain.std() < _NEAR_ZERO)


def _issue(norms: Sequence[Node], flaw: str, remedy: str) -> Issue:
    more = f" ({count(len(norms), 'such norm')})" if len(norms) > 1 else ""
    return Issue("broken-norm", f"The norm in {norms[0].place} {flaw}{more}.", remedy)


def _group_size(fused: Node) -> int:
    if "group" in fused.name:
        channels, places, groups = fused.arguments[4:7]
        return int(channels * places // groups)
    return int(math.prod(fused.arguments[1]))


def _is_spread(node: Node) -> bool:
    if node.name not in ("mean", "sum"):
        return node.name in _SPREADS
    summed = node.live_inputs[0]
    is_square = summed.name == "mul" and summed.arguments[0] is summed.arguments[1]
    return is_square or summed.name in ("pow", "abs")


def _overflows(last: Node) -> bool:
    assert last.norm
    entry = last.norm.entry
    inside = upstream([last], lambda node: [] if node is entry else node.live_inputs)
    is_infinite = any(math.isinf(node.rms or 0) and node.name != "rsqrt" for node in inside)
    return last.dtype != torch.float64 and math.isfinite(entry.rms or 0) and is_infinite


def _is_faint(node: Node, parameters: Mapping[str, Tensor]) -> bool:
    assert node.norm
    if node.rms is None or not node.rms < _NEAR_ZERO or not node.norm.parameters:
        return False
    return all(
        is_drawn_around_zero(weight) or -_NEAR_ZERO < weight.min() == weight.max() < _NEAR_ZERO
        for weight in map(parameters.__getitem__, node.norm.parameters)
    )
