"""Run a watched model again on batches that it has had, and leave no trace."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from normlab.inspection.untouched import aside, own_attributes
from normlab.measure.blocks import find_stacks
from normlab.measure.recorder import Recorder
from normlab.measure.tensors import examples_in
from normlab.records import Snapshot
from normlab.watching import sharding
from normlab.watching.capture import Call, device_type

_FEWEST_EXAMPLES = 4
_LARGEST_SAVED_BUFFER = 1 << 22  # entries; a larger one is a mask or a table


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
        if examples < (2 if self.is_sharded else _FEWEST_EXAMPLES):
            self.calls.append(call.copied())

    def snapshot(self, step: int, gradients: Sequence[float], updates: Sequence[float]) -> Snapshot:
        with self.untouched(), Recorder(self.model, self.blocks) as recorder:
            for call in self.calls:
                self.replay(call)
        self.has_low_precision = recorder.saw_16_bits or self._multiplies_coarsely()
        return recorder.snapshot(step, gradients, updates)

    def _multiplies_coarsely(self) -> bool:
        is_cuda = device_type(self.model) == "cuda"
        has_tf32 = is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return has_tf32 or any(call.autocast for call in self.calls)

    def replay(self, call: Call) -> object:
        """Only inside `untouched`. Autocast's cache is off, since the loop would read from it."""
        call, kind = replace(call.copied(), module=self.model), device_type(self.model)
        with torch.autocast(kind, call.autocast, call.autocast is not None, cache_enabled=False):
            return self.model(*call.args, **call.kwargs)

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """Eval mode without gradients. Modes, attributes, buffers and random streams come back."""
        modules = list(self.model.modules())
        buffers = [
            (buffer, buffer._version, buffer.detach().clone())
            for module in modules
            for buffer in module._buffers.values()
            if buffer is not None and buffer.numel() <= _LARGEST_SAVED_BUFFER
            if not buffer.is_inference()
        ]
        with contextlib.ExitStack() as undo:
            undo.enter_context(aside())
            undo.enter_context(torch.no_grad())
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            for module in modules:
                undo.enter_context(own_attributes(module))
                module.training = False  # not .eval(), in which LoRA may merge its weights
            try:
                yield
            finally:
                sharding.reshard(self.model)
                for buffer, version, saved in buffers:
                    if buffer._version != version:
                        buffer.data.copy_(saved)


_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def _plain(name: str) -> str:
    """A module's name as its author wrote it, without the wrappers."""
    parts = name.split(".")
    return ".".join(p for p in parts if p != "_orig_mod" and not p.endswith("_wrapped_module"))
