"""Writes that are all or nothing, and JSON documents that carry a format and a checksum."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from normlab.core.errors import DamagedFileError, InputError, StorageError
from normlab.version import FORMAT, __version__

_PARTIAL = ".normlab-{}.partial"


def digest(content: Any) -> str:
    """A hash of JSON-like content that does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, allow_nan=False).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def writing(what: Path | str) -> Iterator[None]:
    """Word the system's refusal to write for the user."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {what}: {error.strerror or error}. Free some space or fix the "
            "permissions, then run the same command again: it goes on from what is stored."
        ) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch path to write, and put it in place only once it is whole and on disk."""
    partial = path.with_name(_PARTIAL.format(uuid.uuid4().hex))
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Clear away what a killed process left. Only for a folder that nobody is writing to."""
    for path in folder.glob(_PARTIAL.format("[0-9a-f]" * 32)):
        path.unlink(missing_ok=True)


def write_document(path: Path, content: Any) -> None:
    content = json.loads(json.dumps(content))  # hashed as it will be read back
    document = {"format": FORMAT, "sha256": digest(content), "content": content}
    with replacing(path) as partial:
        partial.write_text(json.dumps(document, separators=(",", ":")) + "\n", encoding="ascii")


def read_document(path: Path) -> Any:
    """The content of a stored document. Raises FileNotFoundError if there is none."""
    try:
        document = json.loads(path.read_bytes())
        version = document["format"]
        if version == FORMAT and digest(document["content"]) == document["sha256"]:
            return document["content"]
    except FileNotFoundError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged") from error
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{path} is in the newer format {version}, and normlab {__version__} reads formats up "
            f"to {FORMAT}. Upgrade normlab, or choose another --out."
        )
    raise DamagedFileError(f"{path} is damaged")
