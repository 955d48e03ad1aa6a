"""A corpus ready to train on, its place in the store, and what counting its tokens tells.

Memory is bounded, whatever its length.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from normlab.core.errors import DamagedFileError
from normlab.core.records import Baselines, DataRecord
from normlab.core.store.files import file_digest, read_document, write_document
from normlab.core.store.tokens import Tokens, map_tokens
from normlab.train.data.tokenizing import Codec

_CHUNK = 1 << 21
_BIGRAM_PRIOR = 20  # counts, spread like the unigram
_PASSAGES = 32
_SHORTEST_ROW, _MOST_ROWS = 30, 100_000  # characters; shorter lines repeat by idiom


@dataclass(frozen=True)
class Corpus:
    record: DataRecord
    train: Tokens
    scored: Tokens
    codec: Codec | None

    @cached_property
    def frequencies(self) -> NDArray[np.float64]:
        return unigram(token_counts(self.train, self.record.vocab))

    def batch(self, seed: int, step: int, rows: int, context: int) -> NDArray[np.int64]:
        """Training windows (rows, context + 1) that depend on nothing but the seed and the step."""
        windows = sliding_window_view(self.train, context + 1)
        starts = np.random.default_rng([seed, step]).integers(len(windows), size=rows)
        return windows[starts].astype(np.int64)

    def fixed_windows(self, rows: int, context: int) -> NDArray[np.int64]:
        """Fixed validation windows, on which every run is measured."""
        windows = sliding_window_view(self.scored, context + 1)
        return windows[np.linspace(0, len(windows) - 1, rows).astype(np.int64)].astype(np.int64)

    def decode(self, tokens: list[int]) -> str:
        return self.codec.decode(tokens) if self.codec else "".join(f"{t} " for t in tokens)


class StoredCorpus:
    """A corpus on disk: its tokens, and a document that describes them."""

    def __init__(self, folder: Path, id: str) -> None:
        self.id, self.tokens_path = id, folder / f"{id}.safetensors"
        self._document_path = folder / f"{id}.json"
        self.files = [self.tokens_path, self._document_path]

    def seal(self, record: DataRecord, codec: Codec | None, cap: int) -> None:
        """Describe the tokens that were just written. Until then they do not count as stored."""
        content = {
            "record": record.model_dump(mode="json"),
            "tokenizer": codec.definition if codec else None,
            "cap": cap,
            "tokens_sha256": file_digest(self.tokens_path),
        }
        write_document(self._document_path, content)

    def verified_record(self) -> DataRecord | None:
        try:
            content = read_document(self._document_path)
            intact = file_digest(self.tokens_path) == content["tokens_sha256"]
        except FileNotFoundError:
            return None
        if not intact:
            raise DamagedFileError(f"{self.tokens_path} is damaged")
        return DataRecord.model_validate(content["record"])

    def open(self) -> Corpus:
        content, splits = read_document(self._document_path), map_tokens(self.tokens_path)
        return Corpus(
            record=DataRecord.model_validate(content["record"]),
            train=splits["train"],
            scored=scored_part(splits["validation"], content["cap"]),
            codec=Codec(content["tokenizer"]) if content["tokenizer"] else None,
        )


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
