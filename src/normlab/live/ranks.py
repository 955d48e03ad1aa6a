"""The processes of a distributed run: which one speaks, and how they agree."""

import contextlib
import math
import os
import sys
from collections.abc import Sequence

import torch
from torch import distributed, nn

from normlab.core.text import printable


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    """A launcher sets both variables. RANK alone may be anything, such as a LoRA's."""
    if is_distributed():
        return distributed.get_rank()
    return int(os.environ.get("RANK", 0)) if "WORLD_SIZE" in os.environ else 0


def say(text: str) -> None:
    """On rank 0's standard error. A stream that fails must not end the training."""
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


def geometric_means(values: Sequence[float], model: nn.Module) -> list[float]:
    """Each over the ranks where it is not NaN. Every rank must call it, and gets the same."""
    if not is_distributed():
        return list(values)
    logs = torch.tensor(values, dtype=torch.float32, device=next(model.parameters()).device).log()
    sums = torch.stack([logs.nan_to_num(0, math.inf, -math.inf), (~logs.isnan()).float()])
    distributed.all_reduce(sums)
    return (sums[0] / sums[1]).exp().tolist()
