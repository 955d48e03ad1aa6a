"""Blocks as roads: a diagram of their wiring, and what is left of the input after each.

The main road is the residual path, and each sublayer is a side road.
"""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from html import escape

from normlab.core.labels import factor_label, key_label
from normlab.core.records import RunRecord
from normlab.core.spec import PLACEMENT
from normlab.core.text import printable
from normlab.core.wiring import Operation, Residual, Wiring
from normlab.reporting.cells import CellRuns, varied_keys
from normlab.reporting.figure import (
    BLUE,
    FONT,
    ORANGE,
    Figure,
    Spec,
    category,
    layer,
    log_axis,
    quantity,
    short,
)

_WIDTH = 330
_MAIN_X, _SIDE_X = 78, 226
_BOX_HEIGHT, _GAP = 28, 14
_FORMULA_COLUMNS = 40
_ROAD, _SIDE_ROAD = "#39424e", "#8a94a0"
_FILLS = {"norm": "#F5C242", "layer": "#CFE6F7", "scale": "#FFFFFF", "other": "#E4E4E4"}
_MOST_RUNS, _MOST_BLOCKS, _MOST_SEEDS = 120, 24, 5
_DECADES = 12  # that a bar spans; road.js has the same
ROADS_CAPTION = (
    "The input enters at block 1, at the bottom. Blue shows how much of it is left after each "
    "block, going up. Orange shows the gradient, the correction that comes down from the "
    "output to each block. Yellow bands are norms on the main road. Bars are logarithmic: a "
    "full one is a trillion times an empty one, and 3e-9 means 3 billionths."
)


def wiring_figure(wirings: Sequence[Wiring]) -> Figure:
    caption = (
        "One block, read from the top down. The wide main road is the residual path; each side "
        "road works out a change, which is added at the plus sign. A norm (yellow) on the main "
        "road rescales everything that passes. On a side road it leaves the main road open."
    )
    drawings = [_Drawing(wiring).svg for wiring in wirings]
    return Figure("placements", "Where the norms sit", caption, drawings=drawings)


class _Drawing:
    def __init__(self, wiring: Wiring) -> None:
        self._roads: list[str] = []
        self._boxes: list[str] = []
        self._y = 24
        self._heading(wiring)
        if wiring.stretches:
            self._main_road(wiring)
        height, description = self._y + 16, _text(f"{wiring.title}: {wiring.formula}")
        self.svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" font-family="{FONT}" role="img" '
            f'aria-label="{description}">'
            '<rect class="paper" width="100%" height="100%" fill="white"/>'
            f"{''.join(self._roads + self._boxes)}</svg>"
        )

    def _heading(self, wiring: Wiring) -> None:
        for line in textwrap.wrap(wiring.title, 30):
            self._line(line, 'font-size="18" font-weight="bold"')
        for formula in wiring.formula.splitlines():
            indent = "\xa0" * (len(formula) - len(formula.lstrip()))  # SVG drops plain spaces
            wrapper = textwrap.TextWrapper(_FORMULA_COLUMNS, indent, indent + "\xa0" * 2)
            for line in wrapper.wrap(formula.lstrip()):
                self._line(line, 'font-size="15"')
        for line in textwrap.wrap(wiring.blocks, 48):
            self._line(line, 'font-size="13" fill="#555555"')

    def _line(self, text: str, style: str) -> None:
        self._boxes.append(
            f'<text class="heading" x="14" y="{self._y}" {style}>{_text(text)}</text>'
        )
        self._y += 21

    def _main_road(self, wiring: Wiring) -> None:
        top = self._y
        self._y = self._operations(wiring.before, _MAIN_X, top + 16)
        for residual in wiring.stretches:
            self._residual(residual)
        end = self._y + 4
        self._roads += [
            f'<path class="main" d="M{_MAIN_X} {top}V{end}" stroke="{_ROAD}" stroke-width="20"/>',
            f'<path d="M{_MAIN_X} {top + 4}V{end}" stroke="white" stroke-width="2" '
            'stroke-dasharray="9 8"/>',
            f'<path class="arrow" d="M{_MAIN_X - 20} {end - 1}h40l-20 20z" fill="{_ROAD}"/>',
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


def roads_figure(
    cells: Sequence[CellRuns], wirings: Sequence[Wiring], opening: tuple[CellRuns, int] | None
) -> Figure | None:
    """Signal and gradient by block, first at the cell and step in `opening`. None if unmeasured."""
    cells = [cell for cell in cells if cell.has_measured("signal")]
    if not cells:
        return None
    first, step = opening or (cells[-1], 0)
    shown = [c for n, c in enumerate(cells) if n < _MOST_RUNS or c is first]
    seeds = max(1, min(_MOST_SEEDS, _MOST_RUNS // len(shown)))
    keys = varied_keys(shown)
    side = keys.index(PLACEMENT) if PLACEMENT in keys else 0 if keys else None  # set side by side
    runs = [
        _road(cell, run, keys, wirings)
        for cell in shown
        for run in [run for run in cell.runs if run.snapshots[0].signal][:seeds]
    ]
    start = next(run for run in runs if run["label"] == printable(first.label))
    controls = {
        "keys": [
            {"name": key_label(name), "levels": [*dict.fromkeys(run["levels"][n] for run in runs)]}
            for n, name in enumerate([*keys, "seed"])
        ],
        "side": side,
        "start": start["levels"],
        "step": step,
        "runs": runs,
    }
    caption = ROADS_CAPTION
    if len(shown) < len(cells):
        caption += f" Shown: {len(shown)} of the {len(cells)} cells."
    fixed = [n for n in range(len(keys) + 1) if n != side]
    beside = [run for run in runs if all(run["levels"][n] == start["levels"][n] for n in fixed)]
    panels = [_still(run, step, name) for name in ("signal", "gradient") for run in beside[:2]]
    title = "What is left of the input, block by block"
    figure = Figure("roads", title, caption, panels)
    return replace(figure, controls=controls | {"sheet": figure.sheet()})


def has_norm_on_road(cell: CellRuns, wirings: Sequence[Wiring]) -> bool | None:
    """Whether a norm sits on the main road. None if the blocks differ, or have no diagram."""
    answers = {wiring.has_norm_on_road for wiring in _wirings_of(cell, wirings)}
    return answers.pop() if len(answers) == 1 else None


def normed_blocks(wirings: Sequence[Wiring], depth: int) -> list[int]:
    """The blocks that one placement's wirings show to have a norm on the main road."""
    blocks = list(range(1, depth + 1))
    if wirings and all(wiring.has_norm_on_road for wiring in wirings):
        return blocks
    drawn: list[bool | None] = []
    for wiring in wirings:
        ends = re.findall(r"\d+", wiring.blocks.partition(",")[0])  # "block 1" or "blocks 2 to 8"
        drawn += [wiring.has_norm_on_road] * (int(ends[-1]) - int(ends[0]) + 1)
    return [n for n in blocks if len(drawn) == depth and drawn[n - 1]]  # else of another depth


def _wirings_of(cell: CellRuns, wirings: Sequence[Wiring]) -> list[Wiring]:
    label = factor_label(PLACEMENT, cell.spec.model.placement)
    return [wiring for wiring in wirings if wiring.title == label and not cell.record.target]


def _road(cell: CellRuns, run: RunRecord, keys: Sequence[str], wirings: Sequence[Wiring]) -> Spec:
    """What roads.js needs to draw one run."""
    depth = len(run.snapshots[0].signal)
    blocks = range(depth, 0, -math.ceil(depth / _MOST_BLOCKS))
    levels = [factor_label(k, cell.factors[k]) if k in cell.factors else "none" for k in keys]
    snapshots = [each for each in run.snapshots if each.signal]

    def by_step(measure: str) -> list[list[float | None]]:
        return [[short(getattr(each, measure)[n - 1]) for n in blocks] for each in snapshots]

    return {
        "label": printable(cell.label),
        "levels": [*map(printable, levels), f"seed {run.seed}"],
        "status": run.status,
        "normed": normed_blocks(_wirings_of(cell, wirings), depth),
        "blocks": list(blocks),
        "steps": [each.step for each in snapshots],
        "signal": by_step("signal"),
        "gradient": by_step("gradient"),
    }


def _still(run: Spec, step: int, measure: str) -> Spec:
    """A panel of one run at one step, for a file or a notebook, which have no controls."""
    moment = max(n for n, own in enumerate(run["steps"]) if own <= step)
    floor = 10.0**-_DECADES
    rows = [
        {"block": block, "value": max(value, floor), "floor": floor}
        for block, value in zip(run["blocks"], run[measure][moment], strict=True)
        if value is not None
    ]
    is_signal = measure == "signal"
    scale = {"type": "log", "domain": [floor, 1 if is_signal else 100], "clamp": True}
    name = "share of the input left" if is_signal else "gradient"
    encoding = {
        "x": quantity("value", name, scale=scale, axis=log_axis(tickCount=6)),
        "x2": {"field": "floor"},
        "y": category("block", "block", sort="descending"),
    }
    bars = layer("bar", encoding, color=BLUE if is_signal else ORANGE)
    title = f"{run['label']}, {run['levels'][-1]}, step {run['steps'][moment]:,}"
    return {"title": title, "height": 190, "data": {"values": rows}, **bars}
