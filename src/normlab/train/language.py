"""Next-token prediction: the loss, the exact validation score, and a text sample."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.probe.aside import evaluating
from normlab.train.data.corpus import Corpus
from normlab.train.loop import Loss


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


@torch.no_grad()
def validation_loss(model: nn.Module, tokens: Tensor, context: int, batch: int) -> float:
    """Nats per token, with every token but the first predicted exactly once."""
    total = 0.0
    with evaluating(model):
        for windows in _covering_windows(tokens, context, batch):
            logits = model(windows[:, :-1]).flatten(0, 1)
            losses = functional.cross_entropy(logits, windows[:, 1:].flatten(), reduction="none")
            total += losses.cpu().double().sum().item()
    return total / (len(tokens) - 1)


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
    """With their probabilities. Empty if the model's output is not finite."""
    with evaluating(model):
        probabilities = model(prompt[None])[0, -1, : corpus.record.vocab].float().softmax(dim=-1)
    if not probabilities.isfinite().all():
        return []
    best = probabilities.topk(min(top, len(probabilities)))
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [(corpus.decode([token]), round(probability, 5)) for token, probability in pairs]
