"""Finds the examples and positions in a stream of any shape, so that it can be measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normlab.probe.tensors import tensors_in

EXAMPLES, POSITIONS = 3, 2  # in the first probe; they differ, so that a transposed stream shows
PROBES = (
    [[0, 1], [1, 0], [1, 1]],
    [[0, 1], [2, 2], [2, 0]],  # all but the first example changed
    [[0, 1], [1, 0], [1, 1], [2, 2]],  # one example more
    [[0], [1], [1]],  # one position less
)


@dataclass(frozen=True)
class Axes:
    examples: int
    positions: int
    copies: int  # of each example, where several streams are folded into the batch
    is_example_major: bool

    def arranged(self, part: Tensor) -> Tensor:
        """As (b, t, features)."""
        part = part.movedim((self.examples, self.positions), (0, 1))
        if self.is_example_major:
            return torch.unflatten(part, 0, (-1, self.copies)).movedim(1, 2).flatten(2)
        return torch.unflatten(part, 0, (self.copies, -1)).movedim(0, 2).flatten(2)


def find_axes(states: Sequence[Any]) -> list[Axes | None]:
    """For each tensor of a stream, given the stream for each probe. None if it has no such axes."""
    return [_axes(*parts) for parts in zip(*map(tensors_in, states), strict=False)]


def side_by_side(state: Any, axes: Sequence[Axes | None]) -> Tensor | None:
    pairs = zip(tensors_in(state), axes, strict=False)
    parts = [own.arranged(part.detach()) for part, own in pairs if own]
    return torch.cat(parts, dim=-1) if parts else None


def _axes(first: Tensor, changed: Tensor, more: Tensor, shorter: Tensor) -> Axes | None:
    examples, positions = (
        [axis for axis, size in enumerate(first.shape) if other.shape[axis] != size]
        for other in (more, shorter)
    )
    if len(examples) != 1 or len(positions) != 1 or examples == positions:
        return None
    if not first.is_floating_point() or first.shape[positions[0]] != POSITIONS:
        return None
    copies = first.shape[examples[0]] // EXAMPLES
    before, after = (each.narrow(examples[0], 0, copies) for each in (first, changed))
    return Axes(examples[0], positions[0], copies, torch.allclose(before, after, atol=1e-6))
