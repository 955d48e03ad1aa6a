"""Let a DataLoader's processes have a user's code where they are spawned, as on Windows and macOS.

They get their dataset as a pickle, which names its class. No fresh process can import one that
came from a bundle or a notebook, so such a class travels whole.
"""

import pickle
import sys
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from normlab.train.user_models.importing import FILE_MODULE_PREFIX


def send_user_code_by_value() -> None:
    ForkingPickler.reducer_override = _reduced  # type: ignore[method-assign]


def _reduced(self: Any, obj: Any) -> Any:
    if not isinstance(obj, type | types.FunctionType):
        return NotImplemented
    module = sys.modules.get(obj.__module__)
    if module and module.__name__.startswith(FILE_MODULE_PREFIX):
        cloudpickle.register_pickle_by_value(module)
    elif module and obj.__module__ != "__main__" and "<" not in obj.__qualname__:
        return NotImplemented
    return pickle.loads, (cloudpickle.dumps(obj),)
