"""Finds the residual sums, where one term is computed from another, and reads their branches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import nn

from normlab.inspection.graph import (
    MATRIX_PRODUCTS,
    PASSABLE,
    TORCHSCRIPT,
    Node,
    Role,
    Scale,
    between,
    chain,
    has_layer,
    is_nonlinear,
    step_back,
    total,
    unscaled,
    upstream,
    weights_of,
)
from normlab.inspection.layers import has_cosine_scores, is_attention, qk_norms, queries_and_keys

_MOST_STREAMS = 8
_POOLS = (Role.LAYER, Role.REDUCTION)
_SUMS = ("add", "index_add", "scatter_add")
_PARTLY = "only part of the branch passes the norm at"
FEED_FORWARD = ("MLP", "MoE")


@dataclass(frozen=True)
class Term:
    node: Node
    scale: Scale
    added: Node  # the value that enters the sum, with the scale applied


@dataclass(frozen=True, eq=False)
class Join:
    node: Node
    fork: Node
    skip: Term
    branches: list[Term]
    extras: list[Term]  # that are neither, such as a long skip
    inner: list["Join"] = field(default_factory=list)  # sums inside its branch

    @cached_property
    def branch_nodes(self) -> list[Node]:
        return between(self.fork, [term.node for term in self.branches])

    @property
    def layers(self) -> list[Node]:
        return [node for node in self.branch_nodes if node.role is Role.LAYER]

    @property
    def weighted_layers(self) -> list[Node]:
        return [node for node in self.layers if node.weights]


Joins = Mapping[Node, Join]  # by the node of their sum


def find_joins(nodes: Sequence[Node]) -> list[Join]:
    """The residual additions, in the order computed."""
    absorbed: set[Node] = set()
    sums = {}
    for node in reversed(nodes):
        if node not in absorbed and _addends(node) and not _is_recurrent(node):
            terms = list(_terms(node, absorbed))
            if not any(_is_scores(term.node) for term in terms):
                sums[node] = terms
    joins: dict[Node, Join] = {}
    unsure = set()  # a sum of two layers is as often no block, as in LoRA
    for node in reversed(sums):
        if join := _as_join(node, sums[node], joins):
            join = _without_extras(join, sums[node], joins)
            joins[join.node] = join
        elif join := _with_projected_skip(node, sums[node], joins):
            joins[node] = join
            if not any(map(is_attention, join.branch_nodes)):
                unsure.add(node)
    # Such a sum opens a stage if the stream goes on to a plain one that the same line makes.
    for join in [each for each in joins.values() if each.node not in unsure]:
        if (before := stream_before(join.fork, joins)[-1]).source == join.node.source:
            unsure.discard(before)
    return _on_residual_streams({node: join for node, join in joins.items() if node not in unsure})


def stream_before(node: Node, joins: Joins) -> list[Node]:
    """The residual stream from `node` back to, and including, the previous addition or layer."""
    path = [node]
    while (last := path[-1]) not in joins and last.name != "im2col":  # which makes new tokens
        if step := step_back(last):
            path.append(step[0])
        elif last.role in (Role.NORM, Role.POINTWISE, Role.MOVE) and (
            whole := [source for source in last.sources if source.size == last.size]
        ):
            # With two whole inputs, as when conditioning is added, the stream has the most past.
            path.append(max(whole, key=lambda source: source.ancestry.bit_count()))
        elif last.role is Role.MOVE and last.sources:  # its parts are put together again
            path.append(max(last.sources, key=lambda source: source.ancestry.bit_count()))
        elif streams := mixed_streams(last):
            path.append(streams)
        else:
            break
    return path


def mixed_streams(node: Node) -> Node | None:
    """The few copies of a stream that `node` mixes with a small matrix, as hyper-connections do."""
    if node.name != "bmm" or node.role is not Role.LAYER:
        return None
    left, right = node.inputs
    streams = max(left, right, key=lambda operand: operand.size)
    width = streams.shape[2 if streams is right else 1]
    copies, mixes = left.shape[2], node.size // node.shape[0] // width
    return streams if streams.live and max(copies, mixes) <= _MOST_STREAMS < width else None


def _is_recurrent(node: Node) -> bool:
    """True inside torch's recurrent layers, whose sums run along time and are no skips."""
    return bool(node.scopes) and issubclass(node.scopes[-1].kind, nn.RNNBase | nn.RNNCellBase)


def _is_scores(node: Node) -> bool:
    """True for attention's scores, which RealFormer sums from block to block."""
    return node.name in MATRIX_PRODUCTS and is_attention(node)


def _addends(node: Node) -> list[tuple[Node, Scale]]:
    if node.name in _SUMS and node.role is not Role.OPAQUE and len(node.sources) > 1:
        return [(source, Scale()) for source in node.sources]
    if node.name in ("sum", "mean") and (stacked := node.sources[0]).name == "stack":
        parts = stacked.sources
        axis = (stacked.arguments[1] if len(stacked.arguments) > 1 else 0) % len(stacked.shape)
        axes = node.arguments[1] if len(node.arguments) > 1 else None
        if axes and [each % len(stacked.shape) for each in axes] == [axis]:
            share = 1 / len(parts) if node.name == "mean" else 1.0
            return [(part, Scale(share, (), share)) for part in parts]
    return []


def _terms(root: Node, absorbed: set[Node]) -> Iterator[Term]:
    """Flatten nested sums, but not through a value that is used elsewhere too."""
    waiting = [Term(node, scale, node) for node, scale in _addends(root)]
    while waiting:
        term = waiting.pop(0)
        if len(term.node.users) > 1:
            yield term
        elif inner := _addends(term.node):
            absorbed.add(term.node)
            waiting[:0] = [Term(node, term.scale * scale, node) for node, scale in inner]
        elif step := step_back(term.node):
            waiting.insert(0, Term(step[0], term.scale * step[1], term.added))
        else:
            yield term


def _as_join(node: Node, terms: list[Term], earlier: Joins) -> Join | None:
    chains = [(term, dict(chain(term.node))) for term in terms]
    forks = {
        fork
        for _, own in chains
        for term, other in chains
        if (fork := next((n for n in own if term.node.comes_from(n)), None)) and fork not in other
    }
    # Of the scaled copies of one value, the earliest is the one that all branches start from.
    for fork in sorted(forks, key=lambda each: each.index):
        skips = [(term, own[fork]) for term, own in chains if fork in own]
        branches = [term for term, own in chains if fork not in own and term.node.comes_from(fork)]
        if any(_is_further_along(term.node, fork, earlier) for term in branches):
            continue  # a long skip over whole blocks
        scale = total([term.scale * behind for term, behind in skips])
        if node.source == TORCHSCRIPT and not any(each.has_gradient for each in node.sources):
            scale = replace(scale, detached=False)  # its own autodiff detaches every input
        extras = [term for term in terms if term not in (*branches, *(t for t, _ in skips))]
        join = Join(node, fork, Term(fork, scale, skips[0][0].added), branches, extras)
        if has_layer(join.branch_nodes) and scale.number != 0:
            return join
    return None


def _with_projected_skip(node: Node, terms: list[Term], earlier: Joins) -> Join | None:
    """The join that begins a stage, whose skip is pooled or projected, as in a ResNet."""
    for skip, branch in itertools.permutations(terms) if len(terms) == 2 else ():
        fork, passed = unscaled(skip.node), list[Node]()
        fork = unscaled(fork.sources[0]) if fork.norm else fork  # the projection's own norm
        while fork.role in _POOLS and len(fork.sources) == 1 and len(passed) < 2:
            passed.append(fork)
            fork = unscaled(fork.sources[0])
            if branch.node.comes_from(fork):
                break
        if not passed or sum(bool(each.weights) for each in passed) > 1:
            continue
        if not branch.node.comes_from(fork) or _is_further_along(branch.node, fork, earlier):
            continue
        if fork.norm and set(node.scopes) <= set(fork.scopes):  # the block's own, on both roads
            fork = unscaled(fork.sources[0])
        projection = Scale(1.0, ("W",), None, parameters=weights_of(passed))
        join = Join(node, fork, Term(fork, projection, skip.added), [branch], [])
        if len(join.layers) > 1 and not set(passed) & set(join.branch_nodes):
            return join
    return None


def _without_extras(join: Join, terms: list[Term], earlier: Joins) -> Join:
    """If a sum only mixes something older into a finished sublayer, that sublayer's own sum."""
    layered = {term.node for term in join.branches if has_layer(between(join.fork, [term.node]))}
    if all(term.node in layered or term.node is join.fork for term in terms):
        return join
    for addend, _ in _addends(join.node):
        inner = unscaled(addend)
        if len(inner.users) == 1 and _addends(inner):
            own = _as_join(inner, list(_terms(inner, set())), earlier)
            if own and not own.fork.norm and {term.node for term in own.branches} == layered:
                return own
    return join


def _is_further_along(node: Node, fork: Node, joins: Joins) -> bool:
    """Whether the residual stream leads from `fork` to `node`, through at least one join."""
    path = stream_before(node, joins)
    while path[-1] in joins and path[-1].comes_from(fork):
        path = stream_before(joins[path[-1]].fork, joins)
        if fork in path or path[0] in dict(chain(fork)) or path[-1] in dict(chain(fork)):
            return True
    return False


def _on_residual_streams(joins: dict[Node, Join]) -> list[Join]:
    """Drop a join inside another's branch, unless that branch is itself a stack of blocks."""
    dropped: set[Join] = set()
    for join in reversed(joins.values()):
        if join not in dropped:
            inner = [joins[node] for node in join.branch_nodes if node in joins]
            join.inner.extend(each for each in inner if not _is_another_stream(each, join, joins))
            dropped |= {join} if _is_stack(inner, join, joins) else set(join.inner)
    return [join for join in joins.values() if join not in dropped]


def _is_another_stream(inner: Join, outer: Join, joins: Joins) -> bool:
    """True if attention only reads it, as its context: it began elsewhere, and has its own road."""
    road = stream_before(inner.fork, joins)
    while road[-1] in joins:
        road += stream_before(joins[road[-1]].fork, joins)
    is_shared = not set(road).isdisjoint(stream_before(outer.fork, joins))
    is_its_own = is_shared or road[-1].comes_from(outer.fork)
    is_twin = inner.node.source == outer.node.source and inner.node.module == outer.node.module
    return not is_its_own and (is_twin or inner.node.size != outer.node.size)


def _is_stack(inner: list[Join], outer: Join, joins: Joins) -> bool:
    weighted = {join.node for join in outer.inner if join.weighted_layers}
    in_series = any(stream_before(joins[node].fork, joins)[-1] in weighted for node in weighted)
    covered = {node for join in inner for node in join.branch_nodes}
    return in_series and all(node in covered for node in outer.branch_nodes if is_attention(node))


@dataclass(frozen=True)
class Branch:
    """What a branch computes, and which norms open and close it."""

    kind: str
    opening: list[Node]  # norms, in the order passed
    input_scale: Scale  # between those and the first layer
    closing: list[Node]
    scale: Scale
    qk_norm: bool
    doubt: str  # why its norms cannot be told for sure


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
        worked = [source for source in sources if unscaled(source) not in opening]
        return worked if worked and node.role is Role.MOVE else sources

    opening, first_steps, entry_doubt = _edge(forward(fork), forward)
    closing, _, exit_doubt = _edge([term.node for term in layered], backward)
    in_attention = [norm for node in nodes if is_attention(node) for norm in qk_norms(node, fork)]
    # A norm that only part of the result has passed lies inside the branch, and does not close it.
    doubt = entry_doubt or ("" if opening and exit_doubt.startswith(_PARTLY) else exit_doubt)
    if len(layered) < len(terms) and kind != "Pooling":  # which subtracts its own input
        doubt = "the sum takes in the stream a second time, after a norm or an activation"
    if not doubt and not opening and not closing:
        inner_norms = [node for node in nodes if node.norm and node not in in_attention]
        doubt = _might_be_a_norm(first_steps, inner_norms)
    scales = {term.scale.text(): term.scale for term in layered}
    scale = next(iter(scales.values())) if len(scales) == 1 and kind != "MoE" else _shared(layered)
    input_scale = _scale_after(opening[-1] if opening else fork, forward)
    qk_norm = bool(in_attention) or any(map(has_cosine_scores, nodes))
    return Branch(kind, opening, input_scale, closing[::-1], scale, qk_norm, doubt)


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
        if not found:
            return norms, passed, ""
        if len(found) < len(ends):
            return [], passed, f"{_PARTLY} {found[0].source}"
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


def _scale_after(node: Node, forward: Callable[[Node], list[Node]]) -> Scale:
    scale = Scale()
    while len(users := forward(node)) == 1 and len(users[0].sources) == 1:
        if not (step := step_back(users[0])):
            break
        node, scale = users[0], scale * step[1]
    return scale


def _shared(terms: Sequence[Term]) -> Scale:
    """The number that scales a sum of experts, without their routing weights."""
    numbers = {term.scale.number for term in terms}
    number = numbers.pop() if len(numbers) == 1 else 1.0
    return Scale(number, (), number)


def _joins_an_mlp(meeting: Node, attention: Node, fork: Node) -> bool:
    """True if an MLP is added to attention's result, or shares its last matrix, as in PaLM."""
    beside = [part for part in meeting.sources if not part.comes_from(attention)]
    if meeting.name not in ("cat", "add") or not meeting.comes_from(attention) or not beside:
        return False
    own = [node for node in between(fork, beside) if not attention.comes_from(node)]
    layers = [node for node in own if node.role is Role.LAYER]
    if meeting.name == "add" and (len(layers) < 2 or not all(map(_is_per_token, layers))):
        return False
    return any(map(is_nonlinear, own)) and not any(map(is_attention, own))


def _is_per_token(layer: Node) -> bool:
    if layer.name == "convolution":
        return all(size == 1 for size in layer.arguments[1].shape[2:])
    return layer.name in MATRIX_PRODUCTS and bool(layer.weights)


def _kind(fork: Node, nodes: Sequence[Node]) -> str:
    layers = [node for node in nodes if node.role is Role.LAYER]
    if attentions := [node for node in layers if is_attention(node)]:
        meetings = (n for n in nodes if n.name == "cat" or not any(e.comes_from(n) for e in layers))
        if any(_joins_an_mlp(node, attentions[0], fork) for node in meetings):
            return "Attention+MLP"
        keys = queries_and_keys(attentions[0])[1]
        origin = unscaled(fork)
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
