"""Where a watcher writes, and how its record is read back."""

import itertools
from pathlib import Path

from normlab.core.errors import DamagedFileError, InputError
from normlab.core.paths import user_path
from normlab.core.store.files import read_document, writing
from normlab.core.store.folder import Store
from normlab.core.store.outputs import check_outputs
from normlab.live.records import WatchRecord
from normlab.reporting.files import PAGE


def checked_store(out: str | Path) -> Store:
    """Absolute, since a script may change its working folder."""
    store = Store(user_path(out).absolute())
    store.check_usable(store.watch_path)
    check_outputs(store, [PAGE, "results.json", "results.csv"])
    return store


def new_store(runs: Path, name: str) -> Store:
    """A numbered folder if need be: unlike a study's runs, a watched run cannot be redone."""
    with writing(runs):
        runs.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            try:
                (folder := runs / (name if number == 1 else f"{name}-{number}")).mkdir()
                break
            except FileExistsError:
                continue
    return Store(folder)


def stored_record(store: Store) -> WatchRecord:
    try:
        return WatchRecord.model_validate(read_document(store.watch_path))
    except DamagedFileError as error:
        raise InputError(f"{error}. results.json beside it has the same readings.") from error
