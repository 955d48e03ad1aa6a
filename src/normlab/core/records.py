"""What the store holds: plain descriptions of a study, its data and its runs."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from normlab.core.readings import Fallback, Finding, Snapshot, finite
from normlab.core.wiring import Wiring

Value = bool | int | float | str
RunStatus = Literal[
    "trained",  # it beat its baseline; on text, by 5% of perplexity
    "plateau",  # it neither trained nor collapsed, and may only need longer
    "collapsed",  # it no longer reads its input
    "diverged",  # its loss is not finite, or ended worse than it began without having overfitted
    "untrained",  # it had no steps, and was measured at init only
    "failed",  # it crashed, which is no result; it is tried again next time
]
# A run trains to its end; or stops if it collapses; or, as a quick look, also once it learns.
Until = Literal["end", "collapse", "start"]

# A run must beat the unigram perplexity by this share to count as trained.
COLLAPSE_MARGIN = 0.05
LONGEST_LOOK = 800  # steps
MASKED_ONE_IN = 7  # near BERT's 15%
_SMALLEST_LOSS = 1e-30


def perplexity(loss: float | None) -> float | None:
    return math.exp(loss) if loss is not None and loss < 709 else None


Measured = Annotated[float | None, BeforeValidator(finite)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Baselines(Record):
    """Validation perplexities of models that do not learn."""

    uniform: float
    unigram: float
    bigram: float


class DataRecord(Record):
    id: str
    sha256: str
    validation_sha256: str | None  # of a separate validation text
    tokenizer_sha256: str | None
    vocab: int
    train_tokens: int
    validation_tokens: int
    scored_tokens: int
    bytes_per_token: float | None  # in the validation text; unknown for data that came tokenized
    repeated_share: float  # of the scored tokens, in passages that the training text has too
    baselines: Baselines

    def bits_per_byte(self, loss: float | None) -> float | None:
        if loss is None or self.bytes_per_token is None:
            return None
        return loss / math.log(2) / self.bytes_per_token


class CurvePoint(Record):
    """The rate used by update `step` (from 1), and the mean training loss since the last point."""

    step: int
    rate: float
    loss: Measured


class Prediction(Record):
    """The likeliest tokens after a prompt, with their probabilities."""

    prompt: str
    tokens: list[tuple[str, float]]


class RunRecord(Record):
    id: str
    seed: int
    status: RunStatus
    # on validation; for text, in nats a token, with each token predicted once
    loss: Measured = None
    initial_loss: Measured = None
    baseline: Measured = None  # the loss that is reached without reading the input
    signal: Measured = None  # at the end
    stopped_early: bool = False
    is_marginal: bool = False  # a look that learned, but near an edge
    grad_ratio: Measured = None  # the last block's gradient norm over the first's, at init
    steps_trained: int = 0
    resumed_from_step: int = 0
    warmup_steps: int | None = None  # that an automatic warmup took, if it ended
    warmup_fallback: Fallback | None = None  # why a fixed ramp took over from it
    seconds: float = 0.0
    parameters: int = 0
    curve: list[CurvePoint] = []
    validation: list[CurvePoint] = []  # with train.validate_every; its losses are validation's
    snapshots: list[Snapshot] = []
    findings: list[Finding] = []  # the judge's, as for a watched run
    prompt: str = ""
    sample: str = ""
    predictions: list[Prediction] = []  # none in runs of release 0.1.0
    error: str | None = None
    environment: dict[str, Value] = {}

    @property
    def validation_losses(self) -> dict[int, float | None]:
        """The validation losses by step: the first, any that were asked for, and the last."""
        ends = {0: self.initial_loss, self.steps_trained: self.loss} if self.snapshots else {}
        return dict(sorted(({p.step: p.loss for p in self.validation} | ends).items()))

    @property
    def is_judged_by_loss_alone(self) -> bool:
        """True for a run of release 0.1.0, whose status came from its loss."""
        return "baseline" not in self.model_fields_set


@dataclass(frozen=True)
class Issue:
    """A finding of `inspect`."""

    code: str
    message: str  # the evidence
    remedy: str
    fault: bool = True  # or only something that could not be read, or that is often meant


class TargetRecord(Record):
    """What validation found out about a user's model."""

    id: str  # of its code, the files that it read, and the shapes of its weights
    task: Literal["next-token", "masked-token", "own"]
    in_nats: bool = True  # else the loss is a positive number in units of its own
    parameters: int
    bytes_needed: int  # to train it
    scored_batches: int = 0  # in a task's own validation
    optimizer: str = ""  # the class of a task's own optimizer
    beta2: float | None = None  # of that optimizer, if it has one
    notes: list[str] = []
    findings: list[Issue] = []  # only `check` looks for them

    @property
    def scoring_passes(self) -> int:
        return MASKED_ONE_IN if self.task == "masked-token" else 1


class CellRecord(Record):
    factors: dict[str, Value]
    settings: dict[str, Value]
    data: str | None  # a user's own task has none
    runs: dict[int, str]  # seed -> run id
    target: TargetRecord | None = None
    until: Until = "end"


class StudyRecord(Record):
    """An experiment keeps its own state in one more field, which has the experiment's name."""

    model_config = ConfigDict(extra="allow")

    name: str
    title: str
    command: list[str]  # repeats the study
    toml: str  # the study, with the command's changes applied
    seeds: list[int]
    vary: dict[str, list[Value]]
    cells: list[CellRecord]
    data: dict[str, DataRecord]
    wirings: list[Wiring]
    notes: list[str]

    @property
    def experiment(self) -> tuple[str, dict[str, Any]]:
        """The experiment's name and state. Release 0.1.0 stored neither for a grid."""
        stored = (item for item in (self.model_extra or {}).items() if item[1] is not None)
        return next(stored, ("grid", {}))


def score_of(loss: float, in_nats: bool) -> float:
    """A loss on the scale where a difference is the logarithm of a ratio."""
    return loss if in_nats else math.log(max(loss, _SMALLEST_LOSS))
