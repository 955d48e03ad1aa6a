"""A cleaned text held on disk, so that memory does not grow with its size."""

import contextlib
import hashlib
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedRandom

from normlab.core.store.files import writing

_PIECE = 1 << 14
# GPT-2's word splitter always cuts here too, so tokenizing piece by piece changes no token.
_LAST_WORD_END = re.compile(rb".*\S(?=[ \n])", re.DOTALL)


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
        """A line that is longer than a piece comes in parts."""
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
