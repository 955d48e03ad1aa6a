"""Line charts: loss and learning rate over steps, and measurements over blocks at init."""

import math
import statistics
from collections.abc import Sequence

from normlab.core.readings import Snapshot
from normlab.core.records import CurvePoint
from normlab.core.spec import WARMUP
from normlab.reporting.cells import CellRuns, grouped, varied_keys
from normlab.reporting.figure import GREY, Figure, Spec, block_axis, layer, quantity, short, tooltip
from normlab.reporting.line_layout import MOST_SEEDS, Layout, Style, early_step_axis
from normlab.reporting.measures import CAPTIONS, left_out

_MOST_SKETCHES = 8
_POINTS_A_CURVE = 70
_MOST_POINTS = 12_000  # in one figure, so that the page stays small


def loss_figure(
    cells: Sequence[CellRuns], compared: str | None = None, first_colour: int = 0
) -> Figure:
    """With `compared`, that key alone varies within a panel."""
    keys = varied_keys(cells)
    layout = Layout.of(cells, keys, Style.of(cells, [compared] if compared else keys), first_colour)
    shown = [cell for panel in layout.panels.values() for _, cell in panel]
    curves = [run.curve for cell in shown for run in cell.runs[:MOST_SEEDS]]
    points = min(_POINTS_A_CURVE, _MOST_POINTS // len(curves))
    y = _loss_axis(shown, [loss for curve in curves for *_, loss in _smoothed(curve, points)])
    panels = []
    for title, members in layout.panels.items():
        rows = [
            {"series": line.label, "seed": run.seed, "step": step, "loss": short(loss)}
            | {"steps": f"{first} to {step}" if first < step else str(step)}
            for line, cell in members
            for run in cell.runs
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
        "on the unigram line makes no use of its input."
        if any(cell.data for cell in shown)
        else "The grey line is the validation loss before any update."
    )
    reading = f"Each line is one seed's training loss, smoothed; lower is better. {reading}"
    return Figure("loss", "Loss during training", reading + layout.remark, panels, layout.lines)


def validation_figure(cells: Sequence[CellRuns], by_rate: bool = False) -> Figure | None:
    """None unless validation losses were taken during training."""
    keys, style = varied_keys(cells), Style.of(cells, varied_keys(cells))
    if not (cells := [cell for cell in cells if any(run.validation for run in cell.runs)]):
        return None
    layout = Layout.of(cells, keys, style)
    losses = [p.loss for c in cells for run in c.runs for p in run.validation if p.loss is not None]
    y = _loss_axis(cells, losses)
    y |= {"title": f"validation {y['title']}"}
    rates = quantity(
        "rate", "learning rate", scale={"type": "log", "nice": False}, axis={"format": "~g"}
    )
    curves = sum(len(cell.runs[:MOST_SEEDS]) for cell in cells)
    panels = []
    for title, members in layout.panels.items():
        rows = [
            {"series": line.label, "seed": run.seed, "step": point.step}
            | {"rate": short(point.rate), "loss": short(point.loss)}
            for line, cell in members
            for stride in [math.ceil(_validations(cell) * curves / _MOST_POINTS)]
            for run in cell.runs
            for point in [
                CurvePoint(step=0, rate=0, loss=run.initial_loss),
                *run.validation[::-stride][::-1],
            ]
            if point.rate or not by_rate
        ]
        tips = tooltip(step="step", rate="rate", loss="loss")
        drawn = layout.layers(rows, rates if by_rate else _step_axis(), y, tips)
        layers = [_baselines(members[0][1], y), drawn]
        panels.append({"title": title, "height": layout.height(360), "layer": layers})
    reading = "Each line is one seed's loss on the held-out data, with dropout off."
    reading += " The rate rises throughout, so it stands in for the step." * by_rate
    return Figure("validation", "Validation loss", reading + layout.remark, panels, layout.lines)


def _validations(cell: CellRuns) -> int:
    return max(len(run.validation) for run in cell.runs)


def loss_sketches(cells: Sequence[CellRuns]) -> dict[str, list[float]]:
    """Each cell's first curve in a few points, if they are few and can share a scale."""
    if len(cells) > _MOST_SKETCHES or len({cell.basis for cell in cells}) > 1:
        return {}
    return {c.label: [loss for *_, loss in _smoothed(c.runs[0].curve, 40)] for c in cells}


def schedule_figure(cells: Sequence[CellRuns]) -> Figure:
    shaping = (WARMUP, "train.lr", "train.schedule", "train.steps", "train.decay_to")
    is_automatic = any(cell.spec.train.has_auto_warmup for cell in cells)  # then all keys shape it
    keys = [key for key in varied_keys(cells) if key in shaping or is_automatic]
    others = [key for key in varied_keys(cells) if key not in keys]
    longest = [
        max(group, key=lambda cell: max(len(run.curve) for run in cell.runs))
        for group in grouped(cells, across=others).values()
    ]
    layout = Layout.of(longest, keys, Style.of(cells, varied_keys(cells)))
    scale = {"domain": [0, max(cell.spec.train.lr for cell in cells)], "nice": True}
    panels = []
    for title, members in layout.panels.items():
        rows = [
            {"series": line.label, "seed": seed, "step": point.step, "rate": short(point.rate)}
            for line, cell in members
            for seed, curve in _rate_curves(cell).items()
            for point in curve
        ]
        y = quantity("rate", "learning rate", axis={"tickCount": 4}, scale=scale)
        layers = layout.layers(rows, _step_axis(), y, tooltip(step="step", rate="rate"))
        panels.append({"title": title, "height": 140, **layers})
    reading = (
        "The rate that each update used. Warmup is the ramp at the left; without it, the very "
        "first update is at full rate."
    )
    reading += " An automatic warmup has a line for each seed." * is_automatic
    return Figure("schedule", "The learning rate", reading + layout.remark, panels, layout.lines)


def _rate_curves(cell: CellRuns) -> dict[int | str, list[CurvePoint]]:
    if cell.spec.train.has_auto_warmup:
        return {run.seed: run.curve for run in cell.runs}
    return {"any": max((run.curve for run in cell.runs), key=len)}


def profile_figure(cells: Sequence[CellRuns], measure: str) -> Figure | None:
    """None if the measure was taken of no cell."""
    unmeasured = [cell.label for cell in cells if cell.runs and not cell.has_measured(measure)]
    if not (cells := [cell for cell in cells if cell.has_measured(measure)]):
        return None
    # Training settings cannot show before the first update, so those cells would coincide.
    later = [k for k in varied_keys(cells) if k.startswith("train.") and k != "train.batch"]
    distinct = [max(g, key=lambda c: len(c.runs)) for g in grouped(cells, across=later).values()]
    keys = [key for key in varied_keys(cells) if key not in later]
    layout = Layout.of(distinct, keys, Style.of(cells, varied_keys(cells)))
    starts = (getattr(run.snapshots[0], measure) for cell in distinct for run in cell.runs)
    values = [0.0, *(value for each in starts for value in each if value is not None)]
    scale = {"domain": [min(values), max(values)], "nice": True}
    title, unit, reading, _ = CAPTIONS[measure]
    panels = []
    for panel_title, members in layout.panels.items():
        rows = [
            {"series": line.label, "seed": run.seed, "block": block, "value": short(value)}
            for line, cell in members
            for run in cell.runs
            for block, value in enumerate(getattr(run.snapshots[0], measure), start=1)
        ]
        x = block_axis()
        layers = layout.layers(
            rows, x, quantity("value", unit, scale=scale), tooltip(block="block", value=unit)
        )
        panels.append({"title": panel_title, "height": layout.height(260), **layers})
    reading += f" Block 1 is next to the input, and each line is one seed.{layout.remark}"
    reading += left_out(unmeasured)
    title += ", before any update"
    return Figure(f"{measure}-at-init", title, reading, panels, layout.lines)


def balance_figure(cells: Sequence[CellRuns]) -> Figure | None:
    keys = varied_keys(cells)
    layout = Layout.of(cells, keys, Style.of(cells, keys))
    grids: dict[str, list[Spec]] = {
        title: [
            {"series": line.label, "seed": run.seed, "step": each.step, "ratio": short(ratio)}
            for line, cell in members
            for run in cell.runs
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
