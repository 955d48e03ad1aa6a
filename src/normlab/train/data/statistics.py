"""What counting alone tells of a token sequence. Memory is bounded, whatever its length."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from normlab.core.records import Baselines
from normlab.core.store.tokens import Tokens

_CHUNK = 1 << 21
_BIGRAM_PRIOR = 20  # counts, spread like the unigram
_PASSAGES = 32
_SHORTEST_ROW, _MOST_ROWS = 30, 100_000  # characters; shorter lines repeat by idiom


def chunks(tokens: Tokens, overlap: int = 0) -> Iterator[NDArray[np.int64]]:
    for start in range(0, len(tokens) - overlap, _CHUNK):
        yield tokens[start : start + _CHUNK + overlap].astype(np.int64)


def scored_part(validation: Tokens, cap: int) -> Tokens:
    """The validation tokens, or passages spread evenly through them if they exceed the cap."""
    if len(validation) <= cap:
        return validation
    count = min(_PASSAGES, max(1, cap // 1024))
    length = cap // count
    starts = np.linspace(0, len(validation) - length, count).astype(np.int64)
    return np.concatenate([validation[start : start + length] for start in starts])


def token_counts(tokens: Tokens, vocab: int) -> NDArray[np.int64]:
    counts = np.zeros(vocab, dtype=np.int64)
    for chunk in chunks(tokens):
        counts += np.bincount(chunk, minlength=vocab)
    return counts


def unigram(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    smoothed = counts.astype(np.float64) + 0.5
    return smoothed / float(smoothed.sum())


def baselines(train: Tokens, scored: Tokens, vocab: int) -> Baselines:
    """Perplexities on the same targets as a model's: every scored token but the first."""
    counts = token_counts(train, vocab)
    previous, target = scored[:-1].astype(np.int64), scored[1:].astype(np.int64)
    by_frequency = unigram(counts)[target]

    pairs, pair_of_target = np.unique(previous * vocab + target, return_inverse=True)
    pair_counts = np.zeros(len(pairs), dtype=np.int64)
    for chunk in chunks(train, overlap=1):
        seen, times = np.unique(chunk[:-1] * vocab + chunk[1:], return_counts=True)
        _, wanted, found = np.intersect1d(pairs, seen, assume_unique=True, return_indices=True)
        pair_counts[wanted] += times[found]
    counts[train[-1]] -= 1  # the last token begins no pair
    by_pair = (pair_counts[pair_of_target] + _BIGRAM_PRIOR * by_frequency) / (
        counts[previous] + _BIGRAM_PRIOR
    )
    return Baselines(
        uniform=vocab,
        unigram=float(np.exp(-np.log(by_frequency).mean())),
        bigram=float(np.exp(-np.log(by_pair).mean())),
    )


def repeated_share(train: Tokens, scored: Tokens, window: int) -> float:
    """The share of scored tokens in passages of `window` tokens that the training text has too."""
    if min(len(train), len(scored)) < window:
        return 0.0
    weights = np.random.default_rng(0).integers(2**63, size=window)

    def fingerprints(tokens: NDArray[np.int64], stride: int) -> NDArray[np.int64]:
        hashed: NDArray[np.int64] = sliding_window_view(tokens, window)[::stride] @ weights
        return hashed

    wanted = fingerprints(scored.astype(np.int64), stride=1)
    repeated = np.zeros(len(wanted), dtype=bool)
    for chunk in chunks(train, overlap=window - 1):
        repeated |= np.isin(wanted, fingerprints(chunk, stride=max(1, window // 4)))
    return float((np.convolve(repeated, np.ones(window)) > 0).mean())


def repeated_rows(train: Iterable[str], validation: Iterable[str]) -> float:
    """The share of the validation text in lines that training has too, in whatever order."""
    sizes: Counter[int] = Counter()
    total = 0
    for line in map(str.strip, itertools.islice(validation, _MOST_ROWS)):
        total += len(line)
        sizes[hash(line)] += len(line) * (len(line) >= _SHORTEST_ROW)
    return sum(sizes.pop(hash(line.strip()), 0) for line in train) / max(1, total)
