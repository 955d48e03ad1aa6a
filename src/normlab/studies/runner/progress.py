"""Progress on standard error: live on a terminal, and plain lines in a pipe."""

import math
import time
from collections.abc import Sequence
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from normlab.core.records import RunRecord, perplexity
from normlab.core.text import count, duration, number, printable
from normlab.reporting.results import Result
from normlab.reporting.terminal import new_console, say
from normlab.studies.runner.job import Job

_SECONDS_BETWEEN_LINES = 15


class Observer:
    """Shows a study's progress, if `shown`. A `with` block gives the terminal back at its end."""

    def __init__(self, shown: bool = False) -> None:
        self.console = new_console(stderr=True)
        self.console.quiet = not shown
        self._live = Live(
            console=self.console, transient=True, auto_refresh=False, redirect_stdout=False
        )
        self._running: dict[str, tuple[Job, int, float | None]] = {}  # with its step and loss

    def __enter__(self) -> Self:
        if self.console.is_interactive and not (self.console.is_jupyter or self.console.quiet):
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def note(self, text: str) -> None:
        say(self.console, text)

    def started(self, jobs: Sequence[Job], stored: int, workers: int) -> None:
        self._total, self._workers, self._last_line = len(jobs), workers, time.monotonic()
        self._work_left = {job.id: job.step_work * job.cost_in_steps for job in jobs}
        self._work_done, self._working_since = 0.0, math.inf
        if jobs:
            reused = f"; {stored:,} already stored" if stored else ""
            self.note(f"Training {count(len(jobs), 'run')} on {count(workers, 'worker')}{reused}.")
        else:
            self.note(f"Nothing to train: {count(stored, 'run')} already stored.")

    def progressed(self, job: Job, step: int, loss: float | None) -> None:
        now = time.monotonic()
        self._working_since = min(self._working_since, now)
        if job.id in self._running:
            self._work_done += (step - self._running[job.id][1]) * job.step_work
        self._work_left[job.id] = (job.cost_in_steps - step) * job.step_work
        self._running[job.id] = job, step, loss
        if self._live.is_started:
            self._redraw()
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            for running, at, latest in self._running.values():
                self.note(f"  {running.label}: {_position(running, at, latest)}{self._time_left()}")

    def finished(self, job: Job, run: RunRecord) -> None:
        self._running.pop(job.id, None)
        del self._work_left[job.id]
        outcome = f"{run.status}, perplexity {number(perplexity(run.loss))}"
        if job.target and not job.target.in_nats:
            outcome = f"{run.status}, loss {number(run.loss)}"
        if run.status == "failed":
            outcome = f"failed. {run.error}"
        elif run.status == "untrained":
            outcome = f"gradient ratio {number(run.grad_ratio)}"
        elif run.stopped_early:
            outcome = f"{run.status} by step {run.steps_trained:,}"
        resumed = f" (resumed from step {run.resumed_from_step:,})" if run.resumed_from_step else ""
        done = self._total - len(self._work_left)
        self.note(f"[{done}/{self._total}] {job.label}: {outcome}{resumed}")
        if self._live.is_started:
            self._redraw()

    def previewed(self, result: Result) -> None:
        self.note("\nThe result so far:")
        result.show(self.console)
        self.note(f"Report so far: {result.report_path}\n")

    def _time_left(self) -> str:
        """The time left at the pace so far; nothing for quick looks, which end when they can."""
        jobs = [job for job, *_ in self._running.values()]
        seconds = time.monotonic() - self._working_since
        if seconds < 1 or not self._work_done or any(job.until == "start" for job in jobs):
            return ""
        longest = max((self._work_left[job.id] for job in jobs), default=0)
        work = max(sum(self._work_left.values()), self._workers * longest)
        return f"; about {duration(work * seconds / self._work_done)} left"

    def _redraw(self) -> None:
        rows = Table.grid(padding=(0, 2))
        for job, step, loss in self._running.values():
            bar = ProgressBar(total=job.spec.train.steps, completed=step, width=12)
            rows.add_row(Text(printable(job.label)), bar, Text(_position(job, step, loss)))
        done = self._total - len(self._work_left)
        total = Text(f"{done} of {count(self._total, 'run')} done{self._time_left()}", "bold")
        self._live.update(Group(rows, total) if self._work_left else "", refresh=True)


def _position(job: Job, step: int, loss: float | None) -> str:
    total = "" if job.until == "start" else f"/{job.spec.train.steps:,}"  # a look ends when it can
    return f"step {step:,}{total}, loss {number(loss)}"
