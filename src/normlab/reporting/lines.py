"""Line charts: loss and learning rate over steps, and measurements over blocks at init."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from normlab.analysis.cells import CellRuns, grouped, varied_keys
from normlab.analysis.labels import cell_label
from normlab.records import CurvePoint, RunRecord, Snapshot, Value
from normlab.reporting.figure import (
    DASHES,
    GREY,
    PALETTE,
    Figure,
    Line,
    Spec,
    block_axis,
    layer,
    quantity,
    short,
    tooltip,
)
from normlab.reporting.measures import CAPTIONS
from normlab.spec import PLACEMENT, TARGET, WARMUP

MOST_PANELS = 12
_MOST_SEEDS, _MOST_SKETCHES = 5, 8
_HOVER_ONLY = {"size": 160, "opacity": 0, "aria": False}
_POINTS_A_CURVE = 70
_MOST_POINTS = 12_000  # in one figure, so that the page stays small


@dataclass(frozen=True)
class _Style:
    """Which varied key gets colour, and which gets dashes: the same in all of a study's charts."""

    colour_key: str | None
    dash_key: str | None
    levels: dict[str, list[Value | None]]

    @classmethod
    def of(cls, cells: Sequence[CellRuns], keys: Sequence[str]) -> "_Style":
        levels = {key: list(dict.fromkeys(cell.factors.get(key) for cell in cells)) for key in keys}
        dashed = WARMUP in keys and len(keys) > 1 and len(levels[WARMUP]) <= len(DASHES)
        dash_key = WARMUP if dashed else None
        # A panel has one set of baselines, so the data never varies within one.
        colourable = (
            key
            for key in sorted(keys, key=lambda key: key != PLACEMENT)
            if key != dash_key
            and len(levels[key]) <= len(PALETTE)
            and not _sets_baselines(key, cells)
        )
        return cls(next(colourable, None), dash_key, levels)


@dataclass(frozen=True)
class _Layout:
    """Which cells share a panel, and the line of each."""

    panels: dict[str, list[tuple[Line, CellRuns]]]
    lines: list[Line]
    remark: str

    @classmethod
    def of(
        cls, cells: Sequence[CellRuns], keys: Sequence[str], style: _Style, first_colour: int = 0
    ) -> "_Layout":
        """`keys` are those that tell these cells apart."""
        styled = [key for key in (style.colour_key, style.dash_key) if key in keys and key]

        def line(cell: CellRuns) -> Line:
            colour, dash = (
                style.levels[key].index(cell.factors.get(key)) if key in styled and key else 0
                for key in (style.colour_key, style.dash_key)
            )
            label = cell_label(
                cell.factors_among(k if k in cell.factors else TARGET for k in styled)
            )
            is_coloured = style.colour_key in (*keys, None)
            return Line(
                label, PALETTE[first_colour + colour] if is_coloured else GREY, DASHES[dash]
            )

        panels: dict[str, list[tuple[Line, CellRuns]]] = {}
        for cell in cells:
            rest = cell.factors_among(key for key in keys if key not in styled)
            panels.setdefault(cell_label(rest) if rest else "", []).append((line(cell), cell))
        remark = f" Shown: the first {MOST_PANELS} of {len(panels)} panels."
        shown = dict(list(panels.items())[:MOST_PANELS])
        lines = {each.label: each for panel in shown.values() for each, _ in panel}
        return cls(shown, list(lines.values()), remark * (len(panels) > MOST_PANELS))

    def layers(self, rows: list[Spec], x: Spec, y: Spec, tips: list[Spec]) -> Spec:
        return line_layers(
            self.lines, rows, x, y, tooltip(series="cell", seed="seed") + tips, "seed"
        )

    def height(self, tall: int) -> int:
        return tall if len(self.panels) == 1 else 200


def _sets_baselines(key: str, cells: Sequence[CellRuns]) -> bool:
    is_of_the_task = key in ("model.target", "model.task") and len({c.basis for c in cells}) > 1
    return key.startswith("data.") or is_of_the_task


def line_layers(
    lines: Sequence[Line],
    rows: list[Spec],
    x: Spec,
    y: Spec,
    tips: list[Spec],
    split: str,
    dots: bool = False,
) -> Spec:
    """A line for each series and each value of `split`, with a tooltip at every point."""
    domain = [line.label for line in lines]
    legend = {"symbolType": "stroke", "symbolSize": 500, "symbolOpacity": 1, "columns": 4}
    series = {"field": "series", "type": "nominal", "title": None, "legend": legend}
    colour = series | {"scale": {"domain": domain, "range": [line.colour for line in lines]}}
    dash = series | {"scale": {"domain": domain, "range": [line.dash for line in lines]}}
    points: Spec = {"size": 40, "opacity": 1} if dots else _HOVER_ONLY
    strokes = {"strokeDash": dash, "detail": {"field": split}}
    curves = layer("line", strokes, strokeWidth=1.8, opacity=0.85, clip=True)
    both = [curves, layer("circle", {"tooltip": tips}, clip=not dots, **points)]
    return {"data": {"values": rows}, "encoding": {"x": x, "y": y, "color": colour}, "layer": both}


def loss_figure(
    cells: Sequence[CellRuns], compared: str | None = None, first_colour: int = 0
) -> Figure:
    """With `compared`, that key alone varies within a panel."""
    keys = varied_keys(cells)
    layout = _Layout.of(
        cells, keys, _Style.of(cells, [compared] if compared else keys), first_colour
    )
    shown = [cell for panel in layout.panels.values() for _, cell in panel]
    curves = [run.curve for cell in shown for run in _shown_runs(cell)]
    points = min(_POINTS_A_CURVE, _MOST_POINTS // len(curves))
    y = _loss_axis(shown, [loss for curve in curves for *_, loss in _smoothed(curve, points)])
    panels = []
    for title, members in layout.panels.items():
        rows = [
            {"series": line.label, "seed": run.seed, "step": step, "loss": short(loss)}
            | {"steps": f"{first} to {step}" if first < step else str(step)}
            for line, cell in members
            for run in _shown_runs(cell)
            for first, step, loss in _smoothed(run.curve, points)
        ]
        curves_layer = layout.layers(
            rows, _step_axis(), y, tooltip(steps="steps", loss="mean loss")
        )
        layers = [_baselines(members[0][1], y), curves_layer]
        panels.append({"title": title, "height": layout.height(360), "layer": layers})
    reading = (
        "The grey lines are what simple guesses reach: uniform takes all tokens as equally likely, "
        "unigram knows how common each is, and bigram looks one token back. A curve that settles "
        "on the unigram line has collapsed: it ignores its input."
        if any(cell.data for cell in shown)
        else "The grey line is the validation loss before any update."
    )
    reading = f"Each line is one seed's training loss, smoothed; lower is better. {reading}"
    return Figure("loss", "Loss during training", reading + layout.remark, panels, layout.lines)


def loss_sketches(cells: Sequence[CellRuns]) -> dict[str, list[float]]:
    """Each cell's first curve in a few points, if they are few and can share a scale."""
    if len(cells) > _MOST_SKETCHES or len({cell.basis for cell in cells}) > 1:
        return {}
    return {c.label: [loss for *_, loss in _smoothed(c.runs[0].curve, 40)] for c in cells}


def schedule_figure(cells: Sequence[CellRuns]) -> Figure:
    shaping = (WARMUP, "train.lr", "train.schedule", "train.steps", "train.decay_to")
    keys = [key for key in varied_keys(cells) if key in shaping]
    others = [key for key in varied_keys(cells) if key not in keys]
    longest = [
        max(group, key=lambda cell: max(len(run.curve) for run in cell.runs))
        for group in grouped(cells, across=others).values()
    ]
    layout = _Layout.of(longest, keys, _Style.of(cells, varied_keys(cells)))
    scale = {"domain": [0, max(cell.spec.train.lr for cell in cells)], "nice": True}
    panels = []
    for title, members in layout.panels.items():
        rows = [
            {"series": line.label, "seed": "any", "step": point.step, "rate": short(point.rate)}
            for line, cell in members
            for point in max((run.curve for run in cell.runs), key=len)
        ]
        y = quantity("rate", "learning rate", axis={"tickCount": 4}, scale=scale)
        layers = layout.layers(rows, _step_axis(), y, tooltip(step="step", rate="rate"))
        panels.append({"title": title, "height": 140, **layers})
    reading = (
        "The rate that each update used. Warmup is the ramp at the left; without it, the very "
        "first update is at full rate."
    )
    return Figure("schedule", "The learning rate", reading + layout.remark, panels, layout.lines)


def profile_figure(cells: Sequence[CellRuns], measure: str) -> Figure:
    # Training settings cannot show before the first update, so those cells would coincide.
    later = [k for k in varied_keys(cells) if k.startswith("train.") and k != "train.batch"]
    distinct = [max(g, key=lambda c: len(c.runs)) for g in grouped(cells, across=later).values()]
    keys = [key for key in varied_keys(cells) if key not in later]
    layout = _Layout.of(distinct, keys, _Style.of(cells, varied_keys(cells)))
    starts = (getattr(run.snapshots[0], measure) for cell in distinct for run in _shown_runs(cell))
    values = [0.0, *(value for each in starts for value in each if value is not None)]
    scale = {"domain": [min(values), max(values)], "nice": True}
    title, unit, reading, _ = CAPTIONS[measure]
    panels = []
    for panel_title, members in layout.panels.items():
        rows = [
            {"series": line.label, "seed": run.seed, "block": block, "value": short(value)}
            for line, cell in members
            for run in _shown_runs(cell)
            for block, value in enumerate(getattr(run.snapshots[0], measure), start=1)
        ]
        x = block_axis()
        layers = layout.layers(
            rows, x, quantity("value", unit, scale=scale), tooltip(block="block", value=unit)
        )
        panels.append({"title": panel_title, "height": layout.height(260), **layers})
    reading += f" Block 1 is next to the input, and each line is one seed.{layout.remark}"
    title += ", before any update"
    return Figure(f"{measure}-at-init", title, reading, panels, layout.lines)


def balance_figure(cells: Sequence[CellRuns]) -> Figure | None:
    keys = varied_keys(cells)
    layout = _Layout.of(cells, keys, _Style.of(cells, keys))
    grids: dict[str, list[Spec]] = {
        title: [
            {"series": line.label, "seed": run.seed, "step": each.step, "ratio": short(ratio)}
            for line, cell in members
            for run in _shown_runs(cell)
            for each in run.snapshots
            if (ratio := gradient_balance(each))
        ]
        for title, members in layout.panels.items()
    }
    rows = [row for own in grids.values() for row in own]
    if not rows:
        return None
    ratios = [0.5, 2.0, *(row["ratio"] for row in rows)]
    scale = {"type": "log", "domain": [min(ratios), max(ratios)], "nice": True}
    y = quantity("ratio", "last ÷ first", scale=scale, axis={"format": "~g", "tickCount": 6})
    x, tips = early_step_axis(max(row["step"] for row in rows)), tooltip(step="step", ratio="ratio")
    panels = [
        {"title": title, "height": layout.height(260), **layout.layers(own, x, y, tips)}
        for title, own in grids.items()
    ]
    reading = (
        "The last block's gradient over the first block's, on a logarithmic scale. At 1, both are "
        f"told equally much. Each line is one seed, and early steps are stretched.{layout.remark}"
    )
    return Figure("balance", "The balance of gradients, over time", reading, panels, layout.lines)


def gradient_balance(snapshot: Snapshot) -> float | None:
    first, *_, last = snapshot.gradient if len(snapshot.gradient) > 1 else (None, None)
    return last / first if first and last else None


def early_step_axis(last: int) -> Spec:
    """Linear at first and logarithmic later, since most happens early."""
    ticks = [0, *(n * 10**power for power in range(9) for n in (1, 3) if 1 < n * 10**power <= last)]
    scale = {"type": "symlog", "constant": 10, "domain": [0, max(1, last)], "nice": False}
    return quantity("step", "step", scale=scale, axis={"values": ticks, "labelOverlap": True})


def _smoothed(curve: Sequence[CurvePoint], points: int) -> list[tuple[int, int, float]]:
    """The first loss, then about `points` equal spans: their first and last steps, and the mean."""
    span = math.ceil(curve[-1].step / points)
    spans: dict[int, list[tuple[int, int, float]]] = {}
    for before, point in zip([0, *(each.step for each in curve)], curve, strict=False):
        if point.loss is not None:
            index = 0 if point.step == 1 else math.ceil(point.step / span)
            spans.setdefault(index, []).append((before + 1, point.step, point.loss))
    return [
        (
            part[0][0],
            part[-1][1],
            statistics.fmean([p[2] for p in part], [b - a + 1 for a, b, _ in part]),
        )
        for part in spans.values()
    ]


def _shown_runs(cell: CellRuns) -> list[RunRecord]:
    return cell.runs[:_MOST_SEEDS]


def _levels(cell: CellRuns) -> dict[str, float]:
    """The losses to judge a curve against."""
    if cell.data:
        return {name: math.log(value) for name, value in cell.data.baselines}
    return {"at init": statistics.fmean(run.initial_loss or 0.0 for run in cell.runs)}


def _loss_axis(cells: Sequence[CellRuns], losses: Sequence[float]) -> Spec:
    """It stops a little above the start, so that a diverged run does not flatten the others."""
    levels = [level for cell in cells for level in _levels(cell).values()]
    low, high = min([*losses, *levels]), max(levels)
    if low > 0 and not any(cell.in_nats for cell in cells):
        scale = {"type": "log", "domain": [low / 1.2, high * 3], "nice": False}
        return quantity("loss", "loss", scale=scale, axis={"format": "~g", "labelOverlap": True})
    span = (high - low) or 1.0
    title = "loss (nats per token)" if all(cell.data for cell in cells) else "loss"
    return quantity(
        "loss", title, scale={"domain": [low - span / 16, high + span / 6], "nice": False}
    )


def _step_axis() -> Spec:
    axis = {"tickMinStep": 1, "tickCount": 8, "labelSeparation": 8}
    return quantity("step", "step", scale={"nice": False}, axis=axis)


def _baselines(cell: CellRuns, y: Spec) -> Spec:
    rows = [{"name": name, "loss": short(level)} for name, level in _levels(cell).items()]
    name = {"text": {"field": "name"}}
    label = layer("text", name, align="left", x="width", dx=4, color=GREY, fontSize=12)
    return {
        "data": {"values": rows},
        "encoding": {"y": y, "tooltip": tooltip(name="baseline", loss="loss")},
        "layer": [layer("rule", color="#aaaaaa"), label],
    }
