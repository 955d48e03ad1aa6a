"""The warden: runs one probe's command, unable to write outside its scratch folder.

It is a process of its own. Once its input closes, which the death of the check does too, it kills
whatever the command has started and clears the scratch folder.
"""

import contextlib
import ctypes
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

# Linux's Landlock, from include/uapi/linux/landlock.h. The calls are the same on every CPU.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_FIRST_WHOLE_VERSION = 3  # Linux 6.2; before that, a file could still be truncated
_WRITES = (1 << 1) | sum(1 << bit for bit in range(4, 15))  # all but execute and the two reads
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 36, 38
_TIDIERS = re.compile(r"multiprocessing.resource_tracker|torch_shm_manager")


def can_confine() -> bool:
    version = _call(_CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    return version >= _FIRST_WHOLE_VERSION


def _call(number: int, *arguments: object) -> int:
    given = [
        ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments)
    ]
    return int(ctypes.CDLL(None, use_errno=True).syscall(*given))


def _confine(writable: Sequence[str]) -> None:
    """Confine this process and all that it starts, for good."""
    rules = _call(_CREATE_RULESET, struct.pack("Q", _WRITES), 8, 0)
    for folder in filter(os.path.isdir, writable):
        rule = struct.pack("=Qi", _WRITES, os.open(folder, os.O_PATH))
        _call(_ADD_RULE, rules, _PATH_BENEATH, rule, 0)
    ctypes.CDLL(None).prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if _call(_RESTRICT_SELF, rules, 0):
        raise OSError(ctypes.get_errno(), "Landlock refused to confine the command")


def _kill_all() -> None:
    """Kill every descendant, parents first, so that a shell does not go on to its next line."""
    spares_tidiers = True  # they free shared memory once the others are gone, and then exit
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.Error):
                if not (spares_tidiers and _TIDIERS.search(" ".join(child.cmdline()))):
                    child.kill()
        spares_tidiers = False
        psutil.wait_procs(children, timeout=1)


def _start(order: dict[str, Any]) -> None:
    """Start the command. A line on standard output says that it has ended, or could not start."""
    with Path(order["log"]).open("wb", buffering=0) as log:
        try:
            command = subprocess.Popen(
                order["command"],
                executable=order["program"],
                env=order["environment"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=(lambda: _confine(order["writable"])) if order["confines"] else None,
            )
        except OSError as error:  # such as a script without a #! line
            log.write(os.fsencode(f"{order['command'][0]} cannot be run: {error.strerror}."))
            os.write(1, b"\n")
            return
    threading.Thread(target=lambda: os.write(1, b"%d\n" % command.wait()), daemon=True).start()


def main() -> None:
    order = json.loads(sys.stdin.readline())
    for number in (signal.SIGINT, signal.SIGTERM):  # its input tells it when to stop
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # a daemon that has left its parent is still ours
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    try:
        _start(order)
        sys.stdin.read()
    finally:
        _kill_all()
        shutil.rmtree(order["scratch"], ignore_errors=True)


if __name__ == "__main__":
    main()
