"""Data that comes as token ids: a .npy file, or the .bin files of nanoGPT and llm.c."""

import hashlib
import struct
from pathlib import Path
from typing import Any

import numpy as np

from normlab.core.errors import InputError
from normlab.core.store.tokens import Tokens
from normlab.train.data.decoding import open_bytes
from normlab.train.data.statistics import chunks

LARGEST_VOCAB = 1_000_000
# llm.c's header is 256 int32: one of these numbers, a version and the count of tokens.
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_HEADER = 1024  # bytes


def is_tokenized(path: Path) -> bool:
    if path.is_dir():
        return (path / "train.bin").is_file()
    is_named_so = path.suffix.lower() == ".npy" or path.name in ("train.bin", "val.bin")
    return is_named_so or (path.suffix.lower() == ".bin" and _llm_c_header(path) is not None)


def open_tokens(path: Path) -> Tokens:
    """The ids as one sequence, mapped rather than loaded."""
    try:
        if path.stat().st_size == 0:
            raise InputError(f"{path} is empty. Pass a file with token ids.")
        tokens = _open_npy(path) if path.suffix.lower() == ".npy" else _open_bin(path)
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


def tokens_sha256(tokens: Tokens) -> str:
    """The same for the same ids, whatever their integer type."""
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
    """The type of the ids, and their count."""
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
