"""Seeded random tensors on a model's device."""

import torch
from torch import Tensor

BATCH, LENGTH = 2, 7  # odd, so that it is not mistaken for the width
AUDIO_SAMPLES = 8000


class Maker:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def ids(self, vocab: int, length: int = LENGTH, batch: int = BATCH) -> Tensor:
        """Ordinary tokens: the lowest and the highest ids are often special."""
        low, high = (5, min(vocab, 1000)) if vocab > 20 else (0, vocab)
        return torch.randint(low, high, (batch, length), generator=self.generator).to(self.device)
