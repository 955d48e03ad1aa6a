"""From a file's bytes to clean text, however it was compressed, encoded and line-ended."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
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
_SAMPLE = 1 << 20  # bytes that chardet is shown
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # chardet's names for text with a byte-order mark
_NEVER_GUESSED = ("hz", "utf-7")  # plain ASCII may look like these
# The rest of a file may have characters that its start lacks, such as curly quotes.
_SUPERSETS = {"ascii": "utf-8", "iso8859-1": "cp1252", "iso8859-9": "cp1254"}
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
                yield io.TextIOWrapper(raw, encoding=self.encoding)
            except UnicodeError as error:
                raise _undecodable(self.path, self.encoding) from error


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """A file's bytes, decompressed if need be."""
    try:
        with path.open("rb") as file:
            openers = [f for magic, f in _COMPRESSIONS.items() if file.peek().startswith(magic)]
            yield openers[0](file) if openers else file
    except EOFError as error:
        raise InputError(f"{path} is truncated: its compressed data ends early.") from error
    except (gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is damaged: it cannot be decompressed ({error}).") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def identify(path: Path, encoding: str = "") -> TextFile:
    """A file with its encoding: that of its byte-order mark, the stated one, or chardet's."""
    sample = _telling_bytes(path)
    found = chardet.detect(
        sample, max_bytes=2 * _SAMPLE - 1, compat_names=False, exclude_encodings=_NEVER_GUESSED
    )
    guess = _SUPERSETS.get(found["encoding"] or "", found["encoding"])
    if encoding and guess not in _MARKED:
        is_odd = found["encoding"] == "utf-8" and not codecs.lookup(encoding).name.startswith("utf")
        warning = f"Warning: {path} is valid UTF-8, but is read as {encoding}."
        return TextFile(path, encoding, warning if is_odd else "")
    if not guess:
        remedy = "Save its content as plain text. If it is text, set data.encoding."
        raise NoTextError(path, f"is binary ({found['mime_type']})", remedy)
    if guess in ("utf-8", *_MARKED):
        return TextFile(path, guess)
    as_utf8 = sample.decode(errors="replace")
    if 2 * as_utf8.count("\ufffd") < len(re.findall(r"[^\x00-\x7f]", as_utf8)):
        raise _undecodable(path, "utf-8")  # mostly UTF-8, which any other encoding would garble
    words = re.search(r".{0,20}[^\x00-\x7f].{0,40}", clean(sample.decode(guess, errors="ignore")))
    example = f", which gives “{words[0].strip()}”" if words else ""
    note = f"{path}: guessed the encoding {guess}{example}. data.encoding overrides it."
    return TextFile(path, guess, note)


def _telling_bytes(path: Path) -> bytes:
    """A file's start if that shows its kind, or else its lines that are more than ASCII."""
    with open_bytes(path) as file:
        start = file.read(_SAMPLE) + file.readline(_SAMPLE)
        if not start:
            raise NoTextError(path, "is empty")
        if b"\0" in start or start.startswith((codecs.BOM_UTF8, b"%PDF-")):
            return start
        language_hint = b" ".join(re.findall(rb"[A-Za-z]+", start[:16])) + b"\n"
        lines = itertools.filterfalse(bytes.isascii, itertools.chain(start.splitlines(True), file))
        return b"".join([language_hint, *itertools.islice(lines, 1000)])


def _undecodable(path: Path, encoding: str) -> InputError:
    with open_bytes(path) as raw:
        lines = enumerate(io.TextIOWrapper(raw, encoding=encoding, errors="replace"), 1)
        line = next((number for number, text in lines if "\ufffd" in text), 1)
    return InputError(
        f"{path} is not valid {encoding} on line {line:,}. Name its encoding in data.encoding. "
        "If it is truncated, or mixes encodings, repair it."
    )


def clean(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def clean_chunks(file: TextFile) -> Iterator[str]:
    """A whole file in cleaned pieces. Each ends in white space, so no letter loses its accent."""
    with file.open() as text:
        held = ""
        while block := text.read(_BLOCK):
            if "\0" in block:
                raise NoTextError(file.path, "is binary, or damaged: it has NUL bytes")
            if cut := max(block.rfind(" "), block.rfind("\n")) + 1:
                yield clean(held + block[:cut])
                held = ""
            held += block[cut:]
        yield clean(held)
