"""Faults in where the norms sit, and in which weights learn."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from normlab.core.records import Issue
from normlab.core.text import count
from normlab.inspection.attention import is_attention
from normlab.inspection.graph import Node, Role
from normlab.inspection.lines import Definitions
from normlab.inspection.scales import chain
from normlab.inspection.stacks import Stack, Unit
from normlab.inspection.sublayers import module_of

_NEEDS_FINAL_NORM = ("pre", "parallel", "sandwich", "branch-post")
_NAMED = 4


def wiring_findings(stacks: Sequence[Stack], mixing: Sequence[Node]) -> Iterator[Issue]:
    units = [unit for stack in stacks for unit in stack.units]
    if shifted := [unit for stack in stacks for unit in stack.skips_from_normalized]:
        yield Issue(
            "skip-from-normalized",
            f"In {where(shifted)}, the block begins with a norm and the skip is taken after it. "
            "It is laid out like pre-norm, but unrolled it is post-norm.",
            "For pre-norm, take the skip before the norm: x = x + f(norm(x)).",
        )
    for stack in stacks:
        last = stack.units[-1]
        ends_bare = not (stack.final_norms or stack.obscured_by or stack.leads_on or last.exception)
        is_resnet = last.family == "branch-post" and all(u.kind == "Conv" for u in stack.units)
        if ends_bare and last.family in _NEEDS_FINAL_NORM and not is_resnet:
            yield Issue(
                "missing-final-norm",
                f"No norm follows the last sum, in {where([last])}, so the stream leaves at "
                "whatever size it has grown to.",
                "Add a norm after the last block (nn.TransformerEncoder takes norm=), unless this "
                "is part of a model that applies it later.",
            )
    if doubled := [pair for stack in stacks for pair in _doubled_norms(stack)]:
        first, second = doubled[0]
        yield Issue(
            "double-norm",
            f"{_name(second)} normalizes what {_name(first)} has just normalized"
            + (f" ({len(doubled)} such places)." if len(doubled) > 1 else "."),
            "Drop one of the two. nn.Transformer adds the second to each post-norm stack: set "
            "its encoder.norm and decoder.norm to None.",
        )
    if mixing:
        yield Issue(
            "norm-mixes-positions",
            f"{_name(mixing[0])} takes its statistics over more than one token "
            f"({count(len(mixing), 'such norm')}). In a causal model, later tokens leak into "
            "earlier ones; in any model, padding changes the result.",
            "Normalize over the feature axis alone.",
        )
    if detached := [unit for unit in units if unit.join.skip.scale.detached]:
        yield Issue(
            "detached-skip",
            f"In {where(detached)}, the skip is detached: values pass along the main road, but "
            "no gradient comes back along it.",
            "Remove the detach(), .data or no_grad from the skip.",
        )


def cloned_layers(
    stacks: Sequence[Stack], parameters: Mapping[str, Tensor], definitions: Definitions
) -> Iterator[Issue]:
    """Sublayers whose matrices are equal without being shared."""
    twins: dict[tuple[str, ...], dict[frozenset[str], Unit]] = {}
    for unit in (unit for stack in stacks for unit in stack.units):
        layers = unit.join.layers
        names = frozenset(n for layer in layers for n in layer.weights if _is_drawn(parameters[n]))
        if names:
            key = tuple(sorted(_fingerprint(parameters[name]) for name in names))
            twins.setdefault(key, {}).setdefault(names, unit)
    if groups := [list(units.values()) for units in twins.values() if len(units) > 1]:
        first, second = map(module_of, groups[0][:2])
        line = definitions.line(second) or groups[0][1].join.node.line
        yield Issue(
            "cloned-layers",
            f"{first} and {second} ({line}) have identical matrices without sharing them "
            f"({count(sum(map(len, groups)), 'such sublayer')}), as when one layer is deep-copied.",
            "Initialize each layer afresh: nn.TransformerEncoder does not.",
        )


def gradient_findings(
    unreached: Sequence[str], all_zero: Sequence[str], definitions: Definitions
) -> Iterator[Issue]:
    if unreached:
        yield Issue(
            "no-gradient",
            f"With these inputs, no gradient reaches {_listed(unreached, definitions)}.",
            "Look for a module that is never called, a result that is dropped, or a detach(). "
            "It is no fault if other inputs use them.",
            fault=False,
        )
    if all_zero:
        yield Issue(
            "zero-gradient",
            f"The gradient is exactly zero for {_listed(all_zero, definitions)}.",
            "This is expected behind a gate or a matrix that starts at zero, as in ReZero and "
            "LoRA. Otherwise look for a factor of zero or a dead activation.",
            fault=False,
        )


def shared_weights(stacks: Sequence[Stack], definitions: Definitions) -> Iterator[str]:
    """A note and no finding, since ALBERT means it."""
    uses: Counter[str] = Counter()
    for unit in (unit for stack in stacks for unit in stack.units):
        nodes = (*unit.join.branch_nodes, *unit.stream_norms)
        # A table of relative positions is shared in most models that have one.
        own = (n for n in nodes if n.norm or (n.role is Role.LAYER and not is_attention(n)))
        uses.update(frozenset().union(*(node.weights for node in own)))
    if shared := sorted(name for name, number in uses.items() if number > 1):
        yield (
            f"Several sublayers share {_listed(shared, definitions)}. ALBERT does so on purpose. "
            "Otherwise, give each its own module."
        )


def _listed(names: Sequence[str], definitions: Definitions) -> str:
    line = definitions.line(names[0])
    names = [f"{names[0]} ({line})" if line else names[0], *names[1:]]
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return f"{count(len(names), 'parameter')}: {', '.join(names[:_NAMED])}{more}"


def where(units: Sequence[Unit]) -> str:
    more = f" and {count(len(units) - 1, 'more sublayer')}" if len(units) > 1 else ""
    return f"{module_of(units[0]) or 'the model'} ({units[0].join.node.line}){more}"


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
    """Ones, zeros and identity matrices are equal in any model."""
    sample = weight.detach().flatten()[:256].float()
    return weight.ndim >= 2 and len(sample.unique()) > min(8, sample.numel() // 2)


def _fingerprint(weight: Tensor) -> str:
    content = weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return hashlib.sha1(content.data, usedforsecurity=False).hexdigest()
