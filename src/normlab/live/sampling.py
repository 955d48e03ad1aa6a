"""When to take a reading, and which ones to keep."""

from normlab.core.readings import Reading

MOST_READINGS = 160
_KEPT_AT_EACH_END = 24
# Below each step, the gap between readings. A collapse at the start takes only a few steps.
_GAPS = ((8, 2), (24, 4), (48, 8), (128, 16), (512, 32))
_WIDEST_GAP = 128


def next_reading(step: int) -> int:
    """It depends on the step alone, so that every rank reads at the same ones."""
    gap = next((gap for below, gap in _GAPS if step < below), _WIDEST_GAP)
    return step + gap - step % gap


def thin(readings: list[Reading]) -> None:
    """Drop the reading that leaves the smallest hole, so that they stay few and evenly spread."""
    if len(readings) > MOST_READINGS:
        middle = range(_KEPT_AT_EACH_END, len(readings) - _KEPT_AT_EACH_END)
        del readings[min(middle, key=lambda i: readings[i + 1].step - readings[i - 1].step)]
