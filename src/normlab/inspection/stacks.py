"""Groups residual sums into stacks, gives each norm to a sublayer, and sees what it covers."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import torch

from normlab.inspection.graph import (
    PASSABLE,
    Node,
    Piece,
    Role,
    between,
    chain,
    is_nonlinear,
    step_back,
    unscaled,
    upstream,
)
from normlab.inspection.joins import Branch, Join, Joins, Term, read_branches, stream_before
from normlab.inspection.records import Family


@dataclass(eq=False)
class Unit:
    """One sublayer: a join, its branches, and the residual stream from it to the next fork."""

    join: Join
    branches: list[Branch]
    before: list[Node]  # the residual stream up to its fork, in order
    after: list[Node] = field(default_factory=list)
    doubt: str = ""
    exception: str = ""  # why it does not count towards the model's placement

    @property
    def kind(self) -> str:
        return " + ".join(branch.kind for branch in self.branches)

    @property
    def module(self) -> str:
        """The module that holds all of the sublayer's layers."""
        paths = (node.module.split(".") for node in self.join.weighted_layers or [self.join.node])
        shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        return ".".join(parts[0] for parts in shared)

    @property
    def stream_norms(self) -> list[Node]:
        return [node for node in self.after if node.norm]

    @property
    def has_branch_norm(self) -> bool:
        return any(branch.opening or branch.closing for branch in self.branches)

    @property
    def forks_from_a_norm(self) -> bool:
        return any(node.norm for node in self.before)

    @property
    def remark(self) -> str:
        doubts = [self.doubt, *(branch.doubt for branch in self.branches)]
        if not self.has_branch_norm and not self.stream_norms:
            bends = filter(is_nonlinear, self.after)
            doubts += [f"{node} follows the sum, and is no known norm" for node in bends]
        if len({(bool(b.opening), bool(b.closing)) for b in self.branches}) > 1:
            doubts.append("its parallel branches have their norms in different places")
        return next(filter(None, doubts), "")

    @property
    def family(self) -> Family:
        opens, closes = bool(self.branches[0].opening), bool(self.branches[0].closing)
        if self.stream_norms and not self.doubt:
            return "post"  # whatever its branch holds
        if self.remark:
            return "unknown"
        if opens and "+" in self.kind:
            return "parallel"
        return ("sandwich" if closes else "pre") if opens else "branch-post" if closes else "none"


@dataclass(eq=False)
class Stack:
    units: list[Unit]
    final_norms: list[Node] = field(default_factory=list)
    obscured_by: Node | None = None  # after the last block, where a final norm would be
    leads_on: bool = False  # its output becomes another stack's residual stream
    skips_from_normalized: list[Unit] = field(default_factory=list)

    @property
    def counted(self) -> list[Unit]:
        return [unit for unit in self.units if not unit.exception]


PlacedNorm = tuple[Unit, Node, Node]  # with the stream that the norm reads, and the norm


def find_stacks(joins: Sequence[Join], nodes: Sequence[Node]) -> list[Stack]:
    by_node = {join.node: join for join in joins}
    side_by_side = _side_by_side(nodes, by_node)
    units: dict[Node, Unit] = {}
    open_stacks: dict[Node, Stack] = {}  # by their last joins so far
    stacks = []
    for join in joins:
        start, *path = stream_before(join.fork, by_node)[::-1]
        unit = units[join.node] = Unit(join, read_branches(join), before=path)
        neighbour, road = side_by_side.get(join.node, (None, []))
        if neighbour in open_stacks:
            open_stacks[neighbour].units.append(unit)
            stack, units[neighbour].after = open_stacks[neighbour], road
        elif start in open_stacks and not _begins_a_stage(unit, open_stacks[start]):
            stack, units[start].after = open_stacks.pop(start), path
            stack.units.append(unit)
        else:
            stacks.append(stack := Stack([unit]))
        open_stacks[join.node] = stack
    _mark_strays(stacks)
    _mark_second_streams(list(units.values()))
    for stack in stacks:
        end = stack.units[-1].join.node
        later = [other.units[0].join.fork for other in stacks if other.counted]
        merged = (node for other in stacks for unit in other.counted for node in unit.before)
        stack.leads_on = any(fork.comes_from(end) for fork in later) or any(
            unscaled(part) is end for node in merged for part in node.sources
        )
        stack.skips_from_normalized = [u for u in stack.units if _norm_opens_its_block(u, stack)]
        _read_tail(stack)
        _mark_ends(stack)
    return stacks


def _begins_a_stage(unit: Unit, before: Stack) -> bool:
    """True after the final norm of pre-norm attention blocks, though the stream goes on."""
    kinds = Counter(each.kind for each in before.units)
    are_pre = all(each.has_branch_norm and not each.stream_norms for each in before.units)
    if not (unit.forks_from_a_norm and are_pre and any("Attention" in kind for kind in kinds)):
        return False
    if unit.kind == "Conv" and not unit.has_branch_norm:
        return True
    # One module holds the blocks and their norm. A Conformer's holds one block, and comes again.
    norm = next(node for node in unit.before if node.norm)
    holders = [scope for scope in before.units[-1].join.node.scopes if scope in norm.scopes]
    if not holders or holders[-1] in unit.join.node.scopes or len(before.units) < 2:
        return False
    inside = Counter(u.kind for u in before.units if holders[-1] in u.join.node.scopes)
    is_new = all(unit.join.node.source != each.join.node.source for each in before.units)
    return inside == kinds and (is_new or min(kinds.values()) > 1)


def _side_by_side(nodes: Sequence[Node], joins: Joins) -> dict[Node, tuple[Node, list[Node]]]:
    """Of two sums that leave one fork and are added, map the later to the earlier and its path."""
    found = {}
    for total in (n for n in nodes if n.name == "add" and len(n.sources) == 2 and n not in joins):
        roads = (stream_before(source, joins)[::-1] for source in total.sources)
        [first, *road], [second, *_] = sorted(roads, key=lambda each: each[0].index)
        is_pair = first is not second and first in joins and second in joins
        if is_pair and unscaled(joins[first].fork) is unscaled(joins[second].fork):
            found[second] = (first, road)
    return found


def _mark_second_streams(units: Sequence[Unit]) -> None:
    """Doubt the sublayers whose branches a second stream sums too, with norms of its own."""
    shared = [unit for unit in units if any(map(_is_summed_twice, unit.join.branches))]
    for unit in shared if len(shared) > 1 else ():
        unit.doubt = "its branch is also added to a second residual stream"


def _is_summed_twice(branch: Term) -> bool:
    output = unscaled(branch.node)
    copies = upstream([output], lambda node: [user for user in node.users if step_back(user)])
    sums = {user for node in copies for user in node.users if user.name in ("add", "stack")}
    return sum(len(each.sources) > 1 and each.size >= output.size for each in sums) > 1


def _mark_strays(stacks: Sequence[Stack]) -> None:
    """A lone sum beside real stacks belongs to a stem or a head, unless it is a whole stage."""
    lone = [stack.units[0] for stack in stacks if len(stack.units) == 1]
    stacked = [unit for stack in stacks if len(stack.units) > 1 for unit in stack.units]
    if len(lone) * 2 <= len(stacked):
        attending = [unit for unit in lone if "Attention" in unit.kind and unit.has_branch_norm]
        for unit in lone:
            peers = [*stacked, *(each for each in attending if each is not unit)]
            if not any(_is_same_layer(unit, each) for each in peers):
                unit.exception = "outside the stack of blocks"


def _is_same_layer(unit: Unit, other: Unit) -> bool:
    """True if one module holds both, or one line sums both in modules that differ by number."""
    if unit.module == other.module:
        return bool(unit.module)
    paths = ([part for part in u.module.split(".") if not part.isdigit()] for u in (unit, other))
    return unit.join.node.source == other.join.node.source and next(paths) == next(paths)


def _norm_opens_its_block(unit: Unit, stack: Stack) -> bool:
    """Whether a module takes the stream, normalizes it, and returns a sum that is not."""
    norms = [node for node in unit.before if node.norm]
    for scope in unit.join.node.scopes if norms and not unit.has_branch_norm else ():
        inside = [each for each in stack.units if scope in each.join.node.scopes]
        opening = [node for node in inside[0].before if node.norm and scope in node.scopes]
        entries = {node for norm in opening for node, _ in chain(norm.sources[0])}
        returns_sum = any(inside[-1].join.node in dict(chain(node)) for node in scope.outputs)
        if entries & set(scope.inputs) and returns_sum and all(u.forks_from_a_norm for u in inside):
            return True
    return False


def _is_passable(node: Node) -> bool:
    return node.role in PASSABLE or "pool" in node.name


def _read_tail(stack: Stack) -> None:
    """Follow the last sum on to a layer or the output, through any pooling."""
    last = stack.units[-1]
    node = last.join.node
    norms: list[Node] = []
    bends: list[Node] = []
    while True:
        reached = upstream(node.users, lambda each: each.users if _is_passable(each) else [])
        bends += [each for each in reached if is_nonlinear(each) and not norms]
        if not (found := [each for each in reached if each.norm]):
            break
        norms.append(node := found[0])
    stack.obscured_by = next((each for each in reached if each.role is Role.OPAQUE), None)
    if stack.obscured_by and not norms and (stack.leads_on or not last.has_branch_norm):
        last.doubt = f"{stack.obscured_by.obstacle}, after the sum"
    own = int(bool(norms) and _ends_with_own_norm(stack))
    last.after = norms[:own] if norms else bends[:1]
    # Where each block opens with its norm, the last norm is written as a final one.
    stack.final_norms = norms if last in stack.skips_from_normalized else norms[own:]


def _ends_with_own_norm(stack: Stack) -> bool:
    """A norm after the last sum is either post-norm's own, or the final norm."""
    *earlier, last = stack.units
    if any(branch.doubt for branch in last.branches) and not any(u.stream_norms for u in earlier):
        return False
    if not earlier:
        return not last.has_branch_norm
    # Its counterpart in the block before: the same kind, and if possible the same line.
    peer = max(
        reversed(earlier),
        key=lambda unit: (unit.kind == last.kind, unit.join.node.source == last.join.node.source),
    )
    if last.has_branch_norm:
        return bool(peer.stream_norms) and peer.has_branch_norm
    before = peer if peer.kind == last.kind else earlier[-1]
    return bool(peer.stream_norms or before.stream_norms) or peer.has_branch_norm


def _mark_ends(stack: Stack) -> None:
    """The ends of a stack may differ for good reasons, which make no model `mixed`."""
    units = stack.units
    first, last = units[0], units[-1]
    if last in stack.skips_from_normalized and not last.stream_norms and not last.remark:
        last.exception = "its norm stands before its fork"
    if len(units) < 2 or first.exception:
        return
    for unit in units if any(unit.kind != "Conv" for unit in units) else ():
        if unit.kind == "Conv" and unit.family == "none" and len(unit.join.layers) == 1:
            unit.exception = "a convolution without a norm, such as a position encoding"
    for unit in units:
        is_filter = unit.family == "none" and not unit.join.weighted_layers
        if is_filter and unit.branches[0].scale.number < 0:
            unit.exception = "it has no weights, and only takes away a trend or a season"
    if first.exception:
        return
    borrows_norm = [unit for unit in units if unit.family == "none" and unit.forks_from_a_norm]
    if first.kind == "Conv" and all(unit.kind != "Conv" for unit in units[1:]):
        first.exception = "a convolution before the blocks, such as a position encoding"
    elif first in borrows_norm and units[1].family in ("pre", "parallel"):
        first.exception = "the embedding norm serves as its norm"
    elif last in borrows_norm and all(unit.family == "post" for unit in units[:-1]):
        last.exception = last.exception or "no norm follows the last sum"


def mark_mixing_norms(stacks: Sequence[Stack]) -> list[PlacedNorm]:
    """The norms that mix tokens. One that is no LayerNorm over them either becomes `other`."""
    has_attention = any("Attention" in unit.kind for stack in stacks for unit in stack.units)
    mixing = []
    for unit, stream, node in _placed_norms(stacks):
        norm = node.norm
        assert norm
        if norm.label == "BatchNorm" and has_attention:  # in a convolutional net it is the custom
            mixing.append((unit, stream, node))
        elif norm.group is not None and (tokens := _tokens_covered(unit, stream, node)) > 1:
            mixing.append((unit, stream, node))
            if norm.label == "GroupNorm":
                node.norm = replace(norm, kind="other")
            elif tokens == int(norm.group.sum()):  # each feature is normalized on its own
                node.norm = replace(norm, kind="other", label="Norm")
    return mixing


def _placed_norms(stacks: Sequence[Stack]) -> Iterator[PlacedNorm]:
    """Each norm at the edge of a branch or on a residual stream, with the stream that it reads."""
    forks = [stack.units[0].join.fork for stack in stacks]
    for stack in stacks:
        leads_on = any(fork.comes_from(stack.units[-1].join.node) for fork in forks)
        for unit in stack.units:
            for branch in unit.branches:
                yield from ((unit, unit.join.fork, norm) for norm in branch.opening)
                yield from ((unit, unscaled(n.sources[0]), n) for n in branch.closing)
            # Between two stages, tokens are merged into one before their norm.
            is_last = unit is stack.units[-1] and not leads_on
            following = unit.stream_norms + (stack.final_norms if is_last else [])
            yield from ((unit, unit.join.node, norm) for norm in dict.fromkeys(following))


def _tokens_covered(unit: Unit, stream: Node, node: Node) -> int:
    """Send each token's number through the reshapes before a norm, and see what it groups."""
    assert node.norm and node.norm.group is not None
    entry, group = node.norm.entry, node.norm.group
    axes = feature_axes(unit, stream)
    moves = [] if entry is stream else between(stream, [entry])
    if not axes or any(each.role is not Role.MOVE or len(each.sources) > 1 for each in moves):
        return 1  # the layout cannot be followed, so nothing is claimed

    def covered(features: int) -> int:
        shape = [1 if axis == features else length for axis, length in enumerate(stream.shape)]
        tokens = torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)
        return len(Piece(stream, moves)(tokens.expand(stream.shape))[group].unique())

    try:
        return min(map(covered, axes))
    except Exception:  # a selection that needs the real indices
        return 1


def feature_axes(unit: Unit, stream: Node) -> list[int]:
    """The axes that may hold the stream's features, as told by the layer that writes to it."""
    shape, layers = unit.join.node.shape, unit.join.weighted_layers
    if stream.size != unit.join.node.size:  # the skip is projected, or the token is learned
        return []
    is_convolution = bool(layers) and layers[-1].name == "convolution"
    if is_convolution:
        widths = {layers[-1].shape[1]}
    # An MLP across tokens, as in MLP-Mixer, tells the length instead.
    elif layers and (unit.kind not in ("MLP", "Linear") or layers[-1].shape[-1] == shape[-1]):
        widths = {layers[-1].shape[-1]}
        if unit.kind == "Mixer":  # its last layer may run across the tokens too
            widths.add(shape[-1])
    else:
        widths = {shape[-1], shape[1]} if len(shape) == 4 else {shape[-1]}
    axes = [axis for axis, length in enumerate(stream.shape) if length in widths]
    written = 1 if is_convolution else len(stream.shape) - 1
    if layers and written in axes and not is_transposed(between(layers[-1], [unit.join.node])):
        return [written]
    return axes


def is_transposed(path: Sequence[Node]) -> bool:
    return any(node.name in ("permute", "transpose", "t") for node in path)
