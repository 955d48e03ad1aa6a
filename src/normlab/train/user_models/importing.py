"""Run a bundle's code, isolated from other bundles and from earlier versions of its files.

The files that it reads are tracked, so that an edit never mixes or reuses runs.
"""

import base64
import contextlib
import functools
import importlib
import importlib.abc
import importlib.machinery
import linecache
import os
import pickle
import re
import sys
import tempfile
import traceback
import types
from collections.abc import Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, Self

import cloudpickle

from normlab.core.errors import InputError, ModelChangedError, describe_exception, suggest
from normlab.core.paths import is_library
from normlab.core.store.files import digest, file_digest
from normlab.train.user_models.bundle import Bundle

_FILE_MODULE_PREFIX = "normlab_user_"
# An editable install makes these look like the user's own, but they cannot be imported twice.
_IMPORTED_ONCE = ("numpy", "torch", "transformers")
_LARGEST_HASHED = 256_000_000  # bytes; a larger file is known by its size and time
_NOT_THE_USERS = re.compile(
    r"^/(proc|sys|dev|etc|run|var/lib|System|usr/(local/)?(bin|lib\w*|share|include))/"
    r"|/\.cache/(huggingface|torch\w*|matplotlib|fontconfig)/|/normlab-store/"
)


class UserCode(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Inside its `with` block, imports come from the bundle. Afterwards no trace is left.

    It keeps its modules, so a file runs only once however often the block is entered.
    """

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._packages = {
            name.rsplit(".", up)[0] for name in bundle.modules for up in range(name.count(".") + 1)
        }
        self._texts = {source.path: source.text for source in bundle.modules.values()}
        self._texts |= {bundle.path: bundle.content} if bundle.kind == "file" else {}
        self._modules: dict[str, types.ModuleType] = {}
        self._path = [*sys.path, *bundle.folders]  # last, so that a stray torch.py shadows nothing

    def __enter__(self) -> Self:
        shadowed = self._packages | self._modules.keys()
        self._hidden = {n: sys.modules.pop(n) for n in shadowed if self._is_own_module(n)}
        self._outer = set(sys.modules), list(sys.path), sys.dont_write_bytecode
        sys.modules.update(self._modules)
        sys.meta_path.insert(0, self)
        sys.path[:], sys.dont_write_bytecode = self._path, True
        for path, text in self._texts.items():  # torch.jit must read this text, not the disk's
            linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
        return self

    def __exit__(self, *_: object) -> None:
        modules, path, sys.dont_write_bytecode = self._outer
        new = filter(self._is_own_module, sys.modules.keys() - modules)
        self._modules = {name: sys.modules.pop(name) for name in new}
        sys.modules.update(self._hidden)
        sys.meta_path.remove(self)
        self._path = list(sys.path)
        sys.path[:] = path + [
            entry for entry in sys.path if entry not in path and is_library(entry)
        ]
        for file in self._texts:
            linecache.cache.pop(file, None)

    def load(self) -> Any:
        """The object that the target names. A pickle is loaded anew, so runs share no state."""
        bundle = self.bundle
        try:
            if bundle.kind == "object":
                return pickle.loads(base64.b64decode(bundle.content))
            module = self._file if bundle.kind == "file" else importlib.import_module(bundle.home)
        except (Exception, SystemExit) as error:
            cause = describe_exception(error)
            raise InputError(f"{bundle.home} failed to load. {cause}") from error
        name = bundle.target.rpartition(":")[2]
        try:
            return functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            known = [key for key, item in vars(module).items() if callable(item) and key[0] != "_"]
            raise InputError(
                f"{bundle.home} has no {name!r}. {suggest(name, known[:40])}"
            ) from None

    def find_spec(
        self, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._packages or name.partition(".")[0] in _IMPORTED_ONCE:
            return None
        source = self.bundle.modules.get(name)
        if source is None:  # a package without an __init__.py
            on_disk = importlib.machinery.PathFinder.find_spec(name, path)
            return on_disk or importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec = importlib.machinery.ModuleSpec(name, self, origin=source.path)
        spec.has_location = True
        if Path(source.path).name == "__init__.py":
            spec.submodule_search_locations = [str(Path(source.path).parent)]
        return spec

    def exec_module(self, module: types.ModuleType) -> None:
        path = str(module.__file__)
        exec(compile(self._texts[path], path, "exec"), vars(module))

    @functools.cached_property
    def _file(self) -> types.ModuleType:
        module = types.ModuleType(_FILE_MODULE_PREFIX + digest(self.bundle.content)[:12])
        module.__file__ = self.bundle.path
        sys.modules[module.__name__] = module  # dataclasses look their module up there
        self.exec_module(module)
        return module

    def _is_own_module(self, name: str) -> bool:
        if name not in sys.modules or name.partition(".")[0] in _IMPORTED_ONCE:
            return False
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if file is None:
            return name in self._packages and name not in sys.builtin_module_names
        return file.endswith(".py") and not is_library(file)


@contextlib.contextmanager
def files_read(*bundles: Bundle) -> Iterator[dict[str, str]]:
    """Hashes by path, filled in when the block ends. What C code or a child opens is not seen.

    An environment variable that the user's own code reads counts as a file named $NAME.
    """
    read: set[str] = set()
    written: set[str] = set()
    hashes: dict[str, str] = {}
    _listeners().append((read, written))
    try:
        with _variables_read() as variables:
            yield hashes
    finally:
        _listeners().pop()
    hashes |= {f"${name}": _variable_hash(name) for name in sorted(variables & os.environ.keys())}
    sources = (source for bundle in bundles for source in bundle.modules.values())
    bundled = {bundle.path for bundle in bundles} | {source.path for source in sources}
    files = {path for path in read - written - bundled if _is_own_file(path)}
    for bundle in bundles:
        if bundle.kind == "module" and not bundle.modules:  # an installed package may be upgraded
            files.add(getattr(sys.modules[bundle.home], "__file__", None) or "")
    for file in filter(Path.is_file, map(Path, sorted(files))):
        # Relative where possible, since a cluster's workers may each have their own folder.
        name = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
        hashes[str(name)] = _hash(file)


def check_unchanged(files: Mapping[str, str]) -> None:
    for name, expected in files.items():
        is_variable = name.startswith("$") and _variable_hash(name[1:]) == expected
        if not is_variable and (not Path(name).is_file() or _hash(Path(name)) != expected):
            raise ModelChangedError(f"{name}, which the model reads, has changed")


@contextlib.contextmanager
def _variables_read() -> Iterator[set[str]]:
    names, kind = set[str](), type(os.environ)
    get = kind.__getitem__

    def getting(environment: Any, name: str) -> str:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        # os.getenv and Mapping.get only pass the question on.
        asker = next(
            (f for f in files if not re.search(r"\b(os|_collections_abc)(\.py|>)$", f)), ""
        )
        if isinstance(name, str) and asker and not is_library(asker):
            names.add(name)
        return get(environment, name)

    kind.__getitem__ = getting  # type: ignore[method-assign]
    try:
        yield names
    finally:
        kind.__getitem__ = get  # type: ignore[method-assign]


def _variable_hash(name: str) -> str:
    return digest([name, os.environ.get(name)])


@functools.cache
def _listeners() -> list[tuple[set[str], set[str]]]:
    """The sets that collect files read and written. Their audit hook cannot be removed."""
    listeners: list[tuple[set[str], set[str]]] = []

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and listeners and not isinstance(arguments[0], int):
            (path, _, flags), (read, written) = arguments, listeners[-1]
            is_written = flags & (os.O_WRONLY | os.O_CREAT)  # np.memmap reads with "r+"
            (written if is_written else read).add(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100

    sys.addaudithook(on_event)
    return listeners


def _is_own_file(path: str) -> bool:
    file = Path(path)
    is_scratch = file.parent == Path(tempfile.gettempdir()) and file.name.startswith("tmp")
    return not (is_scratch or is_library(path) or _NOT_THE_USERS.search(file.as_posix()))


def _hash(file: Path) -> str:
    if file.suffix == ".pyc":  # read in place of the source that it was made from
        source = file.parent.parent / f"{file.name.partition('.')[0]}.py"
        file = source if source.is_file() else file
    facts = file.stat()
    if facts.st_size > _LARGEST_HASHED:
        return f"{facts.st_size} {facts.st_mtime_ns}"
    return file_digest(file)


def send_user_code_by_value() -> None:
    """Let a DataLoader's spawned processes, as on Windows and macOS, have a user's code.

    They get their dataset as a pickle, which names its class. No fresh process can import one that
    came from a bundle or a notebook, so such a class travels whole.
    """
    ForkingPickler.reducer_override = _reduced  # type: ignore[method-assign]


def _reduced(self: Any, obj: Any) -> Any:
    if not isinstance(obj, type | types.FunctionType):
        return NotImplemented
    module = sys.modules.get(obj.__module__)
    if module and module.__name__.startswith(_FILE_MODULE_PREFIX):
        cloudpickle.register_pickle_by_value(module)
    elif module and obj.__module__ != "__main__" and "<" not in obj.__qualname__:
        return NotImplemented
    return pickle.loads, (cloudpickle.dumps(obj),)
