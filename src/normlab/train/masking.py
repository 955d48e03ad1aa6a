"""Masked-token prediction: the model sees a sequence with one token in seven hidden."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from normlab.core.records import MASKED_ONE_IN
from normlab.probe.aside import evaluating
from normlab.train.loop import Loss

_UNSCORED = -100  # cross_entropy's ignore_index


def hide_some(tokens: NDArray[np.int64], mask: int, draw: np.random.Generator) -> NDArray[np.int64]:
    """From sequences (b, t) to what the model is shown and its targets, as (b, 2, t)."""
    hidden = _turns(tokens.shape, draw) == 0
    return np.stack([np.where(hidden, mask, tokens), np.where(hidden, tokens, _UNSCORED)], axis=1)


def masked_loss(model: nn.Module, batch: Tensor, z_loss: float = 0.0) -> Loss:
    logits, targets = model(batch[:, 0].contiguous()).flatten(0, 1), batch[:, 1].flatten()
    cross_entropy = functional.cross_entropy(logits, targets)
    if z_loss == 0:
        return Loss(cross_entropy, cross_entropy)
    scored = targets != _UNSCORED
    penalty = (logits.logsumexp(dim=-1).square() * scored).sum() / scored.sum()
    return Loss(cross_entropy + z_loss * penalty, cross_entropy)


@torch.no_grad()
def masked_validation_loss(
    model: nn.Module, tokens: Tensor, mask: int, context: int, batch: int
) -> float:
    """Nats per token, with every token hidden and predicted exactly once.

    Scoring only a sample would blur the line between a collapse and the unigram baseline.
    """
    windows = tokens.unfold(0, context, context)
    left_over = len(tokens) % context
    if left_over:
        windows = torch.cat([windows, tokens[None, -context:]])
    turns = torch.from_numpy(_turns(windows.shape, np.random.default_rng(0))).to(tokens.device)
    targets = windows.clone()
    if left_over:
        targets[-1, :-left_over] = _UNSCORED
    total = 0.0
    with evaluating(model):
        for turn in range(min(MASKED_ONE_IN, context)):
            shown = windows.masked_fill(turns == turn, mask)
            asked = targets.masked_fill(turns != turn, _UNSCORED)
            for inputs, wanted in zip(shown.split(batch), asked.split(batch), strict=True):
                logits = model(inputs).flatten(0, 1)
                losses = functional.cross_entropy(logits, wanted.flatten(), reduction="none")
                total += losses.cpu().double().sum().item()
    return total / len(tokens)


def _turns(shape: tuple[int, ...], draw: np.random.Generator) -> NDArray[np.int64]:
    """Deals the positions of each sequence at random into seven groups of nearly equal size."""
    return draw.random(shape).argsort(axis=1) % MASKED_ONE_IN
