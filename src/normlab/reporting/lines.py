"""Line charts: loss and learning rate over steps, and measurements over blocks at init."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from normlab.core.records import CurvePoint, RunRecord
from normlab.core.spec import WARMUP
from normlab.reporting.cells import CellRuns, grouped, varied_keys
from normlab.reporting.figure import (
    GREY,
    Figure,
    Spec,
    block_axis,
    layer,
    log_axis,
    quantity,
    short,
    tooltip,
)
from normlab.reporting.line_layout import MOST_SEEDS, Layout, early_step_axis
from normlab.reporting.measures import CAPTIONS, left_out

_MOST_SKETCHES = 8
_POINTS_A_CURVE = 70
_MOST_POINTS = 12_000  # in one figure, so that the page stays small


class _Span(NamedTuple):
    """Some steps in a row, with their mean training loss."""

    first: int
    last: int
    loss: float


def loss_figure(cells: Sequence[CellRuns], compared: str | None = None) -> Figure:
    """The training losses. With `compared`, that key alone varies within a panel."""
    layout = Layout(cells, compared=compared)
    curves = [run.curve for cell in layout.cells for run in cell.runs[:MOST_SEEDS]]
    most = min(_POINTS_A_CURVE, _MOST_POINTS // len(curves))

    def points(_: CellRuns, run: RunRecord) -> Iterator[Spec]:
        for first, step, loss in _smoothed(run.curve, most):
            steps = f"{first} to {step}" if first < step else str(step)
            yield {"step": step, "loss": short(loss), "steps": steps}

    caption = (
        "The grey lines are what simple guesses reach: uniform takes all tokens as equally likely, "
        "unigram knows how common each is, and bigram looks one token back. A curve that settles "
        "on the unigram line makes no use of its input."
        if any(cell.data for cell in layout.cells)
        else "The grey line is the validation loss before any update."
    )
    caption = f"Each line is one seed's training loss, smoothed; lower is better. {caption}"
    if all(cell.in_nats for cell in layout.cells):
        caption += " Perplexity is e to the power of the loss: 4 is 55, and 6 is 403."
    y = _loss_axis(layout.cells, [span.loss for curve in curves for span in _smoothed(curve, most)])
    figure = Figure("loss", "Loss during training", caption)
    tips = tooltip(steps="steps", loss="mean loss")
    return layout.fill(figure, points, (_step_axis(), y), tips, 360, _backdrop)


def validation_figure(cells: Sequence[CellRuns], by_rate: bool = False) -> Figure | None:
    """The validation losses. None unless they were taken during training."""
    if not (drawn := [cell for cell in cells if any(run.validation for run in cell.runs)]):
        return None
    curves = sum(len(cell.runs[:MOST_SEEDS]) for cell in drawn)

    def points(cell: CellRuns, run: RunRecord) -> Iterator[Spec]:
        stride = math.ceil(max(len(each.validation) for each in cell.runs) * curves / _MOST_POINTS)
        start = CurvePoint(step=0, rate=0, loss=run.initial_loss)
        for point in [start, *run.validation[::-stride][::-1]]:
            if point.rate or not by_rate:
                yield {"step": point.step, "rate": short(point.rate), "loss": short(point.loss)}

    losses = [p.loss for c in drawn for run in c.runs for p in run.validation if p.loss is not None]
    y = _loss_axis(drawn, losses)
    y["title"] = f"validation {y['title']}"
    log = {"scale": {"type": "log", "nice": False}, "axis": log_axis()}
    x = quantity("rate", "learning rate", **log) if by_rate else _step_axis()
    caption = "Each line is one seed's loss on the held-out data, with dropout off."
    caption += " The rate rises throughout, so it stands in for the step." * by_rate
    figure = Figure("validation", "Validation loss", caption)
    tips = tooltip(step="step", rate="rate", loss="loss")
    return Layout(cells, drawn).fill(figure, points, (x, y), tips, 360, _backdrop)


def loss_sketches(cells: Sequence[CellRuns]) -> dict[str, list[float]]:
    """Each cell's first curve in a few points, if they are few and can share a scale."""
    if len(cells) > _MOST_SKETCHES or len({cell.basis for cell in cells}) > 1:
        return {}
    return {c.label: [span.loss for span in _smoothed(c.runs[0].curve, 40)] for c in cells}


def schedule_figure(cells: Sequence[CellRuns]) -> Figure:
    shaping = (WARMUP, "train.lr", "train.schedule", "train.steps", "train.decay_to")
    is_automatic = any(cell.spec.train.has_auto_warmup for cell in cells)  # then all keys shape it
    hidden = [key for key in varied_keys(cells) if key not in shaping and not is_automatic]
    longest = [
        max(group, key=lambda cell: max(len(run.curve) for run in cell.runs))
        for group in grouped(cells, across=hidden).values()
    ]

    def points(cell: CellRuns, run: RunRecord) -> Iterator[Spec]:
        seed = run.seed if cell.spec.train.has_auto_warmup else "any"
        if seed != "any" or run is max(cell.runs, key=lambda each: len(each.curve)):
            yield from ({"seed": seed, "step": p.step, "rate": short(p.rate)} for p in run.curve)

    scale = {"domain": [0, max(cell.rate for cell in cells)], "nice": True}
    axes = _step_axis(), quantity("rate", "learning rate", axis={"tickCount": 4}, scale=scale)
    caption = (
        "The rate that each update used. Warmup is the ramp at the left; without it, the very "
        "first update is at full rate."
    )
    caption += " An automatic warmup has a line for each seed." * is_automatic
    figure = Figure("schedule", "The learning rate", caption)
    tips = tooltip(step="step", rate="rate")
    return Layout(cells, longest, hidden).fill(figure, points, axes, tips, 140)


def profile_figure(cells: Sequence[CellRuns], measure: str) -> Figure | None:
    """A measure by block, before any update. None if it was taken of no cell."""
    unmeasured = [cell.label for cell in cells if cell.runs and not cell.has_measured(measure)]
    if not (cells := [cell for cell in cells if cell.has_measured(measure)]):
        return None
    # Training settings cannot show before the first update, so those cells would coincide.
    later = [k for k in varied_keys(cells) if k.startswith("train.") and k != "train.batch"]
    distinct = [max(g, key=lambda c: len(c.runs)) for g in grouped(cells, across=later).values()]

    def points(_: CellRuns, run: RunRecord) -> Iterator[Spec]:
        for block, value in enumerate(getattr(run.snapshots[0], measure), start=1):
            yield {"block": block, "value": short(value)}

    starts = (getattr(run.snapshots[0], measure) for cell in distinct for run in cell.runs)
    values = [0.0, *(value for each in starts for value in each if value is not None)]
    title, unit, caption, _ = CAPTIONS[measure]
    y = quantity("value", unit, scale={"domain": [min(values), max(values)], "nice": True})
    caption += f" Block 1 is next to the input, and each line is one seed.{left_out(unmeasured)}"
    figure = Figure(f"{measure}-at-init", f"{title}, before any update", caption)
    tips = tooltip(block="block", value=unit)
    return Layout(cells, distinct, later).fill(figure, points, (block_axis(), y), tips, 260)


def balance_figure(cells: Sequence[CellRuns]) -> Figure | None:
    def points(_: CellRuns, run: RunRecord) -> list[Spec]:
        return [{"step": step, "ratio": short(ratio)} for ratio, step in gradient_ratios(run)]

    layout = Layout(cells)
    if not (rows := [row for c in layout.cells for run in c.runs for row in points(c, run)]):
        return None
    ratios = [0.5, 2.0, *(row["ratio"] for row in rows)]
    scale = {"type": "log", "domain": [min(ratios), max(ratios)], "nice": True}
    x = early_step_axis(max(row["step"] for row in rows))
    y = quantity("ratio", "last ÷ first", scale=scale, axis=log_axis(tickCount=6))
    caption = (
        "The last block's gradient over the first block's, on a logarithmic scale. At 1, both are "
        "told equally much. Each line is one seed, and early steps are stretched."
    )
    figure = Figure("balance", "The balance of gradients, over time", caption)
    return layout.fill(figure, points, (x, y), tooltip(step="step", ratio="ratio"), 260)


def gradient_ratios(run: RunRecord) -> list[tuple[float, int]]:
    """The last block's gradient over the first block's, with the step of each measurement."""
    ends = [(s.gradient[0], s.gradient[-1], s.step) for s in run.snapshots if len(s.gradient) > 1]
    return [(last / first, step) for first, last, step in ends if first and last]


def _smoothed(curve: Sequence[CurvePoint], points: int) -> Iterator[_Span]:
    """The first step alone, and then about `points` spans of equal length."""
    length = math.ceil(curve[-1].step / points)
    groups: dict[int, list[_Span]] = {}
    for before, point in zip([0, *(each.step for each in curve)], curve, strict=False):
        if point.loss is not None:
            index = 0 if point.step == 1 else math.ceil(point.step / length)
            groups.setdefault(index, []).append(_Span(before + 1, point.step, point.loss))
    for spans in groups.values():
        losses, steps = [s.loss for s in spans], [s.last - s.first + 1 for s in spans]
        yield _Span(spans[0].first, spans[-1].last, statistics.fmean(losses, steps))


def _baseline_losses(cell: CellRuns) -> dict[str, float]:
    """The losses to judge a curve against."""
    if cell.data:
        return {name: math.log(value) for name, value in cell.data.baselines}
    return {"at init": statistics.fmean(run.initial_loss or 0.0 for run in cell.runs)}


def _loss_axis(cells: Sequence[CellRuns], losses: Sequence[float]) -> Spec:
    """An axis that stops a little above the start, so that a diverged run flattens no other."""
    levels = [level for cell in cells for level in _baseline_losses(cell).values()]
    low, high = min([*losses, *levels]), max(levels)
    if low > 0 and not any(cell.in_nats for cell in cells):
        scale = {"type": "log", "domain": [low / 1.2, high * 3], "nice": False}
        return quantity("loss", "loss", scale=scale, axis=log_axis())
    span = (high - low) or 1.0
    title = "loss (nats per token)" if all(cell.data for cell in cells) else "loss"
    domain = [low - span / 16, high + span / 6]
    return quantity("loss", title, scale={"domain": domain, "nice": False})


def _step_axis() -> Spec:
    axis = {"tickMinStep": 1, "tickCount": 8, "labelSeparation": 8}
    return quantity("step", "step", scale={"nice": False}, axis=axis)


def _backdrop(cell: CellRuns, y: Spec) -> Spec:
    rows = [{"name": name, "loss": short(level)} for name, level in _baseline_losses(cell).items()]
    return baseline_layers(rows, y)


def baseline_layers(rows: list[Spec], y: Spec) -> Spec:
    """A grey line at each row's `loss`, with its `name`."""
    name = {"text": {"field": "name"}}
    label = layer("text", name, align="left", x="width", dx=4, color=GREY, fontSize=12)
    return {
        "data": {"values": rows},
        "encoding": {"y": y, "tooltip": tooltip(name="baseline", loss="loss")},
        "layer": [layer("rule", color="#aaaaaa"), label],
    }
