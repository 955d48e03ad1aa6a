"""The tables and the stability map of a study that varies the learning rate."""

import math
from collections.abc import Sequence

from normlab.core.labels import cell_label, value_label
from normlab.core.spec import PLACEMENT, RATE, WARMUP
from normlab.core.text import number
from normlab.reporting.cells import CellRuns, varied_keys
from normlab.reporting.figure import (
    Figure,
    Ramp,
    Spec,
    category,
    colour_scale,
    layer,
    quantity,
    short,
    tooltip,
)
from normlab.reporting.line_layout import MOST_PANELS
from normlab.reporting.summary import Table
from normlab.studies.grid.verdict import RateSweep, Window

_MARKS = {"plateau": "p", "collapsed": "c", "diverged": "d"}


def sweep_table(sweeps: Sequence[RateSweep]) -> Table:
    rows = [
        [
            cell_label(dict(sweep.factors)),
            value_label(sweep.highest_rate or "none")
            + " (edge)" * (sweep.highest_rate == sweep.cells[-1].spec.train.lr),
            value_label(sweep.best.spec.train.lr) + " (edge)" * sweep.best_is_on_edge,
            f"{sweep.best.mean_score:.3f}",
            number(math.exp(sweep.best.mean_score)),
            f"{sweep.sensitivity:.2f}",
        ]
        for sweep in sweeps
    ]
    best = sweeps[0].best
    scores = ["Best loss" if best.in_nats else "Best log loss", best.measure.capitalize()]
    return Table(
        "Across learning rates",
        ["Recipe", "Highest rate that trains", "Best rate", *scores, "Sensitivity"],
        rows,
        "Sensitivity is the mean loss over the rates, each capped at the loss at init, less the "
        "best loss. Read it beside the best loss: a model that is bad at every rate scores well. "
        "(edge) marks an end of the grid.",
        frozenset(i for i, sweep in enumerate(sweeps) if sweep.highest_rate is None),
    )


def window_table(windows: Sequence[Window]) -> Table:
    return Table(
        "Where warmup decides",
        ["Recipe", "Rates at which it trains only with warmup"],
        [
            [cell_label(dict(w.factors)), ", ".join(map(value_label, w.rates)) or "none of these"]
            for w in windows
        ],
        "The window holds for this text and this size, and moves with both.",
    )


def _failing_level(cell: CellRuns) -> float:
    return cell.data.baselines.unigram if cell.data else math.exp(min(cell.cap(cell.runs[0]), 700))


def stability_figure(cells: Sequence[CellRuns]) -> Figure:
    """Placement by rate, with a panel for each warmup and each setting of any other key."""
    keys = [key for key in varied_keys(cells) if key != RATE]
    row_key = next((key for key in (PLACEMENT, WARMUP, *keys) if key in keys), None)
    low = math.exp(min(cell.mean_score for cell in cells))
    high = max(1.01 * low, *map(_failing_level, cells))
    measure = cells[0].measure
    grids: dict[str, list[Spec]] = {}
    for cell in cells:
        rest = cell.factors_among(key for key in keys if key != row_key)
        perplexity = math.exp(cell.mean_score)
        marks = {_MARKS.get(run.status, "") for run in cell.runs}
        grids.setdefault(cell_label(rest) if rest else "", []).append(
            {
                "row": cell_label(cell.factors_among(filter(None, [row_key]))),
                "rate": value_label(cell.spec.train.lr),
                "perplexity": short(perplexity),
                "text": f"{number(perplexity)} {marks.pop() if len(marks) == 1 else '*'}".strip(),
                "ink": "black" if perplexity > math.sqrt(low * high) else "white",
                "status": cell.outcome,
            }
        )
    rates = [value_label(rate) for rate in sorted({cell.spec.train.lr for cell in cells})]
    names = list(dict.fromkeys(row["row"] for rows in grids.values() for row in rows))
    x = category("rate", "peak learning rate", scale={"domain": rates}, axis={"labelAngle": 0})
    encoding = {
        "x": x,
        "y": category("row", None, scale={"domain": names}),
        "tooltip": tooltip(row="recipe", rate="rate", perplexity=measure, status="status"),
    }
    colour = quantity(
        "perplexity", measure, scale=colour_scale(low, high), legend={"format": ".4~g"}
    )
    text = layer("text", {"text": {"field": "text"}}, fontSize=12, fill={"expr": "datum.ink"})
    tiles = layer("rect", {"color": colour}, stroke="white")
    shared = {"encoding": encoding, "layer": [tiles, text]}
    panels = [
        {"title": title, "height": 32 * len(names), "data": {"values": rows}, **shared}
        for title, rows in list(grids.items())[:MOST_PANELS]
    ]
    reading = (
        f"Validation {measure}; dark is good. The letter c marks a collapse, "
        "p a plateau, d a divergence, and "
        "* seeds that disagree."
    )
    if WARMUP in keys:
        reading += " Warmup decides the outcome where a recipe is dark with it and yellow without."
    if len(grids) > MOST_PANELS:
        reading += f" Shown: the first {MOST_PANELS} of {len(grids)} panels."
    ramp = Ramp.of(measure, low, high)
    return Figure("stability", "The stability map", reading, panels, ramp=ramp)
