"""Find the user's own modules that some code imports, without running it."""

import ast
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from normlab.core.paths import is_library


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
