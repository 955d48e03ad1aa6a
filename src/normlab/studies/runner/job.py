"""What passes between the driver and a worker: one job in, and messages out."""

import json
from typing import Literal, Self

from normlab.core.records import Record, RunRecord, TargetRecord, Until
from normlab.core.spec import RunSpec
from normlab.train.user_models.parts import BuiltInModel, JobModel, Part, UserModel

_USUAL_LOOK = 160  # steps


class _JsonLine(Record):
    """A record that is sent as one line of ASCII, which carries even a path that is no Unicode."""

    def to_line(self) -> bytes:
        return json.dumps(self.model_dump()).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> Self:
        return cls.model_validate(json.loads(line))


class Job(_JsonLine):
    id: str
    label: str
    seed: int
    spec: RunSpec
    model: JobModel
    parts: dict[str, Part] = {}  # by their keys
    bundle_folder: str
    data_folder: str
    data_id: str
    vocab: int
    scored_tokens: int
    out: str
    device: str = "cpu"
    # Only "train" stores anything. "survey" lists the devices' free memory.
    purpose: Literal["train", "time", "validate", "survey"] = "train"
    slot: int = 0  # the worker's number, which chooses its GPU
    pause_after: float | None = None  # seconds
    keeps_weights: bool = False
    until: Until = "end"
    inspects: bool = False  # validation also looks for wiring faults

    @property
    def target(self) -> TargetRecord | None:
        return self.model.record if isinstance(self.model, UserModel) else None

    @property
    def bundles(self) -> list[str]:
        own = [part.bundle for part in self.parts.values()]
        return [*own, self.model.bundle] if self.model.bundle else own

    @property
    def step_work(self) -> float:
        """Multiplications in the forward passes of one update: the unit of time estimates."""
        model, train = self.spec.model, self.spec.train
        per_token = model.parameters(self.vocab) + 2 * model.depth * model.context * model.width
        per_token = self.target.parameters if self.target else per_token
        return float(per_token * model.context * train.batch * train.accumulate)

    @property
    def cost_in_steps(self) -> float:
        """The updates, plus the measurements and evaluations counted as updates of equal cost."""
        model, train = self.spec.model, self.spec.train
        if self.until == "start":
            return min(train.steps, _USUAL_LOOK) + 30 / train.accumulate
        batches = self.scored_tokens / (train.batch * model.context)
        if self.target:
            batches = self.target.scored_batches or batches * self.target.scoring_passes
        evaluation = batches / 3  # no backward pass
        extra = 2 * evaluation + 20 if train.steps else evaluation + 2
        extra += evaluation * (train.steps // train.validate_every) if train.validate_every else 0
        return train.steps + extra / train.accumulate


class Message(_JsonLine):
    kind: Literal[
        "progress", "note", "done", "paused", "answered", "crashed", "unusable", "unwritable"
    ]
    text: str = ""
    step: int = 0
    loss: float | None = None
    run: RunRecord | None = None
    model: UserModel | BuiltInModel | None = None  # the answer to "validate"
    seconds: float = 0.0
    free_bytes: tuple[int, ...] = ()  # of each accelerator
    retire: bool = False  # the worker must not be given another job

    @property
    def is_final(self) -> bool:
        """True for the one message with which a job ends."""
        return self.kind not in ("progress", "note")
