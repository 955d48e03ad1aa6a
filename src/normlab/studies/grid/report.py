"""The result, finding and figures of a study that ran its grid of cells, or searched on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from normlab.core.labels import cell_label
from normlab.core.records import MEASURES, Record, StudyRecord, perplexity
from normlab.core.spec import CONSTANTS, PLACEMENT, RATE
from normlab.core.store.folder import Store
from normlab.core.text import count, number, sentence
from normlab.reporting import lines
from normlab.reporting.cells import CellRuns, Estimate, grouped, minus, over_seeds, varied_keys
from normlab.reporting.diagram import roads_figure, wiring_figure
from normlab.reporting.figure import Figure
from normlab.reporting.finding import (
    LOWER_RATES,
    Finding,
    caveats,
    fallback_sentences,
    fate,
    scaled_rates,
    so_far,
)
from normlab.reporting.frames import run_fields
from normlab.reporting.heatmaps import depth_figures
from normlab.reporting.results import StudyResult, exponentiated, study_result
from normlab.reporting.summary import Summary, Table
from normlab.reporting.tables import cell_table
from normlab.studies.grid import ranking
from normlab.studies.grid.ranking import (
    Standing,
    ranking_finding,
    survival_finding,
    survival_table,
    survivals,
)
from normlab.studies.grid.rates import (
    RateSweep,
    across_rates,
    rate_sweeps,
    stability_figure,
    sweep_table,
    window_table,
    windows,
)
from normlab.studies.grid.story import Failure, PredictionResult, first_failure, predict, story
from normlab.studies.grid.warmup import (
    about_warmup,
    auto_sentences,
    auto_table,
    interactions,
    penalty_table,
    warmup_pairs,
)

_MOST_DETAILS = 12


class GridRecord(Record):
    seeks_best: bool = False  # so only each recipe's best rate has every seed


@dataclass(frozen=True, repr=False, kw_only=True)
class GridResult(StudyResult):
    interactions: list[dict[str, Any]]
    rate_sweeps: list[dict[str, Any]]
    windows: list[dict[str, Any]]
    highest_safe_rates: list[dict[str, Any]]
    start_runs: list[dict[str, Any]]
    survived_rates: list[dict[str, Any]]
    _cells: Sequence[CellRuns] = ()

    def predict(self, prompt: str, top: int = 5) -> PredictionResult:
        """The `top` likeliest next tokens after `prompt`, from each cell's trained model."""
        assert self.report_path
        store = Store(self.report_path.parent)
        return predict(store, self._cells, self._summary.command, prompt, top)


def grid_report(
    study: StudyRecord, cells: Sequence[CellRuns], notes: list[str]
) -> tuple[GridResult, list[Figure]]:
    seeks_best = GridRecord(**study.experiment[1]).seeks_best
    looks = [cell for cell in cells if cell.record.until == "start"]
    trials = [cell for cell in cells if cell.record.until != "start"]
    if seeks_best:
        recipes = grouped(trials, across=[RATE]).values()
        trials = [cell for own in recipes for cell in sorted(own, key=lambda c: c.spec.train.lr)]
    named = _with_named_variants(trials)
    trained = [cell for cell in named if cell.scores]
    sweeps, by_recipe = rate_sweeps(named), ranking.looks_by_recipe(looks)
    ranked = ranking.standings(sweeps) if seeks_best else []
    bests = [sweep.best for sweep in sweeps] if seeks_best else []
    drawn = [*map(_without_rate, bests)] or trained
    tables, failure = _tables(named, sweeps, ranked), first_failure(trained)
    if looks:
        tables.insert(1, ranking.highest_rate_table(by_recipe))
    summary = Summary(
        *(study.title, find(named, ranked), tables, notes, study.command, study.toml),
        chapters=story(trained, failure, study.wirings, tables[: 1 + bool(looks)]),
        curves=lines.loss_sketches(drawn),
    )
    is_complete = all(cell.is_done for cell in cells)
    result = GridResult(
        **vars(replace(study_result(study, trials, summary), complete=is_complete)),
        _cells=trials,
        interactions=[
            {
                "where": dict(each.where),
                "placement": each.pair.placement,
                "reference": each.reference.placement,
                "ratio": exponentiated(each.difference),
                "verdict": each.verdict,
            }
            for each in interactions(named)
        ],
        rate_sweeps=[
            {
                "factors": dict(sweep.factors),
                "highest_rate": sweep.highest_rate,
                "best_rate": sweep.best.spec.train.lr,
                "best_rate_on_edge": sweep.best_is_on_edge,
                "best_loss": sweep.best.mean_score,
                "sensitivity": None if seeks_best else sweep.sensitivity,  # it needs shared rates
            }
            for sweep in rate_sweeps(trials)
        ],
        windows=[
            {"factors": dict(window.factors), "rates": window.rates, "tried": window.tried}
            for window in windows(trials)
        ],
        highest_safe_rates=[
            {"factors": dict(recipe), "rate": ranking.safe_rate(own)}
            for recipe, own in by_recipe.items()
        ],
        start_runs=[run_fields(cell, run) for cell in looks for run in cell.stored.values()],
        survived_rates=[
            {"factors": each.cell.factors, "rate": exponentiated(each.log_rate)}
            for each in survivals(trials)
        ],
    )
    figures = [ranking.ranking_figure(ranked)]
    figures += [stability_figure(trained)] if sweeps else []
    figures += _figures(study, drawn, trained, failure) if trained else _at_init(study, named)
    figures += [lines.schedule_figure(bests or trained), *depth_figures(drawn)] if trained else []
    return result, [figure for figure in figures if figure]


def _with_named_variants(cells: Sequence[CellRuns]) -> Sequence[CellRuns]:
    """Among placements, one with other constants is another placement."""
    keys = varied_keys(cells)
    constants = [key for key in keys if key.startswith(CONSTANTS)]
    if PLACEMENT not in keys:
        return cells

    def named(cell: CellRuns) -> CellRuns:
        name = cell_label(cell.factors_among([PLACEMENT, *constants]))
        others = cell.factors_among(key for key in cell.factors if key not in constants)
        return cell.relabelled(others | {PLACEMENT: name})

    return [named(cell) if cell.factors_among(constants) else cell for cell in cells]


def _without_rate(cell: CellRuns) -> CellRuns:
    return cell.relabelled(cell.factors_among(key for key in cell.factors if key != RATE))


def _tables(
    cells: Sequence[CellRuns], sweeps: Sequence[RateSweep], ranked: Sequence[ranking.Standing]
) -> list[Table]:
    found, survived = windows(cells), survivals(cells)
    tables = [
        survival_table(survived) if survived else None,
        ranking.ranking_table(ranked) if ranked else sweep_table(sweeps) if sweeps else None,
        window_table(found) if sweeps and found else None,
        cell_table(cells),
        None if sweeps else penalty_table(cells),
        auto_table(cells),
    ]
    return [table for table in tables if table]


def _figures(
    study: StudyRecord,
    drawn: Sequence[CellRuns],
    trained: Sequence[CellRuns],
    failure: Failure | None,
) -> list[Figure | None]:
    """After a search, the curves that are `drawn` are those at the best rates."""
    opening = (failure.cell, failure.lost.step) if failure and failure.lost else None
    return [
        lines.loss_figure(drawn),
        lines.validation_figure(drawn, by_rate=bool(survivals(drawn))),
        roads_figure(trained, study.wirings, opening),
        lines.balance_figure(drawn),
        wiring_figure(study.wirings) if study.wirings else None,
        lines.profile_figure(drawn, "gradient"),
    ]


def _at_init(study: StudyRecord, cells: Sequence[CellRuns]) -> list[Figure | None]:
    profiles = (lines.profile_figure(cells, name) for name in MEASURES)
    return [wiring_figure(study.wirings) if study.wirings else None, *profiles]


def find(cells: Sequence[CellRuns], ranked: Sequence[Standing] = ()) -> Finding:
    """`ranked` is the outcome of a search for the best rates."""
    if not any(cell.runs for cell in cells):
        return Finding("No run has finished, so there is no finding yet.")
    if empty := sum(not cell.runs for cell in cells):
        headline = (
            f"No finding yet: there is no result for {empty:,} of {count(len(cells), 'cell')}."
        )
        return Finding(headline, _facts(cells)[:_MOST_DETAILS])
    return so_far(_with_every_cell(cells, ranked), cells)


def _with_every_cell(cells: Sequence[CellRuns], ranked: Sequence[Standing]) -> Finding:
    scored = [cell for cell in cells if cell.scores]
    if not scored:
        return _at_init(cells)
    if survived := survivals(cells):
        finding = survival_finding(survived)
    elif ranked:
        finding = ranking_finding(ranked)
    elif sweeps := rate_sweeps(cells):
        finding = across_rates(sweeps, windows(cells))
    elif warmup_pairs(cells):
        finding = about_warmup(cells)
    else:
        finding = _best_and_worst(scored)
    comparisons = [*finding.details, *auto_sentences(scored)]
    details = comparisons[:_MOST_DETAILS]
    if len(comparisons) > _MOST_DETAILS:
        details.append("The remaining comparisons are in results.json.")
    details += [*fallback_sentences(scored), *_idle_constants(scored)]
    return Finding(finding.headline, details + caveats(scored), finding.rates_to_try)


def _idle_constants(cells: Sequence[CellRuns]) -> list[str]:
    """A rule may overwrite a constant, or never read it."""
    results: dict[object, list[CellRuns]] = {}
    for cell in (cell for cell in cells if cell.spec.model.placement_args and not cell.is_capped):
        others = {k: v for k, v in cell.record.settings.items() if not k.startswith(CONSTANTS)}
        results.setdefault((*others.items(), *(run.loss for run in cell.runs)), []).append(cell)
    return [
        f"“{first.label}” and “{second.label}” have exactly the same losses. Does the rule use "
        "that constant?"
        for first, second, *_ in [group for group in results.values() if len(group) > 1][:1]
    ]


def _facts(cells: Sequence[CellRuns]) -> list[str]:
    return [
        sentence(
            f"{cell.label} {fate(cell)}: {cell.measure} {cell.loss.value_text}, where "
            f"{_yardstick(cell)}."
        )
        for cell in cells
        if cell.loss
    ]


def _yardstick(cell: CellRuns) -> str:
    if cell.data:
        return f"token frequencies alone give {number(cell.data.baselines.unigram)}"
    return f"it began at {number(perplexity(fmean(map(cell.cap, cell.runs))))}"


def _best_and_worst(cells: Sequence[CellRuns]) -> Finding:
    rates = scaled_rates(cells[0], LOWER_RATES) if all(cell.fails for cell in cells) else []
    facts = _facts(cells)
    if len(cells) == 1:
        return Finding(facts[0], [], rates)
    if len({cell.basis for cell in cells}) > 1:
        return replace(_across_data(cells, facts), rates_to_try=rates)
    if rates:
        return Finding("No cell trained. Try lower rates, or more steps.", facts, rates)
    best, worst = (
        min(cells, key=lambda cell: cell.mean_score),
        max(reversed(cells), key=lambda cell: cell.mean_score),
    )
    gap = over_seeds(minus(worst.scores, best.scores), math.comb(len(cells), 2))
    size = f": the latter's {best.measure} is {gap} the former's." if gap else "."
    return Finding(_comparison(best, worst, gap) + size, facts)


def _across_data(cells: Sequence[CellRuns], facts: list[str]) -> Finding:
    data = [cell.data for cell in cells if cell.data]
    if len(data) < len(cells) or len({cell.basis[1] for cell in cells}) > 1:
        return Finding("The cells learn different tasks, so they are not ranked.", facts)
    texts = {(each.sha256, each.validation_sha256) for each in data}
    if len(texts) > 1 or any(each.bytes_per_token is None for each in data):
        return Finding("The cells are scored on different text, so they are not ranked.", facts)
    log_bits = [
        {s: math.log(each.bits_per_byte(v) or 1e-9) for s, v in cell.scores.items()}
        for cell, each in zip(cells, data, strict=True)
    ]
    order = sorted(range(len(cells)), key=lambda i: sum(log_bits[i].values()) / len(log_bits[i]))
    best, worst = order[0], order[-1]
    gap = over_seeds(minus(log_bits[worst], log_bits[best]), math.comb(len(cells), 2))
    size = f": the latter needs {gap} the bits per byte." if gap else "."
    warning = "Perplexities of different tokenizers cannot be compared; bits per byte can."
    return Finding(_comparison(cells[best], cells[worst], gap) + size, [warning, *facts])


def _comparison(best: CellRuns, worst: CellRuns, gap: Estimate | None) -> str:
    if gap and gap.above(0):
        return f"The cell “{best.label}” does better than “{worst.label}”"
    return f"We cannot tell whether “{best.label}” does better than “{worst.label}”"


def _at_init(cells: Sequence[CellRuns]) -> Finding:
    ratios = [(cell.log_grad_ratio.mean, cell) for cell in cells if cell.log_grad_ratio]
    caveat = (
        "Nothing was trained. The ratio depends on the init as well as the placement, and does "
        "not show whether a model will train."
    )
    if not ratios:
        return Finding("The gradient ratio is undefined: a block gets no gradient.", [caveat])
    (low, lowest), (high, highest) = (pick(ratios, key=lambda r: r[0]) for pick in (min, max))
    span = f"{number(math.exp(low))} times the first block's"
    if lowest is not highest:
        span = (
            f"from {number(math.exp(low))} ({lowest.label}) to {number(math.exp(high))} "
            f"({highest.label}) times the first block's"
        )
    details = [caveat]
    by_placement = [
        {cell.factors.get(PLACEMENT): cell.log_grad_ratio for cell in group}
        for group in grouped(cells, across=[PLACEMENT]).values()
    ]
    both = [
        (post.mean, pre.mean)
        for group in by_placement
        if (post := group.get("post")) and (pre := group.get("pre"))
    ]
    if both:
        details.insert(
            0,
            f"Post-norm's mean ratio is above pre-norm's in {sum(a > b for a, b in both)} of "
            f"{count(len(both), 'setting')}, and is the further from 1 in "
            f"{sum(abs(a) > abs(b) for a, b in both)}.",
        )
    return Finding(f"Before any update, the last block's gradient is {span}.", details)
