"""A model that learns from a corpus: its loss, its exact validation score and its text samples.

It predicts the next token, or the masked ones in a sequence with one token in seven hidden.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from normlab.core.records import MASKED_ONE_IN, Prediction
from normlab.core.spec import RunSpec
from normlab.model.fast import CrossEntropy, prefers_onednn, use_onednn
from normlab.model.init import build_model, random_seed
from normlab.model.layers import MakeNorm
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.placements.rules import Placement
from normlab.probe.aside import evaluating
from normlab.probe.judging.thresholds import BEATS_BASELINE
from normlab.probe.judging.trial import Score, beyond_chance
from normlab.train.data.corpus import Corpus
from normlab.train.device import seed_streams
from normlab.train.loop import Loss
from normlab.train.optimizer import FlatAdamW, Optimizer, standard_optimizer
from normlab.train.problem import FEW_BATCHES, Problem

_PROMPT_TOKENS = 8
_LEAST_SPREAD = 0.01  # nats; predictions this alike cannot gain the margin from the input
_UNSCORED = -100  # cross_entropy's ignore_index


class NextToken(Problem):
    """Next-token prediction, for a model that maps token ids (b, t) to logits (b, t, vocab)."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        spec: RunSpec,
        corpus: Corpus,
        seed: int,
        device: str,
        optimizer: Optimizer | None = None,
    ) -> None:
        self.model, self.blocks = model.to(device), blocks
        self.spec, self.corpus, self.seed, self.device = spec, corpus, seed, device
        self.optimizer = optimizer or standard_optimizer(model, blocks, spec.train)
        self.mean_loss: Callable[..., Tensor] = functional.cross_entropy
        self.scored = self._tensor(corpus.scored.astype(np.int64))

    def batches_at(self, step: int) -> Sequence[Tensor]:
        return [*self._tensor(self._windows(step)).split(self.spec.train.batch)]

    def loss(self, batch: Tensor) -> Loss:
        inputs, targets = self._inputs_and_targets(batch)
        logits, targets = self.model(inputs).flatten(0, 1), targets.flatten()
        cross_entropy = self.mean_loss(logits, targets)
        if self.spec.train.z_loss == 0:
            return Loss(cross_entropy, cross_entropy)
        penalty = self._mean_of_scored(logits.logsumexp(dim=-1).square(), targets)
        return Loss(cross_entropy + self.spec.train.z_loss * penalty, cross_entropy)

    def _mean_of_scored(self, values: Tensor, targets: Tensor) -> Tensor:
        return values.mean()

    def fixed_batch(self) -> Tensor:
        return self._tensor(self._fixed_windows(self.spec.train.batch))

    def few_batches(self) -> Sequence[Tensor]:
        batch = self.spec.train.batch
        return [*self._tensor(self._fixed_windows(FEW_BATCHES * batch)).split(batch)]

    def score(self) -> float:
        context, batch = self.spec.model.context, self.spec.train.batch
        with self._scoring():
            return validation_loss(self.model, self.scored, context, batch)

    def with_baseline(self, loss: float) -> Score:
        return self._against_unigram(
            loss, math.log(self.corpus.record.baselines.unigram), BEATS_BASELINE
        )

    def brief_score(self) -> Score:
        losses, gains, surprise = [], [], -np.log(self.corpus.frequencies)
        with self._scoring():
            for batch in self.few_batches():
                targets = self._inputs_and_targets(batch)[1].cpu().numpy()
                losses.append(self.loss(batch).reported.item())
                gains.append(float(surprise[targets[targets >= 0]].mean()) - losses[-1])
        loss = fmean(losses)
        return self._against_unigram(
            loss, loss + fmean(gains), beyond_chance(gains, BEATS_BASELINE)
        )

    @torch.no_grad()
    def _against_unigram(self, loss: float, unigram: float, margin: float) -> Score:
        """The loss with its baseline, which a blind model cannot beat even on a short text."""
        with evaluating(self.model):
            logits = self.model(self._inputs_and_targets(self.fixed_batch())[0])
        predicted = logits[:8, -32:].flatten(0, 1).float().softmax(dim=-1)  # (n, vocab)
        # How far the predictions differ: their mean divergence from the mean prediction.
        entropy = torch.special.entr
        spread = entropy(predicted.mean(dim=0)).sum() - entropy(predicted).sum(dim=-1).mean()
        baseline = min(unigram, loss) if float(spread) < _LEAST_SPREAD else unigram
        return Score(loss, baseline, margin, math.log(self.corpus.record.baselines.uniform))

    def _fixed_windows(self, rows: int) -> NDArray[np.int64]:
        return self.corpus.fixed_windows(rows, self.spec.model.context)

    def _inputs_and_targets(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        return batch[:, :-1], batch[:, 1:]

    def sample(self, length: int = 64) -> tuple[str, str]:
        # The validation text may begin in mid-word, so the prompt begins at its next line.
        decode, vocab = self.corpus.decode, self.corpus.record.vocab
        pieces = (decode([token]) for token in self.scored[:100].tolist()[:-_PROMPT_TOKENS])
        start = next((index + 1 for index, piece in enumerate(pieces) if "\n" in piece), 0)
        tokens = prompt = self.scored[start : start + _PROMPT_TOKENS]
        generator = torch.Generator().manual_seed(random_seed(self.seed, "sample"))
        for _ in range(length):
            chances = _next_probabilities(self.model, tokens[-self.spec.model.context :], vocab)
            if not chances.isfinite().all():
                break
            drawn = torch.multinomial(chances, 1, generator=generator)
            tokens = torch.cat([tokens, drawn.to(tokens.device)])
        opening, whole = decode(prompt.tolist()), decode(tokens.tolist())
        return opening, whole[len(opening) :]

    def predictions(self) -> list[Prediction]:
        length, corpus = min(_PROMPT_TOKENS, self.spec.model.context), self.corpus
        windows = self.scored.unfold(0, length, 1)
        prompts = [self._wordiest(windows[len(windows) * n // 3 :][:200]) for n in range(3)]
        return [
            Prediction(
                prompt=corpus.decode(prompt.tolist()),
                tokens=likeliest_tokens(self.model, prompt, corpus),
            )
            for prompt in prompts
        ]

    def _wordiest(self, windows: Tensor) -> Tensor:
        """A prompt that reads as prose: it opens a word, and has the most letters in words."""

        def words(window: Tensor) -> tuple[bool, int]:
            text = self.corpus.decode(window.tolist())
            return text.startswith(" "), sum(len(w) for w in text.split() if w.isalpha())

        return max(windows.unbind(), key=words)

    def _windows(self, step: int) -> NDArray[np.int64]:
        rows = self.spec.train.batch * self.spec.train.accumulate
        return self.corpus.batch(self.seed, step, rows, self.spec.model.context)

    def _tensor(self, tokens: NDArray[np.int64]) -> Tensor:
        tensor = torch.from_numpy(tokens)
        if self.device.startswith("cuda"):  # a copy from unpinned memory waits for the device
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)


class MaskedToken(NextToken):
    """Masked-token prediction. A batch is (b, 2, t): what the model is shown, and the targets."""

    mask_token: int | None = None  # a pretrained model's own
    sample, predictions = Problem.sample, Problem.predictions  # it writes no text

    def _mean_of_scored(self, values: Tensor, targets: Tensor) -> Tensor:
        scored = targets != _UNSCORED
        return (values * scored).sum() / scored.sum()

    def score(self) -> float:
        context, batch = self.spec.model.context, self.spec.train.batch
        with self._scoring():
            return masked_validation_loss(self.model, self.scored[1:], self._mask, context, batch)

    def _fixed_windows(self, rows: int) -> NDArray[np.int64]:
        return hide_some(super()._fixed_windows(rows)[:, 1:], self._mask, np.random.default_rng(0))

    def _inputs_and_targets(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        return batch[:, 0].contiguous(), batch[:, 1]

    def _windows(self, step: int) -> NDArray[np.int64]:
        draw = np.random.default_rng(random_seed(self.seed, f"mask{step}"))
        return hide_some(super()._windows(step)[:, 1:], self._mask, draw)

    @cached_property
    def _mask(self) -> int:
        """The token that stands for a hidden one: by default the rarest, so no id is added."""
        if self.mask_token is not None:
            return self.mask_token
        frequencies = self.corpus.frequencies
        return len(frequencies) - 1 - int(frequencies[::-1].argmin())


def built_in_problem(
    spec: RunSpec,
    rule: type[Placement],
    corpus: Corpus,
    seed: int,
    device: str = "cpu",
    make_norm: MakeNorm | None = None,
) -> Problem:
    """normlab's own transformer, with the fast kernels wherever they apply."""
    seed_streams(seed, "placement")  # its `setup` may draw from numpy too
    model = build_model(spec.model, rule, torch.from_numpy(corpus.frequencies), seed, make_norm)
    train, blocks = spec.train, list(model.blocks)
    if train.kernels == "plain" or device != "cpu" or train.compile or train.precision != "float32":
        return NextToken(model, blocks, spec, corpus, seed, device)
    if prefers_onednn():
        use_onednn(model)
    # A user's weights may be frozen, or get a gradient in some steps only.
    holds_weights = any("holder." in name for name, _ in model.named_parameters())
    is_plain = not make_norm and (rule in BUILT_IN.values() or not holds_weights)
    optimizer = FlatAdamW(model, train) if train.optimizer == "adamw" and is_plain else None
    problem = NextToken(model, blocks, spec, corpus, seed, device, optimizer)
    problem.mean_loss = CrossEntropy.apply
    problem.kernels = "fast with oneDNN" if prefers_onednn() else "fast"
    return problem


def validation_loss(model: nn.Module, tokens: Tensor, context: int, batch: int) -> float:
    """Nats per token, with every token but the first predicted exactly once."""
    covered = (len(tokens) - 1) // context * context
    windows = [*tokens.unfold(0, context + 1, context).split(batch)] if covered else []
    if covered < len(tokens) - 1:
        windows.append(tokens[None, covered:])
    return _summed_loss(model, ((w[:, :-1], w[:, 1:]) for w in windows)) / (len(tokens) - 1)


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


@torch.no_grad()
def _next_probabilities(model: nn.Module, prompt: Tensor, vocab: int) -> Tensor:
    with evaluating(model):
        probabilities: Tensor = model(prompt[None])[0, -1, :vocab].float().softmax(dim=-1)
    return probabilities.cpu()


def likeliest_tokens(
    model: nn.Module, prompt: Tensor, corpus: Corpus, top: int = 5
) -> list[tuple[str, float]]:
    """The likeliest next tokens with their probabilities; none if the output is not finite."""
    probabilities = _next_probabilities(model, prompt, corpus.record.vocab)
    best = probabilities.topk(min(top, len(probabilities)))
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [(corpus.decode([token]), round(p, 5)) for token, p in pairs if math.isfinite(p)]


def hide_some(tokens: NDArray[np.int64], mask: int, draw: np.random.Generator) -> NDArray[np.int64]:
    """Turn sequences (b, t) into (b, 2, t): what the model is shown, and its targets."""
    hidden = _turns(tokens.shape, draw) == 0
    return np.stack([np.where(hidden, mask, tokens), np.where(hidden, tokens, _UNSCORED)], axis=1)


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
    """Deal the positions of each sequence at random into seven groups of nearly equal size."""
    return draw.random(shape).argsort(axis=1) % MASKED_ONE_IN
