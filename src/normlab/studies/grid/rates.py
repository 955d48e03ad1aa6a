"""How recipes fare across learning rates: on a grid, in a search, or on one rising ramp."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from normlab.core.labels import cell_label, value_label
from normlab.core.records import RunRecord, perplexity
from normlab.core.spec import PLACEMENT, RATE, WARMUP
from normlab.core.text import first_few, listing, number
from normlab.probe.judging.thresholds import FEWEST_STEPS
from normlab.reporting.cells import (
    CellRuns,
    Estimate,
    Factors,
    by_rate,
    estimate,
    grouped,
    varied_keys,
)
from normlab.reporting.figure import (
    BLUE,
    ColourScale,
    Figure,
    Spec,
    category,
    layer,
    log_axis,
    quantity,
    short,
    tooltip,
)
from normlab.reporting.finding import HIGHER_RATES, LOWER_RATES, Answer, scaled_rates, within
from normlab.reporting.line_layout import MOST_PANELS
from normlab.reporting.summary import Table
from normlab.reporting.tables import estimate_columns, table_of
from normlab.studies.grid.warmup import model_name, warmup_pair
from normlab.studies.search import Look, highest_start, open_edge, safe_rate

_MARKS = {"plateau": "p", "collapsed": "c", "diverged": "d"}
_MOST_DRAWN = 60
_MARGIN = math.log(1.05)


def best_cell(cells: Sequence[CellRuns]) -> CellRuns:
    """The best of those with the most seeds, since means over other seeds cannot be compared."""
    return min(cells, key=lambda cell: (-len(cell.record.runs), cell.mean_score))


@dataclass(frozen=True)
class RateSweep:
    """Cells that differ in the rate alone, lowest first. Each has at least one result."""

    factors: Factors
    cells: list[CellRuns]
    gap: Estimate | None = None  # at its best rate, to the reference at its own; see `ranked`

    @property
    def label(self) -> str:
        return cell_label(dict(self.factors))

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
        return fmean(losses) - min(losses)


@dataclass(frozen=True)
class Window:
    """The rates at which a recipe trains in every seed with warmup, and in none without."""

    factors: Factors
    rates: list[float]
    tried: list[float]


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
            found.append(Window(factors, sorted(deciding), sorted(pairs)))
    return found


def _no_worse_than_at_init(cell: CellRuns) -> float:
    return fmean(
        min(
            (cell.score(loss) for loss in (run.loss, run.initial_loss) if loss is not None),
            default=cell.cap(run),
        )
        for run in cell.runs
    )


def ranked(sweeps: Sequence[RateSweep]) -> list[list[RateSweep]]:
    """The placements, best first, under each setting of the other keys.

    Their gaps are to pre-norm, or else to the first placement. The intervals hold together.
    """
    by_best = {id(sweep.best): sweep for sweep in sweeps}
    groups = grouped((sweep.best for sweep in sweeps), across=[RATE, PLACEMENT]).values()

    def with_gap(cell: CellRuns, rivals: Sequence[CellRuns]) -> RateSweep:
        reference = next((c for c in rivals if c.factors.get(PLACEMENT) == "pre"), rivals[0])
        if cell is reference or cell.fails or reference.fails:
            return by_best[id(cell)]
        return replace(by_best[id(cell)], gap=cell.gap_to(reference, len(sweeps) - len(groups)))

    return [[with_gap(c, own) for c in sorted(own, key=lambda c: c.mean_score)] for own in groups]


def about_rates(sweeps: Sequence[RateSweep], found: Sequence[Window], is_search: bool) -> Answer:
    cells = by_rate(cell for sweep in sweeps for cell in sweep.cells)
    working = [sweep for sweep in sweeps if not sweep.best.fails]
    if not working:
        headline = "No rate that was tried trained. Try lower rates, or more steps."
        return Answer(headline, [], scaled_rates(cells[0], LOWER_RATES))
    groups = ([sweep for sweep in group if not sweep.best.fails] for group in ranked(sweeps))
    said = [text for group in groups if group for text in _at_best_rates(group, is_search)]
    inside = [sweep for sweep in working if not sweep.best_is_on_edge]
    remarks = {
        "Not every seed trains at the best rate of {}.": [s for s in sweeps if not s.best.trains],
        "The best rate is on the edge of the grid for {}: a wider one may change the order.": [
            sweep for sweep in working if sweep.best_is_on_edge
        ],
        "For {}, an edge is within the seeds' spread, so a better rate may lie further out.": [
            sweep for sweep in inside if is_search and open_edge(sweep.cells, sweep.best)
        ],
    }
    said += [t.format(first_few([s.label for s in own], 6)) for t, own in remarks.items() if own]
    if is_search or not found:
        return Answer(said[0], said[1:])
    deciding = [
        listing([*map(value_label, window.rates)])
        + f" for {cell_label(dict(window.factors))}" * bool(window.factors)
        for window in found
        if window.rates
    ]
    if deciding:
        opening = "Warmup decides whether the model trains at these rates"
        return Answer(f"{opening}: {first_few(deciding, 6)}.", said)
    headline = "At none of these rates does warmup decide in every seed whether a model trains."
    if all(cell.trains for cell in cells):
        return Answer(headline, said, scaled_rates(cells[-1], HIGHER_RATES))
    return Answer(headline, [*said, "The window may lie between two rates of the grid."])


def _at_best_rates(group: Sequence[RateSweep], is_search: bool) -> Iterator[str]:
    where = tuple(item for item in group[0].factors if item[0] != PLACEMENT)
    reached = [
        f"{model_name(best)} reaches {best.measure} {best.loss_text} at {value_label(best.rate)}"
        for best in (sweep.best for sweep in group)
    ]
    yield within(where, f"at the best rate, {first_few(reached, 3)}.")
    verdicts: dict[str, list[str]] = {}
    for sweep in group:
        if gap := sweep.gap:
            verdict = "clearly worse" if gap.above(0) else "too close to call with these seeds"
            verdict = "clearly better" if gap.below(0) else verdict
            verdicts.setdefault(verdict, []).append(model_name(sweep.best))
    if is_search and verdicts:
        reference = next(sweep.best for sweep in group if not sweep.gap)
        parts = "; ".join(f"{verdict}: {listing(names)}" for verdict, names in verdicts.items())
        yield within(where, f"against {model_name(reference)}, {parts}.")


def sweep_table(sweeps: Sequence[RateSweep], is_search: bool) -> Table:
    """Each recipe at its best rate: ranked after a search, and else with its stability."""
    sweeps = [sweep for group in ranked(sweeps) for sweep in group] if is_search else sweeps
    rows = []
    for sweep in sweeps:
        best, highest = sweep.best, sweep.highest_rate
        row = {"Recipe": sweep.label, "Parameters": f"{best.runs[0].parameters:,}"}
        row["Best rate"] = value_label(best.rate) + " (edge)" * sweep.best_is_on_edge
        row |= estimate_columns(best.measure.capitalize(), best.loss)
        row[best.measure.capitalize()] += f" ({best.outcome})" * (not best.trains)
        if not is_search:
            edge = " (edge)" * (highest == sweep.cells[-1].rate)
            row["Best loss" if best.in_nats else "Best log loss"] = f"{best.mean_score:.3f}"
            row["Highest rate that trains"] = value_label(highest or "none") + edge
            row["Sensitivity"] = f"{sweep.sensitivity:.2f}"
        elif sweep.gap:
            row["Ratio"] = sweep.gap.text
        rows.append(row)
    note = (
        "The first seed chose each rate, and every seed then ran at it. Ratios are to pre-norm, or "
        "else to the first placement. They are paired by seed, and their intervals hold together."
        if is_search
        else "Sensitivity is the mean loss over the rates, each capped at the loss at init, less "
        "the best loss. A model that is bad at every rate scores well."
    )
    title = "Each at its best rate" if is_search else "Across learning rates"
    return table_of(title, rows, note, (not sweep.best.trains for sweep in sweeps))


def window_table(found: Sequence[Window]) -> Table:
    headers = ["Recipe", "Rates at which it trains only with warmup"]
    rows = [
        [cell_label(dict(each.factors)), ", ".join(map(value_label, each.rates)) or "none of these"]
        for each in found
    ]
    note = "The window holds for this text and this size, and moves with both."
    return Table("Where warmup decides", headers, rows, note)


def highest_rate_table(looks: dict[Factors, list[Look]]) -> Table:
    rows = []
    for recipe, own in sorted(looks.items(), key=lambda item: -(highest_start(item[1]) or 0)):
        collapses = min((look.rate for look in own if look.start == "collapses"), default=None)
        rates = (safe_rate(own), highest_start(own), collapses)
        rows.append([cell_label(dict(recipe)), *(value_label(r or "none seen") for r in rates)])
    note = (
        f"From the short runs of check --quick, which need {FEWEST_STEPS} steps, on one or two "
        "seeds: another may collapse at a lower rate. A model may start and still end worse."
    )
    headers = ["Recipe", "Highest safe rate", "Highest that starts", "Lowest that collapses"]
    return Table("Without warmup", headers, rows, note)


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
        mean = math.exp(cell.mean_score)
        marks = {_MARKS.get(run.status, "") for run in cell.runs}
        grids.setdefault(cell_label(rest) if rest else "", []).append(
            {
                "row": cell_label(cell.factors_among(filter(None, [row_key]))),
                "rate": value_label(cell.rate),
                "perplexity": short(mean),
                "text": f"{number(mean)} {marks.pop() if len(marks) == 1 else '*'}".strip(),
                "ink": "black" if mean > math.sqrt(low * high) else "white",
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
    caption = (
        f"Validation {measure}; dark is good. The letter c marks a collapse, p a plateau, d a "
        "divergence, and * seeds that disagree."
    )
    if len(grids) > MOST_PANELS:
        caption += f" Shown: the first {MOST_PANELS} of {len(grids)} panels."
    return Figure("stability", "The stability map", caption, panels, colours=scale)


def best_figure(sweeps: Sequence[RateSweep]) -> Figure | None:
    """The seeds of each recipe that trains, at its best rate."""
    shown = [s for group in ranked(sweeps) for s in group if not s.best.fails][:_MOST_DRAWN]
    if len(shown) < 2:
        return None
    rows = [
        {"recipe": sweep.label, "seed": seed, "value": short(math.exp(score))}
        | {"mean": short(math.exp(sweep.best.mean_score)), "rate": sweep.best.rate}
        for sweep in shown
        for seed, score in sweep.best.scores.items()
    ]
    measure = shown[0].best.measure
    scale = {"type": "log", "nice": False, "padding": 10}
    x = quantity("value", f"validation {measure}", scale=scale, axis=log_axis())
    y = category("recipe", None, sort=None, axis={"grid": True})
    tips = tooltip(recipe="recipe", seed="seed", rate="rate", value=measure)
    marks = [
        layer("tick", {"x": x | {"field": "mean"}}, color=BLUE, thickness=2.5),
        layer("circle", {"x": x, "tooltip": tips}, color=BLUE, size=45, opacity=0.55),
    ]
    panel = {"height": 26 * len(shown), "data": {"values": rows}, "encoding": {"y": y}}
    caption = "A dot is one seed, and a bar their geometric mean; further left is better."
    if len(shown) < len(sweeps):
        caption += f" Shown: {len(shown)} of the {len(sweeps)} recipes, without any that fail."
    return Figure("best", "The seeds at each best rate", caption, [panel | {"layer": marks}])


def is_range_test(cells: Sequence[CellRuns]) -> bool:
    """True if every cell warms up for its whole run, and is validated on the way."""
    trains = [cell.spec.train for cell in cells]
    return all(train.validate_every and train.warmup == train.steps for train in trains)


def survivals(cells: Sequence[CellRuns]) -> list[tuple[CellRuns, Estimate | None]]:
    """A range test's cells, each with the log of the highest rate that it survives, best first.

    The rate is None if a seed never gained on its start.
    """
    found = []
    for cell in (cell for cell in cells if cell.scores) if is_range_test(cells) else ():
        rates = [_last_gain(cell, run)[0] for run in cell.runs]
        found.append((cell, estimate([*map(math.log, rates)]) if all(rates) else None))
    return sorted(found, key=lambda pair: -pair[1].mean if pair[1] else math.inf)


def _last_gain(cell: CellRuns, run: RunRecord) -> tuple[float, float]:
    """The rate at the first validation near the run's lowest score, and that score.

    The rate is 0 if that is the validation before any update.
    """
    start = cell.cap(run) if run.initial_loss is None else cell.score(run.initial_loss)
    scored = [(p.rate, cell.score(p.loss)) for p in run.validation if p.loss is not None]
    scored.insert(0, (0.0, start))
    lowest = min(score for _, score in scored)
    return next(rate for rate, score in scored if score <= lowest + _MARGIN), lowest


def _lowest_score(cell: CellRuns) -> float:
    return fmean(_last_gain(cell, run)[1] for run in cell.runs)


def survival_table(cells: Sequence[CellRuns]) -> Table:
    rows = [
        {"Cell": cell.label, **estimate_columns("Rate", rate)}
        | {f"Lowest {cell.measure}": number(perplexity(_lowest_score(cell)))}
        for cell, rate in survivals(cells)
    ]
    note = (
        f"The rate at which validation first comes within {math.expm1(_MARGIN):.0%} of the run's "
        "lowest: beyond it, the run stalls or gets worse. The geometric mean over seeds."
    )
    return table_of("The highest rate survived", rows, note)


def about_survival(cells: Sequence[CellRuns]) -> Answer:
    gains, said = [], []
    for cell, rate in survivals(cells):
        name = f"“{cell.label}”"
        if rate is None:
            said.append(f"A run of {name} never gained: the ramp ends too low, or rises too fast.")
            continue
        gains.append(f"{name} gains up to {rate.value_text}")
        if math.exp(rate.mean) > 0.9 * cell.rate:
            said.append(f"The ramp ends too low to tell for {name}.")
        if cell.data and _lowest_score(cell) > math.log(cell.data.baselines.unigram) - _MARGIN:
            said.append(f"Nothing beyond the unigram is gained by {name}.")
    if not gains:
        return Answer(said[0], said[1:])
    said.insert(0, "A run also stops gaining once it has learned what it can, whatever its rate.")
    return Answer(f"As the rate rises, {', and '.join(gains[:1] + gains[1:][-1:])}.", said)
