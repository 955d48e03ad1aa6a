"""What a watcher stores."""

from typing import Literal

from normlab.core.readings import Alarm, Reading, Status
from normlab.core.records import Measured, Record

Ending = Literal["running", "finished", "stopped", "interrupted"]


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
