"""Find the tensors in whatever a model takes or returns, and write saved values back to one."""

import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_MOST_OBJECTS = 64  # whose attributes are looked into; a config may lead to a whole program


def tensors_in(
    value: Any, depth: int = 8, objects: Iterator[int] | None = None
) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth > 0:
        objects = objects or itertools.count()
        for part in _parts(value, objects):
            yield from tensors_in(part, depth - 1, objects)


def examples_in(batch: Any) -> int:
    return next((len(part) for part in tensors_in(batch) if part.ndim), 1)


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Write in place, also to a tensor that is expanded or was made in inference mode."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    with torch.inference_mode(tensor.is_inference()):
        tensor[once].copy_(values[once])


def _parts(value: Any, objects: Iterator[int]) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, nn.Module | types.ModuleType) or callable(value):
        return []
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    parts = [*slots, *(vars(value).values() if type(value).__dictoffset__ else ())]
    return parts if parts and next(objects) < _MOST_OBJECTS else []
