import contextlib
import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TEXT, saved, write_tiny_study
from studies.processes import UNPAINTED

import normlab
from normlab.core.spec import KEYS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run wramup", "Did you mean warmup?"),
        ("run --set train.warmpu=3", "Did you mean train.warmup?"),
        ("run --set lr=3", "Did you mean train.lr?"),
        ("run --set train.lr", "write KEY=VALUE"),
        ("run --set train.lr=fast", "train.lr cannot be 'fast'"),
        (
            "run --set train.steps=50 --set train.warmup=200",
            "train.warmup = 200 is longer than train.steps = 50",
        ),
        ("run --set model.placement=gone.py:Mine", "gone.py does not exist"),
        ("run --set model.width=32768", "The limit is 10,000,000,000 weights"),
        ("run --set train.batch=1000000 --set model.context=4096", "GB of memory"),
        ("run --data gone.txt", "'gone.txt' does not exist"),
        ("run --seeds 0", "seeds cannot be 0"),
        ("run --seeds many", "--seeds"),
        ("run --jobs 0", "--jobs cannot be 0"),
        ("run --device tpu", "--device tpu"),
        ("run --lr 1", "--lr"),
        ("run --out taken/report.html/runs", "report.html is a file"),
        ("run --out taken", "taken/report.html was not written by normlab"),
        ("why --step train.lr", "has no off value"),
        ("why --set train.warmup=0", "does not use train.warmup"),
        ("why --set why.candidates=[{model.heads=5}]", "does not divide"),
        ("check --lr 1e-3 -- python train.py", "A script needs no --lr"),
        ("report nowhere", "holds no normlab study"),
        ("report", "output folder"),
        ("new taken/report.html", "already exists"),
        ("rnu", "rnu"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_writes_nothing(cli, arguments, message):
    saved("mine", "taken/report.html")
    code, output, errors = cli(*shlex.split(arguments))
    assert (code, output) == (2, "")
    assert message in errors
    assert sorted(map(str, Path().rglob("*"))) == ["taken", "taken/report.html"]


def test_help_list_and_report_do_not_import_torch():
    script = f"""
import shutil, sys
from normlab.cli.main import execute
shutil.copytree({str(ROOT / "tests/store/format-1/out")!r}, "out")
codes = [execute(words) for words in (["--help"], ["run", "--help"], ["list"], ["report", "out"])]
assert codes == [0] * 4 and "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Norm(x + F(x))" in done.stdout


def test_list_as_json(cli):
    catalog = json.loads(cli("list", "--json")[1])
    assert {"quick", "warmup", "warmup-full", "gradients", "placements", "keel"} == {
        s["name"] for s in catalog["studies"]
    }


def test_it_works_in_an_ascii_locale_with_any_file_name():
    write_tiny_study()
    saved(TEXT.encode("cp1252"), "日本 [red]\x1b[2J.txt")
    saved("raise SystemExit('shadowed')", "torch.py")
    plain = {
        "LC_ALL": "C",
        "PYTHONIOENCODING": "cp1252",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
    }
    done = subprocess.run(
        [
            sys.executable,
            "-P",
            "-m",
            "normlab",
            "run",
            "tiny.toml",
            "--jobs",
            "1",
            "--data",
            "日本 [red]\x1b[2J.txt",
        ],
        env=os.environ | plain,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert b"[red]" in done.stdout and b"\x1b" not in done.stdout + done.stderr
    assert done.stdout.endswith(b"Report: normlab-runs/tiny/report.html\n")


def test_a_terminal_gets_live_progress():
    screen, terminal = pty.openpty()
    arguments = ["run", write_tiny_study(), "--jobs", "1", "--set", "train.steps=60", "--json"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [*UNPAINTED, *arguments], stdout=subprocess.DEVNULL, stderr=terminal, env=environment
    ):
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux reports that the terminal has closed
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert b"/60, loss " in shown and b"runs done" in shown and b"\x1b[2K" in shown


def test_the_public_names_are_few_and_documented():
    documented = "".join(path.read_text("utf-8") for path in (ROOT / "docs").rglob("*.md"))
    for name in normlab.__all__:
        assert getattr(normlab, name)
        assert f"normlab.{name}" in documented
    assert [key for key in KEYS if f"`{key}`" not in documented] == []
