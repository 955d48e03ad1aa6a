"""A real Dask scheduler and workers, as processes with every address on 127.0.0.1."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from distributed import Client
from helpers import COMMAND, OWN_MODEL, ROOT, saved, write_tiny_study
from studies.processes import wait_until

import normlab
from normlab.studies.runner import cluster as cluster_module

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figure_files")]

LOCAL_ONLY = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
# Trains slowly while the file HOLD exists, so that a test can act in mid-run on any machine.
HELD_BACK = """\
import os, time
from normlab import Placement

class HeldBack(Placement):
    def sublayer(self, x, f, norm):
        if os.path.exists({hold!r}) and getattr(x, "requires_grad", None) is True:
            time.sleep(0.03)
        return x + f(norm(x))
"""
SHORT_TASKS = """
import normlab.cli.main, normlab.studies.runner.cluster as cluster
cluster.SECONDS_A_TASK = 0.3
normlab.cli.main.main()
"""


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


class Cluster:
    def __init__(self, folder):
        self.folder, self.address, self.processes = folder, free_address(), []
        self.scheduler = self._start("scheduler", "--port", self.address.rpartition(":")[2])
        self.client = Client(self.address, timeout=60, set_as_default=False)

    def _start(self, *arguments, **environment):
        # In a folder of its own, where none of a test's relative paths exist.
        command = [sys.executable, "-m", "dask", *arguments, *LOCAL_ONLY]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, cwd=self.folder, env=os.environ | environment, **quiet)
        self.processes.append(process)
        return process

    def add_worker(self, **environment):
        known = set(self.client.nthreads())
        options = ["--nthreads", "1", "--no-nanny", "--local-directory", str(self.folder)]
        process = self._start("worker", self.address, *options, **environment)
        wait_until(lambda: set(self.client.nthreads()) - known)
        return process

    def kill(self, worker):
        count = len(self.client.nthreads())
        worker.kill()
        wait_until(lambda: len(self.client.nthreads()) < count)

    def close(self):
        self.client.close(timeout=2)
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as started:
        started.worker = started.add_worker()
        yield started


def outcomes(runs):
    return [(run["id"], run["loss"], run["sample"]) for run in runs]


def test_losses_equal_the_local_ones_and_data_travels_once(cluster, monkeypatch):
    monkeypatch.setattr(cluster_module, "SECONDS_A_TASK", 0)  # a task for every step
    submitted, submit = [], Client.submit
    monkeypatch.setattr(
        Client, "submit", lambda c, f, *a, **k: submitted.append(f) or submit(c, f, *a, **k)
    )
    study, changes = write_tiny_study(), {"model.dropout": 0.1}
    remote = normlab.run(study, set=changes, scheduler=cluster.address, out="remote")
    local = normlab.run(study, set=changes, jobs=1)
    assert outcomes(remote.runs) == outcomes(local.runs)
    assert remote.predict("The").predictions == local.predict("The").predictions
    assert [run["resumed_from_step"] for run in remote.runs] == [0, 0]
    assert submitted.count(dict) == 1 and len(submitted) > 4
    assert not list(Path("remote").rglob("checkpoints/*"))
    assert not list(cluster.folder.rglob("normlab-*"))
    assert not psutil.Process(cluster.worker.pid).children()
    sockets = [each for p in cluster.processes for each in psutil.Process(p.pid).net_connections()]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


def test_check_and_why_take_a_client_and_a_users_files_travel(cluster, monkeypatch):
    study = write_tiny_study()
    saved(OWN_MODEL, "code/parts.py"), saved("from parts import Model", "code/model.py")
    changes = {"data.tokenizer": "bytes", "train.steps": 20, "model.context": 8}
    options = {"data": "text.txt", "set": changes, "seeds": 2, "search": False}
    local = normlab.check("code/model.py:Model", 0.1, **options, jobs=1)
    submit = Client.submit

    def with_no_shared_disk(*arguments, **keywords):
        shutil.rmtree("code", ignore_errors=True)
        return submit(*arguments, **keywords)

    monkeypatch.setattr(Client, "submit", with_no_shared_disk)
    remote = normlab.check(
        "code/model.py:Model", 0.1, **options, scheduler=cluster.client, out="remote"
    )
    assert (remote.verdict, outcomes(remote.runs)) == (local.verdict, outcomes(local.runs))
    assert normlab.why(study, scheduler=cluster.client).penalty["value"] > 0
    assert cluster.client.status == "running"


def test_a_killed_worker_and_a_killed_driver_lose_nothing(cluster, cli):
    write_tiny_study()
    hold = saved("", "hold").absolute()
    saved(HELD_BACK.format(hold=str(hold)), "held.py")
    changes = {"model.placement": "held.py:HeldBack", "train.steps": 400, "train.warmup": 4}
    arguments = ["run", "tiny.toml", "--out", "out", "--json", "--scheduler", cluster.address]
    arguments += [word for key, value in changes.items() for word in ("--set", f"{key}={value}")]

    def saved_at():
        return [path.stat().st_mtime_ns for path in Path("out").rglob("checkpoints/*.safetensors")]

    with subprocess.Popen([sys.executable, "-c", SHORT_TASKS, *arguments]) as driver:
        try:
            wait_until(saved_at)
            [trainer] = psutil.Process(cluster.worker.pid).children()
            cluster.kill(cluster.worker)
            wait_until(lambda: not trainer.is_running() or trainer.status() == "zombie")
            before = saved_at()
            cluster.worker = cluster.add_worker()
            wait_until(lambda: saved_at() != before)
        finally:
            driver.kill()
    hold.unlink()
    [run] = json.loads(cli(*arguments)[1])["runs"]
    assert run["resumed_from_step"] > 1
    assert outcomes([run]) == outcomes(normlab.run("tiny.toml", set=changes).runs)


def test_other_code_on_a_worker_is_refused(cluster, cli, tmp_path):
    shutil.copytree(ROOT / "src/normlab", "other/normlab")
    job = Path("other/normlab/studies/runner/job.py")
    job.write_text(job.read_text() + "# as in another commit of the same version\n")
    worker = cluster.add_worker(PYTHONPATH=str(tmp_path / "other"))
    try:
        code, _, errors = cli("run", write_tiny_study(), "--scheduler", cluster.address)
    finally:
        cluster.kill(worker)
    assert code == 2 and errors.count(f"normlab {normlab.__version__} (source ") == 2


@pytest.mark.parametrize(
    "address", [free_address(), "gone.json", "ftp://127.0.0.1:1"], ids=lambda a: a[:3]
)
def test_an_unreachable_scheduler_is_refused_before_anything_is_written(cli, address, monkeypatch):
    monkeypatch.setattr(cluster_module, "_SECONDS_TO_CONNECT", 0.5)
    code, _, errors = cli("run", write_tiny_study(), "--scheduler", address, "--out", "out")
    assert code == 2 and address in errors and not Path("out").exists()


def test_losing_the_scheduler_ends_the_command_with_the_cause(tmp_path):
    with contextlib.closing(Cluster(tmp_path)) as lonely:
        command = [*COMMAND, "run", write_tiny_study(), "--scheduler", lonely.address]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
            try:
                assert "no workers yet" in driver.stderr.readline()
                assert "Training" in driver.stderr.readline()
                lonely.scheduler.kill()
                errors = driver.communicate(timeout=120)[1]
            finally:
                driver.kill()
    assert driver.returncode == 1 and "scheduler was lost" in errors and "Traceback" not in errors
