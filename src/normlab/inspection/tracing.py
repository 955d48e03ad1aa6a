"""Records every ATen operation of a forward pass, and the line of the model that runs it."""

import contextlib
import functools
import inspect
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normlab.core.errors import InputError
from normlab.core.paths import is_library
from normlab.inspection.graph import TORCHSCRIPT, Node, Scope, role_of
from normlab.probe.internals import DispatchMode, tree_map_only, written_by
from normlab.probe.tensors import tensors_in

MOST_OPERATIONS = 150_000
_TOO_LONG = f"The forward pass has over {MOST_OPERATIONS:,} operations. Give shorter inputs."
_TORCH = str(Path(torch.__file__).parent)
_TORCH_MODELS = str(Path(_TORCH, "nn", "modules", "transformer.py"))
_INSPECTION = str(Path(__file__).parent)
_SHAPE_ONLY = ("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided", "zero")
# Fused operations that can hide a residual addition, written with `add` and `mul`.
_PLAIN: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x + y * -alpha,
    "rsub": lambda x, y, alpha=1: x * -alpha + y,
    "neg": lambda x: x * -1,
    "lerp": lambda x, y, weight: x * (1 - weight) + y * weight,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "addmm": lambda x, a, b, beta=1, alpha=1: x * beta + torch.mm(a, b) * alpha,
    "baddbmm": lambda x, a, b, beta=1, alpha=1: x * beta + torch.bmm(a, b) * alpha,
}
_LARGEST_SHADOW = 1 << 20  # entries


class TooLongError(InputError):
    """The forward pass has more operations than can be analysed."""


class _Binding(NamedTuple):
    tensor: Tensor  # held so that no other tensor is given its id
    node: Node
    writes_seen: int


class Tracer(DispatchMode):
    def __init__(
        self, model: nn.Module, on_node: Callable[[Node, Tensor], None] | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []
        self.unregistered: dict[str, Tensor] = {}
        self._model, self._on_node = model, on_node
        self._bindings: dict[int, _Binding] = {}
        self._last_in_storage: dict[int, _Binding] = {}
        self._writes: dict[int, list[Node]] = defaultdict(list)
        self._scopes: list[Scope] = []
        self.changes_state = False  # the pass writes to a weight or a buffer
        for name, tensor in model.named_parameters():
            self._constant(tensor).parameters = frozenset([name])
        for path, module in model.named_modules():
            own = {**dict(module.named_buffers(recurse=False)), **vars(module)}
            for name, value in own.items():
                if isinstance(value, Tensor) and id(value) not in self._bindings:
                    self._constant(value).buffer = f"{path}.{name}".lstrip(".")
        self._state = {_storage(binding.tensor) for binding in self._bindings.values()}

    def copy_input(self, tensor: Tensor, on_meta: bool) -> Tensor:
        """Copy an input, which the model may overwrite. On the meta device, ids keep values."""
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
        """Record each operation, with the module calls that it runs in."""

        def live(values: Any) -> list[Node]:
            known = (self._bindings.get(id(tensor)) for tensor in tensors_in(values, depth=3))
            return [binding.node for binding in known if binding and binding.node.live]

        def open_scope(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            self._scopes.append(Scope(path, type(module), live([args, kwargs]), []))

        def leave(_module: nn.Module, _args: Any, output: Any) -> None:
            if self._scopes:
                self._scopes.pop().outputs.extend(live(output))

        with contextlib.ExitStack() as hooks:
            for path, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = functools.partial(open_scope, path)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            with self:
                yield

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operation_name(func)
        written = written_by(func, args, kwargs)
        self.changes_state |= any(_storage(t) in self._state and not t.is_meta for t in written)
        if (opened := self._open_up(func, args, kwargs)) is not NotImplemented:
            return opened
        arguments, keywords = tree_map_only(Tensor, self.node_of, (tuple(args), kwargs))
        inputs = _data_inputs(name, arguments, keywords)
        if name == "local_scalar_dense" and args[0].is_meta and inputs[0].value is not None:
            return inputs[0].value.item()
        plain = None
        if any(n.live for n in inputs) and _hides_a_sum(name, arguments, keywords):
            with self:
                plain = _PLAIN[name](*args, **{k: v for k, v in kwargs.items() if k != "out"})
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
                    node.value = _shadow(node)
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
        keys = torch._C.DispatchKey.CPU, torch._C.DispatchKey.CompositeExplicitAutograd
        key = next(filter(func.has_kernel_for_dispatch_key, keys), None)
        on_cpu = all(tensor.is_cpu for tensor in tensors_in([args, kwargs]))
        is_bookkeeping = func.namespace in ("prim", "profiler")
        if key is None or not on_cpu or func._schema.is_mutable or is_bookkeeping:
            return NotImplemented
        first = len(self.nodes)
        with self:
            result = func._op_dk(key, *args, **kwargs)
        produced = [self.node_of(tensor) for tensor in tensors_in(result)]
        was_followed = all(node.live and node.index >= first for node in produced)
        return result if was_followed else NotImplemented

    def _constant(self, tensor: Tensor) -> Node:
        return self._derive("constant", tensor, [])

    def _derive(self, name: str, tensor: Tensor, inputs: list[Node], op: Any = None) -> Node:
        if len(self.nodes) >= MOST_OPERATIONS:
            raise TooLongError(_TOO_LONG)
        node = Node(len(self.nodes), name, tuple(tensor.shape), tensor.dtype, op, inputs=inputs)
        node.scopes, (node.source, node.own_line) = tuple(self._scopes), running_lines()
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
        if self._on_node:
            self._on_node(node, tensor)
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


def operation_name(func: Any) -> str:
    """An operation's name without its overload, the same whether or not it works in place."""
    return str(func.__name__.partition(".")[0].strip("_"))


def _data_inputs(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Node]:
    """The arguments whose values matter, as opposed to those that lend a shape or a place."""
    if name.endswith("_like") or name in _SHAPE_ONLY:
        return []
    used = arguments[1:] if name in ("copy", "fill") else arguments
    found: list[Node] = []
    tree_map_only(Node, found.append, (used, {k: v for k, v in keywords.items() if k != "out"}))
    return found


def _hides_a_sum(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    if name in ("addmm", "baddbmm"):
        return isinstance(arguments[0], Node) and arguments[0].live  # otherwise only a bias
    is_plain = name == "add" and len(arguments) == 2 and keywords.get("alpha", 1) == 1
    return name in _PLAIN and not is_plain


def _shadow(node: Node) -> Tensor | None:
    """Compute a small constant of a meta-device trace on the CPU, if its inputs are known.

    Masks and positions need no weights, and models often branch on them with `.item()`.
    """

    def actual(argument: Any) -> Any:
        if not isinstance(argument, Node):
            return argument
        if argument.value is None:  # it only lends its shape
            return torch.zeros(argument.shape, dtype=argument.dtype)
        return argument.value.clone()

    if node.size <= _LARGEST_SHADOW and all(each.value is not None for each in node.inputs):
        with contextlib.suppress(Exception):  # the value then stays unknown
            return node.run(actual)
    return None


def running_lines() -> tuple[str, str]:
    """The innermost line that is no machinery of torch's, and the innermost of the user's own."""
    frame: Any = sys._getframe(1)
    source, has_left_normlab = "", False
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_INSPECTION):
            if has_left_normlab and frame.f_code.co_name in ("run_model", "_made_by"):
                break  # further out is whoever called normlab
        elif frame.f_code.co_name == "_call_impl" and not source:
            is_script = isinstance(frame.f_locals.get("self"), torch.jit.ScriptModule)
            source = TORCHSCRIPT * is_script
        elif file == _TORCH_MODELS or not file.startswith(_TORCH):
            line = file.replace("\\", "/").rpartition("-packages/")[2] + f":{frame.f_lineno}"
            source = source or line
            if not is_library(file):
                return source, line
        has_left_normlab |= not file.startswith(_INSPECTION)
        frame = frame.f_back
    return source, ""


@contextlib.contextmanager
def noting_lines() -> Iterator[dict[nn.Module, str]]:
    """The user's line that makes each module, while a factory runs."""
    lines: dict[nn.Module, str] = {}

    def note(owner: nn.Module, _name: str, part: Any) -> None:
        if line := running_lines()[1]:
            lines.setdefault(part if isinstance(part, nn.Module) else owner, line)

    hooks = nn.modules.module
    with (
        hooks.register_module_module_registration_hook(note),
        hooks.register_module_parameter_registration_hook(note),
    ):
        yield lines


def definition_line(modules: dict[str, nn.Module], made_at: dict[nn.Module, str], path: str) -> str:
    """The user's line for a module's or a parameter's path, or for the nearest module above it."""
    while (module := modules.get(path)) not in made_at:
        if not path:
            return ""
        path, _, name = path.rpartition(".")
        if path in modules and (line := _assignment(type(modules[path]), name)):
            return line
    return made_at[module]


def _assignment(kind: type, name: str) -> str:
    for owner in kind.__mro__:
        code = getattr(vars(owner).get("__init__"), "__code__", None)
        if code is None or is_library(code.co_filename):
            continue
        with contextlib.suppress(OSError):  # typed at a prompt
            lines, first = inspect.getsourcelines(code)
            for number, text in enumerate(lines, start=first):
                if re.search(rf"self\.{re.escape(name)}\b", text):
                    return f"{code.co_filename}:{number}"
    return ""
