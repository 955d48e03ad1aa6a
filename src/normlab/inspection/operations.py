"""What one ATen operation reads and writes, and which line of the model called it."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from normlab.inspection.graph import TORCHSCRIPT, Node
from normlab.measure.tensors import tensors_in

_TORCH = str(Path(torch.__file__).parent)
_TORCH_MODELS = str(Path(_TORCH, "nn", "modules", "transformer.py"))
_INSPECTION = str(Path(__file__).parent)
_SHAPE_ONLY = ("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided", "zero")


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    schema = getattr(func, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    changed = [
        each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    return list(tensors_in([given.get(name) for name in changed]))


def data_inputs(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Node]:
    """The arguments whose values matter, as opposed to those that lend a shape or a place."""
    if name.endswith("_like") or name in _SHAPE_ONLY:
        return []
    used = arguments[1:] if name in ("copy", "fill") else arguments
    found: list[Node] = []
    tree_map_only(Node, found.append, (used, {k: v for k, v in keywords.items() if k != "out"}))
    return found


def source_line() -> str:
    """The innermost line that is the model's own, rather than torch's machinery."""
    frame: Any = sys._getframe(2)
    while frame:
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "_call_impl" and isinstance(
            frame.f_locals.get("self"), torch.jit.ScriptModule
        ):
            return TORCHSCRIPT
        if file == _TORCH_MODELS or not file.startswith((_TORCH, _INSPECTION)):
            return f"{_short_path(file)}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def _short_path(file: str) -> str:
    return file.replace("\\", "/").rpartition("-packages/")[2]
