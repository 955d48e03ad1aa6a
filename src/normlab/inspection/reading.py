"""Trace a model on its inputs, and read its structure and faults."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from normlab.core.records import Issue
from normlab.core.text import count
from normlab.inspection.axes import mark_mixing_norms
from normlab.inspection.faults import numerics
from normlab.inspection.faults.batch import batch_findings
from normlab.inspection.faults.mask import mask_leaks
from normlab.inspection.faults.norms import broken_norms, is_drawn_around_zero, mark_broken_norms
from normlab.inspection.faults.reruns import Reruns
from normlab.inspection.faults.skips import skip_faults
from normlab.inspection.faults.wiring import (
    cloned_layers,
    gradient_findings,
    shared_weights,
    wiring_findings,
)
from normlab.inspection.graph import BROKEN, Node, Role, link, upstream
from normlab.inspection.joins import find_joins, mixed_streams
from normlab.inspection.learned_tokens import promote_learned_tokens
from normlab.inspection.lines import Definitions
from normlab.inspection.norms import find_norms
from normlab.inspection.probe import Probe, probe
from normlab.inspection.records import Family, NormKind, Reading, Sublayer, Weights
from normlab.inspection.stacks import Stack, find_stacks
from normlab.inspection.sublayers import describe_sublayers, unexplained_layers


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    inputs: Any
    mode: Literal["real", "meta", "shrunken"] = "real"
    weights: Literal["fresh", "trained"] | None = None  # if known
    parameters: int = 0  # of the model that this one stands in for
    notes: list[str] = field(default_factory=list)
    has_made_up_inputs: bool = False
    made_at: dict[nn.Module, str] = field(default_factory=dict)  # the user's line for a module


def read(subject: Subject) -> Reading:
    real = subject.mode == "real"
    probed = probe(subject.model, subject.inputs, differentiate=real)
    definitions = Definitions(subject.model, subject.made_at)
    line_of = functools.cache(definitions.line)
    traced = upstream(probed.outputs, lambda node: node.inputs)
    for node in traced:
        node.own_line = node.own_line or line_of(node.module)
    promote_learned_tokens(traced)
    operations = link(probed.outputs)
    find_norms(operations)
    nodes = link(probed.outputs)
    joins = find_joins(nodes)
    mark_broken_norms(nodes, joins)
    stacks = find_stacks(joins, nodes)
    mixing = mark_mixing_norms(stacks)
    sublayers = describe_sublayers(stacks, probed.backward.gradients, measured=real)
    sublayers += unexplained_layers(nodes, stacks)
    placement = _placement(stacks, sublayers)
    main = [stack for stack in stacks if stack.counted] or stacks
    frozen = [name for name, p in subject.model.named_parameters() if not p.requires_grad]
    weights: Weights = subject.weights or "none"
    guess = ""
    if real and not subject.weights:
        weights, guess = _WEIGHT_GUESSES[_gains(nodes, probed.parameters)]
    may_be_fresh = weights in ("fresh", "unknown")
    notes = [*subject.notes, probed.backward.note, guess, *shared_weights(stacks, definitions)]

    findings = [
        *numerics.non_finite(probed),
        *numerics.backward_fails(probed),
        *numerics.unregistered_weights(probed),
        *broken_norms(nodes, stacks, probed.parameters if may_be_fresh else None),
        *(_leaks(subject, probed, nodes, notes, definitions) if real else []),
        *numerics.output_is_softmax(probed, operations),
        *(numerics.logits_too_large(probed, nodes) if may_be_fresh else []),
        *skip_faults(stacks),
        *wiring_findings(stacks, mixing),
        *(cloned_layers(stacks, probed.parameters, definitions) if real else []),
        *_unknowns(nodes, sublayers),
        *_without_gradient(probed, frozen, sublayers, definitions),
    ]
    has_experts = any("MoE" in each.kind for each in sublayers)  # few tokens reach few of them
    sizes = {name: parameter.numel() for name, parameter in probed.parameters.items()}
    unread = sum(size for name, size in sizes.items() if name not in probed.reached)
    if frozen:
        notes.append(
            f"Frozen, and so never trained: {count(len(frozen), 'parameter')}, such as {frozen[0]}."
        )
    return Reading(
        placement=placement,
        norm=_norm_kind(nodes, main, placement),
        qk_norm=any(sublayer.qk_norm for sublayer in sublayers),
        embedding_norm=any(_has_embedding_norm(stack, main) for stack in main),
        final_norm=_has_final_norm(main),
        sublayers=sublayers,
        findings=findings,
        mode=subject.mode,
        weights=weights,
        parameters=subject.parameters or sum(sizes.values()),
        unread_share=0.0 if has_experts else unread / max(1, sum(sizes.values())),
        notes=list(filter(None, notes)),
    )


def _leaks(
    subject: Subject,
    probed: Probe,
    nodes: Sequence[Node],
    notes: list[str],
    definitions: Definitions,
) -> Iterator[Issue]:
    line = next((node.own_line for node in nodes if node.own_line), definitions.line(""))
    reruns = Reruns(subject.model, subject.inputs, line)
    if probed.changes_state or not reruns.are_complete or probed.prediction is None:
        notes.append(
            "Leaks between examples and through masks were not looked for. That needs plain "
            "tensors as inputs, more than a loss as output, and a model that keeps no state."
        )
    elif not probed.non_finite_output:
        yield from batch_findings(reruns, probed.is_random, subject.has_made_up_inputs, notes)
        yield from mask_leaks(reruns, nodes, probed.inputs)


_WEIGHT_GUESSES: dict[str, tuple[Weights, str]] = {
    "uniform": ("fresh", "The weights look fresh: every norm's gain and bias is still uniform."),
    "drawn": ("fresh", "The weights look fresh: the norms' gains were drawn around zero."),
    "moved": ("trained", "The weights look trained: the norms' gains or biases are not uniform."),
    "absent": ("unknown", "No norm has a gain, so fresh weights cannot be told from trained ones."),
}


def _placement(stacks: Sequence[Stack], sublayers: Sequence[Sublayer]) -> Family:
    families = {sublayer.placement for sublayer in sublayers if sublayer.counted}
    if not families and any(stack.skips_from_normalized for stack in stacks):
        return "post"
    if not families or "unknown" in families:
        return "unknown"
    return families.pop() if len(families) == 1 else "mixed"


def _norm_kind(nodes: Sequence[Node], stacks: Sequence[Stack], placement: Family) -> NormKind:
    units = [unit for stack in stacks for unit in stack.counted]
    placed = [
        n for u in units for b in u.branches for n in (*b.opening, *b.closing, *u.stream_norms)
    ]
    at_ends = [n for stack in stacks for n in (*stack.units[0].before, *stack.final_norms)]
    for group in (placed, at_ends, nodes if placement == "unknown" else []):
        if kinds := {node.norm.kind for node in group if node.norm}:
            return kinds.pop() if len(kinds) == 1 else "other"
    may_hide_one = bool(stacks) or any(node.role is Role.OPAQUE for node in nodes) or not nodes
    return "other" if placement == "unknown" and may_hide_one else "none"


def _has_embedding_norm(stack: Stack, stacks: Sequence[Stack]) -> bool:
    """Whether a norm comes anywhere between the input and the first block."""
    first = next((u for u in stack.units if u.kind != "Conv" or not u.exception), stack.units[0])
    fork = first.join.fork
    if any(fork.comes_from(other.units[-1].join.node) for other in stacks):
        return False
    own = first in stack.skips_from_normalized  # that norm opens the block
    behind = upstream([fork], lambda n: [mixed] if (mixed := mixed_streams(n)) else n.sources)
    return sum(bool(node.norm) for node in behind) > own


def _has_final_norm(stacks: Sequence[Stack]) -> bool | None:
    """True only if every stack that ends a residual stream has one, as both of T5's do."""
    bare = [stack for stack in stacks if not stack.leads_on and not stack.final_norms]
    if not stacks or any(stack.obscured_by for stack in bare):
        return None
    return not bare


def _unknowns(nodes: Sequence[Node], sublayers: Sequence[Sublayer]) -> Iterator[Issue]:
    if not sublayers:
        opaque = next((node for node in nodes if node.role is Role.OPAQUE), None)
        cause = f" It may be hidden in {opaque}." if opaque else ""
        if not nodes or not any(node.name == "input" or node.role is Role.SOURCE for node in nodes):
            cause = " The output could not be traced back to the inputs."
        yield Issue(
            "no-residual-path",
            "No residual path was found: no sum adds a layer's output to that layer's input, so "
            f"there is no placement to read.{cause}",
            "If the model should have one, check that each block returns x + f(x).",
            fault=False,
        )
    unknown = [each for each in sublayers if each.placement == "unknown" and each.counted]
    unknown = [each for each in unknown if not each.remark.startswith(BROKEN)]  # has its finding
    for remark in list(dict.fromkeys(each.remark for each in unknown))[:5]:
        alike = [each for each in unknown if each.remark == remark]
        yield Issue(
            "not-recognised",
            f"In {alike[0].module or 'the model'} ({count(len(alike), 'sublayer')}), {remark}.",
            "Read that line yourself, or inspect a version of it that is written in plain torch.",
            fault=False,
        )


def _without_gradient(
    probed: Probe, frozen: Sequence[str], sublayers: Sequence[Sublayer], definitions: Definitions
) -> Iterator[Issue]:
    trainable = [name for name in probed.parameters if name not in set(frozen)]
    # A few tokens reach only a few experts.
    routed = tuple(f"{each.module}." for each in sublayers if "MoE" in each.kind)
    trainable = [name for name in trainable if not name.startswith(routed)]
    gradients = probed.backward.gradients
    reached = probed.reached if gradients is None else gradients
    all_zero = [
        name
        for name in trainable
        if gradients and gradients.get(name) == 0 and probed.parameters[name].ndim > 1
    ]
    return gradient_findings(
        [name for name in trainable if name not in reached], all_zero, definitions
    )


def _gains(nodes: Sequence[Node], parameters: Mapping[str, Tensor]) -> str:
    affine = [parameters[name] for node in nodes if node.norm for name in node.norm.parameters]
    vectors = [tensor.detach() for tensor in affine if tensor.numel() > 1]
    if not vectors:
        return "absent"
    if all(vector.min() == vector.max() for vector in vectors):
        return "uniform"
    return "drawn" if all(not v.any() or is_drawn_around_zero(v) for v in vectors) else "moved"
