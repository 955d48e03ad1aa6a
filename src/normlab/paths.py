"""Paths as users type them."""

import os
import sysconfig
from pathlib import Path

_LIBRARIES = (
    "<frozen",
    str(Path(__file__).parent),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ~ expanded. Path.expanduser would raise on a name such as ~draft.txt."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_library(file: str) -> bool:
    """Whether a source file is Python's, normlab's or an installed package's."""
    return file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file


def python_file(name: str) -> str | None:
    """The file in "file.py:name", or None for any other name."""
    path = name.rpartition(":")[0]
    return path if path.endswith(".py") else None
