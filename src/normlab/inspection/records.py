"""What `inspect` read from a model, as plain data."""

from dataclasses import dataclass
from typing import Literal

from normlab.core.records import Issue, Record
from normlab.core.wiring import Residual

Family = Literal["pre", "post", "sandwich", "branch-post", "parallel", "mixed", "none", "unknown"]
NormKind = Literal["layernorm", "rmsnorm", "other", "none"]
Weights = Literal["fresh", "trained", "unknown", "none"]
Fault = Literal[
    "backward-fails",
    "broken-norm",
    "cloned-layers",
    "detached-skip",
    "double-norm",
    "logits-too-large",
    "mask-leaks",
    "missing-final-norm",
    "mixes-batch",
    "non-finite",
    "norm-mixes-positions",
    "output-is-softmax",
    "skip-bypasses-sublayer",
    "skip-counted-twice",
    "skip-from-normalized",
    "unregistered-weights",
]


@dataclass(frozen=True)
class Sublayer:
    stack: int  # from 1; an encoder and a decoder, or the stages of a vision model
    block: int  # from 1, counted through all stacks
    kind: str
    placement: Family
    formula: str
    structure: str  # the formula without the names of its learned scales, for comparing ports
    module: str
    source: str
    skip_scale: float | None = None  # None when it is not one known number
    branch_scale: float | None = None
    qk_norm: bool = False
    counted: bool = True  # towards the model's placement
    remark: str = ""  # why it is unknown, or not counted
    residual: Residual | None = None
    gradient: float | None = None
    stream: float | None = None
    branch_to_skip: float | None = None


@dataclass(frozen=True)
class Analysis:
    """The structure and the faults of one model."""

    placement: Family
    norm: NormKind
    qk_norm: bool
    embedding_norm: bool
    final_norm: bool | None  # None when what follows the last block cannot be seen through
    sublayers: list[Sublayer]
    findings: list[Issue]
    mode: Literal["real", "meta", "shrunken"]
    weights: Weights
    parameters: int
    unread_share: float  # of the weights, which these inputs did not use
    notes: list[str]

    @property
    def faults(self) -> list[str]:
        return [issue.code for issue in self.findings if issue.fault]


class Inspection(Record):
    """An analysis with what was asked of it: all that its page is drawn from."""

    target: str
    command: list[str]
    reading: Analysis
    matches: list[str]
    mismatches: list[str]
