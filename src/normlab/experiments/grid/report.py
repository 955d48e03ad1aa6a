"""The result and figures of a study that ran every cell with every seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from normlab.analysis.cells import CellRuns
from normlab.experiments.grid.finding import find
from normlab.experiments.grid.rate_report import stability_figure, sweep_table, window_table
from normlab.experiments.grid.verdict import interactions, rate_sweeps, windows
from normlab.records import MEASURES, StudyRecord
from normlab.reporting.diagram import wiring_figure
from normlab.reporting.figure import Figure
from normlab.reporting.heatmaps import depth_figures
from normlab.reporting.lines import loss_figure, profile_figure, schedule_figure
from normlab.reporting.results import StudyResult, exponentiated, study_result
from normlab.reporting.summary import Summary
from normlab.reporting.tables import cell_table


@dataclass(frozen=True, repr=False, kw_only=True)
class GridResult(StudyResult):
    interactions: list[dict[str, Any]]
    rate_sweeps: list[dict[str, Any]]
    windows: list[dict[str, Any]]


def grid_report(
    study: StudyRecord, cells: Sequence[CellRuns], notes: list[str]
) -> tuple[GridResult, list[Figure]]:
    sweeps, found = rate_sweeps(cells), windows(cells)
    tables = [sweep_table(sweeps)] if sweeps else []
    tables += [window_table(found)] if sweeps and found else []
    tables.append(cell_table(cells))
    summary = Summary(study.title, find(cells), tables, notes, study.command, study.toml)
    result = GridResult(
        **vars(study_result(study, cells, summary)),
        interactions=[
            {
                "where": dict(each.where),
                "placement": each.pair.placement,
                "reference": each.reference.placement,
                "ratio": exponentiated(each.difference),
                "verdict": each.verdict,
            }
            for each in interactions(cells)
        ],
        rate_sweeps=[
            {
                "factors": dict(sweep.factors),
                "highest_rate": sweep.highest_rate,
                "best_rate": sweep.best.spec.train.lr,
                "best_rate_on_edge": sweep.best_is_on_edge,
                "best_loss": sweep.best.mean_score,
                "sensitivity": sweep.sensitivity,
            }
            for sweep in sweeps
        ],
        windows=[
            {"factors": dict(window.factors), "rates": window.rates, "tried": window.tried}
            for window in found
        ],
    )
    trained = [cell for cell in cells if cell.scores]
    figures = [stability_figure(trained)] if sweeps else []
    figures += [wiring_figure(study.wirings)] if study.wirings else []
    figures += [loss_figure(trained), schedule_figure(trained)] if trained else []
    for name in ("gradient",) if trained else MEASURES:
        if measured := [cell for cell in cells if cell.has_measured(name)]:
            figures.append(profile_figure(measured, name))
    return result, figures + depth_figures(trained)
