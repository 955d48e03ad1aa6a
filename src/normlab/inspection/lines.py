"""Which line of a model's code runs an operation, or makes a module."""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normlab.core.paths import is_library
from normlab.inspection.graph import TORCHSCRIPT

_TORCH = str(Path(torch.__file__).parent)
_TORCH_MODELS = str(Path(_TORCH, "nn", "modules", "transformer.py"))
_INSPECTION = str(Path(__file__).parent)


def running_lines() -> tuple[str, str]:
    """The innermost line that is no machinery of torch's, and the innermost of the user's own."""
    frame: Any = sys._getframe(1)
    source, has_left_normlab = "", False
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_INSPECTION):
            if has_left_normlab and frame.f_code.co_name in ("call", "_made_by"):
                break  # further out is whoever called normlab
        elif frame.f_code.co_name == "_call_impl" and not source:
            is_script = isinstance(frame.f_locals.get("self"), torch.jit.ScriptModule)
            source = TORCHSCRIPT * is_script
        elif file == _TORCH_MODELS or not file.startswith(_TORCH):
            line = f"{_short_path(file)}:{frame.f_lineno}"
            source = source or line
            if _is_own(file):
                return source, line
        has_left_normlab |= not file.startswith(_INSPECTION)
        frame = frame.f_back
    return source, ""


@contextlib.contextmanager
def noting_lines() -> Iterator[dict[nn.Module, str]]:
    """The user's line that makes each module, while a factory runs."""
    lines: dict[nn.Module, str] = {}

    def note(owner: nn.Module, _name: str, part: Any) -> None:
        if line := running_lines()[1]:
            lines.setdefault(part if isinstance(part, nn.Module) else owner, line)

    hooks = nn.modules.module
    with (
        hooks.register_module_module_registration_hook(note),
        hooks.register_module_parameter_registration_hook(note),
    ):
        yield lines


class Definitions:
    """The user's line for a module's or a parameter's path, or for the nearest module above it."""

    def __init__(self, model: nn.Module, made_at: dict[nn.Module, str]) -> None:
        self._modules, self._made_at = dict(model.named_modules()), made_at

    def line(self, path: str) -> str:
        while True:
            if (module := self._modules.get(path)) in self._made_at:
                return self._made_at[module]
            if not path:
                return ""
            path, _, name = path.rpartition(".")
            if path in self._modules and (line := _assignment(type(self._modules[path]), name)):
                return line


def _assignment(kind: type, name: str) -> str:
    for owner in kind.__mro__:
        code = getattr(vars(owner).get("__init__"), "__code__", None)
        if code is None or not _is_own(code.co_filename):
            continue
        with contextlib.suppress(OSError):  # typed at a prompt
            lines, first = inspect.getsourcelines(code)
            for number, text in enumerate(lines, start=first):
                if re.search(rf"self\.{re.escape(name)}\b", text):
                    return f"{code.co_filename}:{number}"
    return ""


@functools.cache
def _is_own(file: str) -> bool:
    return not is_library(file) and not file.startswith("<frozen")


def _short_path(file: str) -> str:
    return file.replace("\\", "/").rpartition("-packages/")[2]
