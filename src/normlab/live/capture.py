"""Catch the calls of the model that a training step runs, and run them again aside."""

import contextlib
import copy
import functools
import gc
import inspect
import logging
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from normlab.core.errors import describe_exception
from normlab.probe import internals
from normlab.probe.aside import SidePass
from normlab.probe.guard import Guard
from normlab.probe.monitor import FEWEST_EXAMPLES
from normlab.probe.recorder import Recorder
from normlab.probe.tensors import device_of, examples_in, tensors_in

_MOST_CALLS, _MOST_OF_A_MODULE = 64, 4  # kept between two backward passes


@dataclass(frozen=True)
class Call:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None = None
    recorder: Recorder | None = None  # that listened to it

    @property
    def examples(self) -> int:
        return examples_in([self.args, self.kwargs])

    def has_nan(self) -> bool:
        given = tensors_in([self.args, self.kwargs])
        return any(each.isnan().any() for each in given if each.layout is torch.strided)

    def copied(self) -> Self:
        """A copy, safe from a loader that reuses its tensors and a model that edits its inputs."""
        given = self.args, self.kwargs
        copies: dict[int, Any] = {id(each): each.detach().clone() for each in tensors_in(given)}
        copies |= {id(m): m for m in internals.tree_leaves(given) if isinstance(m, nn.Module)}
        args, kwargs = copy.deepcopy(given, copies)
        return replace(self, args=args, kwargs=kwargs, recorder=None)

    def repeat(self) -> Any:
        """Call the model again, without autocast's cache, from which the loop would read."""
        call, kind = self.copied(), device_of(self.module).type
        with torch.autocast(kind, call.autocast, call.autocast is not None, cache_enabled=False):
            return internals.unwrapped(self.module)(*call.args, **call.kwargs)


@dataclass
class _After:
    """A forward hook that passes on the keyword arguments."""

    then: Callable[[dict[str, Any]], None]

    def __call__(
        self, _module: nn.Module, _args: Any, kwargs: dict[str, Any], _output: Any
    ) -> None:
        self.then(kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a hook that does nothing: Ctrl-C leaves it on a model that is then saved."""
        return functools.partial, (logging.getLogger().log, logging.NOTSET)


class Capture:
    """Catches outermost calls with one global hook, which is out of the way while they run.

    So inner modules pay nothing and a compiled model never meets it. Nor is a hook left on the
    model, to end up in a copy or a checkpoint.
    """

    def __init__(
        self,
        is_wanted: Callable[[nn.Module], bool],
        recorder_for: Callable[[nn.Module], Recorder | None] = lambda _: None,
    ) -> None:
        self.calls: deque[Call] = deque(maxlen=_MOST_CALLS)
        self.trouble = ""  # why it has closed itself
        self.is_settled = False  # on the thread that trains
        self._thread, self._lock = threading.current_thread(), threading.Lock()
        self._is_wanted, self._recorder_for = is_wanted, recorder_for
        self._handle = nn.modules.module.register_module_forward_pre_hook(self._before)
        # The hook comes back under its old key, which compiled code may have a guard on.
        self._hooks: Any = self._handle.hooks_dict_ref()
        self._is_armed, self._is_traced, self._is_closed = True, False, False
        self.is_inside_call = False
        self._running = contextlib.ExitStack()  # ends the call that is under way
        # The hook is meant to fire for the compiled wrapper.
        warnings.filterwarnings(
            "ignore", r"Using `torch.compile\(module\)` when there are global hooks"
        )

    def claim(self) -> bool:
        """Whether this is the one thread that is followed. An idle main thread gives way."""
        current = threading.current_thread()
        if current is not self._thread:
            with self._lock:
                is_idle = not (self.is_settled or self.is_inside_call or self.calls)
                if not self._thread.is_alive() or (
                    is_idle and self._thread is threading.main_thread()
                ):
                    self._thread = current
        return current is self._thread

    def arm(self, is_armed: bool) -> None:
        """Put the hook in or take it out. It stays once compiled code has a guard on it."""
        if is_armed != self._is_armed:
            self._is_armed = is_armed
            self._resume()

    def close(self) -> None:
        self._is_closed = True
        self._running.close()
        self._handle.remove()
        self.calls.clear()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._running.close()
        self._handle.remove()
        try:
            yield
        finally:
            self._resume()

    def _resume(self) -> None:
        if (self._is_armed or self._is_traced) and not self._is_closed:
            self._hooks[self._handle.id] = self._before
        else:
            self._handle.remove()

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            self._is_traced = True
            if internals.is_compiled_in_place(module):  # model.compile() takes the hooks in too
                self.calls.append(Call(module, args, {}))
            return
        if torch.is_grad_enabled() and not internals.is_capturing() and self.claim():
            with Guard(self._give_up):
                self._catch(module, args)

    def _give_up(self, error: Exception) -> None:
        self.trouble = f"The model's calls cannot be read. {describe_exception(error)}."
        self.close()

    def _catch(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._is_trained_here(module):
            return
        kind = device_of(module).type
        is_cast = kind != "meta" and torch.is_autocast_enabled(kind)
        call = Call(module, args, {}, torch.get_autocast_dtype(kind) if is_cast else None)
        if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks of its own
            self._keep(call)
            return
        call = self._direct_call(call)
        self._handle.remove()
        if recorder := self._recorder_for(call.module):
            self._running.enter_context(recorder).before(module, args)
            call = replace(call, recorder=recorder)
        if call.module is not module:  # nothing marks its end, until the backward pass
            self._running.callback(self._keep, call)
            return

        # Only a hook that comes after the call is given the keyword arguments.
        def after(kwargs: dict[str, Any]) -> None:
            with Guard(self._give_up):
                self._running.close()
                self._keep(replace(call, kwargs=kwargs))
                self._resume()

        hook = module.register_forward_hook(_After(after), with_kwargs=True, always_call=True)
        self._running.enter_context(hook)
        self._running.callback(setattr, self, "is_inside_call", False)
        self.is_inside_call = True

    def _keep(self, call: Call) -> None:
        """Keep a call without its graph: a validation that lacks no_grad would pile them up."""
        if call.recorder:
            call.recorder.take_inputs(call.args, call.kwargs)
        own = [n for n, each in enumerate(self.calls) if each.module is call.module]
        if len(own) >= _MOST_OF_A_MODULE:
            del self.calls[own[0]]
        given = call.args, call.kwargs
        if any(each.grad_fn for each in tensors_in(given)):
            given = internals.tree_map_only(Tensor, Tensor.detach, given)
        self.calls.append(replace(call, args=given[0], kwargs=given[1]))

    def _direct_call(self, call: Call) -> Call:
        """The call, or a `model.forward(x)` around it, which runs no hook but is on the stack."""
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name != "forward" or not frame.f_code.co_argcount:
                continue
            [own_name, *names], rest, options, values = inspect.getargvalues(frame)
            owner = values.get(own_name)
            if isinstance(owner, nn.Module) and not rest and self._is_trained_here(owner):
                named = {name: values[name] for name in names if name in values}
                call = Call(owner, (), named | values.get(options or "", {}), call.autocast)
        return call

    def _is_trained_here(self, module: nn.Module) -> bool:
        is_trained = any(weight.requires_grad for weight in module.parameters())
        return is_trained and not _is_relay(module) and self._is_wanted(module)


class Replay:
    """Runs a live model again on batches that it has had, for `--replay` and the warmup."""

    def __init__(self, model: nn.Module, is_alone: bool) -> None:
        self.side_pass = SidePass(internals.unwrapped(model), is_alone=is_alone)
        self.calls: list[Call] = []
        self._is_sharded = internals.is_sharded(model)

    def offer(self, call: Call) -> None:
        """Keep the first calls, until they hold enough examples to compare."""
        # Every rank must run a sharded model equally often, whatever its own batches hold.
        enough = 2 if self._is_sharded else FEWEST_EXAMPLES
        if sum(each.examples for each in self.calls) >= enough:
            return
        if self._is_sharded or not call.has_nan():
            self.calls.append(call.copied())

    def listen(self) -> list[Recorder]:
        return self.side_pass.listen(call.repeat for call in self.calls)

    def origin_of_nan(self, call: Call) -> str:
        """The first module whose output is not finite on this call."""
        if not _is_finite([call.args, call.kwargs]) or call.has_nan():
            return "The model's input is already not finite."
        names = {module: name for name, module in self.side_pass.model.named_modules()}
        origins: list[str] = []

        def check(module: nn.Module, inputs: Any, output: Any) -> None:
            if not origins and not _is_finite(output):
                name = internals.plain_name(names.get(module, "")) or "the model's own forward"
                where = "in" if _is_finite(inputs) else "just before"
                origins.append(f"It first arises {where} {name} ({type(module).__name__}).")

        with self.side_pass.running(), nn.modules.module.register_module_forward_hook(check):
            is_sound = _is_finite(call.repeat())
        if origins and not is_sound:
            return origins[0]
        return "It arises in the loss, or in a layer that acts only in training."


def _is_finite(value: Any) -> bool:
    """True if the first tensor is finite. A mask, with its infinities, is never first."""
    first = next(tensors_in(value), None)
    return first is None or bool(internals.local(first).isfinite().all())


def leaves_under(loss: Tensor) -> set[Tensor]:
    """The weights and inputs that a backward pass from it reaches."""
    waiting, seen = [loss.grad_fn], set[Any]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def owner_of(weights: set[Tensor]) -> nn.Module | None:
    """The smallest module with the most of these weights, for a model whose call was not seen."""
    if not weights:
        return None
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    shares = {
        module: (len(weights.intersection(module.parameters())), -len([*module.modules()]))
        for module in modules
        if "_modules" in vars(module) and type(module).__hash__ is not None
    }
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best is not None and shares[best][0] else None


def _is_relay(module: nn.Module) -> bool:
    """True for DDP, and a Lightning module whose `forward` stands for `training_step` under DDP."""
    is_redirected = "forward" in vars(module) and hasattr(module, "training_step")
    return is_redirected or isinstance(module, nn.parallel.DistributedDataParallel)
