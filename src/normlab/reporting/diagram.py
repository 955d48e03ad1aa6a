"""Blocks as roads: a diagram of their wiring, and what is left of the input after each.

The main road is the residual path, and each sublayer is a side road.
"""

import math
import textwrap
from collections.abc import Sequence
from html import escape

from normlab.core.labels import factor_label, key_label
from normlab.core.records import RunRecord
from normlab.core.spec import PLACEMENT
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
    quantity,
    short,
)
from normlab.reporting.summary import printable

_WIDTH = 330
_MAIN_X, _SIDE_X = 78, 226
_BOX_HEIGHT, _GAP = 28, 14
_FORMULA_COLUMNS = 40
_ROAD, _SIDE_ROAD = "#39424e", "#8a94a0"
_FILLS = {"norm": "#F5C242", "layer": "#CFE6F7", "scale": "#FFFFFF", "other": "#E4E4E4"}
_POSTER_COLUMNS = 4
_MOST_RUNS, _MOST_BLOCKS, _MOST_SEEDS = 120, 24, 5
_DECADES = 12  # that a bar spans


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


def roads_figure(
    cells: Sequence[CellRuns], wirings: Sequence[Wiring], opening: tuple[CellRuns, int] | None
) -> Figure | None:
    """It opens on the cell and the step in `opening`. None if no signal was measured."""
    cells = [cell for cell in cells if cell.has_measured("signal")]
    if not cells:
        return None
    first, step = opening or (cells[-1], 0)
    shown = [c for n, c in enumerate(cells) if n < _MOST_RUNS or c is first]
    seeds = max(1, min(_MOST_SEEDS, _MOST_RUNS // len(shown)))
    keys = varied_keys(shown)
    side_key = PLACEMENT if PLACEMENT in keys else next(iter(keys), None)
    runs = [_run(cell, run, keys, wirings) for cell in shown for run in _measured(cell)[:seeds]]
    names = [*keys, "seed"]
    start = next(run for run in runs if run["label"] == printable(first.label))
    controls = {
        "keys": [
            {"name": key_label(name), "levels": [*dict.fromkeys(run["levels"][n] for run in runs)]}
            for n, name in enumerate(names)
        ],
        "side": names.index(side_key) if side_key else None,
        "start": start["levels"],
        "step": step,
        "decades": _DECADES,
        "runs": runs,
    }
    reading = (
        "The input enters at block 1, at the bottom. Blue shows how much of it is left after each "
        "block, going up. Orange shows the gradient, the correction that comes down from the "
        "output to each block. Yellow bands are norms on the main road. Bars are logarithmic: a "
        "full one is a trillion times an empty one, and 3e-9 means 3 billionths."
    )
    if len(shown) < len(cells):
        reading += f" Shown: {len(shown)} of the {len(cells)} cells."
    side = controls["side"]
    beside = [run for run in runs if _differ_only_at(run["levels"], start["levels"], side)]
    panels = [_still(run, step, name) for name in ("signal", "gradient") for run in beside[:2]]
    title = "What is left of the input, block by block"
    return Figure("roads", title, reading, panels, controls=controls)


def has_norm_on_road(cell: CellRuns, wirings: Sequence[Wiring]) -> bool:
    """In every block."""
    return _norms_on_road(cell, wirings) == {True}


def has_clear_road(cell: CellRuns, wirings: Sequence[Wiring]) -> bool:
    return _norms_on_road(cell, wirings) == {False}


def _norms_on_road(cell: CellRuns, wirings: Sequence[Wiring]) -> set[bool | None]:
    """For each way its blocks are wired. None where there is no diagram to tell from."""
    label = factor_label(PLACEMENT, cell.spec.model.placement)
    own = [wiring for wiring in wirings if wiring.title == label and not cell.record.target]
    roads = ([(*w.before, *each.skip, *each.after) for each in w.stretches] for w in own)
    return {
        any(op.kind == "norm" for part in road for op in part) if road else None for road in roads
    }


def _measured(cell: CellRuns) -> list[RunRecord]:
    return [run for run in cell.runs if run.snapshots[0].signal]


def _differ_only_at(levels: Sequence[str], others: Sequence[str], place: object) -> bool:
    return all(a == b or n == place for n, (a, b) in enumerate(zip(levels, others, strict=True)))


def _run(cell: CellRuns, run: RunRecord, keys: Sequence[str], wirings: Sequence[Wiring]) -> Spec:
    depth = len(run.snapshots[0].signal)
    blocks = range(depth, 0, -math.ceil(depth / _MOST_BLOCKS))
    levels = [factor_label(k, cell.factors[k]) if k in cell.factors else "none" for k in keys]
    snapshots = [each for each in run.snapshots if each.signal]
    return {
        "label": printable(cell.label),
        "levels": [*map(printable, levels), f"seed {run.seed}"],
        "status": run.status,
        "hasRoadNorm": has_norm_on_road(cell, wirings),
        "blocks": list(blocks),
        "steps": [each.step for each in snapshots],
        **{
            name: [
                [short(getattr(each, name)[block - 1]) for block in blocks] for each in snapshots
            ]
            for name in ("signal", "gradient")
        },
    }


def _still(run: Spec, step: int, measure: str) -> Spec:
    """One moment, for a file or a notebook."""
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
        "x": quantity("value", name, scale=scale, axis={"format": "~e", "tickCount": 6}),
        "x2": {"field": "floor"},
        "y": category("block", "block", sort="descending"),
    }
    bars = layer("bar", encoding, color=BLUE if is_signal else ORANGE)
    title = f"{run['label']}, step {run['steps'][moment]:,}"
    return {"title": title, "height": 190, "data": {"values": rows}, **bars}
