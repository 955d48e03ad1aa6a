"""Real commands, stopped in every way that a laptop stops them."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from helpers import saved, write_tiny_study
from studies.processes import UNPAINTED, wait_until

import normlab
from normlab.train import trial

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figure_files")]

resource = pytest.importorskip("resource", reason="Windows has no such signals and limits")

# While the file "hold" exists this trains slowly, so that a test can act in mid-run on any machine.
HELD_BACK = """\
import os, pathlib, sys, time
from normlab import Placement

if trial := sys.modules.get("normlab.train.trial"):
    # From a file's name, since a variable or a file's content would give the runs other names.
    trial.CHECKPOINT_SECONDS = float(os.listdir("save-every")[0])

class HeldBack(Placement):
    def sublayer(self, x, f, norm):
        if trial and x.requires_grad is True and pathlib.Path("hold").exists():
            pathlib.Path(f"training-{os.getpid()}").touch()
            time.sleep(0.1)
        return x + f(norm(x))
"""
CHANGES = {"model.placement": "held.py:HeldBack", "model.dropout": 0.1, "train.steps": 100}
RUN = [*UNPAINTED, "run", "tiny.toml", "--out", "out", "--json"]
RUN += [f"--set={key}={value}" for key, value in CHANGES.items()]


def set_up(folder):
    write_tiny_study(folder)
    saved(HELD_BACK, folder / "held.py"), saved("", folder / "save-every/1e9")


def checkpoint_every(seconds):
    next(Path("save-every").iterdir()).rename(f"save-every/{seconds}")


def run_to_the_end():
    """The same study from this process, whose workers start sooner."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial, "CHECKPOINT_SECONDS", trial.CHECKPOINT_SECONDS)  # held.py sets it
        return normlab.run("tiny.toml", set=CHANGES, out="out", jobs=1).runs


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    set_up(folder := tmp_path_factory.mktemp("undisturbed"))
    with contextlib.chdir(folder):
        return [run["loss"] for run in run_to_the_end()]


@pytest.fixture
def start():
    set_up(Path())
    started = []

    def start(jobs=2, save_every=1e9, file_size_limit=resource.RLIM_INFINITY):
        def as_in_a_terminal():
            signal.signal(signal.SIGINT, signal.default_int_handler)
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))

        checkpoint_every(save_every)
        process = subprocess.Popen(
            [*RUN, "--jobs", str(jobs)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
            start_new_session=True,
            preexec_fn=as_in_a_terminal,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def workers_in_mid_run(start, **options):
    Path("hold").touch()
    process = start(**options)
    pattern = "out/normlab-store/checkpoints/*.safetensors" if options else "training-*"
    wait_until(lambda: len(list(Path().glob(pattern))) == 2 or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()
    return process, psutil.Process(process.pid).children()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def finish(process):
    output, errors = process.communicate(timeout=180)
    assert process.returncode == 0, errors
    return json.loads(output)["runs"]


def assert_resumes_exactly(undisturbed, resumed_runs):
    Path("hold").unlink(missing_ok=True)
    checkpoint_every(1e9)
    runs = run_to_the_end()
    assert [run["loss"] for run in runs] == undisturbed
    assert sum(run["resumed_from_step"] > 0 for run in runs) == resumed_runs
    assert not [*Path("out").rglob("checkpoints/*"), *Path("out").rglob("*.partial")]


def test_ctrl_c_saves_and_exits_130(start, undisturbed):
    process, workers = workers_in_mid_run(start)
    os.killpg(process.pid, signal.SIGINT)
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, output, "Traceback" in errors) == (130, "", False)
    assert all(map(is_gone, workers))
    assert_resumes_exactly(undisturbed, resumed_runs=2)


def test_workers_save_and_exit_when_their_parent_is_killed(start, undisturbed):
    process, workers = workers_in_mid_run(start)
    process.kill()
    wait_until(lambda: all(map(is_gone, workers)))
    assert_resumes_exactly(undisturbed, resumed_runs=2)


def test_killing_everything_loses_only_the_last_steps(start, undisturbed):
    process, _ = workers_in_mid_run(start, save_every=0)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert_resumes_exactly(undisturbed, resumed_runs=2)


def test_a_killed_worker_fails_its_run_alone(start, undisturbed):
    process, workers = workers_in_mid_run(start, save_every=0.01)
    workers[0].kill()
    Path("hold").unlink()
    runs = json.loads(process.communicate(timeout=180)[0])["runs"]
    [failed] = [run for run in runs if run["status"] == "failed"]
    assert (process.returncode, "SIGKILL" in failed["error"]) == (1, True)
    assert_resumes_exactly(undisturbed, resumed_runs=1)


def test_a_disk_that_refuses_a_write_stops_the_study_with_the_cause(start, undisturbed):
    process = start(jobs=1, save_every=0, file_size_limit=60_000)
    _, errors = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in errors) == (1, False)
    assert "Cannot write" in errors and "checkpoints" in errors
    assert_resumes_exactly(undisturbed, resumed_runs=0)


def test_a_second_command_on_the_folder_waits_and_then_reuses(start, undisturbed):
    first, _ = workers_in_mid_run(start)
    second = start()
    assert "Waiting for it to finish" in second.stderr.readline()
    Path("hold").unlink()
    runs = finish(first)
    assert finish(second) == runs
    assert [run["loss"] for run in runs] == undisturbed


def test_sigterm_saves_and_leaves_no_temporary_folder(start, monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("temporary").resolve()))
    process, _ = workers_in_mid_run(start)
    assert list(Path("temporary").glob("normlab-*"))
    process.terminate()
    assert process.wait(30) == 143 and not list(Path("temporary").glob("normlab-*"))
    assert list(Path("out/normlab-store/checkpoints").iterdir())
