"""`normlab.watch`: hears of backward passes and updates, and hands them to the right run."""

import contextlib
import functools
import multiprocessing.util
import os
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

from normlab.core.errors import InputError, describe_exception, is_from_signal_handler, place_of
from normlab.core.readings import Ending, Status, Step, WatchRecord
from normlab.live import ranks
from normlab.live.capture import Call, Capture, leaves_under, owner_of
from normlab.live.folder import checked_folder
from normlab.live.loggers import checked_loggers
from normlab.live.outlet import Outlet
from normlab.live.resuming import resumed_step
from normlab.live.run import Run
from normlab.probe import internals
from normlab.probe.blocks import find_blocks
from normlab.probe.gain import Layout, Loss, read_loss
from normlab.probe.judging.thresholds import FEWEST_STEPS
from normlab.probe.recorder import Recorder
from normlab.probe.weights import weights_in

if TYPE_CHECKING:
    from normlab.reporting.watched import WatchResult

# Steps of another model in a row, after which it is taken for the next run.
_TWIN_STEPS, _OTHER_STEPS = 4, 200
_MOST_SHORT_RUNS = 8  # a loop that copies its model for a few steps must not get a folder for each
_MOST_RECORDERS = 16  # between two backward passes; more are a validation without no_grad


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
) -> "Watcher":
    """Watch the training inside a `with` block, without changing it.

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
    """
    if on_finding is not None and not callable(on_finding):
        raise InputError("`on_finding` must be a function that takes one finding.")
    if model is not None and not isinstance(model, nn.Module):
        raise InputError(
            f"`model` must be a torch.nn.Module, and is a {type(model).__name__}. For a script, "
            "use the command: normlab watch train.py"
        )
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer] * (optimizer is not None)
    # Accelerate and Lightning hand out wrappers, and it is the inner optimizer that steps.
    optimizers: list[Any] = [getattr(each, "optimizer", each) for each in given]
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
    outlet, replay = (
        Outlet(folder, Path.cwd(), progress, checked_loggers(log)),
        replay or bool(call),
    )
    return Watcher(outlet, model, optimizers, call, stop=stop, replay=replay, on_finding=on_finding)


class RunLost(SystemExit):
    """Ends a lost run. It is no Exception, which a training loop might catch and carry on."""


class Watcher:
    """Watches the training inside its `with` block. `normlab.watch` makes one."""

    def __init__(
        self,
        outlet: Outlet,
        model: nn.Module | None = None,
        optimizers: Sequence[Optimizer] = (),
        inputs: Call | None = None,
        *,
        stop: bool = False,
        replay: bool = False,
        on_finding: Callable[[dict[str, Any]], object] | None = None,
        command: Sequence[str] = (),
        name: str = "",
    ) -> None:
        self._new_record = functools.partial(WatchRecord, name=name, command=list(command))
        self.record, self._outlet = self._new_record(), outlet
        self._model, self._optimizers, self._inputs = model, optimizers, inputs
        self._modules = set(model.modules()) if model is not None else None
        self._stop, self._replays, self._on_finding = stop, replay, on_finding
        self._run: Run | None = None
        self._rival: Run | None = None  # another model, which may turn out to be the next run
        self._latest: Run | None = None  # which the last backward pass reached
        self._stray_passes = self._next_search = self._recorders = self._short_runs = 0
        self._has_others = self._is_others_turn = False  # optimizers of other models
        self._is_idle = self._is_in_backward = self._has_closure_run = self._is_stopping = False
        self._had_state = False  # the optimizer that is stepping
        self._updated_in_backward: list[Optimizer] = []
        self._hooks: contextlib.ExitStack | None = None

    @property
    def status(self) -> Status:
        """As of a few steps ago. docs/watch.md has the meaning of each."""
        return self.record.status

    def result(self) -> "WatchResult":
        """What has been seen so far. This waits for the device."""
        from normlab.reporting.watched import watch_result

        if self._run and self._hooks:
            self._guarded(self._run.monitor.flush)
        return watch_result(self.record, self._outlet.folder)

    def metrics(self) -> dict[str, float]:
        """The latest reading as numbers for a logger, such as {"normlab/gain": 0.3}."""
        return self.record.metrics()

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise InputError("This watcher is already attached. Leave its `with` block first.")
        self.record.ending, self._is_stopping = "running", False
        self._capture = Capture(self._is_wanted, self._recorder_for)
        self._hooks = hooks = contextlib.ExitStack()
        hooks.callback(self._capture.close)
        # torch has no global hook for a backward pass or for clipping, so those are wrapped.
        hooks.enter_context(_wrapped(torch.autograd, "backward", self._backward))
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            hooks.enter_context(_wrapped(nn.utils, name, self._clip))
        after_step = internals.never_compiled(lambda optimizer, *_: self._after_step(optimizer))
        hooks.enter_context(register_optimizer_step_post_hook(after_step))
        before_step = internals.never_compiled(lambda optimizer, *_: self._before_step(optimizer))
        hooks.enter_context(register_optimizer_step_pre_hook(before_step))
        multiprocessing.util.register_after_fork(self, Watcher._after_fork)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if self._hooks is None:
            return False
        self._hooks.close()
        self._hooks = None
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        if error and not is_clean and not self._is_stopping:
            self.record.error = " at ".join(filter(None, [type(error).__name__, place_of(error)]))
        self._finish("stopped" if self._is_stopping else "finished" if is_clean else "interrupted")
        if self._run is None and is_clean and not (self.record.command or self._is_idle):
            self._outlet.say("Nothing was watched: no module was trained in this process.")
        self._outlet.close()
        self._tell_script()
        # A launcher ends the other ranks only if this one fails.
        return isinstance(error, RunLost) and not ranks.is_distributed()

    def _after_fork(self) -> None:
        """A data loader's worker is left alone. A child that trains is watched by itself."""
        if self._hooks is not None:
            self._is_idle |= self._run is not None
            self._run = self._rival = None
            self._outlet.leave_to_parent()
            self._capture.arm(not self._is_idle)
            multiprocessing.util.Finalize(None, self._end_child, exitpriority=0)

    def _end_child(self) -> None:
        if self._run:
            self.__exit__(None, None, None)

    def _finish(self, ending: Ending) -> None:
        if self._run and not self._is_idle:
            self._guarded(self._run.finish)
        self.record.ending = ending
        if self._run:
            self._guarded(self._outlet.finish, self._run)

    def _guarded(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """A fault of the watcher's must never end someone's training."""
        try:
            return work(*arguments)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self._go_idle()
            self.record.status = "unknown"
            text = f"Watching has ended, and training goes on. {describe_exception(error)}"
            self.record.notes.append(text)
            self._outlet.say(text)

    def _go_idle(self) -> None:
        self._is_idle = True
        self._capture.arm(False)

    def _is_listening(self) -> bool:
        if self._is_idle or not self._capture.claim():
            return False
        if internals.is_capturing() and self._run:
            self._run.warn("The steps that a CUDA graph replays run no Python, and are not seen.")
        return not internals.is_capturing()

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kw: Any) -> None:
        # Checkpointing nests backward passes, and L-BFGS repeats one within an update.
        if self._is_in_backward or self._has_closure_run or not self._is_listening():
            return backward(tensors, *args, **kw)
        if self._capture.is_inside_call and not self._guarded(_reaches_weights, tensors):
            return backward(tensors, *args, **kw)  # as a loss that caches its gradient does
        with self._capture.paused():
            loss = self._guarded(self._before_backward, tensors)
            self._hand_back()
            self._is_in_backward = True
            try:
                backward(tensors, *args, **kw)
            finally:
                self._is_in_backward = False
                reached = self._guarded(
                    lambda: [r for r in self._runs if r.monitor.after_backward()]
                )
            if not self._is_idle:
                self._guarded(self._after_backward, tensors, loss, reached)
        return None

    def _clip(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._run and self._latest is self._run and not self._is_others_turn:
            self._run.monitor.take_clipping()
        return clip(*args, **kwargs)

    def _before_step(self, optimizer: Optimizer) -> None:
        self._had_state = bool(optimizer.state)

    def _after_step(self, optimizer: Optimizer) -> None:
        if self._is_in_backward:
            self._updated_in_backward.append(optimizer)
        elif self._is_listening() and internals.steps_under_way() <= 1:
            self._has_closure_run = False
            self._guarded(self._on_update, optimizer)
            self._hand_back()

    def _tell_script(self) -> None:
        while self._outlet.new_findings:
            finding = self._outlet.new_findings.pop(0)
            if self._on_finding:
                self._on_finding(asdict(finding))

    def _hand_back(self) -> None:
        """What the script has asked for, outside the guard, so that its exceptions reach it."""
        self._tell_script()
        if self._stop and self.record.status in ("collapsed", "diverged") and not self._is_idle:
            self._is_stopping = True
            raise RunLost(1)

    @property
    def _runs(self) -> list[Run]:
        return [run for run in (self._run, self._rival) if run]

    def _is_wanted(self, module: nn.Module) -> bool:
        if ranks.rank():  # rank 0 sees the same weights, or a fair share of them
            self._go_idle()
        is_named = self._modules is None or internals.unwrapped(module) in self._modules
        return is_named and not self._is_idle

    def _recorder_for(self, module: nn.Module) -> Recorder | None:
        self._recorders += 1
        if self._recorders > _MOST_RECORDERS or internals.has_compiled():
            return None
        if self._run is None:
            return Recorder(module, find_blocks(module))
        monitors = (run.monitor for run in self._runs)
        wanting = next((m for m in monitors if m.model is module and m.wants_pass), None)
        return Recorder(module, wanting.blocks) if wanting else None

    def _before_backward(self, tensors: Any) -> Loss:
        for run in self._runs:
            run.monitor.before_backward()
        self._report()
        if type(tensors) is Tensor and tensors.numel() == 1:
            return read_loss(
                tensors, self._run.monitor.layout if self._run else self._first_layout()
            )
        return Loss()

    def _first_layout(self) -> Layout:
        heard = next((call.recorder for call in self._capture.calls if call.recorder), None)
        return Layout(heard.examples, heard.is_time_first) if heard else Layout()

    def _after_backward(self, tensors: Any, loss: Loss, reached: list[Run]) -> None:
        calls, self._recorders = [*self._capture.calls], 0
        self._capture.calls.clear()
        if not reached and (run := self._new_run(tensors, calls)):
            reached = [run]
        for run in reached:
            run.take_pass(loss, calls)
            if run.has_begun_to_drop and isinstance(tensors, Tensor):
                leaves = leaves_under(tensors)
                run.reaches_inputs |= not all(isinstance(leaf, nn.Parameter) for leaf in leaves)
            self._latest, self._has_closure_run = run, internals.steps_under_way() > 0
        self._is_others_turn &= self._latest is not self._run
        while self._updated_in_backward:
            self._on_update(self._updated_in_backward.pop())
        self._after_event()

    def _on_update(self, optimizer: Optimizer) -> None:
        if self._run is None:  # the gradients came from torch.autograd.grad
            with self._capture.paused():
                self._new_run(None, [*self._capture.calls])
        owners = [run for run in self._runs if run.owns(optimizer)]
        # An optimizer of master weights, as in DeepSpeed, holds none of the model's own.
        if not owners and self._latest and not self._latest.monitor.optimizers:
            owners = [self._latest]
        for run in self._runs:
            if run in owners and (not self._optimizers or optimizer in self._optimizers):
                run.monitor.take_update(optimizer, self._had_state)
            else:
                run.monitor.take_others_update()
        if self._run and self._run not in owners:
            self._is_others_turn = self._has_others = True
        elif self._run and self._has_others and self._run.monitor.steps > 1:
            if self._model is None and not self._optimizers:
                self._run.warn(
                    "Two models are trained in turn, and only the first is watched "
                    f"({self.record.model}). normlab.watch(model) chooses."
                )
            self._rival = None
        self._after_event()

    def _new_run(self, loss: Any, calls: Sequence[Call]) -> Run | None:
        """For the module with the most trained weights, of those that the step has called."""
        self._stray_passes += 1
        is_chosen = self._model is not None or bool(self._optimizers)
        if ranks.rank() or (self._run and is_chosen) or self._short_runs >= _MOST_SHORT_RUNS:
            return None
        owned = set(weights_in(*self._optimizers))

        def trained(module: nn.Module) -> int:
            weights = (w for w in module.parameters() if w.requires_grad)
            return sum(max(1, w.numel()) for w in weights if w in owned or not owned)

        known = [run.monitor.model for run in self._runs]
        called = {internals.unwrapped(c.module): c for c in [*calls, *filter(None, [self._inputs])]}
        sizes = {module: trained(module) for module in called if module not in known}
        if self._run and not self._is_search_due():
            return None
        model = max(filter(sizes.get, sizes), key=sizes.__getitem__, default=None)
        if model is None and isinstance(loss, Tensor) and (self._run or self._is_search_due()):
            weights = {leaf for leaf in leaves_under(loss) if isinstance(leaf, nn.Parameter)}
            named = self._model.parameters() if self._model is not None else owned or weights
            model = owner_of({*weights.intersection(named)})
        if model is None or model in known:
            return None
        recorder = called[model].recorder if model in called else None
        record = self._new_record() if self._run else self.record
        run = Run(
            model, record, self._replays, [*recorder.ran] if recorder else [], self._find_earlier
        )
        if run.replay and self._inputs:
            run.replay.offer(self._inputs)
        if sizes.get(model, 0) < sum(sizes.values()) / 2:
            run.warn(
                f"The step calls {len(sizes)} modules in turn, and only the largest is watched "
                f"({record.model}). Put them in one module to have them all watched."
            )
        self._run, self._rival = (self._run, run) if self._run else (run, None)
        self._capture.is_settled = True
        return run

    def _find_earlier(self, run: Run, first: Step) -> tuple[WatchRecord, int] | None:
        if self._run is None or run is self._run:
            return self._outlet.find_earlier(run.record, first)
        if self._run.record.parameters != run.record.parameters:
            return None
        self._run.monitor.flush()
        earlier = self._run.record
        if not (step := resumed_step(earlier, run.record, first, is_same_place=True)):
            return None
        self._report()
        self._outlet.continue_from(earlier, step)
        self._promote(run)
        return earlier, step

    def _promote(self, run: Run) -> None:
        self._run, self._rival, self.record = run, None, run.record
        self._stray_passes = self._next_search = 0
        self._has_others = self._is_others_turn = False

    def _is_search_due(self) -> bool:
        """Looking for a model takes a tenth of a second, so it is done ever more rarely."""
        is_gone = self._run is not None and self._run.monitor.model is None and not self._rival
        if self._stray_passes < self._next_search and not is_gone:
            return False
        self._next_search = 2 * self._stray_passes
        return True

    def _after_event(self) -> None:
        """One model may follow another, as in a sweep. Each gets its own verdict."""
        run, rival = self._run, self._rival
        if run and rival:
            is_twin = rival.record.parameters == run.record.parameters
            is_over = run.monitor.model is None or not run.monitor.steps
            if rival.record.steps >= (1 if is_over else _TWIN_STEPS if is_twin else _OTHER_STEPS):
                if run.monitor.steps:  # else its passes were for something like a saliency map
                    self._finish("finished")
                    self._outlet.begin_next_run()
                    self._short_runs += run.record.steps < FEWEST_STEPS
                if self._short_runs == _MOST_SHORT_RUNS:
                    rival.warn("Models follow one another too fast to judge. No more are watched.")
                self._promote(rival)
        wanted = (run.replay is not None or run.monitor.wants_pass for run in self._runs)
        self._capture.arm(not self._is_idle and (self._run is None or any(wanted)))
        self._report()

    def _report(self) -> None:
        if self._run:
            if self._capture.trouble:
                self._run.warn(self._capture.trouble)
            self._outlet.update(self._run)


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
