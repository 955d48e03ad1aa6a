"""Carries out a rescue. Rank 0's triage decides at each update, and all ranks follow it."""

import math
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from normlab.core.errors import describe_exception
from normlab.core.text import rate_text
from normlab.live import ranks
from normlab.live.run import Run
from normlab.live.states import NotWholeError, States
from normlab.probe import internals
from normlab.probe.guard import Guard
from normlab.probe.judging.triage import Order, Triage, Turn
from normlab.probe.judging.trouble import is_sound
from normlab.probe.weights import weights_in

_STEPS_OF_A_TURN = 16  # a stranger that steps more rarely may be a probe that a validation trains


class Rescuer:
    def __init__(self, run: Run, model: nn.Module, memory: float | None, folder: Path) -> None:
        """`memory` is in gigabytes."""
        self.triage = Triage(run.record, run.warn)
        self.is_consulted = True  # alike on all ranks: they exchange an order at each update
        self._run, self._device = run, ranks.device_for(model)
        self._copies = 1 if internals.is_sharded(model) else ranks.count()  # of each gradient
        self._states: States | None = States(model, memory and memory * 1e9, folder)
        # Each call of clip_grad_norm_: the backward passes until then, the norm and the limit.
        self._clipped = deque[tuple[int, Tensor, float]](maxlen=8)
        self._trouble = ""  # why this rank's states cannot be relied on
        self._opening: str | None = None  # the sentence about the states
        self._groups: dict[tuple[int, bool], list[dict[str, Any]]] = {}  # before a step
        self._has_scaler = self.has_met_stranger = False
        self._share, self._last_stranger = 1.0, 0

    def before_step(self, optimizer: Optimizer, is_inner: bool, scaler: Any) -> None:
        if states := self._states:
            self._groups[id(optimizer), is_inner] = [*map(dict, optimizer.param_groups)]
            self._has_scaler |= scaler is not None
            with Guard(self._note_fault):
                states.include(optimizer, scaler)
                if self._opening is None:
                    self._opening = states.open()

    def after_step(self, optimizer: Optimizer, is_inner: bool) -> None:
        self._clipped.clear()
        if (groups := self._groups.pop((id(optimizer), is_inner), None)) and self._states:
            self._states.note_changes(optimizer, groups)

    def take_clipping(self, norm: Tensor, limit: float) -> None:
        self._clipped.append((self._run.passes, norm, limit))

    def consult(self, first: Optimizer, optimizers: Iterable[Optimizer], turn: Turn) -> Order:
        """Get the order for an update in which `first` steps first. This waits for the device."""
        run, order = self._run, Order(self._share)
        if self.has_met_stranger:
            if run.monitor.steps - self._last_stranger <= _STEPS_OF_A_TURN:
                self._trouble = self._trouble or "another model or optimizer takes turns with it"
            self.has_met_stranger, self._last_stranger = False, run.monitor.steps
        norm = 0.0
        if self._states:
            with Guard(self._note_fault):  # a scaler unscales one optimizer's gradients at a time
                norm = self._gradient_norm([first] if self._has_scaler else [*optimizers])
        self._clipped.clear()
        turn = turn._replace(gradient_norm=math.sqrt(self._agree(norm) / self._copies))
        if self._opening and self._states and run.monitor.steps:  # every optimizer is known by now
            run.warn(self._opening)
            self._opening = ""
        if not ranks.rank():
            with Guard(self._note_fault):
                run.monitor.collect()
                order = self.triage.order(run.judge, turn)
        order = self._prepared(ranks.from_first(order, self._device), turn)
        self._share, self.is_consulted = order.share, bool(self._states) or order.share != 1
        run.is_in_good_hands = self.triage.has_hope
        return order

    def restore(self, name: int) -> None:
        """Go back to the ordered state, after the skipped update that the order came with."""
        assert self._states
        try:
            self._states.restore(name)
        except BaseException:  # after Ctrl-C or a signal, the script may save a checkpoint
            self._states.restore(name)
            raise

    def end_phase(self, starts_over: bool) -> None:
        run = self._run
        self._close()
        run.record.advice = self.triage.advice()
        if starts_over:
            run.monitor.collect()
            run.record.restraint, run.judge.course.gained_at = None, None
            run.judge = run.judge if is_sound(run.judge) else run.judge.afresh()

    def _close(self) -> None:
        if self._states:
            self._states.close()
        self._states, self.triage.can_act = None, False

    def _prepared(self, order: Order, turn: Turn) -> Order:
        if states := self._states:
            with Guard(self._note_fault):
                states.drop(order.drops)
                if order.keeps is not None:
                    states.keep(order.keeps)
                if not math.isfinite(turn.gradient_norm) and states.mend_buffers():
                    self.triage.gradients.has_spoiled_buffers = True
                if order.back_to is not None:
                    states.check(order.back_to)
        if order.back_to is None:
            return order
        self._agree(0.0)
        if not self._states:
            if order.share < 1:
                left = rate_text(order.share * turn.rate)
                self._run.warn(f"The run could not go back, and goes on at a rate of {left}.")
            return Order(order.share)
        self._run.monitor.take_rewind()
        if not ranks.rank():
            self._run.judge = self.triage.rewound(self._run.judge)
        return order

    def _gradient_norm(self, optimizers: list[Optimizer]) -> float:
        """The gradient's norm as the update will see it. A script that clips has found it."""
        if found := [(float(n), limit) for at, n, limit in self._clipped if at == self._run.passes]:
            return math.hypot(*(min(n, limit) if math.isfinite(n) else n for n, limit in found))
        gradients = [weight.grad for weight in weights_in(*optimizers)]
        if not (shards := [internals.local(each) for each in gradients if each is not None]):
            return 0.0
        with torch.no_grad():
            norm = float(torch.linalg.vector_norm(internals.norms(shards)))
        scale = getattr(optimizers[0], "grad_scale", None)  # which a fused one takes off itself
        return norm if scale is None else norm / (float(scale) or math.nan)

    def _agree(self, norm: float) -> float:
        """The ranks' squared norms, summed. If one cannot rely on its states, all give them up."""
        own = [norm * norm, float(bool(self._trouble))]
        squares, troubles = ranks.summed(own, self._device)
        if troubles and self._states:
            self._close()
            reason = self._trouble or "another rank cannot keep its states"
            self._run.warn(f"No rescue will be made from here on, since {reason}.")
        return squares

    def _note_fault(self, error: Exception) -> None:
        """Keep the reason for `_agree`, so that no other rank is left waiting for this one."""
        is_known = isinstance(error, NotWholeError)
        reason = str(error) if is_known else f"that failed. {describe_exception(error)}"
        self._trouble = self._trouble or reason
