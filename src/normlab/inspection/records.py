"""What `inspect` read from a model, as plain data."""

from dataclasses import dataclass
from typing import Literal

from normlab.core.records import Issue, Record
from normlab.core.wiring import Residual

Family = Literal[
    "pre",  # a norm opens each branch
    "post",  # a norm sits on the residual path, as also in DeepNorm and Keel
    "sandwich",  # a norm at both ends of each branch
    "branch-post",  # a norm closes each branch
    "parallel",  # attention and the MLP share one norm and one sum
    "mixed",  # the sublayers differ, as in Conformer
    "none",  # no norm, as in MobileBERT, whose so-called norms only scale and shift
    "unknown",  # a sublayer cannot be read, as in ResiDual, or ConvNeXt with its norm in mid-branch
]
NormKind = Literal["layernorm", "rmsnorm", "other", "none"]
Weights = Literal["fresh", "trained", "unknown", "none"]
Fault = Literal[
    "backward-fails",  # the backward pass raises, or the output is detached
    "broken-norm",  # it does not normalize, has one feature, overflows, or starts with tiny gains
    "cloned-layers",  # sublayers have equal matrices without sharing them
    "detached-skip",  # no gradient flows along a skip
    "double-norm",  # one norm directly follows another
    "logits-too-large",  # fresh weights give twice a uniform guess's loss, and 4 nats over it
    "mask-leaks",  # attention has a causal mask, and later tokens change earlier outputs
    "missing-final-norm",  # a stack with a clear residual path ends without a norm
    "mixes-batch",  # an example's output depends on the others, or on its row; batch norm is exempt
    "non-finite",  # where NaN or infinity first arises, forward or backward
    "norm-mixes-positions",  # a norm takes statistics over more than one token
    "output-is-softmax",  # it returns probabilities, which is a fault if the loss expects logits
    "skip-bypasses-sublayer",  # a skip is taken from before the previous sublayer
    "skip-counted-twice",  # the stream is added twice, or a second skip goes around each block
    "skip-from-normalized",  # the skip is taken after the norm, so it only looks like pre-norm
    "unregistered-weights",  # it trains tensors that `parameters()` does not list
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
