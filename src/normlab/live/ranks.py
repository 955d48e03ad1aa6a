"""The processes of a distributed run: which one speaks, and how they agree."""

import contextlib
import itertools
import math
import os
import sys
import time
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import distributed, nn

from normlab.core.text import printable
from normlab.probe import internals

ValueT = TypeVar("ValueT")
_MEETINGS = itertools.count()


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    """This process's rank. Without a launcher's WORLD_SIZE, RANK may be a LoRA's."""
    if is_distributed():
        return distributed.get_rank()
    return int(os.environ.get("RANK", 0)) if "WORLD_SIZE" in os.environ else 0


def count() -> int:
    return distributed.get_world_size() if is_distributed() else 1


def say(text: str) -> None:
    """Write to rank 0's standard error. A stream that fails must not end the training."""
    if rank():
        return
    line = f"normlab: {printable(text)}\n"
    stream, is_real = sys.stderr, sys.stderr is sys.__stderr__
    with contextlib.suppress(OSError, ValueError, AttributeError):
        stream.flush()
        if is_real:  # what stays in its buffer would fail again at the exit
            os.write(stream.fileno(), line.encode(stream.encoding, "backslashreplace"))
        else:
            stream.write(line)


def are_all_here(seconds: float) -> bool:
    """Whether every rank calls this in time. They agree, and one that never calls hangs nobody."""
    if not is_distributed():
        return True
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    store, key = internals.default_store(), f"normlab/{attempt}/{next(_MEETINGS)}"
    deadline, everyone = time.monotonic() + seconds, count()
    arrived = store.add(key, 1)
    while arrived < everyone and time.monotonic() < deadline:
        time.sleep(0.01)
        arrived = store.add(key, 0)
    answer = store.compare_set(f"{key}/met", "", "yes" if arrived >= everyone else "no")
    return bool(answer == b"yes")


def device_for(model: nn.Module) -> torch.device:
    """The device for what ranks exchange. NCCL needs a GPU, even with offloaded weights."""
    if is_distributed() and distributed.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return next(model.parameters()).device


def summed(values: list[float], device: torch.device) -> list[float]:
    if not is_distributed():
        return values
    distributed.all_reduce(sums := torch.tensor(values, dtype=torch.float64, device=device))
    return sums.tolist()


def from_first(value: ValueT, device: torch.device) -> ValueT:
    """Rank 0's value, on every rank."""
    values = [value]
    if is_distributed():
        distributed.broadcast_object_list(values, 0, device=device)
    return values[0]


def geometric_means(values: Sequence[float], model: nn.Module) -> list[float]:
    """Each value's mean over the ranks where it is not NaN. Every rank must call it."""
    if not is_distributed():
        return list(values)
    logs = torch.tensor(values, dtype=torch.float32, device=device_for(model)).log()
    sums = torch.stack([logs.nan_to_num(0, math.inf, -math.inf), (~logs.isnan()).float()])
    distributed.all_reduce(sums)
    return (sums[0] / sums[1]).exp().tolist()
