"""Tells whether a norm keeps to one token's features, in whatever layout the stream has."""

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
    for stack in stacks:
        for unit in stack.units:
            for branch in unit.branches:
                yield from ((unit, unit.join.fork, norm) for norm in branch.opening)
                yield from ((unit, chain(n.sources[0])[-1][0], n) for n in branch.closing)
            following = unit.stream_norms + (stack.final_norms if unit is stack.units[-1] else [])
            yield from ((unit, unit.join.node, norm) for norm in dict.fromkeys(following))


def _tokens_covered(unit: Unit, stream: Node, node: Node) -> int:
    """Send each token's number through the reshapes before a norm, and see what it groups."""
    assert node.norm and node.norm.group is not None
    entry, group = node.norm.entry, node.norm.group
    axes = [axis for axis, length in enumerate(stream.shape) if length in _widths(unit)]
    moves = [] if entry is stream else between(stream, [entry])
    if not axes or any(each.role is not Role.MOVE or len(each.sources) > 1 for each in moves):
        return 1  # the layout cannot be followed, so nothing is claimed
    shape = [1 if axis == axes[-1] else length for axis, length in enumerate(stream.shape)]
    tokens = torch.arange(stream.size // stream.shape[axes[-1]], dtype=torch.float32)
    try:
        numbered = Replay(stream, moves)(tokens.reshape(shape).expand(stream.shape))
    except Exception:  # a selection that needs the real indices
        return 1
    return len(numbered[group].unique())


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
