"""Decompose fused operations that can hide a residual addition into `add` and `mul`."""

from collections.abc import Callable
from typing import Any

import torch

from normlab.inspection.graph import Node

_PLAIN: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x + y * -alpha,
    "rsub": lambda x, y, alpha=1: x * -alpha + y,
    "neg": lambda x: x * -1,
    "lerp": lambda x, y, weight: x * (1 - weight) + y * weight,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "addmm": lambda x, a, b, beta=1, alpha=1: x * beta + torch.mm(a, b) * alpha,
    "baddbmm": lambda x, a, b, beta=1, alpha=1: x * beta + torch.bmm(a, b) * alpha,
}


def decomposition(
    name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Callable[..., Any] | None:
    if name == "add" and len(arguments) == 2 and keywords.get("alpha", 1) == 1:
        return None
    if name in ("addmm", "baddbmm") and not (isinstance(arguments[0], Node) and arguments[0].live):
        return None  # only a bias
    return _PLAIN.get(name)
