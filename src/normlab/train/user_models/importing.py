"""Run a bundle's code, isolated from other bundles and from earlier versions of its files."""

import base64
import functools
import importlib
import importlib.abc
import importlib.machinery
import linecache
import pickle
import sys
import types
from pathlib import Path
from typing import Any, Self

from normlab.core.errors import InputError, describe_exception, suggest
from normlab.core.paths import is_library
from normlab.core.store.files import digest
from normlab.train.user_models.bundle import Bundle

FILE_MODULE_PREFIX = "normlab_user_"
# An editable install makes these look like the user's own, but they cannot be imported twice.
_IMPORTED_ONCE = ("numpy", "torch", "transformers")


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
        self._hidden = {n: sys.modules.pop(n) for n in shadowed if self._is_the_users(n)}
        self._outer = set(sys.modules), list(sys.path), sys.dont_write_bytecode
        sys.modules.update(self._modules)
        sys.meta_path.insert(0, self)
        sys.path[:], sys.dont_write_bytecode = self._path, True
        for path, text in self._texts.items():  # torch.jit must read this text, not the disk's
            linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
        return self

    def __exit__(self, *_: object) -> None:
        modules, path, sys.dont_write_bytecode = self._outer
        new = filter(self._is_the_users, sys.modules.keys() - modules)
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
        module = types.ModuleType(FILE_MODULE_PREFIX + digest(self.bundle.content)[:12])
        module.__file__ = self.bundle.path
        sys.modules[module.__name__] = module  # dataclasses look their module up there
        self.exec_module(module)
        return module

    def _is_the_users(self, name: str) -> bool:
        if name not in sys.modules or name.partition(".")[0] in _IMPORTED_ONCE:
            return False
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if file is None:
            return name in self._packages and name not in sys.builtin_module_names
        return file.endswith(".py") and not is_library(file)
