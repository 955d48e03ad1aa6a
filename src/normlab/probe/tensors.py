"""Find the tensors in whatever a model takes or returns."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn


def tensors_in(value: Any, depth: int = 8) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth > 0:
        for part in _parts(value):
            yield from tensors_in(part, depth - 1)


def examples_in(batch: Any) -> int:
    return next((len(part) for part in tensors_in(batch) if part.ndim), 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, nn.Module | type) or callable(value):
        return []
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*slots, *getattr(value, "__dict__", {}).values()]
