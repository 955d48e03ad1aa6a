"""Carries out the jobs that the store does not hold yet."""

import heapq
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from normlab.core.errors import DamagedFileError, InputError, NormlabError, StorageError
from normlab.core.records import RunRecord
from normlab.core.store.folder import Store
from normlab.studies.runner.job import Job, Message
from normlab.studies.runner.pool import Pool


class TimingError(NormlabError):
    """A run crashed in the few steps that were to be timed."""


class Observer:
    """Progress callbacks. This base class ignores them all."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def started(self, missing: int, stored: int, workers: int) -> None:
        """Training begins."""

    def progressed(self, job: Job, step: int, loss: float | None, left: float | None) -> None:
        """A run has reached `step`, and the study has about `left` seconds to go."""

    def finished(self, job: Job, run: RunRecord) -> None:
        """A run has ended, or failed."""

    def previewed(self, result: Any) -> None:
        """The report of an unfinished study has been written."""


def stored_runs(
    store: Store, jobs: Sequence[Job], note: Callable[[str], None]
) -> dict[str, RunRecord]:
    """The jobs' finished runs. One that cannot serve is left out, so that it is done again."""
    runs = {}
    for run_id, job in {job.id: job for job in jobs}.items():
        try:
            run = store.read_run(run_id)
        except DamagedFileError as error:
            note(f"{error}, so its run is done again.")
            continue
        if run and run.status != "failed" and serves(run, job):
            runs[run_id] = run
    return runs


def serves(run: RunRecord, job: Job) -> bool:
    """Whether a stored run can stand for a job. A task's needs a baseline to rule out collapse."""
    is_unproven = run.is_judged_by_loss_alone and run.status in ("trained", "collapsed")
    is_cut_short = run.stopped_early and job.until == "end"
    return not is_cut_short and not (is_unproven and job.model.kind == "task")


def execute(
    store: Store, pool: Pool, jobs: Sequence[Job], observer: Observer
) -> Iterator[RunRecord]:
    """Train the jobs, and yield each run as it is stored. One that crashes stops no other."""
    clock = _Clock(jobs)
    for job, message in pool.run(jobs):
        _raise_if_fatal(message)
        if message.kind == "note":
            observer.note(message.text)
        elif message.kind == "progress":
            clock.advance(job, message.step)
            observer.progressed(job, message.step, message.loss, clock.seconds_left(pool.size))
        else:
            # A worker may be killed just after it has stored its run.
            run = message.run or stored_runs(store, [job], observer.note).get(job.id)
            if run is None:
                run = RunRecord(id=job.id, seed=job.seed, status="failed", error=message.text)
                store.write_run(run)
            clock.finish(job)
            observer.finished(job, run)
            yield run


def estimate_seconds(pool: Pool, jobs: Sequence[Job]) -> float:
    """Time a few steps of the lightest and the heaviest job, and interpolate for the rest."""
    if not jobs:
        return 0.0
    light, heavy = (pick(jobs, key=lambda job: job.step_work) for pick in (min, max))
    timed: dict[float, float] = {}
    started = time.monotonic()
    # Timing two at once, even of one shape, includes how workers slow each other down.
    for job, message in pool.run([_timing_job(light), _timing_job(heavy)]):
        _raise_if_fatal(message)
        if message.kind == "crashed":
            raise TimingError(f"A trial step of {job.label} failed. {message.text}")
        timed[job.step_work] = message.seconds
    start_up = time.monotonic() - started
    spread = heavy.step_work - light.step_work
    slope = (timed[heavy.step_work] - timed[light.step_work]) / spread if spread else 0.0
    busy_until = [start_up] * pool.size
    for job in jobs:
        per_step = timed[light.step_work] + slope * (job.step_work - light.step_work)
        heapq.heapreplace(busy_until, busy_until[0] + per_step * job.cost_in_steps)
    return max(busy_until)


def _timing_job(job: Job) -> Job:
    steps = max(2, job.spec.train.steps)  # a task may have no batch for any later step
    spec = job.spec.changed("train", steps=steps, warmup=max(1000, steps))
    return job.model_copy(update={"spec": spec, "purpose": "time"})


def _raise_if_fatal(message: Message) -> None:
    """Stop the study for what would stop every other run too."""
    if message.kind == "unusable":
        raise InputError(message.text)
    if message.kind == "unwritable":
        raise StorageError(message.text)


@dataclass
class _Position:
    work_left: float
    step: int
    time: float


class _Clock:
    """Estimates the time left from the pace at which the workers have been training."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._waiting = {job.id: job.step_work * job.cost_in_steps for job in jobs}
        self._waiting_work = sum(self._waiting.values())
        self._running: dict[str, _Position] = {}
        self._work_done = self._seconds_spent = 0.0

    def advance(self, job: Job, step: int) -> None:
        now = time.monotonic()
        self._waiting_work -= self._waiting.pop(job.id, 0.0)
        if last := self._running.get(job.id):
            self._work_done += (step - last.step) * job.step_work
            self._seconds_spent += now - last.time
        self._running[job.id] = _Position((job.cost_in_steps - step) * job.step_work, step, now)

    def finish(self, job: Job) -> None:
        self._waiting_work -= self._waiting.pop(job.id, 0.0)
        self._running.pop(job.id, None)

    def seconds_left(self, workers: int) -> float | None:
        if self._seconds_spent < 1 or not self._work_done:
            return None
        running = [position.work_left for position in self._running.values()]
        work = max([(self._waiting_work + sum(running)) / workers, *running])
        return work * self._seconds_spent / self._work_done
