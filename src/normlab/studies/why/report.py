"""The result of a `why` study: its answer in plain sentences, its table and its figures."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from normlab.core.labels import cell_label, value_label
from normlab.core.paths import command_line
from normlab.core.records import StudyRecord, Value, perplexity
from normlab.core.spec import WARMUP
from normlab.core.text import count, listing
from normlab.reporting.cells import LEVEL, CellRuns
from normlab.reporting.diagram import wiring_figure
from normlab.reporting.figure import (
    BLUE,
    GREY,
    Figure,
    category,
    layer,
    log_axis,
    quantity,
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
from normlab.reporting.tables import cell_table, table_of
from normlab.studies.design.files import toml_value
from normlab.studies.why.verdict import Candidate, Explanation, WhyRecord

_MEANINGS = {
    "reduces": "Reduces the penalty, but was not shown to replace the step",
    "no-effect": "No effect on the penalty",
    "harms": "Makes the recipe worse",
    "inconclusive": "Inconclusive with these seeds, so add more",
}


@dataclass(frozen=True, repr=False, kw_only=True)
class WhyResult(StudyResult):
    step: str
    on: Value
    off: Value
    recipe: dict[str, Value]  # the combination of the varied keys that is explained
    # an estimate, and a `verdict`: `present`, `absent`, `fails-either-way` or `inconclusive`
    penalty: dict[str, Any] | None
    margin: float  # the ratio that counts as no difference
    fresh_seeds: list[int]
    # best first: `change`, `verdict`, `confirmed`, the share of the penalty `removed`, and the
    # estimates `gap`, `remaining_penalty` and `perplexity`
    candidates: list[dict[str, Any]]
    settings: dict[str, Value] | None  # the best change, to paste


def why_report(
    study: StudyRecord, cells: Sequence[CellRuns], notes: list[str]
) -> tuple[WhyResult, list[Figure]]:
    plan = WhyRecord.model_validate(study.experiment[1])
    explanation = Explanation(plan, cells)
    finding = so_far(why_finding(plan, explanation, cells), cells)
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
        candidates=[
            {
                "change": each.change,
                "verdict": each.effects.verdict,
                "confirmed": each.with_step is not None,
                "removed": each.removed,
                "gap": exponentiated(each.effects.gap),
                "remaining_penalty": exponentiated(each.effects.remaining_penalty),
                "perplexity": exponentiated(each.without_step.loss),
            }
            for each in explanation.candidates
        ],
        settings=paste,
    )
    diagram = [wiring_figure(study.wirings)] if study.wirings else []
    return result, _figures(plan, explanation) + diagram


def _figures(plan: WhyRecord, explanation: Explanation) -> list[Figure]:
    is_screened = any(each.effects.gap for each in explanation.candidates)
    figures = [_ranking_figure(explanation)] if is_screened else []
    recipes = {"original": (explanation.without_step, explanation.with_step)}
    for each in explanation.confirmed:
        assert each.with_step
        recipes[each.label] = each.without_step, each.with_step
    drawn = [
        cell.relabelled({"": name, plan.step: cell.factors[plan.step]})
        for name, arms in recipes.items()
        for cell in arms
        if cell.scores
    ]
    return [*figures, loss_figure(drawn, compared=plan.step)] if drawn else figures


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


def _ranking_table(plan: WhyRecord, explanation: Explanation) -> Table:
    measure = explanation.with_step.measure.capitalize()
    rows = [
        {
            "Change": each.label,
            "Verdict": each.effects.verdict if each.with_step else "screened only",
            "Removed": "n/a" if each.removed is None else f"{round(100 * each.removed)}%",
            measure: each.without_step.loss_text,
            "Gap": gap.text if (gap := each.effects.gap) else "not run",
            "Penalty left": left.text if (left := each.effects.remaining_penalty) else "not run",
        }
        for each in explanation.candidates
    ]
    note = (
        f"{measure} is the changed recipe's, without the step. Gap is that over the original's "
        "with the step; penalty left is that over its own with the step. A change replaces the "
        f"step if both are surely under {math.exp(explanation.margin):.3g}. Screened rows had one "
        f"run. The {LEVEL:.0%} intervals hold together, and come from "
        f"up to {count(len(plan.fresh_seeds), 'fresh seed')}."
    )
    return table_of("Changes, best first", rows, note)


def _ranking_figure(explanation: Explanation) -> Figure:
    rows: list[dict[str, Any]] = [
        {"change": each.label, "verdict": each.effects.verdict, "interval": gap.interval_text}
        | {"gap": perplexity(gap.mean), "low": perplexity(gap.low), "high": perplexity(gap.high)}
        | {"fill": BLUE if each.with_step else "white"}
        for each in explanation.candidates
        if (gap := each.effects.gap)
    ]
    penalty = math.exp(explanation.penalty.mean) if explanation.penalty else 1.0
    ends = [1.0, penalty, *(row["gap"] for row in rows)]
    scale: dict[str, Any] = {"type": "log", "domain": [min(ends) / 1.35, max(ends) * 1.35]}
    scale |= {"nice": False, "clamp": True}
    axis = log_axis(grid=False)
    x = quantity("gap", f"{explanation.with_step.measure} ratio", scale=scale, axis=axis)
    marks = [{"gap": 1, "name": "with the step"}, {"gap": penalty, "name": "without it"}]
    dashes = layer("rule", color=GREY, strokeDash=[4, 3])
    names = layer("text", {"text": {"field": "name"}}, y=-8, color=GREY, fontSize=12)
    references = {"data": {"values": marks}, "encoding": {"x": x}, "layer": [dashes, names]}
    span = {"x": x | {"field": "low"}, "x2": {"field": "high"}}
    interval = layer("rule", span, strokeWidth=3, stroke=BLUE)
    interval["transform"] = [{"filter": {"field": "low", "valid": True}}]
    point = layer("point", {"x": x}, size=70, opacity=1, fill={"expr": "datum.fill"}, stroke=BLUE)
    order = {"domain": [row["change"] for row in rows]}
    y = category("change", None, scale=order, axis={"grid": True, "labelLimit": 170})
    encoding = {"y": y, "tooltip": tooltip(change="change", verdict="verdict", interval="gap")}
    candidates = {"data": {"values": rows}, "encoding": encoding, "layer": [interval, point]}
    caption = (
        "Each row is one change, run without the step, over the original with it. On the "
        "right-hand line it has done nothing; on the left-hand line it is as good as the step. "
        "Filled points were confirmed on fresh seeds, and hollow ones screened with one run."
    )
    panel = {"height": 26 * len(rows), "layer": [references, candidates]}
    return Figure("ranking", "How much of the penalty each change removes", caption, [panel])


def why_finding(plan: WhyRecord, explanation: Explanation, cells: Sequence[CellRuns]) -> Answer:
    step, penalty = "warmup" if plan.step == WARMUP else plan.step, explanation.penalty
    off, on = explanation.without_step, explanation.with_step
    if not penalty or (plan.explained is None and not all(cell.runs for cell in cells)):
        return Answer(f"The penalty of removing {step} has not been measured in full yet.")
    losses = f"{on.measure} is {off.loss_text} against {on.loss_text}"
    details = [f"Without {step}, {losses}: {penalty} as high."]
    if len(plan.recipes) > 1:
        recipe = cell_label({key: value for key, value in on.factors.items() if key != plan.step})
        details.append(f"This is about {recipe}, which has most to gain from the step.")
    details += caveats([off, on])
    if explanation.confirmed:
        details[1:1] = _verdicts(plan, explanation)
        return Answer(_headline(step, explanation), details)
    if best := _names([each for each in explanation.candidates if each.effects.gap][:3]):
        return Answer(f"Screening is not confirmation, but it puts {best} first.", details)
    headline, factors = {
        "present": ("has a penalty. No change has been tried yet.", ()),
        "fails-either-way": ("makes no difference: the recipe fails with it too.", LOWER_RATES),
        "absent": ("has no penalty here. It may matter at a higher rate.", HIGHER_RATES[1:]),
        "inconclusive": ("has no penalty beyond chance. Try more seeds.", HIGHER_RATES[1:]),
    }[explanation.penalty_verdict]
    return Answer(f"Removing {step} {headline}", details, scaled_rates(on, factors))


def _names(candidates: Iterable[Candidate], verdict: str = "") -> str:
    return listing([f"“{c.label}”" for c in candidates if verdict in ("", c.effects.verdict)])


def _headline(step: str, explanation: Explanation) -> str:
    if names := _names(explanation.confirmed, "replaces"):
        verb = "each make" if names.count("“") > 1 else "makes"
        return f"In this recipe, {names} {verb} {step} unnecessary."
    if names := _names(explanation.confirmed, "reduces"):
        return f"Nothing was shown to replace {step}, but the need for it is less with {names}."
    if explanation.penalty_verdict != "present":
        return f"The penalty of removing {step} was not confirmed on fresh seeds: inconclusive."
    tried = count(len(explanation.candidates), "change")
    return f"Of the {tried} tried, none was shown to replace {step} or to reduce the need for it."


def _verdicts(plan: WhyRecord, explanation: Explanation) -> Iterator[str]:
    for verdict, meaning in _MEANINGS.items():
        if names := _names(explanation.confirmed, verdict):
            yield f"{meaning}: {names}."
    for each in explanation.confirmed:
        if not (each.without_step.trains or each.without_step.fails):
            yield f"Without the step, “{each.label}” {fate(each.without_step)}."
    chosen = [each.change for each in plan.candidates if each.with_step is not None]
    others = [each for each in explanation.candidates if each.change not in chosen]
    if good := [c for c in others if c.effects.gap and c.effects.gap.mean < explanation.margin]:
        yield (
            f"About as good as the step in one run, but not tried on fresh seeds: {_names(good)}. "
            "To confirm a change, list it in the study's why.candidates."
        )
