"""What happens late in a run, across a resume, and in the places where people look."""

import copy
import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, saved
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
from torch import nn
from torch.nn import functional
from torch.utils.tensorboard import SummaryWriter
from watched import codes, fresh, only, train, watch

import normlab

pytestmark = pytest.mark.slow

RATE, EVENT = 5e-3, 200


def build(optimizer=torch.optim.AdamW, **options):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(2)]
    model = nn.Sequential(nn.Linear(8, 32), nn.Sequential(*layers), nn.Linear(32, 4))
    return model, optimizer(model.parameters(), RATE, **options)


def fit(model, optimizer, steps, rate=lambda _: RATE, change=lambda _, x, y: (x, y, 1)):
    for step in steps:
        x = torch.randn(32, 8)
        x, y, factor = change(step, x, x[:, :4].argmax(1))
        optimizer.param_groups[0]["lr"] = rate(step)
        (factor * functional.cross_entropy(model(x), y)).backward()
        optimizer.step(), optimizer.zero_grad()


def late(steps=300, **options):
    with watch() as watcher:
        fit(*build(), range(1, steps + 1), **options)
    return watcher, watcher.result().findings


def test_a_jump_of_the_rate_is_named_at_once_with_its_numbers():
    watcher, [first, *_] = late(rate=lambda n: RATE * (200 if n >= EVENT else 1))
    assert (first["code"], first["cause"]) == ("rate-jump", "rate") and first["step"] < EVENT + 10
    assert "At step 200 the rate jumped from 5e-3 to 1." in first["message"]
    assert "keep the rate at 5e-3" in first["remedy"] and watcher.status != "learning"


def test_a_bad_shard_is_a_spike_that_comes_back(capsys):
    def shard(step, x, y):
        return x, y.roll(int(EVENT <= step < EVENT + 30)), 1

    watcher, [spike] = late(400, change=shard)
    assert (spike["code"], spike["cause"]) == ("loss-spike", "batch")
    assert spike["message"].startswith("At step 200 ") and spike["step"] <= EVENT + 20
    assert EVENT + 30 < spike["until"] < 400 and watcher.status == "learning"
    assert f"By step {spike['until']} the run has come back." in capsys.readouterr().err


def test_one_that_stays_has_regressed():
    watcher, _ = late(400, change=lambda n, x, y: (x, y.roll(int(n >= EVENT)), 1))
    assert (codes(watcher), watcher.status) == (["loss-spike", "loss-regressed"], "failing")


def test_a_wild_gradient_is_named_with_a_clip_that_prevents_it():
    def run(clip=None):
        model, optimizer = build(torch.optim.SGD, momentum=0.9)
        if clip:
            optimizer.register_step_pre_hook(
                lambda *_: eval(clip, {"torch": torch, "model": model}) and None
            )
        with watch() as watcher:
            fit(
                model,
                optimizer,
                range(1, 260),
                lambda _: 0.03,
                lambda n, x, y: (x, y, 1 + 500 * (n == EVENT)),
            )
        return watcher.result().findings

    first = run()[0]
    assert first["cause"] == "gradient" and "The gradient at step 200 was" in first["message"]
    assert run(first["remedy"].partition("call ")[2].partition(" before")[0]) == []


PLANS = {
    "a warm restart": {"rate": lambda n: 4 * RATE * 0.98 ** (n % EVENT)},
    "harder data": {"change": lambda n, x, y: (x + (n >= EVENT) * torch.randn(32, 8), y, 1)},
    "data that grows harder": {
        "change": lambda n, x, y: (x + max(0, n - 100) / 400 * torch.randn(32, 8), y, 1)
    },
    "a larger weight on the loss": {"change": lambda n, x, y: (x, y, 1 + 499 * (n >= EVENT))},
    "a bad batch now and then": {"change": lambda n, x, y: (x, y.roll(int(n % 37 == 0)), 1)},
}


@pytest.mark.parametrize("plan", PLANS)
def test_what_people_plan_is_no_fault(plan):
    watcher, findings = late(400, **PLANS[plan])
    assert (findings, watcher.status) == ([], "learning")


def test_a_blow_up_is_measured_from_the_loss_before_any_update_also_in_a_sweep():
    def job(rate):
        torch.manual_seed(0)
        model, x = nn.Linear(4, 1), torch.randn(64, 4)
        optimizer, losses = torch.optim.SGD(model.parameters(), rate), []
        for _ in range(40):
            (loss := model(x).square().mean()).backward()
            optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
        return losses[0]

    with watch() as watcher:
        job(1e-3)
        first = job(1.1)
    assert f"gone from {first:.3g} to" in only(watcher, "loss-explodes")


def decay(step):
    return RATE * 0.995**step


@pytest.fixture(scope="module")
def first_half(tmp_path_factory):
    """A watched run's folder, and its model and optimizer."""
    folder, parts = tmp_path_factory.mktemp("first-half"), build()
    with normlab.watch(out=folder):
        fit(*parts, range(EVENT), decay)
    return folder, parts


@pytest.mark.parametrize(
    ("lost", "expected", "status"),
    [
        ("nothing", [], "learning"),
        ("weights", ["loss-regressed"], "failing"),
        ("optimizer", ["optimizer-reset"], "learning"),
        ("schedule", ["schedule-restarted"], "learning"),
    ],
)
def test_a_resume_continues_its_record_and_names_what_it_lost(first_half, lost, expected, status):
    shutil.copytree(first_half[0], "out")
    parts, resumed = copy.deepcopy(first_half[1]), build()
    for name, part, earlier in zip(["weights", "optimizer"], resumed, parts, strict=True):
        part.load_state_dict((part if name == lost else earlier).state_dict())
    with normlab.watch(out="out") as watcher:
        fit(
            *resumed,
            range(EVENT, EVENT + 32),
            lambda n: decay(n - EVENT * (lost == "schedule")) / 10 ** (lost == "weights"),
        )
    result = json.loads(Path("out/results.json").read_text())
    assert (result["steps"], result["resumes"], result["status"]) == (EVENT + 32, [EVENT], status)
    steps = [reading["step"] for reading in result["readings"]]
    assert steps == sorted(set(steps)) and steps[0] == 0 and codes(watcher) == expected
    assert not Path("out/earlier").exists()


def test_a_resume_from_an_older_checkpoint_finds_its_folder_and_keeps_the_steps_after_it():
    parts = build()
    with normlab.watch():
        fit(*parts, range(100))
        checkpoint = copy.deepcopy(parts)
        fit(*parts, range(100))
    with normlab.watch() as watcher:
        fit(*checkpoint, range(40))
    [folder] = Path("normlab-runs").iterdir()
    assert (watcher.result().steps, watcher.result().resumes, codes(watcher)) == (140, [100], [])
    assert json.loads((folder / "earlier/results.json").read_text())["steps"] == 200


@pytest.mark.parametrize("optimizer", [{}, {"optimizer": torch.optim.SGD, "momentum": 0.9}])
def test_stale_weights_are_seen_within_one_process(optimizer):
    with watch() as watcher:
        fit(*(parts := build(**optimizer)), range(EVENT))
        model, resumed = build(**optimizer)
        resumed.load_state_dict(parts[1].state_dict())
        fit(model, resumed, range(12))
    assert "load_state_dict" in only(watcher, "loss-regressed")
    assert watcher.result().steps == EVENT + 12


def test_on_finding_hears_each_finding_once_and_may_end_the_run():
    heard = []
    with watch(on_finding=heard.append) as watcher:
        train(*fresh(), 24)
    assert heard == watcher.result().findings and heard[0]["code"] == "signal-lost"
    with pytest.raises(ZeroDivisionError), watch(on_finding=lambda _: 1 / 0):
        train(*fresh(), 24)


def test_tensorboard_gets_the_measures_in_the_scripts_own_file():
    with watch(log="tensorboard") as watcher, SummaryWriter("logs") as writer:
        train(*fresh(), 18, after_step=lambda step: writer.add_scalar("own", step, step))
    assert len([*Path("logs").iterdir()]) == 1
    events = EventMultiplexer().AddRunsFromDirectory("logs").Reload()
    logged = {each.step: each.value for each in events.Scalars(".", "normlab/gradient/block-01")}
    readings = {each["step"]: each["gradient"][0] for each in watcher.result().readings}
    assert logged == pytest.approx(readings, rel=1e-5) and len(events.Scalars(".", "own")) == 18
    assert (
        b"signal-lost"
        in events.Tensors(".", "normlab/findings/text_summary")[-1].tensor_proto.string_val[0]
    )


def test_a_logger_that_the_script_never_opens_is_named(capsys):
    with watch(log=["wandb", "tensorboard"]):
        train(*fresh(depth=2), 2)
    errors = capsys.readouterr().err
    assert "Call wandb.init()" in errors and "no SummaryWriter was open" in errors


def test_wandb_gets_the_measures_and_keeps_the_scripts_steps(tmp_path):

    script = saved(
        "import wandb\nfrom watched import *\n"
        "run = wandb.init(mode='offline')\n"
        "train(*fresh(), 18, after_step=lambda step: wandb.log({'own': step}))\n"
        "print(run.step, run.summary['normlab/status'], run.summary['normlab/step'], "
        "run.summary['normlab/findings'].split()[0], run.summary['normlab/gradient/block-06'] > 0)",
        "train.py",
    )
    own = {"PYTHONPATH": str(ROOT / "tests"), "WANDB_MODE": "offline", "HOME": str(tmp_path)}
    command = [sys.executable, "-m", "normlab", "watch", "--log", "wandb", script]
    own["WANDB_ERROR_REPORTING"] = "false"
    done = subprocess.run(command, env=os.environ | own, capture_output=True, text=True)
    assert done.stdout.startswith("18 collapsed 16 signal-lost: True\n"), done.stderr
    assert "Logging to" not in done.stderr


@pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, functools.partial(torch.optim.Adagrad, lr=0.05)]
)
def test_the_next_fold_and_a_phase_with_a_frozen_body_are_no_fault(kind):
    model, _ = build()
    start = copy.deepcopy(model.state_dict())
    with watch() as watcher:
        for _ in range(2):
            model.load_state_dict(start)
            fit(model, kind(model.parameters()), range(120))
        model(torch.randn(2, 8)).square().mean().backward()  # leaves the body a gradient for good
        model[:2].requires_grad_(False)
        fit(model, torch.optim.AdamW(model[2].parameters()), range(40))
    assert (codes(watcher), watcher.status) == ([], "learning")


def test_a_solved_task_beside_an_open_one_is_no_collapse():
    class TwoTasks(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList(build()[0] for _ in range(2))

        def forward(self, x):
            return [head(x) for head in self.heads]

    model = TwoTasks()
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    with watch(stop=True) as watcher:
        for step in range(120):
            x = torch.randn(32, 8)
            solved, unsolved = (functional.cross_entropy(y, x[:, :4].argmax(1)) for y in model(x))
            (unsolved + solved * (1e-5 if step > 80 else 1)).backward()
            optimizer.step(), optimizer.zero_grad()
    assert (codes(watcher), watcher.result().steps) == ([], 120)
