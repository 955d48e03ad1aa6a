"""Groups sublayers into blocks, by what each computes and by the modules that hold them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from normlab.inspection.graph import Scope, between
from normlab.inspection.joins import FEED_FORWARD
from normlab.inspection.layers import is_attention
from normlab.inspection.stacks import Stack, Unit, is_transposed

Units = dict[Unit, int]  # in order, each with the number of its stack


def find_blocks(stacks: Sequence[Stack]) -> list[Units]:
    """A block ends at the first feed-forward after something that mixes tokens."""
    blocks: list[Units] = []
    for units in _series(stacks):
        held: dict[Scope, list[Unit]] = defaultdict(list)
        for unit in units:
            for scope in unit.join.node.scopes:
                held[scope].append(unit)
        feed_forward, repeats = _feed_forward([*units]), _repeats(held)
        firsts, lasts = ({each[end] for each in repeats} for end in (0, -1))
        block: Units = {}
        has_mixed, is_complete = False, True
        for unit, stack in units.items():
            # A Conformer's module goes on after that, with a convolution and a feed-forward.
            is_tail = len(block) > 1 and unit.kind in (*FEED_FORWARD, "Conv")
            is_tail = is_tail and [*block, unit] in map(held.get, unit.join.node.scopes)
            if unit in firsts or (is_complete and not is_tail):
                blocks.append(block := {})
                has_mixed = is_complete = False
            block[unit] = stack
            is_complete |= not feed_forward or "+" in unit.kind or unit in lasts
            is_complete |= has_mixed and unit in feed_forward
            has_mixed |= unit not in feed_forward and not _is_filter(unit)
    return blocks


def _is_filter(unit: Unit) -> bool:
    """True for a position encoding by convolution, or the removal of a trend."""
    return bool(unit.exception) and (unit.kind == "Conv" or not unit.join.weighted_layers)


def _repeats(held: Mapping[Scope, list[Unit]]) -> list[list[Unit]]:
    """The sublayers of each entry of a list of modules, if all entries hold the same kinds."""
    lists: dict[str, list[Scope]] = defaultdict(list)
    for scope in held:
        owner, _, name = scope.path.rpartition(".")
        if name.isdigit():
            lists[owner].append(scope)
    found = []
    for calls in lists.values():
        [kinds, *others] = {tuple(unit.kind for unit in held[call]) for call in calls}
        has_several = len({call.path for call in calls}) > 1
        # MobileBERT has a list of feed-forwards inside each block.
        if has_several and not others and not set(kinds) <= set(FEED_FORWARD):
            found += [held[call] for call in calls]
    return found


def _series(stacks: Sequence[Stack]) -> list[Units]:
    """The stacks, with two made one where a layer on the main road cuts a block between them."""
    series: list[Units] = []
    for number, stack in enumerate(stacks, start=1):
        first, last = stack.units[0], stacks[number - 2].units[-1]
        is_fed = number > 1 and first.join.fork.comes_from(last.join.node)
        is_cut = is_fed and last.kind == "Attention" and first.kind in FEED_FORWARD
        if not is_cut or first.exception or first.join.node.size != last.join.node.size:
            series.append({})
        series[-1] |= dict.fromkeys(stack.units, number)
    return series


def _feed_forward(units: Sequence[Unit]) -> set[Unit]:
    """The sublayers that end blocks. None do in a stack with only one kind."""
    mlps = {unit for unit in units if unit.kind in FEED_FORWARD}
    if len(mlps) == len(units):  # in an MLP-Mixer, every other one runs across the tokens
        across = {u: is_transposed(between(u.join.fork, u.join.layers[:1])) for u in units}
        mlps = {unit for unit in units if across[unit] == across[units[-1]]}
    elif not mlps:
        plain = {unit for unit in units if _is_convolutional_mlp(unit) or unit.kind == "Linear"}
        mlps = {unit for before, unit in pairwise(units) if unit in plain and before not in plain}
    return mlps if len(mlps) < len(units) else set()


def _is_convolutional_mlp(unit: Unit) -> bool:
    """True for several layers, of which none mixes tokens by their content."""
    layers = unit.join.layers
    has_fixed_weights = all(node.weights and not is_attention(node) for node in layers)
    is_weighted_sum = any("softmax" in node.name for node in unit.join.branch_nodes)
    return len(layers) > 1 and has_fixed_weights and not is_weighted_sum
