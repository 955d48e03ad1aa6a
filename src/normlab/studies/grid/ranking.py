"""Recipes in order: each at its own best rate, or by the highest that it survives on a ramp."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from normlab.core.labels import cell_label, value_label
from normlab.core.records import RunRecord, perplexity
from normlab.core.spec import PLACEMENT, RATE
from normlab.core.text import count, listing, number
from normlab.probe.judging.thresholds import FEWEST_STEPS
from normlab.reporting.cells import CellRuns, Estimate, Factors, estimate, grouped
from normlab.reporting.figure import BLUE, Figure, category, layer, quantity, short, tooltip
from normlab.reporting.finding import LOWER_RATES, Answer, fate, scaled_rates, within
from normlab.reporting.summary import Table
from normlab.reporting.tables import INTERVAL, estimate_columns
from normlab.studies.grid.rates import RateSweep
from normlab.studies.grid.warmup import model_name
from normlab.studies.search import Look, highest_safe, open_edge

_MOST_DRAWN = 60
_MARGIN = math.log(1.05)
_LATE = 0.9  # of the peak rate


@dataclass(frozen=True)
class Standing:
    sweep: RateSweep
    where: Factors  # the keys that it shares with those it is ranked among
    reference: CellRuns  # pre-norm, or else the first placement, at its own best rate
    gap: Estimate | None  # to the reference, paired by seed; the intervals hold together

    @property
    def label(self) -> str:
        return cell_label(dict(self.sweep.factors))


def standings(sweeps: Sequence[RateSweep]) -> list[Standing]:
    """The recipes, best first, within each setting of the keys other than the placement."""
    by_best = {id(sweep.best): sweep for sweep in sweeps}
    groups = grouped((sweep.best for sweep in sweeps), across=[RATE, PLACEMENT])
    comparisons, found = len(sweeps) - len(groups), []
    for where, bests in groups.items():
        reference = next((c for c in bests if c.factors.get(PLACEMENT) == "pre"), bests[0])
        for cell in sorted(bests, key=lambda cell: cell.mean_score):
            is_comparable = cell is not reference and not (cell.fails or reference.fails)
            gap = cell.gap_to(reference, comparisons) if is_comparable else None
            found.append(Standing(by_best[id(cell)], where, reference, gap))
    return found


def ranking_table(ranked: Sequence[Standing]) -> Table:
    references = {model_name(each.reference) for each in ranked if each.gap}
    name = references.pop() if len(references) == 1 else "the first"
    has_gaps = any(each.gap for each in ranked)
    rows = []
    for each in ranked:
        best = each.sweep.best
        row = [each.label, f"{best.runs[0].parameters:,}"]
        row.append(value_label(best.rate) + " (edge)" * each.sweep.best_is_on_edge)
        row += estimate_columns(best.loss, best.is_capped)
        gap = estimate_columns(each.gap) if each.gap else ["1" * (best is each.reference), ""]
        rows.append(row + gap * has_gaps)
    headers = ["Recipe", "Parameters", "Best rate", ranked[0].sweep.best.measure.capitalize()]
    note = "The first seed chose each rate, and every seed then ran at it."
    note += f" Ratios to {name} are paired by seed, and their intervals hold together." * has_gaps
    unsafe = frozenset(n for n, each in enumerate(ranked) if not each.sweep.best.trains)
    for n in unsafe:
        rows[n][3] += f" ({ranked[n].sweep.best.outcome})"
    headers += [INTERVAL, *[f"Ratio to {name}", INTERVAL] * has_gaps]
    return Table("Each at its best rate", headers, rows, note, unsafe)


def highest_rate_table(looks: dict[Factors, list[Look]]) -> Table:
    rows = []
    for recipe, own in sorted(looks.items(), key=lambda item: -(safe_rate(item[1]) or 0)):
        collapses = min((look.rate for look in own if look.start == "collapses"), default=None)
        rates = (safe_rate(own), collapses)
        rows.append([cell_label(dict(recipe)), *(value_label(r or "none seen") for r in rates)])
    note = (
        "From the short runs of check --quick, on two seeds at most: another seed may collapse at "
        "a lower rate. A model may start at a rate and still end worse."
    )
    safe = [look for own in looks.values() if (look := highest_safe(own))]
    if any(len(look.runs) == 1 for look in safe):
        note += " Some rest on one seed."
    if any(own[0].cell.spec.train.steps < FEWEST_STEPS for own in looks.values()):
        note += f" Under {FEWEST_STEPS} steps, a run is too short to show that it starts."
    headers = ["Recipe", "Highest rate that starts", "Lowest that collapses"]
    return Table("Without warmup", headers, rows, note)


def safe_rate(looks: Sequence[Look]) -> float | None:
    safe = highest_safe(looks)
    return safe.rate if safe else None


def ranking_finding(ranked: Sequence[Standing]) -> Answer:
    trained = [each for each in ranked if not each.sweep.best.fails]
    if not trained:
        lowest = ranked[0].sweep.cells[0]
        headline = "No rate that was tried trained. Try lower rates, or more steps."
        return Answer(headline, [], scaled_rates(lowest, LOWER_RATES))
    said = []
    for where in dict.fromkeys(each.where for each in trained):
        said += _compared([each for each in trained if each.where == where])
    said += [
        f"At its best rate, {each.label} {fate(each.sweep.best)}."
        for each in trained
        if not each.sweep.best.trains
    ]
    if failed := [each.label for each in ranked if each.sweep.best.fails]:
        said.append(f"No rate that was tried trains {listing(failed)}.")
    if on_edge := [each.label for each in trained if each.sweep.best_is_on_edge]:
        said.append(f"The best rate is still the highest or lowest tried for {listing(on_edge)}.")
    inside = [each for each in trained if not each.sweep.best_is_on_edge]
    if noisy := [each.label for each in inside if open_edge(each.sweep.cells, each.sweep.best)]:
        said.append(
            f"For {listing(noisy)}, the highest or lowest rate tried is as good as the best, "
            "within the seeds' spread, so a better rate may lie further out."
        )
    return Answer(said[0], said[1:])


def _compared(group: Sequence[Standing]) -> list[str]:
    where, best = group[0].where, group[0].sweep.best
    reached = f"{best.measure} {best.loss_text} at {value_label(best.rate)}"
    if len(group) == 1:
        return [within(where, f"at its best rate, {model_name(best)} reaches {reached}.")]
    opening = f"each at its own best rate, {model_name(best)} ends lowest: {reached}."
    gaps = {model_name(each.sweep.best): each.gap for each in group if each.gap}
    better = [name for name, gap in gaps.items() if gap.below(0)]
    worse = [name for name, gap in gaps.items() if gap.above(0)]
    parts = [f"clearly better: {listing(better)}"] * bool(better)
    parts += [f"clearly worse: {listing(worse)}"] * bool(worse)
    if unclear := [name for name in gaps if name not in better + worse]:
        names = listing(unclear) if len(unclear) < 4 else count(len(unclear), "placement")
        reason = "too close to call with these seeds" if len(best.scores) > 1 else "no verdict"
        parts.append(f"{reason}: {names}")
    against = f"against {model_name(group[0].reference)}, {'; '.join(parts)}."
    return [within(where, opening), *[within(where, against)] * bool(parts)]


def ranking_figure(ranked: Sequence[Standing]) -> Figure | None:
    shown = [each for each in ranked if not each.sweep.best.fails][:_MOST_DRAWN]
    if len(shown) < 2:
        return None
    rows = [
        {"recipe": each.label, "seed": seed, "value": short(math.exp(score))}
        | {"mean": short(math.exp(best.mean_score)), "rate": best.rate}
        for each in shown
        for best in [each.sweep.best]
        for seed, score in best.scores.items()
    ]
    measure = shown[0].sweep.best.measure
    scale = {"type": "log", "nice": False, "padding": 10}
    x = quantity("value", f"validation {measure}", scale=scale, axis={"format": "~g"})
    y = category("recipe", None, sort=None, axis={"grid": True})
    tips = tooltip(recipe="recipe", seed="seed", rate="rate", value=measure)
    marks = [
        layer("tick", {"x": x | {"field": "mean"}}, color=BLUE, thickness=2.5),
        layer("circle", {"x": x, "tooltip": tips}, color=BLUE, size=45, opacity=0.55),
    ]
    panel = {"height": 26 * len(shown), "data": {"values": rows}, "encoding": {"y": y}}
    reading = "A dot is one seed, and a bar their geometric mean; further left is better."
    if len(shown) < len(ranked):
        reading += f" Shown: {len(shown)} of the {len(ranked)} recipes, without any that fail."
    return Figure("best", "The seeds at each best rate", reading, [panel | {"layer": marks}])


@dataclass(frozen=True)
class Survival:
    """How high a rate a cell survives in a range test, whose rate rises for the whole run."""

    cell: CellRuns
    log_rate: Estimate | None  # None if a seed never gained on its start
    lowest: float  # the mean over seeds of each run's lowest score

    @property
    def outlasts_ramp(self) -> bool:
        peak = self.cell.rate
        return self.log_rate is not None and math.exp(self.log_rate.mean) > _LATE * peak

    @property
    def stops_at_unigram(self) -> bool:
        unigram = self.cell.data.baselines.unigram if self.cell.data else math.inf
        return self.log_rate is not None and self.lowest > math.log(unigram) - _MARGIN


def survivals(cells: Sequence[CellRuns]) -> list[Survival]:
    """A range test's cells, highest first. Empty unless each warms up for its whole run."""
    trains = [cell.spec.train for cell in cells]
    if not all(train.validate_every and train.warmup == train.steps for train in trains):
        return []
    found = []
    for cell in (cell for cell in cells if cell.scores):
        rates, lowest = zip(*(_last_gain(cell, run) for run in cell.runs), strict=True)
        log_rate = estimate([*map(math.log, rates)]) if all(rates) else None
        found.append(Survival(cell, log_rate, fmean(lowest)))
    return sorted(found, key=lambda each: -each.log_rate.mean if each.log_rate else math.inf)


def _last_gain(cell: CellRuns, run: RunRecord) -> tuple[float, float]:
    """The rate at the first validation near the run's lowest score, and that score.

    The rate is 0 if that is the validation before any update.
    """
    start = cell.cap(run) if run.initial_loss is None else cell.score(run.initial_loss)
    scored = [(p.rate, cell.score(p.loss)) for p in run.validation if p.loss is not None]
    scored.insert(0, (0.0, start))
    lowest = min(score for _, score in scored)
    return next(rate for rate, score in scored if score <= lowest + _MARGIN), lowest


def survival_table(found: Sequence[Survival]) -> Table | None:
    if not found:
        return None
    rows = []
    for each in found:
        rate, interval = estimate_columns(each.log_rate)
        rate += " (edge)" * each.outlasts_ramp
        rows.append([each.cell.label, rate, interval, number(perplexity(each.lowest))])
    measure = found[0].cell.measure
    return Table(
        "The highest rate survived",
        ["Cell", "Rate", INTERVAL, f"Lowest {measure}"],
        rows,
        f"The rate at which validation {measure} first comes within {math.expm1(_MARGIN):.0%} of "
        "the run's lowest: beyond it, the run stalls or gets worse. The geometric mean over seeds.",
    )


def survival_finding(found: Sequence[Survival]) -> Answer:
    def named(test: Callable[[Survival], bool], text: str) -> list[str]:
        labels = [f"“{each.cell.label}”" for each in found if test(each)]
        return [text.format(listing(labels))] if labels else []

    rates = [
        f"“{each.cell.label}” gains up to {each.log_rate.value_text}"
        for each in found
        if each.log_rate
    ]
    said = []
    if rates:
        said.append(f"As the rate rises, {', and '.join(rates[:1] + rates[1:][-1:])}.")
        said.append("A run also stops gaining once it has learned what it can, whatever its rate.")
    said += named(
        lambda each: not each.log_rate,
        "A run of {} never gained on its start: the ramp ends too low, or rises too fast.",
    )
    said += named(lambda each: each.outlasts_ramp, "The ramp ends too low to tell for {}.")
    said += named(lambda each: each.stops_at_unigram, "Nothing beyond the unigram is gained by {}.")
    return Answer(said[0], said[1:])
