"""The answer, table and charts of a check of a command."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal

from normlab.core.paths import command_line
from normlab.core.readings import ProbeRecord, Start
from normlab.core.store.folder import PAGE, Store
from normlab.core.text import count, duration, listing, number, percent, rate_text, sentence
from normlab.reporting.figure import (
    BLUE,
    DASHES,
    GREEN,
    GREY,
    PALETTE,
    VERMILION,
    Figure,
    Line,
    Spec,
    layer,
    log_axis,
    quantity,
    short,
    tooltip,
)
from normlab.reporting.files import write_report
from normlab.reporting.finding import GO_ON, Answer
from normlab.reporting.line_layout import line_layers
from normlab.reporting.results import Result
from normlab.reporting.summary import Summary, Table
from normlab.studies.script.verdict import ScriptRecord, ScriptVerdict, late_loss

_FIGURES = [f"figures/{name}.{kind}" for name in ("rates", "loss") for kind in ("svg", "png")]
OUTPUTS = [PAGE, "results.json", *_FIGURES]
_POINTS_A_CURVE = 50


@dataclass(frozen=True, repr=False, kw_only=True)
class ScriptResult(Result):
    verdict: Literal["settled", "inconclusive"] = "inconclusive"
    finding: str
    start: Start = "unclear"  # of the script as written
    own_rate: float | None = None  # its peak; every rate here is that of the group with the highest
    highest_safe_rate: float | None = None  # two thirds of the highest that learned
    recommended_rate: float | None = None
    recommended_warmup: int | None = None  # which the highest safe rate needs too
    steps_trained: int = 0
    probes: list[dict[str, Any]]
    findings: list[dict[str, Any]]  # of the judge, on the script as written
    holds_for: dict[str, Any]
    out_of_time: bool
    command: str


def save_script_check(
    store: Store, record: ScriptRecord, warn: Callable[[str], None]
) -> ScriptResult:
    verdict = ScriptVerdict(record) if record.probes else None
    budget = f"the budget of {duration(60 * record.minutes)} ended"
    answer = Answer(f"inconclusive: {budget} within the first probe. --minutes gives it longer.")
    fields: dict[str, Any] = {"probes": [], "findings": [], "holds_for": {}}
    tables, figures = [], []
    if verdict:
        answer, fields = _answer(verdict, budget), _fields(verdict)
        tables, figures = [_table(verdict)], [*filter(None, [_by_rate(verdict), _curves(verdict)])]
    summary = Summary("Which rate and warmup does it need?", answer, tables, [], record.command)
    result = ScriptResult(
        _summary=replace(summary, is_alarming=fields.get("start") == "collapses"),
        finding=str(answer),
        out_of_time=record.out_of_time,
        command=command_line(record.command),
        **fields,
    )
    return write_report(store, result, figures, warn)


def _is_settled(verdict: ScriptVerdict) -> bool:
    record = verdict.record
    if not record.search:
        return verdict.start != "unclear"
    if record.quick:
        return bool(verdict.highest_safe_rate) and record.is_over
    return verdict.recommended_rate is not None


def _fields(verdict: ScriptVerdict) -> dict[str, Any]:
    first, safe = verdict.first, verdict.highest_safe_rate
    probes = [
        {"rate": probe.peak, "start": start, "steps": probe.steps, "gain": probe.gain}
        | {"loss": loss if math.isfinite(loss := late_loss(probe)) else None}
        for probe, start in _in_order(verdict)
    ]
    facts = {name: getattr(first, name) for name in ("model", "parameters", "optimizers", "clips")}
    return {
        "verdict": "settled" if _is_settled(verdict) else "inconclusive",
        "start": verdict.start,
        "own_rate": first.own_peak or None,
        "highest_safe_rate": safe,
        "recommended_rate": verdict.recommended_rate,
        "recommended_warmup": verdict.warmup if safe else None,
        "steps_trained": verdict.spent,
        "probes": probes,
        "findings": first.findings,
        "holds_for": facts | {"run_steps": verdict.run_steps, "probe_steps": verdict.probe_steps},
    }


def _in_order(verdict: ScriptVerdict) -> list[tuple[ProbeRecord, Start]]:
    """The script as written, the short probes by rate, and any longer one."""
    first, *scaled = verdict.record.probes
    by_rate = sorted((p for p in scaled if p is not verdict.longer), key=lambda p: p.peak or 0)
    judged = zip(by_rate, (each.start for each in verdict.tried), strict=True)
    longer = [(verdict.longer, verdict.longer.start)] if verdict.longer else []
    return [(first, first.start), *judged, *longer]


def _answer(verdict: ScriptVerdict, budget: str) -> Answer:
    record, safe, rate = verdict.record, verdict.highest_safe_rate, verdict.recommended_rate
    warmup, written = f"a warmup of {verdict.warmup:,} steps", _as_written(verdict)
    edge = ""
    if safe:
        above = [each.rate for each in verdict.tried if each.rate > (verdict.highest or 0)]
        seen = f"one at {rate_text(above[0])} did not" if above else "no higher one was tried"
        evidence = f"a probe at {rate_text(verdict.highest or 0)} learned, and {seen}"
        if proven := verdict.proven_by_longer:
            evidence = f"a longer probe at {rate_text(proven)} learned, where short ones did not"
        with_warmup = f"with {'that warmup' if rate else warmup}"
        edge = f"The highest safe rate, {with_warmup}, is {rate_text(safe)}: {evidence}."
    if not _is_settled(verdict) and (record.search or verdict.fault or not record.is_over):
        headline, details = f"inconclusive: {_why_open(verdict, budget)}", [written, edge]
    elif rate:
        headline, details = f"Use a peak rate of {rate_text(rate)}, with {warmup}.", [written, edge]
    else:
        headline, details = written, [edge]
    return Answer(headline, [*filter(None, [*details, *_scope(verdict)])])


def _why_open(verdict: ScriptVerdict, budget: str) -> str:
    if fault := verdict.fault:
        return f"no rate can mend {fault['code']}. {fault['message']} {fault['remedy']}"
    if not verdict.record.is_over:
        cause = budget if verdict.record.out_of_time else "the check stopped"
        return f"{cause} before the probes settled it. {GO_ON}"
    if not verdict.tried:
        return f"its rate is zero, or its {count(verdict.probe_steps, 'step')} are too few to say."
    rates = [rate_text(each.rate) for each in verdict.tried]
    longer = f"--steps {4 * max(verdict.run_steps or 0, 8 * verdict.probe_steps)} gives longer ones"
    if not verdict.best:
        return f"no probe from {rates[0]} to {rates[-1]} learned in its few steps. {longer}."
    return (
        f"the best probe, at {rate_text(verdict.best.rate)}, has no worse one on each side, and "
        "more would cost over one run. Set that rate in the script, and check it again."
    )


def _as_written(verdict: ScriptVerdict) -> str:
    first = verdict.first
    opening, steps = f"As written, with a peak of {rate_text(first.own_peak)},", first.steps
    if verdict.start == "collapses":
        cause = next((f" {each['message']}" for each in first.findings), "")
        return f"{opening} it fails within {count(steps, 'step')}.{cause}"
    if verdict.start == "learns":
        return f"{opening} it starts to learn within {count(steps, 'step')}."
    if first.start == "learns":
        return f"{opening} it starts to learn, but no probe shows a margin over that rate."
    rising = first.own_rates[1] < 0.9 * first.own_peak
    warming = f", when its warmup has come to {rate_text(first.own_rates[1])}" * rising
    return f"{opening} it has neither failed nor learned by step {steps:,}{warming}."


def _scope(verdict: ScriptVerdict) -> Iterator[str]:
    first, run = verdict.first, verdict.run_steps
    if first.start != "collapses":
        yield from (f"{f['message']} {f['remedy']}" for f in first.findings if f != verdict.fault)
        if first.gain is None:
            yield "Its gain cannot be measured, so a falling loss is taken for learning."
    if crashed := [p.peak for p in verdict.record.probes if p.peak and not p.is_over]:
        yield (
            f"The command crashed at {listing([*map(rate_text, crashed)])}, which counts as a "
            "failure of the rate. If the cause was another, the safe rate may be higher."
        )
    start = "the checkpoint that it resumed from" if first.is_resumed else "its own first weights"
    yield (
        f"This holds for {first.model or 'the model'} with {count(first.parameters, 'weight')}, "
        f"{listing(first.optimizers)}, {'its' if first.clips else 'no'} gradient clipping, its "
        f"batches and {start}, in a run of {f'{run:,} steps' if run else 'unknown length'} whose "
        "rate decays. A rate is that of the highest group: multiply any other by as much."
    )
    if not verdict.record.run_steps and not first.has_ended:
        yield "--steps N gives the run's length, if that is not right."
    yield (
        f"The probes took {count(verdict.spent, 'step')} in all. They see the training loss, and "
        "neither overfitting nor a failure late in a long run."
    )


def _label(probe: ProbeRecord, verdict: ScriptVerdict) -> str:
    if probe.peak is None:
        return "as written"
    return rate_text(probe.peak) + ", longer" * (probe is verdict.longer)


def _table(verdict: ScriptVerdict) -> Table:
    probes = _in_order(verdict)
    rows = [
        [
            sentence(_label(probe, verdict)),
            "learns far less" if start != probe.start else start,
            f"{probe.steps:,}",
            number(loss) if math.isfinite(loss := late_loss(probe)) else "n/a",
            "n/a" if probe.gain is None else percent(max(0.0, probe.gain)),
        ]
        for probe, start in probes
    ]
    note = (
        f"A probe is a run in small: it warms up for half of its {verdict.probe_steps:,} steps, "
        "and decays. The loss is that of its last quarter, and the gain is that from the input."
    )
    failed = frozenset(index for index, (_, start) in enumerate(probes) if start == "collapses")
    return Table(
        "The probes", ["Peak rate", "Outcome", "Steps", "Loss", "Gain"], rows, note, failed
    )


def _top(verdict: ScriptVerdict) -> float:
    """The top of the loss axis, so that a probe that diverged flattens no other."""
    losses = [loss for probe in verdict.record.probes for loss in probe.losses[:1] if loss]
    return max(losses, default=1.0)


def _by_rate(verdict: ScriptVerdict) -> Figure | None:
    if not verdict.tried:
        return None
    known = [each.loss for each in verdict.tried if math.isfinite(each.loss)]
    top = max(_top(verdict), min(known, default=0.0))
    probes = [(each.rate, each.loss, each.start) for each in verdict.tried]
    if longer := verdict.longer:
        probes.append((longer.peak or 0.0, late_loss(longer), longer.start))
    rows = [
        {
            "rate": rate,
            "loss": short(min(loss, top)),
            "outcome": start.replace("collapses", "fails"),
        }
        for rate, loss, start in probes
    ]
    named = {"recommended": verdict.recommended_rate, "as written": verdict.first.own_peak}
    marks = [{"rate": rate, "name": name} for name, rate in named.items() if rate]
    log = {"type": "log", "nice": False, "padding": 40}
    x = quantity("rate", "peak learning rate", scale=log, axis=log_axis())
    y = quantity("loss", "loss", scale={"zero": False})
    inks = {"learns": BLUE, "unclear": GREY, "fails": VERMILION}
    scale = {"domain": [*inks], "range": [*inks.values()]}
    colour = {"field": "outcome", "type": "nominal", "title": None, "scale": scale, "legend": {}}
    tips = tooltip(rate="rate", loss="loss", outcome="outcome")
    dots = layer("circle", {"x": x, "y": y, "color": colour, "tooltip": tips}, size=110, opacity=1)
    line = layer("line", {"x": x, "y": y}, color=GREY)
    layers = [line | {"data": {"values": rows[: len(verdict.tried)]}}]
    layers.append(dots | {"data": {"values": rows}})
    for index, mark in enumerate(marks):
        ink = GREEN if mark["name"] == "recommended" else GREY
        rule = layer("rule", {"x": x}, color=ink, strokeDash=[4, 3])
        text = layer("text", {"x": x, "text": {"field": "name"}}, y=8 + 16 * index, color=ink)
        layers += [{"data": {"values": [mark]}, **each} for each in (rule, text)]
    reading = (
        "Each dot is a probe; lower is better. One that ends over the first loss is drawn there."
    )
    reading += " The dot beside the line is the longer probe." * bool(longer)
    lines = [Line(name, ink, DASHES[0]) for name, ink in inks.items()]
    panel = {"height": 260, "layer": layers}
    return Figure("rates", "The loss at each rate", reading, [panel], lines)


def _curves(verdict: ScriptVerdict) -> Figure | None:
    probes, rows = [probe for probe, _ in _in_order(verdict)], list[Spec]()
    span = math.ceil(verdict.probe_steps / _POINTS_A_CURVE)
    for probe in probes:
        for start in range(0, len(probe.losses), span):
            if known := [loss for loss in probe.losses[start : start + span] if loss is not None]:
                step = min(start + span, len(probe.losses))
                rows.append(
                    {"series": _label(probe, verdict), "step": step, "loss": short(fmean(known))}
                )
    if not rows:
        return None
    looks = ((ink, dash) for dash in DASHES for ink in PALETTE)
    looks_in_order = itertools.chain([(GREY, DASHES[2])], looks)
    lines = [
        Line(_label(probe, verdict), *look)
        for probe, look in zip(probes, looks_in_order, strict=False)
    ]
    low, top = min(row["loss"] for row in rows), _top(verdict)
    y = quantity("loss", "loss", scale={"domain": [low, top + (top - low) / 5], "nice": False})
    tips = tooltip(series="peak rate", step="step", loss="loss")
    panel = line_layers(lines, rows, quantity("step", "step"), y, tips, "series") | {"height": 300}
    reading = "Each line is a probe's training loss, smoothed. One that fails is ended early."
    return Figure("loss", "The probes' losses", reading, [panel], lines)
