"""What every kind of study implements, and how its plan is carried out, costed and reported."""

import contextlib
import gc
import importlib
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar, cast

from normlab.core.errors import DamagedFileError, InputError, OutOfTimeError
from normlab.core.readings import MEASURES
from normlab.core.records import LONGEST_LOOK, Record, RunRecord, StudyRecord, TargetRecord
from normlab.core.store.folder import PAGE, Store
from normlab.core.text import count, duration, first_few
from normlab.reporting.cells import CellRuns, gather
from normlab.reporting.figure import Figure
from normlab.reporting.files import CSV_FILES, write_report
from normlab.reporting.finding import Answer
from normlab.reporting.results import Result, StudyResult
from normlab.reporting.summary import Summary, Table
from normlab.studies.design.grid import Cell, Seeded
from normlab.studies.runner.planner import Request, cell_title
from normlab.studies.runner.progress import Observer
from normlab.studies.runner.session import Cost, Session, open_session
from normlab.train.settings import used_settings

ResultT = TypeVar("ResultT", bound=StudyResult)
Preview = Literal["", "now", "seeds"]  # an interim report: before training, or as seeds complete
_KINDS: dict[str, type["Experiment[Any]"]] = {}
_SECONDS_BETWEEN_PREVIEWS = 60
_FIGURES = ("placements", "loss", "schedule", *MEASURES, *(f"{m}-at-init" for m in MEASURES))
_NAMED = 5
_STAND_IN = "A narrower stand-in was trained. The model itself may behave differently."


@dataclass(frozen=True, repr=False, kw_only=True)
class DryRunResult(Result):
    study: str
    dry_run: bool = True
    finding: str
    cells: list[dict[str, Any]]
    data: dict[str, Any] | None
    runs_to_train: int
    runs_stored: int
    workers: int
    estimated_seconds: float
    notes: list[str]


class Driver:
    """What a plan asks for its runs. For an estimate, it trains and writes nothing."""

    def __init__(self, experiment: "Experiment[Any]", session: Session, is_estimate: bool) -> None:
        self.experiment, self.session, self.is_estimate = experiment, session, is_estimate
        self.is_repeat = session.is_repeat  # the output folder's last command was this one

    def train(
        self, seeded: Sequence[Seeded], state: Record, preview: Preview = ""
    ) -> list[CellRuns]:
        """Store the plan so far, train what it lacks, and return every cell with its runs.

        In an estimate the cells may be pending. Raises OutOfTimeError once the budget ends.
        """
        if preview == "now" and not self.is_estimate:
            self._preview()
        self.store(seeded, state)
        jobs, next_preview = self.session.jobs(seeded), time.monotonic()
        left = Counter(job.seed for job in self.session.missing(jobs))
        for run in () if self.is_estimate else self.session.train(jobs):
            left[run.seed] -= 1
            is_due = not left[run.seed] and left.total() and time.monotonic() >= next_preview
            if preview == "seeds" and is_due:
                self._preview()
                next_preview = time.monotonic() + _SECONDS_BETWEEN_PREVIEWS
        return gather(self.study, self.session.runs)

    def store(self, seeded: Sequence[Seeded], state: Record) -> None:
        """Keep the plan so far, so that `report` works however the study ends."""
        named_state = {self.experiment.name: state.model_dump(mode="json")}
        self.seeded = list(seeded)
        self.study: StudyRecord = self.session.describe(seeded).model_copy(update=named_state)
        if not self.is_estimate:
            self.session.store.write_study(self.study)

    def note(self, text: str) -> None:
        if not self.is_estimate:
            self.session.observer.note(text)

    def target(self, cell: Cell) -> TargetRecord | None:
        return self.session.planner.target(cell)

    def cost(self) -> Cost:
        self.experiment.plan(self)
        return self.session.cost(self.session.jobs(self.seeded))

    def _preview(self) -> None:
        result = publish(self.session.store, self.study, self.note, exports=False)
        self.session.observer.previewed(result)


class Experiment(ABC, Generic[ResultT]):
    """A kind of study. It lives in studies/<name>/plan.py, and registers itself."""

    name: ClassVar[str]
    figures: ClassVar[tuple[str, ...]] = ()  # the names of any beyond the shared ones
    budget_seconds = math.inf
    cost_is_upper_bound = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _KINDS[cls.name] = cls

    @abstractmethod
    def first_cells(self) -> list[Cell]:
        """The cells to check before any training, so that a bad one costs nothing."""

    @abstractmethod
    def plan(self, driver: Driver) -> None:
        """Ask for runs, stage by stage. It is also called to estimate the cost."""

    @staticmethod
    @abstractmethod
    def report(
        study: StudyRecord, cells: Sequence[CellRuns], notes: list[str]
    ) -> tuple[ResultT, list[Figure]]:
        """Judge what the store holds, finished or not."""

    def outlook(self, cost: Cost) -> str:
        """What a dry run adds to its estimate."""
        return ""

    def cost_note(self, estimate: Callable[[], Cost]) -> str:
        """What to say before training. Calling `estimate` takes a few seconds."""
        return ""


def experiment_named(name: str) -> type[Experiment[StudyResult]]:
    if name in (plan.parent.name for plan in Path(__file__).parent.glob("*/plan.py")):
        importlib.import_module(f"{__package__}.{name}.plan")
    if name not in _KINDS:
        raise InputError(f"This normlab has no study of the kind {name!r}. Upgrade normlab.")
    return _KINDS[name]


def run_experiment(
    experiment: Experiment[ResultT], request: Request, observer: Observer
) -> ResultT:
    deadline = time.monotonic() + experiment.budget_seconds
    cells, outputs = experiment.first_cells(), output_names(experiment)
    with open_session(request, cells, outputs, observer) as session:
        session.planner.pool.deadline = deadline
        with contextlib.suppress(OutOfTimeError):  # the plan will meet it again, and record it
            if text := experiment.cost_note(Driver(experiment, session, is_estimate=True).cost):
                observer.note(text)
        experiment.plan(trainer := Driver(experiment, session, is_estimate=False))
        session.planner.pool.close()
        return cast(ResultT, publish(session.store, trainer.study, observer.note))


def dry_run(experiment: Experiment[Any], request: Request, observer: Observer) -> DryRunResult:
    cells, outputs = experiment.first_cells(), output_names(experiment)
    with open_session(request, cells, outputs, observer, dry_run=True) as session:
        cost = (plan := Driver(experiment, session, is_estimate=True)).cost()
    workers = count(cost.workers, "worker")
    headline = (
        f"{'At most ' * experiment.cost_is_upper_bound}{count(cost.missing, 'run')} to train, and "
        f"{cost.stored:,} stored: about {duration(cost.seconds)} on {workers}."
        if cost.missing
        else f"Nothing to train: {count(cost.stored, 'run')} already stored."
    )
    details = [experiment.outlook(cost), "A few steps were timed, and nothing was written."]
    seeded = [(cell, seeds) for cell, seeds in plan.seeded if seeds]
    rows = [[cell_title(cell), _steps(cell), f"{len(seeds):,}"] for cell, seeds in seeded]
    table = Table(count(len(rows), "cell"), ["Cell", "Steps", "Seeds"], rows)
    name, finding = request.study.name, Answer(headline, list(filter(None, details)))
    data = plan.study.data.get(plan.study.cells[0].data or "")
    return DryRunResult(
        _summary=Summary(name, finding, [table], session.notes),
        study=name,
        finding=headline,
        cells=[
            {"factors": cell.factors, "seeds": list(seeds), "settings": used_settings(cell.spec)}
            for cell, seeds in seeded
        ],
        data=data.model_dump() if data else None,
        runs_to_train=cost.missing,
        runs_stored=cost.stored,
        workers=cost.workers,
        estimated_seconds=round(cost.seconds, 1),
        notes=session.notes,
    )


def _steps(cell: Cell) -> str:
    steps = cell.spec.train.steps
    return f"up to {min(steps, LONGEST_LOOK):,}" if cell.until == "start" else f"{steps:,}"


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
    """Write a study's report from the store alone. Without `exports`, it has no figure files."""
    gc.disable()  # a large study has millions of objects, which each collection would go through
    try:
        runs, damage = read_runs(store, study)
        cells = gather(study, runs)
        notes = [*_shortfalls(cells), *damage, *study.notes, *_limits(study, cells)]
        result, figures = experiment_named(study.experiment[0]).report(study, cells, notes)
        return write_report(store, result, figures, warn, cells=cells, exports=exports)
    finally:
        gc.enable()


def _limits(study: StudyRecord, cells: Sequence[CellRuns]) -> list[str]:
    notes = [
        f"Evaluation is capped at {data.scored_tokens:,} of {data.validation_tokens:,} validation "
        "tokens, spread evenly through them (data.eval_tokens)."
        for data in study.data.values()
        if data.scored_tokens < data.validation_tokens
    ]
    return notes + [_STAND_IN] * any(cell.spec.model.stand_in for cell in cells)


def read_runs(store: Store, study: StudyRecord) -> tuple[dict[str, RunRecord], list[str]]:
    """The study's stored runs by their names, and a note for each damaged one."""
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
