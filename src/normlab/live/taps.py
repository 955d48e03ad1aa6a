"""Hear of every backward pass and optimizer step in this process."""

import contextlib
import functools
import traceback
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from normlab.live.capture import Capture

_STEP = Optimizer.profile_hook_step(lambda: None).__code__  # which calls the hooks


class Listener(Protocol):
    def after_backward(self, loss: Tensor | None, scale: float | None) -> None:
        """`scale` is a gradient scaler's, by which the loss and the gradients are too large."""

    def after_step(self, optimizer: Optimizer) -> None: ...


def is_outermost_step() -> bool:
    """For a step hook. A subclass or a wrapper steps another optimizer inside its own step."""
    return sum(frame.f_code is _STEP for frame, _ in traceback.walk_stack(None)) <= 1


@contextlib.contextmanager
def tapped(listener: Listener, capture: Capture) -> Iterator[None]:
    """torch has no global hook for a backward pass or a scaler, so those two are wrapped."""
    backward, scale = torch.autograd.backward, torch.amp.GradScaler.scale
    scalers: list[torch.amp.GradScaler] = []
    running: list[object] = []  # checkpointing nests backward passes

    @functools.wraps(backward)
    def heard_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_compiling() or backward in running:
            return backward(tensors, *args, **kwargs)
        running.append(backward)
        with capture.paused():
            try:
                backward(tensors, *args, **kwargs)
            finally:
                running.remove(backward)
            is_loss = isinstance(tensors, Tensor) and tensors.numel() == 1
            factor = scalers.pop().get_scale() if scalers else None
            return listener.after_backward(tensors if is_loss else None, factor)

    @functools.wraps(scale)
    def heard_scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scalers[:] = [scaler] if scaler.is_enabled() else []
        return scale(scaler, outputs)

    def after_step(optimizer: Optimizer, *_: Any) -> None:
        if is_outermost_step():
            with capture.paused():
                listener.after_step(optimizer)

    with (
        contextlib.closing(capture),
        register_optimizer_step_post_hook(torch.compiler.disable(after_step)),
        _replaced(torch.autograd, "backward", heard_backward),
        _replaced(torch.amp.GradScaler, "scale", heard_scale),
    ):
        yield


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
