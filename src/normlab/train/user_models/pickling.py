"""Capture a user's code: find the modules that it imports, and pickle and hash its objects."""

import ast
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import io
import marshal
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from normlab.core.errors import InputError, describe_exception
from normlab.core.paths import is_library

_BOOKKEEPING = ("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl")
# A pickle names the modules that it refers to. Hashing their released names keeps runs' names.
_RELEASED_MODULES = {
    "normlab.core.errors": "normlab.errors",
    "normlab.core.task": "normlab.task",
    "normlab.model.placements.rules": "normlab.placements.rules",
    __name__: "normlab.user_models.pickling",
}


def own_modules(names: Iterable[str], folders: Sequence[str] = ()) -> dict[str, Path]:
    """The files of those modules and packages that are the user's own, and of all they import.

    `folders` are searched before `sys.path`. Nothing is imported.
    """
    files: dict[str, Path] = {}
    waiting, seen = set(names), set()
    while waiting:
        seen.add(name := waiting.pop())
        for module, file in _files_of(name, folders):
            files[module] = file
            waiting |= imported_names(file.read_bytes()) - seen
    return dict(sorted(files.items()))


def imported_names(source: str | bytes) -> set[str]:
    """The top-level modules that `source` names in an import."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # running it reports the fault
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [n.module for n in nodes if isinstance(n, ast.ImportFrom) and n.module and not n.level]
    return {name.partition(".")[0] for name in names}


def _files_of(name: str, folders: Sequence[str]) -> Iterator[tuple[str, Path]]:
    if not name.isidentifier() or name == "__main__":
        return
    spec = importlib.machinery.PathFinder.find_spec(name, [*folders, *sys.path])
    if spec is None and name not in sys.stdlib_module_names:
        try:
            spec = importlib.util.find_spec(name)  # an editable install has a finder of its own
        except (ImportError, ValueError):
            return
    if spec is None:
        return
    if spec.submodule_search_locations is None:
        if spec.origin and spec.origin.endswith(".py") and not is_library(spec.origin):
            yield name, Path(spec.origin)
        return
    for folder in map(Path, spec.submodule_search_locations):
        for file in () if is_library(str(folder)) else folder.rglob("*.py"):
            parts = [name, *file.relative_to(folder).with_suffix("").parts]
            if all(part.isidentifier() for part in parts) and not is_library(str(file)):
                yield ".".join(parts).removesuffix(".__init__"), file


@dataclass(frozen=True)
class Pickled:
    content: bytes
    id: str
    imports: set[str]  # the top-level modules that it refers to
    is_whole: bool  # else the user's modules are imported afresh from their files


def pickle_object(target: object) -> Pickled:
    """Pickle the user's modules by value, to keep whatever a notebook has changed in them."""
    with contextlib.suppress(Exception):
        return _pickled(target, _is_the_users)
    try:
        return _pickled(target, _is_unimportable)
    except Exception as error:
        raise InputError(
            f"The model or task cannot be sent to a worker. {describe_exception(error)}. Create "
            "open files, locks and generators inside its functions, or name a file.py:factory."
        ) from error


def tensors_sha256(tensors: Iterable[Any]) -> str:
    content = hashlib.sha256()
    for tensor in tensors:
        flat = tensor.detach().cpu().reshape(-1).clone()
        content.update(bytes(flat.view(sys.modules["torch"].uint8).numpy()))
    return content.hexdigest()


def _pickled(target: object, is_by_value: Callable[[str], bool]) -> Pickled:
    whole: dict[str, types.ModuleType] = {}
    with contextlib.ExitStack() as registered:
        while True:
            hasher = _Hasher(whole)
            hasher.dump(target)
            if not (more := [name for name in hasher.modules - {*whole} if is_by_value(name)]):
                break
            for name in more:
                whole[name] = sys.modules[name]
                cloudpickle.register_pickle_by_value(whole[name])
                registered.callback(cloudpickle.unregister_pickle_by_value, whole[name])
        _Pickler(content := io.BytesIO()).dump(target)
    imports = {name.partition(".")[0] for name in hasher.modules if not _is_unimportable(name)}
    return Pickled(
        content.getvalue(), hasher.hash.hexdigest(), imports, is_by_value is _is_the_users
    )


def _is_the_users(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name != "__main__" and file.endswith(".py") and not is_library(file)


def _is_unimportable(name: str) -> bool:
    """Whether a module is the user's, and was loaded from where no import would find it."""
    return _is_the_users(name) and name not in own_modules([name.partition(".")[0]])


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, types.CodeType):  # cloudpickle would drop the file that errors name
            return marshal.loads, (marshal.dumps(item),)
        if isinstance(item, functools._lru_cache_wrapper):  # it would be pickled by name
            home = item.__module__
            if home == "__main__" or home in cloudpickle.list_registry_pickle_by_value():
                return _cached, (item.__wrapped__, item.cache_parameters())
        return super().reducer_override(item)


class _Hasher(_Pickler):
    """Hashes a pickle, less what changes between processes: addresses, ids and cell numbers."""

    def __init__(self, whole: dict[str, types.ModuleType]) -> None:
        self.hash = hashlib.sha256()
        self.modules: set[str] = set()
        self._whole = {*whole, "__main__"}
        self._classes: set[type] = set()
        super().__init__(types.SimpleNamespace(write=self.hash.update))

    def persistent_id(self, item: Any) -> Any:
        if type(item) is str:  # pickle would record whether two equal strings are one object
            text = _RELEASED_MODULES.get(item, item).encode(errors="replace")
            return int.from_bytes(hashlib.sha256(text).digest())
        if isinstance(item, types.ModuleType):
            self.modules.add(item.__name__)
        elif isinstance(item, type | types.FunctionType | functools._lru_cache_wrapper):
            self.modules.add(str(item.__module__))
        if isinstance(item, types.CodeType):
            return item.co_code, item.co_consts, item.co_names, item.co_varnames
        if type(item) in (set, frozenset):
            return sorted(item, key=repr)
        if isinstance(item, type) and (
            item.__module__ in self._whole or "<locals>" in item.__qualname__
        ):
            return self._class_content(item)
        torch = sys.modules.get("torch")
        if torch and isinstance(item, torch.Tensor) and item.layout == torch.strided:
            return str(item.dtype), tuple(item.shape), bytes.fromhex(tensors_sha256([item]))
        return None

    def _class_content(self, kind: type) -> Any:
        if kind in self._classes:
            return [kind.__qualname__]
        self._classes.add(kind)
        members = [pair for pair in vars(kind).items() if pair[0] not in _BOOKKEEPING]
        return [kind.__qualname__, kind.__bases__, members]
