"""Worker processes that are forked from one with torch loaded, since loading it takes seconds.

Each is still a process of its own, with the pipes, folder and environment that the pool gives it.
"""

import multiprocessing
import os
import subprocess
import sys
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from normlab.studies.runner import pool, worker

_PATH_AT_START = [*sys.path]
_CONTEXT = multiprocessing.get_context("forkserver")


def _start_server():
    _CONTEXT.set_forkserver_preload([__name__, "normlab.studies.runner.handlers", "torch._dynamo"])
    folders = Path(__file__).parent, Path(pool.__file__).parents[3]  # the normlab under test
    here = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PYTHONSAFEPATH": "1"}
    with mock.patch.dict(os.environ, pool.worker_environment("cpu") | here):
        forkserver.ensure_running()


class ForkedWorker:
    """As much of `subprocess.Popen` as the pool uses."""

    def __init__(self, command, env, **_):
        self.command = command
        _start_server()
        (jobs, stdin), (stdout, messages), (stderr, errors) = (
            _CONTEXT.Pipe(duplex=False) for _ in range(3)
        )
        self.process = _CONTEXT.Process(target=_work, args=([jobs, messages, errors], env))
        self.process.start()
        self.pid, self.kill = self.process.pid, self.process.kill
        self.stdin = os.fdopen(os.dup(stdin.fileno()), "wb")
        self.stdout, self.stderr = (os.fdopen(os.dup(c.fileno()), "rb") for c in (stdout, stderr))
        for end in (jobs, stdin, stdout, messages, stderr, errors):
            end.close()

    def wait(self, timeout=None):
        self.process.join(timeout)
        if self.process.exitcode is None:
            raise subprocess.TimeoutExpired(self.command, timeout)
        return self.process.exitcode


def _work(pipes, environment):
    for descriptor, pipe in enumerate(pipes):
        os.dup2(pipe.fileno(), descriptor)
        pipe.close()
    os.environ.clear()
    os.environ.update(environment)
    # multiprocessing has passed on the test's own path and start method.
    sys.path[:] = [*environment.get("PYTHONPATH", "").split(os.pathsep), *_PATH_AT_START]
    sys.path[:] = filter(None, sys.path)
    multiprocessing.set_start_method(None, force=True)
    worker.main()
