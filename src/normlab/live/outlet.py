"""Where a watcher's words and numbers go: standard error, the script's loggers, and the scribe.

The files are written by the scribe, a process of its own. So the training never waits for a disk
or loads what draws a page, and what it has sent is kept even if it is killed.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any, Literal

from normlab.core.errors import describe_exception
from normlab.core.readings import Finding, Reading, Step, WatchRecord
from normlab.core.store.folder import PAGE
from normlab.live import ranks
from normlab.live.folder import find_earlier
from normlab.live.launch import MARKER, own_environment
from normlab.live.loggers import LOGGERS
from normlab.live.run import Run
from normlab.probe.guard import Guard
from normlab.probe.judging.trouble import MENDABLE

_SECONDS_BETWEEN_NEWS = 2.0
_COMEBACKS = ("signal-lost", "loss-explodes", "loss-spike", "loss-regressed", "rate-jump")


class Outlet:
    def __init__(
        self,
        out: Path | Literal[False] | None,
        home: Path,
        progress: bool = True,
        log: Sequence[str] = (),
        python: str = sys.executable,
    ) -> None:
        """Without `out`, each run gets a new folder under `home`. `python` has normlab."""
        self._folder: Path | None = None  # of the present run
        self._is_answer_due = False
        self.new_findings: list[Finding] = []  # for whoever asked to hear of them
        self.on_open: Callable[[], object] = lambda: None
        self._out, self._home, self._progress, self._python = out, home, progress, python
        self._loggers = {name: LOGGERS[name]() for name in log}
        self._unused_loggers = set(log)
        self._scribe: subprocess.Popen[bytes] | None = None
        self._runs, self._is_open, self._next_news = 1, False, 0.0
        self._kept = 0  # steps of the record in the folder that the present run continues
        self._said: set[object] = set()
        self._findings: list[Finding] = []  # as last sent
        self._rescues = 0  # that have been told of
        self._reading: Reading | None = None  # the last that was sent

    @property
    def folder(self) -> Path | None:
        self._read_answer()
        return self._folder

    def say(self, text: str, topic: object = None) -> None:
        """Say something on standard error, unless it has been said."""
        if (topic or text) not in self._said and self._progress:
            ranks.say(text)
        self._said.add(topic or text)

    def find_earlier(self, record: WatchRecord, first: Step) -> tuple[WatchRecord, int] | None:
        """The stored record that a process's first run continues, and from which step."""
        if self._out is False or self._runs > 1:
            return None
        found = find_earlier(self._out, self._home, record, first)
        if len(found) > 1:
            self.say(
                "This run is resumed, but several records fit it. --out names the one to go on."
            )
        if len(found) != 1:
            return None
        [(self._folder, earlier, step)] = found
        self.continue_from(earlier, step)
        return earlier, step

    def continue_from(self, earlier: WatchRecord, step: int) -> None:
        """Have the files written, and let the next update go on from `step` in the same folder."""
        if self._is_open:
            self._close_run()
        self._is_open, self._kept = False, step
        self._findings = [replace(each, until=each.until or step) for each in earlier.findings]
        self._rescues = len(earlier.rescues)

    def update(self, run: Run) -> None:
        """Pass on whatever is new. This is called at every step."""
        record = run.record
        if not self._is_open and (record.steps or record.findings):
            self._open(run)
        for text in run.warnings:
            self.say(text)
        latest = record.readings[-1] if record.readings else None
        is_urgent = record.findings != self._findings or len(record.rescues) > self._rescues
        if is_urgent:
            self._tell_findings(record, run.is_in_good_hands)
        if is_urgent or latest is not self._reading:
            self._log(record)
        elif time.monotonic() < self._next_news:
            return
        if time.monotonic() >= self._next_news:
            self._read_answer()
        sent = self._reading.step if self._reading else -1
        new = [reading for reading in record.readings if reading.step > sent]
        self._send(record=vars(record) | {"readings": new}, is_urgent=is_urgent)
        self._reading = latest
        if not self._is_answer_due:
            self._next_news = time.monotonic() + _SECONDS_BETWEEN_NEWS

    def finish(self, run: Run) -> None:
        record = run.record
        if not self._is_open:
            self._open(run)
        self._log(record)
        self._next_news = 0.0
        self.update(run)
        self._close_run()
        self._is_open, self._kept = False, record.steps
        for name in self._unused_loggers:
            self.say(f"Nothing was logged to {name}: {self._loggers[name].missing}.")
        report = f" Report: {self.folder / PAGE}" if self.folder else ""
        steps = f"after {record.steps:,} steps"
        ending = f"{record.error} {steps}, while {record.status}" if record.error else ""
        if record.advice:
            self.say(record.advice.text)
        self.say(f"{ending or f'{record.status} {steps}'}.{report}")

    def begin_next_run(self) -> None:
        self._runs, self._folder, self._kept, self._findings = self._runs + 1, None, 0, []
        self._said, self._rescues = set(), 0

    def close(self) -> None:
        if scribe := self._scribe:
            self._scribe = None
            with contextlib.suppress(OSError):
                scribe.communicate(b"\n")

    def leave_to_parent(self) -> None:
        """Close the pipe in a forked child, where it would hide the parent's death."""
        if self._scribe and self._scribe.stdin:
            self._scribe.stdin.close()
            self._scribe.returncode = 0  # it is not this process's to wait for
        self._scribe, self._is_answer_due = None, False

    def _tell_findings(self, record: WatchRecord, is_rescued: bool) -> None:
        """Say a habit of the loop once, and what strikes and passes each time."""
        known = {(each.code, each.step): each for each in self._findings}
        back = None
        for finding in record.findings:
            before, may_pass = known.get((finding.code, finding.step)), finding.code in _COMEBACKS
            if before is None:
                remedy = "" if is_rescued and finding.code in MENDABLE else finding.remedy
                self.say(f"{finding.message} {remedy}".strip(), finding.code)
                self.new_findings.append(finding)
            if may_pass and finding.until is not None and (before is None or before.until is None):
                self._said.discard(finding.code)
                back = finding.until
        for rescue in record.rescues[self._rescues :]:
            self.say(rescue.message)
        self._rescues = len(record.rescues)
        is_rewound = any(each.step == back and each.back_to is not None for each in record.rescues)
        is_well = record.status in ("learning", "plateau", "unknown")
        if back and is_well and not is_rewound and self._progress:
            ranks.say(f"By step {back:,} the run has come back.")
        self._findings = [*record.findings]

    def _log(self, record: WatchRecord) -> None:
        for name, logger in list(self._loggers.items()):
            values = record.metrics()
            step = int(values.pop("normlab/step", 0))
            findings = "\n\n".join(f"{each.code}: {each}" for each in record.findings)
            texts = {"normlab/status": record.status, "normlab/findings": findings or "None."}
            with Guard(functools.partial(self._drop_logger, name)):
                self._unused_loggers -= {name} if logger.log(step, values, texts) else set()

    def _drop_logger(self, name: str, error: Exception) -> None:
        del self._loggers[name]
        self._unused_loggers.discard(name)
        self.say(f"Logging to {name} has ended. {describe_exception(error)}.")

    def _open(self, run: Run) -> None:
        self._is_open = True
        self.on_open()
        self._reading = run.record.readings[-1] if run.record.readings else None
        self._log(run.record)
        if marker := os.environ.get(MARKER):
            with contextlib.suppress(OSError):
                Path(marker).touch()
        out = self._out and (self._out / f"run-{self._runs}" if self._runs > 1 else self._out)
        place = {"out": self._folder or out, "home": self._home, "kept": self._kept}
        self._ask(open=place, record=run.record)
        self._next_news = time.monotonic() + _SECONDS_BETWEEN_NEWS

    def _close_run(self) -> None:
        self._ask(close=True)
        self._read_answer()

    def _ask(self, **message: Any) -> None:
        """Send a message whose answer is read later, so as not to wait for the scribe's start."""
        if self._out is False:
            return
        self._read_answer()
        with contextlib.suppress(OSError):
            self._scribe = self._scribe or subprocess.Popen(
                [self._python, "-P", "-m", "normlab.live.scribe"],
                env=own_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=os.name == "posix",  # so that it outlives a signal to the job
            )
        self._send(**message)
        self._is_answer_due = True

    def _read_answer(self) -> None:
        if not self._is_answer_due:
            return
        self._is_answer_due, pipe = False, self._scribe and self._scribe.stdout
        # A sitecustomize may print there too.
        line = next((line for line in pipe or () if line.startswith(b'{"notes"')), b"")
        answer = json.loads(line) if line else {"trouble": "The process that writes it has ended."}
        if "trouble" in answer:
            text = f"The report cannot be written, and watching goes on. {answer['trouble']}"
            self.say(text, "disk")
            self._folder = None
        self._folder = Path(answer["folder"]) if "folder" in answer else self._folder
        for text in answer.get("notes", ()):
            self.say(text)

    def _send(self, **message: Any) -> None:
        if self._scribe and self._scribe.stdin and self._scribe.poll() is None:
            with contextlib.suppress(OSError):
                self._scribe.stdin.write(json.dumps(message, default=_plain).encode() + b"\n")
                self._scribe.stdin.flush()


def _plain(value: object) -> object:
    return vars(value) if is_dataclass(value) else str(value)
