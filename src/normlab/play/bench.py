"""The workers, and what one open page does with two of them."""

import asyncio
import contextlib
import itertools
import json
import sys
import tempfile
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
from normlab.play.settings import MOST_RUNS, Begin, Keep, Order, Paste, Recipe, text_settings
from normlab.studies.design.files import toml_value
from normlab.train.data.prepare import prepare
from normlab.train.settings import resolve

Send = Callable[[dict[str, Any]], Awaitable[None]]
_SECONDS_FOR_A_RELOAD = 1.0  # a reloaded page may arrive before the old one has left
_PIPE = asyncio.subprocess.PIPE


class Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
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
    """What all pages share: the workers, the built-in text and the kept studies."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.kept = scratch, list[Path]()
        self.keeping = asyncio.Lock()
        self._idle, self._processes = list[Worker](), list[asyncio.subprocess.Process]()
        self._places = asyncio.Semaphore(MOST_RUNS // 2)

    async def open(self) -> None:
        """Torch loads in two workers while the browser starts."""
        self._idle = [await self._new_worker() for _ in range(2)]
        self.built_in_text = asyncio.create_task(asyncio.to_thread(_corpus, {}, self.scratch))

    async def close(self) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
        await asyncio.gather(*(process.wait() for process in self._processes))

    async def start(self, *arguments: str, **pipes: Any) -> asyncio.subprocess.Process:
        command = [sys.executable, "-P", "-m", *arguments]
        process = await asyncio.create_subprocess_exec(*command, env=worker_environment(), **pipes)
        self._processes = [each for each in self._processes if each.returncode is None] + [process]
        return process

    async def _new_worker(self) -> Worker:
        folder = tempfile.mkdtemp(dir=self.scratch)
        return Worker(await self.start("normlab.play.worker", folder, stdin=_PIPE, stdout=_PIPE))

    @contextlib.asynccontextmanager
    async def bench(self, send: Send) -> AsyncIterator["Bench"]:
        """Lends a page two workers, whose runs stop when it leaves."""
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
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                bench = Bench(self, workers, Path(folder), send)
                try:
                    yield bench
                finally:
                    bench.leave()
        finally:
            for worker in workers:
                worker.listener = None
                worker.order({"do": "stop"})
            self._idle += workers
            self._places.release()


class Bench:
    """One page's two runs and its text."""

    def __init__(self, shop: Workshop, workers: list[Worker], folder: Path, send: Send) -> None:
        self._shop, self._workers, self._folder, self._send = shop, workers, folder, send
        self._text, self._keeping = "", set[asyncio.Task[None]]()
        self._corpus: tuple[str, str] | None = None
        for worker in workers:
            worker.listener = self._pass_on

    def leave(self) -> None:
        """Stop keeping a study. Its folder has the file that goes on with it."""
        for task in self._keeping:
            task.cancel()

    async def _pass_on(self, news: dict[str, Any]) -> None:
        """A worker may still tell of its last page's run."""
        if news.pop("page", self._folder.name) == self._folder.name:
            await self._send(news)

    async def carry_out(self, order: Order) -> None:
        if isinstance(order, Paste):
            await self._read(order.text)
        elif isinstance(order, Keep):
            if self._shop.keeping.locked():
                raise InputError("Another study is still being kept. Wait for it.")
            await self._shop.keeping.acquire()
            self._keeping.add(task := asyncio.create_task(self._keep(order)))
            task.add_done_callback(lambda _: self._shop.keeping.release())
        elif isinstance(order, Begin):
            corpus = self._corpus or await asyncio.shield(self._shop.built_in_text)
            tag = {"page": self._folder.name, "side": order.side, "run": order.run}
            self._workers[order.side].order(order.model_dump() | {"corpus": corpus, "tag": tag})
        else:
            self._workers[order.side].order(order.model_dump())

    async def _read(self, text: str) -> None:
        corpus, notes = None, list[str]()
        if text:
            settings = text_settings(text) | {"data.source": str(path := self._folder / "text.txt")}
            path.write_bytes(text.encode(errors="replace"))
            try:
                corpus = await asyncio.to_thread(_corpus, settings, self._folder, notes)
            except InputError as error:
                raise InputError(str(error).replace(str(path), "That text")) from None
        self._text, self._corpus = text, corpus
        await self._send({"kind": "text", "notes": [note.partition(". ")[0] for note in notes]})

    async def _keep(self, order: Keep) -> None:
        """Run the study's own command, so that the folder is like any other."""
        try:
            out, runs = _write_study(order.recipes, order.seed, self._text)
        except OSError as error:
            await self._send({"kind": "kept", "text": f"Cannot keep it: {error}."})
            return
        words = ["normlab", "run", str(out / "study.toml"), "--out", str(out)]
        news = {"kind": "kept", "command": command_line(words)}
        text = f"Training {count(runs, 'run')} from the start with these settings, into {out}…"
        await self._send(news | {"text": text, "busy": True})
        process = await self._shop.start(*words, stdout=asyncio.subprocess.DEVNULL, stderr=_PIPE)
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
        self._shop.kept.append(out.resolve())
        link = f"/kept/{len(self._shop.kept) - 1}/{PAGE}"
        await self._send(news | {"text": f"Kept in {out}. This command repeats it:", "link": link})


def _corpus(
    settings: dict[str, Value], folder: Path, notes: list[str] | None = None
) -> tuple[str, str]:
    spec, note = resolve(settings), (notes if notes is not None else []).append
    return str(folder), prepare(spec.data, spec.model.context, folder, note, note).id


def _write_study(recipes: tuple[Recipe, Recipe], seed: int, text: str) -> tuple[Path, int]:
    """A new folder with a study in which whatever differs between the sides varies."""
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (out := Path("normlab-runs", f"play-{number}")).mkdir(parents=True)
            break
    left, right = (recipe.settings() for recipe in recipes)
    varied = {key: [left[key], right[key]] for key in left if left[key] != right[key]}
    fixed = {key: value for key, value in left.items() if key not in varied}
    if text:
        (out / "text.txt").write_bytes(text.encode(errors="replace"))
        fixed |= {"data.source": "text.txt"} | text_settings(text)
    lines = ['title = "Kept from normlab play"', f"seeds = [{seed}]"]
    lines += [f"{key} = {toml_value(value)}" for key, value in fixed.items()]
    lines += ["", "[vary]", *(f"{key} = {toml_value(own)}" for key, own in varied.items())]
    with replacing(out / "study.toml") as partial:
        partial.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return out, 2 ** len(varied)
