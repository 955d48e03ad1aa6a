"""Compute the small constants of a meta-device trace on the CPU.

Masks and positions need no weights, and models often branch on them with `.item()`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from normlab.inspection.graph import Node

_LARGEST = 1 << 20  # entries


def shadow(node: Node) -> Tensor | None:
    """The value of a constant that is computed from known values alone."""
    if node.op is None or node.size > _LARGEST or any(each.value is None for each in node.inputs):
        return None

    def on_cpu(argument: Any) -> Any:
        if isinstance(argument, Node):  # one without a value only lends its shape
            if argument.value is None:
                return torch.zeros(argument.shape, dtype=argument.dtype)
            return argument.value.clone()
        return torch.device("cpu") if isinstance(argument, torch.device) else argument

    try:
        result = node.op(*tree_map(on_cpu, node.arguments), **tree_map(on_cpu, node.keywords))
    except Exception:  # the value then stays unknown, as it was
        return None
    value: Tensor = result if node.output is None else result[node.output]
    return value
