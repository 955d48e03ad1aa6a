"""Listen to one forward pass, real or run aside, and take the measures of each block."""

import contextlib
import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from normlab.core.errors import describe_exception
from normlab.core.readings import ROUNDING, BlockPlacement
from normlab.core.text import rounded
from normlab.probe.attention import AttentionMeasures, AttentionMode
from normlab.probe.courier import Numbers, fetched
from normlab.probe.guard import Guard
from normlab.probe.internals import is_plain, local, multiplies_coarsely, unobserved
from normlab.probe.signal import Sample, likeness, sample, signal, stacked, stream_size
from normlab.probe.tensors import device_of, tensors_in

_MOST_EMBEDDINGS = 4


def _harmless(hook: Callable[..., None]) -> Callable[..., None]:
    """Wrap a hook so that no fault of ours ends someone's forward pass."""

    @functools.wraps(hook)
    def guarded(recorder: "Recorder", *arguments: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != recorder.thread:
            return
        with Guard(recorder.note_fault):
            hook(recorder, *arguments)

    return guarded


class Recorder:
    """Listens while its `with` block is open. It runs nothing, and leaves no hook on the model.

    Its tensors are small, belong to no graph, and stay on the device.
    """

    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], keeps_head: bool = False
    ) -> None:
        self.samples: dict[int, Sample] = {}  # of each block's output, by its index
        self.head: Sample | None = None  # what the last matrix reads, or the last norm gives
        self.head_stream: Tensor | None = None  # the whole of that, with `keeps_head`
        self.input: Sample | None = None
        self.tokens: list[Tensor] = []  # what embeddings looked up
        self.sizes: dict[int, Tensor] = {}
        self.attentions: dict[int, list[Tensor]] = {}
        self.families: list[BlockPlacement] = [""] * len(blocks)
        self.ran: dict[nn.Module, None] = {}
        self.examples: int | None = None
        self.trouble = ""  # why a measure was not taken
        self.is_low_precision = self.draws_at_random = self.is_time_first = self.reads_ids = False
        self._model, self._keeps_head, self._inside = model, keeps_head, set[nn.Module]()
        self._numbers = {block: index for index, block in enumerate(blocks)}
        self._running: int | None = None  # the block
        self._first_layer: nn.Module | None = None  # of that block
        self._normalized = 0  # the id of the last norm's output
        self._attended: AttentionMeasures | None = None
        self._attends_outside = False
        self._hooks, self._mode = contextlib.ExitStack(), contextlib.ExitStack()

    def __enter__(self) -> Self:
        self.thread, self._device = threading.get_ident(), device_of(self._model)
        self._random_state = _random_state(self._device)
        self._hooks.enter_context(register_module_forward_pre_hook(self.before))
        self._hooks.enter_context(register_module_forward_hook(self._after, always_call=True))
        return self

    def __exit__(self, *_: object) -> None:
        self._mode.close()
        self._hooks.close()
        self.draws_at_random = _random_state(self._device) != self._random_state
        del self._model, self._numbers, self._inside, self._first_layer  # so that it can be freed

    def note_fault(self, error: Exception) -> None:
        self.trouble = describe_exception(error)

    @_harmless
    def take_inputs(self, args: Any, kwargs: dict[str, Any]) -> None:
        """Take the inputs after the pass, since only then does a hook get the keyword arguments."""
        dense = (each for each in tensors_in([args, kwargs]) if each.layout is torch.strided)
        first = next((each for each in dense if each.ndim), None)  # a sparse one is a graph's edges
        with unobserved(self._device.type):
            if first is not None and first.numel() and is_plain(first) and not first.is_nested:
                self.input = sample(self._arranged(local(first), is_input=True))
                self.reads_ids = bool(self.tokens) or first.dtype in (torch.int32, torch.int64)
            keep = _unpadded(kwargs)
            self.samples = {n: each.without_padding(keep) for n, each in self.samples.items()}
            self.head = self.head and self.head.without_padding(keep)

    def sees_ahead(self) -> Tensor | None:
        """1 if the last attention over the tokens has no causal mask."""
        last = self.attentions.get(len(self.families) - 1)
        return last[0][2] if last and not self._attends_outside else None

    @_harmless
    def before(self, module: nn.Module, args: Any) -> None:
        self.ran[module] = None
        if self._running is not None:
            self._inside.add(module)
            if self._first_layer is None and next(module.children(), None) is None:
                self._first_layer = module
        elif module in self._numbers:
            self._running, self._first_layer, self._attended = self._numbers[module], None, None
            self.attentions[self._running] = []
            self.is_low_precision |= multiplies_coarsely(self._device.type)
            if not _may_take_fast_path(module):
                self._mode.enter_context(AttentionMode(self._on_attention))
        elif self.sizes and "attention" in type(module).__name__.lower():
            self._attends_outside = True  # as in a decoder of one layer, which is no stack
        elif self.examples is None and args and isinstance(args[0], Tensor) and args[0].ndim:
            self.examples = args[0].size(0)

    @_harmless
    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._running is None:
            self._after_layer(module, args, output)
        elif self._numbers.get(module) == self._running:
            self._mode.close()
            index, self._running = self._running, None
            self._after_block(module, index, output)
        elif _is_norm(module):
            self._normalized = id(output)
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            self.is_time_first = not module.batch_first
        elif isinstance(module, nn.Linear):
            self._normalized = 0  # the id of a freed tensor may be used again

    def _on_attention(self, attention: AttentionMeasures) -> None:
        assert self._running is not None
        self.attentions[self._running].append(attention.numbers)
        self._attended = self._attended or attention

    def _after_block(self, block: Any, index: int, output: Any) -> None:
        if id(next(tensors_in(output), None)) == self._normalized:
            self.families[index] = "post-norm"
        elif _is_norm(self._first_layer):
            self.families[index] = "pre-norm"
        with unobserved(self._device.type):
            # normlab's own blocks may carry several streams, and put them side by side when asked.
            own = block.measured_stream(output) if hasattr(block, "measured_stream") else output
            if (stream := _first_stream(own)) is not None:
                self._learn_axes(stream)
                self.sizes[index] = stream_size(stream)
                self.samples[index] = self._take_head(stream)

    def _after_layer(self, layer: nn.Module, args: Any, output: Any) -> None:
        if isinstance(layer, nn.Embedding) and len(self.tokens) < _MOST_EMBEDDINGS:
            self.tokens += [ids for ids in args[:1] if type(ids) is Tensor and ids.ndim == 2]
        # Not `layer.weight`, which a parametrization would compute again.
        weight = next(layer.parameters(recurse=False), None) if _is_layer(layer) else None
        if weight is None or layer in self._inside or (self._numbers and not self.sizes):
            return
        with unobserved(self._device.type):
            stream = _first_stream(output if _is_norm(layer) else args)
            # One row for many examples is a constant, such as a learned temperature's.
            if stream is not None and stream.numel() // stream.shape[-1] >= (self.examples or 1):
                self._take_head(stream)

    def _take_head(self, stream: Tensor) -> Sample:
        self.is_low_precision |= stream.element_size() < 4
        self.head = sample(self._arranged(stream))
        if self._keeps_head:
            self.head_stream = stream.to(torch.float32, copy=True)
        return self.head

    def _learn_axes(self, stream: Tensor) -> None:
        """Tell the examples from the positions. Attention knows, however a block lays them out."""
        if self._attended is None:
            if stream.ndim > 2 and (self.is_time_first or self.examples not in stream.shape[:2]):
                self.examples = stream.shape[self.is_time_first]
            return
        _, examples, positions, is_time_major = self._attended
        if stream.ndim == 2 and len(stream) % positions == 0:  # packed or flattened tokens
            self.examples = len(stream) // positions
        elif stream.ndim == 3 and positions in stream.shape[:2]:
            if len(stream) != stream.shape[1]:
                is_windowed = examples not in (0, *stream.shape[:2])
                self.is_time_first = len(stream) == positions and not is_windowed
            elif not self.is_time_first:  # a square stream: the axes tell apart only in memory
                self.is_time_first = is_time_major
            self.examples = stream.shape[self.is_time_first]

    def _arranged(self, stream: Tensor, is_input: bool = False) -> Tensor:
        """The stream with the examples first."""
        examples = self.examples or len(stream)
        if stream.ndim > 2 - is_input and stream.shape[1] == examples:
            is_swapped = self.is_time_first or len(stream) != examples
            return stream.transpose(0, 1) if is_swapped else stream
        if stream.ndim == 2 - is_input and len(stream) % examples == 0:
            return torch.unflatten(stream, 0, (examples, -1))
        return stream


def measure(recorders: Sequence[Recorder], with_signal: bool = True) -> dict[str, Tensor]:
    """The measures of the latest pass, with the signal between the examples of all of them.

    A name ends with the blocks that its tensor has a value for.
    """
    latest, tensors = recorders[-1], dict[str, Tensor]()
    groups: dict[object, list[int]] = defaultdict(list)  # of blocks that can be measured at once
    for index in latest.samples:
        passes = (each.samples.get(index) for each in recorders)
        forms = tuple(own and (own.shape, own.values.shape, own.values.device) for own in passes)
        groups[forms].append(index)
    for group in groups.values():
        blocks, heard = " ".join(map(str, group)), [r for r in recorders if group[0] in r.samples]
        samples = [stacked([each.samples[index] for index in group]) for each in heard]
        tensors[f"stream {blocks}"] = torch.stack([latest.sizes[index] for index in group])
        if samples[-1].shape[1] > 1:
            tensors[f"likeness {blocks}"] = likeness(samples[-1].values)
        if with_signal:
            tensors[f"signal {blocks}"] = signal(samples)
    for index, attentions in latest.attentions.items():
        tensors |= {f"attention {index}": torch.stack(attentions)} if attentions else {}
    if with_signal and (heads := [each.head for each in recorders if each.head]):
        tensors["head"] = signal(heads)
    return tensors


def by_block(numbers: Numbers, blocks: int) -> dict[str, Any]:
    """What `measure` took, as the fields of a snapshot."""
    names = ("stream", "likeness", "signal", "logit", "entropy")
    found: dict[str, Any] = {name: [None] * blocks for name in names}
    for key, values in numbers.items():
        name, *indices = key.split()
        if name == "attention":  # of a block's attentions, the one with the largest logit is kept
            index, (logit, entropy, _) = int(indices[0]), values[values[:, 0].argmax()].tolist()
            found["logit"][index], found["entropy"][index] = as_stored(logit), as_stored(entropy)
        elif name in found:
            for index, value in zip(map(int, indices), values.tolist(), strict=True):
                found[name][index] = as_stored(value)
    return found | {"head": as_stored(numbers.get("head"))}


def lowest_signal(recorders: Sequence[Recorder], stack_ends: Sequence[int]) -> float:
    """The lowest signal of the head and each stack's last block. NaN if none could be taken.

    A stack that shows only rounding is left out, as one over learned queries must be.
    """
    streams = {str(n): [each.samples.get(n - 1) for each in recorders] for n in stack_ends}
    streams["head"] = [each.head for each in recorders]
    taken = {name: [*filter(None, own)] for name, own in streams.items()}
    signals = fetched({name: signal(own) for name, own in taken.items() if own})
    known = (float(s) for name, s in signals.items() if s > (0 if name == "head" else ROUNDING))
    return min(known, default=math.nan)


def as_stored(value: Any) -> float | None:
    """A measure with six digits; None if it is missing or not finite."""
    return rounded(value, 6) if value is not None and math.isfinite(value) else None


def _first_stream(value: Any) -> Tensor | None:
    first = next(tensors_in(value), None)
    if first is None or first.is_nested or first.is_sparse or not is_plain(first):
        return None
    first = local(first)
    return first if first.is_floating_point() and first.ndim > 1 and first.numel() else None


def _unpadded(kwargs: dict[str, Any]) -> Tensor | None:
    for name, mask in kwargs.items():
        if isinstance(mask, Tensor) and mask.ndim == 2:
            if name == "attention_mask":
                return mask > 0
            if name.endswith("padding_mask"):
                return mask == 0
    return None


def _may_take_fast_path(block: nn.Module) -> bool:
    """True if torch's layers may take their fast path for inference, which a mode turns off."""
    layers = (each for each in block.modules() if isinstance(each, nn.MultiheadAttention))
    return torch.backends.mha.get_fastpath_enabled() and not all(each.training for each in layers)


def _is_norm(module: nn.Module | None) -> bool:
    return "norm" in type(module).__name__.lower() and _is_layer(module)


def _is_layer(module: nn.Module | None) -> bool:
    return module is not None and all(n == "parametrizations" for n, _ in module.named_children())


def _random_state(device: torch.device) -> bytes:
    """The random state, which any dropout moves. A GPU's is a counter on the host."""
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state().numpy().tobytes()
    return bytes(getattr(torch, device.type).get_rng_state(device).numpy())
