"""Measures of a stream: its signal, its size, and how alike its tokens are.

The signal is the share of a stream's energy that depends on the input: the variance between
examples at one position, over the mean square. Variance between positions does not count, since a
model that reads only its position embeddings has plenty of it. Nothing here waits for the device.

A sound model has 0.01 to 1, and a collapsed one only rounding. Dropout's noise would pass for
signal, so none is taken under it. Padding that a mask marks is left out, and so is a stack over
learned queries. With batches of one, the passes of one step are compared.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FLOOR = 1e-16  # under what float32 can resolve
_MOST_EXAMPLES, _MOST_POSITIONS, _MOST_FEATURES = 16, 32, 512


class Sample(NamedTuple):
    """A small copy of a stream."""

    values: Tensor  # (examples, positions, features)
    shape: tuple[int, int]  # the examples and positions of the whole stream
    keep: Tensor | None = None  # false at padding

    def without_padding(self, keep: Tensor | None) -> "Sample":
        """The sample with its padding marked, by a mask of the whole stream."""
        if keep is None or keep.shape != self.shape or keep.device != self.values.device:
            return self
        return self._replace(keep=_thinned(keep))


def sample(stream: Tensor) -> Sample:
    """Sample a stream that has its examples first."""
    stream = stream.reshape(len(stream), 1, -1) if stream.ndim < 3 else stream.flatten(2)
    values = _thinned(stream[..., :: math.ceil(stream.shape[2] / _MOST_FEATURES)])
    return Sample(values.to(torch.float32, copy=True), (len(stream), stream.shape[1]))


def _thinned(rows: Tensor) -> Tensor:
    """A few examples and positions: dense before any padding, and also past a shared prompt."""
    rows, spare = rows[:_MOST_EXAMPLES], rows.shape[1] - _MOST_POSITIONS
    if spare <= 0:
        return rows
    order = torch.arange(_MOST_POSITIONS, device=rows.device)
    return rows.index_select(1, order + order * order * spare // (_MOST_POSITIONS - 1) ** 2)


def signal(samples: Sequence[Sample]) -> Tensor:
    """The signal between the examples of one pass or several. NaN without two to compare.

    Samples that are `stacked` give a signal each.
    """
    first = samples[0]
    alike = [each for each in samples if each.values.shape[-1] == first.values.shape[-1]]
    # Streams of unequal length are thinned to different positions, apart from the first few.
    lengths = {each.shape[1] for each in alike}
    is_aligned = len(lengths) == 1 or max(lengths) <= _MOST_POSITIONS
    shared = min(lengths) if is_aligned else min(2, *lengths)
    values = torch.cat([each.values[..., :shared, :] for each in alike], dim=-3)
    keep = torch.cat([_kept(each)[:, :shared] for each in alike])
    examples = keep.sum(0)
    keep = (keep & (examples > 1))[..., None]
    values = values.masked_fill_(~keep, 0)
    energy = torch.linalg.vector_norm(values.flatten(-3), dim=-1).square()
    for _ in range(2):  # the second time takes off the rounding of the first mean
        values -= values.sum(-3, keepdim=True) / examples.clamp(min=1)[:, None]
        values *= keep
    spread = values.square_().sum(-1).sum(-2)
    variance: Tensor = (spread * examples / (examples - 1).clamp(min=1)).sum(-1)
    # Behind dead ReLUs there is no energy at all.
    share: Tensor = variance / energy
    return share.where((energy != 0) | ~keep.any(), FLOOR).clamp(FLOOR, 1)


def stacked(samples: Sequence[Sample]) -> Sample:
    """The samples of several blocks in one pass, to be measured at once."""
    return samples[0]._replace(values=torch.stack([each.values for each in samples]))


def _kept(each: Sample) -> Tensor:
    shape = each.values.shape[-3:-1]
    return each.values.new_ones(shape, dtype=torch.bool) if each.keep is None else each.keep


def stream_size(stream: Tensor) -> Tensor:
    """The root mean square of a stream's entries."""
    dtype = torch.promote_types(stream.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(stream, dtype=dtype)
    return norm / math.sqrt(stream.numel())


def likeness(stream: Tensor) -> Tensor:
    """The mean cosine between two different tokens of a sequence, for a stream (..., b, t, d)."""
    sizes = torch.linalg.vector_norm(stream, dim=-1)
    examples, length = sizes.shape[-2:]
    summed = (1 / sizes.clamp(min=1e-12))[..., None, :] @ stream  # of each sequence's directions
    pairs = summed.square().sum((-3, -2, -1)) - (sizes > 0).sum((-2, -1))
    mean: Tensor = pairs / (examples * length * (length - 1))
    return mean
