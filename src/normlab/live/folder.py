"""Which folder a watched run gets. No earlier record is ever erased."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from normlab.core.errors import DamagedFileError, InputError
from normlab.core.paths import user_path
from normlab.core.readings import WatchRecord
from normlab.core.secrets import without_secrets
from normlab.core.store.files import read_document, write_document, writing
from normlab.core.store.folder import PAGE, Store
from normlab.core.store.outputs import check_outputs, move_outputs


def checked_folder(out: str | Path) -> Path:
    """Absolute, since a script may change its working folder."""
    store = Store(user_path(out).absolute())
    store.check_usable(store.watch_path)
    check_outputs(store, [PAGE, "results.json", "results.csv"])
    return store.out


def stored_record(store: Store) -> WatchRecord:
    """Release 0.1.0 stored the whole command line, which is cleared of secrets here."""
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
    """Holds the folder for one watcher. A second one gets a folder inside it."""
    with contextlib.ExitStack() as lock:
        store = Store(folder)
        try:
            lock.enter_context(store.locked("watching", _refuse))
        except _TakenError:
            store = lock.enter_context(claimed(new_folder(folder, "run", first=2)))
        yield store


def set_aside(store: Store) -> Store:
    """Moves an earlier run's record and files into a folder of their own."""
    aside = Store(new_folder(store.out, "earlier"))
    with writing(aside.out):
        move_outputs(store, aside)
        store.watch_path.rename(aside.watch_path)
    return aside
