"""Runs jobs on a dask.distributed cluster, and brings their results back to the store.

Each Dask task calls `relay`, which hands its job to an ordinary normlab worker beside it. That
trains for some seconds and returns its checkpoint, so the driver always holds a recent one. This is
why a cluster needs no shared disk, and why losing a worker costs so little.

Every worker needs the very same normlab, and any file that a user's code opens. Its processes are
outside Dask's memory limit, so choose `--nthreads` to fit.
"""

import contextlib
import getpass
import itertools
import logging
import pkgutil
import queue
import shutil
import tempfile
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distributed import Client, Future, KilledWorker, get_worker
from filelock import BaseFileLock, FileLock, Timeout

from normlab.core.errors import InputError, NormlabError, describe_exception
from normlab.core.store.files import replacing
from normlab.core.store.folder import Store
from normlab.studies.runner.job import Job, Message
from normlab.studies.runner.pool import LocalPool, Pool
from normlab.train.data.corpus import StoredCorpus
from normlab.version import IDENTITY

SECONDS_A_TASK = 8.0
_WEIGHTS_QUICKLY_SENT = 3e6  # at 1 Gbit/s, their checkpoint comes and goes in a tenth of that
_SECONDS_TO_CONNECT = 5
_FEWEST_SUBMITTED = 32  # waiting tasks are what makes an adaptive cluster grow
_IDLE_SECONDS = 30.0  # after which a command is taken to be over, and its processes and files go
_GO_ON = "The same command goes on from what is stored."
_LOST = f"The connection to the Dask scheduler was lost. {_GO_ON}"


@dataclass
class _Submission:
    job: Job
    place: int  # in the order of the jobs
    future: Any = None
    resumed_from: int | None = None  # where this command found the run


class ClusterPool(Pool):
    def __init__(self, scheduler: Any, most_at_once: int | None, note: Callable[[str], None]):
        self._is_own = not isinstance(scheduler, Client)
        self._client = _connect(scheduler) if self._is_own else scheduler
        self._most_at_once = most_at_once
        self._command = f"normlab-{uuid.uuid4().hex}"
        self._uploads: dict[str, Future] = {}
        self._submissions: dict[str, _Submission] = {}
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            self._check_workers(note)
            self._client.subscribe_topic(self._command, lambda event: self._inbox.put(event[1]))
        except BaseException:
            self._disconnect()
            raise

    def fit(self, jobs: Sequence[Job], asked: int | None, note: Callable[[str], None]) -> int:
        with self._reaching():
            threads = sum(self._client.nthreads().values())
        self.size = max(1, min(len(jobs), threads, asked or threads))
        return self.size if jobs else 0

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Message]]:
        waiting = deque(_Submission(job, place) for place, job in enumerate(jobs))
        most = self._most_at_once or max(_FEWEST_SUBMITTED, 2 * self.size)
        while waiting or self._submissions:
            while waiting and len(self._submissions) < most:
                self._submit(waiting.popleft())
            arrival = self._next_arrival()
            if isinstance(arrival, _Submission):
                yield from ((arrival.job, message) for message in self._collect(arrival))
                continue
            for job in (each.job for each in self._submissions.values()):
                if job.id == arrival[0]:
                    yield job, Message(kind="progress", step=arrival[1], loss=arrival[2])

    def close(self) -> None:
        if self._client.status == "running":
            with contextlib.suppress(Exception):  # the workers tidy up by themselves in the end
                self._client.cancel([each.future for each in self._submissions.values()])
                self._client.unsubscribe_topic(self._command)
                self._client.run(leave, self._command, on_error="ignore", callback_timeout=5)
        self._submissions.clear()
        self._uploads.clear()
        self._disconnect()

    def _next_arrival(self) -> Any:
        while True:
            self.check_time()
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(timeout=0.5)
            if self._client.status != "running":
                raise NormlabError(_LOST)

    def _submit(self, submission: _Submission) -> None:
        job = submission.job
        path = Store(Path(job.out)).checkpoint_path(job.id)
        checkpoint = path.read_bytes() if job.purpose == "train" and path.exists() else None
        weights = job.target.parameters if job.target else job.spec.model.parameters(job.vocab)
        seconds = SECONDS_A_TASK * max(1, weights / _WEIGHTS_QUICKLY_SENT)
        sent = job.model_copy(update={"pause_after": seconds})
        with self._reaching(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            uploads = [self._upload(StoredCorpus(Path(job.data_folder), job.data_id).files)]
            uploads += [self._upload([Path(job.bundle_folder, name)]) for name in job.bundles]
            submission.future = self._client.submit(
                relay,
                *(IDENTITY, self._command, sent.to_line(), checkpoint, *uploads),
                key=f"normlab-{job.purpose}-{uuid.uuid4().hex}",
                priority=-submission.place,
            )
        self._submissions[submission.future.key] = submission
        submission.future.add_done_callback(lambda _: self._inbox.put(submission))

    def _upload(self, files: Sequence[Path]) -> Future:
        """Send files once, as a task: unlike scattered data, that outlives a lost worker."""
        name = files[0].name
        if name not in self._uploads:
            contents = [(file.name, file.read_bytes()) for file in files]
            self._uploads[name] = self._client.submit(dict, contents, key=f"{self._command}-{name}")
        return self._uploads[name]

    def _collect(self, submission: _Submission) -> Iterator[Message]:
        del self._submissions[submission.future.key]
        try:
            with self._reaching():
                lines, saved = submission.future.result()
        except KilledWorker:
            yield Message(kind="crashed", text="Every Dask worker that tried it died.")
            return
        *notes, message = map(Message.from_line, lines)
        yield from notes
        store = Store(Path(submission.job.out))
        if submission.resumed_from is None:
            submission.resumed_from = message.step
        if message.kind == "paused":
            with replacing(store.checkpoint_path(submission.job.id)) as partial:
                partial.write_bytes(saved)
            self._submit(submission)
            return
        if message.run:
            run = message.run.model_copy(update={"resumed_from_step": submission.resumed_from})
            if submission.job.keeps_weights:
                with replacing(store.weights_path(run.id)) as partial:
                    partial.write_bytes(saved)
            store.write_run(run)
            store.checkpoint_path(run.id).unlink(missing_ok=True)
            message = message.model_copy(update={"run": run})
        yield message

    def _check_workers(self, note: Callable[[str], None]) -> None:
        with self._reaching():
            # A function of the standard library, so that it runs where normlab is missing.
            found = self._client.run(
                pkgutil.resolve_name, "normlab.version:IDENTITY", on_error="return"
            )
        for address, identity in found.items():
            if identity != IDENTITY:
                theirs = identity if isinstance(identity, str) else "no normlab"
                raise InputError(_different_version(address, theirs, IDENTITY))
        if not found:
            note("The scheduler has no workers yet. Waiting for some.")

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (KilledWorker, NormlabError):
            raise
        except Exception as error:
            time.sleep(0.2)  # the client notices a closed connection a moment after its futures
            if self._client.status != "running":
                raise NormlabError(_LOST) from error
            cause = " ".join(describe_exception(error).split())[:400]
            raise NormlabError(
                f"The Dask cluster failed. {cause} The scheduler and every worker need the same "
                f"normlab and Python. {_GO_ON}"
            ) from error

    def _disconnect(self) -> None:
        if self._is_own:
            with contextlib.suppress(Exception):
                self._client.close(timeout=2)


def _connect(scheduler: Any) -> Client:
    """A client, from an address, a scheduler file, or a cluster object."""
    for part in ("client", "batched", "comm", "core"):  # a lost connection gets our words
        logging.getLogger(f"distributed.{part}").setLevel(logging.CRITICAL)
    where = {"address": scheduler}
    if isinstance(scheduler, str | Path) and str(scheduler).endswith(".json"):
        if not Path(scheduler).is_file():
            raise InputError(f"--scheduler {scheduler}: there is no such scheduler file.")
        where = {"scheduler_file": str(scheduler)}
    try:
        return Client(**where, timeout=_SECONDS_TO_CONNECT, set_as_default=False, name="normlab")
    except Exception as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {scheduler}. {describe_exception(error)}. Start "
            "one with `dask scheduler`, and give its address, such as tcp://host:8786."
        ) from error


@dataclass
class _Workspace:
    """What one command keeps on this Dask worker."""

    folder: Path
    idle: list[LocalPool] = field(default_factory=list)
    slots: list[BaseFileLock] = field(default_factory=list)
    busy: int = 0
    timer: threading.Timer | None = None


_workspaces: dict[str, _Workspace] = {}
_lock = threading.Lock()


def relay(
    identity: str,
    command: str,
    line: bytes,
    checkpoint: bytes | None,
    *uploads: Mapping[str, bytes],
) -> tuple[list[bytes], bytes | None]:
    """Run a job, and return its notes and final message, and its checkpoint or final weights."""
    if identity != IDENTITY:
        text = _different_version(get_worker().address, IDENTITY, identity)
        return [Message(kind="unusable", text=text).to_line()], None
    job, lines = Job.from_line(line), []
    with (
        _borrowed(command, uploads) as (folder, pool),
        tempfile.TemporaryDirectory(dir=folder) as out,
    ):
        here = {"data_folder": str(folder), "bundle_folder": str(folder), "out": out}
        job = job.model_copy(update=here)
        path = Store(Path(out)).checkpoint_path(job.id)
        if checkpoint is not None:
            path.parent.mkdir(parents=True)
            path.write_bytes(checkpoint)
        for count, (_, message) in enumerate(pool.run([job])):
            if message.kind != "progress":
                lines.append(message.to_line())
            elif count % 4 == 0:
                get_worker().log_event(command, [job.id, message.step, message.loss])
        left = (path, Store(Path(out)).weights_path(job.id))
        return lines, next((file.read_bytes() for file in left if file.exists()), None)


def _different_version(where: str, theirs: str, ours: str) -> str:
    return (
        f"The Dask worker at {where} has {theirs}, and this is {ours}. Install the same normlab "
        "everywhere, and restart the workers."
    )


@contextlib.contextmanager
def _borrowed(
    command: str, uploads: tuple[Mapping[str, bytes], ...]
) -> Iterator[tuple[Path, LocalPool]]:
    with _lock:
        if command not in _workspaces:
            folder = tempfile.mkdtemp(prefix="normlab-", dir=get_worker().local_directory)
            _workspaces[command] = _Workspace(Path(folder))
        workspace = _workspaces[command]
        for name, content in (file for files in uploads for file in files.items()):
            if not (workspace.folder / name).exists():
                (workspace.folder / "arriving").write_bytes(content)
                (workspace.folder / "arriving").rename(workspace.folder / name)
        if workspace.timer:
            workspace.timer.cancel()
        workspace.busy += 1
        pool = workspace.idle.pop() if workspace.idle else LocalPool(claim_slot(workspace.slots))
    try:
        yield workspace.folder, pool
    finally:
        with _lock:
            workspace.idle.append(pool)
            workspace.busy -= 1
            if not workspace.busy:
                workspace.timer = threading.Timer(_IDLE_SECONDS, leave, [command])
                workspace.timer.daemon = True
                workspace.timer.start()


def claim_slot(held: list[BaseFileLock]) -> int:
    """The lowest number that no Dask process on this machine holds. It chooses the GPU."""
    for slot in itertools.count():
        path = Path(tempfile.gettempdir(), f"normlab-{getpass.getuser()}-slot-{slot}.lock")
        lock = FileLock(path, blocking=False, thread_local=False)
        with contextlib.suppress(Timeout):
            lock.acquire()
            break
    held.append(lock)
    return slot


def leave(command: str) -> None:
    """End a command's idle processes and remove its files, unless it is still training here."""
    with _lock:
        if command not in _workspaces or _workspaces[command].busy:
            return
        workspace = _workspaces.pop(command)
    for pool in workspace.idle:
        pool.close()
    for slot in workspace.slots:
        slot.release()
    shutil.rmtree(workspace.folder, ignore_errors=True)
