"""The numbers that say what a stored result is compatible with."""

import functools
import hashlib
from pathlib import Path

__version__ = "0.2.0"

# The layout of the store and of results.json. Raising it needs a migration and a stored test case.
FORMAT = 1

# Part of every run's name. Raise it whenever the same settings would train differently, which
# tests/train/test_reference_curves.py detects, so that stale runs are never reused.
NUMERICS = 1
WARMUP_RULE = 2  # likewise, for the runs with an automatic warmup alone
LOOK_RULE = 2  # likewise, for quick looks

IDENTITY: str  # what a cluster's workers must agree on with the driver


@functools.cache
def __getattr__(name: str) -> str:
    """IDENTITY covers the source, since two commits of one version may send different jobs."""
    if name != "IDENTITY":
        raise AttributeError(name)
    files = sorted(Path(__file__).parent.rglob("*.py"), key=Path.as_posix)
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    return f"normlab {__version__} (source {hashlib.sha256(source.encode()).hexdigest()[:8]})"
