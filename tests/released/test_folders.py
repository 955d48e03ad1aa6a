"""Folders that release 0.1.0 wrote, beside the JSON that it printed for them."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import assert_keeps

import normlab

RELEASED = Path(__file__).parent / "0.1.0"
COMMANDS = json.loads((RELEASED / "commands.json").read_text())

pytestmark = pytest.mark.usefixtures("no_figure_files")


@pytest.fixture(autouse=True)
def _released_files():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)


def printed_then(name):
    return json.loads(Path(f"{name}.json").read_text())


@pytest.mark.parametrize("name", ["run-unfinished", "check", "task", "why"])
def test_a_folder_reports_the_same_as_json_and_as_attributes(name):
    result = normlab.report(name.removesuffix("-unfinished"), progress=False)
    then = printed_then(name)
    assert isinstance(result, normlab.Result) and result.report_path.is_file()
    assert result.finding.startswith(then.pop("finding").partition(":")[0])  # it may be reworded
    assert_keeps(result.to_dict(), then)
    assert_keeps({key: getattr(result, key) for key in then}, then)


def test_a_finished_study_reuses_every_run(cli):
    code, output, errors = cli(*shlex.split(COMMANDS["why"]), "--json")
    assert (code, "Training" in errors, "replaces the report" in errors) == (0, False, False)
    now, then = json.loads(output), printed_then("why")
    # A change that fails without the step needs no arm with it.
    assert {run["id"] for run in now["runs"]} < {run["id"] for run in then["runs"]}
    assert_keeps(now, then, but={"finding", "runs", "cells", "remaining_penalty"})


def test_a_finished_check_keeps_its_trials_and_gains_a_quick_look(cli):
    code, output, errors = cli(*shlex.split(COMMANDS["check"]), "--json")
    result = json.loads(output)
    assert (code, result["start"], "replaces the report" in errors) == (0, "learns", False)
    assert_keeps(result, printed_then("check"), but={"bytes_needed", "finding"})


def test_a_tasks_runs_are_trained_again_to_get_their_baseline(cli):
    result = json.loads(cli(*shlex.split(COMMANDS["task"]), "--json")[1])
    then = printed_then("task")
    arms = [run for run in then["runs"] if "train.lr" not in run["factors"]]
    assert result["verdict"] == then["verdict"]
    assert all(run["loss"] < run["baseline"] for run in result["runs"])
    assert_keeps(result["runs"], arms, but={"seconds", "environment"}, rel=1e-4)


def test_an_unfinished_study_with_a_users_placement_resumes(cli):
    code, output, errors = cli(*shlex.split(COMMANDS["run"]), "--json")
    assert code == 0 and "Training 2 runs" in errors and "6 already stored" in errors
    runs = json.loads(output)["runs"]
    assert [run["resumed_from_step"] for run in runs] == [0, 0, 0, 0, 0, 5, 0, 0]
    # Another CPU may round the new steps differently.
    varying = {"resumed_from_step", "seconds", "environment", "sample"}
    varying |= {"status"}  # the release called every short run collapsed
    assert_keeps(runs, printed_then("run")["runs"], but=varying, rel=1e-4)


def test_a_dry_run_has_its_fields():
    result = normlab.run("run.toml", out="run", dry_run=True, progress=False)
    varying = {"finding", "estimated_seconds", "workers"}
    assert_keeps(result.to_dict(), printed_then("dry-run"), but=varying)
    assert not hasattr(result, "runs")


def test_inspect_has_its_fields():
    varying = {"source", "gradient", "stream", "branch_to_skip"}  # with torch and its random state
    varying |= {"message", "finding"}  # prose, which may be reworded
    assert_keeps(normlab.inspect("encoder.py:build").to_dict(), printed_then("inspect"), varying)
