"""Runs a script's probes one after another, and stores each as it ends."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from normlab.core.errors import DamagedFileError, InputError, OutOfTimeError
from normlab.core.readings import ProbeRecord
from normlab.core.store.files import digest, file_digest, read_document, write_document
from normlab.core.store.folder import Store
from normlab.core.text import count, duration, number, rate_text
from normlab.probe.judging.thresholds import PROBES_A_RUN
from normlab.studies.script.sandbox import Sandbox
from normlab.studies.script.verdict import ScriptRecord, ScriptVerdict, late_loss

_SECONDS_BETWEEN_LINES = 15
_LARGEST_HASHED = 10**7  # bytes; of a larger file, the size and the time are enough
# Variables that differ from one terminal or job to the next, and that no training reads.
_PASSING = re.compile(
    r"_|OLDPWD|SHLVL|COLUMNS|LINES|DISPLAY|WINDOWID|STY|GPG_TTY|"
    r"(TERM|TMUX|SSH_|XDG_SESSION|VSCODE_|SLURM_|DBUS_|PYTEST_).*"
)


class ScriptCheck:
    def __init__(
        self,
        words: Sequence[str],
        record: ScriptRecord,
        sandbox: Sandbox,
        store: Store,
        note: Callable[[str], None],
    ) -> None:
        self._words, self.record, self._sandbox = words, record, sandbox
        self._store, self._note = store, note

    def run(self) -> None:
        record = self.record
        self._deadline = time.monotonic() + 60 * record.minutes
        self._take_earlier_probes()
        try:
            if not record.probes:
                self._probe(None, None)
            while probe := ScriptVerdict(record).next_probe:
                self._probe(*probe)
            record.is_over = True
        except OutOfTimeError:
            record.out_of_time = True
        self._save()

    def _take_earlier_probes(self) -> None:
        """Reuse an unfinished check's probes.

        After a finished one, data may have changed unseen.
        """
        with contextlib.suppress(FileNotFoundError, DamagedFileError):
            earlier = ScriptRecord.of(read_document(self._store.probes_path))
            if earlier.is_over or not earlier.probes:
                return
            if earlier.fingerprint == self._fingerprint(earlier.probes[0]):
                self.record.probes = earlier.probes
                self._note(f"Going on from {count(len(earlier.probes), 'stored probe')}.")
            else:
                self._note(
                    "The command, its code or its environment has changed, so it starts anew."
                )

    def _probe(self, rate: float | None, steps: int | None) -> None:
        record, name = self.record, "As written" if rate is None else f"At {rate_text(rate)}"
        # The first probe sets the length of all, so that they fit the budget.
        seconds = 1e9 if steps else 60 * record.minutes / (PROBES_A_RUN + 2)
        plan = {"peak": rate, "steps": steps, "seconds": seconds}
        next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

        def on_news(probe: ProbeRecord) -> None:
            nonlocal next_line
            if time.monotonic() >= next_line:
                next_line += _SECONDS_BETWEEN_LINES
                self._note(f"  {name}: step {probe.steps:,}/{probe.planned:,}{self._left(probe)}")

        probe = self._sandbox.probe(plan | {"run": record.run_steps}, self._deadline, on_news)
        if probe.trouble:
            raise InputError(f"This command's rate cannot be set: {probe.trouble}.")
        record.probes.append(replace(probe, code=[]) if steps else probe)
        self._save()
        loss = f", loss {number(late_loss(probe))}" * (probe.start != "collapses")
        left = self._left(probe) if ScriptVerdict(record).next_probe else ""
        self._note(
            f"[{len(record.probes)}] {name}: {probe.start} by step {probe.steps:,}{loss}{left}"
        )

    def _left(self, latest: ProbeRecord) -> str:
        """The time left at most, since the search may end sooner."""
        probes = [*self.record.probes, latest]
        whole = max(each.seconds for each in probes)
        whole = max(
            whole, latest.seconds * latest.planned / max(1, latest.steps) * (not latest.is_over)
        )
        coming = max(1, (PROBES_A_RUN if self.record.search else 2) - len(self.record.probes))
        return f"; about {duration(min(coming * whole, self._deadline - time.monotonic()))} left"

    def _save(self) -> None:
        record = self.record
        record.fingerprint = self._fingerprint(record.probes[0]) if record.probes else ""
        write_document(self._store.probes_path, asdict(record))

    def _fingerprint(self, first: ProbeRecord) -> str:
        named = (word.rpartition("=")[2] for word in self._words)
        files = [Path(each) for each in (*first.code, *named) if os.path.isfile(each)]  # noqa: PTH113
        states = [
            file_digest(each) if (stat := each.stat()).st_size < _LARGEST_HASHED else stat.st_mtime
            for each in files
        ]
        variables = {
            name: text for name, text in os.environ.items() if not _PASSING.fullmatch(name)
        }
        return digest([self._words, str(Path.cwd()), self.record.run_steps, states, variables])
