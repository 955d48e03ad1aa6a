"""Runs jobs side by side in local worker processes, and outlives any of them."""

import contextlib
import itertools
import math
import queue
import signal
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from normlab.core.errors import InputError, OutOfTimeError
from normlab.core.machine import worker_environment
from normlab.studies.runner.job import Job, Message
from normlab.studies.runner.resources import check_fits, workers_on_accelerators, workers_on_cpu

_SECONDS_TO_EXIT = 5.0

_Inbox = queue.SimpleQueue[tuple["_Worker", Message | None]]


class Pool(ABC):
    size = 1  # jobs at once
    deadline = math.inf  # on the monotonic clock

    @abstractmethod
    def fit(self, jobs: Sequence[Job], asked: int | None, note: Callable[[str], None]) -> int:
        """Choose how many of these jobs to run at once, and return that."""

    @abstractmethod
    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Message]]:
        """Start the jobs in order, and yield what they report. Each ends in one final message."""

    @abstractmethod
    def close(self) -> None:
        """Stop every worker."""

    def check_time(self) -> None:
        if time.monotonic() >= self.deadline:
            raise OutOfTimeError


class _Worker:
    """A plain subprocess. Unlike multiprocessing, it never imports the user's script again."""

    def __init__(self, inbox: _Inbox, slot: int, job: Job) -> None:
        # -P keeps a user's random.py or torch.py in the working folder from being imported.
        command = [sys.executable, "-P", "-m", "normlab.studies.runner.worker"]
        pipes: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = subprocess.Popen(command, env=worker_environment(job.device), **pipes)
        self.slot, self.bundle, self.has_trained = slot, _user_model(job), False
        self.job: Job | None = None
        self._stderr_tail: deque[bytes] = deque(maxlen=1)
        self._drain = threading.Thread(target=self._drain_stderr, daemon=True)
        self._drain.start()
        threading.Thread(target=self._forward, args=(inbox,), daemon=True).start()

    def accepts(self, job: Job) -> bool:
        # Validation must see every file that the code reads, and training may have cached some.
        is_spoiled = job.purpose == "validate" and self.has_trained
        return self.bundle == _user_model(job) and not is_spoiled

    def assign(self, job: Job) -> None:
        assert self.process.stdin
        self.job = job
        self.has_trained |= job.purpose in ("train", "time")
        with contextlib.suppress(OSError):  # its death is reported when its output closes
            self.process.stdin.write(job.model_copy(update={"slot": self.slot}).to_line())
            self.process.stdin.flush()

    def stop(self) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):
            self.process.stdin.close()

    def exit_reason(self) -> str:
        code = self.process.wait()
        self._drain.join(timeout=1)
        if code < 0:
            hint = ", perhaps for lack of memory" if code == -9 else ""
            return f"Its worker was killed by {signal.Signals(-code).name}{hint}."
        said = b"".join(self._stderr_tail).decode(errors="replace").strip()
        return f"Its worker exited with code {code}. {said}".strip()

    def _drain_stderr(self) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            self._stderr_tail.extend(lines)

    def _forward(self, inbox: _Inbox) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                # Start-up hooks may print, and a kill may cut a line short.
                with contextlib.suppress(ValueError):
                    inbox.put((self, Message.from_line(line)))
        inbox.put((self, None))


class LocalPool(Pool):
    def __init__(self, first_slot: int = 0) -> None:
        self._first_slot = first_slot
        self._inbox: _Inbox = queue.SimpleQueue()
        self._workers: list[_Worker] = []
        self._free_bytes: tuple[int, ...] | None = None

    def fit(self, jobs: Sequence[Job], asked: int | None, note: Callable[[str], None]) -> int:
        if not jobs:
            return 0
        if jobs[0].device != "cpu" and self._free_bytes is None:
            [(_, message)] = self.run([jobs[0].model_copy(update={"purpose": "survey"})])
            if message.kind != "answered":
                raise InputError(message.text)
            self._free_bytes = message.free_bytes
        if self._free_bytes:
            self.size = workers_on_accelerators(jobs, asked, self._free_bytes)
        else:
            for job in jobs if jobs[0].device == "auto" else ():  # it has turned out to be the CPU
                if job.model.kind == "built-in":
                    check_fits(job.spec, job.vocab, in_this_memory=True)
            self.size = workers_on_cpu(jobs, asked, note)
        return self.size

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Message]]:
        waiting = deque(jobs)
        self._fill(waiting)
        while any(worker.job for worker in self._workers):
            worker, message = self._next_message()
            job = worker.job
            if message is None:
                message = Message(kind="crashed", text=worker.exit_reason(), retire=True)
            if message.is_final:
                worker.job = None
                if message.retire:
                    self._retire(worker)
                self._fill(waiting)  # first, so that no core idles while the caller reports
            if job:
                yield job, message

    def close(self) -> None:
        workers, self._workers = self._workers, []
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        try:
            for worker in workers:
                worker.stop()
            for worker in workers:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.process.wait(max(0.0, deadline - time.monotonic()))
        finally:
            for worker in workers:
                worker.process.kill()
                worker.process.wait()

    def _next_message(self) -> tuple[_Worker, Message | None]:
        while True:
            self.check_time()
            with contextlib.suppress(queue.Empty):
                worker, message = self._inbox.get(timeout=0.5)
                if worker in self._workers:
                    return worker, message

    def _fill(self, waiting: deque[Job]) -> None:
        while waiting and sum(bool(worker.job) for worker in self._workers) < self.size:
            job = waiting.popleft()
            idle = [worker for worker in self._workers if worker.job is None]
            worker = next((worker for worker in idle if worker.accepts(job)), None)
            if worker is None:
                if len(self._workers) >= self.size:
                    self._retire(idle[0])
                taken = {worker.slot for worker in self._workers}
                slot = next(s for s in itertools.count(self._first_slot) if s not in taken)
                worker = _Worker(self._inbox, slot, job)
                self._workers.append(worker)
            worker.assign(job)

    def _retire(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        worker.stop()
        worker.process.wait()


def _user_model(job: Job) -> str | None:
    """The job's own model. It may change global state, so a process runs only one."""
    return None if job.model.kind == "built-in" else job.model.bundle
