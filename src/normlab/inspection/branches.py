"""What a branch is, and which norms open and close it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from normlab.inspection.attention import has_cosine_scores, is_attention, qk_norms, queries_and_keys
from normlab.inspection.graph import (
    MATRIX_PRODUCTS,
    PASSABLE,
    Node,
    Role,
    between,
    has_layer,
    upstream,
)
from normlab.inspection.joins import Join, Term
from normlab.inspection.scales import Scale, chain, step_back

FEED_FORWARD = ("MLP", "MoE")


@dataclass(frozen=True)
class Branch:
    kind: str
    terms: list[Term]
    nodes: list[Node]
    opening: list[Node]  # norms, in the order passed
    input_scale: Scale  # between those and the first layer
    closing: list[Node]
    scale: Scale
    qk_norm: bool
    doubt: str  # why its norms cannot be told for sure

    @property
    def has_norm(self) -> bool:
        return bool(self.opening or self.closing)


def read_branches(join: Join) -> list[Branch]:
    """Attention beside an MLP is two branches. Any other terms, such as experts, are one."""
    kinds = [_kind(join.fork, between(join.fork, [term.node])) for term in join.branches]
    feed_forward = [t for t, kind in zip(join.branches, kinds, strict=True) if kind in FEED_FORWARD]
    if feed_forward and any(kind.endswith("Attention") for kind in kinds):
        others = [term for term in join.branches if term not in feed_forward]
        return [_read(join.fork, others), _read(join.fork, feed_forward)]
    return [_read(join.fork, join.branches)]


def _read(fork: Node, terms: list[Term]) -> Branch:
    nodes = between(fork, [term.node for term in terms])
    kind, inside = _kind(fork, nodes), set(nodes)
    layered = [term for term in terms if has_layer(between(fork, [term.node]))]

    def forward(node: Node) -> list[Node]:
        return [user for user in node.users if user in inside]

    def backward(node: Node) -> list[Node]:
        step = step_back(node)
        sources = [source for source in ([step[0]] if step else node.sources) if source in inside]
        # Tokens over an expert's capacity pass on as they are, straight from the opening norm.
        worked = [source for source in sources if chain(source)[-1][0] not in opening]
        return worked if worked and node.role is Role.MOVE else sources

    opening, first_steps, entry_doubt = _edge(forward(fork), forward)
    closing, _, exit_doubt = _edge([term.node for term in layered], backward)
    in_attention = [norm for node in nodes if is_attention(node) for norm in qk_norms(node, fork)]
    doubt = entry_doubt or exit_doubt
    if len(layered) < len(terms) and kind != "Pooling":  # which subtracts its own input
        doubt = "the sum takes in the stream a second time, after a norm or an activation"
    if not doubt and not opening and not closing:
        doubt = _might_be_a_norm(
            first_steps, [n for n in nodes if n.norm and n not in in_attention]
        )
    scales = {term.scale.text(): term.scale for term in layered}
    scale = next(iter(scales.values())) if len(scales) == 1 and kind != "MoE" else _shared(layered)
    input_scale = _scale_after(opening[-1] if opening else fork, forward)
    return Branch(
        kind,
        terms,
        nodes,
        opening,
        input_scale,
        closing[::-1],
        scale,
        bool(in_attention) or any(map(has_cosine_scores, nodes)),
        doubt,
    )


def _edge(
    start: Iterable[Node], step: Callable[[Node], list[Node]]
) -> tuple[list[Node], list[Node], str]:
    """The norms between one end of a branch and its layers, the other steps, and any doubt."""
    norms: list[Node] = []
    passed: list[Node] = []
    while True:
        reached = upstream(start, lambda node: step(node) if node.role in PASSABLE else [])
        ends = [node for node in reached if node.role not in PASSABLE]
        passed += [node for node in reached if node.role in PASSABLE]
        found = [node for node in ends if node.norm]
        if norms and (not found or len(found) < len(ends)):
            return norms, passed, ""
        if opaque := [node for node in ends if node.role is Role.OPAQUE]:
            return norms, passed, opaque[0].obstacle
        if found and len(found) < len(ends):
            return [], passed, f"only part of the branch passes the norm at {found[0].source}"
        if not found:
            return norms, passed, ""
        norms.append(found[0])
        # Only a norm that follows directly doubles it: not one after an activation or a gate.
        start = [node for norm in found for node in step(norm)]
        if any(node.role is not Role.MOVE and not node.norm for node in start):
            return norms, passed, ""


def _might_be_a_norm(first_steps: Sequence[Node], inner_norms: Sequence[Node]) -> str:
    """A branch is said to have no norm only if nothing in it could be serving as one."""
    if inner_norms:
        return f"its only norm, at {inner_norms[0].source}, is in the middle of the branch"
    bends = [node for node in first_steps if is_nonlinear(node)]
    return f"{bends[0]} opens the branch, and is no known norm" if bends else ""


def is_nonlinear(node: Node) -> bool:
    return node.role is Role.POINTWISE and node.name != "add" and not step_back(node)


def _scale_after(node: Node, forward: Callable[[Node], list[Node]]) -> Scale:
    scale = Scale()
    while (
        len(users := forward(node)) == 1
        and (step := step_back(users[0]))
        and len(users[0].sources) == 1
    ):
        node, scale = users[0], scale * step[1]
    return scale


def _shared(terms: Sequence[Term]) -> Scale:
    """The number that scales a sum of experts, without their routing weights."""
    numbers = {term.scale.number for term in terms}
    number = numbers.pop() if len(numbers) == 1 else 1.0
    return Scale(number, (), number)


def _joins_an_mlp(cat: Node, attention: Node, fork: Node) -> bool:
    """As in PaLM: attention's result and an MLP's hidden layer share one output matrix."""
    beside = [part for part in cat.sources if not part.comes_from(attention)]
    if not cat.comes_from(attention) or not beside:
        return False
    own = [node for node in between(fork, beside) if not attention.comes_from(node)]
    return any(map(is_nonlinear, own)) and not any(map(is_attention, own))


def _is_per_token(layer: Node) -> bool:
    if layer.name == "convolution":
        return all(size == 1 for size in layer.arguments[1].shape[2:])
    return layer.name in MATRIX_PRODUCTS and bool(layer.weights)


def _kind(fork: Node, nodes: Sequence[Node]) -> str:
    layers = [node for node in nodes if node.role is Role.LAYER]
    if attentions := [node for node in layers if is_attention(node)]:
        if any(_joins_an_mlp(node, attentions[0], fork) for node in nodes if node.name == "cat"):
            return "Attention+MLP"
        keys = queries_and_keys(attentions[0])[1]
        origin = chain(fork)[-1][0]
        return "Attention" if keys is origin or keys.comes_from(origin) else "CrossAttention"
    products = [node for node in layers if "mm" in node.name or node.name in MATRIX_PRODUCTS]
    is_routed = any(each.from_stream and not each.live for node in nodes for each in node.inputs)
    if products and products == layers and is_routed:
        return "MoE"
    if products and products == layers and all(node.weights for node in products):
        return "MLP" if len(products) > 1 else "Linear"
    if len(layers) > 1 and all(map(_is_per_token, layers)):
        return "Mixer" if any("softmax" in node.name for node in nodes) else "MLP"
    for part, kind in (("convolution", "Conv"), ("fft", "Fourier"), ("pool", "Pooling")):
        if layers and all(part in node.name for node in layers):
            return kind
    return "Mixer" if layers else "F"
