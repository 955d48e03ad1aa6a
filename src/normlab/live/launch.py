"""Start a training command so that its Python processes attach a watcher when they import torch.

The command takes this process's place. So its streams, signals and exit code are its own.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path

from normlab.core.errors import InputError
from normlab.core.paths import user_path
from normlab.core.secrets import without_secrets
from normlab.live.folder import checked_folder

SETTINGS, MARKER = "NORMLAB_WATCH", "NORMLAB_MARKER"
_STARTUP = str(Path(__file__).with_name("startup"))


def launch(words: Sequence[str], out: str | None, stop: bool, replay: bool) -> int:
    """`words` are a Python script with its arguments."""
    command = _command(words)
    flags = ["--out", out or ""] * (out is not None) + ["--stop"] * stop + ["--replay"] * replay
    settings = {
        "out": None if out is None else str(checked_folder(out)),
        "home": str(Path.cwd()),
        "python": sys.executable,
        "stop": stop,
        "replay": replay,
        "command": without_secrets(["normlab", "watch", *flags, *words]),
    }
    environment = os.environ | {
        SETTINGS: json.dumps(settings),
        MARKER: str(Path(tempfile.gettempdir(), f"normlab-{uuid.uuid4().hex}")),
        "NORMLAB_FIRST_PROCESS": str(os.getpid()),
        "PYTHONPATH": os.pathsep.join([_STARTUP, *_python_path()]),
    }
    if os.name != "posix":  # Windows cannot replace a process, and sends Ctrl-C to both
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command, env=environment)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has set them to be ignored
        signal.signal(number, signal.SIG_DFL)
    return os.execve(command[0], command, environment)


def own_environment() -> dict[str, str]:
    """For a process of normlab's, which is not to be watched."""
    home, paths = Path(__file__).parents[2], _python_path()
    if home.name not in ("site-packages", "dist-packages"):
        paths.insert(0, str(home))
    kept = {name: value for name, value in os.environ.items() if name != SETTINGS}
    return kept | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}


def _python_path() -> list[str]:
    paths = os.environ.get("PYTHONPATH")
    return [path for path in paths.split(os.pathsep) if path != _STARTUP] if paths else []


def _command(words: Sequence[str]) -> list[str]:
    script = user_path(words[0])
    if not script.is_file():
        raise InputError(f"{words[0]} is no file. Name the Python script that trains.")
    if script.suffix in (".ipynb", ".sh"):
        raise InputError(f"{words[0]} is no Python script. In code, use `with normlab.watch():`.")
    return [sys.executable, str(script) if words[0].startswith("~") else words[0], *words[1:]]
