"""A probe of `normlab check`, inside the script: a policy that sets its rate and ends it early."""

import json
import math
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from torch.optim import Optimizer
from torch.utils.data import DataLoader

from normlab.core.paths import is_library
from normlab.core.readings import ProbeRecord, Start, Step, finite
from normlab.core.text import rounded
from normlab.live import ranks
from normlab.live.pilot import Help, Pilot
from normlab.live.run import Run
from normlab.probe.controller import highest_rate, planned_rate
from normlab.probe.guard import Guard
from normlab.probe.judging import thresholds as limit
from normlab.probe.judging.judge import Judge
from normlab.probe.judging.marks import has_learned
from normlab.probe.judging.trouble import MENDABLE
from normlab.probe.weights import has_stepped

_SECONDS_BETWEEN_NEWS = 0.5
_SHORTEST_RUN = 100  # steps; a smaller number is likelier a counter, or a sampler's
_STEPS = re.compile(r"(?i)((max|num|n|total)_?)?(train(ing)?_)?(steps|iters|iterations|updates)")
_EPOCHS = re.compile(r"(?i)((max|num|n|total)_?)?(train(ing)?_)?epochs")
_SETTINGS = re.compile(r"(?i)args?|opts?|options|cfg|conf|config|hparams|flags|settings|self")


class ScriptProbe(Pilot):
    """Gives a script the rates of a short run, and reports to `check` through one file.

    At its end it waits to be killed, so that nothing that follows the training is done.
    """

    _first: ClassVar["ScriptProbe | None"] = None  # any other model trains as it is written

    def __init__(self, run: Run, help: Help) -> None:
        super().__init__(run, help)
        self._plan, run.on_step = help.probe or {}, self._take_step
        self._record = ProbeRecord(peak=self._plan["peak"], planned=self._plan["steps"] or 0)
        self._rates, self._optimizers = list[float](), dict[int, Optimizer]()
        self._began = self._next_news = 0.0

    def before_step(self, optimizer: Optimizer, is_inner: bool) -> None:
        if not is_inner:
            self._record.is_resumed |= not self._rates and has_stepped(optimizer)
            self._optimizers[id(optimizer)] = optimizer
        super().before_step(optimizer, is_inner)

    def before_update(self, optimizer: Optimizer) -> float:
        record = self._record
        ScriptProbe._first = ScriptProbe._first or self
        if ScriptProbe._first is not self:
            return 1.0
        if not self._rates:
            self._began, record.run_steps = time.monotonic(), self._plan["run"] or planned_steps()
            share = (record.run_steps or limit.UNKNOWN_RUN) // limit.PROBES_A_RUN
            shortest, longest = limit.PROBE_STEPS
            record.planned = record.planned or max(shortest, min(longest, share))
        rate = highest_rate(self._optimizers.values())
        self._rates += [rate] * self._has_stepped
        if record.peak is None or not rate:
            return 1.0
        return record.peak * share_of_peak(len(self._rates), record.planned) / rate

    def after_update(self, is_on_time: bool) -> None:
        if ScriptProbe._first is not self or ranks.rank():
            return
        record, steps, now = self._record, len(self._rates), time.monotonic()
        has_failed, seconds = _has_failed(self.run.judge), now - self._began
        if has_failed or seconds > self._plan["seconds"]:  # this probe sets the length of all
            fitting = int(steps * self._plan["seconds"] / max(seconds, 1e-3))
            record.planned = min(record.planned, max(limit.PROBE_STEPS[0], fitting, steps))
        if steps >= record.planned or has_failed:
            self._end()
        elif now >= self._next_news:
            self._next_news = now + _SECONDS_BETWEEN_NEWS
            self._tell()

    def refuse(self, reason: str) -> None:
        self._record.trouble, ScriptProbe._first = reason, ScriptProbe._first or self
        self._end()

    def _let_go(self) -> None:
        record = self.run.record
        has_crashed = record.ending == "interrupted" and not self.run.judge.standing("non-finite")
        if ScriptProbe._first is self and not has_crashed:
            self._record.has_ended = True
            self._end()

    def _take_step(self, step: Step) -> None:
        if not step.is_skipped:
            self._record.losses.append(step.loss and finite(rounded(step.loss, 4)))

    def _end(self) -> None:
        if ScriptProbe._first is not self or ranks.rank():
            return
        run, record, rates = self.run, self._record, self._rates or [0.0]
        run.monitor.flush()
        judge = run.judge
        record.is_over, record.start = True, _start(judge, record.losses)
        record.gain, record.update = judge.gain and judge.gain.share, judge.largest_update
        record.findings = [asdict(each) for each in judge.findings if each.until is None]
        record.model, record.parameters = run.record.model, run.record.parameters
        record.optimizers = [type(each).__name__ for each in self._optimizers.values()]
        record.own_rates, record.own_peak = [rates[0], max(rates), rates[-1]], self._own_peak()
        files = (getattr(each, "__dict__", {}).get("__file__") for each in [*sys.modules.values()])
        own = (each for each in files if isinstance(each, str) and not is_library(each))
        record.code, record.clips = sorted({*map(os.path.abspath, own)}), judge.setup.clips
        self._tell()
        threading.Event().wait()

    def _own_peak(self) -> float:
        """The script's peak. A rate that has not begun to fall may still be on its way there."""
        rates, optimizers = self._rates or [0.0], self._optimizers.values()
        top, scheduled = max(rates), planned_rate(optimizers)
        if rates[-1] < top or (self._record.is_resumed and not scheduled):
            return top
        is_rising = len(rates) < 3 or rates[-1] > rates[-3]
        given = (float(each.defaults.get("lr") or 0) for each in optimizers)
        return max(top, scheduled or max(given, default=0.0) * is_rising)

    def _tell(self) -> None:
        self._record.steps = len(self._rates)
        partial = Path(f"{self._plan['file']}.{os.getpid()}")
        partial.write_text(json.dumps(asdict(self._record)), encoding="ascii")
        partial.replace(self._plan["file"])


def share_of_peak(step: int, steps: int) -> float:
    """A probe's schedule, a run in small: warm up for half its length, and decay to a tenth."""
    half = steps / 2
    return step / half if step <= half else 0.55 + 0.45 * math.cos(math.pi * (step / half - 1))


def _has_failed(judge: Judge) -> bool:
    is_lost = judge.status in ("collapsed", "diverged")
    return is_lost or judge.standing("attention-logits-grow") is not None


def _start(judge: Judge, losses: list[float | None]) -> Start:
    if _has_failed(judge) or judge.standing(*MENDABLE):
        return "collapses"
    known = [each for each in losses if each is not None]
    if judge.gain is None and len(known) >= limit.FEWEST_STEPS:  # there can be no proof
        late = sum(known[-limit.SLOW_LEAP_STEPS :]) / limit.SLOW_LEAP_STEPS
        return "learns" if late < known[0] - limit.LEAP * abs(known[0]) else "unclear"
    return "learns" if has_learned(judge) else "unclear"


def planned_steps() -> int | None:
    """How many updates the calling script means to make, as far as its variables hint at it."""
    frames, variables = [frame for frame, _ in traceback.walk_stack(None)], list[tuple[str, Any]]()
    for frame in frames:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("transformers.trainer") and "self" in frame.f_locals:
            if steps := getattr(getattr(frame.f_locals["self"], "state", None), "max_steps", 0):
                return int(steps)
        elif module.endswith("trainer.trainer") and "lightning" in module:
            steps = getattr(frame.f_locals.get("self"), "estimated_stepping_batches", 0)
            if isinstance(steps, int) and steps > 0:
                return steps
        elif not is_library(frame.f_code.co_filename):
            variables += [*_with_settings(frame.f_locals), *_with_settings(frame.f_globals)]

    def largest(names: re.Pattern[str]) -> int:
        named = (value for name, value in variables if names.fullmatch(name))
        return max((value for value in named if type(value) is int), default=0)

    batches = 0
    for loader in (value for _, value in variables if isinstance(value, DataLoader)):
        with Guard():  # a stream or a sampler need not know its length
            batches = max(batches, len(loader))
    hints = (largest(_STEPS), largest(_EPOCHS) * batches)
    return next((steps for steps in hints if steps >= _SHORTEST_RUN), None)


def _with_settings(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in [*variables.items()]:
        yield name, value
        if _SETTINGS.fullmatch(name):
            inner = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            yield from ((key, each) for key, each in inner.items() if isinstance(key, str))
