"""What a user supplies to train something other than a language model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from normlab.core.errors import InputError

Batches = Iterable[Any] | Callable[[], Any] | Callable[[int], Any]


@dataclass(frozen=True)
class Task:
    """A model with its own batches and loss, to use wherever a target is asked for.

    The random streams of torch, NumPy and Python are seeded before each of these is used, so
    that the arms of a seed start from the same weights and see the same batches.

    A stream of your own, or state outside the weights, buffers and optimizer, breaks that pairing.

    A run's baseline is its loss with the predictions shuffled among the examples. To count as
    trained it must beat that by two standard errors, and by 0.1 nats or a tenth. Where nothing can
    be shuffled, it must end 5% better than it began.

    Args:
        model: Builds the model with fresh weights.
        batches: A list or a DataLoader, which is repeated as needed; or a function that returns
            one; or a function from the step's number to its batch.
        loss: `loss(model, batch)`, the batch's mean loss as a tensor.
        optimizer: `optimizer(model, lr)` gives one or a list, which normlab schedules and clips.
            By default, the one that the `train.*` keys describe.
        validation: Up to 256 batches to score on, in any form that `batches` takes. By default,
            16 are drawn from `batches`.
        in_nats: Whether the loss is a negative log-likelihood, to be compared as a perplexity.
            Any other is compared as a ratio. By default, a cross-entropy is recognised.
    """

    model: Callable[..., Any]
    batches: Batches
    loss: Callable[[Any, Any], Any]
    optimizer: Callable[[Any, float], Any] | None = None
    validation: Batches | None = None
    in_nats: bool | None = None

    def __post_init__(self) -> None:
        if not callable(self.model) or is_built(self.model):
            raise InputError(
                "A Task's model must be a function that builds one with fresh weights, such as "
                f"`lambda: MyModel()`, and not a {type(self.model).__name__}."
            )
        for batches in (self.batches, self.validation if self.validation is not None else []):
            if isinstance(batches, Iterator):
                raise InputError(
                    "A Task's batches are read again by every run, and an iterator can be read "
                    "only once. Pass the function that makes it."
                )
            if not (callable(batches) or isinstance(batches, Iterable)):
                raise InputError(
                    "A Task's batches must be a list, a DataLoader or a function, and not a "
                    f"{type(batches).__name__}."
                )
        if not callable(self.loss):
            raise InputError("A Task's loss must be a function: loss(model, batch).")
        if not (self.optimizer is None or callable(self.optimizer)):
            raise InputError("A Task's optimizer must be a function: optimizer(model, lr).")


def is_built(model: object) -> bool:
    """Whether this is a torch module, and not its class. It does not import torch."""
    return hasattr(type(model), "named_parameters")
