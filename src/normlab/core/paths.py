"""Paths and commands as users type them."""

import os
import re
import shlex
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

_LIBRARIES = (
    "<frozen",
    str(Path(__file__).parents[1]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path with ~ expanded. Path.expanduser would raise on a name such as ~draft.txt."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_library(file: str) -> bool:
    """Whether a source file is Python's, normlab's or an installed package's."""
    return file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file


def python_file(name: str) -> str | None:
    """The file in "file.py:name", or None for any other name."""
    path = name.rpartition(":")[0]
    return path if path.endswith(".py") else None


def command_line(words: Iterable[str]) -> str:
    """Quoted for this system's shell. cmd.exe and PowerShell agree on double quotes alone."""
    if sys.platform != "win32":
        return shlex.join(words)
    return " ".join(
        word if re.fullmatch(r"[\w.:/\\=+-]+", word) else _double_quoted(word) for word in words
    )


def _double_quoted(word: str) -> str:
    """Windows takes a backslash for an escape only before a quote."""
    doubled = re.sub(r'(\\*)("|$)', lambda found: 2 * found[1] + 2 * found[2], word)
    return f'"{doubled}"'
