"""Catch the outermost module calls of a training step, with their inputs."""

import contextlib
import copy
import inspect
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from normlab.probe.tensors import tensors_in

_MOST_CALLS = 64  # kept between two backward passes


@dataclass(frozen=True)
class Call:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None = None

    def copied(self) -> Self:
        """Safe from a loader that reuses its tensors, and from a model that edits its inputs."""
        given = self.args, self.kwargs
        copies: dict[int, Any] = {id(each): each.detach().clone() for each in tensors_in(given)}
        copies |= {id(each): each for each in tree_leaves(given) if isinstance(each, nn.Module)}
        args, kwargs = copy.deepcopy(given, copies)
        return replace(self, args=args, kwargs=kwargs)


def device_type(module: nn.Module) -> str:
    return next((weight.device.type for weight in module.parameters()), "cpu")


class Capture:
    """One global hook, which is out of the way while the module that it caught runs.

    So inner modules pay nothing and torch.compile never meets it. Nor is a hook left on the
    model, to end up in a copy or a checkpoint.
    """

    def __init__(self, is_wanted: Callable[[nn.Module], bool]) -> None:
        self.calls: deque[Call] = deque(maxlen=_MOST_CALLS)
        self._is_wanted, self._thread = is_wanted, threading.current_thread()
        self._handle = nn.modules.module.register_module_forward_pre_hook(self._before)
        # The hook comes back under its old key, which compiled code may have a guard on.
        self._hooks: Any = self._handle.hooks_dict_ref()
        self._is_closed = False
        # The hook is meant to fire for the compiled wrapper.
        warnings.filterwarnings(
            "ignore", r"Using `torch.compile\(module\)` when there are global hooks"
        )

    def close(self) -> None:
        self._is_closed = True
        self._handle.remove()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._handle.remove()
        try:
            yield
        finally:
            self._resume()

    def _resume(self) -> None:
        if not self._is_closed:
            self._hooks[self._handle.id] = self._before

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            if module._compiled_call_impl is not None:  # model.compile() takes the hooks in too
                self.calls.append(Call(module, args, {}))
            return
        if not torch.is_grad_enabled() or threading.current_thread() is not self._thread:
            return
        if _is_relay(module) or next(module.parameters(), None) is None:
            return
        if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks of its own
            self.calls.append(Call(module, args, {}))
            return
        if not self._is_wanted(module):
            return
        kind = device_type(module)
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        if direct := self._direct_call(autocast):
            self.calls.append(direct)
            self._handle.remove()  # until the backward pass, since nothing marks this call's end
            return

        # Only a hook that comes after the call is given the keyword arguments.
        def after(_module: nn.Module, _args: Any, kwargs: dict[str, Any], _output: Any) -> None:
            own.remove()
            self.calls.append(Call(module, args, kwargs, autocast))
            self._resume()

        own = module.register_forward_hook(after, with_kwargs=True, always_call=True)
        self._handle.remove()

    def _direct_call(self, autocast: torch.dtype | None) -> Call | None:
        """`model.forward(x)` runs no hook, so the call is read off the stack."""
        call = None
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name != "forward" or not frame.f_code.co_argcount:
                continue
            [own_name, *names], rest, options, values = inspect.getargvalues(frame)
            owner = values.get(own_name)
            if isinstance(owner, nn.Module) and not rest and self._is_trained_here(owner):
                named = {name: values[name] for name in names if name in values}
                call = Call(owner, (), named | values.get(options or "", {}), autocast)
        return call

    def _is_trained_here(self, module: nn.Module) -> bool:
        is_trained = any(weight.requires_grad for weight in module.parameters())
        return is_trained and not _is_relay(module) and self._is_wanted(module)


def _is_relay(module: nn.Module) -> bool:
    """DDP, and a Lightning module whose `forward` stands for `training_step` under DDP."""
    is_redirected = "forward" in vars(module) and hasattr(module, "training_step")
    return is_redirected or isinstance(module, nn.parallel.DistributedDataParallel)
