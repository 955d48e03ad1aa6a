"""Skips that are taken from the wrong place."""

import itertools
from collections.abc import Iterator, Sequence

from normlab.core.records import Issue
from normlab.inspection.attention import is_attention
from normlab.inspection.faults.wiring import where
from normlab.inspection.graph import Node, Role, between, upstream
from normlab.inspection.scales import chain
from normlab.inspection.stacks import Stack, Unit


def skip_faults(stacks: Sequence[Stack]) -> Iterator[Issue]:
    units = [unit for stack in stacks for unit in stack.units]
    if bypassing := [unit for unit in units if _bypasses(unit)]:
        yield Issue(
            "skip-bypasses-sublayer",
            f"In {where(bypassing)}, the skip is taken from before the previous sublayer, whose "
            "result therefore never joins the main road.",
            "Take each skip from the sum before it: x = x + attention(x), then x = x + mlp(x).",
        )
    remedy = "Add the stream once. If a layer returns x + f(x), call it as x = layer(x)."
    if doubling := [unit for unit in units if _doubles(unit)]:
        message = f"In {where(doubling)}, the sum takes in the stream twice."
        yield Issue("skip-counted-twice", message, remedy)
    elif sums := [node for stack in stacks for node in _skips_around_blocks(stack)]:
        yield Issue(
            "skip-counted-twice",
            f"The sum at {sums[0].line} adds a block's input to its output, which holds it "
            f"already. The stream doubles in each of {len(sums)} blocks.",
            remedy,
        )


def _bypasses(unit: Unit) -> bool:
    """Its branch begins with a whole sublayer, which starts where its own skip does."""
    join = unit.join
    origin, ends = chain(join.fork)[-1][0], [term.node for term in join.branches]
    return any(
        chain(inner.fork)[-1][0] is origin
        and all(user in join.branch_nodes for user in inner.node.users)  # unlike a reversible block
        and inner.node.size == join.node.size
        and any(is_attention(node) or "mm" in node.name for node in inner.branch_nodes)
        and all(end.comes_from(inner.node) for end in ends)
        and any(node.is_weighted_layer for node in between(inner.node, ends))
        for inner in join.inner
    )


def _doubles(unit: Unit) -> bool:
    """DeepNorm weights its skip on purpose, and its norm takes the growth out again."""
    scale = unit.join.skip.scale
    is_unchecked = not unit.stream_norms and not scale.names
    return scale.value is not None and scale.value >= 2 and (scale.is_repeated or is_unchecked)


def _skips_around_blocks(stack: Stack) -> list[Node]:
    """Unlike a U-Net's long skips, which nest, these follow one another."""
    starts = {
        node: number
        for number, unit in enumerate(stack.units)
        for node, scale in chain(unit.join.fork)
        if scale.value == 1
    }
    spans = [
        (starts[node], last, total)
        for last, unit in enumerate(stack.units)
        for total, added in _also_added(unit)
        for node, scale in chain(added)[-1:]
        if scale.value == 1 and starts.get(node, last + 1) <= last
        if not any(each.stream_norms for each in stack.units[starts[node] : last])
    ]
    follows = any(b[0] == a[1] + 1 for a, b in itertools.pairwise(spans))
    return [total for *_, total in spans] if follows else []


def _also_added(unit: Unit) -> Iterator[tuple[Node, Node]]:
    """What joins the stream in the unit's own sum, or in the next, without being a branch."""
    end = unit.join.node
    yield from ((end, term.node) for term in unit.join.extras if term.scale.value == 1)
    moved = upstream([end], lambda node: [u for u in node.users if u.role is Role.MOVE])
    for total in (user for node in moved for user in node.users if user.name == "add"):
        yield from ((total, source) for source in total.sources if end.comes_from(source))
