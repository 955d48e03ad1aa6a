"""Measures of weights: their gradient, how far an update moves them, and which never move."""

import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Adagrad, Optimizer

from normlab.probe.courier import Numbers
from normlab.probe.internals import local, norms, own_weight, plain_name

_SAMPLED = 1021  # entries of each weight, about; a copy of them all could exhaust the memory
_SAMPLED_ENTRIES = 1 << 14  # of a large gradient
_MOST_MATRICES = 16  # of a block; more are experts, of which the last may be idle
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Place(NamedTuple):
    """Where a weight is. It keeps no model alive, and follows a weight that is swapped."""

    owner: "weakref.ref[nn.Module]"
    key: str
    name: str
    block: int  # -1 outside the blocks
    is_matrix: bool

    @property
    def weight(self) -> Tensor | None:
        owner = self.owner()
        return None if owner is None else own_weight(owner, self.key)


def places(
    model: nn.Module, blocks: Sequence[nn.Module], others: Iterable[nn.Module] = ()
) -> list[Place]:
    """The place of each weight, once. `others` may hold modules that are kept in a plain list."""
    numbers = {module: index for index, block in enumerate(blocks) for module in block.modules()}
    names = {module: f"{plain_name(name)}.".lstrip(".") for name, module in model.named_modules()}
    names |= {m: f"an unregistered {type(m).__name__}'s " for m in others if m not in names}
    found: dict[Tensor, Place] = {}
    for module, prefix in names.items():
        owner, block = weakref.ref(module), numbers.get(module, -1)
        for key, weight in materialized(module.named_parameters(recurse=False)).items():
            found.setdefault(weight, Place(owner, key, prefix + key, block, weight.ndim > 1))
    return list(found.values())


def materialized(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """The weights by name, without those of a lazy layer that has not run."""
    return {name: weight for name, weight in named if not nn.parameter.is_lazy(weight)}


class Sampled(NamedTuple):
    """A weight whose gradient is read at every step."""

    place: Place
    stride: int = 1  # between the rows that are read
    stands_for: float = 1.0  # times its own entries

    def rows_of(self, tensor: Tensor) -> Tensor:
        return local(tensor)[:: self.stride] if self.stride > 1 else local(tensor)


def sampled_weights(found: Sequence[Place], stack_ends: Sequence[int]) -> list[Sampled]:
    """The trained matrices. On a CPU, where reading them all would cost 3%, only a sample.

    The sample has every matrix of each stack's first and last block, the last matrix of each block
    between them, and of a large matrix only some rows.
    """
    trained = {p: w for p in found if (w := p.weight) is not None and w.requires_grad}
    by_block: dict[int, list[Place]] = defaultdict(list)
    for place in [each for each in trained if each.is_matrix] or trained:
        by_block[place.block].append(place)
    stacks = (range(*ends) for ends in itertools.pairwise([0, *stack_ends]))
    between = {n for stack in stacks for n in [n for n in stack if n in by_block][1:-1]}
    sample = []
    for block, own in by_block.items():
        sizes = [max(1, trained[place].numel()) for place in own]
        is_cpu, stands_for = trained[own[0]].is_cpu, 1.0
        if is_cpu and block in between and len(own) <= _MOST_MATRICES:
            own, sizes, stands_for = own[-1:], sizes[-1:], sum(sizes) / sizes[-1]
        for place, size in zip(own, sizes, strict=True):
            stride = size // _SAMPLED_ENTRIES | 1 if is_cpu and size > 8 * _SAMPLED_ENTRIES else 1
            sample.append(Sampled(place, stride, stands_for))
    order = {place: index for index, place in enumerate(trained)}
    return sorted(sample, key=lambda each: order[each.place])


def weights_in(*optimizers: Optimizer) -> list[Tensor]:
    return [w for each in optimizers for group in each.param_groups for w in group["params"]]


def update_count(optimizer: Optimizer) -> Any:
    """An optimizer's own count of its updates, as Adam keeps one; None if it keeps none."""
    states = (each for each in optimizer.state.values() if isinstance(each, dict))
    return next((each["step"] for each in states if "step" in each), None)


def has_stepped(optimizer: Optimizer) -> bool:
    """True if an optimizer has a state from earlier updates. Adagrad makes its own beforehand."""
    count = update_count(optimizer) if isinstance(optimizer, Adagrad) else None
    is_on_host = isinstance(count, Tensor) and count.is_cpu
    return bool(count if is_on_host else getattr(optimizer, "state", None))


def joined_norm(parts: Sequence[tuple[float, bool]]) -> float | None:
    """The norm of a block's gradient, from each weight's norm and whether it is a matrix.

    None where a gate at zero leaves the matrices with no gradient.
    """
    matrices = [norm for norm, is_matrix in parts if is_matrix]
    if not parts or (matrices and not any(matrices)):
        return None
    return math.hypot(*(norm for norm, _ in parts))


def block_gradient(gradients: Sequence[Tensor | None]) -> float | None:
    present = [local(gradient) for gradient in gradients if gradient is not None]
    sizes = norms(present).tolist() if present else []
    return joined_norm([(size, each.ndim > 1) for size, each in zip(sizes, present, strict=True)])


class WeightChange:
    """Samples each block before an update, to give its change over its size afterwards."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._before = [_sample(_trained_matrices(block)) for block in blocks]

    def relative_sizes(self, blocks: Sequence[nn.Module]) -> list[Tensor]:
        """The script may have frozen or thawed weights since. After a reshape, the size is NaN."""
        sizes = []
        for block, (forms, before) in zip(blocks, self._before, strict=True):
            same, now = _sample({n: w for n, w in block.named_parameters() if n in forms})
            change = (now - before).norm() if same == forms else before.new_full((), math.nan)
            sizes.append(change / before.norm())
        return sizes


def _trained_matrices(block: nn.Module) -> Mapping[str, Tensor]:
    """The weights whose change counts. Gains near 1 would outweigh matrices, and hardly move."""
    weights = materialized(block.named_parameters())
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    return {name: weight for name, weight in trained.items() if weight.ndim > 1} or trained


def _sample(weights: Mapping[str, Tensor]) -> tuple[dict[str, object], Tensor]:
    """Each weight's shape and device, and the entries of them all at one stride."""
    shards = {name: local(weight).detach() for name, weight in weights.items()}
    tensors = [*shards.values()] or [torch.zeros(1)]
    stride = max(each.numel() for each in tensors) // _SAMPLED | 1  # odd: not one column
    sample = torch.cat([each.reshape(-1)[::stride] for each in tensors])
    forms: dict[str, object] = {name: (each.shape, each.device) for name, each in shards.items()}
    return forms, sample.abs() if sample.is_complex() else sample.float()


class Unmoved:
    """Follows each trainable weight until it first changes."""

    def __init__(
        self, found: Sequence[Place], ran: Iterable[nn.Module], stack_ends: Sequence[int]
    ) -> None:
        trained = {p: w for p in found if (w := p.weight) is not None and w.requires_grad}
        self.checksums = {place: checksum(weight) for place, weight in trained.items()}
        self.rates: dict[Place, Any] = {}  # of the weights that an optimizer has had
        # Outside the blocks, an unused pooler or second head is common and harmless.
        layers = {module for module in ran if next(module.children(), None) is None}
        inner = (place for place in found if place.block >= 0 or not stack_ends)
        self._needed = {place for place in inner if place.owner() in layers}
        self._last_blocks = {end - 1 for end in stack_ends}  # a head may read the one before
        self._has_any_moved = False
        self._reached: set[Place] = set()
        self._pushed: set[Place] = set()  # by a gradient that is not zero

    def note_optimizer(self, optimizer: Optimizer) -> None:
        rates = {w: group.get("lr") for group in optimizer.param_groups for w in group["params"]}
        self.rates |= {p: rates[w] for p in self.checksums if (w := p.weight) in rates}

    @property
    def has_seen_gradients(self) -> bool:
        return bool(self._reached)

    def note_gradients(self, found: Sequence[Place], sizes: Sequence[float]) -> None:
        self._reached.update(found)
        self._pushed.update(place for place, size in zip(found, sizes, strict=True) if size)

    def compare(self) -> dict[str, Tensor]:
        """Tell for each weight whether it has moved."""
        moved = {}
        for place, old in self.checksums.items():
            if (weight := place.weight) is not None:
                moved[f"moved {place.name}"] = checksum(weight).to(old.device) != old
        return moved

    def causes(self, numbers: Numbers) -> dict[str, list[str]]:
        """The names of the weights that have not moved, by the cause.

        Of a model that the script has dropped, only what its first steps showed is known.
        """
        moved = [place for place in self.checksums if numbers.get(f"moved {place.name}", False)]
        self._has_any_moved |= bool(moved)
        for place in moved:
            del self.checksums[place]
        reached_blocks = {place.block for place in self._reached}
        unused = {n for n in self._last_blocks - reached_blocks if n - 1 in reached_blocks}
        found: dict[str, list[str]] = {}
        for place in self.checksums:
            weight, is_compared = place.weight, f"moved {place.name}" in numbers
            # With no optimizer of its own, a model that moves has master weights or is set by hand.
            is_managed = not self.rates and (self._has_any_moved or not is_compared)
            if is_managed or (weight is not None and not weight.requires_grad):
                continue
            if place not in self.rates:
                cause = "unowned" if place in self._pushed else None
            elif not self._reached and not self._has_any_moved:
                cause = "no-backward"
            elif place not in self._reached:
                is_needed = place in self._needed and place.block not in unused
                cause = "no-gradient" if is_needed else None
            elif place not in self._pushed or weight is None:
                cause = None
            elif not isinstance(self.rates[place], Tensor) and self.rates[place] == 0:
                cause = "no-rate"
            elif weight.element_size() == 2:
                cause = "rounded"
            else:
                cause = None if self._has_any_moved else "cleared"
            if cause:
                found.setdefault(cause, []).append(place.name)
        return found


def checksum(weight: Tensor) -> Tensor:
    """The sum of a weight's bits, which no rounding can hide a change from."""
    entries = local(weight).detach().reshape(-1)
    kind = _INTEGERS.get(entries.element_size(), torch.int64)
    # A wider sum would first copy the whole weight. Wrapping around does no harm.
    return entries.view(kind).sum(dtype=kind)
