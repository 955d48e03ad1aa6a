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

Values = dict[str, float | None]  # by the label of their line
_LOG = {"scale": {"type": "log"}, "axis": log_axis(tickCount=6)}
_EARLY_STEPS = 256
_MOST_STACKS = 3


class _Chart(NamedTuple):
    figure: Figure
    y: Spec
    values: Callable[[WatchRecord, Reading], Values]  # a comparison of runs draws only the first


def _losses(_: WatchRecord, reading: Reading) -> Values:
    return {"mean": reading.loss, "highest": reading.highest_loss}


def _ratios(record: WatchRecord, reading: Reading) -> Values:
    ratios: Values = {}
    for start, end in [*itertools.pairwise([0, *record.stack_ends])][::-1][:_MOST_STACKS]:
        norms = [*filter(None, reading.gradient[start:end])]
        ratios[f"block {end} over block {start + 1}"] = norms[-1] / norms[0] if norms[1:] else None
    return ratios


def _signals(record: WatchRecord, reading: Reading) -> Values:
    ends, signal = record.stack_ends[-_MOST_STACKS:], reading.signal
    blocks = {f"after block {end}": signal[end - 1] if signal else None for end in ends}
    return {"at the head": reading.head} | blocks


def _rates(record: WatchRecord, reading: Reading) -> Values:
    applied = reading.rate if reading.share else None
    scripts = None if applied is None else applied / reading.share
    is_lowered = any(each.share < 1 for each in record.readings)
    return {"as applied": applied, "as the script set it": scripts if is_lowered else None}


_CHARTS = [
    _Chart(
        Figure(
            "loss",
            "The training loss",
            "What the script passed to backward(), between one reading and the next. It falls at "
            "first even in a doomed run, which learns how common each answer is. A dashed line "
            "marks a finding, and a green one a rescue. Steps that it undid are shaded.",
        ),
        quantity("value", "loss", scale={"zero": False}),
        _losses,
    ),
    _Chart(
        Figure(
            "gain",
            "The gain from the input",
            "How much better the predictions fit their own labels than other examples' labels. A "
            "model that ignores its input stays at 0, whatever its loss.",
        ),
        quantity("value", "gain", scale={"domain": [-0.1, 1], "clamp": True}, axis={"format": "%"}),
        lambda _, reading: {"gain": reading.gain},
    ),
    _Chart(
        Figure(
            "gradient-ratio",
            "The last block's gradient over the first's",
            "Near 1, the gradient reaches every block. Over 1,000, it is lost on its way back, as "
            "the input is on its way forward.",
        ),
        quantity("value", "ratio", **_LOG),
        _ratios,
    ),
    _Chart(
        Figure(
            "head-signal",
            "The signal that reaches the output",
            "The share that depends on the input. A sound model has 0.01 to 1, and a dip that "
            "comes back is harmless.",
        ),
        quantity("value", "signal", **_LOG),
        _signals,
    ),
    _Chart(
        Figure("schedule", "The learning rate", "In the highest group."),
        quantity("value", "learning rate", axis={"tickCount": 4, "format": "~g"}),
        _rates,
    ),
]


def watch_figures(record: WatchRecord) -> list[Figure]:
    lines = [_drawn(chart, _series(chart, record), [record], record.rescues) for chart in _CHARTS]
    maps = [heatmap(name, {"": record.readings}) for name in CAPTIONS if name != "likeness"]
    return [*filter(None, [*lines, *maps])]


def compared_figures(records: Mapping[str, WatchRecord]) -> list[Figure]:
    """The line charts, with one line for each run."""
    figures = []
    for chart in _CHARTS:
        firsts = {n: next(iter(_series(chart, own).values()), []) for n, own in records.items()}
        figures.append(_drawn(chart, firsts, [*records.values()]))
    return [*filter(None, figures)]


def _series(chart: _Chart, record: WatchRecord) -> dict[str, list[Spec]]:
    """The points of each line. A line that has none is kept, so that no other takes its colour."""
    series: dict[str, list[Spec]] = {}
    for reading in record.readings:
        for label, value in chart.values(record, reading).items():
            points = series.setdefault(label, [])
            points += [] if value is None else [{"step": reading.step, "value": short(value)}]
    return series


def _drawn(
    chart: _Chart,
    series: Mapping[str, list[Spec]],
    records: Sequence[WatchRecord],
    rescues: Sequence[Rescue] = (),
) -> Figure | None:
    rows: list[Spec] = [{"series": label} | point for label in series for point in series[label]]
    if not rows:
        return None
    looks = zip(series, itertools.cycle(PALETTE), itertools.cycle([*DASHES, [9, 3, 2, 3]]))
    lines = [Line(label, colour, dash) for label, colour, dash in looks if series[label]]
    marks = {(each.step, each.code) for record in records for each in record.findings}
    x, y = _step_axis(max(r.steps for r in records), [step for step, _ in marks]), chart.y
    values = sorted(row["value"] for row in rows)
    if chart.figure.name == "loss" and values[-1] > 30 * values[0] > 0:
        y = y | _LOG
    elif chart.figure.name == "schedule":  # a constant rate would lie on the edge
        y = y | {"scale": {"domainMax": 1.1 * values[-1] or 1}}
        y = y | _LOG if len(lines) > 1 and len(records) == 1 and values[0] > 0 else y
    curves = line_layers(lines, rows, x, y, tooltip(step="step", value=y["title"]), "series")
    encoding = {"x": x, "tooltip": tooltip(code="finding", step="step")}
    rules = layer("rule", encoding, color=GREY, strokeDash=[4, 3], clip=True)
    found = {"values": [{"step": step, "code": code} for step, code in sorted(marks)]}
    panel = {"height": 220, "layer": [*_rescue_layers(rescues, x), {"data": found} | rules, curves]}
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
