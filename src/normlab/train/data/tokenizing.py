"""A cleaned text, held on disk so that memory does not grow with it, and its tokenizers.

A tokenizer is one trained here, raw bytes, or someone else's.
"""

import contextlib
import difflib
import hashlib
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from normlab.core.errors import GATED, InputError, is_gated
from normlab.core.paths import user_path
from normlab.core.store.files import writing
from normlab.core.store.tokens import Tokens
from normlab.train.data.decoding import identify

_PIECE = 1 << 14
# GPT-2's word splitter always cuts here too, so tokenizing piece by piece changes no token.
_LAST_WORD_END = re.compile(rb".*\S(?=[ \n])", re.DOTALL)
BYTES = "bytes"
_TRAINING_SAMPLE = 4_000_000  # bytes
_PIECES_AT_ONCE = 64


class Spool:
    """UTF-8 text in a temporary file that vanishes even if the process is killed."""

    def __init__(self, file: BufferedRandom) -> None:
        self._file = file
        self.size = 0

    def write(self, text: str) -> None:
        with writing(f"a working copy of the text in {tempfile.gettempdir()}"):
            self._file.seek(self.size)
            self.size += self._file.write(text.encode())
            self._file.flush()

    def truncate(self, size: int) -> None:
        self.size = self._file.truncate(size)

    def read(self, start: int, length: int) -> bytes:
        self._file.seek(start)
        return self._file.read(length)

    def sha256(self) -> str:
        self._file.seek(0)
        return hashlib.file_digest(self._file, "sha256").hexdigest()

    def character_start(self, offset: int) -> int:
        while 0 < offset < self.size and self.read(offset, 1)[0] & 0xC0 == 0x80:
            offset -= 1
        return offset


@contextlib.contextmanager
def new_spool() -> Iterator[Spool]:
    with writing("a temporary file"):
        file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield Spool(file)
    finally:
        with contextlib.suppress(OSError):  # a full disk was reported by the write that met it
            file.close()


@dataclass(frozen=True)
class Span:
    """A part of a spooled text, in bytes."""

    spool: Spool
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.start

    def pieces(self) -> Iterator[str]:
        """The text in short pieces that end where a word does, if there is one."""
        position = self.start
        while position < self.end:
            stop = self.spool.character_start(min(position + _PIECE, self.end))
            piece = self.spool.read(position, stop - position)
            if stop < self.end and (words := _LAST_WORD_END.match(piece)):
                piece = words[0]
            position += len(piece)
            yield piece.decode()

    def lines(self) -> Iterator[str]:
        """The text line by line. A line that is longer than a piece comes in parts."""
        held = ""
        for piece in self.pieces():
            *whole, held = (held + piece).split("\n") if "\n" in piece else (held, piece)
            yield from whole
        yield held

    def sample(self, limit: int) -> Iterator[str]:
        """The whole text, or pieces of about `limit` bytes in all, spread evenly through it."""
        passed = taken = 0
        for piece in self.pieces():
            size = len(piece.encode())
            if taken * len(self) <= passed * limit:
                taken += size
                yield piece
            passed += size


class Codec:
    """A tokenizer rebuilt from its definition: the word "bytes", or a tokenizer.json's text."""

    def __init__(self, definition: str) -> None:
        self.definition = definition
        self._tokenizer = None if definition == BYTES else Tokenizer.from_str(definition)

    @property
    def vocab(self) -> int:
        if self._tokenizer is None:
            return 256
        return int(max(self._tokenizer.get_vocab().values())) + 1

    def encode(self, pieces: Iterable[str]) -> Iterator[Tokens]:
        remaining = iter(pieces)
        while batch := list(itertools.islice(remaining, _PIECES_AT_ONCE)):
            if self._tokenizer is None:
                yield np.frombuffer("".join(batch).encode(), dtype=np.uint8)
                continue
            try:
                encodings = self._tokenizer.encode_batch_fast(batch, add_special_tokens=False)
            except Exception as error:  # the library raises nothing more specific
                raise InputError(f"data.tokenizer cannot encode this text: {error}") from error
            yield np.concatenate([np.array(each.ids, dtype=np.uint32) for each in encodings])

    def decode(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return bytes(tokens).decode(errors="replace")
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def keeps(self, text: str) -> bool:
        """Whether the text survives being encoded and decoded."""
        return self.decode(next(self.encode([text])).tolist()).strip() == text.strip()


def train_bpe(text: Span, vocab: int) -> Codec:
    """Byte-level BPE. The full alphabet lets it encode characters that it never saw."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(list(text.sample(_TRAINING_SAMPLE)), trainer)
    return Codec(tokenizer.to_str())


def load_codec(name: str) -> Codec:
    """Raw bytes, a tokenizer.json or its folder, or a tokenizer from the Hugging Face hub."""
    if name == BYTES:
        return Codec(BYTES)
    path = user_path(name)
    is_local = path.exists() or path.suffix == ".json" or name.startswith((".", "/", "~"))
    tokenizer = _from_file(path) if is_local else _from_hub(name)
    # Published tokenizers often cut or pad to a fixed length, which would drop most of the text.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if not tokenizer.get_vocab_size():
        raise InputError(f"data.tokenizer: {name} has an empty vocabulary. Train it first.")
    return Codec(tokenizer.to_str())


def _from_file(path: Path) -> Tokenizer:
    path = path / "tokenizer.json" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"data.tokenizer: {path} does not exist. Check the path.")
    with identify(path).open() as file:
        definition = file.read()
    try:
        return Tokenizer.from_str(definition)
    except Exception as error:
        raise InputError(f"data.tokenizer: {path} is not a tokenizer.json: {error}") from error


def _from_hub(name: str) -> Tokenizer:
    if near := difflib.get_close_matches(name.lower(), ["bpe", BYTES], n=1, cutoff=0.65):
        raise InputError(f"data.tokenizer: there is no tokenizer {name!r}. Did you mean {near[0]}?")
    try:
        return Tokenizer.from_pretrained(name)
    except Exception as error:
        if is_gated(error):
            raise InputError(f"data.tokenizer: {name} {GATED}") from error
        raise InputError(
            f"data.tokenizer: cannot get {name!r} from Hugging Face ({type(error).__name__}). "
            "Check the name and the network, or use bpe, bytes or the path of a tokenizer.json."
        ) from error
