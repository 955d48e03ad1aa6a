"""The scribe: a process that stores a watched run, and keeps its page current.

It reads one JSON message a line, and answers those that open or close a run. If its input ends
while a run is open, the training process was killed, and the page says so.
"""

import contextlib
import json
import queue
import signal
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from normlab.core.errors import NormlabError, describe_exception
from normlab.core.readings import WatchRecord
from normlab.core.store.files import write_document
from normlab.core.store.folder import Store
from normlab.live.folder import claimed, default_name, new_folder, set_aside, stored_record

_SECONDS_BETWEEN_PAGES = 30.0


class Scribe:
    def __init__(self) -> None:
        self.record = WatchRecord(name="")
        self.store: Store | None = None
        self.due: float | None = None  # when to draw what is new
        self._claim, self._drawn = contextlib.ExitStack(), -_SECONDS_BETWEEN_PAGES
        self._notes: list[str] = []

    def hear(self, message: dict[str, Any]) -> dict[str, Any] | None:
        if "record" in message:
            earlier = [] if "open" in message else self.record.readings
            self.record = record = WatchRecord.of(message["record"])
            new, record.readings, record.updated = record.readings, earlier, time.time()
            for reading in new:
                record.add(reading)
            later = 0 if message.get("is_urgent") else self._drawn + _SECONDS_BETWEEN_PAGES
            self.due = later if self.due is None else min(self.due, later)
        if "open" not in message and "close" not in message:
            return None
        try:
            answer = self._open(**message["open"]) if "open" in message else self.close()
        except Exception as error:
            cause = error.__cause__ or error if isinstance(error, NormlabError) else None
            answer = {"trouble": str(cause) if cause else describe_exception(error)}
        notes, self._notes = self._notes, []
        return {"notes": notes} | answer

    def _open(self, out: str | None, home: str, kept: int) -> dict[str, Any]:
        """Take a folder for a run, which continues `kept` steps of the record that is there."""
        folder = out or new_folder(Path(home, "normlab-runs"), default_name(self.record))
        store = self._claim.enter_context(claimed(Path(folder)))
        # A resume from an older checkpoint takes other steps in place of the last ones.
        if store.watch_path.exists() and not (kept and stored_record(store).steps <= kept):
            aside = set_aside(store)
            self._notes.append(f"The run that was in {store.out} is now in {aside.out}.")
            with contextlib.suppress(NormlabError):  # it may be damaged
                self._draw(aside, stored_record(aside))
        self.store = store
        return {"folder": str(store.out)}

    def close(self) -> dict[str, Any]:
        with self._claim:
            try:
                self.save()
            finally:
                self.store = None
        return {}

    def save(self) -> None:
        self.due, self._drawn = None, time.monotonic()
        if self.store:
            write_document(self.store.watch_path, asdict(self.record))
            self._draw(self.store, self.record)

    def _draw(self, store: Store, record: WatchRecord) -> None:
        from normlab.reporting.watched import save_watch

        save_watch(store, record, self._notes.append, exports=False)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals every process of a job
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    lines, scribe = queue.SimpleQueue[bytes](), Scribe()

    def read() -> None:
        """Read the pipe, on a thread, so that a slow disk never fills it."""
        while (line := sys.stdin.buffer.readline()).endswith(b"}\n"):
            lines.put(line)
        lines.put(b"")

    threading.Thread(target=read, daemon=True).start()
    while True:
        wait = None if scribe.due is None else max(0.05, scribe.due - time.monotonic())
        try:
            line = lines.get(timeout=wait)
        except queue.Empty:
            line = None
        if line == b"":
            break
        if line and (answer := scribe.hear(json.loads(line))) is not None:
            with contextlib.suppress(OSError):
                print("\n" + json.dumps(answer), flush=True)  # noqa: T201
        elif scribe.due is not None and scribe.due <= time.monotonic() and lines.empty():
            with contextlib.suppress(Exception):  # the last save reports what still fails
                scribe.save()
    if scribe.record.ending == "running":
        scribe.record.ending = "killed"
    scribe.close()


if __name__ == "__main__":
    main()
