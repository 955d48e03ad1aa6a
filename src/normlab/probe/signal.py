"""Measures of a stream: its signal, its size, and how alike its tokens are.

The signal is the share of a stream's energy that depends on the input: the variance between
examples at one position, over the mean square. Variance between positions does not count, since a
model that reads only its position embeddings has plenty of it. Nothing here waits for the device.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

FLOOR = 1e-16  # what sums in float64 can resolve
_MOST_EXAMPLES, _MOST_POSITIONS, _MOST_FEATURES = 16, 32, 512


class Sample(NamedTuple):
    """A small copy of a stream."""

    values: Tensor  # (examples, positions, features)
    shape: tuple[int, int]  # the examples and positions of the whole stream
    keep: Tensor | None = None  # false at padding

    def without_padding(self, keep: Tensor | None) -> "Sample":
        """`keep` has the whole stream's examples and positions."""
        if keep is None or keep.shape != self.shape or keep.device != self.values.device:
            return self
        return self._replace(keep=_thinned(keep))


def sample(stream: Tensor) -> Sample:
    """`stream` has its examples first."""
    stream = stream.reshape(len(stream), 1, -1) if stream.ndim < 3 else stream.flatten(2)
    values = _thinned(stream[..., :: math.ceil(stream.shape[2] / _MOST_FEATURES)])
    # Apple's GPUs have no float64.
    exact = values.cpu().double() if values.is_mps else values.to(torch.float64, copy=True)
    return Sample(exact, (len(stream), stream.shape[1]))


def _thinned(rows: Tensor) -> Tensor:
    """Positions are dense at the start, before any padding, and reach past a shared prompt."""
    rows, spare = rows[:_MOST_EXAMPLES], rows.shape[1] - _MOST_POSITIONS
    if spare <= 0:
        return rows
    order = torch.arange(_MOST_POSITIONS, device=rows.device)
    return rows.index_select(1, order + order * order * spare // (_MOST_POSITIONS - 1) ** 2)


def signal(samples: Sequence[Sample]) -> Tensor:
    """Between the examples of one pass or several. NaN without two to compare."""
    first = samples[0]
    alike = [each for each in samples if each.values.shape[2] == first.values.shape[2]]
    # Streams of unequal length are thinned to different positions, apart from the first few.
    lengths = {each.shape[1] for each in alike}
    shared = min(lengths) if len(lengths) == 1 or max(lengths) <= _MOST_POSITIONS else 2
    shared = min(shared, *lengths)
    values = torch.cat([each.values[:, :shared] for each in alike])
    if all(each.keep is None for each in alike):
        if len(values) < 2:
            return values.new_full((), math.nan)
        energy = values.square().sum()
        variance = (values - values.mean(0)).square().sum() * len(values) / (len(values) - 1)
        return (variance / energy).where(energy != 0, FLOOR).clamp(FLOOR, 1)  # 0: dead ReLUs
    keep = torch.cat([_kept(each)[:, :shared] for each in alike])
    examples = keep.sum(0)
    keep = (keep & (examples > 1))[..., None]
    values = values.where(keep, 0)
    deviations = (values - values.sum(0) / examples.clamp(min=1)[:, None]).where(keep, 0)
    variance = (deviations.square().sum((0, 2)) * examples / (examples - 1).clamp(min=1)).sum()
    energy = values.square().sum()
    return (variance / energy).where((energy != 0) | ~keep.any(), FLOOR).clamp(FLOOR, 1)


def _kept(each: Sample) -> Tensor:
    return (
        torch.ones_like(each.values[..., 0], dtype=torch.bool) if each.keep is None else each.keep
    )


def stream_size(stream: Tensor) -> Tensor:
    """The root mean square of a stream's entries."""
    dtype = torch.promote_types(stream.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(stream, dtype=dtype)
    return norm / math.sqrt(stream.numel())


def likeness(stream: Tensor) -> Tensor:
    """The mean cosine between two different tokens of a sequence, for a stream (b, t, d)."""
    directions, length = functional.normalize(stream, dim=-1), stream.shape[1]
    all_pairs = directions.sum(dim=1).square().sum()
    return (all_pairs - directions.square().sum()) / (len(stream) * length * (length - 1))
