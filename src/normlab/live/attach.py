"""Attach a watcher to a process of a launched command, for the rest of its life."""

import atexit
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from normlab.live.launch import SETTINGS
from normlab.live.outlet import Outlet
from normlab.live.pilot import Help
from normlab.live.runs import Runs
from normlab.live.watcher import Watcher


def attach() -> None:
    settings = json.loads(os.environ[SETTINGS])
    if "probe" in settings:
        runs = Runs(Outlet(False, Path(), progress=False), help=Help(probe=settings["probe"]))
        _for_good(Watcher(runs))
        return
    out, home = settings["out"] and Path(settings["out"]), Path(settings["home"])
    outlet = Outlet(out, home, log=settings["log"], python=settings["python"])
    options = {name: settings[name] for name in ("replay", "command")}
    options["help"] = Help(settings["auto_warmup"], settings["rescue"], settings["memory"], home)
    watcher = Watcher(Runs(outlet, name=_script_name(), **options), settings["stop"])
    # The last to register is the first to run, so this comes before the script's loggers close.
    outlet.on_open = functools.partial(atexit.register, _for_good(watcher))


def _for_good(watcher: Watcher) -> Callable[[], None]:
    """Enters it until the process exits. Returns the exit handler."""
    watcher.__enter__()
    leave, exits = sys.exit, list[SystemExit]()

    @functools.wraps(leave)
    def heard_exit(code: Any = None, /) -> None:
        """Python does not tell an exit handler the exit code."""
        exits[:] = [SystemExit(code)]
        leave(code)

    def at_exit() -> None:
        error = getattr(sys, "last_value", None) or next(iter(exits), None)
        watcher.__exit__(None, error, None)

    sys.exit = heard_exit  # type: ignore[assignment]
    return atexit.register(at_exit)


def _script_name() -> str:
    """The script's file name, such as train.py. `python -c` has none."""
    path = Path(sys.argv[0] if sys.argv else "")
    name = path.parent.name if path.name == "__main__.py" else path.name
    return "" if name.startswith("-") else name
