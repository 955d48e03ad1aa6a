"""How many updates a script means to make, as far as its variables show. It is only a hint."""

import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from normlab.core.paths import is_library
from normlab.probe.guard import Guard

_FEWEST = 100  # steps; a smaller number is likelier a counter, or a sampler's
_STEPS = re.compile(r"(?i)((max|num|n|total)_?)?(train(ing)?_)?(steps|iters|iterations|updates)")
_EPOCHS = re.compile(r"(?i)((max|num|n|total)_?)?(train(ing)?_)?epochs")
_SETTINGS = re.compile(r"(?i)args?|opts?|options|cfg|conf|config|hparams|flags|settings|self")


def planned_steps() -> int | None:
    """Call it inside an update."""
    frames, variables = [frame for frame, _ in traceback.walk_stack(None)], list[tuple[str, Any]]()
    for frame in frames:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("transformers.trainer") and "self" in frame.f_locals:
            if steps := getattr(getattr(frame.f_locals["self"], "state", None), "max_steps", 0):
                return int(steps)
        elif module.endswith("trainer.trainer") and "lightning" in module:
            steps = getattr(frame.f_locals.get("self"), "estimated_stepping_batches", 0)
            if isinstance(steps, int) and steps > 0:
                return steps
        elif not is_library(frame.f_code.co_filename):
            variables += [*_with_settings(frame.f_locals), *_with_settings(frame.f_globals)]

    def largest(names: re.Pattern[str]) -> int:
        named = (value for name, value in variables if names.fullmatch(name))
        return max((value for value in named if type(value) is int), default=0)

    batches = 0
    for loader in (value for _, value in variables if isinstance(value, DataLoader)):
        with Guard():  # a stream or a sampler need not know its length
            batches = max(batches, len(loader))
    hints = (largest(_STEPS), largest(_EPOCHS) * batches)
    return next((steps for steps in hints if steps >= _FEWEST), None)


def _with_settings(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in [*variables.items()]:
        yield name, value
        if _SETTINGS.fullmatch(name):
            inner = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            yield from ((key, each) for key, each in inner.items() if isinstance(key, str))
