import csv
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import COMMAND, ROOT, posix_only, saved, write_tiny_study
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
from watched import BAD_RATE, GOOD_RATE, fresh, train

import normlab

pytestmark = pytest.mark.slow

COLLAPSES = "from watched import *\ntrain(*fresh(dropout=0.0), {steps})\n"


@pytest.fixture(autouse=True)
def _helpers_can_be_imported(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))


def run(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, **options)


def watch(*arguments, **options):
    return run(*COMMAND, "watch", *arguments, **options)


def results(folder="out"):
    return json.loads(Path(folder, "results.json").read_text())


def once_ended():
    """The results, after the process that writes them has noticed the end and let go."""
    deadline = time.monotonic() + 120
    # A short run can be killed before that process has written anything.
    while not Path("out/results.json").exists() or results()["ending"] == "running":
        assert time.monotonic() < deadline
        time.sleep(0.1)
    with FileLock("out/normlab-store/watching.lock"):
        return results()


def test_the_readmes_example_says_what_the_readme_quotes():
    done = watch("--stop", ROOT / "examples/collapse.py")
    flags = ["--rescue", "--rescue-memory", "1", "--out", "out"]
    rescued = watch(*flags, ROOT / "examples/collapse.py", "--steps", 24)
    assert (done.returncode, rescued.returncode) == (1, 0)
    readme = " ".join((ROOT / "README.md").read_text("utf-8").split())
    _, finding, rescue, *_ = rescued.stderr.splitlines()
    cause, plan = finding.partition(", which are")[2], re.search("the run goes.*bears", rescue)[0]
    assert "post-norm" in cause and cause in readme and cause in done.stderr and plan in readme
    result = results("normlab-runs/watch-collapse")
    assert result["ending"] == "stopped" and result["steps"] <= 20
    assert results()["rescues"][0]["back_to"] == 0 and "--rescue" in results()["command"]
    assert "of a budget of 1.0 GB" in rescued.stderr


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
    before = once_ended()
    assert (before["status"], before["ending"]) == ("collapsed", "killed")
    assert before["finding"].startswith("Killed after")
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
        (["pkg.train"], "normlab watch -m pkg.train"),
        (["--", "job.sh"], "normlab watch -- bash job.sh"),
        (["--log", "mlflow", "train.py"], "Choose from: wandb, tensorboard"),
        (["train.ipynb"], "with normlab.watch()"),
        (["--out", "train.py", "train.py"], "train.py is a file"),
        (["--sotp", "train.py"], "--sotp"),
    ],
)
def test_a_wrong_command_is_refused_before_the_script_runs(cli, arguments, cause):
    for name in ("train.py", "train.ipynb", "job.sh"):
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


TINY = """\
import os, signal, sys, torch
class Net(torch.nn.Linear):
    def forward(self, x):
        inside()
        return super().forward(x)
def inside(): pass
def train(*_):
    model = Net(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(40):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
"""


@posix_only
def test_hooks_streams_and_modules_of_the_scripts_own_work_as_under_python():
    saved("accuracy = 'mine'", "statistics.py")
    saved(
        "import builtins, sys\nbuiltins.CUSTOMIZED = 'yes'\nprint(end='-P' * sys.flags.safe_path)",
        "site/sitecustomize.py",
    )
    script = saved(
        f"{TINY}from statistics import accuracy\n"
        "sys.excepthook = lambda *_: print('emergency checkpoint')\n"
        "os.dup2(os.open('/dev/full' if sys.platform == 'linux' else os.devnull, os.O_WRONLY), 2)\n"
        "torch.optim.SGD([torch.zeros(1)]).step()\n"
        "train(), print(accuracy, CUSTOMIZED, [p for p in sys.path if 'startup' in p]), 1 / 0",
        "train.py",
    )
    options = {"env": os.environ | {"PYTHONPATH": "site", "RANK": "16"}}  # a LoRA's
    alone, watched = run(sys.executable, script, **options), watch("--out=out", script, **options)
    assert (watched.returncode, watched.stdout) == (1, alone.stdout)
    assert alone.stdout == "mine yes []\nemergency checkpoint\n"
    assert results()["finding"].startswith("Crashed with ZeroDivisionError at train.py, line 17")


def test_a_watched_process_loads_no_other_library_and_stores_no_secret_of_its_command():
    secrets = ["--hf-token=hf_SECRET", "--api_key", "sk-SECRET", "--db", "pg://u:SECRET@h/db"]
    listing = "import atexit\natexit.register(lambda: print(*sys.modules))\ntrain()"
    script = saved(TINY + listing, "t.py")
    alone, watched = run(sys.executable, script), watch(script, *secrets, "--lr", "3e-4")
    added = set(watched.stdout.split()) - set(alone.stdout.split()) - {"sitecustomize"}
    parts = {".".join(name.split(".")[:2]) for name in added if not name.startswith("torch.")}
    assert parts == {"normlab", "normlab.core", "normlab.probe", "normlab.live", "normlab.version"}
    assert watched.returncode == 0
    assert not [p for p in Path().rglob("*") if p.is_file() and b"SECRET" in p.read_bytes()]
    assert results("normlab-runs/watch-t")["command"].endswith("--db HIDDEN --lr 3e-4")


LAUNCHED = {
    "module": ["-m", "pkg.train"],
    "console script": ["--", "./console"],
    "shell script that replaces PYTHONPATH": ["--", "sh", "job.sh"],
    "child": ["parent.py", "child"],
    "mp.spawn": ["parent.py", "spawn"],
    "fork": ["parent.py", "fork"],
}


@posix_only
@pytest.mark.parametrize("name", LAUNCHED)
def test_the_process_that_trains_is_found_under_any_launcher(name):
    saved(f"from normlab import watch\n{TINY}", "pkg/loop.py")  # before torch
    saved("from .loop import train\ntrain()\nprint('trained')\nraise SystemExit", "pkg/train.py")
    saved(f"#!{sys.executable}\nimport pkg.train", "console").chmod(0o755)
    saved(
        f"export PYTHONPATH=.\n'{sys.executable}' -c pass\n'{sys.executable}' -m pkg.train",
        "job.sh",
    )
    saved(
        "import subprocess, sys, torch\nfrom pkg.loop import train\n"
        "if __name__ == '__main__' and sys.argv[1] == 'child':\n"
        "    subprocess.run([sys.executable, '-m', 'pkg.train'])\n"
        "elif __name__ == '__main__':\n"
        "    torch.multiprocessing.start_processes(train, start_method=sys.argv[1])\n"
        "    print('trained')",
        "parent.py",
    )
    done = watch("--out", "out", *LAUNCHED[name])
    assert (done.returncode, done.stdout) == (0, "trained\n") and "Nothing" not in done.stderr
    assert (results()["steps"], results()["ending"]) == (40, "finished")


@posix_only
def test_forked_loader_workers_are_left_alone_and_a_signal_loses_no_reading():
    script = saved(
        "from watched import *\nimport os, signal\n"
        "model, optimizers = fresh(GOOD_RATE, depth=2)\n"
        "for epoch in range(3):\n"
        "    for _ in torch.utils.data.DataLoader(range(11), num_workers=1):\n"
        "        train(model, optimizers, 1)\n"
        "os.kill(os.getpid(), signal.SIGTERM)",
        "train.py",
    )
    done = watch("--out", "out", script)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, "")
    result = once_ended()
    assert (result["ending"], result["readings"][-1]["step"]) == ("killed", 32)


@pytest.mark.usefixtures("no_figure_files")
def test_a_repeat_or_a_second_watcher_in_one_folder_erases_nothing():
    with normlab.watch(out="out", progress=False):
        train(*fresh(), 12)
    first, second = fresh(), fresh(depth=2)
    with normlab.watch(*first, out="out") as watcher, normlab.watch(*second, out="out"):
        train(*first, 5), watcher.result(), train(*second, 3)
    assert [results(f"out/{name}")["steps"] for name in ("earlier", "", "run-2")] == [12, 5, 3]
    assert normlab.report("out/earlier", progress=False).status == "collapsed"


def test_watched_runs_are_shown_side_by_side(cli):
    for folder, rate in (("sweep/high", BAD_RATE), ("sweep/low", GOOD_RATE)):
        with normlab.watch(out=folder, progress=False):
            train(*fresh(rate), 12)
    code, output, _ = cli("report", "sweep/high", "sweep/low/report.html", "--json")
    shown = [(each["folder"], each["status"]) for each in json.loads(output)["watched"]]
    assert (code, shown) == (0, [("high", "collapsed"), ("low", "plateau")])
    chart = Path("normlab-runs/compared/figures/loss.svg").read_text("utf-8")
    assert ">high<" in chart and ">low<" in chart
    for others, cause in ((["sweep"], "holds no watched run"), (["sweep/high"], "two or more")):
        code, _, errors = cli("report", "sweep/high", *others)
        assert code == 2 and cause in errors
    assert (
        "holds a watched run" in cli("report", "sweep/high", "sweep/low", "--out", "sweep/low")[2]
    )
