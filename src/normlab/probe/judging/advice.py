"""What to put in a script that was rescued, so that its next run needs no rescue."""

from normlab.core.readings import Advice, WatchRecord
from normlab.core.text import listing, rate_text, rounded
from normlab.probe.judging import thresholds as limit
from normlab.probe.judging.gradients import Gradients
from normlab.probe.judging.marks import Path


def advise(
    record: WatchRecord, climb: Path | None, own_peak: float, is_rising: bool, gradients: Gradients
) -> Advice | None:
    """`climb` led to the final weights, if the rate had to climb. The peak is the script's own."""
    rescues = [each for each in record.rescues if each.action != "give-up"]
    if not rescues:
        return None
    rewinds = [each for each in rescues if each.action == "rewind"]
    undone = listing([f"{(each.back_to or 0) + 1:,} to {each.step:,}" for each in rewinds])
    undone = f" Steps {undone} were undone." * bool(undone)
    if record.status in ("collapsed", "diverged", "failing"):
        return Advice(text=f"The rescue has not saved this run: see its findings.{undone}")
    todo, peak, warmup, cap = list[str](), None, None, None
    if rewinds and climb:
        peak, warmup = _schedule(climb, record)
        if is_rising:  # so its peak is not known
            cap, peak = peak, None
            todo.append(f"keep the rate at or under {rate_text(cap)}, where it now goes on rising")
        elif peak < 0.8 * own_peak:
            todo.append(
                f"lower the peak rate from {rate_text(own_peak)} to {rate_text(peak)}, and any "
                "other group's by as much"
            )
        else:
            peak = None
        todo += [f"warm up linearly for {warmup:,} steps"] if warmup else []
    if jumps := [each.held_at for each in rescues if each.held_at]:
        cap = cap or peak or rounded(max(*jumps, own_peak), 2)
        todo.append(f"mend what makes the rate jump, and keep it at or under {rate_text(cap)}")
    if clip := gradients.clip:
        todo.append(f"call clip_grad_norm_(model.parameters(), {clip:g}) before each update")
    skips = gradients.has_bad_batches
    drops_inputs = skips and gradients.has_spoiled_buffers
    if drops_inputs:
        todo.append("leave out a batch whose input is not finite, before the model sees it")
    elif skips:
        todo.append("skip an update whose gradient is not finite")
    text = f"For a next run without a rescue: {'; '.join(todo)}." * bool(todo) + undone
    return Advice(peak, warmup, cap, clip, skips, drops_inputs, text.strip()) if text else None


def _schedule(climb: Path, record: WatchRecord) -> tuple[float, int]:
    """A peak and a linear warmup that are nowhere much steeper than the climb was."""
    peak = climb.highest_rate
    if record.restraint and record.restraint.peak:
        peak = min(peak, record.restraint.peak.rate)
    warmup = max(limit.FEWEST_STEPS, climb.warmup, peak / climb.slope)
    longest = max(limit.FEWEST_STEPS, record.steps // 2)
    return rounded(peak * min(1, longest / warmup), 2), int(rounded(min(warmup, longest), 2))
