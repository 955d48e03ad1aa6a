"""Run a watched model again on batches that it has had, and leave no trace."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from normlab.core.records import Snapshot
from normlab.live import sharding
from normlab.live.capture import Call, device_type
from normlab.probe.aside import aside, own_attributes
from normlab.probe.blocks import find_stacks
from normlab.probe.recorder import Recorder, SignalRecorder
from normlab.probe.tensors import examples_in, tensors_in

FEWEST_EXAMPLES = 4
_LARGEST_STATE = 1 << 22  # entries; a larger one is a mask or a table


class Probe:
    def __init__(self, model: nn.Module) -> None:
        self.called = model
        while hasattr(model, "_orig_mod") or isinstance(model, _WRAPPERS):
            model = getattr(model, "_orig_mod", None) or model.get_submodule("module")
        self.model = model
        stacks = find_stacks(model)
        self.blocks = [block for stack in stacks for block in stack]
        self.stack_ends = [self.blocks.index(stack[-1]) + 1 for stack in stacks]
        self.names = {module: _plain(name) for name, module in model.named_modules()}
        self.is_sharded = sharding.is_sharded(model)
        self.calls: list[Call] = []  # the fixed batch
        self.has_low_precision = False

    def offer(self, call: Call) -> None:
        """Keep the first calls, until they hold enough examples to compare."""
        examples = sum(examples_in([each.args, each.kwargs]) for each in self.calls)
        # Every rank must run a sharded model equally often, whatever its own batches hold.
        is_wanted = examples < (2 if self.is_sharded else FEWEST_EXAMPLES)
        given = tensors_in([call.args, call.kwargs])
        if is_wanted and (self.is_sharded or not any(each.isnan().any() for each in given)):
            self.calls.append(call.copied())

    def snapshot(self, step: int, gradients: Sequence[float], updates: Sequence[float]) -> Snapshot:
        with self.untouched(), Recorder(self.model, self.blocks) as recorder:
            for call in self.calls:
                self.replay(call)
        self.has_low_precision = recorder.saw_16_bits or self._multiplies_coarsely()
        return recorder.snapshot(step, gradients, updates)

    def listen(self) -> SignalRecorder:
        ends = [self.blocks[end - 1] for end in self.stack_ends]
        with self.untouched(), SignalRecorder(self.model, self.blocks, ends) as recorder:
            for call in self.calls:
                self.replay(call)
        return recorder

    def _multiplies_coarsely(self) -> bool:
        is_cuda = device_type(self.model) == "cuda"
        has_tf32 = is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return has_tf32 or any(call.autocast for call in self.calls)

    def replay(self, call: Call) -> object:
        """Only inside `untouched`. Autocast's cache is off, since the loop would read from it."""
        call, kind = call.copied(), device_type(self.model)
        with torch.autocast(kind, call.autocast, call.autocast is not None, cache_enabled=False):
            return self.model(*call.args, **call.kwargs)

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """Without dropout or gradients. Modes, attributes, state and random streams come back."""
        modules = list(self.model.modules())
        # Quantization's fused layers read their batch norm's running statistics themselves.
        folded = {m for q in modules if hasattr(q, "weight_fake_quant") for m in q.children()}
        with contextlib.ExitStack() as undo:
            undo.enter_context(aside())
            undo.enter_context(torch.no_grad())
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            for module in modules:
                undo.enter_context(own_attributes(module))
                _keep_state(module, undo)
                if not self.is_sharded:  # whose hooks gather and free the weights
                    _keep_weights(module, undo)
                    module._forward_hooks.clear()  # a user's may hand results to the loss
                if isinstance(module, _BatchNorm) and module.training and module not in folded:
                    # As in training, since fresh running statistics would shrink the signal.
                    module._buffers.update(running_mean=None, running_var=None)
                module.training = False  # not .eval(), in which LoRA may merge its weights
            undo.callback(sharding.reshard, self.model)
            yield


def _keep_state(module: nn.Module, undo: contextlib.ExitStack) -> None:
    """A change through `.data`, or by a fused kernel, leaves no mark, so all is written back."""
    for value in (*module._buffers.values(), *vars(module).values()):
        if isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())
        elif type(value) is Tensor and value.numel() <= _LARGEST_STATE and not value.requires_grad:
            undo.callback(_restore, value, value.clone())


def _restore(state: Tensor, saved: Tensor) -> None:
    if state.is_sparse or state.is_meta or torch.equal(state, saved):
        return
    with torch.inference_mode(state.is_inference()):
        if state.shape == saved.shape:
            state.data.copy_(saved)
        else:
            state.data = saved


def _keep_weights(module: nn.Module, undo: contextlib.ExitStack) -> None:
    """Against constraints that a forward pass applies."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        module.max_norm = None
    for weight in module.parameters(recurse=False):
        if type(weight) is nn.Parameter:
            undo.callback(setattr, weight, "data", weight.data)


_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def _plain(name: str) -> str:
    """A module's name as its author wrote it, without the wrappers."""
    parts = name.split(".")
    return ".".join(p for p in parts if p != "_orig_mod" and not p.endswith("_wrapped_module"))
