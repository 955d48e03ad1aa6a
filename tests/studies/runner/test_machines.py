"""Other systems, GPUs and clusters, as far as they can be made up on one CPU."""

import errno
import gc
import subprocess
import sys
import weakref

import pytest
from helpers import saved, write_tiny_study
from own_targets import validated

import normlab
from normlab.core.paths import command_line
from normlab.core.spec import RunSpec
from normlab.studies.runner import cluster, pool, resources, worker
from normlab.studies.runner.job import Job, Message

pytestmark = [pytest.mark.slow, pytest.mark.fresh_workers]

LOADER = """
import collections, torch, normlab

Example = collections.namedtuple("Example", "x y")
SLOPE = 3

class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return Example(torch.tensor([index / 8]), torch.tensor([SLOPE * index / 8]))

def task(method):
    options = {"num_workers": 1, "multiprocessing_context": method} if method != "none" else {}
    return normlab.Task(
        lambda: torch.nn.Linear(1, 1),
        torch.utils.data.DataLoader(Points(), 2, **options),
        lambda model, batch: (model(batch.x) - batch.y).square().mean(),
        validation=[Example(torch.ones(2, 1), torch.ones(2, 1))],
    )
"""


def job(device="cpu", **model):
    places = {"data_folder": "", "data_id": "", "out": "", "bundle_folder": "", "model": {}}
    shape = {"spec": RunSpec(model=model), "vocab": 1024, "scored_tokens": 9}
    return Job(id="", label="", seed=0, device=device, **shape, **places)


@pytest.mark.usefixtures("no_figure_files")
def test_a_loaders_spawned_processes_get_the_users_classes():
    study = {"model.target": f"{saved(LOADER, 'points.py')}:task", "train.steps": 3, "seeds": 1}
    result = normlab.run(study | {"vary": {"model.args.method": ["none", "spawn"]}}, jobs=1)
    plain, spawned = result.runs
    assert spawned["error"] is None and spawned["loss"] == plain["loss"]


def test_a_cpu_worker_sees_no_gpu_and_none_of_the_nannys_settings(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    on_cpu, on_gpu = map(pool.worker_environment, ("cpu", "cuda"))
    assert (on_cpu["CUDA_VISIBLE_DEVICES"], on_gpu["CUDA_VISIBLE_DEVICES"]) == ("-1", "0")
    assert int(on_cpu["MALLOC_TRIM_THRESHOLD_"]) > 1e8


def test_a_worker_is_retired_after_an_error_on_a_gpu(monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr("normlab.studies.runner.handlers.handle", fail)
    assert worker._outcome(job("cuda"), print, bool).retire


def test_auto_checks_the_memory_once_it_finds_only_a_cpu(monkeypatch):
    monkeypatch.setattr(pool.LocalPool, "run", lambda *_: [(None, Message(kind="answered"))])
    monkeypatch.setattr(resources, "memory_limit", lambda: 10**9)
    with pytest.raises(normlab.InputError, match=r"this machine has 1\.0 GB"):
        pool.LocalPool().fit([job("auto", width=2048)], None, print)


def test_dask_processes_on_one_machine_take_different_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    first, second = [], []
    assert [cluster.claim_slot(held) for held in (first, second, first)] == [0, 1, 2]
    second[0].release()
    assert cluster.claim_slot(first) == 1


def test_validating_a_model_does_not_keep_it_alive(corpus):
    saved(
        "import builtins, torch\n"
        "def make(vocab):\n"
        "    model = torch.nn.Sequential(torch.nn.Embedding(vocab, vocab), torch.nn.Tanh())\n"
        "    builtins.built.add(model[0].weight)\n"
        "    return model",
        "model.py",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("builtins.built", built := weakref.WeakSet(), raising=False)
        validated("model.py:make", corpus)
    gc.collect()
    assert not built


def test_a_full_temporary_folder_is_named(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.mkdtemp", refuse)
    with pytest.raises(normlab.StorageError, match="temporary folder: No space left"):
        normlab.run(write_tiny_study())


def test_a_printed_command_is_quoted_for_windows(monkeypatch):
    words = ["normlab", "C:\\my files\\", "train.lr=[1,2]", "a&b", 'say "hi"', ""]
    monkeypatch.setattr(sys, "platform", "win32")
    line = command_line(words)
    assert line.startswith(subprocess.list2cmdline(words[:2]))
    assert line.endswith(' "train.lr=[1,2]" "a&b" "say ""hi""" ""')
