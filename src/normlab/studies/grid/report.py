"""The result and figures of a study that ran its grid of cells, or searched on from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from normlab.core.labels import cell_label
from normlab.core.readings import MEASURES
from normlab.core.records import StudyRecord
from normlab.core.spec import CONSTANTS, PLACEMENT, RATE
from normlab.core.store.folder import Store
from normlab.reporting import lines
from normlab.reporting.auto_warmup import auto_table
from normlab.reporting.cells import CellRuns, grouped, varied_keys
from normlab.reporting.diagram import wiring_figure
from normlab.reporting.figure import Figure
from normlab.reporting.frames import run_fields
from normlab.reporting.heatmaps import depth_figures
from normlab.reporting.results import StudyResult, exponentiated, study_result
from normlab.reporting.roads import roads_figure
from normlab.reporting.summary import Summary, Table
from normlab.reporting.tables import cell_table
from normlab.studies.grid import ranking
from normlab.studies.grid.finding import find
from normlab.studies.grid.prediction import PredictionResult, predict
from normlab.studies.grid.range_test import survival_table, survivals
from normlab.studies.grid.rate_report import stability_figure, sweep_table, window_table
from normlab.studies.grid.story import Failure, first_failure, story
from normlab.studies.grid.verdict import GridRecord, RateSweep, interactions, rate_sweeps, windows
from normlab.studies.grid.warmup_finding import penalty_table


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
