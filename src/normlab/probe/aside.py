"""Run a model aside, and leave it exactly as it was.

It serves `inspect`, a study's snapshots, the automatic warmup and `watch --replay`.
"""

import contextlib
import copy
import itertools
import math
import random
import sys
import types
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from normlab.core.paths import is_library
from normlab.core.readings import Snapshot
from normlab.probe import internals
from normlab.probe.blocks import find_stacks
from normlab.probe.courier import fetched
from normlab.probe.recorder import Recorder, by_block, lowest_signal, measure
from normlab.probe.tensors import overwrite
from normlab.probe.weights import block_gradient

_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_DEEPEST_STATE, _MOST_ENTRIES = 4, 4096  # within one attribute; more is data, and not state
_ATOMS, _TABLES = {bool, int, float, str, type(None)}, {dict, OrderedDict, set}
_BATCH_NORMS = nn.modules.batchnorm._BatchNorm


class CommunicatesError(Exception):
    """The model's forward pass needs other processes, so one of them cannot run it alone."""


class SidePass:
    """Measures a model on passes of its own, without dropout."""

    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module] | None = None, is_alone: bool = False
    ) -> None:
        """With `is_alone`, the other processes of a distributed run do not take part."""
        self.model, self._is_alone = model, is_alone
        stacks = [stack for stack in find_stacks(model) if blocks is None or stack[0] in blocks]
        self.blocks = [*itertools.chain(*stacks)] if blocks is None else blocks
        self.stack_ends = [*itertools.accumulate(map(len, stacks))] or [len(self.blocks)]

    def listen(self, passes: Iterable[Callable[[], Any]]) -> list[Recorder]:
        """Record the model while each of `passes` runs it once."""
        with self.running(), torch.no_grad():
            return [self._recorded(run)[0] for run in passes]

    def lowest_signal(self, recorders: Sequence[Recorder]) -> float:
        return lowest_signal(recorders, self.stack_ends)

    def snapshot(
        self,
        losses: Sequence[Callable[[], Tensor]],
        step: int,
        updates: Sequence[float] = (),
        with_gradients: bool = True,
    ) -> Snapshot:
        """Measure the passes of `losses`, with the last one's gradients. `.grad` is left alone."""
        blocks = self.blocks if with_gradients else []
        weights = [w for block in blocks for w in block.parameters() if w.requires_grad]
        gradients: dict[Tensor, Tensor | None] = {}
        with self.running(), torch.set_grad_enabled(with_gradients):
            recorders, results = zip(*map(self._recorded, losses), strict=True)
            # Reentrant checkpointing, and cuDNN's recurrent layers in eval mode, refuse this.
            with contextlib.suppress(RuntimeError):
                found = weights and torch.autograd.grad(results[-1], weights, allow_unused=True)
                gradients.update(zip(weights, found, strict=True))
        return Snapshot(
            step=step,
            gradient=[block_gradient([*map(gradients.get, b.parameters())]) for b in self.blocks],
            update=list(updates),
            **by_block(fetched(measure(recorders)), len(self.blocks)),
        )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Inside, the model computes as in training, but without dropout."""
        modules, is_sharded = list(self.model.modules()), internals.is_sharded(self.model)
        if is_sharded and self._is_alone:
            raise CommunicatesError
        # Quantization's fused layers read their batch norm's running statistics themselves.
        folded = {m for q in modules if hasattr(q, "weight_fake_quant") for m in q.children()}
        with contextlib.ExitStack() as undo:
            undo.enter_context(preserved(self.model, self._is_alone))
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            for module in modules:
                if isinstance(module, _BATCH_NORMS) and module.training and module not in folded:
                    # Fresh running statistics would shrink the signal.
                    module.running_mean = module.running_var = None
                module.training = False  # not .eval(), in which LoRA may merge its weights
                if is_sharded and callable(reshard := getattr(module, "reshard", None)):
                    undo.callback(reshard)  # weights left gathered would miss an update
            if not is_sharded:  # whose hooks gather and free the weights
                _mute_outside_hooks(modules)
            yield

    def _recorded(self, run: Callable[[], Any]) -> tuple[Recorder, Any]:
        inputs: list[Any] = []
        with contextlib.ExitStack() as hooks:
            if not isinstance(self.model, torch.jit.ScriptModule):  # it takes no hooks
                hook = self.model.register_forward_pre_hook(
                    lambda _, *given: inputs.append(given), with_kwargs=True
                )
                hooks.enter_context(hook)
            recorder = hooks.enter_context(Recorder(self.model, self.blocks, keeps_head=True))
            result = run()
        for args, kwargs in inputs[-1:]:
            recorder.take_inputs(args, kwargs)
        return recorder, result


def relative_change(before: Tensor | None, after: Tensor | None) -> float:
    """The size of a change, over the size before it; NaN if there is nothing to compare."""
    if before is None or after is None or before.shape != after.shape:
        return math.nan
    return float((after - before).norm() / before.norm())


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[nn.Module]:
    """The model in eval mode with gradients on, which keeps torch off its fused shortcuts."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
            model = copy.deepcopy(model)  # its first forward pass changes it for good
            undo.enter_context(preserved(nn.Module()))
        else:
            undo.enter_context(preserved(model))
            for parameter in model.parameters():
                undo.enter_context(_own_gradient(parameter))
        for module in model.modules():
            module.training = False  # not .eval(), which a module may override with side effects
        yield model


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, as for validation, and then give each submodule its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:  # parents first; a module may do work in its train()
            if module.training != training:
                module.train(training)


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Give every random stream a fixed seed, and its own state back afterwards."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=devices))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        if devices:
            torch.cuda.manual_seed(0)
        yield


@contextlib.contextmanager
def preserved(model: nn.Module, is_alone: bool = False) -> Iterator[None]:
    """Undo whatever a pass does to the model's attributes and tensors, and to random streams.

    The pass has random streams of its own, is not compiled, and avoids torch's fused layers.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(seeded())
        shortcuts = torch.backends.mha
        undo.callback(shortcuts.set_fastpath_enabled, shortcuts.get_fastpath_enabled())
        shortcuts.set_fastpath_enabled(False)
        undo.enter_context(internals.uncompiled())
        state = _State(undo, is_alone)
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):  # it keeps these elsewhere
                undo.callback(setattr, module, "training", module.training)
                state.keep([*module.parameters(), *module.buffers()])
            state.keep(vars(module))
        with state:
            yield


class _State(internals.DispatchMode):
    """Keeps state to put back: containers at once, and a tensor just before it is written to."""

    def __init__(self, undo: contextlib.ExitStack, is_alone: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._undo, self._is_alone, self._seen = undo, is_alone, dict[int, Any]()
        self._unwritten: dict[int | None, list[Tensor]] = defaultdict(list)  # by their storage
        self._empty: list[Any] = []
        undo.callback(lambda: [each.clear() for each in self._empty if each])

    def keep(self, value: Any, depth: int = 0) -> None:
        if id(value) in self._seen or isinstance(value, nn.Module) or depth > _DEEPEST_STATE:
            return
        self._seen[id(value)], undo = value, self._undo.callback
        if isinstance(value, dict | list | set | deque):
            undo(_refill, value, entries := _entries(value))
        elif isinstance(value, tuple):
            entries = list(value)
        else:
            entries = self._keep_object(value)
        for entry in entries if len(entries) <= _MOST_ENTRIES else ():
            if type(entry) in _TABLES and not entry:  # as most of a module's are, so this is quick
                self._empty.append(entry)
            elif type(entry) not in _ATOMS:
                self.keep(entry, depth + 1)

    def _keep_object(self, value: Any) -> list[Any]:
        """Keep an object that is no container, and return what it holds."""
        undo: Callable[..., object] = self._undo.callback
        if isinstance(value, Tensor):
            if (storage := internals.storage_id(value)) is not None:
                self._unwritten[storage].append(alias := value.data)
                undo(setattr, value, "data", alias)  # forward() may replace a weight's data
        elif isinstance(value, torch.Generator | np.random.RandomState):
            undo(value.set_state, value.get_state())
        elif isinstance(value, np.random.Generator):
            undo(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif type(value) is random.Random:
            undo(value.setstate, value.getstate())
        elif type(value) is np.ndarray and value.flags.writeable:
            undo(np.copyto, value, value.copy())
        elif isinstance(value, types.SimpleNamespace) or _is_users(type(value)):
            return [getattr(value, "__dict__", None)]
        return []

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_alone and "c10d" in getattr(func, "namespace", ""):
            raise CommunicatesError
        for written in internals.written_by(func, args, kwargs):
            for alias in self._unwritten.pop(internals.storage_id(written), ()):
                self._undo.callback(overwrite, alias, alias.clone())
        return func(*args, **kwargs)


def _entries(container: Any) -> list[Any]:
    """A dict's keys and values in turn."""
    return [*itertools.chain(*container.items())] if isinstance(container, dict) else [*container]


def _refill(container: Any, entries: list[Any]) -> None:
    """Put a container's entries back. An unchanged one is left alone: it may be frozen."""
    if (container or entries) and [*map(id, _entries(container))] != [*map(id, entries)]:
        container.clear()
        if isinstance(container, dict):
            container.update(dict(zip(entries[::2], entries[1::2], strict=True)))
        else:
            (container.update if isinstance(container, set) else container.extend)(entries)


def _is_users(kind: type) -> bool:
    """True for a user's own class. A library's object may be in use on another thread."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and not is_library(file))


def _mute_outside_hooks(modules: Sequence[nn.Module]) -> None:
    """Remove a script's hooks, which may feed its loss. The model's library needs its own."""
    kinds = {type(module) for module in modules}
    libraries = {kind.__module__.partition(".")[0] for kind in kinds if not _is_users(kind)}
    for hooks in map(internals.forward_hooks, modules):
        for key, hook in list(hooks.items()):
            package = str(getattr(hook, "__module__", "")).partition(".")[0]
            if package not in libraries and type(getattr(hook, "__self__", None)) not in kinds:
                del hooks[key]


@contextlib.contextmanager
def _own_gradient(parameter: Tensor) -> Iterator[None]:
    gradient, required = parameter.grad, parameter.requires_grad
    # Such a hook may step an optimizer.
    hooks = [(own, dict(own)) for name in _GRADIENT_HOOKS if (own := getattr(parameter, name))]
    try:
        for own, _ in hooks:
            own.clear()
        parameter.grad = None
        if parameter.is_floating_point() and not parameter.is_inference():
            parameter.requires_grad_(True)
        yield
    finally:
        if parameter.requires_grad != required:
            parameter.requires_grad_(required)
        parameter.grad = gradient
        for own, saved in hooks:
            own.update(saved)
