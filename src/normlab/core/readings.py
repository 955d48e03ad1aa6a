"""What the judge is given, and what it answers."""

from typing import Literal

from normlab.core.records import Measured, Record, Snapshot

Status = Literal["learning", "plateau", "collapsed", "diverged"]
Code = Literal[
    "signal-lost",
    "non-finite",
    "rate-stuck",
    "weights-not-trained",
    "attention-logits-grow",
    "loss-explodes",
]


class Reading(Snapshot):
    rate: Measured = None  # the highest of any group, at this step
    loss: Measured = None  # the mean since the last reading
    low_precision: bool = False  # 16 bits or TF32, whose rounding puts a floor under the signal


class Alarm(Record):
    code: Code
    step: int  # at which it was raised
    message: str
    remedy: str
