"""How cells become lines: their colours, dashes and panels."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from normlab.core.labels import cell_label
from normlab.core.records import Value
from normlab.core.spec import PLACEMENT, TARGET, WARMUP
from normlab.reporting.cells import CellRuns
from normlab.reporting.figure import (
    DASHES,
    GREY,
    IN_PRINT,
    PALETTE,
    Line,
    Spec,
    layer,
    quantity,
    tooltip,
)

MOST_PANELS, MOST_SEEDS = 18, 5
_SHORT_LABEL = 22  # characters; two such fit across a column of print
_HOVER_ONLY = {"size": 160, "opacity": 0, "aria": False}


@dataclass(frozen=True)
class Style:
    """Which varied key gets colour, and which gets dashes: the same in all of a study's charts."""

    colour_key: str | None
    dash_key: str | None
    levels: dict[str, list[Value | None]]

    @classmethod
    def of(cls, cells: Sequence[CellRuns], keys: Sequence[str]) -> "Style":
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
class Layout:
    """Which cells share a panel, and the line of each."""

    panels: dict[str, list[tuple[Line, CellRuns]]]
    lines: list[Line]
    remark: str

    @classmethod
    def of(
        cls, cells: Sequence[CellRuns], keys: Sequence[str], style: Style, first_colour: int = 0
    ) -> "Layout":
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
        """A line for each of the first seeds. In print, the mean and range of all of them."""
        seeds = [*dict.fromkeys(row["seed"] for row in rows)]
        first = {*seeds[:MOST_SEEDS]}
        shown = [row for row in rows if row["seed"] in first]
        tips = tooltip(series="cell", seed="seed") + tips
        drawn = line_layers(self.lines, shown, x, y, tips, "seed")
        return drawn | {IN_PRINT: partial(_bands, drawn, rows, x["field"], y)}

    def height(self, tall: int) -> int:
        return tall if len(self.panels) == 1 else 200


def _bands(drawn: Spec, rows: Sequence[Spec], x: str, y: Spec) -> Spec:
    """Only where every seed has a value: a mean would jump as a failed run drops out of it."""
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
    return {
        "data": {"values": summaries},
        "encoding": {axis: drawn["encoding"][axis] for axis in "xy"},
        "layer": [layer("area", band, opacity=0.2, clip=True), line | {"encoding": strokes}],
    }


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


def early_step_axis(last: int) -> Spec:
    """Linear at first and logarithmic later, since most happens early."""
    ticks = [0, *(n * 10**power for power in range(9) for n in (1, 3) if 1 < n * 10**power <= last)]
    scale = {"type": "symlog", "constant": 10, "domain": [0, max(1, last)], "nice": False}
    return quantity("step", "step", scale=scale, axis={"values": ticks, "labelOverlap": True})
