"""`--auto-warmup` and `--rescue`: the policy that a watcher gives its run's rate controller."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from normlab.live import ranks
from normlab.live.rescuer import Rescuer
from normlab.live.run import Run
from normlab.live.warmup import Warmup, how_it_went
from normlab.probe import internals
from normlab.probe.controller import WARMING, RateController, has_rates, highest_rate, planned_rate
from normlab.probe.judging.triage import Order, Turn
from normlab.probe.ramp import LONGEST_WARMUP, Ramp
from normlab.probe.weights import update_count, weights_in

_SECONDS_TO_MEET = 60.0
_SHORTEST_PHASE = 100  # steps; a loop that makes an optimizer for each round must not stay cold
_LOWEST_FOOTHOLD = 2**-20  # of a rescue's climb, whose peak may be far too high


@dataclass(frozen=True)
class Help:
    """What a watcher may do besides watching."""

    auto_warmup: bool = False
    rescue: bool = False
    memory: float | None = None  # gigabytes on this machine, for a rescue's states
    folder: Path = Path()  # for states that need more
    probe: dict[str, Any] | None = None  # in place of all that, the plan of a probe of `check`

    def __bool__(self) -> bool:
        return self.auto_warmup or self.rescue or self.probe is not None


class Pilot:
    """Steers one run's rate, by its automatic warmup and its rescue. Every rank has one."""

    def __init__(self, run: Run, help: Help) -> None:
        self.run, self._help, self._controller = run, help, RateController(self)
        self.rescuer: Rescuer | None = None
        self._warmup: Warmup | None = None
        self._order, self._scaler = Order(), None
        self._has_begun = self._is_refused = self._has_stepped = False
        self._groups = weakref.WeakKeyDictionary[Optimizer, int]()  # how many each had
        self._trained: set[int] = set()  # the ids of their weights
        self._phase_began = run.monitor.steps
        self._applied = 0.0  # the rate of the last update

    @property
    def can_rescue(self) -> bool:
        if self.rescuer is None:
            return self._help.rescue and not self._has_begun
        return self.rescuer.triage.has_hope

    def before_step(self, optimizer: Optimizer, is_inner: bool) -> None:
        """Set the rate for a step. An inner optimizer has it from the one that steps it."""
        self._has_stepped = True
        if not self._has_begun and not is_inner:
            self._begin(optimizer)
        if not is_inner and self._groups.get(optimizer) != len(optimizer.param_groups):
            self._take_new_weights(optimizer)
        if self.rescuer:
            self.rescuer.before_step(optimizer, is_inner, self._scaler)
        if not (self._is_refused or is_inner) and has_rates(optimizer):
            self._controller.before_step(optimizer)

    def after_step(self, optimizer: Optimizer, is_inner: bool) -> None:
        if self.rescuer:
            self.rescuer.after_step(optimizer, is_inner)
        if not is_inner:
            self._controller.after_step()

    @contextlib.contextmanager
    def scaled_step(self, scaler: Any, optimizer: Optimizer) -> Iterator[None]:
        """Surround a gradient scaler's step: one that it skips is still an occasion to decide."""
        self._has_stepped, self._scaler = False, scaler
        yield
        if not (self._has_stepped or self._is_refused) and optimizer in self._controller.optimizers:
            self._controller.before_step(optimizer)
            self._controller.after_step()

    def refuse(self, reason: str) -> None:
        self._has_begun = self._is_refused = True
        self._let_go()
        flags = ["--auto-warmup"] * self._help.auto_warmup + ["--rescue"] * self._help.rescue
        self.run.warn(f"This run is only watched, despite {' and '.join(flags)}: {reason}.")

    def close(self) -> None:
        if self.run.monitor.steps and not self._has_begun:
            self.refuse("no torch optimizer updates the model's own weights")
        self._let_go()

    def _let_go(self) -> None:
        self._controller.release()
        self._end_warmup()
        if self.rescuer:
            self.rescuer.end_phase(starts_over=False)
        self.rescuer, self.run.is_in_good_hands = None, False

    def before_update(self, optimizer: Optimizer) -> float | None:
        """Give the rate controller the share of the script's rate for the coming update."""
        rescuer, warmup, optimizers = self.rescuer, self._warmup, self._controller.optimizers
        if not warmup and not (rescuer and rescuer.is_consulted):
            return 1.0
        rate = highest_rate(optimizers)
        if rescuer and rescuer.is_consulted:
            is_overflow = not self._has_stepped or bool(getattr(optimizer, "found_inf", None))
            is_planned = rate <= 1.1 * planned_rate(optimizers)
            turn = Turn(self.run.next_step, rate, self._applied, is_overflow, is_planned)
            if warmup:
                foothold = warmup.ramp.foothold and warmup.ramp.foothold * warmup.ramp.peak
                turn = turn._replace(is_warming=True, foothold=foothold)
            self._order = rescuer.consult(optimizer, optimizers, turn)
        if self._order.skips:
            return None
        share = self._order.share
        if warmup and self._has_stepped:
            share = min(share, warmup.before_update(optimizer, rate))
        self._applied = rate * share if self._has_stepped else self._applied
        return share

    def after_update(self, is_on_time: bool) -> None:
        order, self._order = self._order, Order()
        if warmup := self._warmup:
            warmup.after_update(is_on_time)
            if warmup.ramp.is_done:
                self._end_warmup()
        if order.back_to is not None and self.rescuer:
            self.rescuer.restore(order.back_to)
            self._applied = 0.0
        if order.climbs:
            self._start_warmup(Ramp(lowest_foothold=_LOWEST_FOOTHOLD))

    def _begin(self, optimizer: Optimizer) -> None:
        self._has_begun, help, model = True, self._help, self.run.monitor.model
        if not ranks.are_all_here(_SECONDS_TO_MEET):
            self.refuse("not every rank has a watcher on a model that it trains")
        elif ranks.is_distributed() and internals.is_joining():
            self.refuse("under join(), its ranks make unequal numbers of updates")
        elif not has_rates(optimizer):
            self.refuse(f"{type(optimizer).__name__} sets its own rate")
        else:
            is_warm = optimizer in WARMING or (update_count(optimizer) or 0) > LONGEST_WARMUP
            if help.auto_warmup and not is_warm:
                self._start_warmup(Ramp())
            if help.rescue and model is not None:
                self.rescuer = Rescuer(self.run, model, help.memory, help.folder)

    def _take_new_weights(self, optimizer: Optimizer) -> None:
        """Begin a phase for a new optimizer or group. No rescue goes back across that."""
        run, weights = self.run, {*map(id, weights_in(optimizer))}
        is_replacement = optimizer not in self._groups and not self._trained.isdisjoint(weights)
        self._groups[optimizer] = len(optimizer.param_groups)
        self._trained |= weights
        length, model = run.monitor.steps - self._phase_began, run.monitor.model
        if self._is_refused or model is None or (length <= 1 and not is_replacement):
            return
        self._phase_began = run.monitor.steps
        if is_replacement:  # as for the next fold, or after a search for the rate
            self._controller.release()
            self._controller, self._trained = RateController(self), weights
            if run.record.restraint:
                self._end_warmup()
            if self._help.auto_warmup and not self._warmup and length >= _SHORTEST_PHASE:
                self._start_warmup(Ramp())
        if (rescuer := self.rescuer) and rescuer.is_consulted:
            rescuer.end_phase(is_replacement)
            self.rescuer = Rescuer(run, model, self._help.memory, self._help.folder)

    def _start_warmup(self, ramp: Ramp) -> None:
        if self._warmup:
            self._warmup.gauge.stop()
        if (model := self.run.monitor.model) is not None:
            self._warmup = Warmup(model, ramp, self.run.warn)
            self.run.monitor.setup.has_auto_warmup = True

    def _end_warmup(self) -> None:
        if warmup := self._warmup:
            warmup.gauge.stop()
            self._warmup = None
            if not self.run.record.rescues:  # else the advice tells of it
                self.run.warn(how_it_went(warmup.ramp))
