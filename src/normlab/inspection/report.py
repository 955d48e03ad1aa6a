"""The result and figures of an inspected model."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from normlab.core.errors import DamagedFileError, InputError
from normlab.core.paths import command_line
from normlab.core.store.files import read_document, write_document
from normlab.core.store.folder import Store
from normlab.core.text import number
from normlab.core.wiring import Wiring
from normlab.inspection.records import Family, Inspection, NormKind, Reading, Sublayer
from normlab.inspection.structure import alert, describe, folded, module_pattern
from normlab.reporting.diagram import wiring_figure
from normlab.reporting.figure import (
    DASHES,
    PALETTE,
    Figure,
    Line,
    block_axis,
    quantity,
    short,
    tooltip,
)
from normlab.reporting.files import write_report
from normlab.reporting.finding import Finding
from normlab.reporting.line_layout import line_layers
from normlab.reporting.measures import CAPTIONS, Caption
from normlab.reporting.results import Result
from normlab.reporting.summary import Summary, Table

_MOST_DIAGRAMS = 6
_MOST_BLOCKS_LISTED = 16
_MODES = {
    "real": "Traced with real tensors.",
    "meta": "Traced on the meta device, with no weights, so no sizes or gradients were measured.",
    "shrunken": (
        "The model does not run on the meta device, so a shrunken copy was traced. It has the "
        "wiring of the real one but not its dynamics, so no sizes or gradients are given."
    ),
}
_MEASURES = {
    "gradient": CAPTIONS["gradient"],
    "stream": CAPTIONS["stream"],
    "branch_to_skip": Caption(
        "Branch against skip",
        "branch ÷ skip",
        "The size of what each side road adds, over the size of what the main road brings. Far "
        "below 1, a block barely changes the stream; above 1, it overwrites it.",
    ),
}


@dataclass(frozen=True, repr=False, kw_only=True)
class InspectResult(Result):
    target: str
    command: str
    finding: str
    faults: list[str]  # the codes of the findings that are faults
    placement: Family
    norm: NormKind
    qk_norm: bool
    embedding_norm: bool
    final_norm: bool | None
    sublayers: list[dict[str, Any]]
    findings: list[dict[str, Any]]
    mode: str
    weights: str
    parameters: int
    unread_share: float
    notes: list[str]
    mismatches: list[str]


def inspect_result(inspection: Inspection) -> InspectResult:
    target, reading, mismatches = inspection.target, inspection.reading, inspection.mismatches
    described, faults = describe(reading), alert(reading)
    checks = [*inspection.matches, *(f"Mismatch: {mismatch}." for mismatch in mismatches)]
    finding = Finding(described.headline, [*described.details, *checks])
    notes = [
        f"{_MODES[reading.mode]} The model has {reading.parameters:,} parameters.",
        *reading.notes,
    ]
    tables = [_sublayer_table(reading.sublayers)] if reading.sublayers else []
    if any(each.stream is not None for each in reading.sublayers):
        tables.append(_measurement_table(reading))
    fields: dict[str, Any] = asdict(reading) | {"notes": list(notes), "mismatches": mismatches}
    for sublayer in fields["sublayers"]:
        del sublayer["residual"], sublayer["structure"]
    title = f"Where the norms sit in {target}"
    return InspectResult(
        _summary=Summary(title, finding, tables, notes, inspection.command, alert=faults),
        target=target,
        command=command_line(inspection.command),
        finding=" ".join([str(finding), *(faults.details if faults else [])]),
        faults=reading.faults,
        **fields,
    )


def save_inspection(store: Store, inspection: Inspection) -> InspectResult:
    result, figures = inspect_result(inspection), inspect_figures(inspection.reading)
    write_document(store.inspection_path, inspection.model_dump(mode="json"))
    return write_report(store, result, figures, result._summary.notes.append)


def stored_inspection(store: Store) -> Inspection:
    try:
        return Inspection.model_validate(read_document(store.inspection_path))
    except DamagedFileError as error:
        raise InputError(f"{error}. Run `normlab inspect` again.") from error


def inspect_figures(reading: Reading) -> list[Figure]:
    wirings = _wirings(reading.sublayers)
    figures = [wiring_figure(wirings)] if wirings else []
    for name in _MEASURES:
        if any(getattr(each, name) is not None for each in reading.sublayers):
            figures.append(_profile(reading, name))
    return figures


def _blocks(numbers: Sequence[int]) -> str:
    """Such as "1-3, 7"."""
    distinct = sorted(set(filter(None, numbers)))
    runs = [
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(distinct), lambda p: p[1] - p[0])
    ]
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(texts if len(texts) <= 4 else [*texts[:3], "...", texts[-1]])


def _sublayer_table(sublayers: Sequence[Sublayer]) -> Table:
    groups = folded(sublayers)
    rows = []
    for first, *others in groups:
        is_repeated = any(other.module != first.module for other in others)
        module = module_pattern(first.module) if is_repeated else first.module
        remarks = ["with QK-norm"] * first.qk_norm + [first.remark] * bool(first.remark)
        blocks = _blocks([each.block for each in (first, *others)])
        where = f"{module}\n{first.source}".strip()
        rows.append([blocks, "\n".join([first.formula, *remarks]), first.placement, where])
    unusual = frozenset(i for i, group in enumerate(groups) if group[0].placement == "unknown")
    headers = ["Blocks", "Formula", "Placement", "Module, and the line of its sum"]
    return Table("Sublayers", headers, rows, alarming=unusual)


def _measurement_table(reading: Reading) -> Table:
    blocks = [
        list(group)
        for block, group in itertools.groupby(reading.sublayers, lambda s: s.block)
        if block
    ]
    stride = -(-len(blocks) // _MOST_BLOCKS_LISTED)
    rows = [
        [
            str(block[0].block),
            *(", ".join(number(getattr(each, name)) for each in block) for name in _MEASURES),
        ]
        for block in blocks
        if (block[0].block - 1) % stride == 0 or block is blocks[-1]
    ]
    title = f"Measurements ({reading.weights} weights)"
    note = "One value for each sublayer of a block." + " Some blocks are left out." * (stride > 1)
    return Table(title, ["Block", "Gradient norm", "Stream size", "Branch / skip"], rows, note)


def _wirings(sublayers: Sequence[Sublayer]) -> list[Wiring]:
    alike: dict[tuple[str, ...], list[list[Sublayer]]] = {}
    for _, group in itertools.groupby((s for s in sublayers if s.residual), lambda s: s.block):
        block = list(group)
        alike.setdefault(tuple(each.formula for each in block), []).append(block)
    wirings = []
    for formulas, blocks in alike.items():
        numbers = [block[0].block for block in blocks]
        wirings.append(
            Wiring(
                title=", ".join(dict.fromkeys(each.placement for each in blocks[0])),
                blocks=f"block{'s' * (len(numbers) > 1)} {_blocks(numbers)}",
                formula="\n".join(formulas),
                stretches=tuple(each.residual for each in blocks[0] if each.residual),
            )
        )
    return (
        wirings if len(wirings) <= _MOST_DIAGRAMS else [*wirings[: _MOST_DIAGRAMS - 1], wirings[-1]]
    )


def _profile(reading: Reading, name: str) -> Figure:
    title, unit, how_to_read, _ = _MEASURES[name]
    measured = [each for each in reading.sublayers if getattr(each, name) is not None]
    kinds = dict.fromkeys(each.kind for each in measured)
    lines = [
        Line(kind, PALETTE[i % len(PALETTE)], DASHES[i % len(DASHES)])
        for i, kind in enumerate(kinds)
    ]
    rows = [
        {"series": s.kind, "stack": s.stack, "block": s.block, "module": s.module}
        | {"value": short(getattr(s, name))}
        for s in measured
    ]
    y, tips = quantity("value", unit), tooltip(module="module", block="block", value=unit)
    panel = {"height": 220, **line_layers(lines, rows, block_axis(), y, tips, "stack", dots=True)}
    return Figure(
        name.replace("_", "-"), f"{title} ({reading.weights} weights)", how_to_read, [panel], lines
    )
