"""The cores and memory that this process may use, and the environment of its workers.

joblib's count of cores is not used: it misses a nested cgroup's quota.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_ONE_THREAD = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
# Else glibc hands each step's tensors back to the system, above all as Dask's nanny sets it up.
_KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def worker_environment(device: str = "cpu") -> dict[str, str]:
    environment = os.environ | dict.fromkeys(_ONE_THREAD, "1") | _KEEP_FREED_MEMORY
    if device == "cpu":  # else a model that picks its own device would take a GPU
        environment["CUDA_VISIBLE_DEVICES"] = "-1"
    # This process may have found normlab through a change to sys.path.
    home = Path(__file__).parents[2]
    if home.name not in ("site-packages", "dist-packages"):
        paths = [str(home), environment.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment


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
    if hasattr(os, "sysconf"):  # a watched process may not have psutil
        limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    else:
        import psutil

        limits = [int(psutil.virtual_memory().total)]
    for group in _control_groups("memory", cgroups, membership):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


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
