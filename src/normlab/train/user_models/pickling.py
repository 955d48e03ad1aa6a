"""Pickle a script's or a notebook's functions for a worker, and hash their content."""

import contextlib
import functools
import hashlib
import io
import marshal
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle

from normlab.core.errors import InputError, describe_exception
from normlab.core.paths import is_library
from normlab.train.user_models.dependencies import own_modules

_BOOKKEEPING = ("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl")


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


def tensor_bytes(tensor: Any) -> bytes:
    flat = tensor.detach().cpu().reshape(-1).clone()
    return bytes(flat.view(sys.modules["torch"].uint8).numpy())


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
            return int.from_bytes(hashlib.sha256(item.encode(errors="replace")).digest())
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
            return str(item.dtype), tuple(item.shape), hashlib.sha256(tensor_bytes(item)).digest()
        return None

    def _class_content(self, kind: type) -> Any:
        if kind in self._classes:
            return [kind.__qualname__]
        self._classes.add(kind)
        members = [pair for pair in vars(kind).items() if pair[0] not in _BOOKKEEPING]
        return [kind.__qualname__, kind.__bases__, members]
