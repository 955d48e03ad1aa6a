"""Finds the norms in a graph. Its shape proposes them, and their behaviour confirms them."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from normlab.inspection.behaviour import Behaviour, norm_behaviour, squashes
from normlab.inspection.graph import MATRIX_PRODUCTS, Node, Norm, Role, upstream
from normlab.inspection.replay import Replay

_LONGEST_NORM = 60  # operations
_LABELS = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm", "other": "Norm"}
_SQUASHING = ("tanh", "erf", "sigmoid", "hardtanh", "atan", "clamp")


def find_norms(nodes: Sequence[Node]) -> None:
    """Give the last node of each norm the role NORM, and of each near miss the role OPAQUE."""
    verdicts: dict[Hashable, Behaviour | None] = {}
    suspects = _recombinations(nodes)
    found = {node: norm for node in nodes if (norm := _norm_ending_at(node, verdicts))}
    for node in suspects - found.keys():
        node.role = Role.OPAQUE
    with_layers = {call for node in nodes if node.is_weighted_layer for call in node.calls}
    for node, norm in found.items():
        last, norm = _with_affine(
            node, norm, own_module=not node.calls or node.calls[-1] not in with_layers
        )
        last.role, last.norm = Role.NORM, norm


def _norm_ending_at(node: Node, verdicts: dict[Hashable, Behaviour | None]) -> Norm | None:
    if "batch_norm" in node.name and not _uses_batch_statistics(node):
        return Norm("other", "BatchNorm", node.live_inputs[0], None, node.weights)
    if _divides_by_running_spread(node):
        return Norm("other", "RunningNorm", node.live_inputs[0], None, node.weights)
    if node.name in _SQUASHING and (squash := _learned_squash(node)):
        return squash
    joins = node.role is Role.POINTWISE and len(node.live_inputs) > 1
    piece = piece_ending_at(node) if joins or node.role is Role.OPAQUE else None
    if piece is None or not any(_may_take_statistics(each) for each in piece.nodes):
        return None
    behaviour = _behaviour(piece, verdicts)
    if behaviour and behaviour.kind == "rmsnorm" and (longer := _with_centring(piece)):
        centred = _behaviour(longer, verdicts)
        if centred and centred.kind == "layernorm":
            piece, behaviour = longer, centred
    if behaviour is None:
        return None
    label = "GroupNorm" if "group" in node.name else _LABELS[behaviour.kind]
    return Norm(behaviour.kind, label, piece.entry, behaviour.group, _weights(piece.nodes))


def _behaviour(piece: Replay, verdicts: dict[Hashable, Behaviour | None]) -> Behaviour | None:
    signature = piece.signature()
    if signature not in verdicts:
        try:
            verdicts[signature] = norm_behaviour(piece, piece.entry.shape)
        except Exception:  # someone else's kernel may refuse these numbers; it then stays opaque
            verdicts[signature] = None
    return verdicts[signature]


def piece_ending_at(last: Node) -> Replay | None:
    """The shortest piece that computes `last` from one value of its size, with no layer in it."""
    nodes, frontier = [last], set(last.live_inputs)
    while len(frontier) > 1 or next(iter(frontier)).size != last.size:
        node = max(frontier, key=lambda each: each.index)
        is_layer = node.role is Role.LAYER and (node.weights or node.name not in MATRIX_PRODUCTS)
        if is_layer or node.role is Role.SOURCE or len(nodes) > _LONGEST_NORM:
            return None
        nodes.append(node)
        frontier = frontier - {node} | set(node.live_inputs)
    return Replay(frontier.pop(), nodes[::-1]) if last.size > 1 else None


def _may_take_statistics(node: Node) -> bool:
    return node.role in (Role.REDUCTION, Role.OPAQUE, Role.LAYER)


def _with_centring(piece: Replay) -> Replay | None:
    """A LayerNorm that first subtracts the mean looks like an RMSNorm of what is left."""
    moves: list[Node] = []
    node = piece.entry
    while node.role is Role.MOVE and len(node.live_inputs) == 1 and len(node.users) <= 2:
        moves.insert(0, node)
        node = node.live_inputs[0]
    earlier = piece_ending_at(node) if node.name == "add" and len(node.live_inputs) > 1 else None
    return Replay(earlier.entry, [*earlier.nodes, *moves, *piece.nodes]) if earlier else None


def _uses_batch_statistics(node: Node) -> bool:
    return any(argument is True for argument in node.arguments)


def _divides_by_running_spread(node: Node) -> bool:
    """In eval mode, a norm with running statistics is only a division by a buffer's root."""
    if node.name not in ("mul", "div") or len(node.live_inputs) != 1:
        return False
    constants = [
        each for each in node.inputs if not each.live and each.buffer and not each.from_input
    ]
    behind = upstream(constants, lambda each: each.inputs)
    roots = [each for each in behind if each.name in ("sqrt", "rsqrt", "pow") and each.buffer]
    return bool(roots) and all(1 < each.size == max(each.shape) for each in roots + constants)


def _learned_squash(node: Node) -> Norm | None:
    """Like Dynamic Tanh: a slope, then a function that levels off. Something is learned."""
    nodes = [node]
    while nodes[0].name not in ("mul", "div"):
        before = nodes[0].live_inputs[0]
        is_simple = before.name in ("mul", "div", "add", "to_copy", "alias")
        if not is_simple or len(before.live_inputs) > 1 or len(nodes) > 3:
            return None
        nodes.insert(0, before)
    if not nodes[0].weights and not any(user.name == "mul" and user.weights for user in node.users):
        return None
    piece = Replay(nodes[0].live_inputs[0], nodes)
    try:
        confirmed = squashes(piece, piece.entry.shape)
    except RuntimeError:
        confirmed = False
    return Norm("other", "DyT", piece.entry, None, _weights(nodes)) if confirmed else None


def _with_affine(node: Node, norm: Norm, own_module: bool) -> tuple[Node, Norm]:
    """Take in the gain and the bias that follow, but not a scale that belongs to the block."""
    has_gain = bool(norm.parameters) and norm.label not in ("DyT", "RunningNorm")
    last, module = node, node.calls
    while len(node.users) == 1 and len((user := node.users[0]).live_inputs) == 1:
        same_call = user.calls == module
        is_vector = any(each.parameters and each.size > 1 for each in user.inputs)
        inline_gain = is_vector and (user.name == "add" or (user.name == "mul" and not has_gain))
        if user.name in ("mul", "div", "add") and same_call and (own_module or inline_gain):
            has_gain = has_gain or user.name == "mul"
            last, norm = user, replace(norm, parameters=norm.parameters | user.weights)
        elif user.role is not Role.MOVE or user.size != node.size or user.name == "detach":
            break
        node = user
    return last, norm


def _weights(nodes: Sequence[Node]) -> frozenset[str]:
    return frozenset().union(*(node.weights for node in nodes))


def _recombinations(nodes: Sequence[Node]) -> set[Node]:
    """Where a value meets its own statistic, or one made outside of torch: perhaps a norm."""
    roots: dict[Node, int] = {}  # the layers and sources that a value comes from most directly
    statistics, suspects = set(), set()
    for node in nodes:
        sources = node.live_inputs
        roots[node] = node.bit if node.role in (Role.LAYER, Role.SOURCE) else 0
        for source in sources if not roots[node] else ():
            roots[node] |= roots[source]
        summaries = [source for source in sources if source in statistics]
        only_summaries = node.role is not Role.LAYER and sources and summaries == sources
        meets_its_own = any(
            roots[a] & roots[b] for a in summaries for b in sources if b not in statistics
        )
        if node.role is Role.REDUCTION or only_summaries:
            statistics.add(node)
        elif node.role is Role.POINTWISE and (meets_its_own or _has_foreign_input(node)):
            suspects.add(node)
    return suspects


def _has_foreign_input(node: Node) -> bool:
    """A number or more for each token, from outside torch. Anything smaller is only a constant."""
    tokens = math.prod(node.shape[:-1])
    return any(each.foreign and each.size >= max(2, tokens) for each in node.inputs)
