"""Reads a model from its trace: its sublayers with their formulas, placement and faults."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from normlab.core.readings import finite
from normlab.core.records import Issue
from normlab.core.text import count
from normlab.core.wiring import Operation, Residual
from normlab.inspection.blocks import find_blocks
from normlab.inspection.faults import leaks, numerics, wiring
from normlab.inspection.faults.confirming import Suspect, confirmed
from normlab.inspection.graph import (
    BROKEN,
    TORCHSCRIPT,
    Node,
    Role,
    Scale,
    between,
    is_nonlinear,
    link,
    step_back,
    upstream,
    weights_of,
)
from normlab.inspection.joins import Branch, Term, find_joins, mixed_streams
from normlab.inspection.layers import find_norms, is_attention, promote_learned_tokens
from normlab.inspection.passes import describe_inputs, trace_model
from normlab.inspection.records import Analysis, Family, NormKind, Sublayer, Weights
from normlab.inspection.stacks import Stack, Unit, find_stacks, mark_mixing_norms
from normlab.inspection.tracing import definition_line

_MORE = Operation("other", "+ ...")  # something else joins the stream, such as a long skip


@dataclass(frozen=True)
class Subject:
    """A model to read, with what is known of it."""

    model: nn.Module
    mode: Literal["real", "meta", "shrunken"] = "real"
    weights: Literal["fresh", "trained"] | None = None  # if known
    parameters: int = 0  # of the model that this one stands in for
    notes: list[str] = field(default_factory=list)
    made_at: dict[nn.Module, str] = field(default_factory=dict)  # the user's line for a module


def read(subject: Subject, inputs: Any, are_made_up: bool) -> Analysis:
    """Trace the model, find its norms, sums and stacks in that order, and then its faults."""
    real = subject.mode == "real"
    trace = trace_model(subject.model, inputs, differentiate=real)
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
    gradients = trace.backward.gradients
    sublayers = [
        _describe(unit, stack, block, gradients, measured=real)
        for block, members in enumerate(find_blocks(stacks), start=1)
        for unit, stack in members.items()
    ]
    sublayers += _unexplained_layers(nodes, stacks)
    sublayers += _unread_sums(nodes, stacks)
    placement = _placement(stacks, sublayers)
    main = [stack for stack in stacks if stack.counted] or stacks
    frozen = [name for name, p in subject.model.named_parameters() if not p.requires_grad]
    weights: Weights = subject.weights or "none"
    guess = ""
    if real and not subject.weights:
        weights, guess = _guess_weights(nodes, trace.parameters)
    may_be_fresh = weights in ("fresh", "unknown")
    notes = list(subject.notes)
    if are_made_up:
        notes.append(f"The inputs were made up: {describe_inputs(inputs)}.")
    notes += [trace.backward.note, guess, *wiring.shared_weights(units, line_of)]

    first_line = next((node.own_line for node in nodes if node.own_line), line_of(""))
    reruns = leaks.Reruns(subject.model, inputs, first_line)
    found: list[Issue | Suspect] = [
        *numerics.non_finite(trace),
        *numerics.backward_fails(trace),
        *numerics.unregistered_weights(trace),
        *numerics.broken_norms(nodes, stacks, trace.parameters if may_be_fresh else None),
        *(leaks.find_leaks(reruns, trace, nodes, are_made_up, notes) if real else []),
        *numerics.output_is_softmax(trace, operations),
        *(numerics.logits_too_large(trace, nodes) if may_be_fresh else []),
        *wiring.wiring_faults(stacks, mixing),
        *(wiring.cloned_layers(trace, units, line_of) if real else []),
        *_unknowns(nodes, sublayers),
        *wiring.gradient_findings(trace, units, set(frozen), line_of),
    ]
    findings = [*confirmed(found, subject.model, inputs, subject.mode != "meta")]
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


def _unexplained_layers(nodes: Sequence[Node], stacks: Sequence[Stack]) -> Iterator[Sublayer]:
    """Attention or an MLP that transforms the stream itself, with no recognised skip."""
    main = [stack for stack in stacks if stack.counted]
    covered = {node for stack in stacks for unit in stack.units for node in unit.join.branch_nodes}
    attentions = [node for node in nodes if node not in covered and is_attention(node)]
    for number, stack in enumerate(stacks, start=1):
        fork = stack.units[0].join.fork
        ends = [end for other in main if fork.comes_from(end := other.units[-1].join.node)]
        stray = []
        if stack in main and ends and ends[-1].shape == fork.shape:
            road = [node for node in between(ends[-1], [fork]) if node not in covered]
            is_linear = not any(is_nonlinear(node) or is_attention(node) for node in road)
            stray = [] if is_linear else [node for node in road if node.is_weighted_layer][1:]
        elif stack in main and not ends:
            stray = [node for node in attentions if fork.comes_from(node)]
        for node in stray[:1]:
            remark = f"{node} is on the main road, with no skip around it that was recognised"
            yield _unread(node, number, remark)


def _unread_sums(nodes: Sequence[Node], stacks: Sequence[Stack]) -> Iterator[Sublayer]:
    """Sums that were not read as sublayers, on a line of code whose other sums were."""
    units = [unit for stack in stacks for unit in stack.units]
    lines = {u.join.node.source: n for n, stack in enumerate(stacks, 1) for u in stack.counted}
    lines.pop(TORCHSCRIPT, None)  # all of its operations have this one source
    known = {node for unit in units for node in (unit.join.node, *unit.join.branch_nodes)}
    calls = {(node.source, node.scopes) for node in known}
    for node in nodes:
        is_sum = node.name == "add" and len(node.sources) > 1
        if is_sum and node.source in lines and (node.source, node.scopes) not in calls:
            remark = f"the sum at {node.line} ends a sublayer elsewhere, and here has no plain skip"
            yield _unread(node, lines[node.source], remark)


def _unread(node: Node, stack: int, remark: str) -> Sublayer:
    return Sublayer(
        stack, 0, "F", "unknown", "F(x)", "F(x)", node.module, node.source, remark=remark
    )


def _describe(
    unit: Unit, stack: int, block: int, gradients: Mapping[str, float] | None, measured: bool
) -> Sublayer:
    skip, branch = _size([unit.join.skip]), _size(unit.join.branches)
    scaling = (term.scale.parameters for term in (unit.join.skip, *unit.join.branches))
    parameters = weights_of([*unit.join.branch_nodes, *unit.stream_norms]).union(*scaling)
    squares = [gradients.get(name, 0) ** 2 for name in sorted(parameters)] if gradients else []
    return Sublayer(
        stack=stack,
        block=block,
        kind=unit.kind,
        placement=unit.family,
        formula=_formula(unit, anonymous=False),
        structure=_formula(unit, anonymous=True),
        module=unit.module,
        source=unit.join.node.source,
        skip_scale=unit.join.skip.scale.value,
        branch_scale=unit.branches[0].scale.value,
        qk_norm=any(branch.qk_norm for branch in unit.branches),
        counted=not unit.exception,
        remark=unit.exception or (unit.remark if unit.family == "unknown" else ""),
        residual=_residual(unit),
        gradient=finite(math.sqrt(sum(squares))) if squares else None,
        stream=finite((unit.after or [unit.join.node])[-1].rms) if measured else None,
        branch_to_skip=finite(branch / skip) if measured and skip and branch is not None else None,
    )


def _size(terms: Sequence[Term]) -> float | None:
    """The root mean square of a sum of terms, taken as unrelated."""
    sizes = [
        term.added.rms
        if term.scale.value is None or term.node.rms is None
        else term.node.rms * term.scale.value
        for term in terms
    ]
    return None if None in sizes else math.hypot(*(size or 0 for size in sizes))


def _norms(nodes: Sequence[Node]) -> list[Operation]:
    return [Operation("norm", node.norm.label) for node in nodes if node.norm]


def _scaled(scale: Scale, anonymous: bool) -> list[Operation]:
    return [Operation("scale", f"× {text}")] if (text := scale.text(anonymous)) else []


def _side(unit: Unit, branch: Branch, anonymous: bool) -> list[Operation]:
    is_doubtful = bool(branch.doubt) and unit.family == "unknown"
    return [
        *_norms(branch.opening),
        *_scaled(branch.input_scale, anonymous),
        Operation("other", f"{branch.kind}?") if is_doubtful else Operation("layer", branch.kind),
        *_norms(branch.closing),
        *_scaled(branch.scale, anonymous),
    ]


def _skip(unit: Unit, anonymous: bool) -> list[Operation]:
    scale = unit.join.skip.scale
    return [Operation("other", "detach")] * scale.detached + _scaled(scale, anonymous)


def _after(unit: Unit, anonymous: bool) -> list[Operation]:
    operations = []
    for node in unit.after:
        if step := step_back(node):
            operations += _scaled(step[1], anonymous)
        if node.name == "add" and len(node.sources) > 1:
            operations.append(_MORE)
        operations += [Operation("other", node.name)] if is_nonlinear(node) else _norms([node])
    return operations + [Operation("other", "?")] * bool(unit.doubt)


def _applied(operations: Sequence[Operation], text: str, is_sum: bool = False) -> str:
    for operation in operations:
        if operation.kind == "scale":
            text = f"{operation.label.removeprefix('× ')} * {f'({text})' if is_sum else text}"
        elif operation is _MORE:
            text = f"{text} {operation.label}"
        else:
            text = f"{operation.label}({text})"
        is_sum = operation is _MORE
    return text


def _formula(unit: Unit, anonymous: bool) -> str:
    terms = [_skip(unit, anonymous), *(_side(unit, b, anonymous) for b in unit.branches)]
    total = " + ".join(_applied(term, "x") for term in terms) + " + ..." * bool(unit.join.extras)
    return _applied(_after(unit, anonymous), total, is_sum=True)


def _residual(unit: Unit) -> Residual:
    side = _side(unit, unit.branches[0], anonymous=False)
    side = [Operation("layer", unit.kind) if each.kind == "layer" else each for each in side]
    return Residual(tuple(side), tuple(_skip(unit, False)), tuple(_after(unit, False)))
