"""A table as LaTeX, in booktabs' style. Nothing in its text is ever read as a command."""

import re
from collections.abc import Sequence

from normlab.core.text import printable
from normlab.reporting.summary import Table

_COLUMN_CHARACTERS, _PAGE_CHARACTERS, _GUTTER = 48, 100, 2
_MOST_ROWS = 44  # that fit a page
_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "{}$&#%_"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # after a row's end they would be read as options
    | {sign: f"\\texttt{{\\char{ord(sign)}}}" for sign in '\\^~"`'}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "−": "$-$", "\n": " "}
    | {"\ufffd": "?"}
)


def to_tex(table: Table) -> str:
    """Floats to include. A table too wide for one column spans both."""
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
    """In characters. To fit a page, the columns that can wrap the most give way first."""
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
    """TeX would also join -- into a dash, and '' into a quotation mark."""
    return re.sub(r"([-',])(?=\1)", r"\1{}", printable(text).translate(_ESCAPES))
