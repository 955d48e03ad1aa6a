"""Draws a block as a main road, the residual path, with a side road for each sublayer."""

import textwrap
from collections.abc import Sequence
from html import escape

from normlab.core.text import printable
from normlab.core.wiring import Operation, Residual, Wiring
from normlab.reporting.figure import FONT, Figure

_WIDTH = 330
_MAIN_X, _SIDE_X = 78, 226
_BOX_HEIGHT, _GAP = 28, 14
_FORMULA_COLUMNS = 40
_ROAD, _SIDE_ROAD = "#39424e", "#8a94a0"
_FILLS = {"norm": "#F5C242", "layer": "#CFE6F7", "scale": "#FFFFFF", "other": "#E4E4E4"}
_POSTER_COLUMNS = 4


def wiring_figure(wirings: Sequence[Wiring]) -> Figure:
    parts = [_Drawing(wiring) for wiring in wirings]
    tallest = max(part.height for part in parts)
    placed = [
        f'<g transform="translate({index % _POSTER_COLUMNS * _WIDTH},'
        f'{index // _POSTER_COLUMNS * tallest})">{part.body}</g>'
        for index, part in enumerate(parts)
    ]
    rows = -(-len(parts) // _POSTER_COLUMNS)
    poster = _svg(min(len(parts), _POSTER_COLUMNS) * _WIDTH, rows * tallest, "".join(placed), "")
    reading = (
        "One block, read from the top down. The wide main road is the residual path; each side "
        "road works out a change, which is added at the plus sign. A norm (yellow) on the main "
        "road rescales everything that passes. On a side road it leaves the main road open."
    )
    drawings = [_svg(_WIDTH, part.height, part.body, part.description) for part in parts]
    return Figure("placements", "Where the norms sit", reading, drawings=drawings, poster=poster)


class _Drawing:
    def __init__(self, wiring: Wiring) -> None:
        self.description = f"{wiring.title}: {wiring.formula}"
        self._roads: list[str] = []
        self._boxes: list[str] = []
        self._y = 24
        self._heading(wiring)
        if wiring.stretches:
            self._road(wiring)
        self.height = self._y + 16
        self.body = "".join(self._roads + self._boxes)

    def _heading(self, wiring: Wiring) -> None:
        for line in textwrap.wrap(wiring.title, 30):
            self._line(line, 'font-size="18" font-weight="bold"')
        for formula in wiring.formula.splitlines():
            indent = "\xa0" * (len(formula) - len(formula.lstrip()))  # SVG drops plain spaces
            for line in textwrap.TextWrapper(_FORMULA_COLUMNS, indent, indent + "\xa0" * 2).wrap(
                formula.lstrip()
            ):
                self._line(line, 'font-size="15"')
        for line in textwrap.wrap(wiring.blocks, 48):
            self._line(line, 'font-size="13" fill="#555555"')

    def _line(self, text: str, style: str) -> None:
        self._boxes.append(f'<text x="14" y="{self._y}" {style}>{_text(text)}</text>')
        self._y += 21

    def _road(self, wiring: Wiring) -> None:
        top = self._y
        self._y = self._operations(wiring.before, _MAIN_X, top + 16)
        for residual in wiring.stretches:
            self._residual(residual)
        end = self._y + 4
        self._roads += [
            f'<path d="M{_MAIN_X} {top}V{end}" stroke="{_ROAD}" stroke-width="20"/>',
            f'<path d="M{_MAIN_X} {top + 4}V{end}" stroke="white" stroke-width="2" '
            'stroke-dasharray="9 8"/>',
            f'<path d="M{_MAIN_X - 20} {end - 1}h40l-20 20z" fill="{_ROAD}"/>',
        ]
        self._y = end + 20

    def _residual(self, residual: Residual) -> None:
        fork = self._y + 4
        join = 4 + max(
            self._operations(residual.side, _SIDE_X, fork + 18),
            self._operations(residual.skip, _MAIN_X, fork + 18) + 10,
        )
        self._roads += [
            f'<path d="M{_MAIN_X} {fork}H{_SIDE_X - 12}q12 0 12 12V{join - 12}q0 12 -12 12'
            f'H{_MAIN_X + 26}" fill="none" stroke="{_SIDE_ROAD}" stroke-width="5"/>',
            f'<path d="M{_MAIN_X + 15} {join}l13 -8v16z" fill="{_SIDE_ROAD}"/>',
        ]
        self._boxes += [
            f'<circle cx="{_MAIN_X}" cy="{join}" r="14" fill="white" stroke="{_ROAD}" '
            'stroke-width="2"/>',
            f'<path d="M{_MAIN_X - 7} {join}h14m-7 -7v14" stroke="{_ROAD}" stroke-width="2"/>',
        ]
        self._y = self._operations(residual.after, _MAIN_X, join + 26)

    def _operations(self, operations: Sequence[Operation], x: int, y: int) -> int:
        for operation in operations:
            label = textwrap.shorten(operation.label, 20, placeholder="…")
            width = max(84, 8 * len(label) + 16)
            self._boxes.append(
                f'<g><title>{_text(operation.label)}</title><rect x="{x - width // 2}" y="{y}" '
                f'width="{width}" height="{_BOX_HEIGHT}" rx="6" fill="{_FILLS[operation.kind]}" '
                f'stroke="{_ROAD}" stroke-width="1.5"/><text x="{x}" y="{y + 19}" font-size="14" '
                f'text-anchor="middle">{_text(label)}</text></g>'
            )
            y += _BOX_HEIGHT + _GAP
        return y


def _text(text: str) -> str:
    return escape(printable(text))


def _svg(width: int, height: int, body: str, description: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="{FONT}" role="img" '
        f'aria-label="{_text(description)}"><rect width="100%" height="100%" fill="white"/>'
        f"{body}</svg>"
    )
