"""Watch the training in a `with` block."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from normlab.core.errors import InputError

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from normlab.live.watcher import Watcher


def watch(
    model: "nn.Module | None" = None,
    optimizer: "Optimizer | Sequence[Optimizer] | None" = None,
    *,
    inputs: Any = None,
    out: str | os.PathLike[str] | Literal[False] | None = None,
    stop: bool = False,
    progress: bool = True,
) -> "Watcher":
    """Watch the training inside a `with` block for a collapse, without changing it.

    Args:
        model: By default, the largest module that the first training step calls.
        optimizer: One, or several. By default, every one that updates the model.
        inputs: A batch to measure on: a tensor, a tuple of arguments or a dict of keyword
            arguments for `model`. By default, the first training batch.
        out: A folder for the page and results.json; by default a new one in `normlab-runs`.
            False writes nothing.
        stop: Leave the `with` block as soon as the run has collapsed or diverged.
        progress: Report findings on standard error.
    """
    import torch

    from normlab.live.capture import Call
    from normlab.live.folder import checked_store
    from normlab.live.watcher import Watcher

    if model is not None and not isinstance(model, torch.nn.Module):
        raise InputError(
            f"`model` must be a torch.nn.Module, and is a {type(model).__name__}. For a script, "
            "use the command: normlab watch train.py"
        )
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer] * (optimizer is not None)
    # Accelerate and Lightning hand out wrappers, and it is the inner optimizer that steps.
    optimizers: list[Any] = [getattr(each, "optimizer", each) for each in given]
    if not all(isinstance(each, torch.optim.Optimizer) for each in optimizers):
        raise InputError("`optimizer` must be a torch.optim.Optimizer, or a list of them.")
    call = None
    if inputs is not None:
        if model is None:
            raise InputError("`inputs` are for a model. Pass it too: watch(model, inputs=...).")
        args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
        call = (
            Call(model, (), dict(inputs)) if isinstance(inputs, Mapping) else Call(model, args, {})
        )
    folder = out if out is None or out is False else checked_store(os.fspath(out)).out
    return Watcher(model, optimizers, call, out=folder, stop=stop, progress=progress)
