"""A user's own model, batches and loss as a problem to train.

Its baseline scores a batch with the predictions made for other examples. A task's batches and loss
are opaque, so its labels cannot be shuffled. The outputs of its layers can be: each is replaced by
what the same layer gave for another batch.
"""

import contextlib
import copy
import inspect
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader

from normlab.core.errors import InputError
from normlab.core.records import COLLAPSE_MARGIN
from normlab.core.spec import TrainSpec
from normlab.core.task import Batches, Task
from normlab.model.init import random_seed
from normlab.probe.blocks import find_blocks, find_stacks
from normlab.probe.judging.trial import Score, beyond_chance
from normlab.probe.tensors import examples_in
from normlab.train.device import seed_streams
from normlab.train.loop import Loss
from normlab.train.optimizer import TorchOptimizers, own_optimizer, standard_optimizer
from normlab.train.problem import FEW_BATCHES, Problem
from normlab.train.user_models.bundle import tensors_sha256

MOST_VALIDATION_BATCHES = 256
DRAWN_VALIDATION_BATCHES = 16
_LIKELIHOODS = re.compile("NllLoss|LogSoftmax|BinaryCrossEntropy|Logsumexp|LogSigmoid|CtcLoss")
_STEPS_FROM_THE_LOSS = 8  # further back, a log-softmax is part of the model
_FEW_EXAMPLES = 256
_ROUNDING = 1e-7
_Outputs = dict[nn.Module, list[Tensor]]  # of each layer, call by call
_Donor = tuple[Any, _Outputs]  # a batch, with its outputs
_END = object()
_MOST_TENSORS_IN_A_BATCH = 8


class TaskProblem(Problem):
    optimizer: TorchOptimizers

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
        # Read now, since a loader may not be read twice at once.
        source, most = task.validation, MOST_VALIDATION_BATCHES
        if source is None:
            source, most = task.batches, DRAWN_VALIDATION_BATCHES
        self.validation = _first_batches(source, most)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            seed_streams(seed, "lazy weights")
            self.loss(self.fixed_batch())
        self.optimizer = (
            own_optimizer(task.optimizer, model, spec.lr)
            if task.optimizer
            else standard_optimizer(model, self.blocks, spec)
        )
        self.optimizer.set_mode(training=True)

    def batches_at(self, step: int) -> Sequence[Any]:
        numbers = range(step * self.spec.accumulate, (step + 1) * self.spec.accumulate)
        return [self._copied(self._batches.at(number)) for number in numbers]

    def loss(self, batch: Any) -> Loss:
        loss = self.task.loss(self.model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"The task's loss must return one number as a tensor, not {got}.")
        return Loss(loss.reshape(()), loss.reshape(()))

    def fixed_batch(self) -> Any:
        return self._copied(self.validation[0])

    def few_batches(self) -> Sequence[Any]:
        enough = max(FEW_BATCHES, _FEW_EXAMPLES // max(1, examples_in(self.validation[0])))
        stride = max(1, len(self.validation) // enough)
        return [self._copied(batch) for batch in self.validation[::stride]]

    def score(self) -> float:
        with self._scoring():
            losses = [self._scored(*each).item() for each in enumerate(self.validation)]
        loss = _weighted_mean(losses, self.validation)
        if loss < 0 and not self.in_nats:
            raise InputError(
                f"The task's loss fell below zero ({loss:.3g}), so it cannot be compared "
                "as a ratio. If it is a negative log-likelihood, pass Task(in_nats=True)."
            )
        return loss

    def with_baseline(self, loss: float) -> Score:
        brief = self.brief_score()
        baseline = None if brief.baseline is None else loss + brief.baseline - brief.loss
        return replace(brief, loss=loss, baseline=baseline)

    def brief_score(self) -> Score:
        batches = self.few_batches()
        with self._scoring():
            losses = [self._scored(*each).item() for each in enumerate(batches)]
            donors = [self._donor(n, batches[n]) for n in sorted({0, len(batches) // 2})]
            shuffled = [self._shuffled(*each, donors).item() for each in enumerate(batches)]
            loss, baseline = (_weighted_mean(each, batches) for each in (losses, shuffled))
            gains = [other - own for other, own in zip(shuffled, losses, strict=True)]
            is_blind = all(abs(gain) <= _ROUNDING * abs(loss) for gain in gains)
            if not math.isfinite(baseline) or (is_blind and not self._can_shuffle(batches, donors)):
                return Score(loss, in_nats=self.in_nats)
        # A confident prediction for the wrong example loses as much as the right one gains, so
        # the margin is doubled. It shrinks with the loss, which is small where labels are rare.
        scale = min(1, baseline) if self.in_nats and loss >= 0 else 1 if self.in_nats else baseline
        margin = beyond_chance(gains, 2 * COLLAPSE_MARGIN * scale)
        return Score(loss, baseline, margin, in_nats=self.in_nats, is_blind=is_blind)

    def _donor(self, number: int, batch: Any) -> _Donor:
        """Record what the layers give for one batch."""
        outputs: _Outputs = defaultdict(list)

        def record(layer: nn.Module, output: Tensor) -> Tensor:
            outputs[layer].append(output.detach().clone())
            return output

        with _hooked(self.model, record):
            self._scored(number, batch)
        return batch, outputs

    def _shuffled(self, number: int, batch: Any, donors: Sequence[_Donor]) -> Tensor:
        """The loss with the donors' outputs, which take turns: one batch may have one label."""
        first, calls = number % len(donors), Counter[nn.Module]()
        # A batch that must lend to itself gives each row its neighbour's outputs.
        lenders = [(outputs, int(_is_same(source, batch))) for source, outputs in donors]

        def swap(layer: nn.Module, output: Tensor) -> Tensor:
            lent = [
                each[layer][calls[layer] % len(each[layer])].roll(shift, 0)
                for each, shift in lenders[first:] + lenders[:first]
                if each.get(layer)
            ]
            lent = [_tiled(each, output.shape) for each in lent if each.ndim == output.ndim]
            calls[layer] += 1
            for turn, other in enumerate(lent[1:], start=1):
                lent[0][turn :: len(lent)] = other[turn :: len(lent)]
            return lent[0] if lent else output

        with _hooked(self.model, swap):
            return self._scored(number, batch)

    def _can_shuffle(self, batches: Sequence[Any], donors: Sequence[_Donor]) -> bool:
        """Whether there are other examples, and no weight reaches the loss past the shuffle."""
        first = batches[0]
        has_others = any(not _is_same(first, batch) for batch in batches) or any(
            not torch.equal(part, part.roll(1, 0)) for part in _dense_tensors(first) if part.ndim
        )
        with torch.enable_grad():
            return has_others and not self._shuffled(0, first, donors).requires_grad

    def _scored(self, number: int, batch: Any) -> Tensor:
        seed_streams(0, f"score{number}")  # a loss may draw noise or a mask
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled() or self._scores_with_gradients):
                return self.loss(self._copied(batch)).reported
        except RuntimeError as error:  # as from a gradient penalty
            if not re.search("does not require grad|not have been used in the graph", str(error)):
                raise
            if self._scores_with_gradients:  # the shuffle has cut the graph that it needs
                return torch.tensor(math.nan)
        self._scores_with_gradients = True
        return self._scored(number, batch)

    def _copied(self, batch: Any) -> Any:
        """A batch on the device, and safe from a loss that pops from it or changes it in place."""

        def copied(part: Any) -> Any:
            if isinstance(part, Tensor):
                is_too_wide = self.device == "mps" and part.dtype == torch.float64
                return part.to(self.device, torch.float32 if is_too_wide else None, copy=True)
            part = copy.copy(part)
            return part.to(self.device) if self.device != "cpu" and hasattr(part, "to") else part

        return tree_map(copied, batch)


def _first_batches(source: Batches, most: int) -> list[Any]:
    return BatchStream(source, 0, "validation").first_pass(most, DRAWN_VALIDATION_BATCHES)


def data_fingerprint(task: Task) -> str:
    """A hash of the first batches, wherever they were read from; none if they do not repeat."""

    def of_one_draw() -> str:
        sources = (each for each in (task.batches, task.validation) if each is not None)
        batches = (b for each in sources for b in _first_batches(each, DRAWN_VALIDATION_BATCHES))
        return tensors_sha256(part for batch in batches for part in _dense_tensors(batch))

    first = of_one_draw()
    return first if first == of_one_draw() else ""


def _dense_tensors(batch: Any) -> list[Tensor]:
    parts = tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
    return [part for part in parts if isinstance(part, Tensor) and part.layout == torch.strided]


def _is_same(batch: Any, other: Any) -> bool:
    ours, theirs = _dense_tensors(batch), _dense_tensors(other)
    is_alike = 0 < len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
    return batch is other or is_alike


def _weighted_mean(losses: Sequence[float], batches: Sequence[Any]) -> float:
    total = weight = 0.0
    for loss, batch in zip(losses, batches, strict=True):
        total += examples_in(batch) * loss
        weight += examples_in(batch)
    return total / weight


def is_in_nats(loss: Tensor) -> bool:
    """Whether a loss is negative, or has just been computed from log-probabilities."""
    nodes = {loss.grad_fn}
    for _ in range(_STEPS_FROM_THE_LOSS):
        if any(node and _LIKELIHOODS.search(node.name()) for node in nodes):
            return True
        nodes = {earlier for node in nodes if node for earlier, _ in node.next_functions}
    return loss.item() < 0


def _tiled(tensor: Tensor, shape: torch.Size) -> Tensor:
    """A copy, repeated or cut along each axis: batches differ in their rows and lengths."""
    for axis, size in enumerate(shape):
        indices = torch.arange(size, device=tensor.device) % tensor.shape[axis]
        tensor = tensor.index_select(axis, indices)
    return tensor


@contextlib.contextmanager
def _hooked(model: nn.Module, change: Callable[[nn.Module, Tensor], Tensor]) -> Iterator[None]:
    """Hook the last block of each stack, and every layer with weights outside the stacks."""

    def hook(layer: nn.Module, _inputs: Any, output: Any) -> Any:
        is_sequence = type(output) in (tuple, list) and len(output) > 0
        first = output[0] if is_sequence else output
        is_dense = isinstance(first, Tensor) and first.layout == torch.strided
        if not is_dense or first.is_nested or not first.is_floating_point():
            return output
        changed = change(layer, first) if first.ndim and first.numel() else first
        return type(output)([changed, *output[1:]]) if is_sequence else changed

    stacks = find_stacks(model)
    inside = {module for stack in stacks for block in stack for module in block.modules()}
    outside = [m for m in model.modules() if m not in inside and [*m.parameters(recurse=False)]]
    with contextlib.ExitStack() as hooks:
        for layer in [*(stack[-1] for stack in stacks), *outside]:
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(hook))
        yield


class BatchStream:
    """A task's batches by their number, in whatever form the task gives them."""

    def __init__(self, source: Batches, seed: int, purpose: str = "batch") -> None:
        self._source, self._seed, self._purpose = source, seed, purpose
        self._is_numbered = not isinstance(source, Iterable) and _takes_an_argument(source)
        self._batches: Iterator[Any] = iter(())
        self._drawn = 0
        self._passes = 0

    def at(self, number: int) -> Any:
        """One batch. The numbers must rise: a resumed run reads past those that it has had."""
        if self._is_numbered:
            assert callable(self._source)
            seed_streams(self._seed, f"{self._purpose}{number}")
            return self._source(*[number])
        while True:
            batch = self._next()
            if self._drawn > number:
                return batch

    def first_pass(self, most: int, if_endless: int) -> list[Any]:
        """Up to `most` batches, or `if_endless` of them from a function that makes one a call."""
        if self._is_numbered:
            return [self.at(number) for number in range(if_endless)]
        batches = [self._next()]
        if self._makes_one_a_call:
            return batches + [self._next() for _ in range(if_endless - 1)]
        return batches + list(itertools.islice(self._batches, most - 1))

    def _next(self) -> Any:
        seed_streams(self._seed, f"{self._purpose}{self._drawn}")
        self._drawn += 1
        batch = next(self._batches, _END)
        if batch is _END:
            self._batches = self._new_pass()
            batch = next(self._batches, _END)
        if batch is _END:
            raise InputError("The task has no batches: its list or loader is empty.")
        return batch

    def _new_pass(self) -> Iterator[Any]:
        source: Any = self._source
        made = source if isinstance(source, Iterable) else source()
        self._makes_one_a_call = made is not source and not _holds_batches(made)
        self._passes += 1
        if isinstance(made, DataLoader) and made.persistent_workers:
            # Their random streams would carry on from the run before.
            made = copy.copy(made)
            vars(made)["persistent_workers"] = False
        for owner in (made, getattr(made, "sampler", None)):
            # A loader's own generator would carry on from the run before.
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                generator.manual_seed(random_seed(self._seed, f"{self._purpose}/{self._passes}"))
        return iter([made] if self._makes_one_a_call else made)


def _takes_an_argument(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


def _holds_batches(made: Any) -> bool:
    """True for many batches. A short list of tensors is one, as a DataLoader yields it."""
    if isinstance(made, list | tuple) and len(made) > _MOST_TENSORS_IN_A_BATCH:
        return True
    if isinstance(made, list):
        return not any(isinstance(item, torch.Tensor) for item in made)
    return isinstance(made, Iterator | DataLoader | torch.utils.data.IterableDataset)
