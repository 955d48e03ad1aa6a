import errno
import os
from pathlib import Path

import pytest
from helpers import saved

from normlab import InputError, StorageError
from normlab.core.store.files import read_document, write_document
from normlab.core.store.folder import Store
from normlab.core.store.outputs import write_outputs

STORE = Store(Path("out"))


def contents():
    files = (p for p in Path("out").rglob("*") if p.is_file() and "normlab-store" not in p.parts)
    return {path.relative_to("out").as_posix(): path.read_text() for path in files}


def test_only_normlabs_own_stale_files_are_replaced_or_removed():
    write_outputs(STORE, {"a.csv": b"1", "figures/old.svg": b"1", "figures/retouched.svg": b"1"})
    saved("mine", "out/figures/mine.svg")
    saved("mine", "out/figures/retouched.svg")
    write_outputs(STORE, {"a.csv": b"2"})
    assert contents() == {"a.csv": "2", "figures/mine.svg": "mine", "figures/retouched.svg": "mine"}
    assert (
        "kept as retouched.edited-1.svg" in write_outputs(STORE, {"figures/retouched.svg": b"3"})[0]
    )


def test_an_edited_output_is_kept():
    for edit in ("first edit", "second edit"):
        write_outputs(STORE, {"a.csv": b"1"})
        saved(edit, "out/a.csv")
    [note] = write_outputs(STORE, {"a.csv": b"2"})
    assert "kept as a.edited-2.csv" in note
    assert contents() == {
        "a.csv": "2",
        "a.edited-1.csv": "first edit",
        "a.edited-2.csv": "second edit",
    }


@pytest.mark.parametrize("theirs", ["figures/a.svg", "figures", "figures/a.svg/inside"])
def test_someone_elses_file_in_the_way_is_refused(theirs):
    saved("mine", f"out/{theirs}")
    with pytest.raises(InputError, match="was not written by normlab"):
        write_outputs(STORE, {"figures/a.svg": b"1"})
    assert contents() == {theirs: "mine"}


def test_a_full_disk_leaves_the_old_file_and_no_partial_one(monkeypatch):
    write_document(Path("out/a.json"), {"old": 1})

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match=r"a\.json: No space left"):
        write_document(Path("out/a.json"), {"new": 2})
    assert (read_document(Path("out/a.json")), list(contents())) == ({"old": 1}, ["a.json"])
