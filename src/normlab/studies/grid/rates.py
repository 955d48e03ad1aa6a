"""How a recipe fares across a grid of learning rates: the finding, the tables and the map."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from normlab.core.labels import cell_label, value_label
from normlab.core.spec import PLACEMENT, RATE, WARMUP
from normlab.core.text import first_few, listing, number
from normlab.reporting.cells import CellRuns, Factors, by_rate, grouped, varied_keys
from normlab.reporting.figure import ColourScale, Figure, Spec, category, layer, short, tooltip
from normlab.reporting.finding import HIGHER_RATES, LOWER_RATES, Answer, scaled_rates, within
from normlab.reporting.line_layout import MOST_PANELS
from normlab.reporting.summary import Table
from normlab.studies.grid.warmup import model_name, warmup_pair

_MARKS = {"plateau": "p", "collapsed": "c", "diverged": "d"}


def best_cell(cells: Sequence[CellRuns]) -> CellRuns:
    """The best of those with the most seeds, since means over other seeds cannot be compared."""
    return min(cells, key=lambda cell: (-len(cell.record.runs), cell.mean_score))


@dataclass(frozen=True)
class RateSweep:
    """Cells that differ in the rate alone, lowest first. Each has at least one result."""

    factors: Factors
    cells: list[CellRuns]

    @property
    def highest_rate(self) -> float | None:
        """The highest rate at which every seed trained."""
        return max((cell.rate for cell in self.cells if cell.trains), default=None)

    @property
    def best(self) -> CellRuns:
        return best_cell(self.cells)

    @property
    def best_is_on_edge(self) -> bool:
        return self.best is self.cells[0] or self.best is self.cells[-1]

    @property
    def sensitivity(self) -> float:
        """Wortsman et al. 2023: the mean over rates of min(final, initial loss), less the best."""
        losses = [_no_worse_than_at_init(cell) for cell in self.cells]
        return statistics.fmean(losses) - min(losses)


@dataclass(frozen=True)
class Window:
    """The rates at which a recipe trains in every seed with warmup, and in none without."""

    factors: Factors
    rates: list[float]
    tried: list[float]
    mixed: list[float]  # where the seeds of an arm disagree


def rate_sweeps(cells: Sequence[CellRuns]) -> list[RateSweep]:
    scored = [cell for cell in cells if cell.scores and RATE in cell.factors]
    return [
        RateSweep(factors, by_rate(group))
        for factors, group in grouped(scored, across=[RATE]).items()
        if len(group) > 1
    ]


def windows(cells: Sequence[CellRuns]) -> list[Window]:
    found = []
    swept = [cell for cell in cells if RATE in cell.factors]
    for factors, group in grouped(swept, across=[RATE, WARMUP]).items():
        arms = grouped(group, across=[WARMUP]).values()
        pairs = {pair.short.rate: pair for each in arms if (pair := warmup_pair(each))}
        if pairs:
            deciding = [rate for rate, pair in pairs.items() if pair.needs_warmup]
            mixed = [
                rate
                for rate, pair in pairs.items()
                if not all(c.trains or c.fails for c in (pair.short, pair.long))
            ]
            found.append(Window(factors, sorted(deciding), sorted(pairs), sorted(mixed)))
    return found


def _no_worse_than_at_init(cell: CellRuns) -> float:
    return statistics.fmean(
        min(
            (cell.score(loss) for loss in (run.loss, run.initial_loss) if loss is not None),
            default=cell.cap(run),
        )
        for run in cell.runs
    )


def across_rates(sweeps: Sequence[RateSweep], found: Sequence[Window]) -> Answer:
    all_cells = by_rate(cell for sweep in sweeps for cell in sweep.cells)
    if not any(cell.trains for cell in all_cells):
        headline = "No rate in the grid trained in every seed. Try lower rates, or more steps."
        return Answer(headline, [], scaled_rates(all_cells[0], LOWER_RATES))
    details = _at_best_rates(sweeps)
    working = [sweep for sweep in sweeps if sweep.highest_rate]
    if on_edge := [sweep for sweep in working if sweep.best_is_on_edge]:
        names = "; ".join(cell_label(dict(sweep.factors)) for sweep in on_edge[:3])
        more = f" and {len(on_edge) - 3} more" if len(on_edge) > 3 else ""
        details.append(
            f"The best rate lies on the edge of the grid for {names}{more}: a wider grid may "
            "find a better one, and change the order."
        )
    if not found:
        return Answer(details[0], details[1:])
    if mixed := sorted({rate for window in found for rate in window.mixed}):
        details.append(
            f"At {listing(list(map(value_label, mixed)))}, some seeds train and others do not, so "
            "warmup may matter there too."
        )
    deciding = [
        listing(list(map(value_label, window.rates)))
        + (f" for {cell_label(dict(window.factors))}" if window.factors else "")
        for window in found
        if window.rates
    ]
    if deciding:
        opening = "Warmup decides whether the model trains at these rates"
        return Answer(f"{opening}: {first_few(deciding, 6)}.", details)
    headline = "At none of these rates does warmup decide in every seed whether a model trains."
    if all(cell.trains for cell in all_cells):
        return Answer(headline, details, scaled_rates(all_cells[-1], HIGHER_RATES))
    return Answer(headline, [*details, "The window may lie between two rates of the grid."])


def _at_best_rates(sweeps: Sequence[RateSweep]) -> list[str]:
    """Compare placements, each at its own best rate, within each setting of the other keys."""
    bests = [sweep.best for sweep in sweeps]
    varied = any(PLACEMENT in cell.factors for cell in bests)
    said = []
    for where, group in grouped(bests, across=[RATE, PLACEMENT]).items():
        ranked = sorted((c for c in group if not c.fails), key=lambda c: c.mean_score)
        if not ranked:
            said.append(within(where, "no rate in the grid trains."))
            continue
        shown = ranked if len(ranked) <= 4 else [*ranked[:3], ranked[-1]]
        parts = [
            f"{model_name(c)} reaches {c.measure} {c.loss_text} at {value_label(c.rate)}"
            for c in shown
        ]
        if len(shown) < len(ranked):
            parts[-1] = f"last, {parts[-1]}"
        opening = "each at its own best rate" if varied else "at its best rate"
        said.append(within(where, f"{opening}: {'; '.join(parts)}."))
    return said


def sweep_table(sweeps: Sequence[RateSweep]) -> Table | None:
    if not sweeps:
        return None
    rows = [
        [
            cell_label(dict(sweep.factors)),
            value_label(sweep.highest_rate or "none")
            + " (edge)" * (sweep.highest_rate == sweep.cells[-1].rate),
            value_label(sweep.best.rate) + " (edge)" * sweep.best_is_on_edge,
            f"{sweep.best.mean_score:.3f}",
            sweep.best.loss_text,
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


def window_table(found: Sequence[Window]) -> Table | None:
    headers = ["Recipe", "Rates at which it trains only with warmup"]
    rows = [
        [cell_label(dict(each.factors)), ", ".join(map(value_label, each.rates)) or "none of these"]
        for each in found
    ]
    note = "The window holds for this text and this size, and moves with both."
    return Table("Where warmup decides", headers, rows, note) if rows else None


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
                "rate": value_label(cell.rate),
                "perplexity": short(perplexity),
                "text": f"{number(perplexity)} {marks.pop() if len(marks) == 1 else '*'}".strip(),
                "ink": "black" if perplexity > math.sqrt(low * high) else "white",
                "status": cell.outcome,
            }
        )
    rates = [value_label(rate) for rate in sorted({cell.rate for cell in cells})]
    names = list(dict.fromkeys(row["row"] for rows in grids.values() for row in rows))
    x = category("rate", "peak learning rate", scale={"domain": rates}, axis={"labelAngle": 0})
    encoding = {
        "x": x,
        "y": category("row", None, scale={"domain": names}),
        "tooltip": tooltip(row="recipe", rate="rate", perplexity=measure, status="status"),
    }
    scale = ColourScale(measure, low, high)
    text = layer("text", {"text": {"field": "text"}}, fontSize=12, fill={"expr": "datum.ink"})
    tiles = layer("rect", {"color": scale.encoding("perplexity", format=".4~g")}, stroke="white")
    shared = {"encoding": encoding, "layer": [tiles, text]}
    panels = [
        {"title": title, "height": 32 * len(names), "data": {"values": rows}, **shared}
        for title, rows in list(grids.items())[:MOST_PANELS]
    ]
    reading = (
        f"Validation {measure}; dark is good. The letter c marks a collapse, p a plateau, d a "
        "divergence, and * seeds that disagree."
    )
    if WARMUP in keys:
        reading += " Warmup decides the outcome where a recipe is dark with it and yellow without."
    if len(grids) > MOST_PANELS:
        reading += f" Shown: the first {MOST_PANELS} of {len(grids)} panels."
    return Figure("stability", "The stability map", reading, panels, ramp=scale)
