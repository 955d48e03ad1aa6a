"""Recognises norms and attention in a graph, whether they are fused or written out.

The graph's shape proposes a norm, and its behaviour confirms it. Attention is known by its softmax.
"""

import contextlib
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from normlab.inspection.graph import (
    MATRIX_PRODUCTS,
    SIMPLE,
    Node,
    Norm,
    Piece,
    Role,
    chain,
    role_of,
    unscaled,
    upstream,
    weights_of,
)
from normlab.inspection.records import NormKind
from normlab.inspection.tracing import rms

_LONGEST_NORM = 60  # operations
_LABELS = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm", "other": "Norm"}
_MAY_TAKE_STATISTICS = (Role.REDUCTION, Role.OPAQUE, Role.LAYER)
_SQUASHING = ("tanh", "erf", "sigmoid", "hardtanh", "atan", "clamp")
# A norm's kind, and the entries that share a statistic with the first one.
_Behaviour = tuple[NormKind, Tensor]
_Verdicts = dict[Hashable, _Behaviour | None]  # by a piece's signature

# Large enough that any usual epsilon vanishes, and small enough that a softmax does not saturate.
_SCALE = 8.0
_TOLERANCE = 0.02
_MOST_STEPS = 16  # from the scores to their softmax


def find_norms(nodes: Sequence[Node]) -> None:
    """Give the last node of each norm the role NORM, and of each near miss the role OPAQUE."""
    verdicts: _Verdicts = {}
    suspects = _recombinations(nodes)
    found = {node: norm for node in nodes if (norm := _norm_ending_at(node, verdicts))}
    for node in suspects - found.keys():
        node.role = Role.OPAQUE
    with_layers = {scope for node in nodes if node.is_weighted_layer for scope in node.scopes}
    for node, norm in found.items():
        own_module = not node.scopes or node.scopes[-1] not in with_layers
        last, norm = _with_affine(node, norm, own_module)
        last.role, last.norm = Role.NORM, norm


def _norm_ending_at(node: Node, verdicts: _Verdicts) -> Norm | None:
    uses_batch_statistics = any(argument is True for argument in node.arguments)
    if "batch_norm" in node.name and not uses_batch_statistics:
        return Norm("other", "BatchNorm", node.live_inputs[0], None, node.weights)
    if _divides_by_running_spread(node):
        return Norm("other", "RunningNorm", node.live_inputs[0], None, node.weights)
    if node.name in _SQUASHING and (squash := _learned_squash(node)):
        return squash
    joins = node.role is Role.POINTWISE and len(node.live_inputs) > 1
    piece = piece_ending_at(node) if joins or node.role is Role.OPAQUE else None
    if piece is None or not any(each.role in _MAY_TAKE_STATISTICS for each in piece.nodes):
        return None
    norm = _as_norm(piece, verdicts)
    if norm and norm.kind == "rmsnorm" and (longer := with_centring(piece)):
        centred = _as_norm(longer, verdicts)
        norm = centred if centred and centred.kind == "layernorm" else norm
    return norm


def _as_norm(piece: Piece, verdicts: _Verdicts) -> Norm | None:
    signature = piece.signature()
    if signature not in verdicts:
        try:
            verdicts[signature] = _behaviour(piece)
        except Exception:  # someone else's kernel may refuse these numbers; it then stays opaque
            verdicts[signature] = None
    if (behaviour := verdicts[signature]) is None:
        return None
    kind, group = behaviour
    label = "GroupNorm" if "group" in piece.nodes[-1].name else _LABELS[kind]
    return Norm(kind, label, piece.entry, group, weights_of(piece.nodes))


def piece_ending_at(last: Node) -> Piece | None:
    """The shortest piece that computes `last` from one value of its size, with no layer in it."""
    nodes, frontier = [last], set(last.live_inputs)
    while len(frontier) > 1 or next(iter(frontier)).size != last.size:
        node = max(frontier, key=lambda each: each.index)
        is_layer = node.role is Role.LAYER and (node.weights or node.name not in MATRIX_PRODUCTS)
        if is_layer or node.role is Role.SOURCE or len(nodes) > _LONGEST_NORM:
            return None
        nodes.append(node)
        frontier = frontier - {node} | set(node.live_inputs)
    return Piece(frontier.pop(), nodes[::-1]) if last.size > 1 else None


def with_centring(piece: Piece) -> Piece | None:
    """A LayerNorm that first subtracts the mean looks like an RMSNorm of what is left."""
    moves: list[Node] = []
    node = piece.entry
    while node.role is Role.MOVE and len(node.live_inputs) == 1 and len(node.users) <= 2:
        moves.insert(0, node)
        node = node.live_inputs[0]
    earlier = piece_ending_at(node) if node.name == "add" and len(node.live_inputs) > 1 else None
    return Piece(earlier.entry, [*earlier.nodes, *moves, *piece.nodes]) if earlier else None


def _divides_by_running_spread(node: Node) -> bool:
    """True for a division by a buffer's root, as a norm with running statistics is in eval mode."""
    if node.name not in ("mul", "div") or len(node.live_inputs) != 1:
        return False
    constants = [n for n in node.inputs if not n.live and n.buffer and not n.from_input]
    behind = upstream(constants, lambda each: each.inputs)
    roots = [each for each in behind if each.name in ("sqrt", "rsqrt", "pow") and each.buffer]
    return bool(roots) and all(1 < each.size == max(each.shape) for each in roots + constants)


def _learned_squash(node: Node) -> Norm | None:
    """A norm like Dynamic Tanh: a slope, then a function that levels off, with weights."""
    nodes = [node]
    while nodes[0].name not in ("mul", "div"):
        before = nodes[0].live_inputs[0]
        is_simple = before.name in ("mul", "div", "add", "to_copy", "alias")
        if not is_simple or len(before.live_inputs) > 1 or len(nodes) > 3:
            return None
        nodes.insert(0, before)
    if not nodes[0].weights and not any(user.name == "mul" and user.weights for user in node.users):
        return None
    piece = Piece(nodes[0].live_inputs[0], nodes)
    with contextlib.suppress(RuntimeError):
        if _squashes(piece):
            return Norm("other", "DyT", piece.entry, None, weights_of(nodes))
    return None


def _with_affine(node: Node, norm: Norm, own_module: bool) -> tuple[Node, Norm]:
    """Take in the gain and the bias that follow, but not a scale that belongs to the block."""
    has_gain = bool(norm.parameters) and norm.label not in ("DyT", "RunningNorm")
    last, module = node, node.scopes
    while len(node.users) == 1 and len((user := node.users[0]).live_inputs) == 1:
        same_scope = user.scopes == module
        is_vector = any(each.parameters and each.size > 1 for each in user.inputs)
        inline_gain = is_vector and (user.name == "add" or (user.name == "mul" and not has_gain))
        if user.name in ("mul", "div", "add") and same_scope and (own_module or inline_gain):
            has_gain = has_gain or user.name == "mul"
            last, norm = user, replace(norm, parameters=norm.parameters | user.weights)
        elif user.role is not Role.MOVE or user.size != node.size or user.name == "detach":
            break
        node = user
    return last, norm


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
    """True if a number or more for each token comes from outside torch. Fewer are a constant."""
    tokens = math.prod(node.shape[:-1])
    return any(each.foreign and each.size >= max(2, tokens) for each in node.inputs)


def _behaviour(function: Piece) -> _Behaviour | None:
    """A norm ignores the scale of its input, by taking a statistic over a group of entries."""
    shape = function.entry.shape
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
            return kind, group
    return "other", group


def growth(function: Piece) -> float:
    """By what factor the output's spread grows when the input is tripled. A norm gives 1."""
    x, y = _sample(function.entry.shape, 0), _sample(function.entry.shape, 1)
    small, large = ((function(k * x) - function(k * y)).norm() for k in (1, 3))
    return float(large / small)


def _squashes(function: Piece) -> bool:
    """True if it levels off on both sides, evenly about its value at zero."""
    levels = (torch.full(function.entry.shape, level) for level in (-1e5, -1e4, 0.0, 1e4, 1e5))
    far_below, below, zero, above, far_above = map(function, levels)
    rises = (far_above - zero, zero - far_below, zero - below)
    return all(_close(rise, above - zero) for rise in rises)


def _sample(shape: tuple[int, ...], seed: int) -> Tensor:
    """Random rows of unlike means and spreads, so that unlike norms give unlike results."""
    generator = torch.Generator().manual_seed(seed)
    rows = (*shape[:-1], 1)
    spread = 1 + 2 * torch.rand(rows, generator=generator)
    mean = torch.randn(rows, generator=generator)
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


def is_attention(node: Node) -> bool:
    """A fused kernel, or a product of two live values that goes on to a softmax."""
    if node.role is not Role.LAYER:
        return False
    if "attention" in node.name:
        return True
    if node.name not in MATRIX_PRODUCTS or not all(each.live for each in queries_and_keys(node)):
        return False
    return _reaches_softmax(node)


def queries_and_keys(attention: Node) -> list[Node]:
    return attention.inputs[:2] if "attention" in attention.name else attention.inputs[-2:]


def qk_norms(attention: Node, fork: Node) -> list[Node]:
    """The norms that both queries and keys pass after their projections; else none."""
    norms = []
    for operand in queries_and_keys(attention):
        behind = upstream([operand], lambda node: node.sources if node.role in SIMPLE else [])
        ends = [node for node in behind if node.live and node.role not in SIMPLE]
        # Rotary angles are live too, when the positions are an input.
        ends = [n for n in ends if n.norm or n.weights or n.comes_from(fork) or n is fork]
        if not ends or not all(node.norm and _is_projected(node, fork) for node in ends):
            return []
        norms += ends
    return norms


def has_cosine_scores(node: Node) -> bool:
    """Whether attention divides its scores by the lengths of its queries and of its keys."""
    if node.name not in MATRIX_PRODUCTS or not is_attention(node):
        return False
    scores = upstream([node], lambda each: [u for u in each.users if u.role in SIMPLE])
    divisors = [each.sources[-1] for each in scores if each.name == "div" and len(each.sources) > 1]
    behind = upstream(divisors, lambda each: each.sources if each.role in SIMPLE else [])
    lengths = [each for each in behind if each.name == "linalg_vector_norm"]
    measured = {each.sources[0] for each in lengths}
    return all(measured & {each for each, _ in chain(part)} for part in queries_and_keys(node))


def _is_projected(norm: Node, fork: Node) -> bool:
    """True if a layer stands before the norm. One that opens a branch reads the stream itself."""

    def step(node: Node) -> list[Node]:
        return node.sources if node is not fork and (node is norm or node.role in SIMPLE) else []

    return fork not in upstream([norm], step)


def _reaches_softmax(scores: Node) -> bool:
    """True if a softmax follows. Talking heads put a layer between, which keeps their number."""
    frontier = {(scores, False)}
    for _ in range(_MOST_STEPS):
        frontier = {(u, was or u.is_weighted_layer) for each, was in frontier for u in each.users}
        frontier = {(n, was) for n, was in frontier if not was or n.size == scores.size}
        if any("softmax" in n.name or (n.name == "exp" and not was) for n, was in frontier):
            return True
        passable = (*SIMPLE, Role.OPAQUE)
        frontier = {
            (n, was) for n, was in frontier if n.role in passable or _mixes_heads(n, scores)
        }
    return False


def _mixes_heads(layer: Node, scores: Node) -> bool:
    """True if a layer's width divides the number of score matrices, as a count of heads does."""
    if not layer.is_weighted_layer:
        return False
    width = layer.shape[1] if layer.name == "convolution" else layer.shape[-1]
    return scores.shape[0] % width == 0


def promote_learned_tokens(nodes: Sequence[Node]) -> None:
    """Make learned queries and class tokens live, with all that is computed from them.

    They start a residual stream, although no input is in them yet. `nodes` include the constants.
    """
    tokens: dict[Node, bool] = {}  # decided by the first sum that takes each in
    for total in (node for node in nodes if node.name == "add" and len(node.inputs) == 2):
        for constant, other in (total.inputs, total.inputs[::-1]):
            token = _unmoved(constant)
            is_learned = not token.live and token.parameters and not token.from_input
            if is_learned and len(constant.shape) > 1 and token not in tokens:
                tokens[token] = _is_read_by_branch(token, other)
    promoted = {token for token, is_token in tokens.items() if is_token}
    for node in nodes if promoted else ():
        is_float = node.dtype.is_floating_point
        if node in promoted or (is_float and any(each in promoted for each in node.inputs)):
            promoted.add(node)
            if not node.live:
                node.live, node.parameters = True, frozenset()
                node.rms = None if node.value is None else rms(node.value)
            node.role = role_of(node)


def _unmoved(node: Node) -> Node:
    while not node.live and len(node.inputs) == 1:
        if not getattr(node.op, "is_view", False) and node.name not in ("repeat", "clone", "alias"):
            break
        node = node.inputs[0]
    return node


def _is_read_by_branch(token: Node, end: Node) -> bool:
    """Whether `end` is a layer's output, after attention with queries made from the token."""
    if not end.live or unscaled(end).role is not Role.LAYER:
        return False

    def since_token(ends: Sequence[Node]) -> list[Node]:
        return upstream(ends, lambda node: [n for n in node.inputs if n.index >= token.index])

    behind = since_token([end])
    products = (node for node in behind if "attention" in node.name or node.name == "bmm")
    return token in behind and any(token in since_token(queries_and_keys(n)[:1]) for n in products)
