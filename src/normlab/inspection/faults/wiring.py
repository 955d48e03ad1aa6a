"""Faults in where the norms sit, where the skips are taken, and which weights learn."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from normlab.core.records import Issue
from normlab.core.text import count
from normlab.inspection.faults.confirming import Experiments, Suspect
from normlab.inspection.graph import Node, Role, between, chain, unscaled, upstream, weights_of
from normlab.inspection.layers import is_attention
from normlab.inspection.passes import Trace
from normlab.inspection.stacks import PlacedNorm, Stack, Unit

_NEEDS_FINAL_NORM = ("pre", "parallel", "sandwich", "branch-post")
_NAMED = 4
LineOf = Callable[[str], str]  # the user's line that defines a module or a parameter


def wiring_faults(stacks: Sequence[Stack], mixing: Sequence[PlacedNorm]) -> Iterator[Suspect]:
    units = [unit for stack in stacks for unit in stack.units]
    if bypassing := [unit for unit in units if _bypassed(unit)]:
        yield Suspect(
            "skip-bypasses-sublayer",
            f"In {_where(bypassing)}, the skip is taken from before the previous sublayer, whose "
            "result therefore never joins the main road.",
            "Take each skip from the sum before it: x = x + attention(x), then x = x + mlp(x).",
            lambda run: run.skip_bypasses(bypassing[0], _bypassed(bypassing[0])[0]),
        )
    remedy = "Add the stream once. If a layer returns x + f(x), call it as x = layer(x)."
    if doubling := [unit for unit in units if _doubles(unit)]:
        message = f"In {_where(doubling)}, the sum takes in the stream twice."
        yield Suspect(
            "skip-counted-twice",
            message,
            remedy,
            lambda run: run.stream_doubles(doubling[:1], doubling[0].join.node),
        )
    elif spans := [span for stack in stacks for span in _skips_around_blocks(stack)]:
        yield Suspect(
            "skip-counted-twice",
            f"The sum at {spans[0][1].line} adds a block's input to its output, which holds it "
            f"already. The stream doubles in each of {len(spans)} blocks.",
            remedy,
            lambda run: run.stream_doubles(*spans[0]),
        )
    if shifted := [unit for stack in stacks for unit in stack.skips_from_normalized]:
        yield Suspect(
            "skip-from-normalized",
            f"In {_where(shifted)}, the block begins with a norm and the skip is taken after it. "
            "It is laid out like pre-norm, but unrolled it is post-norm.",
            "For pre-norm, take the skip before the norm: x = x + f(norm(x)).",
            lambda run: run.skip_is_normalized(shifted[0]),
        )
    for stack in stacks:
        last = stack.units[-1]
        ends_bare = not (stack.final_norms or stack.obscured_by or stack.leads_on or last.exception)
        is_resnet = last.family == "branch-post" and all(u.kind == "Conv" for u in stack.units)
        peers = [unit for unit in stack.units[:-1] if unit.kind == last.kind]
        is_clear = not (peers and peers[-1].stream_norms)  # else the stream grew for one block only
        if ends_bare and is_clear and last.family in _NEEDS_FINAL_NORM and not is_resnet:
            yield Suspect(
                "missing-final-norm",
                f"No norm follows the last sum, in {_where([last])}, so the stream leaves at "
                "whatever size it has grown to.",
                "Add a norm after the last block (nn.TransformerEncoder takes norm=), unless this "
                "is part of a model that applies it later.",
                partial(Experiments.output_grows, end=last.join.node),
            )
    if doubled := [pair for stack in stacks for pair in _doubled_norms(stack)]:
        first, second = doubled[0]
        yield Suspect(
            "double-norm",
            f"{_name(second)} normalizes what {_name(first)} has just normalized"
            + (f" ({len(doubled)} such places)." if len(doubled) > 1 else "."),
            "Drop one of the two. nn.Transformer adds the second to each post-norm stack: set "
            "its encoder.norm and decoder.norm to None.",
            lambda run: run.norm_is_idle(first, second),
        )
    if mixing:
        yield Suspect(
            "norm-mixes-positions",
            f"{_name(mixing[0][2])} takes its statistics over more than one token "
            f"({count(len(mixing), 'such norm')}). In a causal model, later tokens leak into "
            "earlier ones; in any model, padding changes the result.",
            "Normalize over the feature axis alone.",
            lambda run: run.norm_mixes(*mixing[0]),
        )
    if detached := [unit for unit in units if unit.join.skip.scale.detached]:
        yield Suspect(
            "detached-skip",
            f"In {_where(detached)}, the skip is detached: values pass along the main road, but "
            "no gradient comes back along it.",
            "Remove the detach(), .data or no_grad from the skip.",
            lambda run: run.skip_has_no_gradient(detached[-1]),
        )


def cloned_layers(trace: Trace, units: Sequence[Unit], line_of: LineOf) -> Iterator[Suspect]:
    """Sublayers whose matrices are equal without being shared."""
    twins: dict[tuple[str, ...], dict[frozenset[str], Unit]] = {}
    drawn: dict[Unit, list[Tensor]] = {}
    for unit in units:
        weights = {name: trace.parameters[name] for name in weights_of(unit.join.layers)}
        if names := frozenset(name for name in weights if _is_drawn(weights[name])):
            drawn[unit] = [weights[name] for name in names]
            key = tuple(sorted(map(_fingerprint, drawn[unit])))
            twins.setdefault(key, {}).setdefault(names, unit)
    if groups := [list(alike.values()) for alike in twins.values() if len(alike) > 1]:
        first, second = groups[0][:2]
        line = line_of(second.module) or second.join.node.line
        yield Suspect(
            "cloned-layers",
            f"{first.module} and {second.module} ({line}) have identical matrices without sharing "
            f"them ({count(sum(map(len, groups)), 'such sublayer')}), as when one layer is "
            "deep-copied.",
            "Initialize each layer afresh: nn.TransformerEncoder does not.",
            lambda run: run.weights_are_copies(drawn[first], drawn[second]),
        )


def gradient_findings(
    trace: Trace, units: Sequence[Unit], frozen: Container[str], line_of: LineOf
) -> Iterator[Issue]:
    gradients = trace.backward.gradients
    reached = trace.reached if gradients is None else gradients
    # A few tokens reach only a few experts.
    routed = tuple(f"{unit.module}." for unit in units if "MoE" in unit.kind)
    judged = [n for n in trace.parameters if n not in frozen and not n.startswith(routed)]
    if unreached := [name for name in judged if name not in reached]:
        yield Issue(
            "no-gradient",
            f"With these inputs, no gradient reaches {_listed(unreached, line_of)}.",
            "Look for a module that is never called, a result that is dropped, or a detach(). "
            "It is no fault if other inputs use them.",
            fault=False,
        )
    matrices = (name for name in judged if trace.parameters[name].ndim > 1)
    if all_zero := [name for name in matrices if gradients and gradients.get(name) == 0]:
        yield Issue(
            "zero-gradient",
            f"The gradient is exactly zero for {_listed(all_zero, line_of)}.",
            "This is expected behind a gate or a matrix that starts at zero, as in ReZero and "
            "LoRA. Otherwise look for a factor of zero or a dead activation.",
            fault=False,
        )


def shared_weights(units: Sequence[Unit], line_of: LineOf) -> Iterator[str]:
    """Weights that several sublayers use. It is a note and no finding, since ALBERT means it."""
    uses: Counter[str] = Counter()
    for unit in units:
        nodes = (*unit.join.branch_nodes, *unit.stream_norms)
        # A table of relative positions is shared in most models that have one.
        own = (n for n in nodes if n.norm or (n.role is Role.LAYER and not is_attention(n)))
        uses.update(weights_of(own))
    if shared := sorted(name for name, number in uses.items() if number > 1):
        yield (
            f"Several sublayers share {_listed(shared, line_of)}. ALBERT does so on purpose. "
            "Otherwise, give each its own module."
        )


def _listed(names: Sequence[str], line_of: LineOf) -> str:
    line = line_of(names[0])
    names = [f"{names[0]} ({line})" if line else names[0], *names[1:]]
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return f"{count(len(names), 'parameter')}: {', '.join(names[:_NAMED])}{more}"


def _where(units: Sequence[Unit]) -> str:
    more = f" and {count(len(units) - 1, 'more sublayer')}" if len(units) > 1 else ""
    return f"{units[0].module or 'the model'} ({units[0].join.node.line}){more}"


def _name(norm: Node) -> str:
    return f"{norm.module or 'The norm'} ({norm.line})"


def _doubled_norms(stack: Stack) -> Iterator[tuple[Node, Node]]:
    norms = list(stack.final_norms)
    for unit in (unit for unit in stack.units if not unit.doubt):
        norms += [*unit.stream_norms, *(n for b in unit.branches for n in b.opening + b.closing)]
    for norm in dict.fromkeys(norms):
        path = [node for node, _ in chain(norm.sources[0])]
        # A norm whose result also serves as a skip is not made idle by one on the branch.
        if path[-1] in norms and all(len(node.users) == 1 for node in path):
            yield path[-1], norm


def _is_drawn(weight: Tensor) -> bool:
    """True for a random matrix. Ones, zeros and identity matrices are equal in any model."""
    sample = weight.detach().flatten()[:256].float()
    return weight.ndim >= 2 and len(sample.unique()) > min(8, sample.numel() // 2)


def _fingerprint(weight: Tensor) -> str:
    content = weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return hashlib.sha1(content.data, usedforsecurity=False).hexdigest()


def _bypassed(unit: Unit) -> list[Node]:
    """The sum of any whole sublayer that begins its branch, and starts where its own skip does."""
    join = unit.join
    origin, ends = unscaled(join.fork), [term.node for term in join.branches]
    return [
        inner.node
        for inner in join.inner
        if unscaled(inner.fork) is origin
        and all(user in join.branch_nodes for user in inner.node.users)  # unlike a reversible block
        and inner.node.size == join.node.size
        and any(is_attention(node) or "mm" in node.name for node in inner.branch_nodes)
        and all(end.comes_from(inner.node) for end in ends)
        and any(node.is_weighted_layer for node in between(inner.node, ends))
    ]


def _doubles(unit: Unit) -> bool:
    """True if the skip counts twice or more. DeepNorm means it, and its norm undoes the growth."""
    scale = unit.join.skip.scale
    is_unchecked = not unit.stream_norms and not scale.names
    return scale.value is not None and scale.value >= 2 and (scale.is_repeated or is_unchecked)


def _skips_around_blocks(stack: Stack) -> list[tuple[list[Unit], Node]]:
    """Sums that add a block's input again, block after block. A U-Net's long skips nest."""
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
    return (
        [(stack.units[first : last + 1], total) for first, last, total in spans] if follows else []
    )


def _also_added(unit: Unit) -> Iterator[tuple[Node, Node]]:
    """What joins the stream in the unit's own sum, or in the next, without being a branch."""
    end = unit.join.node
    yield from ((end, term.node) for term in unit.join.extras if term.scale.value == 1)
    moved = upstream([end], lambda node: [u for u in node.users if u.role is Role.MOVE])
    for total in (user for node in moved for user in node.users if user.name == "add"):
        yield from ((total, source) for source in total.sources if end.comes_from(source))
