"""One command's work on one output folder: plan cells, train the missing runs, store them."""

import contextlib
import heapq
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from normlab.core.errors import DamagedFileError, InputError, NormlabError, StorageError
from normlab.core.paths import command_line
from normlab.core.records import RunRecord, StudyRecord
from normlab.core.store.files import writing
from normlab.core.store.folder import Store
from normlab.core.store.outputs import check_outputs
from normlab.studies.design.files import to_toml
from normlab.studies.design.grid import Cell, Seeded
from normlab.studies.runner.job import Job, Message
from normlab.studies.runner.planner import Planner, Request
from normlab.studies.runner.pool import Pool
from normlab.studies.runner.progress import Observer
from normlab.train.data.reading import CORPORA, locate
from normlab.train.settings import idle_keys

_MOST_KEPT, _LARGEST_KEPT = 16, 4_000_000  # cells whose weights are kept; parameters in each


class TimingError(NormlabError):
    """A run crashed in the few steps that were to be timed."""


@dataclass(frozen=True)
class Cost:
    missing: int  # runs
    stored: int
    workers: int
    seconds: float
    steps: float  # of all missing runs, with their measurements counted as steps


class Session:
    """Plans and trains the runs of one command. `open_session` makes one."""

    def __init__(self, request: Request, observer: Observer, scratch: Path) -> None:
        self.request, self.observer, self.store = request, observer, Store(request.out)
        self.notes: list[str] = []  # about the study, and so stored with it
        self.runs: dict[str, RunRecord] = {}
        self.is_repeat = False  # the folder's last command was this one
        self.planner = Planner(request, scratch, self.note, observer.note)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.observer.note(text)

    def describe(self, seeded: Sequence[Seeded]) -> StudyRecord:
        study, planner, cells = self.request.study, self.planner, [cell for cell, _ in seeded]
        planner.prepare(cells)
        records = [planner.record(cell, seeds) for cell, seeds in seeded]
        used = {record.data for record in records}
        return StudyRecord(
            name=study.name,
            title=study.title or study.name,
            command=self.request.command,
            toml=to_toml(study),
            seeds=list(dict.fromkeys(seed for _, seeds in seeded for seed in seeds)),
            vary=study.vary,
            cells=records,
            data={data.id: data for data in planner.data.values() if data.id in used},
            wirings=planner.wirings(cells),
            notes=self.notes,
        )

    def jobs(self, seeded: Sequence[Seeded]) -> list[Job]:
        """The jobs of described cells, seed by seed, so that a first complete table comes early."""
        by_seed: dict[int, list[Job]] = {}
        for cell, seeds in seeded:
            for seed in seeds:
                job = self.planner.job(cell, seed)
                if seed == seeds[0] and len(seeded) <= _MOST_KEPT and _is_worth_keeping(job):
                    job = job.model_copy(update={"keeps_weights": True})
                by_seed.setdefault(seed, []).append(job)
        return list({job.id: job for jobs in by_seed.values() for job in jobs}.values())

    def missing(self, jobs: Sequence[Job]) -> list[Job]:
        """The jobs that have no run yet, or only one that cannot serve and must be done again."""
        for job in jobs:
            known = self.runs.pop(job.id, None)
            if run := known if known and _serves(known, job) else self._stored(job):
                self.runs[job.id] = run
        return [job for job in jobs if job.id not in self.runs]

    def _stored(self, job: Job) -> RunRecord | None:
        try:
            run = self.store.read_run(job.id)
        except DamagedFileError as error:
            self.observer.note(f"{error}, so its run is done again.")
            return None
        return run if run and run.status != "failed" and _serves(run, job) else None

    def train(self, jobs: Sequence[Job]) -> Iterator[RunRecord]:
        """Train those of the jobs that the store lacks, yielding each run as it ends."""
        missing = self.missing(jobs)
        for run_id in self.runs.keys() & {job.id for job in jobs}:
            if self.runs[run_id].status != "failed":  # a kill may have come just before this
                self.store.checkpoint_path(run_id).unlink(missing_ok=True)
        devices = {run.environment.get("device") for run in self.runs.values()} - {None}
        kind = self.request.device.partition(":")[0]
        if kind != "auto" and (others := devices - {kind}):
            self.observer.note(
                f"Reusing runs that were trained on {', '.join(sorted(map(str, others)))}. To "
                f"train them on {self.request.device}, choose another --out."
            )
        workers = self.planner.pool.fit(missing, self.request.jobs, self.observer.note)
        self.observer.started(missing, len(jobs) - len(missing), workers)
        for job, message in self._messages(missing):
            if message.kind == "note":
                self.observer.note(message.text)
            elif message.kind == "progress":
                self.observer.progressed(job, message.step, message.loss)
            else:  # a worker may be killed just after it has stored its run
                if not (run := message.run or self._stored(job)):
                    run = RunRecord(id=job.id, seed=job.seed, status="failed", error=message.text)
                    self.store.write_run(run)
                self.runs[run.id] = run
                self.observer.finished(job, run)
                yield run

    def cost(self, jobs: Sequence[Job]) -> Cost:
        missing = self.missing(jobs)
        workers = self.planner.pool.fit(missing, self.request.jobs, self.observer.note)
        seconds = self._seconds_for(missing, workers) if missing else 0.0
        steps = sum(job.cost_in_steps for job in missing)
        return Cost(len(missing), len(jobs) - len(missing), workers, seconds, steps)

    def _seconds_for(self, jobs: Sequence[Job], workers: int) -> float:
        """Time a few steps of the lightest and the heaviest job, and interpolate for the rest."""
        ends = [_timing_job(pick(jobs, key=lambda job: job.step_work)) for pick in (min, max)]
        timed, started = {}, time.monotonic()
        # Timing two at once, even of one shape, includes how workers slow each other down.
        for job, message in list(self._messages(ends)):  # leave neither running after a crash
            if message.kind == "crashed":
                raise TimingError(f"A trial step of {job.label} failed. {message.text}")
            timed[job.step_work] = message.seconds
        busy_until = [time.monotonic() - started] * workers
        works, seconds = zip(*sorted(timed.items()), strict=True)
        for job in jobs:
            per_step = float(np.interp(job.step_work, works, seconds))
            heapq.heapreplace(busy_until, busy_until[0] + per_step * job.cost_in_steps)
        return max(busy_until)

    def _messages(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Message]]:
        """Run the jobs. A crash stops no other, but what would stop every run is raised."""
        for job, message in self.planner.pool.run(jobs):
            if fatal := {"unusable": InputError, "unwritable": StorageError}.get(message.kind):
                raise fatal(message.text)
            yield job, message


def _serves(run: RunRecord, job: Job) -> bool:
    """Whether a stored run can stand for a job. A task's needs a baseline to rule out collapse."""
    is_unproven = run.is_judged_by_loss_alone and run.status in ("trained", "collapsed")
    is_cut_short = run.stopped_early and job.until == "end"
    return not is_cut_short and not (is_unproven and job.model.kind == "task")


def _timing_job(job: Job) -> Job:
    steps = max(2, job.spec.train.steps)  # a task may have no batch for any later step
    spec = job.spec.changed("train", steps=steps, warmup=max(1000, steps))
    return job.model_copy(update={"spec": spec, "purpose": "time"})


def _is_worth_keeping(job: Job) -> bool:
    """True if its weights can serve: only normlab's own model is built without a user's code."""
    is_small = job.spec.model.parameters(job.vocab) <= _LARGEST_KEPT
    return is_small and not job.bundles and job.spec.train.steps > 0 and job.until != "start"


@contextlib.contextmanager
def open_session(
    request: Request,
    cells: Sequence[Cell],
    outputs: Sequence[str],
    observer: Observer,
    dry_run: bool = False,
) -> Iterator[Session]:
    """Check the cells and the output files' names. A dry run leaves the folder untouched."""
    with contextlib.ExitStack() as stack:
        with writing("a temporary folder"):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="normlab-")))
        session = Session(request, observer, scratch)
        store, planner = session.store, session.planner
        request.study.idle_notes([idle_keys(cell.spec) for cell in cells])  # may refuse
        planner.check(cells)
        store.check_usable(store.study_path)
        check_outputs(store, outputs)
        if request.scheduler is not None:
            planner.pool = stack.enter_context(contextlib.closing(_cluster(request, observer)))
        if not dry_run:
            sources = {s for c in cells for s in (c.spec.data.source, c.spec.data.validation)}
            for source in sorted(sources - {"", *CORPORA}):
                locate(source)  # refuses a mistyped path before a folder is made for it
            waiting = f"Another normlab is training in {request.out}. Waiting for it to finish."
            stack.enter_context(store.training(on_wait=lambda: observer.note(waiting)))
            planner.data_folder = store.data_folder
        stack.callback(planner.pool.close)  # before the folder is unlocked
        planner.prepare(cells)
        for text in request.study.idle_notes([idle_keys(c.spec, planner.target(c)) for c in cells]):
            session.note(text)
        if not dry_run:
            _compare_with_last(session, session.describe([(cells[0], [])]))
        yield session


def _compare_with_last(session: Session, new: StudyRecord) -> None:
    def identity(study: StudyRecord) -> object:
        return study.command, study.toml, study.cells[0].target and study.cells[0].target.id

    try:
        last = session.store.read_study()
    except DamagedFileError as error:
        session.observer.note(f"{error}, so it is written again.")
        return
    session.is_repeat = last is not None and identity(last) == identity(new)
    if last is not None and not session.is_repeat:
        again = f", and this draws it again: {command_line(last.command)}"
        note = f"This replaces the report in {session.store.out}. The runs behind it are kept"
        session.observer.note(note + ("." if last.command == new.command else again))


def _cluster(request: Request, observer: Observer) -> Pool:
    try:
        from normlab.studies.runner.cluster import ClusterPool
    except ImportError as error:
        raise InputError(
            "--scheduler needs normlab's `cluster` extra. Add it with: pip install distributed"
        ) from error
    return ClusterPool(request.scheduler, request.jobs, observer.note)
