"""What a script's probes say: which to run next, and the answer.

The first probe is the script as written. Each later one is a run in small: an eighth of the steps,
half of them warmup. The rate moves tenfold until one learns, threefold until the best has two
neighbours, and on to where they fail. The answer is the lowest point of the losses, at most a
quarter of that edge. If the probes still gained steeply at the edge, or none left its plateau, one
longer probe decides. Together they take no more steps than one run, or five probes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

from normlab.core.readings import ProbeRecord, Start
from normlab.core.text import rounded
from normlab.probe.judging import thresholds as limit
from normlab.studies import ladder
from normlab.studies.ladder import Rung

_WIDE_STRIDE = 10.0  # between rates, while none has learned
_POOR = 0.5  # of the best probe's progress; a higher rate with less has begun to fail
_MARGIN = 1.5  # under the highest rate that learned, since another seed's edge is elsewhere
_UNDER_EDGE = 4.0  # the best rate of a whole run lay 3 to 10 times under the lowest that failed
_STEEP = 0.7  # of the best probe's gain; if the next lower has less, more rate would still help
_UNDER_PLATEAU_EDGE = 6.0  # where a longer probe goes if none has left its plateau
_LONGER = 3  # times the others' steps
_MOST_PROBES = 12
_LONGEST_WARMUP = 2000


@dataclass(kw_only=True)
class ScriptRecord:
    """What a check of a command stores."""

    command: list[str]  # without its secrets
    quick: bool = False
    search: bool = True
    minutes: float = 15.0
    run_steps: int | None = None  # as the user gave them
    fingerprint: str = ""  # of the command, its code and its environment
    is_over: bool = False
    out_of_time: bool = False
    probes: list[ProbeRecord] = field(default_factory=list)  # the first is the script as written

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {"probes": [ProbeRecord(**each) for each in stored["probes"]]}
        return cls(**stored | parts)


def late_loss(probe: ProbeRecord) -> float:
    """A probe's loss over its last quarter. Probes of a seeded script share their batches."""
    late = probe.losses[-max(1, len(probe.losses) // 4) :]
    known = [loss for loss in late if loss is not None]
    return fmean(known) if 2 * len(known) > len(late) else math.inf


class ScriptVerdict:
    """What the probes so far say. `tried` are the short ones by rate, without the first."""

    def __init__(self, record: ScriptRecord) -> None:
        self.record, (self.first, *scaled) = record, record.probes
        first = self.first
        hint = first.run_steps if (first.run_steps or 0) >= first.steps else None  # or it is wrong
        self.run_steps = first.steps if first.has_ended else hint
        self.probe_steps = min(first.planned, self.run_steps or first.planned)
        self.spent = sum(probe.steps for probe in record.probes)
        self.longer = next((each for each in scaled if each.planned > self.probe_steps), None)
        self.tried = _tried([each for each in scaled if each is not self.longer])
        self.highest = ladder.highest_learning(self.tried)
        learning = [t for t in self.tried if t.start == "learns" and t.rate <= (self.highest or 0)]
        self.best = min(learning, key=lambda each: each.loss, default=None)

    @property
    def next_probe(self) -> tuple[float, int] | None:
        """The next rate and steps; None once the answer is in, or the probes have cost one run."""
        steps, first = self.probe_steps, self.first
        left = int(max(self.run_steps or _MOST_PROBES * steps, 5 * steps)) - self.spent
        is_spent = left < steps or len(self.tried) >= _MOST_PROBES or self.longer
        if is_spent or not first.own_peak or self.fault or steps < limit.FEWEST_STEPS:
            return None
        if rate := self._next_rate():
            return rate, steps
        steps = min(left, _LONGER * steps, self.run_steps or left)
        is_wanted = self.record.search and not self.record.quick and steps >= 2 * self.probe_steps
        return (rate, steps) if is_wanted and (rate := self._rate_for_longer()) else None

    def _next_rate(self) -> float | None:
        first, tried = self.first, self.tried
        if not self.record.search:  # only the margin of the script's own rate
            is_due = not tried and first.start == "learns"
            return rounded(2 * first.own_peak, 2) if is_due else None
        if not tried:
            return rounded(first.own_peak, 2)
        if self.best and not self.record.quick and (rate := ladder.around(self.best.rate, tried)):
            return rate
        return ladder.toward_edge(tried, _WIDE_STRIDE)

    def _rate_for_longer(self) -> float | None:
        """The rate for a longer probe, if short ones warmed up too fast or stayed on a plateau."""
        if math.isinf(self._edge):
            return None
        if self.best:
            return self._edge if self._is_cut_off else None
        is_slow = any(each.is_slow for each in self.tried)
        return rounded(self._edge / _UNDER_PLATEAU_EDGE, 2) if is_slow else None

    @property
    def _edge(self) -> float:
        """The lowest rate that failed, over those that learned or were only slow."""
        higher = (each for each in self.tried if each.rate > (self.highest or 0))
        return min((each.rate for each in higher if not each.is_slow), default=math.inf)

    @property
    def _is_cut_off(self) -> bool:
        """True if the probes still gained steeply with the rate where they began to fail."""
        best = self.best
        lower = [each for each in self.tried if best and each.rate < best.rate]
        is_last = best and best.rate == self.highest and lower
        return bool(best and is_last and lower[-1].gain < _STEEP * best.gain)

    @property
    def proven_by_longer(self) -> float | None:
        longer, least = self.longer, self.best.gain if self.best else 0.0
        has_learned = longer and longer.start == "learns" and (longer.gain or 0) >= least
        return longer.peak if longer and has_learned else None

    @property
    def fault(self) -> dict[str, Any] | None:
        """A finding on the script as written that no rate can mend."""
        codes = ("labels-missing", "labels-leak", "labels-sorted", "gradients-pile-up")
        return next((each for each in self.first.findings if each["code"] in codes), None)

    @property
    def start(self) -> Start:
        """How the script starts as written. It `learns` only if a higher rate does too."""
        first = self.first
        if first.start != "learns" or self.fault:
            return "collapses" if first.start == "collapses" else "unclear"
        if first.has_ended:
            return "learns"
        return "learns" if (self.highest or 0) >= _MARGIN * first.own_peak else "unclear"

    @property
    def highest_safe_rate(self) -> float | None:
        highest = self.proven_by_longer or self.highest
        return rounded(highest / _MARGIN, 2) if highest and self.record.search else None

    @property
    def recommended_rate(self) -> float | None:
        best, safe = self.best, self.highest_safe_rate
        if not safe or self.record.quick or (best and ladder.around(best.rate, self.tried)):
            return None
        if not best or (self._is_cut_off and (self.proven_by_longer or not self.longer)):
            return safe
        lowest = _lowest_point(self.tried, best)
        return min(safe, rounded(min(lowest, self._edge / _UNDER_EDGE), 2))

    @property
    def warmup(self) -> int:
        """Twice a short probe's, a longer probe's own, or a tenth of the run: whichever is most."""
        steps = max(self.probe_steps, min(_LONGEST_WARMUP, (self.run_steps or 0) / 10))
        steps = max(steps, self.longer.planned / 2 if self.longer else 0)
        return int(rounded(min(steps, (self.run_steps or math.inf) / 2), 2))


def _tried(probes: Sequence[ProbeRecord]) -> list[Rung]:
    """The probes by rate. One that learns far less than a lower rate counts as a failure."""
    tried, best = list[Rung](), 0.0
    for probe in sorted(probes, key=lambda each: each.peak or 0):
        start, loss, gain = probe.start, late_loss(probe), probe.gain or 0.0
        if start == "learns" and gain < _POOR * best:
            start = "collapses"
        best = max(best, gain * (start == "learns"))
        is_better = loss < min((each.loss for each in tried), default=-math.inf)
        is_gentle = is_better or probe.update < limit.SLOW_UPDATE
        is_slow = start == "unclear" and not best and is_gentle
        tried.append(Rung(probe.peak or 0.0, start, is_slow, loss, gain))
    return tried


def _lowest_point(tried: Sequence[Rung], best: Rung) -> float:
    """The lowest point of a parabola in the log rate, through the best probe and its neighbours."""
    index = tried.index(best)
    low, high = tried[index - 1], tried[index + 1]
    if high.start != "learns" or not math.isfinite(low.loss):
        return best.rate
    left, right = math.log(best.rate / low.rate), math.log(high.rate / best.rate)
    fall, rise = max(0.0, low.loss - best.loss), max(0.0, high.loss - best.loss)
    shift = (fall * right**2 - rise * left**2) / (2 * (fall * right + rise * left) or 1)
    return best.rate * math.exp(shift)
