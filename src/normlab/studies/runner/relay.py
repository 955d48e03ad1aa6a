"""Runs on a Dask worker: hands a job to an ordinary normlab worker beside it, for a short while.

A task trains for some seconds and returns its checkpoint, so the driver always holds a recent
one. That is why a cluster needs no shared disk, and why losing a worker costs so little.
"""

import contextlib
import getpass
import itertools
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from distributed import get_worker
from filelock import BaseFileLock, FileLock, Timeout

from normlab.core.store.folder import Store
from normlab.studies.runner.job import Job, Message
from normlab.studies.runner.pool import LocalPool
from normlab.version import IDENTITY

_IDLE_SECONDS = 30.0  # after which a command is taken to be over, and its processes and files go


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
    """Returns the job's notes and final message, and its checkpoint or, once done, weights."""
    if identity != IDENTITY:
        text = different_version(get_worker().address, IDENTITY, identity)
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


def different_version(where: str, theirs: str, ours: str) -> str:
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
