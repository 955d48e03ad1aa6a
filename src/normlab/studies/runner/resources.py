"""How many cores and how much memory there are to use, and how much a run needs."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from normlab.core.errors import InputError
from normlab.core.spec import RunSpec
from normlab.studies.runner.job import Job

MOST_PARAMETERS = 10_000_000_000
_PROCESS_BYTES = 400_000_000  # Python and torch, before any model
_MOST_SHARING = 4  # runs on one GPU
_SMALL_SHARE = 0.05  # a run that needs more of a GPU's memory keeps it busy alone
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [float(cores or 1)]
    for group in _control_groups("cpu", cgroups, membership):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            limits.append(quota[0] / quota[1])
    return max(1, math.floor(min(limits)))


def memory_limit(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """Bytes in the machine, or in the container if that has fewer."""
    limits = [int(psutil.virtual_memory().total)]
    for group in _control_groups("memory", cgroups, membership):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def memory_needed(spec: RunSpec, vocab: int) -> int:
    """A rough peak for one worker on a CPU, in bytes."""
    model = spec.model
    # Weights and gradients; training adds two moments, and copies of all three to checkpoint.
    copies = 9 if spec.train.steps else 2
    kept_by_block = 10 * model.width + (4 if model.activation == "swiglu" else 2) * model.hidden
    if model.dropout:  # the fused attention kernel has no dropout on a CPU
        kept_by_block += 3 * model.heads * model.context
    activations = spec.train.batch * model.context * (model.depth * kept_by_block + 3 * vocab)
    return _PROCESS_BYTES + 4 * (copies * model.parameters(vocab) + activations)


def check_fits(spec: RunSpec, vocab: int, in_this_memory: bool) -> None:
    model, parameters = spec.model, spec.model.parameters(vocab)
    size = f"A model of width {model.width:,} and depth {model.depth:,} has {parameters:,} weights"
    needed, limit = memory_needed(spec, vocab), memory_limit()
    if parameters > MOST_PARAMETERS:
        raise InputError(
            f"{size}, and would need about {needed / 1e9:,.1f} GB of memory. The limit is "
            f"{MOST_PARAMETERS:,} weights. Lower model.width or model.depth."
        )
    if in_this_memory and needed > limit:
        raise InputError(
            f"{size}. With batches of {spec.train.batch:,} x {model.context:,} tokens it needs "
            f"about {needed / 1e9:,.1f} GB of memory, and this machine has {limit / 1e9:,.1f} GB. "
            "Lower model.width, model.depth, model.context or train.batch."
        )


def workers_on_cpu(jobs: Sequence[Job], asked: int | None, note: Callable[[str], None]) -> int:
    wanted, needed = min(len(jobs), asked or usable_cores()), _largest_need(jobs)
    free = min(int(psutil.virtual_memory().available), memory_limit() - _PROCESS_BYTES)
    fitting = max(1, free // needed)
    if fitting < wanted:
        note(f"Using {fitting} of {wanted} workers: each needs about {needed / 1e9:.1f} GB.")
    return min(wanted, fitting)


def workers_on_accelerators(jobs: Sequence[Job], asked: int | None, free: Sequence[int]) -> int:
    """One a device, or several if the runs are small and there are cores to feed them."""
    is_small = _largest_need(jobs) <= _SMALL_SHARE * min(free)
    sharing = max(1, min(_MOST_SHARING, usable_cores() // len(free))) if is_small else 1
    return min(len(jobs), asked or sharing * len(free))


def _largest_need(jobs: Sequence[Job]) -> int:
    return max(j.target.bytes_needed if j.target else memory_needed(j.spec, j.vocab) for j in jobs)


def _control_groups(controller: str, cgroups: Path, membership: Path) -> Iterator[Path]:
    """This process's control group and those above it, in either version of the layout."""
    try:
        lines = membership.read_text(encoding="utf-8").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (cgroups / controllers / group for group in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """The numbers in a limit file; none if it is missing or says that there is no limit."""
    try:
        numbers = [int(word) for word in path.read_text(encoding="ascii").split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []
