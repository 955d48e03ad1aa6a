"""Traces a model on its inputs, and reads its structure and faults."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from normlab.core.records import Issue
from normlab.core.text import count
from normlab.inspection.attention import promote_learned_tokens
from normlab.inspection.faults import leaks, numerics, wiring
from normlab.inspection.graph import BROKEN, Node, Role, link, upstream
from normlab.inspection.joins import find_joins, mixed_streams
from normlab.inspection.norms import find_norms
from normlab.inspection.passes import Trace, describe_inputs, trace_model
from normlab.inspection.records import Analysis, Family, NormKind, Sublayer, Weights
from normlab.inspection.stacks import Stack, find_stacks, mark_mixing_norms
from normlab.inspection.sublayers import describe_sublayers, unexplained_layers
from normlab.inspection.tracing import definition_line


@dataclass(frozen=True)
class Subject:
    """A model to read, with its inputs and what is known of it."""

    model: nn.Module
    inputs: Any
    mode: Literal["real", "meta", "shrunken"] = "real"
    weights: Literal["fresh", "trained"] | None = None  # if known
    parameters: int = 0  # of the model that this one stands in for
    notes: list[str] = field(default_factory=list)
    has_made_up_inputs: bool = False
    made_at: dict[nn.Module, str] = field(default_factory=dict)  # the user's line for a module


def read(subject: Subject) -> Analysis:
    """Trace the model, find its norms, sums and stacks in that order, and then its faults."""
    real = subject.mode == "real"
    trace = trace_model(subject.model, subject.inputs, differentiate=real)
    modules = dict(subject.model.named_modules())
    line_of = functools.cache(functools.partial(definition_line, modules, subject.made_at))
    for node in trace.nodes:
        node.own_line = node.own_line or line_of(node.module)
    promote_learned_tokens(trace.nodes)
    operations = link(trace.outputs)
    find_norms(operations)
    nodes = link(trace.outputs)
    joins = find_joins(nodes)
    numerics.mark_broken_norms(nodes, joins)
    stacks = find_stacks(joins, nodes)
    units = [unit for stack in stacks for unit in stack.units]
    mixing = mark_mixing_norms(stacks)
    sublayers = describe_sublayers(stacks, trace.backward.gradients, measured=real)
    sublayers += unexplained_layers(nodes, stacks)
    placement = _placement(stacks, sublayers)
    main = [stack for stack in stacks if stack.counted] or stacks
    frozen = [name for name, p in subject.model.named_parameters() if not p.requires_grad]
    weights: Weights = subject.weights or "none"
    guess = ""
    if real and not subject.weights:
        weights, guess = _guess_weights(nodes, trace.parameters)
    may_be_fresh = weights in ("fresh", "unknown")
    notes = list(subject.notes)
    if subject.has_made_up_inputs:
        notes.append(f"The inputs were made up: {describe_inputs(subject.inputs)}.")
    notes += [trace.backward.note, guess, *wiring.shared_weights(units, line_of)]

    findings = [
        *numerics.non_finite(trace),
        *numerics.backward_fails(trace),
        *numerics.unregistered_weights(trace),
        *numerics.broken_norms(nodes, stacks, trace.parameters if may_be_fresh else None),
        *(_leaks(subject, trace, nodes, notes, line_of("")) if real else []),
        *numerics.output_is_softmax(trace, operations),
        *(numerics.logits_too_large(trace, nodes) if may_be_fresh else []),
        *wiring.wiring_faults(stacks, mixing),
        *(wiring.cloned_layers(trace, units, line_of) if real else []),
        *_unknowns(nodes, sublayers),
        *wiring.gradient_findings(trace, units, set(frozen), line_of),
    ]
    has_experts = any("MoE" in each.kind for each in sublayers)  # few tokens reach few of them
    sizes = {name: parameter.numel() for name, parameter in trace.parameters.items()}
    unread = sum(size for name, size in sizes.items() if name not in trace.reached)
    if frozen:
        amount = count(len(frozen), "parameter")
        notes.append(f"Frozen, and so never trained: {amount}, such as {frozen[0]}.")
    return Analysis(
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
    subject: Subject, trace: Trace, nodes: Sequence[Node], notes: list[str], model_line: str
) -> Iterator[Issue]:
    line = next((node.own_line for node in nodes if node.own_line), model_line)
    reruns = leaks.Reruns(subject.model, subject.inputs, line)
    if trace.changes_state or not reruns.are_complete or trace.prediction is None:
        notes.append(
            "Leaks between examples and through masks were not looked for. That needs plain "
            "tensors as inputs, more than a loss as output, and a model that keeps no state."
        )
    elif not trace.non_finite_output:
        yield from leaks.mixes_batch(reruns, trace, subject.has_made_up_inputs, notes)
        yield from leaks.mask_leaks(reruns, nodes, trace.inputs)


def _placement(stacks: Sequence[Stack], sublayers: Sequence[Sublayer]) -> Family:
    families = {sublayer.placement for sublayer in sublayers if sublayer.counted}
    if not families and any(stack.skips_from_normalized for stack in stacks):
        return "post"
    if not families or "unknown" in families:
        return "unknown"
    return families.pop() if len(families) == 1 else "mixed"


def _norm_kind(nodes: Sequence[Node], stacks: Sequence[Stack], placement: Family) -> NormKind:
    branches = [(u, branch) for stack in stacks for u in stack.counted for branch in u.branches]
    placed = [norm for u, b in branches for norm in (*b.opening, *b.closing, *u.stream_norms)]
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
        if not any(node.name == "input" or node.role is Role.SOURCE for node in nodes):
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


def _guess_weights(nodes: Sequence[Node], parameters: Mapping[str, Tensor]) -> tuple[Weights, str]:
    """Whether the weights are fresh or trained, and a note that says why."""
    affine = [parameters[name] for node in nodes if node.norm for name in node.norm.parameters]
    vectors = [tensor.detach() for tensor in affine if tensor.numel() > 1]
    if not vectors:
        return "unknown", "No norm has a gain, so fresh weights cannot be told from trained ones."
    if all(vector.min() == vector.max() for vector in vectors):
        return "fresh", "The weights look fresh: every norm's gain and bias is still uniform."
    if all(not vector.any() or numerics.is_drawn_around_zero(vector) for vector in vectors):
        return "fresh", "The weights look fresh: the norms' gains were drawn around zero."
    return "trained", "The weights look trained: the norms' gains or biases are not uniform."
