"""What a watcher stores."""

from typing import Literal

from normlab.records import Measured, Record, Snapshot

Status = Literal["learning", "plateau", "collapsed", "diverged"]
Ending = Literal["running", "finished", "stopped", "interrupted"]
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


class WatchRecord(Record, frozen=False):
    name: str
    command: list[str] = []
    model: str = ""
    parameters: int = 0
    blocks: list[str] = []  # their names in the model
    stack_ends: list[int] = []  # the number of each stack's last block, from 1
    status: Status = "plateau"
    signal: Measured = None  # what the status rests on
    steps: int = 0
    ending: Ending = "running"
    findings: list[Alarm] = []
    notes: list[str] = []
    readings: list[Reading] = []
