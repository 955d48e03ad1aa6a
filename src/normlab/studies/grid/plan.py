"""Run every cell with every seed, or search each recipe's rates, and report what came of it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from normlab.core.labels import cell_label
from normlab.core.readings import MEASURES
from normlab.core.records import Record, StudyRecord, Value, perplexity
from normlab.core.spec import CONSTANTS, PLACEMENT, RATE, WARMUP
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
from normlab.studies.design.grid import BEST_RATE, HIGHEST_RATE, Cell, Seeded, Study
from normlab.studies.driver import Driver, Experiment, Preview
from normlab.studies.grid import rates, warmup
from normlab.studies.grid.story import PredictionResult, first_failure, predict, story
from normlab.studies.runner.session import Cost
from normlab.studies.search import NextRuns, looks_by_recipe, safe_rate, toward_best, toward_highest

_MOST_DETAILS = 12


class GridRecord(Record):
    seeks_best: bool = False  # so only each recipe's best rate has every seed


@dataclass(frozen=True, repr=False, kw_only=True)
class GridResult(StudyResult):
    # each placement's gain from warmup over pre-norm's, with a `verdict`
    interactions: list[dict[str, Any]]
    rate_sweeps: list[dict[str, Any]]  # each recipe's `best_rate`, `highest_rate` and `sensitivity`
    # the rates at which every seed trains with warmup, and none without
    windows: list[dict[str, Any]]
    highest_safe_rates: list[dict[str, Any]]  # with `search.highest_rate`, as `check` gives it
    start_runs: list[dict[str, Any]]  # the looks behind those
    survived_rates: list[dict[str, Any]]  # in a range test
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
    # After a search, only the curves at the best rates are drawn.
    bests = [sweep.best for sweep in sweeps] if seeks_best else []
    drawn = [c.relabelled({k: v for k, v in c.factors.items() if k != RATE}) for c in bests]
    drawn, failure = drawn or trained, first_failure(trained)
    every_table = [
        rates.survival_table(named),
        rates.sweep_table(sweeps, seeks_best),
        rates.highest_rate_table(by_recipe),
        rates.window_table(rates.windows(named) if sweeps else []),
        cell_table(named),
        warmup.penalty_table(named, with_pairs=not sweeps),
    ]
    tables = [table for table in every_table if table.rows]
    finding = grid_finding(named, seeks_best)
    summary = Summary(
        *(study.title, finding, tables, notes, study.command, study.toml),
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
        windows=[vars(each) | {"factors": dict(each.factors)} for each in rates.windows(trials)],
        highest_safe_rates=[
            {"factors": dict(recipe), "rate": safe_rate(own)} for recipe, own in by_recipe.items()
        ],
        start_runs=[run_fields(cell, run) for cell in looks for run in cell.stored.values()],
        survived_rates=[
            {"factors": cell.factors, "rate": exponentiated(rate)}
            for cell, rate in rates.survivals(trials)
        ],
    )
    diagram = wiring_figure(study.wirings) if study.wirings else None
    if trained:
        opening = (failure.cell, failure.lost.step) if failure and failure.lost else None
        figures = [
            rates.best_figure(sweeps) if seeks_best else None,
            rates.stability_figure(trained) if sweeps else None,
            lines.loss_figure(drawn),
            lines.validation_figure(drawn, by_rate=rates.is_range_test(drawn)),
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


class Grid(Experiment[GridResult]):
    name, figures = "grid", ("stability", "best", "validation", "roads", "balance")
    report = staticmethod(grid_report)

    def __init__(self, study: Study) -> None:
        self.study, self.cells, self.seeds = study, study.cells(), study.seeds
        self.seeks_best = BEST_RATE in study.searches
        self.seeks_highest = HIGHEST_RATE in study.searches

    def first_cells(self) -> list[Cell]:
        return self.cells

    def outlook(self, cost: Cost) -> str:
        return "The search adds more runs as these end." if self.study.searches else ""

    def plan(self, driver: Driver) -> None:
        state = GridRecord(seeks_best=self.seeks_best)
        planned: dict[object, Seeded] = {}
        added = [
            self._trial(c.factors, self.seeds[:1]) if self.seeks_best else (c, self.seeds)
            for c in self.cells
        ]
        while added:
            preview: Preview = "" if planned else "seeds"
            planned |= {(cell.until, *cell.factors.items()): (cell, seeds) for cell, seeds in added}
            cells = driver.train([*planned.values()], state, preview)
            added = [*self._next_cells(cells)] if self.study.searches else []

    def _next_cells(self, cells: Sequence[CellRuns]) -> Iterator[Seeded]:
        """One more step for each recipe. A recipe with a crashed or missing run goes no further."""
        trials = [cell for cell in cells if not cell.is_look]
        looks = looks_by_recipe(cells)
        for shared, group in grouped(trials, across=[RATE, WARMUP]).items():
            if not all(c.is_done for c in group + [look.cell for look in looks.get(shared, [])]):
                continue
            recipes, given = grouped(group, across=[RATE]).values(), len(self.study.vary[RATE])
            steps = [
                self._trial(recipe[0].factors | {RATE: step[0]}, step[1])
                for recipe in recipes
                if self.seeks_best and (step := toward_best(recipe, self.seeds, given))
            ]
            yield from steps
            if self.seeks_highest and not steps and any(cell.trains for cell in group):
                first: NextRuns = rates.best_cell(group).rate, self.seeds[:1]
                step = toward_highest(looks[shared], self.seeds) if shared in looks else first
                if step:
                    yield self._look(dict(shared) | {RATE: step[0]}), step[1]

    def _trial(self, factors: dict[str, Value], seeds: Sequence[int]) -> Seeded:
        return replace(self.study.cell(factors), until="collapse"), seeds

    def _look(self, factors: dict[str, Value]) -> Cell:
        """A quick look. It has no warmup, since it is too short to reach the peak of one."""
        return Cell(factors, self.study.cell(factors | {WARMUP: 0}).spec, until="start")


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


def grid_finding(cells: Sequence[CellRuns], is_search: bool = False) -> Answer:
    """The finding that suits what the study varies. `is_search` if it sought its best rates."""
    if not any(cell.runs for cell in cells):
        return Answer("No run has finished, so there is no finding yet.")
    if empty := sum(not cell.runs for cell in cells):
        lack = f"there is no result for {empty:,} of {count(len(cells), 'cell')}"
        facts = [_fact(cell) for cell in cells if cell.loss]
        return Answer(f"No finding yet: {lack}.", facts[:_MOST_DETAILS])
    if not (scored := [cell for cell in cells if cell.scores]):
        return so_far(_at_init(cells), cells)
    if rates.is_range_test(cells):
        finding = rates.about_survival(cells)
    elif sweeps := rates.rate_sweeps(cells):
        finding = rates.about_rates(sweeps, rates.windows(cells), is_search)
    elif warmup.warmup_pairs(cells):
        finding = warmup.about_warmup(cells)
    else:
        finding = _best_and_worst(scored)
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


def _fact(cell: CellRuns) -> str:
    level = f"it began at {number(perplexity(fmean(map(cell.cap, cell.runs))))}"
    if cell.data:
        level = f"token frequencies alone give {number(cell.data.baselines.unigram)}"
    return sentence(f"{cell.label} {fate(cell)}: {cell.measure} {cell.loss_text}, where {level}.")


def _best_and_worst(cells: Sequence[CellRuns]) -> Answer:
    facts, data = [*map(_fact, cells)], [cell.data for cell in cells if cell.data]
    are_comparable = len({cell.basis for cell in cells}) == 1
    if are_comparable and all(cell.fails for cell in cells):
        headline = "No cell trained. Try lower rates, or more steps."
        return Answer(headline, facts, scaled_rates(cells[0], LOWER_RATES))
    if len(cells) == 1:
        return Answer(facts[0])
    if are_comparable:
        size = f"the latter's {cells[0].measure} is {{}} the former's"
        return Answer(_comparison(cells, [cell.scores for cell in cells], size), facts)
    texts = {(each.sha256, each.validation_sha256) for each in data}
    if len(texts) > 1 or any(cell.bits_per_byte(1) is None for cell in cells):
        return Answer("The cells have different texts or tasks, so they are not ranked.", facts)
    log_bits = [
        {seed: math.log(cell.bits_per_byte(score) or 1e-9) for seed, score in cell.scores.items()}
        for cell in cells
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
    ratios = sorted((ratio.mean, cell.label) for cell in cells if (ratio := cell.log_grad_ratio))
    caveat = (
        "Nothing was trained. The ratio depends on the init as well as the placement, and does "
        "not show whether a model will train."
    )
    if not ratios:
        return Answer("The gradient ratio is undefined: a block gets no gradient.", [caveat])
    ends = [f"{number(math.exp(ratio))} ({label})" for ratio, label in ratios[:1] + ratios[1:][-1:]]
    span = f"{' to '.join(ends)} times the first block's"
    return Answer(f"Before any update, the last block's gradient is {span}.", [caveat])
