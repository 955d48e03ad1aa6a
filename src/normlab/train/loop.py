"""The one training loop. It knows nothing of the model, the data or the loss."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor, nn

from normlab.core.schedule import OwnDecay
from normlab.core.spec import TrainSpec
from normlab.train.device import seed_streams
from normlab.train.optimizer import Optimizer

Batch = TypeVar("Batch")


class Loss(NamedTuple):
    objective: Tensor  # what is minimized, with any penalty
    reported: Tensor  # what is shown, comparable between recipes


class Update(NamedTuple):
    step: int  # updates made so far
    rate: float
    loss: Tensor  # still on the device: reading it waits for the update to finish


def train(
    model: nn.Module,
    optimizer: Optimizer,
    loss_of: Callable[[Batch], Loss],
    batches_at: Callable[[int], Sequence[Batch]],
    spec: TrainSpec,
    seed: int,
    start: int = 0,
    share: Callable[[], float] = lambda: 1.0,  # of the scheduled rate, for an automatic warmup
    own_decay: OwnDecay | None = None,
) -> Iterator[Update]:
    """Make the updates from `start` on, yielding after each.

    An update depends only on the weights, the optimizer, the seed and the step. The caller may
    measure, save or stop between updates without changing the ones that follow.
    """
    schedule = spec.rates(own_decay)
    model.train()
    for step in range(start, spec.steps):
        batches = batches_at(step)
        seed_streams(seed, f"dropout{step}")
        losses = []
        for batch in batches:
            loss = loss_of(batch)
            (loss.objective / len(batches)).backward()
            losses.append(loss.reported.detach() / len(batches))
        if spec.clip > 0:
            optimizer.clip(spec.clip)
        rate = schedule.rate(step) * share()
        optimizer.step(rate)
        yield Update(step + 1, rate, sum(losses[1:], losses[0]))
