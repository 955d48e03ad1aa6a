"""Records every ATen operation of a forward pass, however the model spells it."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from normlab.inspection.decompositions import decomposition
from normlab.inspection.graph import Call, Node, role_of
from normlab.inspection.lines import running_lines
from normlab.inspection.operations import data_inputs, operation_name, written_by
from normlab.inspection.shadows import shadow
from normlab.probe.tensors import tensors_in

MOST_OPERATIONS = 150_000


class TooLongError(Exception):
    """The forward pass has more operations than can be analysed."""


@dataclass
class _Binding:
    tensor: Tensor  # held so that no other tensor is given its id
    node: Node
    writes_seen: int


class Tracer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []
        self.unregistered: dict[str, Tensor] = {}
        self._model = model
        self._bindings: dict[int, _Binding] = {}
        self._last_in_storage: dict[int, _Binding] = {}
        self._writes: dict[int, list[Node]] = defaultdict(list)
        self._calls: list[Call] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        for name, tensor in model.named_parameters():
            self._constant(tensor).parameters = frozenset([name])
        for path, module in model.named_modules():
            own = {**dict(module.named_buffers(recurse=False)), **vars(module)}
            for name, value in own.items():
                if isinstance(value, Tensor) and id(value) not in self._bindings:
                    self._constant(value).buffer = f"{path}.{name}".lstrip(".")
        self._state = {_storage(binding.tensor) for binding in self._bindings.values()}

    def copy_input(self, tensor: Tensor, on_meta: bool) -> Tensor:
        """A model may change its inputs in place. On the meta device, ids keep their values."""
        copy = tensor.detach().to("meta" if on_meta else tensor.device, copy=True)
        node = self._constant(copy)
        if on_meta and not tensor.is_meta and not tensor.is_floating_point():
            node.value = tensor
        return copy

    def mark_input(self, tensor: Tensor) -> Node:
        node = self.node_of(tensor)
        node.name, node.live, node.foreign = "input", tensor.is_floating_point(), False
        node.from_input, node.rms = not node.live, rms(tensor)
        return node

    def node_of(self, tensor: Tensor) -> Node:
        storage = _storage(tensor)
        binding = self._bindings.get(id(tensor))
        if binding is None and storage in self._last_in_storage:
            twin = self.node_of(self._last_in_storage[storage].tensor)
            return self._derive("alias", tensor, [twin])
        if binding is None:
            node = self._constant(tensor)
            if isinstance(tensor, nn.Parameter):
                name = f"unregistered.{len(self.unregistered)}"
                node.parameters, self.unregistered[name] = frozenset([name]), tensor
            else:
                node.foreign = tensor.is_floating_point() and tensor.numel() > 1
            return node
        for written in self._writes[storage][binding.writes_seen :]:  # through another view
            whole = written.size * tensor.element_size() == tensor.untyped_storage().nbytes()
            self._derive("alias", tensor, [written] if whole else [binding.node, written])
            binding = self._bindings[id(tensor)]
        binding.node.has_gradient |= tensor.requires_grad
        return binding.node

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter, leave = self._hooks(path)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            with self:
                yield

    @property
    def changed_state(self) -> bool:
        return bool(self._overwritten)

    def undo_writes(self) -> None:
        """Restore the weights and buffers that the forward pass changed in place."""
        for tensor, before in reversed(self._overwritten):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(before)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = operation_name(func)
        written = written_by(func, args, kwargs)
        for tensor in written:
            if _storage(tensor) in self._state and not tensor.is_meta:
                self._overwritten.append((tensor, tensor.clone()))
        if (opened := self._open_up(func, args, kwargs)) is not NotImplemented:
            return opened
        arguments, keywords = tree_map_only(Tensor, self.node_of, (tuple(args), kwargs))
        inputs = data_inputs(name, arguments, keywords)
        if name == "local_scalar_dense" and args[0].is_meta and inputs[0].value is not None:
            return inputs[0].value.item()
        plain = None
        if any(n.live for n in inputs) and (decomposed := decomposition(name, arguments, keywords)):
            with self:
                plain = decomposed(*args, **{k: v for k, v in kwargs.items() if k != "out"})
        result = func(*args, **kwargs)
        several = isinstance(result, tuple | list)
        produced = list(result) if several else [result] if result is not None else written
        for position, tensor in enumerate(produced):
            if not isinstance(tensor, Tensor):
                continue
            if plain is not None:
                node = self._derive("alias", tensor, [self.node_of(plain)])
            else:
                node = self._derive(name, tensor, inputs, func)
                node.arguments, node.keywords = arguments, keywords
                node.output = position if several else None
                if tensor.is_meta and not node.live:
                    node.value = shadow(node)
            if any(tensor is target for target in written):
                node.is_in_place = True
                self._writes[_storage(tensor)].append(node)
                self._bind(tensor, node)
        return result

    def _open_up(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a composite or a custom operation so that what it is made of gets recorded."""
        if not isinstance(func, torch._ops.OpOverload):
            return NotImplemented
        if func.namespace == "aten":
            # Autograd has already taken composites apart, except in inference mode.
            if not torch.is_inference_mode_enabled():
                return NotImplemented
            with self:
                return func.decompose(*args, **kwargs)
        keys = torch._C.DispatchKey
        on_cpu = all(tensor.is_cpu for tensor in tensors_in([args, kwargs]))
        key = next(
            filter(func.has_kernel_for_dispatch_key, (keys.CPU, keys.CompositeExplicitAutograd)),
            None,
        )
        if (
            key is None
            or not on_cpu
            or func._schema.is_mutable
            or func.namespace in ("prim", "profiler")
        ):
            return NotImplemented
        first = len(self.nodes)
        with self:
            result = func._op_dk(key, *args, **kwargs)
        produced = [self.node_of(tensor) for tensor in tensors_in(result)]
        was_followed = all(node.live and node.index >= first for node in produced)
        return result if was_followed else NotImplemented

    def _hooks(self, path: str) -> tuple[Callable[..., None], Callable[..., None]]:
        def nodes(values: Any) -> list[Node]:
            known = (self._bindings.get(id(tensor)) for tensor in tensors_in(values, depth=3))
            return [binding.node for binding in known if binding and binding.node.live]

        def enter(_module: nn.Module, args: Any, kwargs: Any) -> None:
            self._calls.append(Call(path, nodes([args, kwargs]), []))

        def leave(_module: nn.Module, _args: Any, output: Any) -> None:
            if self._calls:
                self._calls.pop().outputs.extend(nodes(output))

        return enter, leave

    def _constant(self, tensor: Tensor) -> Node:
        return self._derive("constant", tensor, [])

    def _derive(self, name: str, tensor: Tensor, inputs: list[Node], op: Any = None) -> Node:
        if len(self.nodes) >= MOST_OPERATIONS:
            raise TooLongError
        node = Node(len(self.nodes), name, tuple(tensor.shape), tensor.dtype, op, inputs=inputs)
        node.calls, (node.source, node.own_line) = tuple(self._calls), running_lines()
        node.storage, node.sequence = _storage(tensor), torch._C._autograd._get_sequence_nr() - 1
        node.grad_mode = torch.is_grad_enabled()
        node.from_input = any(each.from_input for each in inputs)
        node.from_stream = any(each.live or each.from_stream for each in inputs)
        looks_up = bool(node.weights) and (
            node.from_input or (node.from_stream and name == "embedding")
        )
        if (tensor.is_floating_point() or tensor.is_complex()) and (node.live_inputs or looks_up):
            node.live, node.from_input, node.role = True, False, role_of(node)
            node.rms = rms(tensor)
        else:
            node.parameters = node.weights
            node.foreign = any(each.foreign for each in inputs)
            node.buffer = next((each.buffer for each in inputs if each.buffer), "")
            node.value = None if tensor.is_meta else tensor
        self.nodes.append(node)
        self._bind(tensor, node)
        return node

    def _bind(self, tensor: Tensor, node: Node) -> None:
        storage = _storage(tensor)
        binding = _Binding(tensor, node, len(self._writes[storage]))
        self._bindings[id(tensor)] = self._last_in_storage[storage] = binding


def _storage(tensor: Tensor) -> int:
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError):  # sparse and other layouts
        return id(tensor)


def rms(tensor: Tensor) -> float | None:
    if tensor.is_meta or not tensor.numel() or not tensor.is_floating_point():
        return None
    with torch._C._DisableTorchDispatch():
        norm = float(torch.linalg.vector_norm(tensor.detach().float()))
        if math.isinf(norm):  # the lowest float, with which masks are filled, is still finite
            norm = float(torch.linalg.vector_norm(tensor.detach().cpu().double()))
        return norm / math.sqrt(tensor.numel())
