"""The blocks side by side on their main roads: the input going up, and the gradient coming down."""

import math
from collections.abc import Sequence

from normlab.core.labels import factor_label, key_label
from normlab.core.records import RunRecord
from normlab.core.spec import PLACEMENT
from normlab.core.text import printable
from normlab.core.wiring import Wiring
from normlab.reporting.cells import CellRuns, varied_keys
from normlab.reporting.figure import BLUE, ORANGE, Figure, Spec, category, layer, quantity, short

_MOST_RUNS, _MOST_BLOCKS, _MOST_SEEDS = 120, 24, 5
_DECADES = 12  # that a bar spans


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
