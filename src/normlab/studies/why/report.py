"""The result of a `why` study: its answer in plain sentences, its table and its figures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from normlab.core.labels import cell_label, change_label, value_label
from normlab.core.paths import command_line
from normlab.core.records import StudyRecord, Value, perplexity
from normlab.core.text import count, listing, sentence
from normlab.reporting.cells import LEVEL, CellRuns
from normlab.reporting.diagram import wiring_figure
from normlab.reporting.figure import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    VERMILION,
    Figure,
    Spec,
    category,
    layer,
    quantity,
    short,
    tooltip,
)
from normlab.reporting.finding import (
    HIGHER_RATES,
    LOWER_RATES,
    Answer,
    caveats,
    fate,
    scaled_rates,
    so_far,
)
from normlab.reporting.lines import loss_figure
from normlab.reporting.results import StudyResult, exponentiated, study_result
from normlab.reporting.summary import Summary, Table
from normlab.reporting.tables import cell_table
from normlab.studies.design.files import toml_value
from normlab.studies.why.verdict import SMALLEST_PENALTY, Candidate, Explanation, WhyRecord, explain

_COLOURS = {"replaces": GREEN, "reduces": BLUE, "harms": VERMILION, "no-effect": ORANGE}
_NAMES = {
    "train.warmup": "warmup",
    "train.clip": "clipping",
    "train.weight_decay": "weight decay",
    "train.z_loss": "z-loss",
    "model.dropout": "dropout",
}


@dataclass(frozen=True, repr=False, kw_only=True)
class WhyResult(StudyResult):
    step: str
    on: Value
    off: Value
    recipe: dict[str, Value]
    penalty: dict[str, Any] | None
    margin: float
    fresh_seeds: list[int]
    candidates: list[dict[str, Any]]
    settings: dict[str, Value] | None  # to paste


def why_report(
    study: StudyRecord, cells: Sequence[CellRuns], notes: list[str]
) -> tuple[WhyResult, list[Figure]]:
    plan = WhyRecord.model_validate(study.experiment[1])
    explanation = explain(plan, cells)
    finding = why_finding(plan, explanation, cells)
    paste = _settings_to_paste(plan, explanation)
    recipes = [cells[index] for pair in plan.recipes for index in pair]
    tables = [_ranking_table(plan, explanation)] if explanation.candidates else []
    tables.append(replace(cell_table(recipes), title="The recipe, without and with the step"))
    title, text = f"What is {plan.step} compensating for?", _paste_text(paste) if paste else ""
    summary = Summary(title, finding, tables, notes, study.command, study.toml, text)
    penalty = exponentiated(explanation.penalty)
    result = WhyResult(
        **vars(study_result(study, cells, summary)),
        step=plan.step,
        on=plan.on,
        off=plan.off,
        recipe={k: v for k, v in explanation.with_step.factors.items() if k != plan.step},
        penalty={**penalty, "verdict": explanation.penalty_verdict} if penalty else None,
        margin=math.exp(explanation.margin),
        fresh_seeds=plan.fresh_seeds,
        candidates=[_candidate_fields(candidate) for candidate in explanation.candidates],
        settings=paste,
    )
    diagram = [wiring_figure(study.wirings)] if study.wirings else []
    return result, _figures(plan, explanation) + diagram


def _figures(plan: WhyRecord, explanation: Explanation) -> list[Figure]:
    ranked = [candidate for candidate in explanation.candidates if candidate.effects.gap]
    figures = [_ranking_figure(explanation, ranked)] if ranked else []
    recipes = {"original": (explanation.without_step, explanation.with_step)} | {
        change_label(each.change): (each.without_step, each.with_step)
        for each in ranked
        if each.with_step
    }
    drawn = [
        cell.relabelled(factors)
        for name, arms in recipes.items()
        for cell in arms
        if cell.scores and (factors := {"": name, plan.step: cell.factors[plan.step]})
    ]
    if drawn:
        figures.append(loss_figure(drawn, compared=plan.step))
    return figures


def _settings_to_paste(plan: WhyRecord, explanation: Explanation) -> dict[str, Value] | None:
    best = next(iter(explanation.candidates), None)
    if best is None or best.effects.verdict not in ("replaces", "reduces"):
        return None
    step = plan.off if best.effects.verdict == "replaces" else plan.on
    return best.without_step.factors | {plan.step: step}


def _paste_text(settings: Mapping[str, Value]) -> str:
    sections: dict[str, list[str]] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, [f"[{section}]"]).append(f"{name} = {toml_value(value)}")
    flags = [word for k, v in settings.items() for word in ("--set", f"{k}={value_label(v)}")]
    lines = [line for section in sections.values() for line in section]
    return "\n".join([*lines, f"# or: {command_line(flags)}"])


def _candidate_fields(candidate: Candidate) -> dict[str, Any]:
    return {
        "change": candidate.change,
        "verdict": candidate.effects.verdict,
        "confirmed": candidate.confirmed,
        "removed": candidate.removed,
        "gap": exponentiated(candidate.effects.gap),
        "remaining_penalty": exponentiated(candidate.effects.remaining_penalty),
        "perplexity": exponentiated(candidate.without_step.loss),
    }


def _verdict_text(candidate: Candidate) -> str:
    return candidate.effects.verdict if candidate.confirmed else "screened only"


def _ranking_table(plan: WhyRecord, explanation: Explanation) -> Table:
    rows = [
        [
            change_label(each.change),
            _verdict_text(each),
            "n/a" if each.removed is None else f"{round(100 * each.removed)}%",
            each.without_step.loss_text if each.without_step.loss else each.without_step.outcome,
            *(
                f"{ratio.value_text} ({ratio.interval_text})" if ratio else "not run"
                for ratio in (each.effects.gap, each.effects.remaining_penalty)
            ),
        ]
        for each in explanation.candidates
    ]
    confirmed = sum(each.with_step is not None for each in plan.candidates)
    measure = explanation.with_step.measure.capitalize()
    note = (
        f"{measure} is the changed recipe's, without the step. Gap is that over the original's "
        "with the step; penalty left is that over its own with the step. A change replaces the "
        f"step if both are surely under {math.exp(explanation.margin):.3g}. Screened rows had one "
        "run, and have no interval and no verdict."
    )
    if confirmed:
        note += (
            f" The {LEVEL:.0%} intervals come from {count(len(plan.fresh_seeds), 'fresh seed')}, "
            f"and allow for {count(confirmed, 'candidate')}."
        )
    headers = ["Change", "Verdict", "Removed", measure, "Gap", "Penalty left"]
    return Table("Changes, best first", headers, rows, note)


def _ranking_figure(explanation: Explanation, ranked: Sequence[Candidate]) -> Figure:
    rows: list[Spec] = []
    for each in ranked:
        gap = each.effects.gap
        assert gap
        rows.append(
            {
                "change": change_label(each.change),
                "verdict": _verdict_text(each),
                "gap": short(perplexity(gap.mean)),
                "low": short(perplexity(gap.low)),
                "high": short(perplexity(gap.high)),
                "interval": gap.interval_text,
                "colour": _COLOURS.get(each.effects.verdict, GREY),
                "fill": _COLOURS.get(each.effects.verdict, GREY) if each.confirmed else "white",
            }
        )
    penalty = math.exp(explanation.penalty.mean) if explanation.penalty else 1.0
    ends = [1.0, penalty, *(row["gap"] for row in rows)]
    domain = [min(ends) / 1.35, max(ends) * 1.35]
    scale = {"type": "log", "domain": domain, "nice": False, "clamp": True}
    title = f"{explanation.with_step.measure} ratio"
    axis = {"format": "~g", "labelOverlap": True, "grid": False}
    marks = [{"gap": 1, "name": "with the step"}, {"gap": short(penalty), "name": "without it"}]
    colour: Spec = {"stroke": {"expr": "datum.colour"}}
    x = quantity("gap", title, scale=scale, axis=axis)
    order = {"domain": [row["change"] for row in rows]}
    dashes = layer("rule", color=GREY, strokeDash=[4, 3])
    names = layer("text", {"text": {"field": "name"}}, y=-8, color=GREY, fontSize=12)
    references = {"data": {"values": marks}, "encoding": {"x": x}, "layer": [dashes, names]}
    span = {"x": x | {"field": "low"}, "x2": {"field": "high"}}
    interval = layer("rule", span, strokeWidth=3, **colour)
    interval["transform"] = [{"filter": {"field": "low", "valid": True}}]
    point = layer("point", {"x": x}, size=70, opacity=1, fill={"expr": "datum.fill"}, **colour)
    y = category("change", None, scale=order, axis={"grid": True, "labelLimit": 170})
    tips = tooltip(change="change", verdict="verdict", gap="gap", interval="interval")
    encoding = {"y": y, "tooltip": tips}
    candidates = {"data": {"values": rows}, "encoding": encoding, "layer": [interval, point]}
    reading = (
        "Each row is one change, run without the step, over the original with it. On the "
        "right-hand line it has done nothing; on the left-hand line it is as good as the step. "
        "Filled points were confirmed on fresh seeds, and have their interval. Hollow ones were "
        "screened with one run, and have none."
    )
    panel = {"height": 26 * len(rows), "layer": [references, candidates]}
    return Figure("ranking", "How much of the penalty each change removes", reading, [panel])


def why_finding(plan: WhyRecord, explanation: Explanation, cells: Sequence[CellRuns]) -> Answer:
    if plan.explained is None and not all(cell.runs for cell in cells):
        return Answer(f"The penalty of removing {plan.step} has not been measured in full yet.")
    return so_far(_finding(plan, explanation), cells)


def _finding(plan: WhyRecord, explanation: Explanation) -> Answer:
    step, penalty = _NAMES.get(plan.step, plan.step), explanation.penalty
    off, on = explanation.without_step, explanation.with_step
    if not penalty:
        return Answer(f"The penalty of removing {step} has not been measured yet.")
    details = [
        f"Without {step}, {on.measure} is {off.loss_text} against {on.loss_text}: "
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
        return Answer(f"Screening is not confirmation, but it puts {best} first.", details)
    details += _verdicts(confirmed) + _passed_over(plan, explanation)
    return Answer(_answer(step, explanation, confirmed), details + scope)


def _without_candidates(step: str, explanation: Explanation, details: list[str]) -> Answer:
    recipe = explanation.with_step
    if explanation.penalty_verdict == "present":
        return Answer(f"Removing {step} has a penalty. No change has been tried yet.", details)
    if explanation.penalty_verdict == "fails-either-way":
        headline = (
            f"The recipe fails with {step} and without it, so there is no penalty to explain. "
            "Try a lower rate, or more steps."
        )
        return Answer(headline, details, scaled_rates(recipe, LOWER_RATES))
    headline = (
        f"Removing {step} has no penalty here (under {math.exp(SMALLEST_PENALTY) - 1:.0%}), so "
        "there is nothing to explain. It may matter at a higher rate."
        if explanation.penalty_verdict == "absent"
        else f"No penalty for removing {step} could be told from chance, so nothing is explained. "
        "Try more seeds, or a higher rate."
    )
    return Answer(headline, details, scaled_rates(recipe, HIGHER_RATES[1:]))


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
    """Name the changes that screened as well as the step, and by chance were not confirmed."""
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
