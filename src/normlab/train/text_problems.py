"""A model that learns from a corpus: normlab's own transformer, or a user's."""

import math
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from normlab.core.records import Prediction
from normlab.core.spec import RunSpec
from normlab.model.fast import CrossEntropy, prefers_onednn, use_onednn
from normlab.model.init import build_model, random_seed
from normlab.model.layers import MakeNorm
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.placements.rules import Placement
from normlab.probe.judging.thresholds import BEATS_BASELINE
from normlab.probe.judging.trial import Score, beyond_chance
from normlab.train.data.corpus import Corpus
from normlab.train.language import (
    continue_text,
    hide_some,
    likeliest_tokens,
    masked_loss,
    masked_validation_loss,
    next_token_loss,
    prediction_spread,
    validation_loss,
)
from normlab.train.loop import Loss
from normlab.train.optimizer import FlatAdamW, Optimizer, standard_optimizer
from normlab.train.problem import FEW_BATCHES, Problem
from normlab.train.seeding import seed_streams

_PROMPT_TOKENS = 8
_SAMPLE_TOKENS = 64
_LEAST_SPREAD = 0.01  # nats; predictions this alike cannot gain the margin from the input


class NextToken(Problem):
    """For a model that maps token ids (b, t) to logits (b, t, vocab)."""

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
        self.scored = self._tensor(corpus.scored.astype(np.int64))

    def batches_at(self, step: int) -> Sequence[Tensor]:
        return [*self._tensor(self._windows(step)).split(self.spec.train.batch)]

    def loss(self, batch: Tensor) -> Loss:
        return next_token_loss(self.model, batch, self.spec.train.z_loss)

    def probe_batch(self) -> Tensor:
        return self._tensor(self._probe(self.spec.train.batch))

    def few_batches(self) -> Sequence[Tensor]:
        batch = self.spec.train.batch
        return [*self._tensor(self._probe(FEW_BATCHES * batch)).split(batch)]

    def score(self) -> float:
        context, batch = self.spec.model.context, self.spec.train.batch
        with self._scoring():
            return validation_loss(self.model, self.scored, context, batch)

    def with_baseline(self, loss: float) -> Score:
        return self._beside(loss, math.log(self.corpus.record.baselines.unigram), BEATS_BASELINE)

    def brief_score(self) -> Score:
        losses, gains, surprise = [], [], -np.log(self.corpus.frequencies)
        with self._scoring():
            for batch in self.few_batches():
                targets = self._inputs_and_targets(batch)[1].cpu().numpy()
                losses.append(self.loss(batch).reported.item())
                gains.append(float(surprise[targets[targets >= 0]].mean()) - losses[-1])
        loss = fmean(losses)
        return self._beside(loss, loss + fmean(gains), beyond_chance(gains, BEATS_BASELINE))

    def _beside(self, loss: float, unigram: float, margin: float) -> Score:
        """With a large vocabulary and little text, a blind model may beat the smoothed unigram."""
        inputs = self._inputs_and_targets(self.probe_batch())[0]
        is_constant = prediction_spread(self.model, inputs) < _LEAST_SPREAD
        baseline = min(unigram, loss) if is_constant else unigram
        return Score(loss, baseline, margin, math.log(self.corpus.record.baselines.uniform))

    def _probe(self, rows: int) -> NDArray[np.int64]:
        return self.corpus.probe(rows, self.spec.model.context)

    def _inputs_and_targets(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        return batch[:, :-1], batch[:, 1:]

    def sample(self) -> tuple[str, str]:
        # The validation text may begin in mid-word, so the prompt begins at its next line.
        decode, vocab = self.corpus.decode, self.corpus.record.vocab
        pieces = (decode([token]) for token in self.scored[:100].tolist()[:-_PROMPT_TOKENS])
        start = next((index + 1 for index, piece in enumerate(pieces) if "\n" in piece), 0)
        prompt = self.scored[start : start + _PROMPT_TOKENS]
        generator = torch.Generator().manual_seed(random_seed(self.seed, "sample"))
        context = self.spec.model.context
        drawn = continue_text(self.model, prompt, _SAMPLE_TOKENS, context, vocab, generator)
        opening, whole = decode(prompt.tolist()), decode(prompt.tolist() + drawn)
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
    """A batch is (b, 2, t): what the model is shown, and the targets."""

    mask_token: int | None = None  # a pretrained model's own

    def loss(self, batch: Tensor) -> Loss:
        return masked_loss(self.model, batch, self.spec.train.z_loss)

    def score(self) -> float:
        context, batch = self.spec.model.context, self.spec.train.batch
        with self._scoring():
            return masked_validation_loss(self.model, self.scored[1:], self._mask, context, batch)

    def sample(self) -> tuple[str, str]:
        return "", ""

    def predictions(self) -> list[Prediction]:
        return []

    def _probe(self, rows: int) -> NDArray[np.int64]:
        return hide_some(super()._probe(rows)[:, 1:], self._mask, np.random.default_rng(0))

    def _inputs_and_targets(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        return batch[:, 0].contiguous(), batch[:, 1]

    def _windows(self, step: int) -> NDArray[np.int64]:
        draw = np.random.default_rng(random_seed(self.seed, f"mask{step}"))
        return hide_some(super()._windows(step)[:, 1:], self._mask, draw)

    @cached_property
    def _mask(self) -> int:
        """By default the rarest token stands for a hidden one, so the model needs no spare id."""
        if self.mask_token is not None:
            return self.mask_token
        frequencies = self.corpus.frequencies
        return len(frequencies) - 1 - int(frequencies[::-1].argmin())


class _FastNextToken(NextToken):
    def loss(self, batch: Tensor) -> Loss:
        return next_token_loss(self.model, batch, self.spec.train.z_loss, CrossEntropy.apply)


def built_in_problem(
    spec: RunSpec,
    rule: type[Placement],
    corpus: Corpus,
    seed: int,
    device: str = "cpu",
    make_norm: MakeNorm | None = None,
) -> Problem:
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
    problem = _FastNextToken(model, blocks, spec, corpus, seed, device, optimizer)
    problem.kernels = "fast with oneDNN" if prefers_onednn() else "fast"
    return problem
