"""A user's own model, batches and loss as a problem to train."""

import copy
import hashlib
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from normlab.errors import InputError
from normlab.measure.blocks import find_blocks
from normlab.measure.recorder import evaluating
from normlab.measure.tensors import examples_in
from normlab.records import Status, judge_own
from normlab.spec import TrainSpec
from normlab.task import Task
from normlab.train.batches import BatchStream
from normlab.train.loop import Loss
from normlab.train.optimizer import own_optimizer, standard_optimizer
from normlab.train.problem import Problem
from normlab.train.seeding import seed_streams
from normlab.user_models.pickling import tensor_bytes

MOST_VALIDATION_BATCHES = 256
DRAWN_VALIDATION_BATCHES = 16
_LIKELIHOODS = re.compile("NllLoss|LogSoftmax|BinaryCrossEntropy|Logsumexp|LogSigmoid|CtcLoss")
_STEPS_FROM_THE_LOSS = 8  # further back, a log-softmax is part of the model


class TaskProblem(Problem):
    def __init__(
        self,
        task: Task,
        model: nn.Module,
        spec: TrainSpec,
        seed: int,
        device: str,
        in_nats: bool = True,
    ) -> None:
        self.task, self.spec, self.device, self.in_nats = task, spec, device, in_nats
        self.model, self.blocks = model.to(device), find_blocks(model)
        self._batches = BatchStream(task.batches, seed)
        self._scores_with_gradients = False
        self.validation = self._read_validation()  # now: a loader may not be read twice at once
        if any(map(nn.parameter.is_lazy, model.parameters())):
            seed_streams(seed, "lazy weights")
            self.loss(self.probe_batch())
        self.optimizer = (
            own_optimizer(task.optimizer, model, spec.lr)
            if task.optimizer
            else standard_optimizer(model, self.blocks, spec)
        )

    def _read_validation(self) -> list[Any]:
        given = self.task.validation is not None
        source = self.task.batches if self.task.validation is None else self.task.validation
        most = MOST_VALIDATION_BATCHES if given else DRAWN_VALIDATION_BATCHES
        return BatchStream(source, 0, "validation").first_pass(most, DRAWN_VALIDATION_BATCHES)

    def batches_at(self, step: int) -> Sequence[Any]:
        numbers = range(step * self.spec.accumulate, (step + 1) * self.spec.accumulate)
        return [self._copied(self._batches.at(number)) for number in numbers]

    def loss(self, batch: Any) -> Loss:
        loss = self.task.loss(self.model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"The task's loss must return one number as a tensor, not {got}.")
        return Loss(loss.reshape(()), loss.reshape(()))

    def probe_batch(self) -> Any:
        return self._copied(self.validation[0])

    def score(self) -> float:
        try:
            return self._score()
        except RuntimeError as error:  # as from a gradient penalty
            if self._scores_with_gradients or "does not require grad" not in str(error):
                raise
        self._scores_with_gradients = True
        return self._score()

    def _score(self) -> float:
        total = weight = 0.0
        with evaluating(self.model), torch.set_grad_enabled(self._scores_with_gradients):
            for number, batch in enumerate(self.validation):
                seed_streams(0, f"score{number}")  # a loss may draw noise or a mask
                total += examples_in(batch) * self.loss(self._copied(batch)).reported.item()
                weight += examples_in(batch)
        if total < 0 and not self.in_nats:
            raise InputError(
                f"The task's loss fell below zero ({total / weight:.3g}), so it cannot be compared "
                "as a ratio. If it is a negative log-likelihood, pass Task(in_nats=True)."
            )
        return total / weight

    def judge(self, loss: float, initial_loss: float) -> Status:
        return judge_own(loss, initial_loss, self.in_nats)

    def _copied(self, batch: Any) -> Any:
        """On the device, and safe from a loss that pops from it or changes it in place."""

        def copied(part: Any) -> Any:
            if isinstance(part, Tensor):
                return part.to(self.device, copy=True)
            part = copy.copy(part)
            return part.to(self.device) if self.device != "cpu" and hasattr(part, "to") else part

        return tree_map(copied, batch)


def data_fingerprint(task: Task) -> str:
    """A hash of the first batches, wherever they were read from; none if they do not repeat."""

    def of_one_draw() -> str:
        content = hashlib.sha256()
        for source in (each for each in (task.batches, task.validation) if each is not None):
            most = DRAWN_VALIDATION_BATCHES
            for batch in BatchStream(source, 0, "validation").first_pass(most, most):
                for part in (each for each in _tensors_in(batch) if each.layout == torch.strided):
                    content.update(tensor_bytes(part))
        return content.hexdigest()

    first = of_one_draw()
    return first if first == of_one_draw() else ""


def _tensors_in(batch: Any) -> list[Tensor]:
    parts = tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
    return [part for part in parts if isinstance(part, Tensor)]


def is_in_nats(loss: Tensor) -> bool:
    """Whether a loss is negative, or has just been computed from log-probabilities."""
    nodes = {loss.grad_fn}
    for _ in range(_STEPS_FROM_THE_LOSS):
        if any(node and _LIKELIHOODS.search(node.name()) for node in nodes):
            return True
        nodes = {earlier for node in nodes if node for earlier, _ in node.next_functions}
    return loss.item() < 0
