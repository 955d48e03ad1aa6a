"""The worker processes, and what each open tab does with two of them."""

import asyncio
import contextlib
import itertools
import json
import sys
import tempfile
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from normlab.core.errors import InputError
from normlab.core.machine import worker_environment
from normlab.core.paths import command_line
from normlab.core.records import Value
from normlab.core.store.files import replacing
from normlab.core.store.folder import PAGE
from normlab.core.text import count
from normlab.play.settings import MOST_RUNS, Begin, Keep, Order, Paste, text_settings
from normlab.studies.design.files import toml_value
from normlab.train.data.prepare import prepare
from normlab.train.settings import resolve

Send = Callable[[dict[str, Any]], Awaitable[None]]
_SECONDS_FOR_A_RELOAD = 1.0  # a reloaded page may arrive before the old one has left


class Worker:
    """A process that takes orders, and whose news goes to its `listener`."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.listener: Send | None = None
        self._forwarding = asyncio.create_task(self._forward())

    def order(self, order: dict[str, Any]) -> None:
        assert self.process.stdin
        if self.process.returncode is None:
            self.process.stdin.write(json.dumps(order).encode() + b"\n")

    async def _forward(self) -> None:
        assert self.process.stdout
        async for line in self.process.stdout:
            with contextlib.suppress(ValueError):  # start-up hooks may print
                if self.listener:
                    await self.listener(json.loads(line))
        await self.process.wait()
        if self.listener:
            text = "A process that was training has ended, perhaps for lack of memory. Reload."
            await self.listener({"kind": "cutOff", "text": text})


class Workshop:
    """What all tabs share: the workers, the built-in text and the kept studies."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.kept = scratch, list[Path]()
        self.keeping: asyncio.Task[None] | None = None  # one study at a time
        self._idle, self._processes = list[Worker](), list[Process]()
        self._places = asyncio.Semaphore(MOST_RUNS // 2)

    async def open(self) -> None:
        """Start two workers, so that torch loads in them while the browser starts."""
        self._idle = [await self._new_worker() for _ in range(2)]
        self.built_in_text = asyncio.create_task(_corpus({}, self.scratch, lambda _: None))

    async def close(self) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
        await asyncio.gather(*(process.wait() for process in self._processes))

    async def start(self, *arguments: str, **pipes: Any) -> Process:
        command = [sys.executable, "-P", "-m", *arguments]
        process = await asyncio.create_subprocess_exec(*command, env=worker_environment(), **pipes)
        self._processes = [each for each in self._processes if each.returncode is None] + [process]
        return process

    async def _new_worker(self) -> Worker:
        folder = tempfile.mkdtemp(dir=self.scratch)
        return Worker(await self.start("normlab.play.worker", folder, stdin=PIPE, stdout=PIPE))

    @contextlib.asynccontextmanager
    async def new_tab(self, send: Send) -> AsyncIterator["Tab"]:
        """Lend a tab two workers, whose runs stop when it leaves."""
        try:
            await asyncio.wait_for(self._places.acquire(), _SECONDS_FOR_A_RELOAD)
        except TimeoutError:
            raise InputError(
                f"{MOST_RUNS} runs are open in other tabs, and that is the most at once. Close one "
                "of those tabs, and reload this one."
            ) from None
        workers: list[Worker] = []
        try:
            self._idle = [each for each in self._idle if each.process.returncode is None]
            for _ in range(2):
                workers.append(self._idle.pop() if self._idle else await self._new_worker())
            with (
                tempfile.TemporaryDirectory(dir=self.scratch) as folder,
                contextlib.closing(Tab(self, workers, Path(folder), send)) as tab,
            ):
                yield tab
        finally:
            for worker in workers:
                worker.listener = None
                worker.order({"do": "stop"})
            self._idle += workers
            self._places.release()


class Tab:
    """One open page, with its two runs and its text."""

    def __init__(self, workshop: Workshop, workers: list[Worker], folder: Path, send: Send) -> None:
        self._workshop, self._workers, self._folder, self._send = workshop, workers, folder, send
        self._text: str | None = None
        self._corpus: tuple[str, str] | None = None
        self._keeping: asyncio.Task[None] | None = None
        for worker in workers:
            worker.listener = self._pass_on

    def close(self) -> None:
        """Stop keeping a study. Its folder has the file that goes on with it."""
        if self._keeping:
            self._keeping.cancel()

    async def _pass_on(self, news: dict[str, Any]) -> None:
        """Send a worker's news, unless it still tells of its last tab's run."""
        if news.pop("tab", self._folder.name) == self._folder.name:
            await self._send(news)

    async def carry_out(self, order: Order) -> None:
        if isinstance(order, Paste):
            await self._read(order.text)
        elif isinstance(order, Keep):
            if self._workshop.keeping and not self._workshop.keeping.done():
                raise InputError("Another study is still being kept. Wait for it.")
            self._keeping = self._workshop.keeping = asyncio.create_task(self._keep(order))
        elif isinstance(order, Begin):
            corpus = self._corpus or await asyncio.shield(self._workshop.built_in_text)
            tag = {"tab": self._folder.name, "side": order.side, "run": order.run}
            self._workers[order.side].order(order.model_dump() | {"corpus": corpus, "tag": tag})
        else:
            self._workers[order.side].order(order.model_dump())

    async def _read(self, text: str | None) -> None:
        corpus, notes = None, list[str]()
        if text is not None:
            settings = text_settings(text) | {"data.source": str(path := self._folder / "text.txt")}
            path.write_bytes(text.encode(errors="replace"))
            try:
                corpus = await _corpus(settings, self._folder, notes.append)
            except InputError as error:
                cause = _without_remedy(str(error).replace(str(path), "That text"))
                raise InputError(f"{cause} Paste another.") from None
        self._text, self._corpus = text, corpus
        which = f"your {len(text):,} characters" if text else "Python's own documentation"
        said = [f"Both read {which}.", *map(_without_remedy, notes)]
        await self._send({"kind": "text", "text": " ".join(said)})

    async def _keep(self, order: Keep) -> None:
        """Run the study's own command, so that the folder is like any other."""
        try:
            out, runs = _write_study(order, self._text)
        except OSError as error:
            await self._send({"kind": "kept", "text": f"Cannot keep it: {error}."})
            return
        words = ["normlab", "run", str(out / "study.toml"), "--out", str(out)]
        news = {"kind": "kept", "command": command_line(words)}
        text = f"Training {count(runs, 'run')} from the start with these settings, into {out}."
        text += " Leave this tab open until it is done."
        await self._send(news | {"text": text, "busy": True})
        process = await self._workshop.start(*words, stdout=DEVNULL, stderr=PIPE)
        try:
            said = (await process.communicate())[1].decode(errors="replace").strip()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            raise
        if process.returncode or not (out / PAGE).exists():
            last = said.rpartition("\n")[2]
            await self._send(news | {"text": f"It stopped. {last} This command goes on with it:"})
            return
        self._workshop.kept.append(out.resolve())
        link = f"/kept/{len(self._workshop.kept) - 1}/{PAGE}"
        await self._send(news | {"text": f"Kept in {out}. This command repeats it:", "link": link})


async def _corpus(
    settings: dict[str, Value], folder: Path, note: Callable[[str], None]
) -> tuple[str, str]:
    """Store a text's tokens in `folder`, and return the folder and the name that find them."""
    spec = resolve(settings)
    record = await asyncio.to_thread(prepare, spec.data, spec.model.context, folder, note, note)
    return str(folder), record.id


def _without_remedy(message: str) -> str:
    """The first sentence. The others speak of files and keys, which the page does not have."""
    return message.partition(". ")[0].removesuffix(".") + "."


def _write_study(order: Keep, text: str | None) -> tuple[Path, int]:
    """Write a study that varies whatever the sides differ in. Returns its folder and its runs."""
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (out := Path("normlab-runs", f"play-{number}")).mkdir(parents=True)
            break
    left, right = (recipe.settings() for recipe in order.recipes)
    varied = {key: [left[key], right[key]] for key in left if left[key] != right[key]}
    fixed = {key: value for key, value in left.items() if key not in varied}
    if text:
        (out / "text.txt").write_bytes(text.encode(errors="replace"))
        fixed |= {"data.source": "text.txt"} | text_settings(text)
    lines = ['title = "Kept from normlab play"', f"seeds = [{order.seed}]"]
    lines += [f"{key} = {toml_value(value)}" for key, value in fixed.items()]
    lines += ["", "[vary]", *(f"{key} = {toml_value(own)}" for key, own in varied.items())]
    with replacing(out / "study.toml") as partial:
        partial.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return out, 2 ** len(varied)
