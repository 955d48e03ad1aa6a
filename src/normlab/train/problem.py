"""What a trial trains: a model with its batches, its loss and its score."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from normlab.core.records import Prediction
from normlab.probe.aside import evaluating
from normlab.probe.judging.trial import Score
from normlab.probe.tensors import examples_in
from normlab.train.loop import Loss
from normlab.train.optimizer import Optimizer

FEW_BATCHES = 16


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
    def fixed_batch(self) -> Any:
        """One fixed validation batch, the same for every run."""

    def fixed_batches(self) -> list[Any]:
        """The fixed batch, after a few more if it has one example: the signal compares examples."""
        batch = self.fixed_batch()
        return [*(self.few_batches()[1:4] if examples_in(batch) == 1 else []), batch]

    @abstractmethod
    def score(self) -> float:
        """The validation loss."""

    @abstractmethod
    def with_baseline(self, loss: float) -> Score:
        """The loss, beside what is reached without reading the input."""

    @abstractmethod
    def few_batches(self) -> Sequence[Any]:
        """Fixed batches from all over the validation data."""

    @abstractmethod
    def brief_score(self) -> Score:
        """The score on `few_batches` alone, with its baseline."""

    @contextlib.contextmanager
    def _scoring(self) -> Iterator[None]:
        """Put the model and a schedule-free optimizer in eval mode, without gradients."""
        with evaluating(self.model), torch.no_grad():
            self.optimizer.set_mode(training=False)
            try:
                yield
            finally:
                self.optimizer.set_mode(training=True)

    def sample(self, length: int = 64) -> tuple[str, str]:
        """A prompt and the model's next `length` tokens, if it writes text."""
        return "", ""

    def predictions(self) -> list[Prediction]:
        """What it expects after a few unlike prompts, if it writes text."""
        return []
