"""One definition of a figure gives its interactive panels, its SVG and its PNG.

Panels are Vega-Lite specifications, written as plain data.
"""

import functools
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from normlab.core.errors import NormlabError
from normlab.core.text import bytes_text, printable, rounded, terse
from normlab.reporting.painter import svg_of, svg_size

Spec = dict[str, Any]
# A key in any part of a specification. Its function gives the keys that differ in a PDF.
IN_PRINT = "in print"
# The key of a layer that is there only for the pointer to find. Files leave it out.
FOR_HOVER = "for hover"

# Okabe and Ito's colour-blind-safe palette, without the yellow that a projector washes out.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
BLUE, VERMILION, GREEN, _, ORANGE, _ = PALETTE
GREY = "#777777"  # shows on white, and in the dark theme
VIRIDIS = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"]
DASHES = ([1000, 0], [7, 4], [2, 3])  # a solid line of short dashes is slow to paint
FONT = "Liberation Sans, Helvetica, Arial, sans-serif"
UNLIMITED = {"labelLimit": 0}  # for numbers: a label that may be cut is measured again and again

_TITLES = {"titleFontSize": 13, "titleFontWeight": "normal"}
_CONFIG: Spec = {
    "font": FONT,
    "view": {"stroke": None},
    "title": {"fontSize": 14, "anchor": "start", "frame": "group", "limit": 420},
    "axis": {"labelFontSize": 12, "gridColor": "#ececec", **_TITLES},
    "axisQuantitative": UNLIMITED,
    "legend": {"labelFontSize": 13, "orient": "top", "labelLimit": 320, "titleLimit": 320}
    | _TITLES,
}


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    dash: list[int]


@dataclass(frozen=True)
class ColourScale:
    """The colours of a heatmap, from dark at `low` to yellow at `high`."""

    label: str
    low: float
    high: float
    is_log: bool = True

    @property
    def ticks(self) -> list[str]:
        """Five evenly spaced labels for its legend."""
        low, high, shares = self.low, self.high, (0, 0.25, 0.5, 0.75, 1)
        if self.is_log:
            return [terse(low * (high / low) ** share) for share in shares]
        return [terse(low + (high - low) * share) for share in shares]

    def encoding(self, name: str, **legend: Any) -> Spec:
        scale = {"type": "log" if self.is_log else "linear", "domain": [self.low, self.high]}
        colours = {"range": VIRIDIS, "interpolate": "rgb", "clamp": True}
        return quantity(name, self.label, scale=scale | colours, legend=legend)


@dataclass(frozen=True)
class Figure:
    name: str  # of its files
    title: str
    caption: str  # how to read it
    panels: list[Spec] = field(default_factory=list)
    lines: Sequence[Line] = ()
    colours: ColourScale | None = None
    drawings: list[str] = field(default_factory=list)  # SVG, for a figure that is no chart
    controls: Spec | None = None  # what the page's script draws in place of the panels

    def for_page(self) -> list[Spec]:
        """Panels that fill their containers. The page draws the legend once, above them all."""
        fit = {"width": "container", "autosize": {"type": "fit-x", "contains": "padding"}}
        title = _CONFIG["title"] | {"limit": {"expr": "width"}}
        config = _CONFIG | {"title": title, "background": None}
        panels = [] if self.controls else self.panels
        return [_cleaned(panel | fit, on_page=True) | {"config": config} for panel in panels]

    def to_svg(self) -> str:
        require_chart_library()
        return svg_of(self.for_painter())

    def for_painter(self) -> Spec | str:
        return tiled(self.drawings, min(4, len(self.drawings))) if self.drawings else self.sheet()

    def sheet(self, for_print: bool = False) -> Spec:
        """All panels in one specification."""
        count = len(self.panels)
        columns = count if count < 3 else 2 if count == 4 else 3
        width = {1: 640, 2: 400}.get(columns, 300)
        sheet = {
            "title": {"text": self.title, "fontSize": 17, "offset": 12, "limit": 900},
            "concat": [panel | {"width": width} for panel in self.panels],
            "columns": columns,
            "background": "white",
            "padding": 14,
            "config": _CONFIG,
        }
        return _cleaned(sheet, for_print=for_print)


class DrawingError(NormlabError):
    """The chart library cannot run here."""


@functools.cache
def require_chart_library() -> None:
    """Try the chart library apart: it ends its process if it cannot reserve its address space."""
    if sys.platform == "win32":
        return
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    trial = [sys.executable, "-P", "-c", "import vl_convert; vl_convert.vega_to_svg({})"]
    if limit != resource.RLIM_INFINITY and subprocess.run(trial, capture_output=True).returncode:
        raise DrawingError(
            f"The chart library cannot start under `ulimit -v` of {bytes_text(limit)}, so no chart "
            "was drawn. Run `normlab report` on the folder where there is no such limit."
        )


def tiled(drawings: Sequence[str], columns: int) -> str:
    """SVG drawings of one width, as one SVG with so many in a row."""
    body = '<rect width="100%" height="100%" fill="white"/>'
    top, width = 0.0, svg_size(drawings[0])[0]
    for start in range(0, len(drawings), columns):
        row = drawings[start : start + columns]
        for column, drawing in enumerate(row):
            body += f'<g transform="translate({column * width},{top})">{drawing}</g>'
        top += max(svg_size(drawing)[1] for drawing in row)
    size = f'width="{columns * width}" height="{top}" viewBox="0 0 {columns * width} {top}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{body}</svg>'


def quantity(name: str, title: str | None, **options: Any) -> Spec:
    return {"field": name, "type": "quantitative", "title": title, **options}


def category(name: str, title: str | None, **options: Any) -> Spec:
    return {"field": name, "type": "ordinal", "title": title, **options}


def layer(mark: str, encoding: Spec | None = None, **style: Any) -> Spec:
    return {"mark": {"type": mark, **style}, "encoding": encoding or {}}


def block_axis() -> Spec:
    scale = {"zero": False, "nice": False, "padding": 8}
    axis = {"tickMinStep": 1, "labelExpr": "datum.value % 1 ? '' : datum.value"}
    return quantity("block", "block", axis=axis, scale=scale)


def log_axis(**options: Any) -> Spec:
    """Labels such as 0.01, 300 and 1e10."""
    is_plain = "datum.value >= 1e-3 && datum.value < 1e5"
    text = f"{is_plain} ? format(datum.value, '~r') : replace(format(datum.value, '~e'), '+', '')"
    return {"labelExpr": f"datum.label ? ({text}) : ''", "labelOverlap": True, **options}


def tooltip(**titles: str) -> list[Spec]:
    return [{"field": name, "title": title} for name, title in titles.items()]


def short(value: float | None) -> float | None:
    """Four significant digits are all that a chart shows, and keep the page small."""
    return None if value is None else rounded(value, 4)


def _cleaned(spec: Spec, on_page: bool = False, for_print: bool = False) -> Spec:
    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            own = item | item.get(IN_PRINT, dict)() if for_print else item
            kept = {k: clean(v) for k, v in own.items() if k not in (IN_PRINT, FOR_HOVER)}
            return kept | {"legend": None} if on_page and "legend" in kept else kept
        if isinstance(item, list | tuple):
            return [clean(v) for v in item if on_page or type(v) is not dict or FOR_HOVER not in v]
        return printable(item) if isinstance(item, str) else item

    cleaned: Spec = clean(spec)
    return cleaned
