import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import COMMAND, ROOT

SCRIPT = ROOT / "tests/live/sharded_script.py"
KINDS = ["ddp", "fully_shard", "FullyShardedDataParallel"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="gloo needs a named interface"),
]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


ADDRESSES = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run(command, variables, cwd=None):
    own = {"GLOO_SOCKET_IFNAME": LOOPBACK, "PYTHONPATH": str(ROOT / "tests")}
    options = {"capture_output": True, "text": True, "timeout": 900, "cwd": cwd}
    return subprocess.run([*map(str, command)], env=os.environ | own | variables, **options)


def torchrun(*command, cwd=None):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    return run([*launcher, *ADDRESSES, f"--master-port={free_port()}", *command], {}, cwd)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The folder of the script's jobs. They share one launch, since that takes ten seconds."""
    done = torchrun(SCRIPT, cwd=(folder := tmp_path_factory.mktemp("jobs")))
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def enter_job(jobs, monkeypatch):
    """Go to a job's folder, and return what its ranks said."""

    def enter(name):
        monkeypatch.chdir(jobs / name)
        return Path("said").read_text()

    return enter


def digests(kind, how):
    return [Path(f"rank-{rank}-{kind}-{how}").read_text() for rank in (0, 1)]


def test_rank_0_reports_the_collapse_and_every_ranks_weights_are_bit_for_bit(enter_job):
    assert enter_job("twice").count("no longer depends on the input") == len(KINDS)
    for kind in KINDS:
        assert digests(kind, "watched") == digests(kind, "alone")
        assert not Path(kind, "run-2").exists()
        result = json.loads(Path(kind, "results.json").read_text())
        assert (result["status"], result["steps"]) == ("collapsed", 34)
        assert [finding["code"] for finding in result["findings"]] == ["signal-lost"]
        assert result["blocks"] == [f"blocks.{n}" for n in range(6)]
        assert all(result["readings"][1]["gradient"]) and all(result["readings"][1]["update"])
        assert 2 < result["readings"][1]["loss"] < 4  # both passes of a step count


def test_ranks_with_their_own_batches_agree_on_the_automatic_warmup(enter_job):
    enter_job("warmed")
    for kind in ("ddp", "fully_shard"):
        first, second = (json.loads(Path(f"warmup-{kind}-{n}").read_text()) for n in (0, 1))
        fallback, [rate], _ = first
        assert first == second and fallback is None and 1e-4 < rate < 2.5e-2


def test_every_rank_is_rescued_alike_also_from_a_nan_on_one_of_them(enter_job):
    said = enter_job("rescued")
    assert said.count("not every rank has a watcher") == said.count("join()") == 1
    assert len(set(digests("ddp", "rescued"))) == 1
    for kind in KINDS:
        first, second = (json.loads(Path(f"rates-{n}-{kind}-rescued").read_text()) for n in (0, 1))
        result = json.loads(Path(kind, "results.json").read_text())
        rewind, skip = result["rescues"]
        assert first == second and first[rewind["step"] - 1] == first[60] == 0 < first[-1]
        assert (rewind["back_to"], skip["step"], result["status"]) == (0, 61, "learning")


def test_models_that_communicate_are_bit_for_bit_and_are_never_replayed(enter_job):
    said = enter_job("communicating")
    assert said.count("is not replayed, since its forward pass communicates") == 3


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_a_launcher_can_be_the_watched_command(launcher):
    program, port = Path(sys.executable).with_name(launcher), free_port()
    options = {
        "torchrun": ["--nproc-per-node=2", *ADDRESSES, f"--master-port={port}"],
        "accelerate": ["launch", "--cpu", "--num_processes=1"],
    }
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    watch = [*COMMAND, "watch", "--out", "out", "--", program, *options[launcher]]
    done = run([*watch, SCRIPT, "ddp", 12], alone if launcher == "accelerate" else {})
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("normlab:") == 2 and "collapsed after 12 steps" in done.stderr
    assert json.loads(Path("out/results.json").read_text())["ending"] == "finished"


def test_stop_ends_every_rank():
    stopped = torchrun("-m", "normlab", "watch", "--stop", "--out", "out", SCRIPT, "ddp", 5000)
    assert stopped.returncode == 1 and not list(Path().glob("rank-*"))
    assert json.loads(Path("out/results.json").read_text())["ending"] == "stopped"
