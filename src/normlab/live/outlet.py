"""Where a watcher's words and numbers go. Each thing is said once.

The files are written by the scribe, a process of its own. So the training never waits for a disk
or loads what draws a page, and what it has sent is kept even if it is killed.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Literal

from normlab.core.readings import Finding, Reading, WatchRecord
from normlab.core.store.folder import PAGE
from normlab.live import ranks
from normlab.live.launch import MARKER, own_environment
from normlab.live.run import Run

_SECONDS_BETWEEN_NEWS = 2.0


class Outlet:
    def __init__(
        self,
        out: Path | Literal[False] | None,
        home: Path,
        progress: bool,
        python: str = sys.executable,
    ) -> None:
        """Without `out`, each run gets a new folder under `home`. `python` has normlab."""
        self.folder: Path | None = None  # of the present run
        self._out, self._home, self._progress, self._python = out, home, progress, python
        self._scribe: subprocess.Popen[bytes] | None = None
        self._run: Run | None = None
        self._runs, self._is_open, self._next_news = 0, False, 0.0
        self._said: set[object] = set()
        self._findings: list[Finding] = []  # as last sent
        self._reading: Reading | None = None  # the last that was sent

    def say(self, text: str, topic: object = None) -> None:
        if (topic or text) not in self._said and self._progress:
            ranks.say(text)
        self._said.add(topic or text)

    def update(self, run: Run) -> None:
        """Passes on whatever is new. It is called at every step."""
        record = run.record
        if not self._is_open and (record.steps or record.findings):
            self._open(run)
        for text in run.warnings:
            self.say(text)
        latest = record.readings[-1] if record.readings else None
        is_urgent = record.findings != self._findings
        for finding in record.findings if is_urgent else ():
            self.say(str(finding), (finding.code, finding.step))
            if finding.until is not None and finding.code in ("signal-lost", "loss-explodes"):
                self.say(f"By step {finding.until:,} the run has recovered.")
        if is_urgent or latest is not self._reading or time.monotonic() >= self._next_news:
            sent = self._reading.step if self._reading else -1
            new = [vars(reading) for reading in record.readings[-8:] if reading.step > sent]
            self._send(record=_without_readings(record), readings=new, is_urgent=is_urgent)
            self._findings, self._reading = [*record.findings], latest
            self._next_news = time.monotonic() + _SECONDS_BETWEEN_NEWS

    def finish(self, run: Run) -> None:
        if not self._is_open:
            self._open(run)
        self._next_news = 0.0
        self.update(run)
        self._ask(run, close=True)
        self._is_open, record = False, run.record
        report = f" Report: {self.folder / PAGE}" if self.folder else ""
        self.say(f"{record.status} after {record.steps:,} steps.{report}")

    def close(self) -> None:
        if scribe := self._scribe:
            self._scribe = None
            with contextlib.suppress(OSError):
                scribe.communicate(b"\n")

    def leave_to_parent(self) -> None:
        """In a forked child, whose copy of the pipe would hide the parent's death."""
        if self._scribe and self._scribe.stdin:
            self._scribe.stdin.close()
            self._scribe.returncode = 0  # it is not this process's to wait for
        self._scribe, self._out = None, False if self._run else self._out

    def _open(self, run: Run) -> None:
        is_new = run is not self._run
        if is_new:
            self._runs, self.folder, self._findings = self._runs + 1, None, []
            self._said.clear()
        if marker := os.environ.get(MARKER):
            with contextlib.suppress(OSError):
                Path(marker).touch()
        self._run, self._is_open, record = run, True, run.record
        self._reading = record.readings[-1] if record.readings else None
        if self._out is False:
            return
        out = self._out and (self._out / f"run-{self._runs}" if self._runs > 1 else self._out)
        place = {"out": self.folder or out, "home": self._home, "is_new": self.folder is None}
        readings = [*map(vars, record.readings)]
        answer = self._ask(run, open=place, record=_without_readings(record), readings=readings)
        self.folder = Path(answer["folder"]) if "folder" in answer else None

    def _ask(self, run: Run, **message: Any) -> dict[str, Any]:
        if self._out is False:
            return {}
        try:
            self._scribe = self._scribe or subprocess.Popen(
                [self._python, "-P", "-m", "normlab.live.scribe"],
                env=own_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=os.name == "posix",  # so that it outlives a signal to the job
            )
            self._send(**message)
            assert self._scribe.stdout
            answer: dict[str, Any] = json.loads(self._scribe.stdout.readline())
        except (OSError, json.JSONDecodeError):
            answer = {"trouble": "The process that writes it could not be started, or has ended."}
        if "trouble" in answer:
            text = f"The report cannot be written, and watching goes on. {answer['trouble']}"
            self.say(text, "disk")
        for text in answer.get("notes", ()):
            self.say(text)
        return answer

    def _send(self, **message: Any) -> None:
        if self._scribe and self._scribe.stdin and self._scribe.poll() is None:
            with contextlib.suppress(OSError):
                self._scribe.stdin.write(json.dumps(message, default=str).encode() + b"\n")
                self._scribe.stdin.flush()


def _without_readings(record: WatchRecord) -> dict[str, Any]:
    return vars(record) | {"findings": [*map(vars, record.findings)], "readings": []}
