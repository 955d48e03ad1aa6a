"""Which of the judge's findings call for a rescue, and which no rate can mend."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from normlab.core.readings import Cause, Code
from normlab.probe.judging import thresholds as limit
from normlab.probe.judging.judge import LEAPS, Judge

_SUDDEN: tuple[Code, ...] = ("loss-explodes", "attention-logits-grow")
MENDABLE: tuple[Code, ...] = ("signal-lost", "non-finite", *_SUDDEN, *LEAPS)
_HOPELESS: dict[Code, str] = {
    "labels-missing": "no rate can teach a model without labels",
    "labels-leak": "no rate can keep a model from copying its labels",
    "labels-sorted": "no rate can shuffle the batches",
    "gradients-pile-up": "no rate can make up for gradients that are never cleared",
    "input-scale": "no rate can mend the scale of the input",
}
_UNRELATED = "so no rate will find a link between these inputs and their labels"


class Trouble(NamedTuple):
    code: Code
    onset: int  # the first step that may be damaged
    cause: Cause = ""
    text: str = ""  # where no finding has told of it


def is_sound(judge: Judge) -> bool:
    """Whether the present state is worth keeping."""
    leap = judge.course.leap
    return not (leap and leap.is_fault) and not judge.standing(*MENDABLE)


def hopeless(judge: Judge, tries: Sequence[str]) -> tuple[Code, str] | None:
    """A fault that stands and is not the rate's. `tries` are the causes of earlier rewinds."""
    if finding := judge.standing(*_HOPELESS):
        return finding.code, _HOPELESS[finding.code]
    if judge.setup.has_vanishing_eps and judge.standing("non-finite"):
        return "non-finite", "no rate can mend an eps that rounds to zero"
    if judge.standing("labels-unrelated"):
        if "labels-unrelated" in tries:
            return "labels-unrelated", f"a gentle climb has gained nothing either, {_UNRELATED}"
        if 0 < judge.largest_update < limit.GENTLE_UPDATE:
            return "labels-unrelated", f"the updates are gentle already, {_UNRELATED}"
    return None


def trouble_of(judge: Judge, skips: int, is_rescued: bool) -> Trouble | None:
    """The trouble that calls for a rescue, if any, after `skips` skipped updates in a row."""
    leap = judge.course.leap
    start = leap.onset if leap else judge.step
    if judge.standing("signal-lost"):
        lost = judge.signal.lost_since or judge.ratio.lost_since or judge.step
        return Trouble("signal-lost", min(start, lost))
    if finding := judge.standing(*_SUDDEN, "labels-unrelated"):
        return Trouble(finding.code, min(start, finding.step))
    is_lasting = judge.status == "diverged" or skips >= limit.MOST_SKIPS
    if judge.standing("non-finite") and is_lasting:
        return Trouble("non-finite", min(start, judge.step - skips))
    if not leap:
        return _stall(judge)
    if not (finding := judge.standing(*LEAPS)) or leap.cause == "batch":
        return None
    # A run that has been rescued has shown that it does not come back by itself.
    has_waited = judge.step - leap.onset >= limit.RESCUE_PATIENCE
    if leap.cause == "weights" or is_rescued or (has_waited and judge.course.has_lost(leap)):
        return Trouble(finding.code, leap.onset, finding.cause)
    return None


def _stall(judge: Judge) -> Trouble | None:
    """Find a run that is lost without any leap of its loss."""
    course, gain = judge.course, judge.gain
    gained_at, waited = course.gained_at, judge.step - judge.rates.warmed_since
    if gain and gained_at and gain.share < limit.GAINING / 2:
        text = f"The model had a gain from its input until step {gained_at:,}, and has lost it. "
        trouble = Trouble("loss-regressed", gained_at - limit.WINDOW, text=text)
        return trouble if judge.step - gained_at >= limit.WINDOW else None
    is_idle = gain and not gained_at and gain.share < limit.GAINING and course.has_floor
    is_rough = judge.largest_update > limit.ROUGH_UPDATE
    if is_idle and waited >= limit.STALLED_STEPS and (is_rough or course.has_big_logits):
        rough = f"single updates change a block by {judge.largest_update:.0%}"
        sign = rough if is_rough else "the attention logits have grown large"
        text = f"By step {judge.step:,} there is no gain from the input, and {sign}. "
        return Trouble("labels-unrelated", 1, text=text)
    has_swollen = judge.weight_growth > limit.WILD and judge.step >= limit.WINDOW
    if has_swollen and course.has_floor and course.recent_loss > (course.first or math.inf):
        text = (
            f"By step {judge.step:,} the weights have grown {judge.weight_growth:,.0f} times, and "
            "the loss is over its first value. "
        )
        return Trouble("loss-explodes", 1, text=text)
    return None
