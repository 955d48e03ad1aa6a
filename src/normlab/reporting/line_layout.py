"""How cells become lines: their colours, dashes and panels."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from normlab.core.labels import cell_label
from normlab.core.records import RunRecord, Value
from normlab.core.spec import PLACEMENT, TARGET, WARMUP
from normlab.reporting.cells import CellRuns, varied_keys
from normlab.reporting.figure import (
    DASHES,
    FOR_HOVER,
    GREY,
    IN_PRINT,
    PALETTE,
    Figure,
    Line,
    Spec,
    layer,
    quantity,
    tooltip,
)

MOST_PANELS, MOST_SEEDS = 18, 5
_SHORT_LABEL = 22  # characters; two such fit across a column of print
_HOVER_ONLY = {"size": 160, "opacity": 0, "aria": False}


class Layout:
    """Which cells share a panel, and the line of each.

    One varied key gets colour, another may get dashes, and the rest make panels. Those keys are
    chosen from all `cells`, even if only some are `drawn`, so that a study's charts agree.

    Args:
        hidden: Keys that make no difference to this chart.
        compared: The only key that may vary within a panel.
    """

    def __init__(
        self,
        cells: Sequence[CellRuns],
        drawn: Sequence[CellRuns] = (),
        hidden: Collection[str] = (),
        compared: str | None = None,
    ) -> None:
        keys = [key for key in varied_keys(cells) if key not in hidden]
        colour_key, dash_key = _styled_keys(cells, [compared] if compared else varied_keys(cells))
        styled = [key for key in (colour_key, dash_key) if key and key in keys]
        levels = {key: _levels(cells, key) for key in styled}
        panels: dict[str, list[tuple[Line, CellRuns]]] = {}
        for cell in drawn or cells:
            colour, dash = (
                levels[key].index(cell.factors.get(key)) if key and key in styled else 0
                for key in (colour_key, dash_key)
            )
            named = cell.factors_among(key if key in cell.factors else TARGET for key in styled)
            ink = PALETTE[colour] if colour_key in (*keys, None) else GREY
            rest = cell.factors_among(key for key in keys if key not in styled)
            line = Line(cell_label(named), ink, DASHES[dash])
            panels.setdefault(cell_label(rest) if rest else "", []).append((line, cell))
        self._panels, self._total = dict(list(panels.items())[:MOST_PANELS]), len(panels)
        self.cells = [cell for members in self._panels.values() for _, cell in members]

    def fill(
        self,
        figure: Figure,
        points: Callable[[CellRuns, RunRecord], Iterable[Spec]],
        axes: tuple[Spec, Spec],
        tips: list[Spec],
        height: int,
        backdrop: Callable[[CellRuns, Spec], Spec] | None = None,
    ) -> Figure:
        """`figure` with a line through the points of each first seed; in print, bands of all."""
        x, y = axes
        lines = [*{line.label: line for own in self._panels.values() for line, _ in own}.values()]
        tips = tooltip(series="cell", seed="seed") + tips
        height = height if len(self._panels) == 1 else min(height, 200)
        panels = []
        for title, members in self._panels.items():
            rows = [
                {"series": line.label, "seed": run.seed} | point
                for line, cell in members
                for run in cell.runs
                for point in points(cell, run)
            ]
            seeds = [*dict.fromkeys(row["seed"] for row in rows)][:MOST_SEEDS]
            drawn = line_layers(lines, [r for r in rows if r["seed"] in seeds], x, y, tips, "seed")
            panel = drawn | {IN_PRINT: partial(_bands, drawn, rows, x["field"], y)}
            panel = {"layer": [backdrop(members[0][1], y), panel]} if backdrop else panel
            panels.append({"title": title, "height": height, **panel})
        remark = f" Shown: the first {MOST_PANELS} of {self._total} panels."
        caption = figure.caption + remark * (self._total > MOST_PANELS)
        return replace(figure, caption=caption, panels=panels, lines=lines)


def _bands(drawn: Spec, rows: Sequence[Spec], x: str, y: Spec) -> Spec:
    """The seeds' mean and range, where all have a value: a mean would jump as one drops out."""
    points: dict[str, dict[float, list[float]]] = {}
    for row in rows:
        if (value := row[y["field"]]) is not None:
            points.setdefault(row["series"], {}).setdefault(row[x], []).append(value)
    line, colour = drawn["layer"][0], drawn["encoding"]["color"]
    inks = dict(zip(colour["scale"]["domain"], colour["scale"]["range"], strict=True))
    is_log = y.get("scale", {}).get("type") == "log"
    mean = statistics.geometric_mean if is_log else statistics.fmean
    summaries = [
        {"series": series, x: at, y["field"]: mean(values), "low": min(values), "high": max(values)}
        | {"ink": inks[series]}
        for series, own in points.items()
        for seeds in [max(map(len, own.values()))]
        for at, values in own.items()
        if len(values) == seeds
    ]
    columns = 1 if max(map(len, inks), default=0) > _SHORT_LABEL else 2
    key = colour["legend"] | {"columns": columns, "symbolSize": 300}
    legend = {"legend": key if len(inks) > 1 else None}
    strokes = {"color": colour | legend, "strokeDash": line["encoding"]["strokeDash"] | legend}
    fill = {"field": "ink", "type": "nominal", "scale": None}  # a scale would join the legend
    band = {"y": y | {"field": "low"}, "y2": {"field": "high"}, "fill": fill}
    band["detail"] = {"field": "series"}  # two cells may share an ink
    return {
        "data": {"values": summaries},
        "encoding": {axis: drawn["encoding"][axis] for axis in "xy"},
        "layer": [layer("area", band, opacity=0.2, clip=True), line | {"encoding": strokes}],
    }


def _levels(cells: Sequence[CellRuns], key: str) -> list[Value | None]:
    return list(dict.fromkeys(cell.factors.get(key) for cell in cells))


def _styled_keys(cells: Sequence[CellRuns], keys: Sequence[str]) -> tuple[str | None, str | None]:
    """The key that gets colour, and the key that gets dashes."""
    is_dashed = WARMUP in keys and len(keys) > 1 and len(_levels(cells, WARMUP)) <= len(DASHES)
    dash_key = WARMUP if is_dashed else None
    # A panel has one set of baselines, so the data and the task never vary within one.
    task_keys = (TARGET, "model.task") if len({cell.basis for cell in cells}) > 1 else ()
    for key in sorted(keys, key=lambda key: key != PLACEMENT):
        is_free = key not in (dash_key, *task_keys) and not key.startswith("data.")
        if is_free and len(_levels(cells, key)) <= len(PALETTE):
            return key, dash_key
    return None, dash_key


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
    curves = layer("line", strokes, strokeWidth=1.8, strokeOpacity=0.85, clip=_leaves(rows, y))
    circles = layer("circle", {"tooltip": tips}, clip=not dots, **points)
    both = [curves, circles if dots else circles | {FOR_HOVER: True}]
    return {"data": {"values": rows}, "encoding": {"x": x, "y": y, "color": colour}, "layer": both}


def _leaves(rows: Sequence[Spec], y: Spec) -> bool:
    """True if a line may leave its axis. A clipped line takes several times as long to paint."""
    low, high = y.get("scale", {}).get("domain", (-math.inf, math.inf))
    values = (row.get(y["field"]) for row in rows)
    return not rows or any(value is not None and not low <= value <= high for value in values)


def early_step_axis(last: int) -> Spec:
    """An axis of steps that is linear at first and logarithmic later, since most happens early."""
    ticks = [0, *(n * 10**power for power in range(9) for n in (1, 3) if 1 < n * 10**power <= last)]
    scale = {"type": "symlog", "constant": 10, "domain": [0, max(1, last)], "nice": False}
    return quantity("step", "step", scale=scale, axis={"values": ticks, "labelOverlap": True})
