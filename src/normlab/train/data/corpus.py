"""A corpus ready to train on, and its place in the store."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from normlab.core.errors import DamagedFileError
from normlab.core.records import DataRecord
from normlab.core.store.files import file_digest, read_document, write_document
from normlab.core.store.tokens import Tokens, map_tokens
from normlab.train.data import statistics
from normlab.train.data.tokenizing import Codec


@dataclass(frozen=True)
class Corpus:
    record: DataRecord
    train: Tokens
    scored: Tokens
    codec: Codec | None

    @cached_property
    def frequencies(self) -> NDArray[np.float64]:
        return statistics.unigram(statistics.token_counts(self.train, self.record.vocab))

    def batch(self, seed: int, step: int, rows: int, context: int) -> NDArray[np.int64]:
        """Training windows (rows, context + 1) that depend on nothing but the seed and the step."""
        windows = sliding_window_view(self.train, context + 1)
        starts = np.random.default_rng([seed, step]).integers(len(windows), size=rows)
        return windows[starts].astype(np.int64)

    def probe(self, rows: int, context: int) -> NDArray[np.int64]:
        """Fixed validation windows, on which every run is measured."""
        windows = sliding_window_view(self.scored, context + 1)
        return windows[np.linspace(0, len(windows) - 1, rows).astype(np.int64)].astype(np.int64)

    def decode(self, tokens: list[int]) -> str:
        return self.codec.decode(tokens) if self.codec else "".join(f"{t} " for t in tokens)


@dataclass(frozen=True)
class StoredCorpus:
    folder: Path
    id: str

    @property
    def tokens_path(self) -> Path:
        return self.folder / f"{self.id}.safetensors"

    @property
    def files(self) -> list[Path]:
        return [self.tokens_path, self._document_path]

    @property
    def _document_path(self) -> Path:
        return self.folder / f"{self.id}.json"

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
            scored=statistics.scored_part(splits["validation"], content["cap"]),
            codec=Codec(content["tokenizer"]) if content["tokenizer"] else None,
        )
