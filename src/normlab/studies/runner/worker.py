"""A one-thread process that carries out one job after another.

Jobs arrive on standard input and messages leave on standard output, one JSON document a line.
When standard input closes, because the driver is done or dead, the worker saves and exits.
"""

import contextlib
import multiprocessing
import os
import queue
import signal
import threading
import time
from collections.abc import Callable

from normlab.core.errors import InputError, ModelChangedError, StorageError, describe_exception
from normlab.studies.runner.job import Job, Message

SECONDS_TO_SAVE = 3.0  # between losing the driver and exiting, whatever the worker is doing


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver decides what Ctrl-C means
    # A user's code must neither print into the messages nor read the jobs.
    job_pipe, message_pipe = os.dup(0), os.dup(1)
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    stopping = threading.Event()
    threading.Thread(target=_listen, args=(job_pipe, jobs, stopping), daemon=True).start()
    if hasattr(os, "register_at_fork"):  # a DataLoader's processes would hide this one's death
        os.register_at_fork(after_in_child=lambda: os.dup2(2, message_pipe))

    def send(message: Message) -> None:
        line = message.to_line()
        try:
            while line:
                line = line[os.write(message_pipe, line) :]
        except OSError:
            stopping.set()

    while line := jobs.get():
        send(_outcome(Job.from_line(line), send, stopping.is_set))
    _exit()


def _outcome(job: Job, send: Callable[[Message], None], should_stop: Callable[[], bool]) -> Message:
    try:
        # Imported only now, so that the driver's death is noticed even while torch loads.
        from normlab.studies.runner.handlers import handle

        return handle(job, send, should_stop)
    except InputError as error:
        # Once a user's model is validated, a fault in it is one run's and not the study's.
        is_one_run = job.target and not isinstance(error, ModelChangedError)
        return Message(kind="crashed" if is_one_run else "unusable", text=str(error))
    except StorageError as error:
        return Message(kind="unwritable", text=str(error))
    except (Exception, SystemExit) as error:
        # A CUDA error lasts as long as its process.
        return Message(kind="crashed", text=describe_exception(error), retire=job.device != "cpu")


def _listen(job_pipe: int, jobs: queue.SimpleQueue[bytes], stopping: threading.Event) -> None:
    with os.fdopen(job_pipe, "rb") as lines:
        for line in lines:
            jobs.put(line)
    stopping.set()
    jobs.put(b"")
    time.sleep(SECONDS_TO_SAVE)
    _exit()


def _exit() -> None:
    for child in multiprocessing.active_children():
        with contextlib.suppress(OSError):
            child.kill()
    os._exit(0)  # skips torch's slow teardown


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # a DataLoader's process, whose batches may hold the user's classes
    from normlab.train.user_models.importing import send_user_code_by_value

    send_user_code_by_value()
