"""What torch.distributed and FSDP ask of a watcher."""

import math
import os
import sys
from collections.abc import Sequence

import torch
from torch import distributed, nn

_KEY = "normlab/watchers"


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    return distributed.get_rank() if is_distributed() else int(os.environ.get("RANK", 0))


def geometric_means(values: Sequence[float], model: nn.Module) -> list[float]:
    """Each over the ranks where it is not NaN. Every rank must call it, and gets the same."""
    if not is_distributed():
        return list(values)
    logs = torch.tensor(values, dtype=torch.float32, device=next(model.parameters()).device).log()
    sums = torch.stack([logs.nan_to_num(0, math.inf, -math.inf), (~logs.isnan()).float()])
    distributed.all_reduce(sums)
    return (sums[0] / sums[1]).exp().tolist()


def has_flat_shards(model: nn.Module) -> bool:
    """FSDP's wrapper class, which cannot run between a backward pass and its update."""
    return _has(model, "FullyShardedDataParallel")


def is_sharded(model: nn.Module) -> bool:
    return (
        has_flat_shards(model)
        or _has(model, "FSDPModule")
        or any(hasattr(weight, "to_local") for weight in model.parameters())
    )


def reshard(model: nn.Module) -> None:
    """Weights that a forward pass left gathered would miss the next update."""
    if _has(model, "FSDPModule"):
        for module in model.modules():
            if isinstance(module, sys.modules["torch.distributed.fsdp"].FSDPModule):
                module.reshard()


def check_in() -> None:
    """Call it before the first forward pass, which no rank can finish before all have begun."""
    distributed.distributed_c10d._get_default_store().add(_KEY, 1)


def every_rank_watches() -> bool:
    """A sharded model runs on all ranks together, so one rank alone would wait for ever."""
    watchers = distributed.distributed_c10d._get_default_store().add(_KEY, 0)
    return watchers > 0 and watchers % distributed.get_world_size() == 0


def _has(model: nn.Module, kind: str) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and any(isinstance(m, getattr(fsdp, kind)) for m in model.modules())
