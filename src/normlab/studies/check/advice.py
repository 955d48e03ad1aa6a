"""What the evidence supports for the user's present warmup, and for an automatic one."""

from typing import Literal

from normlab.core.text import count
from normlab.studies.check.start import Start
from normlab.studies.check.suspects import blocking_faults
from normlab.studies.check.verdict import Need

Advice = Literal["keep", "shorten", "cannot-tell"]
_SAFETY = 2  # times the shortest warmup that sufficed, which is near the edge


def advise(present: int, start: Start, need: Need) -> tuple[Advice, str]:
    yours = f"your warmup of {count(present, 'step')}"
    late = "A longer one may still steady a long run, which was not tested."
    if need.verdict == "not-needed":
        return "shorten", f"You can shorten {yours}, or drop it. {late}"
    if need.shortest:
        enough = _SAFETY * need.shortest.spec.train.fixed_warmup
        if enough >= present:
            return "keep", f"Keep {yours}: it is at most twice the shortest that sufficed."
        return "shorten", f"You can shorten {yours} to {enough:,}, twice what sufficed. {late}"
    tried = need.with_warmup.spec.train.fixed_warmup
    if need.with_warmup.runs and not need.with_warmup.trains:
        if present > tried:
            return "cannot-tell", f"Whether {yours} is enough cannot be told: {tried:,} was not."
        return "cannot-tell", f"With {yours} not every seed trained, so it may not be enough."
    if start == "collapses":
        return "keep", f"Keep {yours}: the model fails without one. Whether it is enough is open."
    if start == "learns" and not need.with_warmup.runs:
        return "shorten", (
            f"The model does not need {yours} to start, so you can shorten it. Whether it ends "
            "better with it was not tested."
        )
    return "cannot-tell", f"Whether {yours} can be shortened cannot be told from these runs."


def offer_auto_warmup(start: Start, need: Need) -> str:
    """Where warmup is, or may be, the cure. It cannot mend a fault, or a peak that is too high."""
    on = need.with_warmup
    is_called_for = need.verdict == "needs-warmup" if on.runs else start == "collapses"
    if not is_called_for or on.spec.train.has_auto_warmup or blocking_faults(on):
        return ""
    return (
        "normlab.AutoWarmup(optimizer, model) finds a warmup's length as it trains. To try it on "
        "this model, run whole trials with --set train.warmup=auto."
    )
