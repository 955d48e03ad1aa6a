"""The watcher: finds what is being trained, says what it sees, and keeps its files current."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from normlab.core.errors import InputError, describe_exception
from normlab.core.readings import Reading, Status
from normlab.live import sharding
from normlab.live.capture import Call, Capture
from normlab.live.explanation import explain_collapse
from normlab.live.outlet import Outlet
from normlab.live.probe import Probe
from normlab.live.records import Ending, WatchRecord
from normlab.live.report import TOO_EARLY, WatchResult, watch_result
from normlab.live.run import Run
from normlab.live.taps import tapped
from normlab.probe.judge import Judge
from normlab.probe.weights import weights_in
from normlab.reporting.tensorboard import snapshot_scalars

_LONG_PLATEAU = 48  # steps; nearly every fresh model has a shorter one
# Steps of another model in a row, after which it is taken for the next run.
_TWIN_STEPS, _OTHER_STEPS = 4, 200
_UNSEEN = (
    "No call of the model was seen, so a collapse would go unseen. It may be called inside a "
    "compiled function. Use normlab.watch(model, inputs=batch)."
)


class RunLost(SystemExit):
    """Ends a lost run. It is no Exception, which a training loop might catch and carry on."""


class Watcher:
    """Watches the training inside its `with` block. `normlab.watch` makes one."""

    def __init__(
        self,
        model: nn.Module | None = None,
        optimizers: Sequence[Optimizer] = (),
        inputs: Call | None = None,
        *,
        out: Path | Literal[False] | None = None,
        stop: bool = False,
        progress: bool = True,
        command: Sequence[str] = (),
        name: str = "",
        home: Path | None = None,
    ) -> None:
        self.record = WatchRecord(name=name, command=list(command))
        self._model, self._optimizers, self._inputs = model, optimizers, inputs
        self._modules = set(model.modules()) if model is not None else None
        self._outlet, self._stop = Outlet(self.record, out, progress, home or Path.cwd()), stop
        self._run: Run | None = None
        self._judge = Judge()
        self._name, self._runs = name, 1
        self._passes = self._idle_steps = 0  # the model's backward passes; others' steps in a row
        self._is_broken = self._has_checked_in = self._was_lost = False
        self._hooks: contextlib.ExitStack | None = None

    @property
    def status(self) -> Status:
        """`learning`, `plateau` (too early to say), `collapsed` or `diverged`."""
        return self.record.status

    def result(self) -> WatchResult:
        """What has been seen so far."""
        return watch_result(self.record, self._outlet.store)

    def metrics(self) -> dict[str, float]:
        """The latest reading as numbers for a logger, such as {"normlab/signal": 0.3}."""
        if not self.record.readings:
            return {}
        reading = self.record.readings[-1]
        values = {"step": reading.step, "signal": self.record.signal}
        values |= snapshot_scalars(reading)
        return {f"normlab/{name}": value for name, value in values.items() if value is not None}

    def __enter__(self) -> Self:
        if self._hooks is not None and self.record.ending == "running":
            raise InputError("This watcher is already attached. Leave its `with` block first.")
        self.record.ending, self._hooks = "running", contextlib.ExitStack()
        self._capture = Capture(self._is_wanted)
        self._hooks.enter_context(tapped(self, self._capture))
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, _traceback: object) -> bool:
        assert self._hooks
        self._hooks.close()
        self._capture.calls.clear()
        is_stopped = isinstance(error, RunLost)
        is_clean = kind is None or (isinstance(error, SystemExit) and not error.code)
        self._finish("stopped" if is_stopped else "finished" if is_clean else "interrupted")
        if self._run is None and is_clean and not self._outlet.has_said("unseen"):
            self._outlet.note(
                "Nothing was watched: no torch optimizer trained a module in this process. For "
                "several processes, use: torchrun -m normlab watch train.py"
            )
        # A launcher ends the other ranks only if this one fails.
        return is_stopped and not self.record.command and not sharding.is_distributed()

    def _finish(self, ending: Ending) -> None:
        self.record.ending = ending
        if (run := self._run) is None:
            return
        if ending == "finished" and self._passes > 1:
            self._guarded(run.check_never_stepped)
        for alarm in run.alarms:
            self._outlet.alarm(alarm)
        self._guarded(self._outlet.save)
        self._outlet.say_ending()

    def after_backward(self, loss: Tensor | None, scale: float | None) -> None:
        if not self._is_broken:
            self._guarded(lambda: self._on_backward(loss, scale))

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._is_broken:
            self._guarded(lambda: self._on_step(optimizer))

    def _guarded(self, work: Callable[[], None]) -> None:
        """A fault of the watcher's must never end someone's training."""
        try:
            work()
        except Exception as error:
            self._is_broken = True
            self._capture.close()
            self._outlet.note(
                f"Watching has ended, and training goes on. {describe_exception(error)}"
            )

    def _is_wanted(self, module: nn.Module) -> bool:
        if not self._has_checked_in and sharding.is_distributed():
            self._has_checked_in = True
            sharding.check_in()
        return self._modules is None or getattr(module, "_orig_mod", module) in self._modules

    def _on_backward(self, loss: Tensor | None, scale: float | None) -> None:
        calls = [*self._capture.calls]
        self._capture.calls.clear()
        if self._run is None or (not self.record.steps and self._is_rival(calls)):
            self._attach(calls)
        if self._run is not None:
            own = [call for call in calls if call.module is self._run.probe.called]
            if own or not calls:  # else it is the loss of another model
                self._passes += 1
                self._follow(
                    self._run, self._run.after_backward(next(iter(own), None), loss, scale)
                )

    def _on_step(self, optimizer: Optimizer) -> None:
        if self._optimizers and optimizer not in self._optimizers:
            return
        if self._run is None:  # the gradients came from torch.autograd.grad
            self._on_backward(None, None)
        if self._run is None:
            self._outlet.note(_UNSEEN, "unseen")
        elif self._run.owns(optimizer):
            if self._idle_steps and self._model is None and not self._optimizers:
                self._outlet.note(
                    "Two models are trained in turn, and only the first is watched "
                    f"({self.record.model}). normlab.watch(model) chooses."
                )
            self._idle_steps = 0
            self._follow(self._run, self._run.after_step(optimizer))
        else:
            self._on_other_step(self._run, optimizer)

    def _on_other_step(self, run: Run, optimizer: Optimizer) -> None:
        """Two models may take turns, as in a GAN. Or one follows another, as in a sweep."""
        self._idle_steps += 1
        size = sum(weight.numel() for weight in weights_in(optimizer))
        patience = _TWIN_STEPS if size == self.record.parameters else _OTHER_STEPS
        if not self.record.steps and self._idle_steps == _TWIN_STEPS and self._passes > 1:
            run.check_never_stepped()
            self._follow(run, None)
        if self._model is not None or self._optimizers:
            return
        if self._idle_steps >= patience and self.record.steps:
            self._finish("finished")
            self._runs, self._run, steps = self._runs + 1, None, self._idle_steps
            self.record = WatchRecord(name=self._name, command=self.record.command, steps=steps)
            self._outlet = self._outlet.for_next_run(self.record, self._runs)
            self._idle_steps = 0

    def _is_rival(self, calls: Sequence[Call]) -> bool:
        """A backward pass that no update follows, as for a saliency map, chooses no model."""
        assert self._run
        return bool(calls) and all(call.module is not self._run.probe.called for call in calls)

    def _attach(self, calls: Sequence[Call]) -> None:
        """To the module with the most trained weights, of those that the step has called."""
        owned = set(weights_in(*self._optimizers))

        def trained(module: nn.Module) -> int:
            weights = (w for w in module.parameters() if w.requires_grad)
            return sum(max(1, w.numel()) for w in weights if w in owned or not owned)

        called = dict.fromkeys(call.module for call in ([self._inputs] if self._inputs else calls))
        sizes = {module: trained(module) for module in called}
        if not any(sizes.values()):
            return
        probe, record = Probe(max(sizes, key=sizes.__getitem__)), self.record
        self._was_lost = False
        if self._inputs:
            probe.offer(self._inputs)
        record.model, record.readings = type(probe.model).__name__, []
        record.name = record.name or record.model
        record.parameters = sum(weight.numel() for weight in probe.model.parameters())
        record.blocks, record.stack_ends = (
            [*map(probe.names.__getitem__, probe.blocks)],
            probe.stack_ends,
        )
        self._run, self._judge = Run(probe, record, self._outlet.note), Judge(probe.stack_ends)
        if sizes[probe.called] < sum(sizes.values()) / 2:
            self._outlet.note(
                f"The step calls {len(sizes)} modules in turn, and only the largest is watched "
                f"({record.model}). Put them in one module to have them all watched."
            )
        if not probe.is_sharded and sharding.rank():
            self._is_broken = True  # rank 0 sees the same weights
            self._capture.close()

    def _follow(self, run: Run, reading: Reading | None) -> None:
        record, judge = self.record, self._judge
        known, was = len(record.findings), record.status
        if reading is not None:
            run.alarms += judge.add(reading)
            if judge.status == "collapsed" and not self._outlet.has_said("signal-lost"):
                run.alarms.append(explain_collapse(run, reading, judge))
            if judge.is_blind and run.can_replay and record.steps >= 4 and not record.findings:
                self._outlet.note(
                    "The signal cannot be measured, so a collapse would go unseen: the first "
                    "batches have no two examples that differ. Pass some that do: "
                    "normlab.watch(model, inputs=batch)."
                )
        record.signal = judge.signal
        record.status = "diverged" if run.is_diverged else judge.status
        for alarm in run.alarms:
            self._outlet.alarm(alarm)
        run.alarms.clear()
        self._was_lost |= record.status in ("collapsed", "diverged")
        if self._was_lost and record.status == "learning":
            self._outlet.note(
                f"By step {record.steps:,} the run has recovered, and is learning.", "back"
            )
        if judge.plateau_steps >= _LONG_PLATEAU and not record.findings:
            self._outlet.say("plateau", f"Step {record.steps:,}: {TOO_EARLY}")
        if len(record.findings) > known:
            self._outlet.save()
        elif reading is not None or record.status != was:
            self._outlet.save_if_due()
        if self._stop and record.status in ("collapsed", "diverged") and not sharding.rank():
            raise RunLost(1)
