"""The answer of `why`, in plain sentences."""

import math
from collections.abc import Sequence

from normlab.core.labels import cell_label, change_label
from normlab.core.text import count, listing, sentence
from normlab.reporting.cells import CellRuns
from normlab.reporting.finding import (
    HIGHER_RATES,
    LOWER_RATES,
    Finding,
    caveats,
    fate,
    scaled_rates,
    so_far,
)
from normlab.studies.why.verdict import SMALLEST_PENALTY, Candidate, Explanation, WhyRecord

_NAMES = {
    "train.warmup": "warmup",
    "train.clip": "clipping",
    "train.weight_decay": "weight decay",
    "train.z_loss": "z-loss",
    "model.dropout": "dropout",
}


def why_finding(plan: WhyRecord, explanation: Explanation, cells: Sequence[CellRuns]) -> Finding:
    if plan.explained is None and not all(cell.runs for cell in cells):
        return Finding(f"The penalty of removing {plan.step} has not been measured in full yet.")
    return so_far(_finding(plan, explanation), cells)


def _finding(plan: WhyRecord, explanation: Explanation) -> Finding:
    step, penalty = _NAMES.get(plan.step, plan.step), explanation.penalty
    off, on = explanation.without_step, explanation.with_step
    if not (penalty and off.loss and on.loss):
        return Finding(f"The penalty of removing {step} has not been measured yet.")
    details = [
        f"Without {step}, {on.measure} is {off.loss.value_text} against {on.loss.value_text}: "
        f"{penalty} as high."
    ]
    if len(plan.recipes) > 1:
        recipe = cell_label({key: value for key, value in on.factors.items() if key != plan.step})
        details.append(
            f"This is about {recipe}, the one of the study's {len(plan.recipes)} combinations "
            "that has most to gain from the step."
        )
    scope = caveats([off, on])
    screened = [each for each in explanation.candidates if each.effects.gap]
    if not screened:
        return _without_candidates(step, explanation, details + scope)
    confirmed = [each for each in explanation.candidates if each.confirmed]
    if not confirmed:
        best = listing([_quoted(each) for each in screened[:3]])
        return Finding(f"Screening is not confirmation, but it puts {best} first.", details)
    details += _verdicts(confirmed) + _passed_over(plan, explanation)
    return Finding(_answer(step, explanation, confirmed), details + scope)


def _without_candidates(step: str, explanation: Explanation, details: list[str]) -> Finding:
    recipe = explanation.with_step
    if explanation.penalty_verdict == "present":
        return Finding(f"Removing {step} has a penalty. No change has been tried yet.", details)
    if explanation.penalty_verdict == "fails-either-way":
        headline = (
            f"The recipe fails with {step} and without it, so there is no penalty to explain. "
            "Try a lower rate, or more steps."
        )
        return Finding(headline, details, scaled_rates(recipe, LOWER_RATES))
    headline = (
        f"Removing {step} has no penalty here (under {math.exp(SMALLEST_PENALTY) - 1:.0%}), so "
        "there is nothing to explain. It may matter at a higher rate."
        if explanation.penalty_verdict == "absent"
        else f"No penalty for removing {step} could be told from chance, so nothing is explained. "
        "Try more seeds, or a higher rate."
    )
    return Finding(headline, details, scaled_rates(recipe, HIGHER_RATES[1:]))


def _quoted(candidate: Candidate) -> str:
    return f"“{change_label(candidate.change)}”"


def _named(candidates: list[Candidate], verdict: str) -> list[str]:
    return [_quoted(c) for c in candidates if c.effects.verdict == verdict]


def _answer(step: str, explanation: Explanation, confirmed: list[Candidate]) -> str:
    if replacing := _named(confirmed, "replaces"):
        each = "each make" if len(replacing) > 1 else "makes"
        return f"In this recipe, {listing(replacing)} {each} {step} unnecessary."
    if reducing := _named(confirmed, "reduces"):
        each = "each reduce" if len(reducing) > 1 else "reduces"
        return f"Nothing was shown to replace {step}, but {listing(reducing)} {each} the need."
    if explanation.penalty_verdict != "present":
        return f"The penalty of removing {step} was not confirmed on fresh seeds: inconclusive."
    best = confirmed[0]
    if best.effects.verdict == "inconclusive" and best.removed is not None:
        return (
            f"Inconclusive with these seeds. The best change, {_quoted(best)}, "
            f"removed {best.removed:.0%} of the penalty on average: add seeds to tell."
        )
    tried = count(len(explanation.candidates), "change")
    return f"Of the {tried} tried, none was shown to replace {step} or to reduce the need for it."


def _verdicts(confirmed: list[Candidate]) -> list[str]:
    meanings = {
        "reduces": "reduces the penalty, but was not shown to replace the step",
        "no-effect": "no effect on the penalty",
        "harms": "makes the recipe worse",
        "inconclusive": "inconclusive with these seeds",
    }
    unreliable = [c for c in confirmed if not (c.without_step.trains or c.without_step.fails)]
    return [
        sentence(f"{meaning}: {listing(names)}.")
        for verdict, meaning in meanings.items()
        if (names := _named(confirmed, verdict))
    ] + [f"Without the step, {_quoted(c)} {fate(c.without_step)}." for c in unreliable]


def _passed_over(plan: WhyRecord, explanation: Explanation) -> list[str]:
    """When many changes screen as well as the step, noise picks the few that are confirmed."""
    chosen = [each.change for each in plan.candidates if each.with_step is not None]
    names = [
        _quoted(c)
        for c in explanation.candidates
        if c.change not in chosen and c.effects.gap and c.effects.gap.mean < explanation.margin
    ]
    if not names:
        return []
    return [
        f"About as good as the step in one run, but not tried on fresh seeds: {listing(names)}. "
        "To confirm a change, list it in the study's why.candidates."
    ]
