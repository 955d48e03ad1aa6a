"""Carry out any experiment's plan, or estimate what it would cost."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

from normlab.core.errors import OutOfTimeError
from normlab.core.records import LONGEST_LOOK, Record, StudyRecord, TargetRecord
from normlab.core.text import count, duration
from normlab.reporting.cells import CellRuns, gather
from normlab.reporting.finding import Finding
from normlab.reporting.results import DryRunResult
from normlab.reporting.summary import Summary, Table
from normlab.studies.design.grid import Cell, Seeded
from normlab.studies.protocol import Experiment, ResultT
from normlab.studies.publish import output_names, publish
from normlab.studies.runner.execute import Observer
from normlab.studies.runner.planner import Request, cell_title
from normlab.studies.runner.session import Cost, Session, open_session
from normlab.train.settings import used_settings

_SECONDS_BETWEEN_PREVIEWS = 60


class _Estimator:
    """Follows a plan with the stored runs alone, and writes nothing."""

    seeded: list[Seeded]
    study: StudyRecord

    def __init__(self, experiment: Experiment[Any], session: Session) -> None:
        self.experiment, self.session = experiment, session
        self.is_repeat = session.is_repeat

    def train(self, seeded: Sequence[Seeded], state: Record, preview: str = "") -> list[CellRuns]:
        self.store(seeded, state)
        self.session.missing(self.session.jobs(seeded))
        return gather(self.study, self.session.runs)

    def store(self, seeded: Sequence[Seeded], state: Record) -> None:
        named_state = {self.experiment.name: state.model_dump(mode="json")}
        self.seeded = list(seeded)
        self.study = self.session.describe(seeded).model_copy(update=named_state)

    def note(self, text: str) -> None:
        pass

    def target(self, cell: Cell) -> TargetRecord | None:
        return self.session.planner.target(cell)

    def cost(self) -> Cost:
        self.experiment.plan(self)
        return self.session.cost(self.session.jobs(self.seeded))


class _Trainer(_Estimator):
    def train(self, seeded: Sequence[Seeded], state: Record, preview: str = "") -> list[CellRuns]:
        if preview == "now":
            self._preview()
        self.store(seeded, state)
        jobs, next_preview = self.session.jobs(seeded), time.monotonic()
        left = Counter(job.seed for job in self.session.missing(jobs))
        for run in self.session.train(jobs):
            left[run.seed] -= 1
            is_due = not left[run.seed] and left.total() and time.monotonic() >= next_preview
            if preview == "seeds" and is_due:
                self._preview()
                next_preview = time.monotonic() + _SECONDS_BETWEEN_PREVIEWS
        return gather(self.study, self.session.runs)

    def store(self, seeded: Sequence[Seeded], state: Record) -> None:
        super().store(seeded, state)
        self.session.store.write_study(self.study)  # so that `report` works however this ends

    def note(self, text: str) -> None:
        self.session.observer.note(text)

    def _preview(self) -> None:
        result = publish(self.session.store, self.study, self.note, exports=False)
        self.session.observer.previewed(result)


def run_experiment(
    experiment: Experiment[ResultT], request: Request, observer: Observer
) -> ResultT:
    deadline = time.monotonic() + experiment.budget_seconds
    cells, outputs = experiment.first_cells(), output_names(experiment)
    with open_session(request, cells, outputs, observer) as session:
        session.planner.pool.deadline = deadline
        with contextlib.suppress(OutOfTimeError):  # the plan will meet it again, and record it
            if text := experiment.cost_note(_Estimator(experiment, session).cost):
                observer.note(text)
        experiment.plan(trainer := _Trainer(experiment, session))
        session.planner.pool.close()
        return cast(ResultT, publish(session.store, trainer.study, observer.note))


def dry_run(experiment: Experiment[Any], request: Request, observer: Observer) -> DryRunResult:
    cells, outputs = experiment.first_cells(), output_names(experiment)
    with open_session(request, cells, outputs, observer, dry_run=True) as session:
        cost = (plan := _Estimator(experiment, session)).cost()
    workers = count(cost.workers, "worker")
    headline = (
        f"{'At most ' * experiment.cost_is_upper_bound}{count(cost.missing, 'run')} to train, and "
        f"{cost.stored:,} stored: about {duration(cost.seconds)} on {workers}."
        if cost.missing
        else f"Nothing to train: {count(cost.stored, 'run')} already stored."
    )
    details = [
        experiment.outlook(cost),
        "The estimate comes from timing a few steps. Nothing was written.",
    ]
    seeded = [(cell, seeds) for cell, seeds in plan.seeded if seeds]
    rows = [[cell_title(cell), _steps(cell), f"{len(seeds):,}"] for cell, seeds in seeded]
    table = Table(count(len(rows), "cell"), ["Cell", "Steps", "Seeds"], rows)
    name, finding = request.study.name, Finding(headline, list(filter(None, details)))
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
