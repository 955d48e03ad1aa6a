from pathlib import Path

import pytest
from helpers import saved

from normlab.core import machine
from normlab.core.spec import RunSpec
from normlab.studies.runner import resources
from normlab.studies.runner.job import Job


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "5000"}, 2, 5000),
        ("0::/", {"cpu.max": "50000 100000", "memory.max": "max"}, 1, None),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3, None),
        (
            "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "400000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "7000",
            },
            4,
            7000,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, None),
    ],
)
def test_a_containers_limits_are_respected(monkeypatch, membership, files, cores, memory):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    for name, content in files.items():
        saved(content, f"cgroups/{name}")
    places = Path("cgroups"), saved(membership, "membership")
    assert machine.usable_cores(*places) == cores
    assert machine.memory_limit(*places) == (memory or resources.psutil.virtual_memory().total)


def test_workers_are_limited_by_memory_and_the_user_is_told(monkeypatch):
    places = {"data_folder": "", "data_id": "", "out": "", "bundle_folder": "", "model": {}}
    job = Job(id="", label="", seed=0, spec=RunSpec(), vocab=1024, scored_tokens=9, **places)
    monkeypatch.setattr(resources, "memory_limit", lambda: 1_500_000_000)
    notes = []
    assert resources.workers_on_cpu([job] * 9, 8, notes.append) == 2
    assert notes == ["Using 2 of 8 workers: each needs about 0.5 GB."]


@pytest.mark.parametrize(
    ("width", "gpus", "cores", "asked", "workers"),
    [
        (64, 1, 16, None, 4),
        (64, 2, 16, None, 8),
        (64, 4, 8, None, 8),
        (64, 8, 2, None, 8),
        (2048, 2, 16, None, 2),
        (2048, 2, 16, 6, 6),
    ],
)
def test_runs_spread_over_gpus_and_small_ones_share(
    monkeypatch, width, gpus, cores, asked, workers
):
    places = {"data_folder": "", "data_id": "", "out": "", "bundle_folder": "", "model": {}}
    spec = RunSpec(model={"width": width})
    job = Job(id="", label="", seed=0, spec=spec, vocab=1024, scored_tokens=9, **places)
    monkeypatch.setattr(resources, "usable_cores", lambda: cores)
    assert resources.workers_on_accelerators([job] * 99, asked, [80 * 10**9] * gpus) == workers
