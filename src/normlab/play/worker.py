"""A process that trains one side of a page. It ends when its standard input closes.

Orders arrive there and news leaves on standard output, one JSON document a line.
"""

import json
import os
import queue
import signal
import sys
import threading
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from normlab.core.errors import describe_exception
from normlab.core.readings import finite


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server decides what Ctrl-C means
    inbox = queue.SimpleQueue[dict[str, Any]]()
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()
    # Imported only now, so that the server's death is noticed even while torch loads.
    from normlab.play.live_run import LiveRun
    from normlab.play.settings import Recipe
    from normlab.train.data.corpus import StoredCorpus
    from normlab.train.device import prepare_device

    prepare_device("cpu")
    corpus = lru_cache(1)(lambda folder, name: StoredCorpus(Path(folder), name).open())
    run: LiveRun | None = None
    is_paused, send = False, partial(_send, {})
    while True:
        orders = [inbox.get()] if run is None or is_paused or run.is_over else []
        orders += [inbox.get() for _ in range(inbox.qsize())]
        # Of many quick changes, only the last needs a model.
        starts = [n for n, order in enumerate(orders) if order["do"] in ("start", "stop")]
        try:
            for order in orders[max(starts, default=0) :]:
                if order["do"] == "start":
                    send, is_paused = partial(_send, order["tag"]), order["paused"]
                    parts = Recipe(**order["recipe"]), order["seed"], corpus(*order["corpus"])
                    run = LiveRun(*parts, Path(sys.argv[1]), send)
                elif order["do"] == "stop" or run is None:
                    run = None
                elif order["do"] == "rate":
                    run.set_rate(order["rate"])
                    send("dragged", rate=order["rate"])
                elif order["do"] == "rescue":
                    run.rescue()
                else:
                    is_paused = order["do"] != "go"
                    if order["do"] == "step" and not run.is_over:
                        run.advance(is_by_hand=True)
            if run and not (is_paused or run.is_over):
                run.advance()
        except Exception as error:
            run = None
            send("stopped", text=f"This run crashed. {describe_exception(error)}")


def _send(tag: dict[str, Any], kind: str, **news: Any) -> None:
    line = json.dumps({"kind": kind, **tag, **{name: finite(news[name]) for name in news}})
    try:
        sys.stdout.write(f"{line}\n")
        sys.stdout.flush()
    except OSError:
        os._exit(0)


def _listen(inbox: queue.SimpleQueue[dict[str, Any]]) -> None:
    for line in sys.stdin.buffer:
        inbox.put(json.loads(line))
    os._exit(0)  # skips torch's slow teardown


if __name__ == "__main__":
    main()
