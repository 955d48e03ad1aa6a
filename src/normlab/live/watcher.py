"""The watcher, which hears of every backward pass and update in the process.

`normlab.watch` makes one for a `with` block, and `attach` for a process of a launched command.
"""

import atexit
import contextlib
import functools
import json
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from normlab.core.errors import InputError, describe_exception, place_of
from normlab.core.readings import WatchRecord, WatchStatus
from normlab.live import ranks
from normlab.live.capture import Call, leaves_under
from normlab.live.folder import checked_folder
from normlab.live.launch import SETTINGS, checked_memory
from normlab.live.loggers import checked_loggers
from normlab.live.outlet import Outlet
from normlab.live.pilot import Help, Pilot
from normlab.live.runs import Runs
from normlab.probe import internals
from normlab.probe.controller import as_list, inner_optimizer, once_gradients_are_in
from normlab.probe.guard import Guard
from normlab.probe.weights import has_stepped

if TYPE_CHECKING:
    from normlab.reporting.watched import WatchResult


def watch(
    model: nn.Module | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    inputs: Any = None,
    out: str | os.PathLike[str] | Literal[False] | None = None,
    stop: bool = False,
    progress: bool = True,
    replay: bool = False,
    log: str | Sequence[str] = (),
    on_finding: Callable[[dict[str, Any]], object] | None = None,
    auto_warmup: bool = False,
    rescue: bool = False,
    rescue_memory: float | None = None,
) -> "Watcher":
    """Watch the training inside a `with` block. Unless asked to help, it changes nothing.

    Nothing in `out` is erased: a resumed run continues its record, any other moves that to
    `earlier`, and a second model at once writes to `run-2`. Without `out`, a resume finds its
    record in `normlab-runs` if only one fits. The watcher has `status`, `metrics()` and `result()`.

    It cannot see:

    - A gain, if the loss is compiled or written by hand. The status is then at best `unknown`.
    - A signal, logit or placement, under dropout or after `torch.compile`. `replay` gives the
      signal, unless the model is sharded or communicates. It cannot undo what `forward` writes
      outside the model.
    - Steps that a CUDA graph replays, logits of a kernel outside torch, or other ranks' shards.
    - More than one of the models or threads that take turns, or over eight runs of under 32 steps.
    - A process behind a container, `ssh` or `python -S`: put `normlab watch` inside.
    - `raise SystemExit(1)`, which is stored as `finished`: call `sys.exit(1)`.

    A rescue is whole or does not happen. It says so, and only watches, if the weights are updated
    by hand, in the backward pass, in a CUDA graph or through master weights alone; if the optimizer
    sets its own rate, is L-BFGS or hides tensors; if two models take turns; if a weight is added or
    reshaped; or if a rank lacks a watcher or makes fewer updates. It waits for the device once a
    step, and does not put back an EMA copy or a metric. Start it after any search for the rate that
    the script runs itself.

    Args:
        model: By default, the largest module that the first training step calls.
        optimizer: One, or several. By default, every one that updates the model.
        inputs: A batch to replay: a tensor, a tuple of arguments or a dict of keyword arguments
            for `model`. It implies `replay`.
        out: A folder for the page and results.json; by default a new one in `normlab-runs`.
            False writes nothing.
        stop: Leave the `with` block as soon as the run has collapsed or diverged.
        progress: Report findings on standard error.
        replay: Also run the first batch again now and then, without dropout, for the signal.
        log: "wandb", "tensorboard" or both: also log to the run that the script has opened there.
        on_finding: Called with each new finding, as a dict. An exception of its own is yours.
        auto_warmup: Multiply the script's rates by the automatic warmup.
        rescue: Keep a failing run alive: skip a bad update, or go back and lower the rate.
        rescue_memory: Gigabytes for a rescue's states on this machine; by default a quarter of
            its memory. If they need more, they go to disk.
    """
    if on_finding is not None and not callable(on_finding):
        raise InputError("`on_finding` must be a function that takes one finding.")
    if model is not None and not isinstance(model, nn.Module):
        raise InputError(
            f"`model` must be a torch.nn.Module, and is a {type(model).__name__}. For a script, "
            "use the command: normlab watch train.py"
        )
    optimizers = [*map(inner_optimizer, as_list(optimizer))]
    if not all(isinstance(each, Optimizer) for each in optimizers):
        raise InputError("`optimizer` must be a torch.optim.Optimizer, or a list of them.")
    call = None
    if inputs is not None:
        if model is None:
            raise InputError("`inputs` are for a model. Pass it too: watch(model, inputs=...).")
        args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
        is_named = isinstance(inputs, Mapping)
        call = Call(model, (), dict(inputs)) if is_named else Call(model, args, {})
    folder = out if out is None or out is False else checked_folder(os.fspath(out))
    outlet = Outlet(folder, Path.cwd(), progress, checked_loggers(log))
    help = Help(auto_warmup, rescue, checked_memory(rescue, rescue_memory), Path.cwd())
    runs = Runs(outlet, model, optimizers, call, replay=replay or bool(call), help=help)
    return Watcher(runs, stop, on_finding)


class RunLost(SystemExit):
    """Ends a lost run. It is no Exception, which a training loop might catch and carry on."""


class Watcher:
    """Watches the training inside its `with` block. `normlab.watch` makes one."""

    def __init__(
        self,
        runs: Runs,
        stop: bool = False,
        on_finding: Callable[[dict[str, Any]], object] | None = None,
    ) -> None:
        self._runs, self._stop, self._on_finding = runs, stop, on_finding
        self._is_in_backward = self._has_closure_run = self._is_stopping = False
        self._had_state = False  # the optimizer that is stepping
        self._updated_in_backward: list[Optimizer] = []
        self._hooks: contextlib.ExitStack | None = None

    @property
    def record(self) -> WatchRecord:
        return self._runs.record

    @property
    def status(self) -> WatchStatus:
        """The run's status as of a few steps ago."""
        return self.record.status

    def result(self) -> "WatchResult":
        """What has been seen so far. This waits for the device."""
        from normlab.reporting.watched import watch_result

        if (run := self._runs.current) and self._hooks:
            self._guarded(run.monitor.flush)
        return watch_result(self.record, self._runs.outlet.folder)

    def metrics(self) -> dict[str, float]:
        """The latest reading as numbers for a logger, such as {"normlab/gain": 0.3}."""
        return self.record.metrics()

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise InputError("This watcher is already attached. Leave its `with` block first.")
        self._hooks = hooks = contextlib.ExitStack()
        self._is_stopping = False
        hooks.callback(self._runs.start().close)
        # torch has no global hook for a backward pass or for clipping, so those are wrapped.
        hooks.enter_context(_wrapped(torch.autograd, "backward", self._backward))
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            hooks.enter_context(_wrapped(nn.utils, name, self._clip))
        if self._runs.is_helping:
            hooks.enter_context(_wrapped(torch.amp.GradScaler, "step", self._scaled_step))
        before_step = internals.never_compiled(lambda *given: self._before_step(*given))
        after_step = internals.never_compiled(lambda optimizer, *_: self._after_step(optimizer))
        hooks.enter_context(register_optimizer_step_pre_hook(before_step))
        hooks.enter_context(register_optimizer_step_post_hook(after_step))
        multiprocessing.util.register_after_fork(self, Watcher._after_fork)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if self._hooks is None:
            return False
        self._hooks.close()
        self._hooks, runs = None, self._runs
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        if error and not is_clean and not self._is_stopping:
            self.record.error = " at ".join(filter(None, [type(error).__name__, place_of(error)]))
        ending = "stopped" if self._is_stopping else "finished" if is_clean else "interrupted"
        self._guarded(runs.finish, ending)
        if runs.current is None and is_clean and not (self.record.command or runs.is_idle):
            runs.outlet.say("Nothing was watched: no module was trained in this process.")
        runs.outlet.close()
        self._tell_script()
        # A launcher ends the other ranks only if this one fails.
        return isinstance(error, RunLost) and not ranks.is_distributed()

    def _after_fork(self) -> None:
        def end() -> None:  # a forked child runs no exit handler
            if self._runs.current:
                self.__exit__(None, None, None)

        if self._hooks is not None:
            self._runs.leave_to_parent()
            multiprocessing.util.Finalize(None, end, exitpriority=0)

    def _guarded(self, work: Callable[..., Any], *arguments: Any) -> Any:
        with Guard(self._give_up):
            return work(*arguments)

    def _give_up(self, error: Exception) -> None:
        self._runs.go_idle()
        self.record.status = "unknown"
        text = f"Watching has ended, and training goes on. {describe_exception(error)}"
        self.record.notes.append(text)
        self._runs.outlet.say(text)

    def _is_listening(self) -> bool:
        if self._runs.is_idle or not self._runs.capture.claim():
            return False
        is_capturing = internals.is_capturing()
        if is_capturing and (run := self._runs.current):
            run.warn("The steps that a CUDA graph replays run no Python, and are not seen.")
        return not is_capturing

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kw: Any) -> None:
        runs = self._runs
        # Checkpointing nests backward passes, and L-BFGS repeats one within an update.
        if self._is_in_backward or self._has_closure_run or not self._is_listening():
            return backward(tensors, *args, **kw)
        if runs.capture.is_inside_call and not self._guarded(_reaches_weights, tensors):
            return backward(tensors, *args, **kw)  # as a loss that caches its gradient does
        with runs.capture.paused():
            loss = self._guarded(runs.before_backward, tensors)
            try:
                self._hand_back()
                self._is_in_backward = True
                backward(tensors, *args, **kw)
            except BaseException:
                self._guarded(runs.abandon_backward)
                raise
            finally:
                self._is_in_backward = False
            if not runs.is_idle and self._guarded(runs.after_backward, tensors, loss):
                self._has_closure_run = internals.steps_under_way() > 0
        while self._updated_in_backward:
            self._after_step(self._updated_in_backward.pop())
        return None

    def _clip(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = clip(*args, **kwargs)
        self._runs.take_clipping(norm, args[1] if len(args) > 1 else kwargs.get("max_norm"))
        return norm

    def _scaled_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scaler, optimizer = args[0], args[1] if len(args) > 1 else kwargs["optimizer"]
        pilot = self._pilot_of(optimizer) if scaler.is_enabled() else None
        with pilot.scaled_step(scaler, optimizer) if pilot else contextlib.nullcontext():
            return step(*args, **kwargs)

    def _pilot_of(self, optimizer: Any) -> Pilot | None:
        if not self._runs.is_helping or not isinstance(optimizer, Optimizer):
            return None
        pilot: Pilot | None = self._guarded(self._runs.pilot_of, optimizer)
        return pilot

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self._had_state = has_stepped(optimizer)
        if not self._runs.is_helping:
            return None
        steer = functools.partial(self._steer, optimizer, internals.steps_under_way() > 1)
        return once_gradients_are_in(steer, optimizer, args, kwargs)

    def _steer(self, optimizer: Optimizer, is_inner: bool) -> None:
        pilot = self._pilot_of(optimizer)
        self._runs.take_step_of(pilot)
        if pilot and (self._is_in_backward or internals.is_capturing()):
            pilot.refuse("its updates are made inside the backward pass, or in a CUDA graph")
        elif pilot:
            pilot.before_step(optimizer, is_inner)

    def _after_step(self, optimizer: Optimizer) -> None:
        if pilot := self._pilot_of(optimizer):
            pilot.after_step(optimizer, internals.steps_under_way() > 1)
        if self._is_in_backward:
            self._updated_in_backward.append(optimizer)
        elif self._is_listening() and internals.steps_under_way() <= 1:
            self._has_closure_run = False
            self._guarded(self._runs.take_update, optimizer, self._had_state)
            self._hand_back()

    def _tell_script(self) -> None:
        while findings := self._runs.outlet.new_findings:
            finding = findings.pop(0)
            if self._on_finding:
                self._on_finding(asdict(finding))

    def _hand_back(self) -> None:
        """Call `on_finding` and stop a lost run, unguarded, so that exceptions reach the script."""
        self._tell_script()
        if self._stop and self._runs.is_lost:
            self._is_stopping = True
            raise RunLost(1)


def attach() -> None:
    """Watch this process of a launched command, for the rest of its life."""
    settings = json.loads(os.environ[SETTINGS])
    if "probe" in settings:
        runs = Runs(Outlet(False, Path(), progress=False), help=Help(probe=settings["probe"]))
        _for_good(Watcher(runs))
        return
    out, home = settings["out"] and Path(settings["out"]), Path(settings["home"])
    outlet = Outlet(out, home, log=settings["log"], python=settings["python"])
    options = {name: settings[name] for name in ("replay", "command")}
    options["help"] = Help(settings["auto_warmup"], settings["rescue"], settings["memory"], home)
    watcher = Watcher(Runs(outlet, name=_script_name(), **options), settings["stop"])
    # The last to register is the first to run, so this comes before the script's loggers close.
    outlet.on_open = functools.partial(atexit.register, _for_good(watcher))


def _for_good(watcher: Watcher) -> Callable[[], None]:
    """Enter a watcher until the process exits, and return the handler that leaves it."""
    watcher.__enter__()
    leave, exits = sys.exit, list[SystemExit]()

    @functools.wraps(leave)
    def heard_exit(code: Any = None, /) -> None:
        """Note the exit code, which Python does not tell an exit handler."""
        exits[:] = [SystemExit(code)]
        leave(code)

    def at_exit() -> None:
        error = getattr(sys, "last_value", None) or next(iter(exits), None)
        watcher.__exit__(None, error, None)

    sys.exit = heard_exit  # type: ignore[assignment]
    return atexit.register(at_exit)


def _script_name() -> str:
    """The script's file name, such as train.py. `python -c` has none."""
    path = Path(sys.argv[0] if sys.argv else "")
    name = path.parent.name if path.name == "__main__.py" else path.name
    return "" if name.startswith("-") else name


def _reaches_weights(loss: Any) -> bool:
    return not isinstance(loss, Tensor) or any(
        isinstance(leaf, nn.Parameter) for leaf in leaves_under(loss)
    )


@contextlib.contextmanager
def _wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, `wrapper` is called in place of a function, with that as its first argument."""
    original = getattr(owner, name)
    heard = internals.never_compiled(lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_compiling() and name != "backward"
        return (original if is_traced or not is_open else heard)(*args, **kwargs)

    is_open = True
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        is_open = False  # someone may have imported it by name, or wrapped it in turn
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)
