"""Next-token and masked-token prediction: the losses, exact validation scores, and text samples.

In masked-token prediction, the model sees a sequence with one token in seven hidden.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from normlab.core.records import MASKED_ONE_IN
from normlab.probe.aside import evaluating
from normlab.train.data.corpus import Corpus
from normlab.train.loop import Loss

_UNSCORED = -100  # cross_entropy's ignore_index


def next_token_loss(
    model: nn.Module,
    windows: Tensor,
    z_loss: float = 0.0,
    mean_loss: Callable[[Tensor, Tensor], Tensor] = functional.cross_entropy,
) -> Loss:
    """The mean loss over windows (b, t + 1), each token being the last one's target."""
    logits = model(windows[:, :-1]).flatten(0, 1)
    cross_entropy = mean_loss(logits, windows[:, 1:].flatten())
    if z_loss == 0:
        return Loss(cross_entropy, cross_entropy)
    return Loss(cross_entropy + z_loss * logits.logsumexp(dim=-1).square().mean(), cross_entropy)


def validation_loss(model: nn.Module, tokens: Tensor, context: int, batch: int) -> float:
    """Nats per token, with every token but the first predicted exactly once."""
    batches = ((each[:, :-1], each[:, 1:]) for each in _covering_windows(tokens, context, batch))
    return _summed_loss(model, batches) / (len(tokens) - 1)


@torch.no_grad()
def _summed_loss(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The loss of all the targets in batches of inputs and targets, added in double precision."""
    total = 0.0
    with evaluating(model):
        for inputs, targets in batches:
            logits = model(inputs).flatten(0, 1)
            losses = functional.cross_entropy(logits, targets.flatten(), reduction="none")
            total += losses.cpu().double().sum().item()
    return total


def _covering_windows(tokens: Tensor, context: int, batch: int) -> Iterator[Tensor]:
    covered = (len(tokens) - 1) // context * context
    if covered > 0:
        yield from tokens.unfold(0, context + 1, context).split(batch)
    if covered < len(tokens) - 1:
        yield tokens[None, covered:]


@torch.no_grad()
def prediction_spread(model: nn.Module, tokens: Tensor) -> float:
    """How far predictions differ, in nats: their mean divergence from the mean prediction."""
    with evaluating(model):
        predicted = model(tokens)[:8, -32:].flatten(0, 1).float().softmax(dim=-1)  # (n, vocab)
    entropy = torch.special.entr
    return float(entropy(predicted.mean(dim=0)).sum() - entropy(predicted).sum(dim=-1).mean())


@torch.no_grad()
def continue_text(
    model: nn.Module,
    prompt: Tensor,
    length: int,
    context: int,
    vocab: int,
    generator: torch.Generator,
) -> list[int]:
    """Draw `length` more tokens at temperature 1, or fewer if the model's output is not finite."""
    tokens = prompt
    with evaluating(model):
        for _ in range(length):
            probabilities = model(tokens[None, -context:])[0, -1, :vocab].softmax(dim=-1).cpu()
            if not probabilities.isfinite().all():
                break
            drawn = torch.multinomial(probabilities, 1, generator=generator)
            tokens = torch.cat([tokens, drawn.to(tokens.device)])
    return tokens[len(prompt) :].tolist()


@torch.no_grad()
def likeliest_tokens(
    model: nn.Module, prompt: Tensor, corpus: Corpus, top: int = 5
) -> list[tuple[str, float]]:
    """The likeliest next tokens with their probabilities; none if the output is not finite."""
    with evaluating(model):
        probabilities = model(prompt[None])[0, -1, : corpus.record.vocab].float().softmax(dim=-1)
    if not probabilities.isfinite().all():
        return []
    best = probabilities.topk(min(top, len(probabilities)))
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [(corpus.decode([token]), round(probability, 5)) for token, probability in pairs]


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
    batches: list[tuple[Tensor, Tensor]] = []
    for turn in range(min(MASKED_ONE_IN, context)):
        shown = windows.masked_fill(turns == turn, mask)
        asked = targets.masked_fill(turns != turn, _UNSCORED)
        batches += zip(shown.split(batch), asked.split(batch), strict=True)
    return _summed_loss(model, batches) / len(tokens)


def _turns(shape: tuple[int, ...], draw: np.random.Generator) -> NDArray[np.int64]:
    """Deals the positions of each sequence at random into seven groups of nearly equal size."""
    return draw.random(shape).argsort(axis=1) % MASKED_ONE_IN
