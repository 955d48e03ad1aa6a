"""Track the files that a user's code reads, so that an edit never mixes or reuses runs."""

import contextlib
import functools
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from normlab.core.errors import ModelChangedError
from normlab.core.paths import is_library
from normlab.core.store.files import file_digest
from normlab.train.user_models.bundle import Bundle

_LARGEST_HASHED = 256_000_000  # bytes; a larger file is known by its size and time
_NOT_THE_USERS = re.compile(
    r"^/(proc|sys|dev|etc|run|var/lib|System|usr/(local/)?(bin|lib\w*|share|include))/"
    r"|/\.cache/(huggingface|torch\w*|matplotlib|fontconfig)/|/normlab-store/"
)


@contextlib.contextmanager
def files_read(*bundles: Bundle) -> Iterator[dict[str, str]]:
    """Hashes by path, filled in when the block ends. What C code or a child opens is not seen."""
    read: set[str] = set()
    written: set[str] = set()
    hashes: dict[str, str] = {}
    _listeners().append((read, written))
    try:
        yield hashes
    finally:
        _listeners().pop()
    sources = (source for bundle in bundles for source in bundle.modules.values())
    bundled = {bundle.path for bundle in bundles} | {source.path for source in sources}
    files = {path for path in read - written - bundled if _is_the_users(path)}
    for bundle in bundles:
        if bundle.kind == "module" and not bundle.modules:  # an installed package may be upgraded
            files.add(getattr(sys.modules[bundle.home], "__file__", None) or "")
    for file in filter(Path.is_file, map(Path, sorted(files))):
        # Relative where possible, since a cluster's workers may each have their own folder.
        name = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
        hashes[str(name)] = _hash(file)


def check_unchanged(files: Mapping[str, str]) -> None:
    for name, expected in files.items():
        if not Path(name).is_file() or _hash(Path(name)) != expected:
            raise ModelChangedError(f"{name}, which the model reads, has changed")


@functools.cache
def _listeners() -> list[tuple[set[str], set[str]]]:
    """Installs the audit hook once, because it cannot be removed."""
    listeners: list[tuple[set[str], set[str]]] = []

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and listeners and not isinstance(arguments[0], int):
            (path, _, flags), (read, written) = arguments, listeners[-1]
            is_written = flags & (os.O_WRONLY | os.O_CREAT)  # np.memmap reads with "r+"
            (written if is_written else read).add(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100

    sys.addaudithook(on_event)
    return listeners


def _is_the_users(path: str) -> bool:
    file = Path(path)
    is_scratch = file.parent == Path(tempfile.gettempdir()) and file.name.startswith("tmp")
    return not (is_scratch or is_library(path) or _NOT_THE_USERS.search(file.as_posix()))


def _hash(file: Path) -> str:
    if file.suffix == ".pyc":  # read in place of the source that it was made from
        source = file.parent.parent / f"{file.name.partition('.')[0]}.py"
        file = source if source.is_file() else file
    facts = file.stat()
    if facts.st_size > _LARGEST_HASHED:
        return f"{facts.st_size} {facts.st_mtime_ns}"
    return file_digest(file)
