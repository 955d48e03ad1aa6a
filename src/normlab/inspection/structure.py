"""A model's reading in a sentence, with its repeats folded, and set against another's."""

import re
from collections import Counter
from collections.abc import Sequence

from normlab.core.records import Issue
from normlab.core.text import count, listing
from normlab.inspection.records import Reading, Sublayer
from normlab.reporting.finding import Finding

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


def describe(reading: Reading) -> Finding:
    families = Counter(each.placement for each in reading.sublayers if each.counted)
    shares = listing([f"{number} {family}" for family, number in families.most_common()])
    meaning = _MEANINGS.get(reading.placement, f"of its sublayers, {shares}")
    remarks = [_worded(issue) for issue in reading.findings if not issue.fault]
    if not reading.sublayers:
        return Finding("Placement: unknown. No residual path was found.", remarks)
    answers = {True: "yes", False: "no", None: "unknown"}
    facts = (
        f"Norm: {_NORMS.get(reading.norm, 'none')}. Embedding norm: "
        f"{answers[reading.embedding_norm]}. QK-norm: {answers[reading.qk_norm]}. Final norm: "
        f"{answers[reading.final_norm]}."
    )
    headline = f"Placement: {reading.placement} ({meaning})."
    if reading.unread_share > 0.05:
        headline += (
            f" These inputs left {reading.unread_share:.0%} of the weights unused and unread."
        )
    verdict = f"Faults: {', '.join(reading.faults)}." if reading.faults else _NO_FAULT
    return Finding(headline, [facts, *remarks, verdict])


def alert(reading: Reading) -> Finding | None:
    faults = [_worded(issue) for issue in reading.findings if issue.fault]
    return Finding(f"{count(len(faults), 'fault')} found.", faults) if faults else None


def folded(sublayers: Sequence[Sublayer]) -> list[list[Sublayer]]:
    """Sublayers that are written alike in one stack, in the order of their first appearance."""
    groups: dict[tuple[object, ...], list[Sublayer]] = {}
    for each in sublayers:
        key = (each.formula, module_pattern(each.module), each.source, each.qk_norm, each.remark)
        groups.setdefault(key, []).append(each)
    return list(groups.values())


def module_pattern(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path, count=1)


def differences(ours: Reading, theirs: Reading) -> list[str]:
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
    for number, pair in enumerate(zip(ours.sublayers, theirs.sublayers, strict=False), start=1):
        here, there = (each.structure + " with QK-norm" * each.qk_norm for each in pair)
        if here != there:
            unlike.setdefault((here, there), number)
    found += [
        f"sublayer {n} is {here} here and {there} there" for (here, there), n in unlike.items()
    ][:_MOST_DIFFERENCES]
    leaks = ["norm-mixes-positions" in {issue.code for issue in r.findings} for r in (ours, theirs)]
    if leaks[0] != leaks[1]:
        found.append(f"a norm mixes positions {'here' if leaks[0] else 'there'} only")
    return found


def _worded(issue: Issue) -> str:
    return f"{issue.code}: {issue.message} {issue.remedy}"
