"""When a quick look may stop, and whether what it saw was near an edge.

A collapse is certain only once the signal is gone, so a run that merely does badly goes on to the
look's end. A start is certain once the loss has been well under its baseline for a while. A run
that gets there only narrowly, or after its signal has nearly gone, is marginal: another seed may
well collapse.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from normlab.core.records import RunStatus
from normlab.probe.judging import thresholds as limit


class Glance(NamedTuple):
    """What a look sees at one of its snapshots."""

    step: int
    signal: float | None
    is_lost: bool  # beyond doubt
    outcome: RunStatus | None = None  # if it was validated
    lead: float = 0.0  # under its baseline, in margins; 0 unless it is learning


def look_outcome(glances: Sequence[Glance], last_step: int) -> RunStatus | None:
    """The look's status, or None if it must go on."""
    latest = glances[-1]
    if latest.is_lost or latest.step == last_step:
        return "plateau" if latest.outcome == "trained" and not latest.lead else latest.outcome
    return "trained" if _is_steady(glances, limit.STEADY_GLANCES) else None


def is_marginal(glances: Sequence[Glance]) -> bool:
    """True if a look that learned did so narrowly, or after it had nearly lost its signal."""
    return has_dipped([each.signal for each in glances]) or not _is_steady(glances, 1)


def has_dipped(signals: Sequence[float | None]) -> bool:
    """True if the signal has been faint. A fresh classifier starts so, so it must have fallen."""
    known = [signal for signal in signals if signal is not None]
    highest = itertools.accumulate(known, max)
    return any(s < min(limit.FAINT, top / 10) for s, top in zip(known, highest, strict=True))


def _is_steady(glances: Sequence[Glance], number: int) -> bool:
    """True if the last so many leads are wide, and none has fallen far under the best."""
    least = max(limit.WIDE_LEAD, limit.KEPT_LEAD * max(each.lead for each in glances))
    return len(glances) >= number and all(each.lead >= least for each in glances[-number:])
