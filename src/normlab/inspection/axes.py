"""Tells whether a norm keeps to one token's features, in whatever layout the stream has."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from normlab.inspection.graph import Node, Role, between
from normlab.inspection.replay import Replay
from normlab.inspection.scales import chain
from normlab.inspection.stacks import Stack, Unit


def mark_mixing_norms(stacks: Sequence[Stack]) -> list[Node]:
    """The norms that mix tokens. One that is no LayerNorm over them either becomes `other`."""
    has_attention = any("Attention" in unit.kind for stack in stacks for unit in stack.units)
    mixing = []
    for unit, stream, node in _placed_norms(stacks):
        norm = node.norm
        assert norm
        if norm.label == "BatchNorm" and has_attention:  # in a convolutional net it is the custom
            mixing.append(node)
        elif norm.group is not None and (tokens := _tokens_covered(unit, stream, node)) > 1:
            mixing.append(node)
            if norm.label == "GroupNorm":
                node.norm = replace(norm, kind="other")
            elif tokens == int(norm.group.sum()):  # each feature is normalized on its own
                node.norm = replace(norm, kind="other", label="Norm")
    return mixing


def _placed_norms(stacks: Sequence[Stack]) -> Iterator[tuple[Unit, Node, Node]]:
    """Each norm at the edge of a branch or on a residual stream, with the stream that it reads."""
    forks = [stack.units[0].join.fork for stack in stacks]
    for stack in stacks:
        for unit in stack.units:
            for branch in unit.branches:
                yield from ((unit, unit.join.fork, norm) for norm in branch.opening)
                yield from ((unit, chain(n.sources[0])[-1][0], n) for n in branch.closing)
            # Between two stages, tokens are merged into one before their norm.
            is_last = unit is stack.units[-1] and not any(
                f.comes_from(unit.join.node) for f in forks
            )
            following = unit.stream_norms + (stack.final_norms if is_last else [])
            yield from ((unit, unit.join.node, norm) for norm in dict.fromkeys(following))


def _tokens_covered(unit: Unit, stream: Node, node: Node) -> int:
    """Send each token's number through the reshapes before a norm, and see what it groups."""
    assert node.norm and node.norm.group is not None
    entry, group = node.norm.entry, node.norm.group
    axes = _feature_axes(unit, stream)
    moves = [] if entry is stream else between(stream, [entry])
    if not axes or any(each.role is not Role.MOVE or len(each.sources) > 1 for each in moves):
        return 1  # the layout cannot be followed, so nothing is claimed

    def covered(features: int) -> int:
        shape = [1 if axis == features else length for axis, length in enumerate(stream.shape)]
        tokens = torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)
        return len(Replay(stream, moves)(tokens.expand(stream.shape))[group].unique())

    try:
        return min(map(covered, axes))
    except Exception:  # a selection that needs the real indices
        return 1


def _feature_axes(unit: Unit, stream: Node) -> list[int]:
    """Several, if as many axes are as long as the stream is wide and nothing tells them apart."""
    axes = [axis for axis, length in enumerate(stream.shape) if length in _widths(unit)]
    layers = [node for node in unit.join.branch_nodes if node.is_weighted_layer]
    if stream.size != unit.join.node.size:  # the skip is projected, or the token is learned
        return []
    if layers and not is_transposed(between(layers[-1], [unit.join.node])):
        written = 1 if layers[-1].name == "convolution" else len(stream.shape) - 1
        return [written] if written in axes else axes
    return axes


def is_transposed(path: Sequence[Node]) -> bool:
    return any(node.name in ("permute", "transpose", "t") for node in path)


def _widths(unit: Unit) -> set[int]:
    """What the stream's width may be, as told by the layer that writes to it."""
    layers = [node for node in unit.join.branch_nodes if node.is_weighted_layer]
    shape = unit.join.node.shape
    if layers and layers[-1].name == "convolution":
        return {layers[-1].shape[1]}
    # An MLP across tokens, as in MLP-Mixer, tells the length instead.
    if layers and (unit.kind not in ("MLP", "Linear") or layers[-1].shape[-1] == shape[-1]):
        return {layers[-1].shape[-1]}
    return {shape[-1], shape[1]} if len(shape) == 4 else {shape[-1]}
