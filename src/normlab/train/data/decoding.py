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
    note: str = ""  # says so if the encoding was guessed, or looks wrong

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
    """A file with its encoding: that of its byte-order mark, the stated one, or chardet's."""
    sample = _sample(path)
    is_marked = sample.startswith(_MARKS)
    if encoding and not is_marked:
        is_utf = codecs.lookup(encoding).name.startswith("utf")
        warning = f"Warning: {path} is valid UTF-8, but is read as {encoding}."
        return TextFile(path, encoding, "" if is_utf or _utf8_share(sample) < 0.999 else warning)
    found = chardet.detect(sample, max_bytes=_SAMPLE, prefer_superset=True, compat_names=False)
    if not (guess := found["encoding"]):
        remedy = "Save its content as plain text. If it is text, set data.encoding."
        raise NoTextError(path, f"is binary ({found['mime_type']})", remedy)
    if is_marked or guess == "utf-8":
        return TextFile(path, guess)
    if _utf8_share(sample) > 0.5:  # damaged, which chardet takes for Latin-1; reading refuses it
        return TextFile(path, "utf-8")
    words = re.search(r".{0,20}[^\x00-\x7f].{0,40}", clean(sample.decode(guess, errors="ignore")))
    example = f", which gives “{words[0].strip()}”" if words else ""
    note = f"{path}: guessed the encoding {guess}{example}. data.encoding overrides it."
    return TextFile(path, guess, note)


def _sample(path: Path) -> bytes:
    """The lines outside ASCII, which may be few and far in; or the start, if that tells more."""
    with open_bytes(path) as file:
        block, sample = file.read(_SAMPLE), b""
        if not block:
            raise NoTextError(path, "is empty")
        if block.startswith((*_MARKS, b"%PDF-")) or b"\0" in block:
            return block + file.read(1)  # one byte more tells chardet that the file goes on
        opening = block[:16].decode("ascii", errors="ignore").encode()  # it hints at the language
        while block and len(sample) <= _SAMPLE:
            sample += b"".join(line for line in block.splitlines(True) if not line.isascii())
            block = file.read(_SAMPLE)
    return opening + b"\n" + sample if sample else b""  # an empty sample means UTF-8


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


def _utf8_share(sample: bytes) -> float:
    """Of the characters outside ASCII, the share that is valid UTF-8. Few are so by chance."""
    text = sample.decode(errors="ignore")
    valid = len(text) - len(text.encode("ascii", errors="ignore"))
    return valid / max(1, valid + len(sample) - len(text.encode()))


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
