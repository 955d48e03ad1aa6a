"""The monitor: takes numbers from a model's real training steps, and runs nothing.

It is told of each backward pass and each update. It keeps no graph, never waits for the device,
and does not keep the model alive. Each step's numbers are delivered a few steps late.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from normlab.core.readings import Setup, Step
from normlab.probe import internals
from normlab.probe.blocks import find_stacks
from normlab.probe.controller import WARMING, applied_share
from normlab.probe.courier import Courier, Numbers
from normlab.probe.gain import LossGraph, RowLayout
from normlab.probe.recorder import Recorder, measure
from normlab.probe.signal import signal, stream_size
from normlab.probe.steps import OpenStep, StepReader
from normlab.probe.weights import (
    Place,
    Sampled,
    Unmoved,
    WeightChange,
    checksum,
    places,
    sampled_weights,
    update_count,
    weights_in,
)

FEWEST_EXAMPLES = 4  # that a reading should compare
# Below each step, the gap between readings. A collapse at the start takes only a few steps.
_GAPS, _WIDEST_GAP = ((8, 2), (24, 4), (48, 8), (128, 16), (512, 32)), 128
_STEPS_A_FETCH = 4
_WEIGHT_CHECKS = (32, 128, 512)  # steps
_MOST_PASSES = 4096  # of one step; a loop that never updates must not fill the memory


def next_reading(step: int) -> int:
    gap = next((gap for below, gap in _GAPS if step < below), _WIDEST_GAP)
    return step + gap - step % gap


class Monitor:
    def __init__(
        self, model: nn.Module, deliver: Callable[[Step], None], ran: Sequence[nn.Module] = ()
    ) -> None:
        """Make it after the first backward pass. `ran` are the modules of that pass."""
        self.steps, self.setup = 0, Setup()
        self.layout = RowLayout()
        self.optimizers = weakref.WeakSet[Optimizer]()  # that hold the model's own weights
        self.is_updated_by_hand = self.has_dropout = False
        stacks = find_stacks(model)
        blocks = [*itertools.chain(*stacks)]
        names = {module: internals.plain_name(name) for name, module in model.named_modules()}
        self.block_names = [names[block] for block in blocks]
        self.stack_ends = [*itertools.accumulate(map(len, stacks))]
        self._model, self._blocks = weakref.ref(model), [*map(weakref.ref, blocks)]
        self._courier, self._due = Courier(), 0
        self._origin = 0  # the step from which readings thin out
        self._is_sharded = internals.is_sharded(model)
        self._places = places(model, blocks, ran)
        self._unmoved = Unmoved(self._places, ran, self.stack_ends)
        self._modal = [*map(weakref.ref, _modal_layers(model))]
        self._choose_weights()
        # ZeRO, and an update inside the backward pass, free each gradient as soon as it is made.
        self._must_catch = not any(gradient is not None for gradient in self._gradients())
        self._caught: dict[Place, Tensor] = {}
        self._latest_gradients: list[Tensor | None] = []  # only from the pass to its taking
        self._hooks: list[RemovableHandle] = []
        self._open: OpenStep | None = None
        self._ends = weakref.WeakKeyDictionary[Optimizer, list[Place]]()  # first and last weight
        self._carried: dict[Place, Tensor] = {}
        self._edits = 0  # of the gradients, when we last looked
        self._first_checksum: Tensor | None = self._checksum()  # until an update is seen
        self._is_contested = self._clips_late = False
        self._reader = StepReader(len(blocks), self.setup, self._unmoved, deliver)

    @property
    def model(self) -> nn.Module | None:
        return self._model()

    @property
    def blocks(self) -> list[nn.Module]:
        return [block for ref in self._blocks if (block := ref()) is not None]

    @property
    def wants_pass(self) -> bool:
        """Whether a recorder should listen to the next forward pass."""
        step = self._open
        if step is None or step.updaters:
            return self.steps + 1 >= self._due
        heard = sum(each.examples or FEWEST_EXAMPLES for each in step.recorders)
        return step.is_reading and heard < FEWEST_EXAMPLES

    @property
    def _is_managed(self) -> bool:
        """True where FSDP or DeepSpeed moves the gradients between the passes of a step."""
        return self._is_sharded or (self.steps > 0 and not self.optimizers)

    def ask_for_reading(self) -> None:
        self._due = 0

    def has_weight(self, weights: set[Tensor]) -> bool:
        return any(place.weight in weights for place in self._places)

    def before_backward(self) -> None:
        """Prepare for any backward pass, since it is not known beforehand whose it is."""
        edits, step = internals.edits(self._gradients()), self._open
        if step and self._first_checksum is not None and self._has_moved_by_hand():
            self._count_update(step, 0)
        if step and (step.updaters or len(step.losses) == _MOST_PASSES):
            self._close()
        elif step and self._is_contested:
            self._open = None
        elif step and self._edits not in (0, edits) and not self._is_managed:
            self._close()
        self._edits, self._is_contested, self._caught = edits, False, {}
        ends = ((p, p.weight) for own in self._ends.values() for p in own if not self._open)
        self._carried = {
            place: internals.norms([internals.local(weight.grad).detach()])
            for place, weight in ends
            if weight is not None and weight.requires_grad and weight.grad is not None
        }
        for place, *_ in self._chosen if self._must_catch else ():
            if (weight := place.weight) is not None and weight.requires_grad:
                self._hooks.append(weight.register_hook(functools.partial(self._catch, place)))

    def after_backward(self) -> bool:
        """End any backward pass, and return whether it was this model's."""
        while self._hooks:
            self._hooks.pop().remove()
        gradients = self._gradients()
        before, self._edits = self._edits, internals.edits(gradients)
        self._must_catch &= before == self._edits
        is_reached = before != self._edits or bool(self._caught) or self._is_sharded
        self._latest_gradients = gradients if is_reached else []
        return is_reached

    def take_pass(
        self, loss: LossGraph, recorder: Recorder | None, replayed: Sequence[Recorder], origin: str
    ) -> None:
        """Take a backward pass. A replay stands in for the recorder, and knows a NaN's `origin`."""
        step = self._open = self._open or self._new_step()
        step.row.origin = origin or step.row.origin
        step.losses.append(loss)
        with torch.no_grad():
            if step.is_reading:
                step.change = step.change or WeightChange(self.blocks)
                if recorder:
                    self._take_recorder(step, loss, recorder)
                for each in replayed:
                    each.draws_at_random = False  # or the same at every reading
                step.recorders = list(replayed) or step.recorders
            self._take_gradients(step)
        loss.labels = None
        if self.is_updated_by_hand:
            self._count_update(step, 0)

    def take_clipping(self) -> None:
        is_in_time = self._open is not None and not self._open.updaters
        self._clips_late |= not is_in_time and self.steps > 0
        self.setup.clips |= is_in_time

    def take_update(self, optimizer: Optimizer, had_state: bool) -> None:
        step = self._open
        # DeepSpeed steps one optimizer once for each group.
        if step and not step.losses and id(optimizer) in step.updaters:
            self._close()
        if self._open is None:  # the gradients came from torch.autograd.grad, or from nowhere
            self._choose_weights()
            self._open = self._new_step()
            with torch.no_grad():
                self._take_gradients(self._open)
        step, self.is_updated_by_hand = self._open, False
        is_new = optimizer not in self._ends
        if optimizer in self.optimizers and (is_new or step.is_reading):
            owned = set(weights_in(optimizer))
            own = [each.place for each in self._chosen if each.place.weight in owned]
            self._ends[optimizer] = own[:1] + own[-1:]
            self._unmoved.note_optimizer(optimizer)
            step.row.has_fresh_optimizer |= is_new and not had_state
        for place in self._ends.get(optimizer, ()) if step.carried else ():
            if place in step.carried:
                step.tensors[f"carried {place.name}"] = step.carried[place]
        if step.is_reading and not step.updaters:
            is_edited = internals.edits(self._gradients()) != self._edits
            is_scaled = any("factor" in each.tensors for each in step.losses)
            self.setup.clips |= is_edited and not is_scaled and applied_share(optimizer) > 0
        self.setup.had_state |= had_state and not self.steps
        if self.steps < 2:
            self._take_setup(step, optimizer)
        self._count_update(step, id(optimizer))
        step.row.share = share = applied_share(optimizer)
        for group in optimizer.param_groups:
            # Schedule-free optimizers warm up by themselves, and Prodigy finds its own factor.
            rate = group.get("scheduled_lr")
            if not rate and (rate := group.get("lr")) is not None:
                rate = rate * share
            if isinstance(rate, Tensor):
                step.tensors[f"rate {len(step.tensors)}"] = rate.detach().clone()
            elif rate is not None:
                factor = group["d"] if "d0" in group else 1
                step.row.rate = max(step.row.rate or 0.0, float(rate * factor))

    def collect(self) -> None:
        """Wait for the numbers that are on their way from the device, and deliver them."""
        self._courier.collect(wait=True)

    def take_rewind(self) -> None:
        """Note that the model goes back to an earlier state, in place of the coming update."""
        self.flush()
        if self._open:
            self._open.row.is_undone, self._open.is_reading = True, False
        self._origin, self._due = self.steps + 1, 0

    def take_others_update(self) -> None:
        """Note another model's update. Unless its own follows, the last passes were for that."""
        self._is_contested = True

    def flush(self, is_last: bool = False) -> None:
        """Deliver every finished step. This waits for the device."""
        step = self._open
        if step and is_last and self._first_checksum is not None and self._has_moved_by_hand(True):
            self._count_update(step, 0)
        if step and (step.updaters or is_last):
            self._close()
        is_short = self.steps <= _WEIGHT_CHECKS[0 if self.model is None else -1]
        if is_last and is_short and not self._reader.has_unmoved:
            read_end = functools.partial(self._reader.read_end, self.steps)
            self._courier.post(self._unmoved.compare(), read_end)
        self._courier.send()
        self._courier.collect(wait=True)

    def _new_step(self) -> OpenStep:
        step = OpenStep(Step(step=self.steps, is_skipped=True), self.steps + 1 >= self._due)
        modes = (module.training for ref in self._modal if (module := ref()) is not None)
        step.row.in_eval_mode = bool(self._modal) and not any(modes)
        step.carried, self._carried = self._carried, {}
        return step

    def _count_update(self, step: OpenStep, updater: int) -> None:
        if not step.updaters:
            self.steps += 1
            step.row.step, step.row.is_skipped, self._first_checksum = self.steps, False, None
            if step.is_reading:
                self._due = self._origin + next_reading(self.steps - self._origin)
        step.updaters.add(updater)

    def _choose_weights(self) -> None:
        self._chosen = sampled_weights(self._places, self.stack_ends)

    def _gradients(self) -> list[Tensor | None]:
        return [None if (w := each.place.weight) is None else w.grad for each in self._chosen]

    def _catch(self, place: Place, gradient: Tensor) -> None:
        self._caught[place] = internals.norms([internals.local(gradient).detach()])[0]

    def _take_gradients(self, step: OpenStep) -> None:
        """Take the norm of every gradient at a reading, and of a sample at any other step."""
        measured, gradients = self._chosen, self._latest_gradients
        self._latest_gradients = []
        if step.is_reading or not gradients:
            self._choose_weights()
            self._edits = internals.edits(self._gradients())
            measured = [Sampled(place) for place in self._places]
            gradients = [None if (w := p.weight) is None else w.grad for p in self._places]
        step.measured, tensors = [], []
        for each, gradient in zip(measured, gradients, strict=True):
            if self._caught and each.place in self._caught:
                step.measured.append(each._replace(stride=1))
                tensors.append(self._caught[each.place])
            elif gradient is not None:
                step.measured.append(each)
                tensors.append(each.rows_of(gradient))
        # Two weights come last. A NaN reaches them, and so does any update.
        for each in self._chosen[:: max(1, len(self._chosen) - 1)]:
            if (weight := each.place.weight) is not None:
                tensors.append(each.rows_of(weight))
        if tensors:
            step.tensors["norms"] = internals.norms(tensors)

    def _take_recorder(self, step: OpenStep, loss: LossGraph, recorder: Recorder) -> None:
        step.recorders.append(recorder)
        is_recurrent = any(isinstance(module, nn.RNNBase) for module in recorder.ran)
        reads_sequences = is_recurrent or any(recorder.attentions.values())
        recorder.ran.clear()
        self.layout.examples, self.layout.is_time_first = recorder.examples, recorder.is_time_first
        self.has_dropout = recorder.draws_at_random
        same, ahead = (loss.copied(recorder.tokens, ahead) for ahead in (0, 1))
        if same is not None and ahead is not None and reads_sequences:
            # An autoencoder reads its labels, but its decoder is given them shifted.
            step.tensors["copied"] = same * (ahead < same)
            if (sees_ahead := recorder.sees_ahead()) is not None:
                step.tensors["copied ahead"] = ahead * sees_ahead.to(ahead.device)

    def _take_setup(self, step: OpenStep, optimizer: Optimizer) -> None:
        setup = self.setup
        for group in optimizer.param_groups:
            peak = group.get("max_lr") or group.get("initial_lr")
            if isinstance(peak, int | float):  # reading a tensor would wait for the device
                setup.scheduled_peak = max(setup.scheduled_peak, peak)
            setup.has_auto_warmup |= optimizer in WARMING
            is_half = any(weight.dtype is torch.float16 for weight in group["params"])
            eps = group.get("eps")
            setup.has_vanishing_eps |= is_half and isinstance(eps, float) and eps < 2**-24
        count = update_count(optimizer)
        if count is not None and not self.steps:
            setup.counts_updates = True
            step.tensors["updates"] = torch.as_tensor(count).clone()

    def _checksum(self) -> Tensor | None:
        weight = self._chosen[-1].place.weight if self._chosen else None
        return None if weight is None else checksum(weight)

    def _has_moved_by_hand(self, wait: bool = False) -> bool:
        """Whether a weight has changed with no update. A write to `.data` leaves no other mark."""

        def on_numbers(numbers: Numbers) -> None:
            self.is_updated_by_hand |= bool(numbers["moved"]) and not self.steps

        now, first = self._checksum(), self._first_checksum
        if now is not None and first is not None and not self._is_sharded:
            self._courier.post({"moved": now != first}, on_numbers)
            self._courier.send()
            self._courier.collect(wait)
        return self.is_updated_by_hand

    def _close(self) -> None:
        """Send off the open step. One with no update counts as skipped."""
        step, self._open = self._open, None
        assert step
        row, tensors = step.row, step.tensors
        row.clips_late, self._clips_late = self._clips_late, False
        step.is_reading &= not row.is_skipped
        for number, loss in enumerate(step.losses):
            tensors |= {f"{number} {name}": tensor for name, tensor in loss.tensors.items()}
        if step.is_reading:
            with torch.no_grad():
                tensors |= self._reading_tensors(step)
        # Weights that were found unmoved may join the training at any time.
        is_due = row.step in _WEIGHT_CHECKS or (step.is_reading and self._reader.has_unmoved)
        if is_due and not (row.is_skipped or row.is_undone) and self.model is not None:
            row.unmoved = {}
            tensors |= self._unmoved.compare()
        step.recorders, step.change = [], None
        self._courier.post(tensors, functools.partial(self._reader.read, step))
        if step.is_reading or row.is_skipped or row.step % _STEPS_A_FETCH == 0:
            self._courier.send()
        self._courier.collect()

    def _reading_tensors(self, step: OpenStep) -> dict[str, Tensor]:
        blocks = self.blocks
        is_whole = len(blocks) == len(self._blocks)  # the script may have dropped its model by now
        sizes = step.change.relative_sizes(blocks) if step.change and is_whole else []
        tensors = {f"update {index}": size for index, size in enumerate(sizes)}
        if recorders := step.recorders:
            latest = recorders[-1]
            tensors |= measure(recorders, with_signal=not latest.draws_at_random)
            if inputs := [each.input for each in recorders if each.input]:
                tensors["input signal"] = signal(inputs)
                if not latest.reads_ids:  # whose size means nothing
                    tensors["input size"] = stream_size(inputs[-1].values)
            step.is_low_precision, self.setup.families = latest.is_low_precision, latest.families
        return tensors


def _modal_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The dropouts and batch norms of the parts that are trained."""
    for child in module.children():
        is_trained = any(weight.requires_grad for weight in child.parameters())
        if isinstance(child, nn.modules.dropout._DropoutNd):
            yield from [child] * (child.p > 0)
        elif is_trained and isinstance(child, nn.modules.batchnorm._BatchNorm):
            yield child
        elif is_trained:
            yield from _modal_layers(child)
