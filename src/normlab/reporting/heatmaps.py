"""Heatmaps of the per-block measures over steps and depth."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

from normlab.core.readings import Snapshot
from normlab.reporting.cells import CellRuns
from normlab.reporting.figure import (
    UNLIMITED,
    ColourScale,
    Figure,
    Spec,
    category,
    layer,
    short,
    tooltip,
)
from normlab.reporting.line_layout import MOST_PANELS
from normlab.reporting.measures import CAPTIONS, left_out

_MOST_BLOCKS = 48
_ZERO = 1e-20  # stands for it in a logarithm


def depth_figures(cells: Sequence[CellRuns]) -> list[Figure]:
    """A heatmap of each measure that was taken: a user's model may have no stack of blocks."""
    snapshots = {cell.label: [s for run in cell.runs for s in run.snapshots] for cell in cells}
    means = {name: "geometric mean" if own.decades else "mean" for name, own in CAPTIONS.items()}
    figures = (heatmap(n, snapshots, f" Each tile is the {means[n]} of the seeds.") for n in means)
    return [figure for figure in figures if figure]


def heatmap(
    measure: str, snapshots: Mapping[str, Sequence[Snapshot]], remark: str = ""
) -> Figure | None:
    """A heatmap with a panel for each label, or None if the measure was never taken."""
    title, unit, caption, decades = CAPTIONS[measure]
    caption += f" Early steps are stretched.{remark}"
    labels = [
        label
        for label, own in snapshots.items()
        if any(value is not None for each in own for value in getattr(each, measure))
    ]
    if not labels:
        return None
    caption += left_out([label for label, own in snapshots.items() if own and label not in labels])
    shown = _even_spread(labels)
    if len(shown) < len(labels):
        caption += f" Shown: {len(shown)} of the {len(labels)} cells."
    grids = [_means(snapshots[label], measure) for label in shown]
    values = [row["value"] for rows in grids for row in rows if row["value"] > 0] or [1.0]
    low, high = 0.0, max(1.0, *values)
    if decades:
        # A colour means the same signal on every page. No scale makes much of a small difference.
        high = 1.0 if measure == "signal" else max(values)
        lowest = 0.0 if measure == "signal" else min(*values, high / 100)
        low = max(lowest, high / 10**decades)
    for row in (row for rows in grids for row in rows):
        row["shade"] = max(row["value"], low)
    scale = ColourScale(unit, low, high, is_log=bool(decades))
    steps = {"labelAngle": 0, "labelOverlap": "greedy", "labelSeparation": 6} | UNLIMITED
    encoding = {
        "x": category("step", "step", axis=steps),
        "y": category("block", "block", sort="descending", axis={"labelOverlap": True} | UNLIMITED),
        "color": scale.encoding("shade", format="~g", gradientLength=280),
        "tooltip": tooltip(step="step", block="block", value=unit),
    }
    tiles = layer("rect", encoding, aria=False)
    panels = [
        {"title": label, "height": 170, "data": {"values": rows}, **tiles}
        for label, rows in zip(shown, grids, strict=True)
    ]
    return Figure(measure, f"{title}, during training", caption, panels, colours=scale)


def _even_spread(labels: list[str]) -> list[str]:
    """Choose the panels that a large study shows.

    A golden-ratio stride covers the keys that change slowly, and one that shares no factor with
    the number of cells meets each level of the fastest in turn.
    """
    total = len(labels)
    stride = next(n for n in itertools.count(round(0.618 * total)) if math.gcd(n, total) == 1)
    return [labels[n] for n in sorted({panel * stride % total for panel in range(MOST_PANELS)})]


def _means(snapshots: Sequence[Snapshot], measure: str) -> list[Spec]:
    stride = math.ceil(max(len(getattr(each, measure)) for each in snapshots) / _MOST_BLOCKS)
    values: dict[tuple[int, int], list[float]] = {}
    for snapshot in snapshots:
        for block, value in list(enumerate(getattr(snapshot, measure), start=1))[::-stride]:
            if value is not None:
                values.setdefault((snapshot.step, block), []).append(value)
    return [
        {"step": step, "block": block, "value": short(_mean(seeds, measure))}
        for (step, block), seeds in values.items()
    ]


def _mean(seeds: Sequence[float], measure: str) -> float:
    """The seeds' mean. On a logarithmic scale, an arithmetic one would show only the largest."""
    is_log = CAPTIONS[measure].decades and min(seeds) >= 0 and max(seeds) > 0
    if not is_log or len(seeds) == 1:
        return statistics.fmean(seeds)
    return math.exp(statistics.fmean([math.log(max(value, _ZERO)) for value in seeds]))
