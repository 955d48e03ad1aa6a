"""Run a training script as Python would, with a watcher attached."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from normlab.core.errors import InputError
from normlab.core.paths import user_path
from normlab.live.folder import checked_store


def watch_script(script: str, arguments: Sequence[str], out: str | None, stop: bool) -> int:
    """Returns 0, or the exit code of an exception. The script's own SystemExit passes through."""
    path = user_path(script).absolute()
    if not path.is_file():
        is_launcher = path.name.startswith(("python", "torchrun", "accelerate"))
        raise InputError(
            f"Name the script itself, in place of {script}: normlab watch train.py. Under a "
            "launcher: torchrun --nproc-per-node 2 -m normlab watch train.py"
            if is_launcher
            else f"{script} is no file. Name the Python script that trains."
        )
    if path.suffix in (".ipynb", ".sh"):
        raise InputError(f"{script} is no Python script. In code, use `with normlab.watch():`.")
    folder = None if out is None else checked_store(out).out
    flags = ["--out", out] * (out is not None) + ["--stop"] * stop
    command = ["normlab", "watch", *filter(None, flags), script, *arguments]
    home = Path.cwd()

    with contextlib.ExitStack() as watching:

        def attach() -> None:
            from normlab.live.watcher import Watcher

            watcher = Watcher(out=folder, stop=stop, command=command, name=path.name, home=home)
            watching.enter_context(watcher)

        # A script may set OMP_NUM_THREADS and the like before it imports torch.
        finder = _AfterImport("torch", attach)
        sys.argv, sys.path[0] = [script, *arguments], str(path.resolve().parent)
        try:
            _run_as_main(path)
        except (Exception, KeyboardInterrupt) as error:
            _print_from_script(error, path)
            watching.__exit__(type(error), error, None)
            return 130 if isinstance(error, KeyboardInterrupt) else 1
        finally:
            if finder in sys.meta_path:
                sys.meta_path.remove(finder)
        if "torch" not in sys.modules:
            sys.stderr.write(f"normlab: {script} never imported torch: nothing was watched.\n")
    return 0


def _run_as_main(path: Path) -> None:
    """Unlike under runpy, `__file__` is absolute, and the module lives on for its threads."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self.name, self.then, self._is_finding = name, then, False
        if name in sys.modules:
            then()
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self.name or self._is_finding:
            return None
        self._is_finding = True
        spec: Any = importlib.util.find_spec(name)
        self._is_finding, load = False, spec.loader.exec_module

        def exec_module(module: Any) -> None:
            sys.meta_path.remove(self)
            load(module)
            self.then()

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]


def _print_from_script(error: BaseException, script: Path) -> None:
    """The traceback without normlab's own frames above the script's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != str(script):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
