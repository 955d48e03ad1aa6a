"""Figures as PDF at the width of a paper's column, and tables as LaTeX."""

import math
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence

from normlab.core.text import printable
from normlab.reporting.figure import Figure, Spec, require_chart_library, tiled
from normlab.reporting.painter import svg_of, svg_size
from normlab.reporting.summary import Table

FORMATS = ("pdf", "tex")
FOLDER = "paper"
_COLUMN_POINTS = 234  # 3.25 inches
_COLUMN_PIXELS = 360  # drawn this wide and then shrunk, labels come out near 8 points
_PAGE_PIXELS, _AROUND_A_PANEL = 860, 52  # in height
_MOST_IN_ONE_COLUMN = 3
_COLUMN_CHARACTERS, _PAGE_CHARACTERS, _GUTTER = 48, 100, 2
_MOST_ROWS = 44  # that fit a page
_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "{}$&#%_"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # after a row's end they would be read as options
    | {sign: f"\\texttt{{\\char{ord(sign)}}}" for sign in '\\^~"`'}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "−": "$-$", "\n": " "}
    | {"\ufffd": "?"}
)


def paper_files(
    figures: Sequence[Figure], tables: Sequence[Table], formats: Collection[str]
) -> dict[str, bytes]:
    files = {f"{FOLDER}/{each.name}.pdf": to_pdf(each) for each in figures if "pdf" in formats}
    for table in tables if "tex" in formats else ():
        stem = "-".join(re.findall("[a-z0-9]+", table.title.lower())[:8])
        while (name := f"{FOLDER}/{stem}.tex") in files:
            stem += "-more"
        files[name] = to_tex(table).encode()
    return files


def to_pdf(figure: Figure) -> bytes:
    import vl_convert

    require_chart_library()
    svg = tiled(figure.drawings, 2) if figure.drawings else _in_a_column(figure)
    width, height = svg_size(svg)
    scale = _COLUMN_POINTS / width
    size = f'width="{_COLUMN_POINTS}" height="{height * scale:.2f}"'
    return vl_convert.svg_to_pdf(re.sub(r'width="[\d.]+" height="[\d.]+"', size, svg, count=1))


def _in_a_column(figure: Figure) -> str:
    """The figure as SVG, drawn twice: only a drawing tells what room its axes and keys take."""
    columns = 1 if len(figure.panels) <= _MOST_IN_ONE_COLUMN else 2
    width = 0.85 * _COLUMN_PIXELS / columns
    spare = _COLUMN_PIXELS - svg_size(svg_of(_sheet(figure, columns, width)))[0]
    return svg_of(_sheet(figure, columns, max(width / 4, width + spare / columns)))


def _sheet(figure: Figure, columns: int, width: float) -> Spec:
    sheet = figure.sheet(for_print=True)
    tallest = 190 if len(figure.panels) == 1 else 130 // columns + 20
    room = _PAGE_PIXELS / math.ceil(len(figure.panels) / columns) - _AROUND_A_PANEL
    for panel in sheet["concat"]:
        has_named_rows = panel.get("encoding", {}).get("y", {}).get("type") == "ordinal"
        height = 0.6 * panel["height"] if has_named_rows else min(panel["height"], tallest)
        panel |= {"width": width, "height": min(height, room)}
        panel["title"] = textwrap.wrap(panel.get("title") or "", 50 // columns) or None
    config = sheet["config"]
    config["title"] |= {"fontSize": 12, "limit": _COLUMN_PIXELS / columns}
    config["axisX"] = {"labelOverlap": True, "labelSeparation": 5}
    config["axisY"] = {"titleLimit": min(tallest, room) + 40}
    config["legend"] |= {"labelFontSize": 12, "labelLimit": 280, "gradientLength": 150}
    title = _shared_title(sheet["concat"], columns) if columns > 1 else None
    return sheet | {"title": title, "columns": columns, "padding": 2, "spacing": 10}


def _shared_title(panels: list[Spec], columns: int) -> Spec | None:
    """Where all panels have the same axes, title x in the last row and y once, beside them all."""
    x_titles, y_titles = ({c.get("title") for c in _channels(panels, n)} - {None} for n in "xy")
    if len(x_titles) != 1 or len(y_titles) != 1:
        return None
    for channel in [*_channels(panels[:-columns], "x"), *_channels(panels, "y")]:
        channel["title"] = None
    place = {"orient": "left", "anchor": "middle", "frame": "bounds", "limit": _PAGE_PIXELS}
    return {"text": y_titles.pop(), "fontWeight": "normal", **place}


def _channels(parts: list[Spec], name: str) -> Iterator[Spec]:
    for part in parts:
        if "field" in (channel := part.get("encoding", {}).get(name, {})):
            yield channel
        yield from _channels(part.get("layer", []), name)


def to_tex(table: Table) -> str:
    """A table as booktabs floats. A wide one spans the page."""
    columns = list(zip(table.headers, *table.rows, strict=True))
    widths = _widths(columns)
    kind = "table*" if sum(widths) + _GUTTER * len(widths) > _COLUMN_CHARACTERS else "table"
    layout = "".join("lr"[all(cell[:1].isdigit() for cell in column[1:])] for column in columns)
    lines = [r"% Needs \usepackage{booktabs}"]
    for start in range(0, max(1, len(table.rows)), _MOST_ROWS):
        caption = f"{table.title}, continued." if start else f"{table.title}. {table.note}"
        lines += [
            rf"\begin{{{kind}}}",
            rf"\centering\small\caption{{{_escaped(caption.strip())}}}\smallskip",
            rf"\begin{{tabular}}{{{layout}}}",
            r"\toprule",
            _row(table.headers, widths),
            r"\midrule",
            *(_row(row, widths) for row in table.rows[start : start + _MOST_ROWS]),
            r"\bottomrule",
            r"\end{tabular}",
            rf"\end{{{kind}}}",
        ]
    return "\n".join(lines) + "\n"


def _widths(columns: Sequence[Sequence[str]]) -> list[int]:
    """Each column's width in characters. To fit a page, those that wrap best give way first."""
    widths = [min(_PAGE_CHARACTERS, max(map(len, column))) for column in columns]
    words = [max(map(len, " ".join(column).split()), default=0) for column in columns]
    for _ in range(sum(widths) + _GUTTER * len(widths) - _PAGE_CHARACTERS):
        slack, index = max((width - words[n], n) for n, width in enumerate(widths))
        widths[index] -= slack > 0
    return widths


def _row(cells: Sequence[str], widths: Sequence[int]) -> str:
    texts = (
        rf"\parbox[t]{{{width / 2}em}}{{\raggedright {_escaped(cell)}\strut}}"
        if len(cell) > width
        else _escaped(cell)
        for cell, width in zip(cells, widths, strict=True)
    )
    return " & ".join(texts) + r" \\"


def _escaped(text: str) -> str:
    """Text that TeX reads as no command, and in which it joins no -- or '' into one sign."""
    return re.sub(r"([-',])(?=\1)", r"\1{}", printable(text).translate(_ESCAPES))
