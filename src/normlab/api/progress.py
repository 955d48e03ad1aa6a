"""Progress on standard error: live on a terminal, and plain lines in a pipe."""

import time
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
from normlab.studies.runner.execute import Observer
from normlab.studies.runner.job import Job

_SECONDS_BETWEEN_LINES = 15


class Progress(Observer):
    """Use it in a `with` block, which gives the terminal back however the study ends."""

    def __init__(self) -> None:
        self.console = new_console(stderr=True)
        self._live = Live(
            console=self.console, transient=True, auto_refresh=False, redirect_stdout=False
        )
        self._running: dict[str, tuple[Job, int, float | None]] = {}
        self._done = self._total = 0
        self._left: float | None = None
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if self.console.is_interactive and not self.console.is_jupyter:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def note(self, text: str) -> None:
        say(self.console, text)

    def started(self, missing: int, stored: int, workers: int) -> None:
        self._done, self._total, self._left = 0, missing, None
        self._last_line = time.monotonic()
        if missing:
            reused = f"; {stored:,} already stored" if stored else ""
            self.note(f"Training {count(missing, 'run')} on {count(workers, 'worker')}{reused}.")
        else:
            self.note(f"Nothing to train: {count(stored, 'run')} already stored.")

    def progressed(self, job: Job, step: int, loss: float | None, left: float | None) -> None:
        self._running[job.id] = job, step, loss
        self._left = None if job.until == "start" else left
        if self._live.is_started:
            self._redraw()
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            for running, at, latest in self._running.values():
                self.note(f"  {running.label}: {_position(running, at, latest)}{self._time_left()}")

    def finished(self, job: Job, run: RunRecord) -> None:
        self._running.pop(job.id, None)
        self._done += 1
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
        self.note(f"[{self._done}/{self._total}] {job.label}: {outcome}{resumed}")
        if self._live.is_started:
            self._redraw()

    def previewed(self, result: Result) -> None:
        self.note("\nThe result so far:")
        result.show(self.console)
        self.note(f"Report so far: {result.report_path}\n")

    def _time_left(self) -> str:
        return "" if self._left is None else f"; about {duration(self._left)} left"

    def _redraw(self) -> None:
        rows = Table.grid(padding=(0, 2))
        for job, step, loss in self._running.values():
            bar = ProgressBar(total=job.spec.train.steps, completed=step, width=12)
            rows.add_row(Text(printable(job.label)), bar, Text(_position(job, step, loss)))
        total = Text(f"{self._done} of {count(self._total, 'run')} done{self._time_left()}", "bold")
        self._live.update(Group(rows, total) if self._done < self._total else "", refresh=True)


def _position(job: Job, step: int, loss: float | None) -> str:
    total = "" if job.until == "start" else f"/{job.spec.train.steps:,}"  # a look ends when it can
    return f"step {step:,}{total}, loss {number(loss)}"
