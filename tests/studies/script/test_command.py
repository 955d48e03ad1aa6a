import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from helpers import COMMAND, ROOT, saved
from studies.processes import wait_until

import normlab
from normlab.studies.script.warden import can_confine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="a probe's paths are POSIX's"),
    pytest.mark.usefixtures("no_figure_files"),
]
confined = pytest.mark.skipif(not can_confine(), reason="this kernel has no Landlock")
UNGUARDED = not can_confine()

REGRESSION = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), {rate})
def update():
    x = torch.randn(32, 8)
    loss = torch.nn.functional.mse_loss(model(x), x[:, :1] + x[:, 1:2].sin())
    loss.backward(), optimizer.step(), optimizer.zero_grad()
    return loss.item()
"""
SAVES = """
import logging, os, pathlib, shutil, sqlite3, subprocess, sys, tempfile
import safetensors.torch
out = pathlib.Path("out")
assert not (out / "step-10").exists()  # of another probe
model.load_state_dict(torch.load("out/latest.pt"))
shutil.rmtree("stale"), os.makedirs("stale/deep"), os.remove("notes.txt")
assert os.listdir("stale") == ["deep"] and not os.path.exists("notes.txt")
logging.basicConfig(filename="train.log", level=logging.INFO)
with sqlite3.connect("runs.db") as database:
    database.execute("create table runs (loss)")
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
max_steps = 640
try:
    for step in range(1, max_steps + 1):
        logging.info(update())
        if step % 10 == 0:
            (out / f"step-{step}").mkdir()
            safetensors.torch.save_file(model.state_dict(), out / f"step-{step}/model.safetensors")
            torch.save(model.state_dict(), "out/new.pt")
            os.replace("out/latest.pt", "out/old.pt"), os.replace("out/new.pt", "out/latest.pt")
            assert torch.equal(torch.load("out/latest.pt")["0.bias"], model[0].bias)
            assert len([*out.glob("step-*")]) == step // 10 and (out / "config.json").read_text()
            assert open("train.log").readline() == "an earlier run\\n"
            time.sleep(PAUSE)
finally:
    torch.save(model.state_dict(), "out/latest.pt")
"""


def check(*words, **options):
    options = {"progress": False, "unguarded": UNGUARDED, "out": "../check"} | options
    return normlab.check_command([sys.executable, *words], **options)


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    for name in ("project", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr("tempfile.tempdir", None)


def project_that_saves(pause):
    import torch

    names = {}
    exec(REGRESSION.format(rate=0.03), names)
    saved("{}", "out/config.json"), saved("old", "stale/old.txt"), saved("mine", "notes.txt")
    saved("an earlier run\n", "train.log")
    torch.save(names["model"].state_dict(), "out/latest.pt")
    settings = f"import time\nPAUSE = {pause}\n"
    saved(settings + REGRESSION.format(rate=0.03) + SAVES, "train.py")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def processes_left():
    found = psutil.process_iter(["cmdline", "cwd", "status"])
    here, infos = str(Path.cwd()), (each.info | {"pid": each.pid} for each in found)
    own = (each for each in infos if each["cwd"] == here and each["pid"] != os.getpid())
    return [each["cmdline"] for each in own if each["status"] != psutil.STATUS_ZOMBIE]


def test_a_script_that_saves_logs_and_resumes_is_as_it_was_also_after_a_kill(capsys):
    project_that_saves(pause=0.1)
    before, flags = contents(), ["--no-search", "--out", "../check", *["--unguarded"] * UNGUARDED]
    command = [*COMMAND, "check", *flags, "--", sys.executable, "train.py", "--token", "SECRET"]
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    wait_until(Path("../check/normlab-store/probes.json").exists)
    wait_until(lambda: any(Path("../temporary").glob("*/shadow/**/step-20")))
    process.kill(), process.wait()
    wait_until(lambda: not processes_left() and not any(Path("../temporary").glob("normlab-*")))
    assert contents() == before

    result = check("train.py", "--token", "SECRET", search=False, progress=True)
    assert "Going on from 1 stored probe" in capsys.readouterr().err
    assert (result.start, result.verdict, result.steps_trained) == ("learns", "settled", 160)
    assert contents() == before and not processes_left()
    assert not [
        p for p in Path("../check").rglob("*") if p.is_file() and b"SECRET" in p.read_bytes()
    ]


def test_the_recommendation_trains_a_script_that_diverges_and_the_report_is_drawn_again(cli):
    script = REGRESSION + "epochs, loader = 4, torch.utils.data.DataLoader(range(200))\n"
    saved(script.format(rate=3.0) + "for _ in range(epochs):\n for _ in loader: update()", "a.py")
    flags = ["--json", "--out", "../check", *["--unguarded"] * UNGUARDED]
    code, output, errors = cli("check", *flags, "--", sys.executable, "a.py")
    result = json.loads(output)
    assert (code, result["start"], result["own_rate"]) == (0, "collapses", 3.0)
    assert result["steps_trained"] <= result["holds_for"]["run_steps"] == 800 and " left" in errors
    assert result["recommended_rate"] <= result["highest_safe_rate"] < 1
    names = {}
    exec(REGRESSION.format(rate=0), names)
    for step in range(1, 801):
        share = min(1, step / result["recommended_warmup"]) * (1 - step / 900)
        names["optimizer"].param_groups[0]["lr"] = result["recommended_rate"] * share
        loss = names["update"]()
    assert loss < 0.05
    assert normlab.report("../check", progress=False).to_dict() == result
    assert "The loss at each rate" in Path("../check/report.html").read_text("utf-8")


def test_a_warmup_by_the_epoch_and_a_counter_of_steps_do_not_mislead_it():
    script = """
scheduler, total_steps = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01), 0
while True:
    total_steps += 1
    update()
"""
    saved(REGRESSION.format(rate=3.0) + script, "a.py")
    result = check("a.py", search=False)
    assert (result.own_rate, result.start, result.holds_for["run_steps"]) == (3.0, "unclear", None)


def test_an_ended_budget_is_inconclusive_and_changed_code_starts_anew(capsys, monkeypatch):
    saved("RATE = 0.03", "settings.py")
    saved(
        "from settings import RATE" + REGRESSION.format(rate="RATE") + "while True: update()",
        "a.py",
    )
    nothing = check("a.py", minutes=1e-4)
    assert (nothing.verdict, nothing.out_of_time, nothing.probes) == ("inconclusive", True, [])
    probe = normlab.studies.script.sandbox.Sandbox.probe

    def only_the_first(sandbox, plan, deadline, on_news):
        return probe(sandbox, plan, deadline * (plan["peak"] is None), on_news)

    monkeypatch.setattr("normlab.studies.script.sandbox.Sandbox.probe", only_the_first)
    first = check("a.py")
    assert first.finding.startswith("inconclusive: the budget") and first.recommended_rate is None
    saved("RATE = 0.01", "settings.py")
    anew = check("a.py", minutes=1e-4, progress=True)
    assert (len(first.probes), anew.probes) == (1, []) and "starts anew" in capsys.readouterr().err


@confined
def test_what_a_shell_writes_is_refused_and_its_later_lines_never_run():
    saved(REGRESSION.format(rate=3.0) + "while True: update()", "a.py"), saved("kept", "log.txt")
    lines = [f"{sys.executable} a.py", "sleep 1", f"kill -USR1 {os.getpid()}"]
    saved("\n".join(["rm log.txt", "echo lost > log.txt", "mkdir new", *lines]), "job.sh")
    before = contents()
    result = normlab.check_command("sh job.sh", search=False, out="../check", progress=False)
    assert result.start == "collapses" and contents() == before and not processes_left()


def test_a_probe_opens_no_run_in_a_tracker_and_sends_nothing(monkeypatch):
    requests = []
    monkeypatch.delenv("HF_HUB_OFFLINE")

    class Tracker(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.command)
            self.send_response(204), self.end_headers()

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Tracker) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        script = f"""
import contextlib, os, urllib.request, httpx, huggingface_hub, wandb
from torch.utils.tensorboard import SummaryWriter
address = "http://127.0.0.1:{server.server_port}"
urllib.request.urlopen(address)
for post in (urllib.request.urlopen, httpx.post, huggingface_hub.get_session().post):
    with contextlib.suppress(OSError):
        post(address, data=b"run")
run, writer = wandb.init(mode="offline"), SummaryWriter("board")
assert run.disabled
for step in range(1000):
    loss = update()
    run.log({{"loss": loss}}), writer.add_scalar("loss", loss, step), writer.flush()
"""
        saved(REGRESSION.format(rate=3.0) + script, "a.py")
        before = contents()
        assert check("a.py", search=False).start == "collapses"
        server.shutdown()
    assert requests == ["GET"] and contents() == before


def test_what_cannot_be_guaranteed_is_said_before_anything_starts(cli, monkeypatch):
    saved("touch started\n# not with ssh\n/usr/bin/sbatch train.slurm", "job.sh")
    code, _, errors = cli("check", "--", "sh", "job.sh")
    assert code == 2 and "runs sbatch, whose work is done elsewhere" in errors
    monkeypatch.setattr("normlab.studies.script.sandbox.can_confine", lambda: False)
    code, _, errors = cli("check", "--", sys.executable, "-c", "open('started', 'w')")
    assert code == 2 and "cannot refuse its writes" in errors and "--unguarded" in errors
    assert [path.name for path in Path().iterdir()] == ["job.sh"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "missing.py"], "missing.py is no file and no command"),
        (["--"], "Name the command"),
        (["train.py"], "normlab check -- python train.py"),
        (["--steps", "0", "--", "sh"], "--steps cannot be 0"),
        (["--unguarded", "--", "./no-first-line"], "no-first-line cannot be run: Exec format"),
        (["--unguarded", "--out", "taken", "--", "sh"], "loss.png was not written by normlab"),
        (["--unguarded", "--", sys.executable, "-c", "1 / 0"], "ZeroDivisionError"),
    ],
)
def test_a_command_that_cannot_be_checked_is_told_why(cli, arguments, cause):
    saved("python train.py", "no-first-line").chmod(0o755), saved("mine", "taken/figures/loss.png")
    code, _, errors = cli("check", *arguments)
    assert code == 2 and cause in errors


def test_a_launcher_with_two_ranks_is_probed_and_leaves_nothing(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with http.server.HTTPServer(("127.0.0.1", 0), None) as server:
        addresses = ["--master-addr=127.0.0.1", f"--master-port={server.server_port}"]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    result = check(
        *launcher, *addresses, ROOT / "tests/live/sharded_script.py", "ddp", "900", search=False
    )
    assert (result.start, result.holds_for["run_steps"]) == ("collapses", 900)
    assert not contents() and not processes_left()
