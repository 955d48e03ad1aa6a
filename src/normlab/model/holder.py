"""What lets a block carry any placement: a holder for its weights, and the axes of its stream.

The holder keeps a placement's own layers and tensors in the model, to be trained, moved and saved.
The axes say where a stream of any shape has its examples and positions, so that it can be measured.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normlab.core.errors import InputError
from normlab.model.placements import holdings
from normlab.model.placements.holdings import attributes, leaves, mapped
from normlab.model.placements.rules import Placement
from normlab.probe.tensors import tensors_in

EXAMPLES, POSITIONS = 3, 2  # in the first batch; they differ, so that a transposed stream shows
TOKENS = (  # batches whose streams show the axes
    [[0, 1], [1, 0], [1, 1]],
    [[0, 1], [2, 2], [2, 0]],  # all but the first example changed
    [[0, 1], [1, 0], [1, 1], [2, 2]],  # one example more
    [[0], [1], [1]],  # one position less
)


class Holder(nn.Module):
    """Owns the layers and tensors that a placement has set on itself."""

    passing: set[str] | None = None  # if set, it collects the numbers that a pass leaves on `self`

    def __init__(self, placement: Placement, width: int) -> None:
        super().__init__()
        placement.setup(width)
        self.placement = placement
        self.names: dict[str, str] = {}  # by the leaf's path
        for path, leaf in leaves(attributes(placement)).items():
            if holdings.is_layer_or_tensor(leaf):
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
        self.holds_nothing = not self.names and not holdings.overrides(type(placement), "setup")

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
        """Refuse a pass that assigns to what `setup` made, since the next would not see it."""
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


@dataclass(frozen=True)
class Axes:
    examples: int
    positions: int
    copies: int  # of each example, where several streams are folded into the batch
    is_example_major: bool

    def arranged(self, part: Tensor) -> Tensor:
        """The stream as (b, t, features)."""
        part = part.movedim((self.examples, self.positions), (0, 1))
        if self.is_example_major:
            return torch.unflatten(part, 0, (-1, self.copies)).movedim(1, 2).flatten(2)
        return torch.unflatten(part, 0, (self.copies, -1)).movedim(0, 2).flatten(2)


def find_axes(states: Sequence[Any]) -> list[Axes | None]:
    """The axes of each tensor that has them, from a stream's states for TOKENS."""
    return [_axes(*parts) for parts in zip(*map(tensors_in, states), strict=False)]


def side_by_side(state: Any, axes: Sequence[Axes | None]) -> Tensor | None:
    pairs = zip(tensors_in(state), axes, strict=False)
    parts = [own.arranged(part.detach()) for part, own in pairs if own]
    return torch.cat(parts, dim=-1) if parts else None


def _axes(first: Tensor, changed: Tensor, more: Tensor, shorter: Tensor) -> Axes | None:
    examples, positions = (
        [axis for axis, size in enumerate(first.shape) if other.shape[axis] != size]
        for other in (more, shorter)
    )
    if len(examples) != 1 or len(positions) != 1 or examples == positions:
        return None
    if not first.is_floating_point() or first.shape[positions[0]] != POSITIONS:
        return None
    copies = first.shape[examples[0]] // EXAMPLES
    before, after = (each.narrow(examples[0], 0, copies) for each in (first, changed))
    return Axes(examples[0], positions[0], copies, torch.allclose(before, after, atol=1e-6))
