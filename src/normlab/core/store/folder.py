"""Where each stored thing lives in an output folder, and who may write there.

`normlab-store` holds `study.json`, `runs/`, `checkpoints/`, `weights/` and `data/`; or in their
place `watch.json`, `probes.json` or `inspection.json`. `outputs.json` has the hashes of the reports
that normlab wrote. Each JSON file is {"format", "sha256", "content"}.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from normlab.core.errors import DamagedFileError, InputError
from normlab.core.store.files import read_document, remove_partial_files, write_document, writing

if TYPE_CHECKING:  # a watched process uses this module, and loads no library for it
    from normlab.core.records import RunRecord, StudyRecord

PAGE = "report.html"
STORE_NAME = "normlab-store"


@dataclass(frozen=True)
class Store:
    out: Path

    @property
    def root(self) -> Path:
        return self.out / STORE_NAME

    @property
    def study_path(self) -> Path:
        return self.root / "study.json"

    @property
    def watch_path(self) -> Path:
        return self.root / "watch.json"

    @property
    def probes_path(self) -> Path:
        return self.root / "probes.json"

    @property
    def inspection_path(self) -> Path:
        return self.root / "inspection.json"

    @property
    def data_folder(self) -> Path:
        return self.root / "data"

    def run_path(self, run_id: str) -> Path:
        return self.root / "runs" / f"{run_id}.json"

    def checkpoint_path(self, run_id: str) -> Path:
        return self.root / "checkpoints" / f"{run_id}.safetensors"

    def weights_path(self, run_id: str) -> Path:
        return self.root / "weights" / f"{run_id}.safetensors"

    def check_usable(self, own: Path | None = None) -> None:
        """Refuse a path that cannot be a folder, and a store from a newer normlab.

        Also refuse a study or a watched run, unless its record is the caller's `own`.
        """
        try:
            nearest = next(p for p in (self.root, *self.root.absolute().parents) if p.exists())
        except OSError as error:
            raise InputError(f"--out {self.out}: {error.strerror}. Choose another.") from error
        if not nearest.is_dir():
            raise InputError(f"--out {self.out}: {nearest} is a file. Name a folder.")
        kinds = {self.study_path: "study", self.watch_path: "watched run"}
        for path, kind in (kinds | {self.probes_path: "check of a command"}).items():
            with contextlib.suppress(FileNotFoundError, DamagedFileError):
                read_document(path)
            if path != own and path.exists():
                raise InputError(
                    f"{self.out} holds a {kind}, whose report would be replaced. Choose another "
                    "--out."
                )

    @contextlib.contextmanager
    def training(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Hold the right to train here. The system frees it if the process is killed."""
        with self.locked("training", on_wait):
            for folder in ("runs", "checkpoints", "weights", "data"):
                remove_partial_files(self.root / folder)
            yield

    @contextlib.contextmanager
    def locked(self, purpose: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        from filelock import FileLock, Timeout

        lock = FileLock(self.root / f"{purpose}.lock")
        with writing(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                on_wait()
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def write_study(self, study: "StudyRecord") -> None:
        with self.locked("reporting"):
            write_document(self.study_path, study.model_dump())

    def read_study(self) -> "StudyRecord | None":
        from normlab.core.records import StudyRecord

        try:
            return StudyRecord.model_validate(read_document(self.study_path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write_run(self, run: "RunRecord") -> None:
        write_document(self.run_path(run.id), run.model_dump())

    def read_run(self, run_id: str) -> "RunRecord | None":
        from normlab.core.records import RunRecord

        path = self.run_path(run_id)
        try:
            run = RunRecord.model_validate(read_document(path))
        except FileNotFoundError:
            return None
        if run.id != run_id:
            raise DamagedFileError(f"{path} is damaged")
        return run
