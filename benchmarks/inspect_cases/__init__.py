"""Other people's models, each with its truth, model-labelled from its code."""

import importlib.machinery
import sys
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import diffusers.loaders.single_file_model  # noqa: F401

# torchvision does not import beside torch's CPU build, and these models hardly use it. diffusers
# and transformers have to find it missing first.
for _name in ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"):
    _stub = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (), {}))
    _stub.__spec__ = importlib.machinery.ModuleSpec(f"torchvision{_name}", None)
    sys.modules.setdefault(f"torchvision{_name}", _stub)


@dataclass(frozen=True)
class Case:
    name: str  # package/model
    build: Callable
    inputs: Callable  # a tuple of arguments, or a dict of them
    placement: str
    blocks: int
    qk_norm: bool
    final_norm: bool
    faults: frozenset[str] = frozenset()  # codes that are true of it
