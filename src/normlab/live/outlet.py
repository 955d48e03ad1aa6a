"""Where a watcher's words and files go. Each thing is said once, and only by rank 0."""

import sys
import time
from pathlib import Path
from typing import Literal

from normlab.core.errors import NormlabError
from normlab.core.readings import Alarm
from normlab.core.store.files import write_document
from normlab.core.store.folder import Store
from normlab.live import sharding
from normlab.live.folder import new_store
from normlab.live.records import WatchRecord
from normlab.live.report import save_watch
from normlab.reporting.files import PAGE
from normlab.reporting.summary import printable

_SECONDS_BETWEEN_SAVES = 30.0


class Outlet:
    def __init__(
        self, record: WatchRecord, out: Path | Literal[False] | None, progress: bool, home: Path
    ) -> None:
        """Without `out`, the first save makes a folder under `home`."""
        self.record, self.store = record, Store(out) if out else None
        self._named, self._progress, self._home = out, progress, home
        self._said: set[str] = set()
        self._next_save = 0.0

    def for_next_run(self, record: WatchRecord, number: int) -> "Outlet":
        """Its files go into a folder of their own."""
        folder = self._named and self._named / f"run-{number}"
        outlet = Outlet(record, folder, self._progress, self._home)
        outlet._named = self._named
        return outlet

    def has_said(self, topic: str) -> bool:
        return topic in self._said

    def say(self, topic: str, text: str) -> None:
        if topic not in self._said and self._progress and not sharding.rank():
            sys.stderr.write(f"normlab: {printable(text)}\n")
            sys.stderr.flush()
        self._said.add(topic)

    def alarm(self, alarm: Alarm) -> None:
        if not self.has_said(alarm.code):
            self.record.findings.append(alarm)
            self.say(alarm.code, f"{alarm.message} {alarm.remedy}")

    def note(self, text: str, topic: str = "") -> None:
        if not self.has_said(topic or text):
            self.record.notes.append(text)
            self.say(topic or text, text)

    def say_ending(self) -> None:
        report = f" Report: {self.store.out / PAGE}" if self.store else ""
        steps = self.record.steps
        self.say(f"end at {steps}", f"{self.record.status} after {steps:,} steps.{report}")

    def save_if_due(self) -> None:
        if time.monotonic() >= self._next_save:
            self.save()

    def save(self) -> None:
        if self._named is False or sharding.rank():
            return
        try:
            name = f"watch-{self.record.name.removesuffix('.py')}"
            self.store = self.store or new_store(self._home / "normlab-runs", name)
            write_document(self.store.watch_path, self.record.model_dump())
            save_watch(self.store, self.record, self.note, exports=False)
        except NormlabError as error:
            cause = error.__cause__ or error
            self.note(f"The report cannot be written, and watching goes on. {cause}", "disk")
        self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
