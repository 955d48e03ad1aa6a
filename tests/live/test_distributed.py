import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

SCRIPT = ROOT / "tests/live/sharded_script.py"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="gloo needs a named interface")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def torchrun(*command):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    addresses = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "PYTHONPATH": str(ROOT / "tests")}
    return subprocess.run(
        [*launcher, *addresses, *map(str, command)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )


def digests():
    return [Path(f"rank-{rank}").read_text() for rank in (0, 1)]


@pytest.mark.parametrize("kind", ["ddp", "fully_shard", "FullyShardedDataParallel"])
def test_rank_0_reports_the_collapse_and_every_ranks_weights_are_bit_for_bit(kind):
    assert torchrun(SCRIPT, kind, 40).returncode == 0
    alone = digests()
    watched = torchrun("-m", "normlab", "watch", SCRIPT, kind, 40)
    assert watched.returncode == 0, watched.stderr
    assert digests() == alone
    assert watched.stderr.count("no longer depends on the input") == 1
    [folder] = Path("normlab-runs").iterdir()
    result = json.loads((folder / "results.json").read_text())
    assert (result["status"], result["steps"], result["notes"]) == ("collapsed", 40, [])
    assert [finding["code"] for finding in result["findings"]] == ["signal-lost"]
    assert result["blocks"] == [f"blocks.{n}" for n in range(6)]
    assert all(result["readings"][1]["gradient"]) and all(result["readings"][1]["update"])


@pytest.mark.parametrize("kind", ["ddp", "fully_shard"])
def test_ranks_with_their_own_batches_agree_on_the_automatic_warmup(kind):
    trained = torchrun(SCRIPT, kind, 30, "auto")
    assert trained.returncode == 0, trained.stderr
    first, second = (json.loads(Path(f"warmup-{rank}").read_text()) for rank in (0, 1))
    fallback, [rate], _ = first
    assert first == second and fallback is None and 1e-4 < rate < 2.5e-2


def test_stop_ends_every_rank():
    stopped = torchrun("-m", "normlab", "watch", "--stop", "--out", "out", SCRIPT, "ddp", 5000)
    assert stopped.returncode == 1 and not list(Path().glob("rank-*"))
    assert json.loads(Path("out/results.json").read_text())["ending"] == "stopped"
