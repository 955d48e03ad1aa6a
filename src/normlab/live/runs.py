"""Which model's run a backward pass or an update belongs to, as models take turns or follow."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from normlab.core.readings import Ending, Step, WatchRecord
from normlab.live import ranks
from normlab.live.capture import Call, Capture, leaves_under, owner_of
from normlab.live.folder import resumed_step
from normlab.live.outlet import Outlet
from normlab.live.pilot import Help, Pilot
from normlab.live.run import Run
from normlab.live.script_probe import ScriptProbe
from normlab.probe import internals
from normlab.probe.blocks import find_blocks
from normlab.probe.gain import LossGraph, RowLayout, read_loss
from normlab.probe.judging.thresholds import FEWEST_STEPS
from normlab.probe.recorder import Recorder
from normlab.probe.weights import materialized, weights_in

# Steps of another model in a row, after which it is taken for the next run.
_TWIN_STEPS, _OTHER_STEPS = 4, 200
_MOST_SHORT_RUNS = 8  # a loop that copies its model for a few steps must not get a folder for each
_MOST_RECORDERS = 16  # between two backward passes; more are a validation without no_grad


class Runs:
    """Follows the current run, and at most one rival that may be the next."""

    def __init__(
        self,
        outlet: Outlet,
        model: nn.Module | None = None,
        optimizers: Sequence[Optimizer] = (),
        inputs: Call | None = None,
        *,
        replay: bool = False,
        command: Sequence[str] = (),
        name: str = "",
        help: Help | None = None,
    ) -> None:
        self._new_record = functools.partial(WatchRecord, name=name, command=list(command))
        self.record, self.outlet, self.is_idle = self._new_record(), outlet, False
        self._model, self._optimizers, self._inputs = model, optimizers, inputs
        self._modules = set(model.modules()) if model is not None else None
        self._replays, self._help = replay, help
        self._pilots: dict[Run | None, Pilot] = {}
        self._steered = weakref.WeakKeyDictionary[Optimizer, Pilot]()
        self._is_follower = False  # a rank other than 0, which runs only for a pilot's sake
        self.current: Run | None = None
        self._rival: Run | None = None  # another model, which may turn out to be the next run
        self._latest: Run | None = None  # which the last backward pass reached
        self._stray_passes = self._next_search = self._recorders = self._short_runs = 0
        self._has_others = self._is_others_turn = False  # optimizers of other models

    def start(self) -> Capture:
        self.record.ending = "running"
        if self.current and self._help:  # its `with` block is entered again
            self._pilots[self.current] = Pilot(self.current, replace(self._help, auto_warmup=False))
            self._steered.clear()
        self.capture = Capture(self._is_wanted, self._recorder_for)
        return self.capture

    def go_idle(self) -> None:
        self.is_idle = True
        self.capture.arm(False)

    def leave_to_parent(self) -> None:
        """After a fork, leave a loader's worker alone, and watch a child that trains by itself."""
        if self.current:
            self.go_idle()
        self.current = self._rival = None
        self._pilots.clear()
        self._steered.clear()
        self.outlet.leave_to_parent()

    def finish(self, ending: Ending) -> None:
        self.record.ending = ending
        if self.current:
            try:
                if not self.is_idle:
                    self.current.finish()
            finally:
                self._retire(self.current)
                if not self._is_follower:
                    self.outlet.finish(self.current)

    @property
    def is_helping(self) -> bool:
        return bool(self._help)

    @property
    def is_lost(self) -> bool:
        """Whether the run has failed, and no rescue is to come."""
        pilot = self._pilots.get(self.current)
        is_left = self.is_idle or self._is_follower or (pilot and pilot.can_rescue)
        return self.record.status in ("collapsed", "diverged") and not is_left

    def pilot_of(self, optimizer: Optimizer) -> Pilot | None:
        """The optimizer's pilot, also once watching has ended: a lowered rate must stay low."""
        if optimizer not in self._steered and not self.is_idle:
            owner = next((each for each in self._pilots.values() if each.run.owns(optimizer)), None)
            if owner and (not self._optimizers or optimizer in self._optimizers):
                self._steered[optimizer] = owner
        pilot = self._steered.get(optimizer)
        return pilot if pilot in self._pilots.values() else None

    def take_step_of(self, pilot: Pilot | None) -> None:
        for other in self._pilots.values():
            if other is not pilot and other.rescuer:
                other.rescuer.has_met_stranger = True

    def _retire(self, run: Run | None) -> None:
        if pilot := self._pilots.pop(run, None):
            pilot.close()

    @property
    def _runs(self) -> list[Run]:
        return [run for run in (self.current, self._rival) if run]

    def _is_wanted(self, module: nn.Module) -> bool:
        if ranks.rank() and not self._help:  # rank 0 sees the same weights, or a fair share of them
            self.go_idle()
        is_named = self._modules is None or internals.unwrapped(module) in self._modules
        return is_named and not self.is_idle

    def _recorder_for(self, module: nn.Module) -> Recorder | None:
        self._recorders += 1
        if self._recorders > _MOST_RECORDERS or internals.has_compiled():
            return None
        if self.current is None:
            return Recorder(module, find_blocks(module))
        monitors = (run.monitor for run in self._runs)
        wanting = next((m for m in monitors if m.model is module and m.wants_pass), None)
        return Recorder(module, wanting.blocks) if wanting else None

    def before_backward(self, tensors: Any) -> LossGraph:
        for run in self._runs:
            run.monitor.before_backward()
        self._report()
        is_loss = type(tensors) is Tensor and tensors.numel() == 1
        return read_loss(tensors, self._layout()) if is_loss else LossGraph()

    def _layout(self) -> RowLayout:
        if self.current:
            return self.current.monitor.layout
        heard = next((call.recorder for call in self.capture.calls if call.recorder), None)
        return RowLayout(heard.examples, heard.is_time_first) if heard else RowLayout()

    def after_backward(self, tensors: Any, loss: LossGraph) -> bool:
        """Take a backward pass, and return whether it was for a model that is followed."""
        reached = [run for run in self._runs if run.monitor.after_backward()]
        calls, self._recorders = [*self.capture.calls], 0
        self.capture.calls.clear()
        if not reached and (run := self._new_run(tensors, calls)):
            reached = [run]
        for run in reached:
            run.take_pass(loss, calls)
            if run.has_begun_to_drop and isinstance(tensors, Tensor):
                leaves = leaves_under(tensors)
                run.reaches_inputs |= not all(isinstance(leaf, nn.Parameter) for leaf in leaves)
            self._latest = run
        self._is_others_turn &= self._latest is not self.current
        self._after_event()
        return bool(reached)

    def abandon_backward(self) -> None:
        for run in self._runs:
            run.monitor.after_backward()

    def take_clipping(self, norm: Any, limit: Any) -> None:
        """Take a call that clipped the gradients. Only one that clips their norm returns it."""
        if self.current and self._latest is self.current and not self._is_others_turn:
            self.current.monitor.take_clipping()
        if type(norm) is Tensor and (pilot := self._pilots.get(self._latest)) and pilot.rescuer:
            pilot.rescuer.take_clipping(norm, limit)

    def take_update(self, optimizer: Optimizer, had_state: bool) -> None:
        if self.current is None:  # the gradients came from torch.autograd.grad
            with self.capture.paused():
                self._new_run(None, [*self.capture.calls])
        owners = [run for run in self._runs if run.owns(optimizer)]
        # An optimizer of master weights, as in DeepSpeed, holds none of the model's own.
        if not owners and self._latest and not self._latest.monitor.optimizers:
            owners = [self._latest]
        for run in self._runs:
            if run in owners and (not self._optimizers or optimizer in self._optimizers):
                run.monitor.take_update(optimizer, had_state)
            else:
                run.monitor.take_others_update()
        if self.current and self.current not in owners:
            self._is_others_turn = self._has_others = True
        elif self.current and self._has_others and self.current.monitor.steps > 1:
            if self._model is None and not self._optimizers:
                self.current.warn(
                    "Two models are trained in turn, and only the first is watched "
                    f"({self.record.model}). normlab.watch(model) chooses."
                )
            self._retire(self._rival)
            self._rival = None
        self._after_event()

    def _new_run(self, loss: Any, calls: Sequence[Call]) -> Run | None:
        """Begin a run for the module with the most trained weights that the step has called."""
        self._stray_passes += 1
        is_chosen = self._model is not None or bool(self._optimizers)
        self._is_follower = ranks.rank() > 0
        if self._is_follower and not self._help:
            return None
        if (self.current and is_chosen) or self._short_runs >= _MOST_SHORT_RUNS:
            return None
        owned = set(weights_in(*self._optimizers))

        def trained(module: nn.Module) -> int:
            made = materialized(module.named_parameters()).values()
            weights = (w for w in made if w.requires_grad)
            return sum(max(1, w.numel()) for w in weights if w in owned or not owned)

        known = [run.monitor.model for run in self._runs]
        called = {internals.unwrapped(c.module): c for c in [*calls, *filter(None, [self._inputs])]}
        sizes = {module: trained(module) for module in called if module not in known}
        if self.current and not self._is_search_due():
            return None
        model = max(filter(sizes.get, sizes), key=sizes.__getitem__, default=None)
        if model is None and isinstance(loss, Tensor) and (self.current or self._is_search_due()):
            weights = {leaf for leaf in leaves_under(loss) if isinstance(leaf, nn.Parameter)}
            named = self._model.parameters() if self._model is not None else owned or weights
            model = owner_of({*weights.intersection(named)})
        if model is None or model in known:
            return None
        recorder = called[model].recorder if model in called else None
        record = self._new_record() if self.current else self.record
        replays, ran = self._replays and not self._is_follower, [*recorder.ran] if recorder else []
        run = Run(model, record, replays, ran, self._find_earlier)
        self._retire(self._rival)
        if self._help:
            self._pilots[run] = (ScriptProbe if self._help.probe else Pilot)(run, self._help)
        if run.replay and self._inputs:
            run.replay.offer(self._inputs)
        if sizes.get(model, 0) < sum(sizes.values()) / 2:
            run.warn(
                f"The step calls {len(sizes)} modules in turn, and only the largest is watched "
                f"({record.model}). Put them in one module to have them all watched."
            )
        self.current, self._rival = (self.current, run) if self.current else (run, None)
        self.capture.is_settled = True
        return run

    def _find_earlier(self, run: Run, first: Step) -> tuple[WatchRecord, int] | None:
        if self._is_follower:
            return None
        if self.current is None or run is self.current:
            return self.outlet.find_earlier(run.record, first)
        if self.current.record.parameters != run.record.parameters:
            return None
        self.current.monitor.flush()
        earlier = self.current.record
        if not (step := resumed_step(earlier, run.record, first, is_same_place=True)):
            return None
        self._report()
        self.outlet.continue_from(earlier, step)
        self._promote(run)
        return earlier, step

    def _promote(self, run: Run) -> None:
        self._retire(self.current)
        self.current, self._rival, self.record = run, None, run.record
        self._stray_passes = self._next_search = 0
        self._has_others = self._is_others_turn = False

    def _is_search_due(self) -> bool:
        """True ever more rarely, since looking for a model takes a tenth of a second."""
        is_gone = self.current and self.current.monitor.model is None and not self._rival
        if self._stray_passes < self._next_search and not is_gone:
            return False
        self._next_search = 2 * self._stray_passes
        return True

    def _after_event(self) -> None:
        """Pass on the news, and let a rival take over as in a sweep: each gets its own verdict."""
        run, rival = self.current, self._rival
        if run and rival:
            is_twin = rival.record.parameters == run.record.parameters
            is_over = run.monitor.model is None or not run.monitor.steps
            if rival.record.steps >= (1 if is_over else _TWIN_STEPS if is_twin else _OTHER_STEPS):
                if run.monitor.steps:  # else its passes were for something like a saliency map
                    self.finish("finished")
                    self.outlet.begin_next_run()
                    self._short_runs += run.record.steps < FEWEST_STEPS
                if self._short_runs == _MOST_SHORT_RUNS:
                    rival.warn("Models follow one another too fast to judge. No more are watched.")
                self._promote(rival)
        wanted = (run.replay is not None or run.monitor.wants_pass for run in self._runs)
        self.capture.arm(not self.is_idle and (self.current is None or any(wanted)))
        self._report()

    def _report(self) -> None:
        if self.current and not self._is_follower:
            if self.capture.trouble:
                self.current.warn(self.capture.trouble)
            self.outlet.update(self.current)
