"""What a run has recorded so far. Its size does not grow with the number of steps."""

import math

from pydantic import BaseModel

from normlab.core.readings import Snapshot
from normlab.core.records import CurvePoint
from normlab.probe.judging.look import Glance
from normlab.probe.ramp import Ramp

_CURVE_POINTS = 200
_FIRST_STEPS = 16  # each gets a point of its own: a collapse begins here
_LATE_SNAPSHOTS = 8


def snapshot_steps(steps: int) -> set[int]:
    """The steps at which a run is measured: doubling at first, and then evenly spaced."""
    even = {math.ceil(steps * part / _LATE_SNAPSHOTS) for part in range(1, _LATE_SNAPSHOTS + 1)}
    return even | {2**power for power in range(32) if 2**power < 0.75 * min(even)}


def look_steps(steps: int) -> set[int]:
    """The steps at which a look is measured: so close that it stops soon after it is clear."""
    regular = [2, 4, 6, 8, 12, 24, *range(16, 256, 16), *range(256, steps, 32)]
    return {step for step in regular if step < steps} | {steps}


class History(BaseModel):
    initial_loss: float
    snapshots: list[Snapshot]
    curve: list[CurvePoint] = []
    validation: list[CurvePoint] = []
    step: int = 0
    loss_since_point: float = 0.0
    seconds: float = 0.0
    glances: list[Glance] = []  # of a quick look
    ramp: Ramp | None = None  # of an automatic warmup

    def add(self, step: int, rate: float, loss: float, steps: int) -> None:
        self.step = step
        self.loss_since_point += loss
        is_last = step == steps or not math.isfinite(loss)
        if step <= _FIRST_STEPS or step % math.ceil(steps / _CURVE_POINTS) == 0 or is_last:
            updates = step - (self.curve[-1].step if self.curve else 0)
            self.curve.append(
                CurvePoint(step=step, rate=rate, loss=self.loss_since_point / updates)
            )
            self.loss_since_point = 0.0
