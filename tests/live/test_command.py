import csv
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import COMMAND, ROOT, saved, write_tiny_study
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
from watched import fresh, train

import normlab

COLLAPSES = "from watched import *\ntrain(*fresh(), {steps})\n"


@pytest.fixture(autouse=True)
def _helpers_can_be_imported(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))


def run(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, **options)


def watch(*arguments, **options):
    return run(*COMMAND, "watch", *arguments, **options)


def results(folder="out"):
    return json.loads(Path(folder, "results.json").read_text())


def test_the_readmes_example_says_what_the_readme_quotes():
    done = watch("--stop", ROOT / "examples/collapse.py")
    assert done.returncode == 1
    readme = " ".join((ROOT / "README.md").read_text("utf-8").split())
    cause = done.stderr.splitlines()[0].partition(", which are")[2]
    assert "post-norm" in cause and cause in readme
    assert results("normlab-runs/watch-collapse")["ending"] == "stopped"


def test_a_script_runs_as_under_python_with_its_arguments_streams_and_exit_code():
    saved("NAME = 'beside'", "my project/neighbour.py")
    script = saved(
        "import os, pickle, sys, neighbour\n"
        "print('torch' in sys.modules, __name__, sys.argv, neighbour.NAME, input())\n"
        "class Own: pass\n"
        "print(type(pickle.loads(pickle.dumps(Own()))), os.path.isabs(__file__))\n"
        "print('its own', file=sys.stderr)\n"
        f"os.chdir('my project')\n{COLLAPSES.format(steps=12)}sys.exit(7)",
        "my project/train.py",
    )
    arguments = ["--out", "theirs", "--help", "--json", "--", "-x", "", "a b", "--version"]
    alone = run(sys.executable, script, *arguments, input="typed")
    watched = watch("--out", "out", script, *arguments, input="typed")
    assert (watched.returncode, watched.stdout) == (7, alone.stdout) and "typed" in alone.stdout
    assert [s for s in watched.stderr.splitlines() if not s.startswith("normlab:")] == ["its own"]
    assert (results()["status"], results()["ending"]) == ("collapsed", "interrupted")


def test_a_scripts_error_has_pythons_own_traceback():
    script = saved("def fail():\n    1 / 0\nfail()", "train.py")
    alone, watched = run(sys.executable, script), watch(script)
    assert (watched.returncode, watched.stderr) == (1, alone.stderr)


def test_workers_that_a_loader_spawns_find_the_scripts_classes():
    script = saved(
        "from watched import *\n"
        "class Rows(list): pass\n"
        "if __name__ == '__main__':\n"
        "    options = dict(num_workers=1, multiprocessing_context='spawn')\n"
        "    print(sum(torch.utils.data.DataLoader(Rows([1, 2]), **options)).item())",
        "train.py",
    )
    done = watch(script)
    assert (done.returncode, done.stdout) == (0, "3\n") and "Nothing was watched" in done.stderr


def test_the_files_are_readable_after_a_kill_and_report_exports_them(cli):
    script = saved(COLLAPSES.format(steps=10**6), "train.py")
    with subprocess.Popen([*COMMAND, "watch", "--out", "out", script]) as process:
        try:
            while not (Path("out/results.json").exists() and results()["findings"]):
                assert process.poll() is None
                time.sleep(0.1)
        finally:
            process.kill()
    before = results()
    assert (before["status"], before["ending"]) == ("collapsed", "running")
    Path("out/report.html").unlink()

    code, output, _ = cli("report", "out", "--tensorboard", "logs", "--json")
    assert code == 0 and json.loads(output)["findings"] == before["findings"]
    assert "no longer depends on the input" in Path("out/report.html").read_text("utf-8")
    assert Path("out/figures/signal.png").stat().st_size > 5_000
    readings = results()["readings"]
    events = EventMultiplexer().AddRunsFromDirectory("logs").Reload()
    logged = [event.value for event in events.Scalars("watch", "signal/block-06")]
    assert logged == pytest.approx([reading["signal"][5] for reading in readings], abs=0, rel=1e-5)
    rows = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    heads = [float(row["signal"]) for row in rows if row["block"] == "head"]
    assert heads == [reading["head"] for reading in readings]


def test_a_second_run_never_replaces_the_firsts_report():
    for steps in (2, 4):
        with normlab.watch(progress=False):
            train(*fresh(), steps)
    assert [results(f"normlab-runs/watch-Model{end}")["steps"] for end in ("", "-2")] == [2, 4]


def test_a_folder_that_cannot_be_written_is_reported_once_and_training_goes_on(capsys):
    with normlab.watch(out="out") as watcher:
        saved("in the way", "out")
        train(*fresh(), 24)
    assert (watcher.status, watcher.result().steps) == ("collapsed", 24)
    assert capsys.readouterr().err.count("cannot be written") == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py"], "missing.py is no file"),
        (["python", "train.py"], "Name the script itself"),
        (["torchrun", "train.py"], "torchrun --nproc-per-node 2 -m normlab watch"),
        (["train.ipynb"], "with normlab.watch()"),
        (["--out", "train.py", "train.py"], "train.py is a file"),
        (["--sotp", "train.py"], "--sotp"),
    ],
)
def test_a_wrong_command_is_refused_before_the_script_runs(cli, arguments, cause):
    for name in ("train.py", "train.ipynb"):
        saved("open('ran', 'w')", name)
    code, _, errors = cli("watch", *arguments)
    assert code == 2 and cause in errors and not Path("ran").exists()


@pytest.mark.usefixtures("no_figure_files")
def test_a_study_and_a_watched_run_never_share_a_folder(cli):
    with normlab.watch(out="watched", progress=False):
        train(*fresh(), 2)
    code, _, errors = cli("run", write_tiny_study(), "--out", "watched")
    assert code == 2 and "watched run" in errors
    with pytest.raises(normlab.InputError, match="holds a study"):
        normlab.watch(out=ROOT / "tests/store/format-1/out")
