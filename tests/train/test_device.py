from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, built_in_trial, write_tiny_study

import normlab
from normlab.train import device
from normlab.train.user_models.task_problem import TaskProblem

pytestmark = pytest.mark.slow

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture
def machine(monkeypatch):
    def set_up(gpus, mps, has_driver=True):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0 and has_driver)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)

    return set_up


@pytest.mark.parametrize(
    ("name", "gpus", "mps", "expected"),
    [
        ("auto", 2, True, ["cuda:0", "cuda:1", "cuda:0"]),
        ("auto", 0, True, ["mps"] * 3),
        ("auto", 0, False, ["cpu"] * 3),
        ("cuda:1", 2, False, ["cuda:1"] * 3),
        ("cpu", 2, True, ["cpu"] * 3),
    ],
)
def test_the_first_three_workers_devices(machine, name, gpus, mps, expected):
    machine(gpus, mps)
    assert [device.prepare_device(name, slot) for slot in range(3)] == expected


@pytest.mark.parametrize(("name", "gpus"), [("cuda", 0), ("cuda:2", 2), ("mps", 2)])
def test_a_missing_device_is_refused(machine, name, gpus):
    machine(gpus, mps=False)
    with pytest.raises(normlab.InputError, match="no such device"):
        device.prepare_device(name)


def test_auto_passes_over_a_gpu_that_torch_cannot_use(machine):
    machine(2, mps=False, has_driver=False)
    assert device.prepare_device("auto") == "cpu"


def test_float64_batches_become_float32_for_mps(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda self, _, kind, copy: kind or self.dtype)
    batch = [torch.zeros(1, dtype=torch.float64), torch.zeros(1, dtype=torch.int64)]
    assert TaskProblem._copied(SimpleNamespace(device="mps"), batch) == [torch.float32, torch.int64]


def test_the_tenth_model_of_a_process_is_still_compiled(corpus, monkeypatch):
    graphs, compile = [], torch.compile

    def counting(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda loss: compile(loss, backend=counting))
    for placement in ("pre", "post"):
        graphs.clear()
        values = {"model.placement": placement, "model.depth": 1, "train.compile": True}
        with torch._dynamo.config.patch(recompile_limit=1):  # the tenth comes second
            next(built_in_trial(values, corpus).updates())
        assert graphs


@pytest.mark.usefixtures("no_figure_files")
def test_auto_trains_on_what_there_is_and_records_it():
    result = normlab.run(write_tiny_study(), device="auto", jobs=1)
    has_mps = torch.backends.mps.is_available()
    found = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    assert [run["environment"]["device"] for run in result.runs] == [found] * 2


def test_the_loop_reads_nothing_back_from_the_device(corpus):
    """A meta tensor has no values, so reading one raises."""
    values = {"model.depth": 1, "train.steps": 3, "train.optimizer": "sgd", "train.z_loss": 0.1}
    updates = list(built_in_trial(values, corpus, device="meta").updates())
    assert [update.loss.is_meta for update in updates] == [True] * 3


@needs_cuda
@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [({}, 1e-3), ({"train.precision": "bfloat16"}, 3e-2), ({"train.compile": True}, 1e-3)],
)
def test_a_gpu_follows_the_cpu(changes, tolerance):
    study = write_tiny_study()
    on_cpu = normlab.run(study, out="cpu")
    on_gpu = normlab.run(study, set=changes, device="cuda", out="gpu")
    assert [run["environment"]["device"] for run in on_gpu.runs] == ["cuda"] * 2
    expected = pytest.approx([run["loss"] for run in on_cpu.runs], rel=tolerance)
    assert [run["loss"] for run in on_gpu.runs] == expected


@needs_cuda
@pytest.mark.parametrize("name", ["language_model.py:LanguageModel", "shapes.py:task"])
def test_an_own_model_is_checked_on_a_gpu(name):
    changes = {"train.steps": 100, "model.args.depth": 2}
    result = normlab.check(ROOT / "examples" / name, 3e-3, set=changes, seeds=2, device="cuda")
    assert result.complete and all(run["loss"] < run["initial_loss"] for run in result.runs)


@needs_cuda
def test_the_loop_never_waits_for_a_gpu(corpus):
    updates = built_in_trial({"train.steps": 5}, corpus, device="cuda:0").updates()
    next(updates)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(updates)) == 4
    finally:
        torch.cuda.set_sync_debug_mode("default")
