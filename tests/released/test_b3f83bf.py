"""Folders and states that commit b3f83bf wrote, beside the JSON that it printed for them."""

import json
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_keeps

import normlab

RELEASED = Path(__file__).parent / "b3f83bf"
COMMANDS = json.loads((RELEASED / "commands.json").read_text())

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figure_files")]


@pytest.fixture(autouse=True)
def _released_files():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)


def printed_then(name):
    return json.loads(Path(f"{name}.json").read_text())


@pytest.mark.parametrize("name", ["scheme", "quick", "fine-tune"])
def test_a_study_reports_the_same(name):
    assert_keeps(normlab.report(name, progress=False).to_dict(), printed_then(name), {"finding"})


def test_a_watched_run_reports_the_same():
    result, then = normlab.report("watch", progress=False), printed_then("watch")
    assert_keeps(result.to_dict(), then, but={"finding", "command"})
    assert then["findings"][0]["message"] in result.finding
    assert "SECRET" in then["command"] and "train.py --epochs 3 --hf-token=" in result.command
    files = (path for path in Path("watch").rglob("*") if path.is_file())
    assert not [path for path in files if b"SECRET" in path.read_bytes()]


def test_looks_by_the_old_rule_are_taken_again_and_none_is_lost(cli):
    stored = {path: path.read_bytes() for path in Path("quick/normlab-store/runs").iterdir()}
    code, output, errors = cli(*shlex.split(COMMANDS["quick"]), "--json")
    now, then = json.loads(output), printed_then("quick")
    assert (code, "Training" in errors, now["start"]) == (0, True, then["start"])
    assert all(path.read_bytes() == content for path, content in stored.items())


def test_only_the_runs_of_the_automatic_warmups_old_rule_are_trained_again_and_none_is_lost(cli):
    stored = {path: path.read_bytes() for path in Path("scheme/normlab-store/runs").iterdir()}
    code, output, errors = cli(*shlex.split(COMMANDS["scheme"]), "--json")
    now, then = (
        [run for run in each["runs"] if run["factors"]["train.warmup"] != "auto"]
        for each in (json.loads(output), printed_then("scheme"))
    )
    assert code == 0 and f"; {len(then)} already stored" in errors and 0 < len(then) < len(stored)
    assert_keeps(now, then)
    assert all(path.read_bytes() == content for path, content in stored.items())


def test_a_fine_tune_with_the_released_settings_has_the_same_model(cli):
    settings = ["--set", "model.context=32", "--set", "train.beta2=0.95"]
    code, output, errors = cli(*shlex.split(COMMANDS["fine-tune"]), *settings, "--json")
    now, then = json.loads(output), printed_then("fine-tune")
    assert code == 0, errors
    # Its table repeats five texts, so it is split anew.
    assert_keeps(now["cells"][0]["target"], then["cells"][0]["target"], but={"id", "bytes_needed"})


@pytest.mark.parametrize(("name", "rows"), [("auto-warmup", 8), ("auto-warmup-small-batches", 2)])
def test_a_state_saved_in_mid_warmup_goes_on_with_the_same_rates(name, rows):
    script, state = runpy.run_path("train.py"), torch.load(f"{name}.pt")
    model, optimizer = script["build"](0.02)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
    scheduler = normlab.AutoWarmup(optimizer, model, decay, progress=False)
    for key, part in {"model": model, "optimizer": optimizer, "scheduler": scheduler}.items():
        part.load_state_dict(state[key])
    rates = []
    for step in range(20, 40):
        script["update"](model, optimizer, step, rows)
        scheduler.step()
        rates += scheduler.get_last_lr()
    assert rates == pytest.approx(printed_then("auto-warmup")[name], rel=1e-2)
