"""Runs a script's probes one after another, and stores each as it ends."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from normlab.core.errors import DamagedFileError, InputError, OutOfTimeError
from normlab.core.readings import ProbeRecord
from normlab.core.store.files import digest, file_digest, read_document, write_document
from normlab.core.store.folder import Store
from normlab.core.text import count, duration, number, rate_text
from normlab.probe.judging.thresholds import PROBES_A_RUN
from normlab.studies.script.sandbox import ProbeCrashError, Sandbox
from normlab.studies.script.verdict import ScriptRecord, ScriptVerdict, late_loss

_SECONDS_BETWEEN_LINES = 15
_LARGEST_HASHED = 10**7  # bytes; of a larger file, the time is enough
# Variables that differ from one terminal or job to the next, and that no training reads.
_PASSING = re.compile(
    r"_|OLDPWD|SHLVL|COLUMNS|LINES|DISPLAY|WINDOWID|STY|GPG_TTY|"
    r"(TERM|TMUX|SSH_|XDG_SESSION|VSCODE_|SLURM_|DBUS_|PYTEST_).*"
)


@dataclass
class ScriptCheck:
    """A check of a command while it runs. It adds the probes to `record`."""

    words: Sequence[str]
    record: ScriptRecord
    sandbox: Sandbox
    store: Store
    note: Callable[[str], None]

    def run(self) -> None:
        record = self.record
        self._deadline = time.monotonic() + 60 * record.minutes
        self._take_unfinished_probes()
        try:
            first = record.probes[0] if record.probes else self._probe(None, None)
            code = _versions(first.code)
            while wanted := ScriptVerdict(record).next_probe:
                if _versions(first.code) != code:
                    raise InputError(
                        "The command's code has changed since the check began, so its probes "
                        "would mix two versions. Run the check again."
                    )
                self._probe(*wanted)
            record.is_over = True
        except OutOfTimeError:
            record.out_of_time = True
        write_document(self.store.probes_path, asdict(record))

    def _take_unfinished_probes(self) -> None:
        """Reuse an unfinished check's probes. Since a finished one, data may have changed."""
        with contextlib.suppress(FileNotFoundError, DamagedFileError):
            earlier = ScriptRecord.of(read_document(self.store.probes_path))
            if earlier.is_over or not earlier.probes:
                return
            if earlier.fingerprint == self._fingerprint(earlier.probes[0]):
                self.record.probes, self.record.fingerprint = earlier.probes, earlier.fingerprint
                self.note(f"Going on from {count(len(earlier.probes), 'stored probe')}.")
            else:
                self.note("The command, its code or its environment changed, so it starts anew.")

    def _probe(self, rate: float | None, steps: int | None) -> ProbeRecord:
        """Run and store one probe. Without a rate and steps, it is the script as written."""
        record, name = self.record, "As written" if rate is None else f"At {rate_text(rate)}"
        # The first probe sets the length of all, so that they fit the budget.
        seconds = 1e9 if steps else 60 * record.minutes / (PROBES_A_RUN + 2)
        plan = {"peak": rate, "steps": steps, "seconds": seconds, "run": record.run_steps}
        next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

        def on_news(probe: ProbeRecord) -> None:
            nonlocal next_line
            if time.monotonic() >= next_line:
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
                self.note(f"  {name}: step {probe.steps:,}/{probe.planned:,}{self._left(probe)}")

        try:
            probe = self.sandbox.probe(plan, self._deadline, on_news)
        except ProbeCrashError as error:
            # Many scripts raise once their loss blows up, and some losses refuse a NaN.
            survived = (p.peak or p.own_peak for p in record.probes if p.start != "collapses")
            if not (rate and steps and any(lower < rate for lower in survived)):
                raise
            said = str(error).splitlines()[-1].strip()
            self.note(f"  {name} it crashed, which counts as a failure of that rate: {said}")
            probe = ProbeRecord(peak=rate, planned=steps, steps=steps, start="collapses")
        if probe.trouble:
            raise InputError(f"This command's rate cannot be set: {probe.trouble}.")
        record.probes.append(replace(probe, code=[]) if steps else probe)
        record.fingerprint = record.fingerprint or self._fingerprint(probe)
        write_document(self.store.probes_path, asdict(record))
        loss = f", loss {number(late_loss(probe))}" * (probe.start != "collapses")
        left = self._left(probe) if ScriptVerdict(record).next_probe else ""
        outcome = f"{probe.start} by step {probe.steps:,}{loss}"
        self.note(f"[{len(record.probes)}] {name}: {outcome}{left}")
        return probe

    def _left(self, latest: ProbeRecord) -> str:
        """The time left at most, since the search may end sooner."""
        done = self.record.probes
        growth = 1 if latest.is_over else max(1, latest.planned / max(1, latest.steps))
        longest = max([growth * latest.seconds, *(each.seconds for each in done)])
        coming = max(1, (PROBES_A_RUN if self.record.search else 2) - len(done))
        return f"; about {duration(min(coming * longest, self._deadline - time.monotonic()))} left"

    def _fingerprint(self, first: ProbeRecord) -> str:
        """A hash of the command, its code, the files that it names and its environment."""
        files = _versions([*first.code, *(word.rpartition("=")[2] for word in self.words)])
        variables = {key: text for key, text in os.environ.items() if not _PASSING.fullmatch(key)}
        return digest([self.words, str(Path.cwd()), self.record.run_steps, files, variables])


def _versions(names: Iterable[str]) -> list[str | float]:
    """For each name that is a file, something that changes with its content."""
    return [
        file_digest(file) if (stat := file.stat()).st_size < _LARGEST_HASHED else stat.st_mtime
        for file in map(Path, filter(os.path.isfile, names))
    ]
