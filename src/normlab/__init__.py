"""Measure what norm placement and learning-rate warmup do to a transformer.

The names in `__all__` are the public interface. Submodules may change in any release.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from normlab.core.errors import InputError, NormlabError, StorageError
from normlab.version import __version__

if TYPE_CHECKING:
    from normlab.api.catalog import catalog, new
    from normlab.api.commands import check_command
    from normlab.api.inspection import inspect
    from normlab.api.reports import report
    from normlab.api.studies import check, run, why
    from normlab.core.task import Task
    from normlab.live.auto_warmup import AutoWarmup
    from normlab.live.watcher import watch
    from normlab.model.placements.rules import Placement
    from normlab.reporting.results import Result

__all__ = [
    "AutoWarmup",
    "InputError",
    "NormlabError",
    "Placement",
    "Result",
    "StorageError",
    "Task",
    "__version__",
    "catalog",
    "check",
    "check_command",
    "inspect",
    "new",
    "report",
    "run",
    "watch",
    "why",
]

# Loaded on first use, so that `import normlab` and `normlab --help` are quick.
_HOMES = {
    "AutoWarmup": "live.auto_warmup",
    "Result": "reporting.results",
    "check_command": "api.commands",
    "inspect": "api.inspection",
    "Placement": "model.placements.rules",
    "Task": "core.task",
    "report": "api.reports",
    "watch": "live.watcher",
    **dict.fromkeys(["catalog", "new"], "api.catalog"),
    **dict.fromkeys(["check", "run", "why"], "api.studies"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'normlab' has no attribute {name!r}")
    if "NORMLAB_WATCH" in os.environ:  # a watcher then attaches, and must find no half-loaded part
        importlib.import_module("torch")
    return getattr(importlib.import_module(f"normlab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
