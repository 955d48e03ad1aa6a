"""Which folder a watched run gets: its own again if it is resumed. No record is ever erased."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from normlab.core.errors import DamagedFileError, InputError, NormlabError
from normlab.core.paths import user_path
from normlab.core.readings import Step, WatchRecord
from normlab.core.secrets import without_secrets
from normlab.core.store.files import read_document, write_document, writing
from normlab.core.store.folder import PAGE, Store
from normlab.core.store.outputs import check_outputs, move_outputs

_UNSTORED_STEPS = 1024  # by which a checkpoint may be ahead of a record whose writer was killed
_NEAR = 0.25  # of the way from the last loss back to the first


def checked_folder(out: str | Path) -> Path:
    """The folder as an absolute path, since a script may change its working folder."""
    store = Store(user_path(out).absolute())
    store.check_usable(store.watch_path)
    check_outputs(store, [PAGE, "results.json", "results.csv"])
    return store.out


def stored_record(store: Store) -> WatchRecord:
    """Read a record, and clear its command of the secrets that release 0.1.0 stored."""
    try:
        record = WatchRecord.of(read_document(store.watch_path))
    except DamagedFileError as error:
        raise InputError(f"{error}. results.json beside it has the same readings.") from error
    if (command := without_secrets(record.command)) != record.command:
        record.command = command
        write_document(store.watch_path, asdict(record))
    return record


def default_name(record: WatchRecord) -> str:
    return f"watch-{record.name.removesuffix('.py')}"


def new_folder(parent: Path, name: str, first: int = 1) -> Path:
    """A new folder, numbered if need be: unlike a study's runs, a watched run cannot be redone."""
    with writing(parent):
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(first):
            with contextlib.suppress(FileExistsError):
                (folder := parent / (name if number == 1 else f"{name}-{number}")).mkdir()
                break
    return folder


class _TakenError(Exception):
    """Another watcher is writing to the folder."""


def _refuse() -> None:
    raise _TakenError


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[Store]:
    """Hold the folder for one watcher. A second one gets a folder inside it."""
    with contextlib.ExitStack() as lock:
        store = Store(folder)
        try:
            lock.enter_context(store.locked("watching", _refuse))
        except _TakenError:
            store = lock.enter_context(claimed(new_folder(folder, "run", first=2)))
        yield store


def set_aside(store: Store) -> Store:
    """Move an earlier run's record and files into a folder of their own."""
    aside = Store(new_folder(store.out, "earlier"))
    with writing(aside.out):
        move_outputs(store, aside)
        store.watch_path.rename(aside.watch_path)
    return aside


def resumed_step(
    earlier: WatchRecord, record: WatchRecord, first: Step, is_same_place: bool
) -> int:
    """The step of `earlier` from which a run goes on, or 0. `first` is that run's first step.

    An optimizer that has made updates before is proof. Without one, a loss that is where it was
    left off counts only in the same folder or process, since a fine-tune looks the same.
    """
    if (earlier.model, earlier.parameters) != (record.model, record.parameters):
        return 0
    if first.setup and first.setup.earlier_updates:
        step = first.setup.earlier_updates - earlier.updates_ahead
        return step if earlier.readings and 0 < step <= earlier.steps + _UNSTORED_STEPS else 0
    if first.setup and first.setup.had_state and not first.setup.counts_updates:
        return earlier.steps  # SGD's momentum does not tell its step
    losses = [each.loss for each in earlier.readings if each.loss is not None]
    if not is_same_place or first.loss is None or len(losses) < 2:
        return 0
    fall = losses[0] - losses[-1]
    is_near = fall > _NEAR * abs(losses[0]) / 2 and first.loss < losses[-1] + _NEAR * fall
    return earlier.steps * is_near


def find_earlier(
    out: Path | None, home: Path, record: WatchRecord, first: Step
) -> list[tuple[Path, WatchRecord, int]]:
    """Each folder whose record a run may be continuing, with that record and the step."""
    if out is None and not (first.setup and first.setup.had_state):
        return []
    found = []
    for folder in [out] if out else _default_folders(home, default_name(record)):
        with contextlib.suppress(OSError, NormlabError):
            earlier = stored_record(Store(folder))
            if step := resumed_step(earlier, record, first, out is not None):
                found.append((folder, earlier, step))
    return found


def _default_folders(home: Path, name: str) -> Iterator[Path]:
    folders = (home / "normlab-runs").glob("watch-*")
    return (each for each in folders if re.fullmatch(rf"{re.escape(name)}(-\d+)?", each.name))
