"""The states that a rescue can go back to: weights, buffers, optimizers and the gradient scaler.

They are in host memory or in a file without a name, never on the model's own device. Each rank
keeps its own shards. Nothing here keeps the model or an optimizer alive.
"""

import copy
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from normlab.core.machine import memory_limit
from normlab.core.text import bytes_text
from normlab.probe import internals
from normlab.probe.judging.thresholds import KEPT_STATES
from normlab.probe.tensors import overwrite, tensors_in
from normlab.probe.weights import checksum, materialized, weights_in

Key = tuple[Any, ...]
_SHARE_OF_MEMORY, _SHARE_OF_DISK = 0.25, 0.5
_MOMENTS = 2  # tensors for each weight, in an optimizer that has not made its state yet
_PASSING = ("state", "param_groups", "defaults", "grad_scale", "found_inf")  # of an optimizer


class NotWholeError(Exception):
    """A restore could not be whole. The message says why, and can follow "since"."""


class _Copy:
    """Room for one tensor."""

    def __init__(self, like: Tensor, file: IO[bytes] | None) -> None:
        self.form, self.device, self.size = (like.shape, like.dtype), like.device, like.nbytes
        self.checksum: int | None = None  # of a frozen weight, whose copy the states share
        self._file, self._offset = file, file.seek(0, os.SEEK_END) if file else 0
        self._held = None if file else torch.empty(like.shape, dtype=like.dtype, device="cpu")

    def fits(self, tensor: object) -> bool:
        local = internals.local(tensor) if isinstance(tensor, Tensor) else None
        return local is not None and (local.shape, local.dtype) == self.form

    def write(self, tensor: Tensor) -> None:
        if self._held is not None:
            self._held.copy_(tensor)
        elif self._file:
            self._file.seek(self._offset)
            self._file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    def read(self) -> Tensor:
        if self._held is not None:
            return self._held
        assert self._file
        tensor = torch.empty(self.form[0], dtype=self.form[1], device="cpu")
        self._file.seek(self._offset)
        self._file.readinto(tensor.reshape(-1).view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        return tensor


@dataclass
class _State:
    copies: dict[Key, _Copy] = field(default_factory=dict)
    # By optimizer: the layout and the plain values of each entry of its state, and its groups'.
    entries: dict[int, dict[Any, tuple[Any, list[Any]]]] = field(default_factory=dict)
    groups: dict[int, list[dict[str, Any]]] = field(default_factory=dict)


class States:
    def __init__(self, model: nn.Module, memory: float | None, folder: Path) -> None:
        """`memory` is the budget in bytes on this machine. What is over it goes to `folder`."""
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        memory = _SHARE_OF_MEMORY * memory_limit() if memory is None else memory
        self._memory, self._folder, self._ranks_here = memory / ranks_here, folder, ranks_here
        self._model, self._scaler = weakref.ref(model), weakref.WeakSet[Any]()
        self._numbers, self._counter = weakref.WeakKeyDictionary[Optimizer, int](), count()
        self._own_keys: dict[int, set[str]] = {}  # of the groups, which an optimizer itself changes
        self._states: dict[int, _State] = {}  # by the names that the triage gives them
        self._spare: dict[Key, set[_Copy]] = {}  # of dropped states, to be written over
        self._file: IO[bytes] | None = None
        self._budget = 0.0

    def open(self) -> str:
        """Choose where the states go, and return a sentence about it."""
        need = 0
        for key, tensor in self._tensors():
            copies = KEPT_STATES * (1 + _MOMENTS) if tensor.requires_grad else 1
            need += _data(tensor).nbytes * (KEPT_STATES if key[0] == "buffer" else copies)
        self._budget, place = self._memory, "host memory"
        if need > self._memory:
            free = _SHARE_OF_DISK * shutil.disk_usage(self._folder).free / self._ranks_here
            if need > free:
                raise NotWholeError(
                    f"{KEPT_STATES} states need {bytes_text(need)}, and there is room for "
                    f"{bytes_text(self._memory)} in memory or {bytes_text(free)} on disk. "
                    "--rescue-memory GB allows more"
                )
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._budget, place = free, "a temporary file in the working folder"
        return (
            f"Rescue keeps {KEPT_STATES} states in {place}: up to {bytes_text(need)}, of a budget "
            f"of {bytes_text(self._budget)}."
        )

    def close(self) -> None:
        self._states, self._spare = {}, {}
        if self._file:
            self._file.close()

    def include(self, optimizer: Optimizer, scaler: Any) -> None:
        """Take in an optimizer before it steps. Until its first step, its state has not changed."""
        if scaler is not None and scaler not in self._scaler:
            self._scaler = weakref.WeakSet([scaler])
        if optimizer in self._numbers:
            return
        name, own = type(optimizer).__name__, {*weights_in(optimizer)}
        rest = [value for key, value in vars(optimizer).items() if key not in _PASSING]
        rest = [value for value in rest if not isinstance(value, Optimizer)]
        is_hiding = any(each not in own and each.ndim for each in tensors_in(rest, depth=3))
        if is_hiding or isinstance(optimizer, LBFGS):
            raise NotWholeError(f"{name} keeps state of its own that cannot be put back")
        self._numbers[optimizer] = next(self._counter)
        for state in self._states.values():
            self._fill(state)

    def note_changes(self, optimizer: Optimizer, before: list[dict[str, Any]]) -> None:
        """Note which keys of its groups a step has changed, as Prodigy counts its steps there."""
        if (index := self._numbers.get(optimizer)) is not None:
            pairs = zip(optimizer.param_groups, before, strict=False)
            changed = {key for now, then in pairs for key in now if now[key] is not then.get(key)}
            self._own_keys.setdefault(index, set()).update(changed - {"lr", "params"})

    def keep(self, name: int) -> None:
        self._fill(state := _State())
        self._states[name] = state

    def drop(self, names: list[int]) -> None:
        dropped = [self._states.pop(name) for name in names]
        shared = self._copies() if dropped else set()
        for state in dropped:
            for key, each in state.copies.items():
                if each not in shared:
                    self._spare.setdefault(key, set()).add(each)

    def check(self, name: int) -> None:
        """Raise unless that state can be restored."""
        copies = self._states[name].copies
        for key, tensor in self._tensors():
            if key[0] in ("weight", "buffer") and not (key in copies and copies[key].fits(tensor)):
                raise NotWholeError(f"{key[1]} is new, or has another shape")

    def restore(self, name: int) -> None:
        state = self._states[name]
        for key, tensor in self._tensors():
            if key in state.copies:
                overwrite(_data(tensor), state.copies[key].read())
        for optimizer, index in self._numbers.items():
            self._restore_optimizer(state, index, optimizer)

    def mend_buffers(self) -> bool:
        """Put back running statistics that a NaN has spoiled, and return whether there were any."""
        copies, is_spoiled = self._states[max(self._states)].copies if self._states else {}, False
        for key, tensor in self._tensors():
            if key[0] != "buffer" or (data := _data(tensor)).isfinite().all():
                continue
            if key in copies and copies[key].fits(tensor):
                if (saved := copies[key].read()).isfinite().all():
                    overwrite(data, saved)
                    is_spoiled = True
            elif key[1].endswith(("running_mean", "running_var")):  # in the very first batch
                data.fill_(key[1].endswith("var"))
                is_spoiled = True
        return is_spoiled

    def _copies(self) -> set[_Copy]:
        return {each for state in self._states.values() for each in state.copies.values()}

    def _tensors(self) -> Iterator[tuple[Key, Tensor]]:
        """The tensors to keep, apart from those in an optimizer's state."""
        model = self._model() or nn.Module()
        seen = set[Tensor](model.parameters())
        for name, weight in materialized(model.named_parameters()).items():
            yield ("weight", name), weight
        for prefix, module in model.named_modules():
            for name, buffer in internals.saved_buffers(module).items():
                if buffer is not None:
                    yield ("buffer", f"{prefix}.{name}".lstrip(".")), buffer
        for optimizer, index in self._numbers.items():
            for number, other in enumerate(weights_in(optimizer)):
                if other not in seen:  # such as a loss's temperature
                    seen.add(other)
                    yield ("other", index, number), other
        for scaler in self._scaler:
            yield from ((("scaler", n), t) for n, t in enumerate(internals.scaler_state(scaler)))

    def _fill(self, state: _State) -> None:
        """Add to a state whatever it lacks, as that is now."""
        for key, tensor in self._tensors():
            if key not in state.copies:
                is_frozen = key[0] == "weight" and not tensor.requires_grad
                state.copies[key] = self._copied(key, tensor, is_frozen)
        for optimizer, index in self._numbers.items():
            if index in state.entries:
                continue
            entries = state.entries[index] = {}
            for name, entry in _entries(optimizer).items():
                leaves, layout = internals.tree_flatten(entry)
                for number, leaf in enumerate(leaves):
                    if isinstance(leaf, Tensor):
                        key = ("state", index, name, number)
                        leaves[number] = state.copies[key] = self._copied(key, leaf)
                    elif any(True for _ in tensors_in(leaf)):
                        kind = type(leaf).__name__
                        raise NotWholeError(f"the optimizer's state holds a {kind}")
                    else:
                        leaves[number] = copy.deepcopy(leaf)
                entries[name] = layout, leaves
            state.groups[index] = [
                copy.deepcopy({key: value for key, value in group.items() if key != "params"})
                for group in optimizer.param_groups
            ]
        if sum(each.size for each in self._copies().union(state.copies.values())) > self._budget:
            raise NotWholeError(f"its states outgrow their budget of {bytes_text(self._budget)}")

    def _copied(self, key: Key, tensor: Tensor, is_frozen: bool = False) -> _Copy:
        data = _data(tensor)
        if data.numel() and internals.storage_id(data) is None:
            raise NotWholeError(f"a {type(data).__name__} cannot be copied")
        total = int(checksum(data)) if is_frozen else None
        for state in self._states.values() if is_frozen else ():
            if (known := state.copies.get(key)) and known.checksum == total and known.fits(data):
                return known
        room = self._spare[key].pop() if self._spare.get(key) else None
        room = room if room and room.fits(data) else _Copy(data, self._file)
        room.write(data)
        room.checksum = total
        return room

    def _restore_optimizer(self, state: _State, index: int, optimizer: Optimizer) -> None:
        """Restore tensors in place where they fit, since compiled code holds on to them."""
        now, weights = _entries(optimizer), weights_in(optimizer)
        optimizer.state.clear()
        for name, (layout, saved) in state.entries[index].items():
            present = internals.tree_flatten(now[name])[0] if name in now else []
            leaves = []
            for number, value in enumerate(saved):
                if not isinstance(value, _Copy):
                    leaves.append(copy.deepcopy(value))
                elif number < len(present) and value.fits(present[number]):
                    overwrite(_data(present[number]), value.read())
                    leaves.append(present[number])
                else:
                    leaves.append(value.read().to(value.device, copy=True))
            owner = weights[name[1]] if name[0] == "weight" else name[1]
            optimizer.state[owner] = internals.tree_unflatten(leaves, layout)
        for group, values in zip(optimizer.param_groups, state.groups[index], strict=False):
            for key in self._own_keys.get(index, ()):
                group.pop(key, None)
                group.update({key: copy.deepcopy(values[key])} if key in values else {})


def _data(tensor: Tensor) -> Tensor:
    return internals.local(tensor).detach()


def _entries(optimizer: Optimizer) -> dict[Key, Any]:
    """An optimizer's state, under names that keep no weight alive."""
    numbers = {weight: number for number, weight in enumerate(weights_in(optimizer))}
    return {
        ("weight", numbers[owner]) if isinstance(owner, Tensor) else ("named", owner): entry
        for owner, entry in optimizer.state.items()
        if not isinstance(owner, Tensor) or owner in numbers
    }
