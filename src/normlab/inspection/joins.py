"""Finds the residual sums: those where one term is computed from another."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from normlab.inspection.attention import is_attention
from normlab.inspection.graph import TORCHSCRIPT, Node, Role, between, has_layer
from normlab.inspection.scales import Scale, chain, step_back, total

_MOST_STREAMS = 8
_POOLS = (Role.LAYER, Role.REDUCTION)
_SUMS = ("add", "index_add", "scatter_add")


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


def find_joins(nodes: Sequence[Node]) -> list[Join]:
    """The residual additions, in the order computed."""
    absorbed: set[Node] = set()
    sums = {}
    for node in reversed(nodes):
        if node not in absorbed and _addends(node):
            sums[node] = list(_terms(node, absorbed))
    joins: dict[Node, Join] = {}
    for node in reversed(sums):
        if join := _as_join(node, sums[node], joins):
            join = _without_extras(join, sums[node], joins)
            joins[join.node] = join
        elif join := _with_projected_skip(node, sums[node], joins):
            joins[node] = join
    return _on_residual_streams(joins)


def stream_before(node: Node, joins: Mapping[Node, Join]) -> list[Node]:
    """The residual stream from `node` back to, and including, the previous addition or layer."""
    path = [node]
    while path[-1] not in joins:
        last = path[-1]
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


def _as_join(node: Node, terms: list[Term], earlier: Mapping[Node, Join]) -> Join | None:
    chains = [dict(chain(term.node)) for term in terms]
    forks = {
        fork
        for own in chains
        for term, other in zip(terms, chains, strict=True)
        if (fork := next((n for n in own if term.node.comes_from(n)), None)) and fork not in other
    }
    # Of the scaled copies of one value, the earliest is the one that all branches start from.
    for fork in sorted(forks, key=lambda each: each.index):
        skips = [(t, own[fork]) for t, own in zip(terms, chains, strict=True) if fork in own]
        branches = [
            t
            for t, own in zip(terms, chains, strict=True)
            if fork not in own and t.node.comes_from(fork)
        ]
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


def _with_projected_skip(
    node: Node, terms: list[Term], earlier: Mapping[Node, Join]
) -> Join | None:
    """Where attention begins a stage, its skip is pooled or projected to the new shape."""
    for skip, branch in itertools.permutations(terms) if len(terms) == 2 else ():
        fork, passed = chain(skip.node)[-1][0], list[Node]()
        while fork.role in _POOLS and len(fork.sources) == 1 and len(passed) < 2:
            passed.append(fork)
            fork = chain(fork.sources[0])[-1][0]
        weights = frozenset().union(*(each.weights for each in passed))
        if not passed or sum(bool(each.weights) for each in passed) > 1:
            continue
        if not branch.node.comes_from(fork) or _is_further_along(branch.node, fork, earlier):
            continue
        if fork.norm:  # it opens the branch, and the projection shares it
            fork = chain(fork.sources[0])[-1][0]
        join = Join(
            node,
            fork,
            Term(fork, Scale(1.0, ("W",), None, parameters=weights), skip.added),
            [branch],
            [],
        )
        if any(map(is_attention, join.branch_nodes)):
            return join
    return None


def _without_extras(join: Join, terms: list[Term], earlier: Mapping[Node, Join]) -> Join:
    """If a sum only mixes something older into a finished sublayer, that sublayer's own sum."""
    layered = {term.node for term in join.branches if has_layer(between(join.fork, [term.node]))}
    if all(term.node in layered or term.node is join.fork for term in terms):
        return join
    for addend, _ in _addends(join.node):
        inner = chain(addend)[-1][0]
        if len(inner.users) == 1 and _addends(inner):
            own = _as_join(inner, list(_terms(inner, set())), earlier)
            if own and not own.fork.norm and {term.node for term in own.branches} == layered:
                return own
    return join


def _is_further_along(node: Node, fork: Node, joins: Mapping[Node, Join]) -> bool:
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
            join.inner.extend(inner)
            dropped |= {join} if _is_stack(inner, join, joins) else set(inner)
    return [join for join in joins.values() if join not in dropped]


def _is_stack(inner: list[Join], outer: Join, joins: Mapping[Node, Join]) -> bool:
    weighted = {join.node for join in inner if any(n.is_weighted_layer for n in join.branch_nodes)}
    in_series = any(stream_before(joins[node].fork, joins)[-1] in weighted for node in weighted)
    covered = {node for join in inner for node in join.branch_nodes}
    return in_series and all(node in covered for node in outer.branch_nodes if is_attention(node))
