"""One model's training: its monitor, its judge, and the record that they fill."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import nn
from torch.optim import Optimizer

from normlab.core.errors import describe_exception
from normlab.core.readings import Step, WatchRecord
from normlab.live.capture import Call, Replay
from normlab.probe import internals
from normlab.probe.aside import CommunicatesError
from normlab.probe.gain import LossGraph
from normlab.probe.guard import Guard
from normlab.probe.judging.judge import Judge
from normlab.probe.monitor import Monitor
from normlab.probe.recorder import Recorder
from normlab.probe.weights import materialized, weights_in

_STEPS_TO_TELL_GAPS = 8
_DROPS_TO_EXAMINE = 16


class Run:
    def __init__(
        self,
        model: nn.Module,
        record: WatchRecord,
        replays: bool,
        ran: Sequence[nn.Module],
        find_earlier: Callable[["Run", Step], tuple[WatchRecord, int] | None],
    ) -> None:
        """`ran` are its first pass's modules. `find_earlier` gives a record and step to resume."""
        self.monitor = monitor = Monitor(model, self._on_step, ran)
        self.judge = Judge(monitor.stack_ends, monitor.block_names)
        self.record, self.passes, self.reaches_inputs = record, 0, False
        self.is_in_good_hands = False  # a rescue will answer its failures, so they need no remedy
        self.on_step: Callable[[Step], None] = lambda _: None  # once the judge has had it
        self.warnings: list[str] = []  # the notes that are also said aloud
        self.replay = Replay(model, is_alone=True) if replays else None
        record.model, record.blocks = type(model).__name__, monitor.block_names
        record.name, record.stack_ends = record.name or record.model, monitor.stack_ends
        record.parameters = sum(w.numel() for w in materialized(model.named_parameters()).values())
        self._strangers = weakref.WeakSet[Optimizer]()
        self._measured: set[str] = set()
        self._has_named_gaps, self._find_earlier = False, find_earlier
        self._steps_before = self._dropped_passes = self._passes_to_examine = 0

    @property
    def has_begun_to_drop(self) -> bool:
        """Whether a few passes have just gone without an update. They may be for an input."""
        return self._passes_to_examine > 0

    @property
    def next_step(self) -> int:
        return self._steps_before + self.monitor.steps + 1

    def owns(self, optimizer: Optimizer) -> bool:
        monitor = self.monitor
        if optimizer not in monitor.optimizers and optimizer not in self._strangers:
            is_own = monitor.has_weight(set(weights_in(optimizer)))
            (monitor.optimizers if is_own else self._strangers).add(optimizer)
        return optimizer in monitor.optimizers

    def take_pass(self, loss: LossGraph, calls: Sequence[Call]) -> None:
        self.passes += 1
        self._passes_to_examine -= self._passes_to_examine > 0
        model, replayed, origin = self.monitor.model, list[Recorder](), ""
        own = [call for call in calls if internals.unwrapped(call.module) is model]
        if self.replay:
            with Guard(self._end_replay):
                replayed, origin = self._replayed(self.replay, loss, own)
        recorder = own[-1].recorder if own else None
        if recorder and recorder.trouble:
            self.warn(f"Part of the forward pass could not be measured. {recorder.trouble}.")
        self.monitor.take_pass(loss, recorder, replayed, origin)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self.record.notes.append(text)

    def finish(self) -> None:
        self.monitor.flush(is_last=self.passes > 1)
        self._name_gaps()

    def _replayed(
        self, replay: Replay, loss: LossGraph, calls: Sequence[Call]
    ) -> tuple[list[Recorder], str]:
        """The passes of a replay that is due, and where a NaN arose. This waits for the device."""
        for call in calls[:1]:
            replay.offer(call)
        is_new = not any(finding.code == "non-finite" for finding in self.judge.findings)
        is_broken = is_new and calls and not math.isfinite(loss.tensors.get("loss", 0))
        origin = replay.origin_of_nan(calls[-1]) if is_broken else ""
        return replay.listen() if self.monitor.wants_pass else [], origin

    def _end_replay(self, error: Exception) -> None:
        reason = f"that failed. {describe_exception(error)}"
        if isinstance(error, CommunicatesError):
            reason = "its forward pass communicates with other processes"
        self.replay = None
        self.warn(f"The model is not replayed, since {reason}. The real pass is still watched.")

    def _begin(self, first: Step) -> None:
        record, updates = self.record, first.setup.earlier_updates if first.setup else 0
        if found := self._find_earlier(self, first):
            earlier, step = found
            record.readings = [each for each in earlier.readings if each.step <= step]
            record.resumes = [*(each for each in earlier.resumes if each < step), step]
            findings = [each for each in earlier.findings if each.step <= step]
            self.judge.resume(record.readings, findings, step, first)
            record.rescues, record.restraint = [*earlier.rescues], earlier.restraint
            record.advice, self._steps_before = earlier.advice, step
        record.updates_ahead = updates - self._steps_before

    def _on_step(self, step: Step) -> None:
        judge, record = self.judge, self.record
        if not record.steps and not step.is_skipped:
            self._begin(step)
        step.step += self._steps_before
        if step.reading and self._steps_before:
            step.reading = replace(step.reading, step=step.step)
        is_sound = math.isfinite((step.loss or 0) + (step.gradient_norm or 0))
        self._dropped_passes += step.is_skipped and is_sound
        if step.is_skipped and is_sound and self._dropped_passes <= _DROPS_TO_EXAMINE:
            self._passes_to_examine = _DROPS_TO_EXAMINE
        step.has_input_gradient = self.reaches_inputs
        judge.add(step)
        self.on_step(step)
        if judge.wants_reading:
            self.monitor.ask_for_reading()
        record.steps, record.status, record.findings = judge.step, judge.status, judge.findings
        if step.reading:
            record.add(step.reading)
            record.signal = judge.signal.value
            self._strangers.clear()  # one may have been given this model's weights since
        if not self._has_named_gaps:
            found = {"loss": step.loss, "rate": step.rate, "gain": step.gain}
            found["gradient"] = any(step.gradient) or None
            found["signal"] = judge.signal.value
            found["logits"] = (step.reading and any(step.reading.logit)) or None
            self._measured |= {name for name, value in found.items() if value is not None}
            if self.monitor.steps >= _STEPS_TO_TELL_GAPS:
                self._name_gaps()

    def _name_gaps(self) -> None:
        """Name once what cannot be measured."""
        if self._has_named_gaps or not self.record.steps:
            return
        self._has_named_gaps, monitor = True, self.monitor
        unheard = ""
        if internals.has_compiled():
            unheard = "listening to the pass would make torch.compile compile it again"
        elif not monitor.layout.examples:
            unheard = "no call of the model was seen"
        dropout = "dropout's noise hides it. --replay takes it" if monitor.has_dropout else ""
        no_blocks = "the model has no stack of repeated blocks" * (not monitor.stack_ends)
        reasons = {
            "loss": "no single number was passed to backward()",
            "rate": "the weights are updated by hand" if monitor.is_updated_by_hand else "",
            "gradient": no_blocks or "none reaches the blocks",
            "gain": "no predictions and labels of two examples were found under the loss, as when "
            "it is compiled or written by hand. So there can be no proof of learning",
            "signal": unheard or dropout or "the first steps have no two examples that differ",
            "logits": no_blocks or unheard or "no attention of torch's ran in the blocks",
        }
        names = {"gradient": "gradient by block", "logits": "largest attention logit"}
        for name, reason in reasons.items():
            if name not in self._measured:
                reason = reason or "the optimizer sets its own"
                self.record.notes.append(f"The {names.get(name, name)} is not measured: {reason}.")
        if self._measured.isdisjoint(["gradient", "signal", "gain"]):
            self.warn("A collapse would go unseen. The report's notes say what is not measured.")
