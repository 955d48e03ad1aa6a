"""Writes reports and tables beside the store without harming any file of the user's."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from normlab.core.errors import DamagedFileError, InputError
from normlab.core.store.files import (
    file_digest,
    read_document,
    remove_partial_files,
    replacing,
    write_document,
    writing,
)
from normlab.core.store.folder import Store

# Output name -> the hashes of what normlab may have left under that name.
Ledger = dict[str, list[str]]


def check_outputs(store: Store, names: Iterable[str]) -> None:
    """Refuse to go on if someone else's file has the name of an output."""
    ledger = _read_ledger(store, [])
    for name in names:
        path = store.out / name
        foreign = ledger is not None and name not in ledger and (path.exists() or path.is_symlink())
        blocker = path.parent if path.parent.is_file() else path
        if foreign or path.is_dir() or blocker is not path:
            raise InputError(
                f"{blocker} was not written by normlab, and is in the way of its output. "
                "Move it, or choose another --out."
            )


def write_outputs(
    store: Store, files: Mapping[str, bytes], replaces: Callable[[str], bool] = lambda name: True
) -> list[str]:
    """Replace the last outputs with these. Returns a note for each file that needed care."""
    notes: list[str] = []
    with store.locked("reporting"), writing(store.out):
        check_outputs(store, files)
        old = _read_ledger(store, notes)
        if old is None:  # any figure may be normlab's, so none may block a later report
            kinds = ("figures/*.svg", "figures/*.png", "paper/*.pdf", "paper/*.tex")
            figures = (path for kind in kinds for path in store.out.glob(kind))
            old = {path.relative_to(store.out).as_posix(): [] for path in figures}
        new = {name: [hashlib.sha256(content).hexdigest()] for name, content in files.items()}
        # Both generations are listed while the files change, so that a kill disowns none.
        both = {name: old.get(name, []) + new.get(name, []) for name in old | new}
        write_document(_ledger_path(store), both)
        for folder in {store.root, *((store.out / name).parent for name in both)}:
            remove_partial_files(folder)
        for name, hashes in both.items():
            path = store.out / name
            edited = path.is_file() and file_digest(path) not in hashes
            if name in files:
                if edited:
                    notes.append(f"{path} may have been edited: kept as {_set_aside(path)}.")
                with replacing(path) as partial:
                    partial.write_bytes(files[name])
            elif edited or not replaces(name):
                new[name] = hashes  # still an output's name, should it be written again
            elif path.is_file():
                path.unlink()
        write_document(_ledger_path(store), new)
    return notes


def move_outputs(store: Store, target: Store) -> None:
    """Moves every output, with the ledger, to another folder."""
    target.root.mkdir(parents=True, exist_ok=True)
    for name in _read_ledger(store, []) or {}:
        if (store.out / name).is_file():
            (target.out / name).parent.mkdir(exist_ok=True)
            (store.out / name).rename(target.out / name)
    if _ledger_path(store).exists():
        _ledger_path(store).rename(_ledger_path(target))


def _ledger_path(store: Store) -> Path:
    return store.root / "outputs.json"


def _read_ledger(store: Store, notes: list[str]) -> Ledger | None:
    """The outputs' hashes; None if they are lost, so that normlab's files cannot be told apart."""
    try:
        ledger: Ledger = read_document(_ledger_path(store))
    except FileNotFoundError:
        return None if store.study_path.exists() else {}
    except DamagedFileError as error:
        notes.append(f"{error}, and was written again.")
        return None
    inside = store.out.resolve()
    # A store may come from someone else: its ledger must not reach outside the folder.
    return {k: v for k, v in ledger.items() if (inside / k).resolve().is_relative_to(inside)}


def _set_aside(path: Path) -> str:
    names = (path.with_stem(f"{path.stem}.edited-{number}") for number in itertools.count(1))
    free = next(name for name in names if not name.exists())
    path.rename(free)
    return free.name
