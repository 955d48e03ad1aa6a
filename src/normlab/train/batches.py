"""A user's batches, in any of their forms, as a function of the seed and the batch's number."""

import copy
import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from normlab.core.errors import InputError
from normlab.core.task import Batches
from normlab.model.init import random_seed
from normlab.train.seeding import seed_streams

_END = object()
_MOST_TENSORS_IN_A_BATCH = 8


class BatchStream:
    def __init__(self, source: Batches, seed: int, purpose: str = "batch") -> None:
        self._source, self._seed, self._purpose = source, seed, purpose
        self._is_numbered = not isinstance(source, Iterable) and _takes_an_argument(source)
        self._batches: Iterator[Any] = iter(())
        self._drawn = 0
        self._passes = 0

    def at(self, number: int) -> Any:
        """The numbers asked for must rise. A resumed run reads past the batches that it has had."""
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
    """A short list of tensors is one batch, as a DataLoader yields it."""
    if isinstance(made, list | tuple) and len(made) > _MOST_TENSORS_IN_A_BATCH:
        return True
    if isinstance(made, list):
        return not any(isinstance(item, torch.Tensor) for item in made)
    return isinstance(made, Iterator | DataLoader | torch.utils.data.IterableDataset)
