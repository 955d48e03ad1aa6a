"""Turns data settings into a stored corpus, tokenizing only what the store lacks.

The data may also come as token ids: a .npy file, or the .bin files of nanoGPT and llm.c.
"""

import contextlib
import hashlib
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from normlab.core.errors import DamagedFileError, InputError
from normlab.core.records import DataRecord
from normlab.core.spec import DataSpec
from normlab.core.store.files import digest
from normlab.core.store.tokens import Tokens, map_tokens, write_tokens
from normlab.train.data.corpus import (
    StoredCorpus,
    baselines,
    chunks,
    repeated_rows,
    repeated_share,
    scored_part,
)
from normlab.train.data.decoding import open_bytes
from normlab.train.data.reading import CORPORA, locate, read_text
from normlab.train.data.tokenizing import Codec, Span, load_codec, new_spool, train_bpe
from normlab.version import NUMERICS

_REPEATED_PASSAGE = 100  # bytes; shorter passages repeat by chance and by idiom
_REPEATS_WORTH_A_WARNING = 0.05
LARGEST_VOCAB = 1_000_000
# llm.c's header is 256 int32: one of these numbers, a version and the count of tokens.
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_HEADER = 1024  # bytes


@dataclass(frozen=True)
class _Splits:
    """Text or token ids, split before any tokenizer has seen them."""

    train: Span | Tokens
    validation: Span | Tokens
    sha256: str
    validation_sha256: str | None = None


def prepare(
    spec: DataSpec,
    context: int,
    folder: Path,
    note: Callable[[str], None],
    on_damage: Callable[[str], None],
) -> DataRecord:
    """Store the corpus in `folder`, and make sure that it has room for sequences of `context`."""
    notes: list[str] = []
    codec = None if spec.tokenizer == "bpe" else load_codec(spec.tokenizer)
    with _read(spec, notes) as splits:
        sample = splits.train.sample(100_000) if isinstance(splits.train, Span) else ()
        if codec and not all(map(codec.keeps, sample)):
            notes.append(
                f"The tokenizer {spec.tokenizer} does not keep all of the text (case, spacing or "
                "unknown characters), so its bits per byte are lower than a lossless tokenizer's "
                "would be."
            )
        for message in notes:
            note(message)
        recipe = [splits.sha256, splits.validation_sha256, spec.eval_tokens, NUMERICS]
        recipe.append(codec.definition if codec else spec.vocab)
        stored = StoredCorpus(folder, digest(recipe)[:20])
        try:
            record = stored.verified_record()
        except DamagedFileError as error:
            on_damage(f"{error}, so the text is tokenized again.")
            record = None
        record = record or _tokenize(spec, splits, codec, stored, context)
    _require_tokens(spec, record.train_tokens, record.scored_tokens, context)
    if record.repeated_share >= _REPEATS_WORTH_A_WARNING:
        note(
            f"Warning: {record.repeated_share:.0%} of the validation text repeats training text, "
            "so the perplexities reward memorizing. Remove the duplicates, or set data.validation."
        )
    return record


@contextlib.contextmanager
def _read(spec: DataSpec, notes: list[str]) -> Iterator[_Splits]:
    kinds = {_holds_tokens(source) for source in (spec.source, spec.validation or spec.source)}
    if len(kinds) > 1:
        raise InputError("data.source and data.validation must both be text, or both token ids.")
    if True in kinds:
        yield _read_tokens(spec)
        return
    with new_spool() as text, new_spool() as held_out:
        read_text(spec.source, spec, text, notes)
        if spec.validation:
            read_text(spec.validation, spec, held_out, notes)
            spans = Span(text, 0, text.size), Span(held_out, 0, held_out.size)
            yield _Splits(*spans, text.sha256(), held_out.sha256())
        else:
            cut = text.character_start(text.size * 9 // 10)
            yield _Splits(Span(text, 0, cut), Span(text, cut, text.size), text.sha256())


def _holds_tokens(source: str) -> bool:
    if source in CORPORA:
        return False
    if (path := locate(source)).is_dir():
        return (path / "train.bin").is_file()
    is_named_so = path.suffix.lower() == ".npy" or path.name in ("train.bin", "val.bin")
    return is_named_so or (path.suffix.lower() == ".bin" and _llm_c_header(path) is not None)


def _read_tokens(spec: DataSpec) -> _Splits:
    source = locate(spec.source)
    tokens = _open_tokens(source / "train.bin" if source.is_dir() else source)
    if not spec.validation and not source.is_dir():
        cut = len(tokens) * 9 // 10
        return _Splits(tokens[:cut], tokens[cut:], _tokens_sha256(tokens))
    other = locate(spec.validation or spec.source)
    held_out = _open_tokens(other / "val.bin" if other.is_dir() else other)
    return _Splits(tokens, held_out, _tokens_sha256(tokens), _tokens_sha256(held_out))


def _tokenize(
    spec: DataSpec, splits: _Splits, codec: Codec | None, stored: StoredCorpus, context: int
) -> DataRecord:
    parts: dict[str, Any] = {"train": splits.train, "validation": splits.validation}
    if is_text := isinstance(splits.train, Span):
        codec = codec or train_bpe(parts["train"], spec.vocab)
        vocab = codec.vocab
        ids = {name: codec.encode(part.pieces()) for name, part in parts.items()}
    else:
        needed = max(int(part.max(initial=0)) for part in parts.values()) + 1
        vocab = codec.vocab if codec else needed
        ids = {name: chunks(part) for name, part in parts.items()}
        if needed > vocab:
            raise InputError(
                f"{spec.source} has token ids up to {needed - 1:,}, but data.tokenizer has only "
                f"{vocab:,} tokens. Name the tokenizer that made them, or none."
            )
    write_tokens(stored.tokens_path, ids, vocab)
    tokens = map_tokens(stored.tokens_path)
    train, validation = tokens["train"], tokens["validation"]
    scored = scored_part(validation, spec.eval_tokens)
    _require_tokens(spec, len(train), len(scored), context)
    bytes_per_token = len(splits.validation) / len(validation) if is_text else None
    window = max(16, round(_REPEATED_PASSAGE / (bytes_per_token or 2)))
    repeated = repeated_share(train, scored, window)
    if is_text:
        repeated = max(repeated, repeated_rows(*(part.lines() for part in parts.values())))
    record = DataRecord(
        id=stored.id,
        sha256=splits.sha256,
        validation_sha256=splits.validation_sha256,
        tokenizer_sha256=hashlib.sha256(codec.definition.encode()).hexdigest() if codec else None,
        vocab=vocab,
        train_tokens=len(train),
        validation_tokens=len(validation),
        scored_tokens=len(scored),
        bytes_per_token=bytes_per_token,
        repeated_share=repeated,
        baselines=baselines(train, scored, vocab),
    )
    stored.seal(record, codec, spec.eval_tokens)
    return record


def _require_tokens(spec: DataSpec, train: int, scored: int, context: int) -> None:
    if min(train, scored) > context:
        return
    capped = train > context and scored > spec.eval_tokens - 32
    remedy = "Raise data.eval_tokens" if capped else "Give more text"
    source = f"{spec.source} with {spec.validation}" if spec.validation else spec.source
    raise InputError(
        f"{source} is too short: it gives {train:,} training and {scored:,} validation tokens, "
        f"and model.context = {context} needs {context + 1:,} of each. {remedy}, or lower "
        "model.context."
    )


def _open_tokens(path: Path) -> Tokens:
    """The ids as one sequence, mapped rather than loaded."""
    try:
        open_ids = _open_npy if path.suffix.lower() == ".npy" else _open_bin
        tokens = open_ids(path) if path.stat().st_size else np.empty(0, int)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if tokens.size == 0:
        raise InputError(f"{path} is empty. Pass a file with token ids.")
    if tokens.min() < 0 or tokens.max() >= LARGEST_VOCAB:
        raise InputError(
            f"{path} has token ids from {tokens.min():,} to {tokens.max():,}. "
            f"They must lie from 0 to {LARGEST_VOCAB - 1:,}."
        )
    return tokens


def _tokens_sha256(tokens: Tokens) -> str:
    """A hash of the ids that does not depend on their integer type."""
    checksum = hashlib.sha256()
    for chunk in chunks(tokens):
        checksum.update(chunk.astype("<u4").tobytes())
    return checksum.hexdigest()


def _open_npy(path: Path) -> Tokens:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is truncated, or is no .npy array of ids: {error}") from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise InputError(
            f"{path} holds {array.dtype} in the shape {array.shape}. Token ids are integers, in "
            "one sequence or in rows."
        )
    return np.asarray(array).reshape(-1)


def _llm_c_header(path: Path) -> tuple[np.dtype[Any], int] | None:
    """The type and the count of the ids, if the file has llm.c's header."""
    with open_bytes(path) as file:
        magic, _version, count = struct.unpack("<3i", file.read(12).ljust(12, b"\0"))
    return (np.dtype(_LLM_C_TYPES[magic]), count) if magic in _LLM_C_TYPES else None


def _open_bin(path: Path) -> Tokens:
    if header := _llm_c_header(path):
        kind, count = header
        if path.stat().st_size != _LLM_C_HEADER + count * kind.itemsize:
            raise InputError(f"{path} is truncated or damaged: its header counts {count:,} ids.")
        return np.asarray(np.memmap(path, dtype=kind, mode="r"))[_LLM_C_HEADER // kind.itemsize :]
    if path.stat().st_size % 2:
        raise InputError(f"{path} is truncated: it ends in the middle of a 16-bit token id.")
    tokens = np.asarray(np.memmap(path, dtype="<u2", mode="r"))
    low_halves, high_halves = tokens[:100_000:2], tokens[1:100_000:2]
    if len(high_halves) > 16 and high_halves.max() < 16 <= np.median(low_halves):
        raise InputError(
            f"{path} seems to hold ids of 32 bits or more, and nanoGPT's have 16. Save them as "
            "a .npy file, which states its type."
        )
    return tokens
