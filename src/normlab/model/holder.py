"""Keeps a placement's own layers and tensors in the model, to be trained, moved and saved."""

import copy
from typing import Any

from torch import Tensor, nn

from normlab.core.errors import InputError
from normlab.model.placements.holdings import (
    attributes,
    is_layer_or_tensor,
    leaves,
    mapped,
    overrides,
)
from normlab.model.placements.rules import Placement


class Holder(nn.Module):
    passing: set[str] | None = None  # if set, it collects the numbers that a pass leaves on `self`

    def __init__(self, placement: Placement, width: int) -> None:
        super().__init__()
        placement.setup(width)
        self.placement = placement
        self.names: dict[str, str] = {}  # by the leaf's path
        for path, leaf in leaves(attributes(placement)).items():
            if is_layer_or_tensor(leaf):
                name = self.names[path] = "self/" + path.replace(".", ",")
                if isinstance(leaf, nn.Module | nn.Parameter):
                    setattr(self, name, leaf)
                elif leaf.requires_grad:
                    raise InputError(
                        f"self.{path} needs a gradient, but is no nn.Parameter, so it would never "
                        "be trained. Wrap its starting value in nn.Parameter."
                    )
                else:
                    self.register_buffer(name, leaf)
        self.holds_nothing = not self.names and not overrides(type(placement), "setup")

    def lend(self, learned: dict[str, Tensor]) -> Placement:
        """The placement for one pass, with its tensors as they are now."""
        kept = self.placement
        if self.holds_nothing:
            placement = type(kept)(kept.number, kept.depth, learned)
        else:
            placement = copy.copy(kept)
            vars(placement).update(mapped(attributes(kept), self._current), learned=learned)
        placement.training = self.training
        return placement

    def check_unchanged(self, placement: Placement) -> None:
        """What a pass assigns to the attributes that `setup` made would be gone by the next."""
        if self.passing is not None:
            made = attributes(placement).keys() - attributes(self.placement).keys()
            self.passing |= {name for name in made if type(vars(placement)[name]) in (int, float)}
        for name, value in () if self.holds_nothing else attributes(self.placement).items():
            before = leaves(mapped(value, self._current, name))
            after = leaves(getattr(placement, name, None))
            if [*map(id, before.values())] != [*map(id, after.values())]:
                raise InputError(
                    f"The rule changes self.{name} during a pass, and the next pass would not see "
                    "it. Keep such state in a tensor and update that in place, or carry it in the "
                    "stream."
                )

    def _current(self, path: str, leaf: Any) -> Any:
        return getattr(self, self.names[path]) if path in self.names else leaf
