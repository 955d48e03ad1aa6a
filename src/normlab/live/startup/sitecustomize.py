"""Python runs this at its start, in every process of a command under `normlab watch` or `check`.

It must not fail in any version of Python, and imports nothing until the process imports torch.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


class _AfterImport:
    """Calls `then` with a module once it has been imported."""

    def __init__(self, name, then):
        self.name, self.then, self.is_finding = name, then, False

    def find_spec(self, name, *_):
        if name != self.name or self.is_finding:
            return None
        import importlib.util

        self.is_finding = True
        spec = importlib.util.find_spec(name)
        self.is_finding = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def exec_module(module):
                load(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self.then(module)

            spec.loader.exec_module = exec_module
        return spec


def _attach(_torch):
    """Attach as torch is imported, since a script may set OMP_NUM_THREADS and the like before."""
    try:
        if sys.version_info < (3, 11):
            raise RuntimeError("normlab needs Python 3.11 or newer")
        if "normlab" not in sys.modules:  # by its path, since this may be another environment
            import importlib.util

            home = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py")
            spec = importlib.util.spec_from_file_location("normlab", home)
            sys.modules["normlab"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["normlab"])
        from normlab.live.watcher import attach

        attach()
    except Exception as error:
        sys.stderr.write("normlab: This process is not watched. " + repr(error) + "\n")


def _say_if_unwatched(marker):
    """The process that watches leaves this file."""
    if os.path.exists(marker):
        os.remove(marker)
    elif not hasattr(sys, "last_value") and "WORLD_SIZE" not in os.environ:
        sys.stderr.write("normlab: Nothing was watched: no process trained a torch module.\n")


def _start():
    if "NORMLAB_SHADOW" in os.environ and sys.version_info >= (3, 11):
        import normlab_shadow

        normlab_shadow.install()
        for name, patch in normlab_shadow.AFTER_IMPORT.items():
            if name in sys.modules:
                patch(sys.modules[name])
            else:
                sys.meta_path.insert(0, _AfterImport(name, patch))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
    if "NORMLAB_WATCH" in os.environ:
        sys.meta_path.insert(0, _AfterImport("torch", _attach))
        if os.environ.get("NORMLAB_FIRST_PROCESS") == str(os.getpid()):
            import atexit

            atexit.register(_say_if_unwatched, os.environ["NORMLAB_MARKER"])
    own = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401  # the one that Python would have run
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


_start()
