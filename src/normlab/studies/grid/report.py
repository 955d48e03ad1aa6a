"""The result, finding and figures of a study that ran its grid of cells, or searched on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from normlab.core.labels import cell_label
from normlab.core.readings import MEASURES
from normlab.core.records import Record, StudyRecord, perplexity
from normlab.core.spec import CONSTANTS, PLACEMENT, RATE
from normlab.core.store.folder import Store
from normlab.core.text import count, number, sentence
from normlab.reporting import lines
from normlab.reporting.cells import (
    BySeed,
    CellRuns,
    by_rate,
    grouped,
    minus,
    over_seeds,
    varied_keys,
)
from normlab.reporting.diagram import roads_figure, wiring_figure
from normlab.reporting.figure import Figure
from normlab.reporting.finding import (
    LOWER_RATES,
    Answer,
    caveats,
    fallback_sentences,
    fate,
    scaled_rates,
    so_far,
)
from normlab.reporting.frames import run_fields
from normlab.reporting.heatmaps import depth_figures
from normlab.reporting.results import StudyResult, exponentiated, study_result
from normlab.reporting.summary import Summary
from normlab.reporting.tables import cell_table
from normlab.studies.grid import ranking, rates, warmup
from normlab.studies.grid.story import PredictionResult, first_failure, predict, story
from normlab.studies.search import looks_by_recipe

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
    looks, trials = [c for c in cells if c.is_look], [c for c in cells if not c.is_look]
    if seeks_best:
        trials = [cell for own in grouped(trials, across=[RATE]).values() for cell in by_rate(own)]
    named = _with_named_variants(trials)
    trained = [cell for cell in named if cell.scores]
    sweeps, by_recipe = rates.rate_sweeps(named), looks_by_recipe(looks)
    ranked = ranking.standings(sweeps) if seeks_best else []
    # After a search, only the curves at the best rates are drawn.
    bests = [sweep.best for sweep in sweeps] if seeks_best else []
    drawn = [c.relabelled({k: v for k, v in c.factors.items() if k != RATE}) for c in bests]
    drawn, failure = drawn or trained, first_failure(trained)
    every_table = [
        ranking.survival_table(ranking.survivals(named)),
        ranking.ranking_table(ranked) if ranked else rates.sweep_table(sweeps),
        rates.window_table(rates.windows(named)) if sweeps else None,
        cell_table(named),
        None if sweeps else warmup.penalty_table(named),
        warmup.auto_table(named),
    ]
    tables = [table for table in every_table if table]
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
            for each in warmup.interactions(named)
        ],
        rate_sweeps=[
            {
                "factors": dict(sweep.factors),
                "highest_rate": sweep.highest_rate,
                "best_rate": sweep.best.rate,
                "best_rate_on_edge": sweep.best_is_on_edge,
                "best_loss": sweep.best.mean_score,
                "sensitivity": None if seeks_best else sweep.sensitivity,  # it needs shared rates
            }
            for sweep in rates.rate_sweeps(trials)
        ],
        windows=[
            {"factors": dict(window.factors), "rates": window.rates, "tried": window.tried}
            for window in rates.windows(trials)
        ],
        highest_safe_rates=[
            {"factors": dict(recipe), "rate": ranking.safe_rate(own)}
            for recipe, own in by_recipe.items()
        ],
        start_runs=[run_fields(cell, run) for cell in looks for run in cell.stored.values()],
        survived_rates=[
            {"factors": each.cell.factors, "rate": exponentiated(each.log_rate)}
            for each in ranking.survivals(trials)
        ],
    )
    diagram = wiring_figure(study.wirings) if study.wirings else None
    if trained:
        opening = (failure.cell, failure.lost.step) if failure and failure.lost else None
        figures = [
            ranking.ranking_figure(ranked),
            rates.stability_figure(trained) if sweeps else None,
            lines.loss_figure(drawn),
            lines.validation_figure(drawn, by_rate=bool(ranking.survivals(drawn))),
            roads_figure(trained, study.wirings, opening),
            lines.balance_figure(drawn),
            diagram,
            lines.profile_figure(drawn, "gradient"),
            lines.schedule_figure(bests or trained),
            *depth_figures(drawn),
        ]
    else:
        figures = [diagram, *(lines.profile_figure(named, name) for name in MEASURES)]
    return result, [figure for figure in figures if figure]


def _with_named_variants(cells: Sequence[CellRuns]) -> Sequence[CellRuns]:
    """The cells, relabelled so that a placement with other constants counts as another one."""
    keys = varied_keys(cells)
    constants = [key for key in keys if key.startswith(CONSTANTS)]
    if PLACEMENT not in keys:
        return cells

    def named(cell: CellRuns) -> CellRuns:
        name = cell_label(cell.factors_among([PLACEMENT, *constants]))
        others = cell.factors_among(key for key in cell.factors if key not in constants)
        return cell.relabelled(others | {PLACEMENT: name})

    return [named(cell) if cell.factors_among(constants) else cell for cell in cells]


def find(cells: Sequence[CellRuns], ranked: Sequence[ranking.Standing] = ()) -> Answer:
    """The finding that suits what the study varies. `ranked` comes from a search of rates."""
    if not any(cell.runs for cell in cells):
        return Answer("No run has finished, so there is no finding yet.")
    if empty := sum(not cell.runs for cell in cells):
        lack = f"there is no result for {empty:,} of {count(len(cells), 'cell')}"
        return Answer(f"No finding yet: {lack}.", _facts(cells)[:_MOST_DETAILS])
    if not (scored := [cell for cell in cells if cell.scores]):
        return so_far(_at_init(cells), cells)
    if survived := ranking.survivals(cells):
        finding = ranking.survival_finding(survived)
    elif ranked:
        finding = ranking.ranking_finding(ranked)
    elif sweeps := rates.rate_sweeps(cells):
        finding = rates.across_rates(sweeps, rates.windows(cells))
    elif warmup.warmup_pairs(cells):
        finding = warmup.about_warmup(cells)
    else:
        finding = _best_and_worst(scored)
        if all(cell.fails for cell in scored):
            finding = replace(finding, rates_to_try=scaled_rates(scored[0], LOWER_RATES))
    details = [*finding.details, *warmup.auto_sentences(scored)]
    if len(details) > _MOST_DETAILS:
        details[_MOST_DETAILS:] = ["The remaining comparisons are in results.json."]
    details += [*fallback_sentences(scored), *_idle_constants(scored), *caveats(scored)]
    return so_far(replace(finding, details=details), cells)


def _idle_constants(cells: Sequence[CellRuns]) -> list[str]:
    """A warning if a varied constant changed nothing: a rule may overwrite or never read it."""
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
    def fact(cell: CellRuns) -> str:
        if cell.data:
            level = f"token frequencies alone give {number(cell.data.baselines.unigram)}"
        else:
            level = f"it began at {number(perplexity(fmean(map(cell.cap, cell.runs))))}"
        return f"{cell.label} {fate(cell)}: {cell.measure} {cell.loss_text}, where {level}."

    return [sentence(fact(cell)) for cell in cells if cell.loss]


def _best_and_worst(cells: Sequence[CellRuns]) -> Answer:
    facts, data = _facts(cells), [cell.data for cell in cells if cell.data]
    if len(cells) == 1:
        return Answer(facts[0])
    if len({cell.basis for cell in cells}) == 1:
        if all(cell.fails for cell in cells):
            return Answer("No cell trained. Try lower rates, or more steps.", facts)
        size = f"the latter's {cells[0].measure} is {{}} the former's"
        return Answer(_comparison(cells, [cell.scores for cell in cells], size), facts)
    if len(data) < len(cells) or len({cell.basis[1] for cell in cells}) > 1:
        return Answer("The cells learn different tasks, so they are not ranked.", facts)
    texts = {(each.sha256, each.validation_sha256) for each in data}
    if len(texts) > 1 or any(each.bytes_per_token is None for each in data):
        return Answer("The cells are scored on different text, so they are not ranked.", facts)
    log_bits = [
        {s: math.log(each.bits_per_byte(v) or 1e-9) for s, v in cell.scores.items()}
        for cell, each in zip(cells, data, strict=True)
    ]
    headline = _comparison(cells, log_bits, "the latter needs {} the bits per byte")
    warning = "Perplexities of different tokenizers cannot be compared; bits per byte can."
    return Answer(headline, [warning, *facts])


def _comparison(cells: Sequence[CellRuns], scores: Sequence[BySeed], size: str) -> str:
    """The best cell against the worst by these scores. Their ratio goes into the {} of `size`."""
    best, *_, worst = sorted(range(len(cells)), key=lambda index: fmean(scores[index].values()))
    gap = over_seeds(minus(scores[worst], scores[best]), math.comb(len(cells), 2))
    opening = "The cell" if gap and gap.above(0) else "We cannot tell whether"
    ending = f": {size.format(gap)}." if gap else "."
    return f"{opening} “{cells[best].label}” does better than “{cells[worst].label}”{ending}"


def _at_init(cells: Sequence[CellRuns]) -> Answer:
    ratios = [(cell.log_grad_ratio.mean, cell) for cell in cells if cell.log_grad_ratio]
    caveat = (
        "Nothing was trained. The ratio depends on the init as well as the placement, and does "
        "not show whether a model will train."
    )
    if not ratios:
        return Answer("The gradient ratio is undefined: a block gets no gradient.", [caveat])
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
    return Answer(f"Before any update, the last block's gradient is {span}.", details)
