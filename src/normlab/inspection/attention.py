"""Recognises attention, fused or written out, and finds its queries and keys."""

from normlab.inspection.graph import MATRIX_PRODUCTS, Node, Role, upstream
from normlab.inspection.scales import chain

_MOST_STEPS = 16  # from the scores to their softmax
_SIMPLE = (Role.MOVE, Role.POINTWISE)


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
        behind = upstream([operand], lambda node: node.sources if node.role in _SIMPLE else [])
        ends = [node for node in behind if node.live and node.role not in _SIMPLE]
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

    scores = upstream([node], lambda each: [u for u in each.users if u.role in _SIMPLE])
    divisors = [each.sources[-1] for each in scores if each.name == "div" and len(each.sources) > 1]
    behind = upstream(divisors, lambda each: each.sources if each.role in _SIMPLE else [])
    lengths = [each for each in behind if each.name == "linalg_vector_norm"]
    measured = {each.sources[0] for each in lengths}
    return all(measured & {each for each, _ in chain(part)} for part in queries_and_keys(node))


def _is_projected(norm: Node, fork: Node) -> bool:
    """Unlike the norm that opens a branch, which reads the stream itself."""

    def step(node: Node) -> list[Node]:
        return node.sources if node is not fork and (node is norm or node.role in _SIMPLE) else []

    return fork not in upstream([norm], step)


def _reaches_softmax(scores: Node) -> bool:
    """Talking heads pass the scores through a layer first, which keeps their number."""
    frontier = {(scores, False)}
    for _ in range(_MOST_STEPS):
        frontier = {(u, was or u.is_weighted_layer) for each, was in frontier for u in each.users}
        frontier = {(n, was) for n, was in frontier if not was or n.size == scores.size}
        if any("softmax" in n.name or (n.name == "exp" and not was) for n, was in frontier):
            return True
        passable = (*_SIMPLE, Role.OPAQUE)
        frontier = {
            (n, was) for n, was in frontier if n.role in passable or _mixes_heads(n, scores)
        }
    return False


def _mixes_heads(layer: Node, scores: Node) -> bool:
    """Its width divides the count of score matrices, where a projection's is the stream's."""
    if not layer.is_weighted_layer:
        return False
    width = layer.shape[1] if layer.name == "convolution" else layer.shape[-1]
    return scores.shape[0] % width == 0
