"""From a file's bytes to clean text, however it was compressed, encoded and line-ended."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import chardet

from normlab.core.errors import InputError

_BLOCK = 1 << 20
_SAMPLE = 1 << 16
_SIGNATURE = 16  # bytes, which tell a binary format
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


class NoTextError(InputError):
    """A file that holds no text. In a folder it is skipped; on its own it is refused."""

    def __init__(self, path: Path, reason: str, remedy: str = "Pass a file with text.") -> None:
        super().__init__(f"{path} {reason}. {remedy}")
        self.reason = reason


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    guessed: bool = False

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        """The text without a byte-order mark, and with every line end as a line feed."""
        with open_bytes(self.path) as raw:
            try:
                text = io.TextIOWrapper(raw, encoding=self.encoding)
                if text.read(1) != "\ufeff":
                    text.seek(0)
                yield text
            except UnicodeError as error:
                raise _undecodable(self.path, self.encoding, error) from error


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """A file's bytes, decompressed if need be."""
    try:
        with path.open("rb") as file:
            start = file.read(10)
            file.seek(0)
            unpack = next(
                (f for magic, f in _COMPRESSIONS.items() if start.startswith(magic)), None
            )
            yield unpack(file) if unpack else file
    except EOFError as error:
        raise InputError(f"{path} is truncated: its compressed data ends early.") from error
    except (gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is damaged: it cannot be decompressed ({error}).") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def identify(path: Path, encoding: str = "") -> TextFile:
    """Find out how a file is encoded, and refuse one that is not text."""
    with open_bytes(path) as file:
        head = file.read(_SAMPLE)
    if not head:
        raise NoTextError(path, "is empty")
    is_marked, has_nul = head.startswith(_MARKS), b"\0" in head
    if encoding and not is_marked:
        return TextFile(path, encoding)
    accented = _accented_lines(path)
    # A few bad bytes in UTF-8 are damage, to be reported: no other encoding would read it right.
    if not (is_marked or has_nul or head.startswith(b"%PDF-")) and _bad_share(accented) <= 0.5:
        return TextFile(path, "utf-8")
    sample = head if is_marked or has_nul else head[:_SIGNATURE] + b"\n" + accented
    found = chardet.detect(sample, max_bytes=len(sample), prefer_superset=True, compat_names=False)
    if found["encoding"] is None:
        remedy = "Save its content as plain text. If it is text, set data.encoding."
        raise NoTextError(path, f"is binary ({found['mime_type']})", remedy)
    return TextFile(path, found["encoding"], guessed=not is_marked)


def accented_example(file: TextFile) -> str:
    """Some words around the first accent, from which a reader sees if a guess is wrong."""
    with file.open() as text:
        found = (re.search(r".{0,20}[^\x00-\x7f].{0,40}", line) for line in text)
        return next((match[0].strip() for match in found if match), "")


def is_utf8_read_otherwise(file: TextFile) -> bool:
    """Accented text in a legacy encoding is almost never valid UTF-8 by chance."""
    if codecs.lookup(file.encoding).name.startswith("utf"):
        return False
    return bool(accented := _accented_lines(file.path)) and _bad_share(accented) < 1e-3


def clean(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def clean_chunks(file: TextFile) -> Iterator[str]:
    """A whole file in cleaned pieces, never cut between a letter and its accent."""
    with file.open() as text:
        held = ""
        while block := text.read(_BLOCK):
            if "\0" in block:
                raise NoTextError(file.path, "is binary, or damaged: it has NUL bytes")
            held += block
            cut = next((i for i in range(len(held) - 1, 0, -1) if _starts_afresh(held[i])), 0)
            yield clean(held[:cut])
            held = held[cut:]
        yield clean(held)


def _starts_afresh(character: str) -> bool:
    is_hangul_part = "\u1100" <= character <= "\u11ff"
    return not is_hangul_part and not unicodedata.category(character).startswith("M")


def _accented_lines(path: Path) -> bytes:
    """The lines that tell encodings apart, which may be few and far into the file."""
    sample = b""
    with open_bytes(path) as file:
        while len(sample) < _SAMPLE and (block := file.read(_BLOCK)):
            sample += b"".join(line for line in block.splitlines(True) if not line.isascii())
    return sample


def _bad_share(sample: bytes) -> float:
    """Of the characters outside ASCII, the share that is not valid UTF-8."""
    outside = re.sub(r"[\x00-\x7f]", "", sample.decode(errors="surrogateescape"))
    return len(re.findall("[\udc80-\udcff]", outside)) / max(1, len(outside))


def _undecodable(path: Path, encoding: str, error: UnicodeError) -> InputError:
    reason = getattr(error, "reason", str(error))
    if reason in ("truncated data", "unexpected end of data", "incomplete multibyte sequence"):
        return InputError(f"{path} is truncated: it ends in the middle of a {encoding} character.")
    with open_bytes(path) as raw:
        lines = enumerate(io.TextIOWrapper(raw, encoding=encoding, errors="replace"), 1)
        line = next((number for number, text in lines if "\ufffd" in text), 1)
    return InputError(
        f"{path} is not valid {encoding} on line {line:,} ({reason}). It is damaged, or mixes "
        "encodings: repair it, or set data.encoding."
    )
