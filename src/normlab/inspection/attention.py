"""Recognises attention, fused or written out: its queries, its keys and its learned tokens."""

from collections.abc import Sequence

from normlab.inspection.graph import MATRIX_PRODUCTS, SIMPLE, Node, Role, role_of, upstream
from normlab.inspection.scales import chain, unscaled
from normlab.inspection.tracing import rms

_MOST_STEPS = 16  # from the scores to their softmax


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
