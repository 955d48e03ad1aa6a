"""The charts of a watched run."""

from normlab.live.records import WatchRecord
from normlab.reporting.figure import (
    DASHES,
    GREY,
    PALETTE,
    Figure,
    Line,
    Spec,
    layer,
    quantity,
    short,
    tooltip,
)
from normlab.reporting.heatmaps import heatmap
from normlab.reporting.line_layout import early_step_axis, line_layers
from normlab.reporting.measures import CAPTIONS

Series = dict[str, list[float | None]]  # by label, with a value for each reading


def watch_figures(record: WatchRecord) -> list[Figure]:
    readings = record.readings
    signals: Series = {"at the head": [reading.head for reading in readings]}
    for end in record.stack_ends[-3:]:
        signals[f"after block {end}"] = [r.signal[end - 1] if r.signal else None for r in readings]
    log_scale = {"scale": {"type": "log"}, "axis": {"format": "~e", "tickCount": 8}}
    rates = {"domainMax": 1.1 * max((each.rate or 0 for each in readings), default=0) or 1}
    lines = [
        _over_steps(
            record,
            Figure(
                "head-signal",
                "The signal that reaches the output",
                "The share that depends on the input, on a logarithmic scale. A dip that comes "
                "back is harmless. Early steps are stretched, and a dashed line marks a finding.",
            ),
            signals,
            quantity("value", "signal", **log_scale),
        ),
        _over_steps(
            record,
            Figure(
                "loss",
                "The training loss",
                "What the script passed to backward(), averaged between readings. It falls at "
                "first even in a doomed run, which learns how common each answer is.",
            ),
            {"loss": [reading.loss for reading in readings]},
            quantity("value", "loss", scale={"zero": False}),
        ),
        _over_steps(
            record,
            Figure("schedule", "The learning rate", "As really applied, in the highest group."),
            {"rate": [reading.rate for reading in readings]},
            quantity("value", "learning rate", axis={"tickCount": 4, "format": "~g"}, scale=rates),
        ),
    ]
    maps = [heatmap(measure, {"": readings}) for measure in CAPTIONS if measure != "likeness"]
    return [figure for figure in (lines[0], maps[0], *lines[1:], *maps[1:]) if figure]


def _over_steps(record: WatchRecord, figure: Figure, series: Series, y: Spec) -> Figure | None:
    rows = [
        {"series": label, "step": reading.step, "value": short(value)}
        for label, values in series.items()
        for reading, value in zip(record.readings, values, strict=True)
        if value is not None
    ]
    if not rows:
        return None
    lines = [Line(*look) for look in zip(series, PALETTE, DASHES, strict=False)]
    x = early_step_axis(record.steps)
    curves = line_layers(lines, rows, x, y, tooltip(step="step", value=y["title"]), "series")
    marks = [{"step": alarm.step, "code": alarm.code} for alarm in record.findings]
    encoding = {"x": x, "tooltip": tooltip(code="finding", step="step")}
    rules = layer("rule", encoding, color=GREY, strokeDash=[4, 3], clip=True)
    panel = {"height": 220, "layer": [{"data": {"values": marks}, **rules}, curves]}
    return Figure(figure.name, figure.title, figure.reading, [panel], lines)
