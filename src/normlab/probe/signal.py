"""The signal: the share of a stream's energy that depends on the input.

It is the variance between examples at one position, over the mean square. Variance between
positions does not count, since a model that reads only its position embeddings has plenty of it.
"""

import math

import torch
from torch import Tensor

FLOOR = 1e-16  # what sums in float64 can resolve
_MOST_EXAMPLES, _MOST_POSITIONS, _MOST_FEATURES = 16, 32, 16_384


class Signal:
    """Running sums over one or more passes, so that batches of one example can be compared."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []  # at each position: the examples, their sum, their energy
        self._positions = torch.zeros(0)

    def add(self, stream: Tensor, keep: Tensor | None = None) -> None:
        """`stream` has its examples first. `keep` (b, t) is false at padding."""
        stream = stream.reshape(len(stream), 1, -1) if stream.ndim < 3 else stream.flatten(2)
        if keep is None or keep.shape != stream.shape[:2]:
            keep = stream.new_ones(stream.shape[:2], dtype=torch.bool)
        keep, length = keep[:_MOST_EXAMPLES].to(stream.device), stream.shape[1]
        if not self._sums:  # spread out, since every example may open with the same prompt
            shared = (keep.sum(0) >= min(2, len(keep))).nonzero()[:, 0]
            self._positions = shared[:: max(1, math.ceil(len(shared) / _MOST_POSITIONS))]
        within = self._positions.clamp(max=length - 1)
        keep = (keep[:, within] & (self._positions < length)).cpu()
        stride = math.ceil(stream.shape[2] / _MOST_FEATURES)
        values = stream[:_MOST_EXAMPLES, within, ::stride].cpu().double()  # (b, t, d)
        values = values.masked_fill_(~keep[..., None], 0)
        sums = [keep.sum(0), values.sum(0), values.square().sum((0, 2))]
        if not self._sums:
            self._sums = sums
        elif sums[1].shape == self._sums[1].shape:  # images of another size cannot be compared
            self._sums = [old + new for old, new in zip(self._sums, sums, strict=True)]

    @property
    def value(self) -> float:
        """NaN without two examples to compare."""
        if not self._sums:
            return math.nan
        examples, total, energy = (each[self._sums[0] > 1] for each in self._sums)
        if len(energy) and not energy.any():  # as behind dead ReLUs
            return FLOOR
        variance = (energy - total.square().sum(-1) / examples) * examples / (examples - 1)
        return (variance.sum() / energy.sum()).clamp(FLOOR, 1).item()
