"""Say in plain words where the signal was lost, why, and what to change."""

from normlab.core.errors import describe_exception
from normlab.core.readings import Alarm, Reading
from normlab.live.rates import Rates
from normlab.live.run import Run
from normlab.live.wiring import placements
from normlab.probe.judge import Judge

_FADED = 1e-2  # a block's signal, under which it counts among those that lose the input


def explain_collapse(run: Run, reading: Reading, judge: Judge) -> Alarm:
    ends, rates = run.record.stack_ends, run.rates
    end, since = judge.weakest_end, judge.lost_since
    start = max((each for each in ends if each < end), default=0)
    signals = {n: reading.signal[n - 1] for n in range(start + 1, end + 1)}
    # The unbroken fall that ends at the stack's last block.
    first = max((n for n, s in signals.items() if s is not None and s >= _FADED), default=start) + 1
    faded = list(range(first, end + 1))
    subject = "the output"
    if ends and end != ends[-1]:
        subject += f" of {run.record.blocks[end - 1].rpartition('.')[0]}"
    family = _placement(run, faded) if faded else ""
    if not faded:
        place = "It is lost in the head, after the last block" if ends else ""
    elif len(faded) == 1:
        place = f"It is lost in block {end}" + f", which is {family}" * bool(family)
    else:
        place = f"It is lost in blocks {first} to {end}" + f", which are {family}" * bool(family)
    cause = f"{place}, and the" if place else "The"
    message = (
        f"Since step {since:,} {subject} no longer depends on the input. "
        f"{cause} {_rate_history(rates)}."
    )
    remedy = _remedy(rates, since, is_post=family == "post-norm")
    if since == 0:
        remedy = (
            "It was so before any update: check the init, and that the input reaches the blocks."
        )
    return Alarm(code="signal-lost", step=reading.step, message=message, remedy=remedy)


def _placement(run: Run, numbers: list[int]) -> str:
    if run.probe.is_sharded:
        return ""
    try:
        found = placements(run.probe, [run.probe.blocks[number - 1] for number in numbers])
    except Exception as error:
        run.note(f"The blocks' wiring could not be read. {describe_exception(error)}")
        return ""
    words = {"pre": "pre-norm", "post": "post-norm", "none": "without norms"}
    return words.get(found.pop(), "") if len(found) == 1 else ""


def _rate_history(rates: Rates) -> str:
    if rates.latest is None:
        return "optimizer sets its own rate"
    if rates.had_warmup:
        return f"rate rose to {rate_label(rates.highest)} over {rates.highest_since:,} steps"
    return f"rate was {rate_label(rates.highest)} from the first step"


def _remedy(rates: Rates, since: int, is_post: bool) -> str:
    offer = " normlab.AutoWarmup(optimizer, model) finds a warmup's length by itself."
    if rates.is_automatic:
        change, offer = "lower the peak rate", ""
    elif not rates.had_warmup:
        change = "add warmup or lower the rate" if is_post else "lower the rate, and add warmup"
    elif since <= 2 * rates.highest_since:
        change = "lower the peak rate, or lengthen the warmup"
    else:
        change, offer = "go back to an earlier checkpoint, and lower the rate", ""
    return f"Runs like this rarely recover: {change}.{offer * (rates.latest is not None)}"


def rate_label(rate: float) -> str:
    """Such as 1e-3 or 2.5e-4."""
    digits, exponent = f"{rate:.1e}".split("e")
    return f"{digits.removesuffix('.0')}e{int(exponent)}" if rate < 0.1 else f"{rate:.2g}"
