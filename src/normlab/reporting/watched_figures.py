"""The charts of watched runs."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from normlab.core.readings import Reading, Rescue, WatchRecord
from normlab.reporting.figure import (
    DASHES,
    GREEN,
    GREY,
    PALETTE,
    Figure,
    Line,
    Spec,
    layer,
    log_axis,
    quantity,
    short,
    tooltip,
)
from normlab.reporting.heatmaps import heatmap
from normlab.reporting.line_layout import early_step_axis, line_layers
from normlab.reporting.measures import CAPTIONS

Measure = Callable[[Reading], float | None]
_LOG = {"scale": {"type": "log"}, "axis": log_axis(tickCount=6)}
_EARLY_STEPS = 256
_MOST_STACKS = 3


class Chart(NamedTuple):
    figure: Figure
    y: Spec
    measures: Callable[[WatchRecord], dict[str, Measure]]  # by label; the first is the main one


def _ratios(record: WatchRecord) -> dict[str, Measure]:
    def ratio(start: int, end: int) -> Measure:
        def of(reading: Reading) -> float | None:
            norms = [*filter(None, reading.gradient[start:end])]
            return norms[-1] / norms[0] if len(norms) > 1 else None

        return of

    stacks = [*itertools.pairwise([0, *record.stack_ends])][::-1][:_MOST_STACKS]
    return {f"block {end} over block {start + 1}": ratio(start, end) for start, end in stacks}


def _signals(record: WatchRecord) -> dict[str, Measure]:
    def after(end: int) -> Measure:
        return lambda reading: reading.signal[end - 1] if reading.signal else None

    blocks = {f"after block {end}": after(end) for end in record.stack_ends[-_MOST_STACKS:]}
    return {"at the head": lambda reading: reading.head, **blocks}


def _rates(record: WatchRecord) -> dict[str, Measure]:
    def scripts(reading: Reading) -> float | None:
        return reading.rate / reading.share if reading.rate is not None and reading.share else None

    rates: dict[str, Measure] = {"as applied": lambda r: r.rate if r.share else None}
    is_lowered = any(reading.share < 1 for reading in record.readings)
    return rates | ({"as the script set it": scripts} if is_lowered else {})


_CHARTS = [
    Chart(
        Figure(
            "loss",
            "The training loss",
            "What the script passed to backward(), between one reading and the next. It falls at "
            "first even in a doomed run, which learns how common each answer is. A dashed line "
            "marks a finding, and a green one a rescue. Steps that it undid are shaded.",
        ),
        quantity("value", "loss", scale={"zero": False}),
        lambda _: {"mean": lambda r: r.loss, "highest": lambda r: r.highest_loss},
    ),
    Chart(
        Figure(
            "gain",
            "The gain from the input",
            "How much better the predictions fit their own labels than other examples' labels. A "
            "model that ignores its input stays at 0, whatever its loss.",
        ),
        quantity("value", "gain", scale={"domain": [-0.1, 1], "clamp": True}, axis={"format": "%"}),
        lambda _: {"gain": lambda reading: reading.gain},
    ),
    Chart(
        Figure(
            "gradient-ratio",
            "The last block's gradient over the first's",
            "Near 1, the gradient reaches every block. Over 1,000, it is lost on its way back, as "
            "the input is on its way forward.",
        ),
        quantity("value", "ratio", **_LOG),
        _ratios,
    ),
    Chart(
        Figure(
            "head-signal",
            "The signal that reaches the output",
            "The share that depends on the input. A sound model has 0.01 to 1, and a dip that "
            "comes back is harmless.",
        ),
        quantity("value", "signal", **_LOG),
        _signals,
    ),
    Chart(
        Figure("schedule", "The learning rate", "In the highest group."),
        quantity("value", "learning rate", axis={"tickCount": 4, "format": "~g"}),
        _rates,
    ),
]


def watch_figures(record: WatchRecord) -> list[Figure]:
    lines = [
        _drawn(chart, {label: (record, of) for label, of in chart.measures(record).items()})
        for chart in _CHARTS
    ]
    maps = [heatmap(name, {"": record.readings}) for name in CAPTIONS if name != "likeness"]
    return [*filter(None, [*lines, *maps])]


def compared_figures(records: Mapping[str, WatchRecord]) -> list[Figure]:
    """A line for each run, of each chart's main measure."""
    figures = []
    for chart in _CHARTS:
        mains = {n: (own, [*chart.measures(own).values()][:1]) for n, own in records.items()}
        series = {label: (record, main[0]) for label, (record, main) in mains.items() if main}
        figures.append(_drawn(chart, series, [*records]))
    return [*filter(None, figures)]


def _drawn(
    chart: Chart, series: Mapping[str, tuple[WatchRecord, Measure]], order: Sequence[str] = ()
) -> Figure | None:
    """`order` gives a label the same look in every chart."""
    rows: list[Spec] = [
        {"series": label, "step": reading.step, "value": short(value)}
        for label, (record, of) in series.items()
        for reading in record.readings
        if (value := of(reading)) is not None
    ]
    if not rows:
        return None
    shown = {row["series"] for row in rows}
    looks = zip(order or series, itertools.cycle(PALETTE), itertools.cycle([*DASHES, [9, 3, 2, 3]]))
    lines = [Line(*look) for look in looks if look[0] in shown]
    records = [record for record, _ in series.values()]
    marks = {(each.step, each.code) for record in records for each in record.findings}
    x, y = _step_axis(max(r.steps for r in records), [step for step, _ in marks]), chart.y
    values = sorted(row["value"] for row in rows)
    if chart.figure.name == "loss" and values[-1] > 30 * values[0] > 0:
        y = y | _LOG
    elif chart.figure.name == "schedule":  # a constant rate would lie on the edge
        y = y | {"scale": {"domainMax": 1.1 * values[-1] or 1}}
        y = y | _LOG if len(lines) > 1 and not order and values[0] > 0 else y
    curves = line_layers(lines, rows, x, y, tooltip(step="step", value=y["title"]), "series")
    encoding = {"x": x, "tooltip": tooltip(code="finding", step="step")}
    rules = layer("rule", encoding, color=GREY, strokeDash=[4, 3], clip=True)
    found = [{"step": step, "code": code} for step, code in sorted(marks)]
    behind = [*_rescue_layers([] if order else records[0].rescues, x)]
    panel = {"height": 220, "layer": [*behind, {"data": {"values": found}, **rules}, curves]}
    return replace(chart.figure, panels=[panel], lines=lines)


def _rescue_layers(rescues: Sequence[Rescue], x: Spec) -> Iterator[Spec]:
    rows = [
        {"step": each.step, "from": each.back_to, "rescue": f"{each.action}, for {each.cause}"}
        for each in rescues
        if each.action != "give-up"
    ]
    tips = {"x": x, "tooltip": tooltip(rescue="rescue", step="step")}
    if undone := [row for row in rows if row["from"] is not None]:
        band = layer("rect", tips | {"x2": {"field": "from"}}, color=GREY, opacity=0.15, clip=True)
        yield {"data": {"values": undone}, **band}
    if rows:
        yield {"data": {"values": rows}, **layer("rule", tips, color=GREEN, strokeWidth=2)}


def _step_axis(last: int, findings: Sequence[int]) -> Spec:
    """Early steps are stretched where they tell the story."""
    if max(findings, default=last) <= _EARLY_STEPS:
        return early_step_axis(last)
    return quantity("step", "step", scale={"domain": [0, last], "nice": False})
