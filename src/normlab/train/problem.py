"""What a trial trains: a model with its batches, its loss and its score."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import nn

from normlab.records import Prediction, Status
from normlab.train.loop import Loss
from normlab.train.optimizer import Optimizer


class Problem(ABC):
    model: nn.Module
    blocks: Sequence[nn.Module]  # measured one by one; none if the model has no stack
    optimizer: Optimizer
    kernels = "plain"

    @abstractmethod
    def batches_at(self, step: int) -> Sequence[Any]:
        """The batches of one update. They depend on nothing but the seed and the step."""

    @abstractmethod
    def loss(self, batch: Any) -> Loss: ...

    @abstractmethod
    def probe_batch(self) -> Any:
        """One fixed validation batch, the same for every run."""

    @abstractmethod
    def score(self) -> float:
        """The validation loss."""

    @abstractmethod
    def judge(self, loss: float, initial_loss: float) -> Status: ...

    def sample(self) -> tuple[str, str]:
        """A prompt and the model's continuation of it, if it writes text."""
        return "", ""

    def predictions(self) -> list[Prediction]:
        """What it expects after a few unlike prompts, if it writes text."""
        return []
