"""What one ATen operation reads and writes."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from normlab.inspection.graph import Node
from normlab.probe.tensors import tensors_in

_SHAPE_ONLY = ("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided", "zero")


def operation_name(func: Any) -> str:
    """Without its overload, and alike whether or not it works in place."""
    return str(func.__name__.partition(".")[0].strip("_"))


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
