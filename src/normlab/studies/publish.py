"""Write a stored study's page, JSON, table and figures. It reads nothing but the store."""

from collections.abc import Callable, Sequence
from typing import Any

from normlab.core.errors import DamagedFileError, InputError
from normlab.core.readings import MEASURES
from normlab.core.records import RunRecord, StudyRecord
from normlab.core.store.folder import PAGE, Store
from normlab.core.text import count, first_few
from normlab.reporting.cells import CellRuns, gather
from normlab.reporting.files import CSV_FILES, write_report
from normlab.reporting.results import StudyResult
from normlab.studies.protocol import Experiment, experiment_named

_FIGURES = ("placements", "loss", "schedule", *MEASURES, *(f"{m}-at-init" for m in MEASURES))
_NAMED = 5
_STAND_IN = "A narrower stand-in was trained. The model itself may behave differently."


def stored_study(store: Store) -> StudyRecord:
    try:
        study = store.read_study()
    except DamagedFileError as error:
        raise InputError(
            f"{error}. Run the study's command again: it reuses the finished runs."
        ) from error
    if study is None:
        raise InputError(
            f"{store.out} holds no normlab study. Name the folder that `normlab run` wrote, "
            "such as normlab-runs/warmup."
        )
    return study


def output_names(experiment: Experiment[Any]) -> list[str]:
    """Every file that may be written, so that a clash is found before training and not after."""
    figures = [
        f"figures/{n}.{kind}" for n in _FIGURES + experiment.figures for kind in ("svg", "png")
    ]
    return [PAGE, "results.json", *CSV_FILES.values(), *figures]


def publish(
    store: Store, study: StudyRecord, warn: Callable[[str], None], exports: bool = True
) -> StudyResult:
    """Without `exports`, the figures are on the page only."""
    runs, damage = read_runs(store, study)
    cells = gather(study, runs)
    notes = [*_shortfalls(cells), *damage, *study.notes, *_cap_notes(study)]
    notes += [_STAND_IN] if any(cell.spec.model.stand_in for cell in cells) else []
    result, figures = experiment_named(study.experiment[0]).report(study, cells, notes)
    return write_report(store, result, figures, warn, cells=cells, exports=exports)


def read_runs(store: Store, study: StudyRecord) -> tuple[dict[str, RunRecord], list[str]]:
    runs, damage = {}, []
    for run_id in dict.fromkeys(run_id for cell in study.cells for run_id in cell.runs.values()):
        try:
            if run := store.read_run(run_id):
                runs[run_id] = run
        except DamagedFileError as error:
            damage.append(f"{error}, so its run counts as missing.")
    return runs, damage


def _shortfalls(cells: Sequence[CellRuns]) -> list[str]:
    planned = [(cell, seed) for cell in cells for seed in cell.record.runs]
    missing = [f"{cell.label}, seed {seed}" for cell, seed in planned if seed not in cell.stored]
    failed = [(c, run) for c in cells for run in c.stored.values() if run.status == "failed"]
    first_with = {run.error: f"{cell.label}, seed {run.seed}" for cell, run in reversed(failed)}
    notes = [f"Failed: {name}. {error}" for error, name in first_with.items()][-_NAMED:]
    if failed:
        notes.append(f"{count(len(failed), 'run')} failed. The same command tries them again.")
    if missing:
        notes.append(
            f"Unfinished, with {len(missing):,} of {count(len(planned), 'run')} missing: "
            f"{first_few(missing, _NAMED)}."
        )
    return notes


def _cap_notes(study: StudyRecord) -> list[str]:
    return [
        f"Evaluation is capped at {data.scored_tokens:,} of {data.validation_tokens:,} validation "
        "tokens, spread evenly through them (data.eval_tokens)."
        for data in study.data.values()
        if data.scored_tokens < data.validation_tokens
    ]
