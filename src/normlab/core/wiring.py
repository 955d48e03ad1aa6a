"""A block as a residual stream with branches, from which every diagram is drawn."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Operation:
    """Something the stream passes through."""

    kind: Literal["norm", "layer", "scale", "other"]
    label: str


@dataclass(frozen=True)
class Residual:
    """One residual connection."""

    side: tuple[Operation, ...]
    skip: tuple[Operation, ...] = ()  # on the stream, before the addition
    after: tuple[Operation, ...] = ()  # on the stream, after it


@dataclass(frozen=True)
class Wiring:
    """One way of wiring a block. `stretches` is empty when it has no residual stream to draw."""

    title: str
    blocks: str  # which blocks are wired this way
    formula: str
    stretches: tuple[Residual, ...]
    before: tuple[Operation, ...] = ()  # on the stream, before the first branch

    @property
    def has_norm_on_road(self) -> bool | None:
        """Whether a norm sits on the residual path. None if the block has no diagram."""
        road = (op for each in self.stretches for op in (*self.before, *each.skip, *each.after))
        return any(op.kind == "norm" for op in road) if self.stretches else None
