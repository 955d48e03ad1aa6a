"""Start a training command so that its Python processes attach a watcher when they import torch.

The command takes this process's place. So its streams, signals and exit code are its own.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from normlab.core.errors import InputError
from normlab.core.paths import user_path
from normlab.core.secrets import without_secrets
from normlab.live.folder import checked_folder
from normlab.live.loggers import checked_loggers

SETTINGS, MARKER = "NORMLAB_WATCH", "NORMLAB_MARKER"
_STARTUP = str(Path(__file__).with_name("startup"))


def launch(
    words: Sequence[str], out: str | None, log: str, memory: float | None, **switches: bool
) -> int:
    """Run `words` watched: a Python script, `-m MODULE` or any command, with its arguments."""
    program, command = resolved(words, "watch")
    loggers = checked_loggers(log)
    flags = ["--out", out or ""] * (out is not None)
    flags += [f"--{name.replace('_', '-')}" for name, is_on in switches.items() if is_on]
    flags += ["--rescue-memory", f"{memory or 0:g}"] * (memory is not None)
    flags += ["--log", ",".join(loggers)] * bool(loggers)
    settings = {
        "out": None if out is None else str(checked_folder(out)),
        "home": str(Path.cwd()),
        "python": sys.executable,
        "memory": checked_memory(switches["rescue"], memory),
        **switches,
        "log": loggers,
        "command": without_secrets(["normlab", "watch", *flags, *words]),
    }
    environment = watched_environment(settings)
    if _is_python(program):  # it will say so if nothing was watched
        environment[MARKER] = str(Path(tempfile.gettempdir(), f"normlab-{uuid.uuid4().hex}"))
        environment["NORMLAB_FIRST_PROCESS"] = str(os.getpid())
    else:
        sys.stderr.write(f"normlab: Watching any Python that {Path(program).name} starts here.\n")
        sys.stderr.flush()
    if os.name != "posix":  # Windows cannot replace a process, and sends Ctrl-C to both
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command, executable=program, env=environment)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has set them to be ignored
        signal.signal(number, signal.SIG_DFL)
    try:
        return os.execve(program, command, environment)
    except OSError as error:
        raise InputError(f"{words[0]} cannot be run: {error.strerror}.") from error


def watched_environment(settings: Mapping[str, object]) -> dict[str, str]:
    """The environment in which a command's Python processes attach a watcher with `settings`."""
    return os.environ | {
        SETTINGS: json.dumps(settings),
        "NORMLAB_STARTUP": _STARTUP,
        "PYTHONPATH": os.pathsep.join([_STARTUP, *_python_path()]),
    }


def checked_memory(rescues: bool, memory: float | None) -> float | None:
    if memory is not None and not rescues:
        raise InputError("The memory for a rescue is given, and no rescue. Add --rescue.")
    if memory is not None and not (isinstance(memory, int | float) and memory >= 0):
        raise InputError(f"The memory for a rescue is in gigabytes, from 0, and is {memory!r}.")
    return memory


def own_environment() -> dict[str, str]:
    """The environment for a process of normlab's, which is not to be watched."""
    home, paths = Path(__file__).parents[2], _python_path()
    if home.name not in ("site-packages", "dist-packages"):
        paths.insert(0, str(home))
    kept = {name: value for name, value in os.environ.items() if name != SETTINGS}
    return kept | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}


def _python_path() -> list[str]:
    paths = os.environ.get("PYTHONPATH")
    return [path for path in paths.split(os.pathsep) if path != _STARTUP] if paths else []


def resolved(words: Sequence[str], verb: str) -> tuple[str, list[str]]:
    """The program's file, and its arguments from its name on."""
    name, path = words[0], user_path(words[0])
    first = str(path) if name.startswith("~") else name
    program = None if path.suffix == ".py" and path.is_file() else shutil.which(first)
    if program:
        return program, [first, *words[1:]]
    if path.suffix == ".ipynb":
        raise InputError(f"{name} is a notebook. In its code, use `with normlab.watch():`.")
    if path.suffix == ".sh" and path.is_file():
        raise InputError(f"Name the shell that runs {name}: normlab {verb} -- bash {name}")
    if name != "-m" and not path.is_file():
        is_module = "." in name and path.suffix != ".py" and name.replace(".", "").isidentifier()
        hint = f"For a module, use: normlab {verb}{' --' * (verb != 'watch')} -m {name}"
        hint = hint if is_module else "Name what trains."
        raise InputError(f"{name} is no file and no command. {hint}")
    # Python's own options, as in `python -u -m normlab`, are meant for the script.
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    python = [sys.executable, *(option for option in options if option != "-m")]
    return sys.executable, [*python, first, *words[1:]]


def _is_python(program: str) -> bool:
    with Path(program).open("rb") as file:
        return Path(program).name.startswith("python") or b"python" in file.readline(256)
