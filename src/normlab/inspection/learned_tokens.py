"""Learned queries and class tokens start a residual stream, although no input is in them yet."""

from collections.abc import Sequence

from normlab.inspection.attention import queries_and_keys
from normlab.inspection.graph import Node, Role, role_of, upstream
from normlab.inspection.scales import chain
from normlab.inspection.tracing import rms


def promote_learned_tokens(nodes: Sequence[Node]) -> None:
    """Make them live, with all that is computed from them. `nodes` include the constants."""
    tokens: dict[Node, bool] = {}  # decided by the first sum that takes each in
    for total in (node for node in nodes if node.name == "add" and len(node.inputs) == 2):
        for constant, other in (total.inputs, total.inputs[::-1]):
            token = _unmoved(constant)
            if (
                not token.live
                and token.parameters
                and not token.from_input
                and len(constant.shape) > 1
            ):
                tokens[token] = (
                    tokens[token] if token in tokens else _is_read_by_branch(token, other)
                )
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
    while not node.live and len(node.inputs) == 1 and _is_move(node):
        node = node.inputs[0]
    return node


def _is_move(node: Node) -> bool:
    return getattr(node.op, "is_view", False) or node.name in ("repeat", "clone", "alias")


def _is_read_by_branch(token: Node, end: Node) -> bool:
    """Whether `end` is a layer's output, after attention with queries made from the token."""
    if not end.live or chain(end)[-1][0].role is not Role.LAYER:
        return False

    def since_token(ends: Sequence[Node]) -> list[Node]:
        return upstream(ends, lambda node: [n for n in node.inputs if n.index >= token.index])

    behind = since_token([end])
    products = (node for node in behind if "attention" in node.name or node.name == "bmm")
    return token in behind and any(token in since_token(queries_and_keys(n)[:1]) for n in products)
