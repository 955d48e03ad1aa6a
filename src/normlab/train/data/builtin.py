"""The corpora that can be named instead of a file."""

import os
from pathlib import Path

from normlab.core.errors import InputError

CORPORA = {
    "python-docs": "The Python language reference that ships with CPython. Needs no download.",
    "tinyshakespeare": "1 MB of Shakespeare, gathered by Andrej Karpathy. Downloaded once.",
}

SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/"
    "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def python_docs() -> str:
    """The reference without its repeated paragraphs, which would leak into validation."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise InputError(
            "This Python was built without its reference text (pydoc_data). Pass --data FILE."
        ) from error
    paragraphs = (part.strip("\n") for key in sorted(topics) for part in topics[key].split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs)))


def fetch_shakespeare() -> Path:
    import pooch

    pooch.get_logger().setLevel("WARNING")
    try:
        path = pooch.retrieve(
            SHAKESPEARE_URL,
            known_hash=f"sha256:{SHAKESPEARE_SHA256}",
            fname="tinyshakespeare.txt",
            path=os.environ.get("NORMLAB_CACHE") or pooch.os_cache("normlab"),
        )
    except (OSError, ValueError) as error:
        cause = "the download failed" if isinstance(error, OSError) else "its checksum is wrong"
        raise InputError(
            f"Cannot get tinyshakespeare: {cause} ({type(error).__name__}). If you are offline, "
            f"pass a file with --data FILE. The text is at {SHAKESPEARE_URL}"
        ) from error
    return Path(path)
