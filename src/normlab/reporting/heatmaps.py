"""Heatmaps of the per-block measures over steps and depth."""

import math
import statistics
from collections.abc import Sequence

from normlab.analysis.cells import CellRuns
from normlab.reporting.figure import (
    Figure,
    Ramp,
    Spec,
    category,
    colour_scale,
    layer,
    quantity,
    short,
    tooltip,
)
from normlab.reporting.lines import MOST_PANELS
from normlab.reporting.measures import CAPTIONS

_MOST_BLOCKS = 48


def depth_figures(cells: Sequence[CellRuns]) -> list[Figure]:
    """One for each measurement that could be taken: a user's model may have no stack of blocks."""
    return [
        _depth_figure(measured, measure)
        for measure in CAPTIONS
        if (measured := [cell for cell in cells if cell.has_measured(measure)])
    ]


def _depth_figure(cells: Sequence[CellRuns], measure: str) -> Figure:
    title, unit, reading, decades = CAPTIONS[measure]
    title += ", during training"
    reading += " Early steps are stretched, and seeds are averaged."
    # In a large study, an even spread of the cells shows more than its first corner would.
    count = min(len(cells), MOST_PANELS)
    shown = [cells[index * len(cells) // count] for index in range(count)]
    if count < len(cells):
        reading += f" Shown: {count} of the {len(cells)} cells."
    grids = [_seed_means(cell, measure) for cell in shown]
    low, high = 0.0, 1.0
    if decades:
        values = [row["value"] for rows in grids for row in rows if row["value"] > 0] or [1.0]
        low = max(min(values), max(values) / 10**decades)
        high = max(*values, low * 1.01)
    for row in (row for rows in grids for row in rows):
        row["shade"] = max(row["value"], low)
    scale = colour_scale(low, high, "log" if decades else "linear")
    steps = {"labelAngle": 0, "labelOverlap": "greedy", "labelSeparation": 6}
    legend = {"format": "~g", "gradientLength": 280}
    encoding = {
        "x": category("step", "step", axis=steps),
        "y": category("block", "block", sort="descending", axis={"labelOverlap": True}),
        "color": quantity("shade", unit, scale=scale, legend=legend),
        "tooltip": tooltip(step="step", block="block", value=unit),
    }
    tiles = layer("rect", encoding, aria=False)
    panels = [
        {"title": cell.label, "height": 170, "data": {"values": rows}, **tiles}
        for cell, rows in zip(shown, grids, strict=True)
    ]
    return Figure(measure, title, reading, panels, ramp=Ramp(unit, f"{low:.2g}", f"{high:.3g}"))


def _seed_means(cell: CellRuns, measure: str) -> list[Spec]:
    stride = math.ceil(len(cell.runs[0].snapshots[0].gradient) / _MOST_BLOCKS)
    values: dict[tuple[int, int], list[float]] = {}
    for snapshot in (snapshot for run in cell.runs for snapshot in run.snapshots):
        for block, value in list(enumerate(getattr(snapshot, measure), start=1))[::-stride]:
            if value is not None:
                values.setdefault((snapshot.step, block), []).append(value)
    return [
        {"step": step, "block": block, "value": short(statistics.fmean(seeds))}
        for (step, block), seeds in values.items()
    ]
