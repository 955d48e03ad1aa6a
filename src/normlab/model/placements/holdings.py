"""What a placement holds: constants that a study may set, and layers and tensors of its own."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

from normlab.model.placements.rules import Placement

Constant = bool | int | float | str
Constants = Mapping[str, Constant]
_NO_CONSTANTS = ("final_norm", "init")  # model.final_norm and model.init set these


def constants(rule: type[Placement]) -> dict[str, Constant]:
    """The numbers, words and switches in the class's body, with their defaults."""
    own = (kind for kind in reversed(rule.__mro__) if kind not in Placement.__mro__)
    members = {name: value for kind in own for name, value in vars(kind).items()}
    return {
        name: value
        for name, value in members.items()
        if isinstance(value, Constant) and name[0] != "_" and name not in _NO_CONSTANTS
    }


def configured(rule: type[Placement], values: Constants) -> type[Placement]:
    """A subclass with these values for its constants."""
    if not values:
        return rule
    # A dataclass's __init__ would put its own defaults back.
    given = {f.name: values[f.name] for f in dataclasses.fields(rule) if f.name in values}

    def initialize(self: Placement, *arguments: Any) -> None:
        rule.__init__(self, *arguments, **given)  # type: ignore[arg-type]

    return type(rule.__name__, (rule,), {**values, "__init__": initialize})


def overrides(rule: type[Placement], method: str) -> bool:
    return getattr(rule, method) is not getattr(Placement, method)


def attributes(placement: Placement) -> dict[str, Any]:
    """What the rule itself has set on `self`."""
    given = ("number", "depth", "learned", "sublayer_index", "training")
    return {name: value for name, value in vars(placement).items() if name not in given}


def mapped(value: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    """A copy of nested lists, tuples and dicts, with `change(path, leaf)` for each leaf."""
    prefix = f"{path}/" if path else ""
    if type(value) is dict:
        return {key: mapped(item, change, f"{prefix}{key}") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change, f"{prefix}{n}") for n, item in enumerate(value))
    return change(path, value)


def leaves(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    mapped(value, found.__setitem__)
    return found


def is_layer_or_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # nothing can be one before torch is imported
    return bool(torch and isinstance(value, torch.nn.Module | torch.Tensor))
