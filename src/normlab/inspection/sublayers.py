"""Writes each sublayer down: its formula, its diagram, its module and its measurements."""

import math
from collections.abc import Iterator, Mapping, Sequence

from normlab.core.wiring import Operation, Residual
from normlab.inspection.attention import is_attention
from normlab.inspection.graph import Node, between, weights_of
from normlab.inspection.joins import FEED_FORWARD, Branch, Term
from normlab.inspection.records import Sublayer
from normlab.inspection.scales import Scale, is_nonlinear, step_back
from normlab.inspection.stacks import Stack, Unit, is_transposed

_MORE = Operation("other", "+ ...")  # something else joins the stream, such as a long skip


def describe_sublayers(
    stacks: Sequence[Stack], gradients: Mapping[str, float] | None, measured: bool
) -> list[Sublayer]:
    sublayers, block = [], 0
    for number, stack in enumerate(stacks, start=1):
        feed_forward = _feed_forward(stack.units)
        mixed_yet, starts_block = False, True
        for unit in stack.units:
            block += starts_block
            # A block ends at the first feed-forward after something that mixes tokens.
            ends_block = mixed_yet and unit in feed_forward
            starts_block = not feed_forward or "+" in unit.kind or ends_block
            mixed_yet = not starts_block and (mixed_yet or unit not in feed_forward)
            sublayers.append(_describe(unit, number, block, gradients, measured))
    return sublayers


def _feed_forward(units: Sequence[Unit]) -> set[Unit]:
    """The sublayers that end blocks. None do in a stack with only one kind."""
    mlps = {unit for unit in units if unit.kind in FEED_FORWARD}
    if len(mlps) == len(units):  # in an MLP-Mixer, every other one runs across the tokens
        across = {u: is_transposed(between(u.join.fork, u.join.layers[:1])) for u in units}
        mlps = {unit for unit in units if across[unit] == across[units[-1]]}
    elif not mlps:
        mlps = set(filter(_is_convolutional_mlp, units))
    return mlps if len(mlps) < len(units) else set()


def _is_convolutional_mlp(unit: Unit) -> bool:
    """True for several layers, of which none mixes tokens by their content."""
    layers = unit.join.layers
    has_fixed_weights = all(node.weights and not is_attention(node) for node in layers)
    is_weighted_sum = any("softmax" in node.name for node in unit.join.branch_nodes)
    return len(layers) > 1 and has_fixed_weights and not is_weighted_sum


def unexplained_layers(nodes: Sequence[Node], stacks: Sequence[Stack]) -> Iterator[Sublayer]:
    """Attention or an MLP that transforms the stream itself, with no recognised skip."""
    main = [stack for stack in stacks if stack.counted]
    covered = {node for stack in stacks for unit in stack.units for node in unit.join.branch_nodes}
    attentions = [node for node in nodes if node not in covered and is_attention(node)]
    for number, stack in enumerate(stacks, start=1):
        fork = stack.units[0].join.fork
        ends = [end for other in main if fork.comes_from(end := other.units[-1].join.node)]
        stray = []
        if stack in main and ends and ends[-1].shape == fork.shape:
            stray = [node for node in between(ends[-1], [fork]) if node.is_weighted_layer][1:]
        elif stack in main and not ends:
            stray = [node for node in attentions if fork.comes_from(node)]
        for node in stray[:1]:
            yield Sublayer(
                stack=number,
                block=0,
                kind="F",
                placement="unknown",
                formula="F(x)",
                structure="F(x)",
                module=node.module,
                source=node.source,
                skip_scale=None,
                branch_scale=None,
                qk_norm=False,
                counted=True,
                remark=f"{node} is on the main road, with no skip around it that was recognised",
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
        gradient=_finite(math.sqrt(sum(squares))) if squares else None,
        stream=_finite((unit.after or [unit.join.node])[-1].rms) if measured else None,
        branch_to_skip=_finite(branch / skip) if measured and skip and branch is not None else None,
    )


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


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
