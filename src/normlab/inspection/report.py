"""An inspected model as a result: its sentences, tables and figures, and how two differ."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from normlab.core.errors import DamagedFileError, InputError
from normlab.core.paths import command_line
from normlab.core.records import Issue
from normlab.core.store.files import read_document, write_document
from normlab.core.store.folder import Store
from normlab.core.text import count, listing, number
from normlab.core.wiring import Wiring
from normlab.inspection.records import Analysis, Family, Inspection, NormKind, Sublayer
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
from normlab.reporting.finding import Answer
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
_MEANINGS = {
    "pre": "a norm opens each branch, and the main road is clear",
    "post": "the norms sit on the main road, after each sum",
    "sandwich": "a norm opens each branch and another closes it",
    "branch-post": "a norm closes each branch, and the main road is clear",
    "parallel": "attention and the MLP run side by side behind a norm",
    "none": "the blocks have no norms",
}
_NORMS = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm", "other": "other or unrecognised"}
_COMPARED = ("placement", "norm", "qk_norm", "embedding_norm", "final_norm")
_MOST_DIFFERENCES = 6
_NO_FAULT = "No known wiring fault was found."


@dataclass(frozen=True, repr=False, kw_only=True)
class InspectResult(Result):
    target: str
    command: str
    finding: str
    faults: list[str]  # the codes of the findings that are faults
    placement: Family
    norm: NormKind  # `layernorm`, `rmsnorm`, `none`, or `other`, as for BatchNorm or several kinds
    qk_norm: bool  # queries and keys are both normalized, in some attention
    embedding_norm: bool  # a norm comes before the first block
    # every stack that ends a residual path has one; null if it cannot be seen
    final_norm: bool | None
    # each with its `stack`, `block`, `kind`, `placement`, `formula`, `module`, `source`, scales,
    # `gradient`, `stream` and `branch_to_skip`, and whether it is `counted`
    sublayers: list[dict[str, Any]]
    # each with its `code`, `message`, `remedy` and `fault`. These are no faults: `unknown` (the two
    # experiments disagree), `no-gradient`, `zero-gradient`, `not-recognised` and `no-residual-path`
    findings: list[dict[str, Any]]
    mode: str  # `real`; or `meta` or `shrunken` for a config of over 250 million parameters
    weights: str  # `fresh`, `trained` or `unknown`, by whether the norms' gains are still uniform
    parameters: int
    unread_share: float  # of the weights, which these inputs did not use
    notes: list[str]
    mismatches: list[str]  # what `--expect`, `--against` and `--strict` found


def inspect_result(inspection: Inspection) -> InspectResult:
    target, analysis, mismatches = inspection.target, inspection.reading, inspection.mismatches
    faults = [_worded(issue) for issue in analysis.findings if issue.fault]
    alert = Answer(f"{count(len(faults), 'fault')} found.", faults) if faults else None
    described = _describe(analysis)
    checks = [*inspection.matches, *(f"Mismatch: {mismatch}." for mismatch in mismatches)]
    finding = Answer(described.headline, [*described.details, *checks])
    notes = [
        f"{_MODES[analysis.mode]} The model has {analysis.parameters:,} parameters.",
        *analysis.notes,
    ]
    tables = [_sublayer_table(analysis.sublayers)] if analysis.sublayers else []
    if any(each.stream is not None for each in analysis.sublayers):
        tables.append(_measurement_table(analysis))
    fields: dict[str, Any] = asdict(analysis) | {"notes": list(notes), "mismatches": mismatches}
    for sublayer in fields["sublayers"]:
        del sublayer["residual"], sublayer["structure"]
    title = f"Where the norms sit in {target}"
    return InspectResult(
        _summary=Summary(title, finding, tables, notes, inspection.command, alert=alert),
        target=target,
        command=command_line(inspection.command),
        finding=" ".join([str(finding), *faults]),
        faults=analysis.faults,
        **fields,
    )


def save_inspection(store: Store, inspection: Inspection) -> InspectResult:
    result, analysis = inspect_result(inspection), inspection.reading
    wirings = _wirings(analysis.sublayers)
    figures = [wiring_figure(wirings)] if wirings else []
    for name in _MEASURES:
        if any(getattr(each, name) is not None for each in analysis.sublayers):
            figures.append(_profile(analysis, name))
    write_document(store.inspection_path, inspection.model_dump(mode="json"))
    return write_report(store, result, figures, result._summary.notes.append)


def stored_inspection(store: Store) -> Inspection:
    try:
        return Inspection.model_validate(read_document(store.inspection_path))
    except DamagedFileError as error:
        raise InputError(f"{error}. Run `normlab inspect` again.") from error


def _blocks(numbers: Sequence[int]) -> str:
    """Block numbers as ranges, such as "1-3, 7"."""
    distinct = sorted(set(filter(None, numbers)))
    consecutive = itertools.groupby(enumerate(distinct), lambda pair: pair[1] - pair[0])
    runs = [[n for _, n in run] for _, run in consecutive]
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(texts if len(texts) <= 4 else [*texts[:3], "...", texts[-1]])


def _sublayer_table(sublayers: Sequence[Sublayer]) -> Table:
    """One row for the sublayers that are written alike, in the order of their first appearance."""
    alike: dict[tuple[object, ...], list[Sublayer]] = {}
    for each in sublayers:
        key = (each.formula, _module_pattern(each.module), each.source, each.qk_norm, each.remark)
        alike.setdefault(key, []).append(each)
    rows = []
    for first, *others in alike.values():
        is_repeated = any(other.module != first.module for other in others)
        module = _module_pattern(first.module) if is_repeated else first.module
        remarks = ["with QK-norm"] * first.qk_norm + [first.remark] * bool(first.remark)
        blocks = _blocks([each.block for each in (first, *others)])
        where = f"{module}\n{first.source}".strip()
        rows.append([blocks, "\n".join([first.formula, *remarks]), first.placement, where])
    unusual = frozenset(i for i, (s, *_) in enumerate(alike.values()) if s.placement == "unknown")
    headers = ["Blocks", "Formula", "Placement", "Module, and the line of its sum"]
    return Table("Sublayers", headers, rows, alarming=unusual)


def _by_block(sublayers: Sequence[Sublayer]) -> list[list[Sublayer]]:
    return [list(group) for _, group in itertools.groupby(sublayers, lambda each: each.block)]


def _measurement_table(analysis: Analysis) -> Table:
    blocks = [block for block in _by_block(analysis.sublayers) if block[0].block]
    stride = -(-len(blocks) // _MOST_BLOCKS_LISTED)
    rows = [
        [
            str(block[0].block),
            *(", ".join(number(getattr(each, name)) for each in block) for name in _MEASURES),
        ]
        for block in blocks
        if (block[0].block - 1) % stride == 0 or block is blocks[-1]
    ]
    title = f"Measurements ({analysis.weights} weights)"
    note = "One value for each sublayer of a block." + " Some blocks are left out." * (stride > 1)
    return Table(title, ["Block", "Gradient norm", "Stream size", "Branch / skip"], rows, note)


def _wirings(sublayers: Sequence[Sublayer]) -> list[Wiring]:
    alike: dict[tuple[str, ...], list[list[Sublayer]]] = {}
    for block in _by_block([each for each in sublayers if each.residual]):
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
    return [*wirings[:-1][: _MOST_DIAGRAMS - 1], *wirings[-1:]]  # the last is always drawn


def _profile(analysis: Analysis, name: str) -> Figure:
    title, unit, how_to_read, _ = _MEASURES[name]
    measured = [each for each in analysis.sublayers if getattr(each, name) is not None]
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
        name.replace("_", "-"), f"{title} ({analysis.weights} weights)", how_to_read, [panel], lines
    )


def _describe(analysis: Analysis) -> Answer:
    families = Counter(each.placement for each in analysis.sublayers if each.counted)
    shares = listing([f"{amount} {family}" for family, amount in families.most_common()])
    meaning = _MEANINGS.get(analysis.placement, f"of its sublayers, {shares}")
    remarks = [_worded(issue) for issue in analysis.findings if not issue.fault]
    if not analysis.sublayers:
        return Answer("Placement: unknown. No residual path was found.", remarks)
    answers = {True: "yes", False: "no", None: "unknown"}
    facts = (
        f"Norm: {_NORMS.get(analysis.norm, 'none')}. Embedding norm: "
        f"{answers[analysis.embedding_norm]}. QK-norm: {answers[analysis.qk_norm]}. Final norm: "
        f"{answers[analysis.final_norm]}."
    )
    headline = f"Placement: {analysis.placement} ({meaning})."
    if analysis.unread_share > 0.05:
        headline += (
            f" These inputs left {analysis.unread_share:.0%} of the weights unused and unread."
        )
    verdict = f"Faults: {', '.join(analysis.faults)}." if analysis.faults else _NO_FAULT
    if not analysis.faults and any(issue.code == "unknown" for issue in analysis.findings):
        verdict = "No wiring fault was confirmed."
    return Answer(headline, [facts, *remarks, verdict])


def _module_pattern(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path, count=1)


def differences(ours: Analysis, theirs: Analysis) -> list[str]:
    """How two models differ in structure. Widths, names and weights do not count."""
    found = [
        f"{name} is {getattr(ours, name)} here and {getattr(theirs, name)} there"
        for name in _COMPARED
        if getattr(ours, name) != getattr(theirs, name)
    ]
    if not found and "unknown" in (ours.placement, theirs.placement):
        found.append("neither model could be read in full, so a match cannot be confirmed")
    if len(ours.sublayers) != len(theirs.sublayers):
        found.append(
            f"{count(len(ours.sublayers), 'sublayer')} here and {len(theirs.sublayers)} there"
        )
    unlike: dict[tuple[str, str], int] = {}
    for place, pair in enumerate(zip(ours.sublayers, theirs.sublayers, strict=False), start=1):
        here, there = (each.structure + " with QK-norm" * each.qk_norm for each in pair)
        if here != there:
            unlike.setdefault((here, there), place)
    found += [
        f"sublayer {n} is {here} here and {there} there" for (here, there), n in unlike.items()
    ][:_MOST_DIFFERENCES]
    leaks = ["norm-mixes-positions" in {issue.code for issue in r.findings} for r in (ours, theirs)]
    if leaks[0] != leaks[1]:
        found.append(f"a norm mixes positions {'here' if leaks[0] else 'there'} only")
    return found


def _worded(issue: Issue) -> str:
    return f"{issue.code}: {issue.message} {issue.remedy}"
