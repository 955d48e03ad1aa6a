"""Runs one probe of a command, so that it costs its user nothing.

A probe is fenced twice. A shadow in each Python process moves its writes, so that the script still
works, and Landlock refuses whatever gets past that. An overlay mount would do both, but containers
forbid it.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from normlab.core.errors import InputError, OutOfTimeError
from normlab.core.readings import ProbeRecord
from normlab.core.store.files import writing
from normlab.core.text import listing, printable
from normlab.live.launch import own_environment, resolved, watched_environment
from normlab.studies.script.warden import can_confine

# Programs that hand their work to another machine or user, where nothing can be undone.
_OUTSIDE = (
    *("sbatch", "srun", "qsub", "bsub", "ssh", "pdsh", "scp", "rsync", "sudo", "docker", "podman"),
    *("kubectl", "ray", "sky", "modal", "aws", "gsutil", "gcloud", "az", "rclone", "curl"),
)
_SECONDS_BETWEEN_POLLS = 0.05
_NEWS = "probe.json"  # in the scratch folder, where the probe tells of itself
_LAST_LINES = 12


class ProbeCrashError(InputError):
    """The command failed after it had begun to train."""


class Sandbox:
    """A command that is safe to probe, or whose risks the user has accepted."""

    def __init__(self, words: Sequence[str], is_unguarded: bool) -> None:
        self._program, self._command = resolved(words, "check")
        gaps = [*_gaps(self._program, self._command)]
        if gaps and not is_unguarded:
            raise InputError(
                f"Nothing was started. A probe could not be kept from doing harm, since "
                f"{listing(gaps)}. Name the command that trains on this machine, or accept that "
                "with --unguarded: what Python itself writes is still kept apart."
            )
        self._is_unguarded = is_unguarded

    def probe(
        self, plan: dict[str, Any], deadline: float, on_news: Callable[[ProbeRecord], None]
    ) -> ProbeRecord:
        """Run the command until its probe is over, or until `deadline` on the monotonic clock."""
        began = time.monotonic()
        with self._started(plan) as (scratch, running):
            while True:
                running.join(_SECONDS_BETWEEN_POLLS)
                has_exited = not running.is_alive()
                with contextlib.suppress(FileNotFoundError):
                    record = ProbeRecord(**json.loads((scratch / _NEWS).read_bytes()))
                    record.seconds = round(time.monotonic() - began, 2)
                    if record.is_over:
                        return record
                    on_news(record)
                if has_exited:
                    raise _failure(scratch)
                if time.monotonic() > deadline:
                    raise OutOfTimeError

    @contextlib.contextmanager
    def _started(self, plan: dict[str, Any]) -> Iterator[tuple[Path, threading.Thread]]:
        """Give the probe's scratch folder, and a thread that lives as long as its command."""
        with writing("a temporary folder"):
            scratch = Path(tempfile.mkdtemp(prefix="normlab-")).resolve()
        warden = subprocess.Popen(
            [sys.executable, "-P", "-m", "normlab.studies.script.warden"],
            env=own_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=os.name == "posix",  # so that it outlives a signal to the check
        )
        assert warden.stdin and warden.stdout
        running = threading.Thread(target=warden.stdout.readline, daemon=True)
        try:
            running.start()
            warden.stdin.write(json.dumps(self._order(plan, scratch)).encode() + b"\n")
            warden.stdin.flush()
            yield scratch, running
        finally:
            warden.stdin.close()
            warden.wait()

    def _order(self, plan: dict[str, Any], scratch: Path) -> dict[str, Any]:
        """What the warden is to run, and where that may write."""
        for folder in ("shadow", "tmp"):
            (scratch / folder).mkdir()
        writable = [str(scratch), "/dev", "/proc", *map(str, _caches())]
        shadow = {"root": str(scratch / "shadow"), "writable": writable}
        shadow["outside"] = [] if self._is_unguarded else [*_OUTSIDE]
        environment = watched_environment({"probe": plan | {"file": str(scratch / _NEWS)}})
        environment |= {
            "NORMLAB_SHADOW": json.dumps(shadow),
            "TMPDIR": str(scratch / "tmp"),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            "WANDB_MODE": "disabled",
            "TRITON_CACHE_DIR": str(scratch / "tmp/triton"),
        }
        order = {"program": self._program, "command": self._command, "environment": environment}
        order |= {"scratch": str(scratch), "log": str(scratch / "log"), "writable": writable}
        return order | {"confines": can_confine()}


def _caches() -> list[Path]:
    """The folders of downloads, which a probe may fill so that the next one need not."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    # Not the homes themselves, which may be a whole scratch disk with the user's work on it.
    home = Path(os.environ.get("HF_HOME") or cache / "huggingface")
    folders = [home / name for name in ("hub", "datasets", "xet", "modules", "assets")]
    folders.append(Path(os.environ.get("TORCH_HOME") or cache / "torch", "hub"))
    folders += [Path(os.environ[n]) for n in ("HF_HUB_CACHE", "HF_DATASETS_CACHE") if os.getenv(n)]
    folders = [each.resolve() for each in folders if not Path.cwd().is_relative_to(each.resolve())]
    for folder in folders:  # a probe could not make it
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    return folders


def _gaps(program: str, command: Sequence[str]) -> Iterator[str]:
    """The reasons why a probe of this command could do harm."""
    if not can_confine():
        yield "this system cannot refuse its writes, as Linux 6.2 and later can with Landlock"
    if Path.cwd().is_relative_to("/dev"):
        yield "its folder is in /dev, which must stay writable"
    words = [Path(program).name]
    if words[0] in ("sh", "bash", "zsh", "dash", "env", "nohup", "time") or _is_shell(program):
        scripts = (Path(each) for each in (program, *command[1:]) if _is_shell(each))
        texts = [*command[1:], *(each.read_text(errors="replace") for each in scripts)]
        lines = (line.partition("#")[0] for text in texts for line in text.splitlines())
        words += [
            word.rpartition("/")[2] for line in lines for word in re.findall(r"[\w./-]+", line)
        ]
    if found := [name for name in _OUTSIDE if name in words]:
        yield f"the command runs {listing(found)}, whose work is done elsewhere"


def _is_shell(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError), Path(path).open("rb") as file:
        return path.endswith(".sh") or bool(re.match(rb"#!.*sh\b", file.readline(256)))
    return False


def _failure(scratch: Path) -> InputError:
    """Why the command failed, for the terminal alone, since a script's output may hold secrets."""
    log = scratch / "log"
    text = log.read_text(errors="replace")[-4000:] if log.exists() else ""
    lines = [printable(line) for line in text.splitlines() if line.strip()][-_LAST_LINES:]
    kind, what = InputError, "The command ended before it trained a torch module"
    if (scratch / _NEWS).exists():
        kind, what = ProbeCrashError, "The command failed in the middle of a probe"
    if "Permission denied" in text:
        what += ". A probe may write only through Python, torch or safetensors"
    return kind("\n  ".join([f"{what}. Its last output:" if lines else f"{what}.", *lines]))
