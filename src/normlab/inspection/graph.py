"""A forward pass as a graph of values, and the part that each operation plays in it.

Some steps leave a value recognisable: moves, biases, and factors such as 0.22 or a gate. `chain`
follows those back.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from normlab.inspection.records import NormKind

_GATES = ("sigmoid", "softmax", "tanh", "hardsigmoid")


class Role(enum.Enum):
    SOURCE = enum.auto()  # a float input, an embedding lookup or a constant
    MOVE = enum.auto()  # reshapes, copies, selects or masks values, and computes none
    POINTWISE = enum.auto()
    REDUCTION = enum.auto()
    LAYER = enum.auto()  # mixes features or positions
    NORM = enum.auto()
    OPAQUE = enum.auto()  # anything else: it might hide a norm or a sum


SIMPLE = (Role.MOVE, Role.POINTWISE)
PASSABLE = (*SIMPLE, Role.REDUCTION)  # by a search for the next norm or layer


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


TORCHSCRIPT = "TorchScript"  # in place of a source line
BROKEN = "there is a broken norm at"
MATRIX_PRODUCTS = _names("mm addmm bmm baddbmm mv addmv dot grouped_mm scaled_mm int_mm trilinear")
_MOVES = _names(
    "alias as_strided cat clamp clamp_max clamp_min clone col2im constant_pad_nd copy flip gather "
    "im2col index index_add index_copy index_fill index_put index_select lift_fresh masked_fill "
    "masked_scatter masked_select nan_to_num native_dropout pixel_shuffle pixel_unshuffle repeat "
    "repeat_interleave roll scatter scatter_add scatter_reduce select_scatter slice_scatter "
    "squeeze stack t to_copy transpose tril triu unsafe_index unsafe_split unsafe_view "
    "unsqueeze where"
)
_POINTWISE = _names(
    "celu complex elu gelu glu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward mish "
    "prelu_kernel relu silu softplus threshold"
)
_REDUCTIONS = _names(
    "amax amin linalg_vector_norm log_softmax logsumexp max mean median min nansum norm prod "
    "safe_softmax softmax sort std std_mean sum topk var var_mean"
)
_MIXER_PARTS = ("attention", "convolution", "cumsum", "fft", "pool", "rnn", "upsample")


@dataclass(frozen=True, eq=False)
class Scope:
    """One call of a module, with the values that went in and came out."""

    path: str
    kind: type
    inputs: list[Node]
    outputs: list[Node]


@dataclass(frozen=True)
class Norm:
    kind: NormKind
    label: str
    entry: Node
    group: Tensor | None  # the entries of its input that one statistic covers
    parameters: frozenset[str] = frozenset()


@dataclass(eq=False, repr=False)
class Node:
    """One tensor, as one operation left it. A change in place makes a new node."""

    index: int
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    op: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()  # with a node in place of each tensor
    keywords: dict[str, Any] = field(default_factory=dict)
    output: int | None = None  # which of the operation's results it is
    inputs: list[Node] = field(default_factory=list)
    scopes: tuple[Scope, ...] = ()  # outermost first
    source: str = ""
    own_line: str = ""  # the nearest line of the user's own code
    storage: int = 0
    is_in_place: bool = False
    sequence: int = 0  # autograd's number for the step of the backward pass that undoes it

    # A live value carries the model's input onward. All others are constants to the analysis.
    live: bool = False
    from_input: bool = False  # token ids, masks and what is made from them
    from_stream: bool = False  # decided by live values, such as an expert's index
    foreign: bool = False  # made outside of torch, where the trace cannot follow
    parameters: frozenset[str] = frozenset()  # that a constant is made from
    buffer: str = ""
    value: Tensor | None = None  # of a constant, unless it is on the meta device
    rms: float | None = None
    has_gradient: bool = False  # when it was used
    grad_mode: bool = True  # when it was made

    # The graph of live values, in which each norm is one step. Set by `link`.
    role: Role = Role.SOURCE
    norm: Norm | None = None
    flaw: str = ""  # of something that is meant as a norm
    users: list[Node] = field(default_factory=list)
    ancestry: int = 0  # a bit for itself and for each node that it comes from
    bit: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def module(self) -> str:
        return self.scopes[-1].path if self.scopes else ""

    @property
    def live_inputs(self) -> list[Node]:
        return list(dict.fromkeys(node for node in self.inputs if node.live))

    @property
    def sources(self) -> list[Node]:
        return [self.norm.entry] if self.norm else self.live_inputs

    @property
    def weights(self) -> frozenset[str]:
        """The parameters that enter the live graph here."""
        if self.norm:
            return self.norm.parameters
        return frozenset().union(*(node.parameters for node in self.inputs if not node.live))

    @property
    def is_weighted_layer(self) -> bool:
        return self.role is Role.LAYER and bool(self.weights)

    def run(self, actual: Callable[[Any], Any]) -> Tensor:
        """Run the operation again on a CPU, with `actual` giving the value of each argument."""
        assert self.op
        given = tree_map(actual, (self.arguments, self.keywords))
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), given)
        result = self.op(*args, **kwargs)
        return cast(Tensor, result if self.output is None else result[self.output])

    def comes_from(self, other: Node) -> bool:
        return self is not other and bool(self.ancestry & other.bit)

    @property
    def line(self) -> str:
        return self.own_line or self.source or "torch's own code"

    @property
    def place(self) -> str:
        return f"{self.module} ({self.line})" if self.module else self.line

    @property
    def obstacle(self) -> str:
        """Why the analysis stops at an opaque node."""
        return f"{BROKEN} {self.line}" if self.flaw else f"{self} cannot be seen through"

    def __str__(self) -> str:
        return f"`{self.name}` at {self.line}"


def role_of(node: Node) -> Role:
    if not node.live_inputs:
        return Role.SOURCE
    tags = getattr(node.op, "tags", ())
    if node.op is not None and getattr(node.op, "namespace", "") != "aten":
        is_grouped_product = node.name == "grouped_mm_fallback"  # transformers' experts
        return Role.LAYER if is_grouped_product else Role.OPAQUE
    if node.name in _MOVES or getattr(node.op, "is_view", False) or node.name.endswith("pad1d"):
        return Role.MOVE
    if node.name in _POINTWISE or torch.Tag.pointwise in tags:
        return Role.POINTWISE
    if node.name in _REDUCTIONS:
        return Role.REDUCTION
    if node.name in MATRIX_PRODUCTS or any(part in node.name for part in _MIXER_PARTS):
        return Role.LAYER
    return Role.OPAQUE


def upstream(ends: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """`ends` and every node that repeating `step` reaches from them, in the order computed."""
    seen = set(ends)
    waiting = list(seen)
    while waiting:
        for node in step(waiting.pop()):
            if node not in seen:
                seen.add(node)
                waiting.append(node)
    return sorted(seen, key=lambda node: node.index)


def link(outputs: Iterable[Node]) -> list[Node]:
    """The live nodes that the outputs need, each told of its users and its ancestry."""
    needed = upstream(outputs, lambda node: node.sources if node.norm else node.inputs)
    nodes = [node for node in needed if node.live]
    for position, node in enumerate(nodes):
        node.users = []
        node.ancestry = node.bit = 1 << position
        for source in node.sources:
            source.users.append(node)
            node.ancestry |= source.ancestry
    return nodes


def between(fork: Node, ends: Iterable[Node]) -> list[Node]:
    """The nodes on any path from `fork`, which is left out, to `ends`."""
    return upstream(ends, lambda node: [each for each in node.sources if each.comes_from(fork)])


def weights_of(nodes: Iterable[Node]) -> frozenset[str]:
    return frozenset().union(*(node.weights for node in nodes))


def has_layer(nodes: Iterable[Node]) -> bool:
    return any(node.role in (Role.LAYER, Role.OPAQUE) for node in nodes)


class Piece:
    """The function that `nodes` compute from `entry`, in float32. It needs no real weights."""

    def __init__(self, entry: Node, nodes: Sequence[Node]) -> None:
        self.entry, self.nodes = entry, nodes
        self._constants: dict[Node, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, x: Tensor) -> Tensor:
        values = {self.entry: x}

        def actual(argument: Any) -> Any:
            if isinstance(argument, Node):
                known = values[argument] if argument in values else self._constant(argument)
                # The operation may write in place, or view a layout that it no longer has.
                return known.clone(memory_format=torch.contiguous_format)
            if isinstance(argument, torch.dtype) and argument.is_floating_point:
                return torch.float32
            return argument

        for node in self.nodes:
            if node.op is None:
                values[node] = values[node.live_inputs[-1]].reshape(node.shape)
            else:
                values[node] = node.run(actual)
        return values[self.nodes[-1]] if self.nodes else x

    def signature(self) -> Hashable:
        """Equal for pieces that are written alike, such as the same norm in every block."""
        places = {node: place for place, node in enumerate([self.entry, *self.nodes])}

        def describe(argument: Any) -> Any:
            if isinstance(argument, Node):
                return places.get(argument, (argument.shape, bool(argument.parameters)))
            return argument

        steps = [
            (node.name, node.output, tree_map(describe, (node.arguments, node.keywords)))
            for node in self.nodes
        ]
        return repr((self.entry.shape, steps))

    def _constant(self, node: Node) -> Tensor:
        """Gains are drawn afresh, because a gain that starts at zero would hide its norm."""
        if node not in self._constants:
            dtype = torch.float32 if node.dtype.is_floating_point else node.dtype
            value = None if node.value is None else node.value.detach().to("cpu", dtype)
            is_nonzero_scalar = value is not None and value.numel() == 1 and bool(value != 0)
            if node.parameters and not is_nonzero_scalar and dtype.is_floating_point:
                value = 0.5 + torch.rand(node.shape, generator=self._generator)
            self._constants[node] = torch.ones(node.shape, dtype=dtype) if value is None else value
        return self._constants[node]


@dataclass(frozen=True)
class Scale:
    """A number times some named factors. `value` is the whole product, if it is one number."""

    number: float = 1.0
    names: tuple[str, ...] = ()
    value: float | None = 1.0
    detached: bool = False
    parameters: frozenset[str] = frozenset()
    is_repeated: bool = False  # one value is added more than once

    def __mul__(self, other: Scale) -> Scale:
        return Scale(
            self.number * other.number,
            self.names + other.names,
            None if self.value is None or other.value is None else self.value * other.value,
            self.detached or other.detached,
            self.parameters | other.parameters,
            self.is_repeated or other.is_repeated,
        )

    def text(self, anonymous: bool = False) -> str:
        """The factor as a formula writes it, which is empty for a factor of one."""
        number = f"{self.number:.3g}"
        names = ["learned"] if anonymous and self.names else self.names
        return " * ".join([*([number] if number != "1" else []), *names])


def total(scales: Sequence[Scale]) -> Scale:
    """The scale of a value that a sum takes in several times."""
    if len(scales) == 1:
        return scales[0]
    values = [scale.value for scale in scales if scale.value is not None]
    value = sum(values) if len(values) == len(scales) else None
    detached = all(scale.detached for scale in scales)
    if not any(scale.names for scale in scales):
        return Scale(sum(each.number for each in scales), (), value, detached, is_repeated=True)
    text = " + ".join(scale.text() or "1" for scale in scales).replace("+ -1 * ", "- ")
    return Scale(1.0, (f"({text})",), value, detached)


def step_back(node: Node) -> tuple[Node, Scale] | None:
    """The value that `node` merely moves, shifts or scales, and by what factor."""
    sources = node.sources
    if node.role is Role.MOVE and len(sources) == 1:
        copied_without_gradient = (
            sources[0].has_gradient
            and not (node.has_gradient or node.grad_mode)
            and all(user.grad_mode for user in node.users)
        )
        cut = node.name == "detach" or copied_without_gradient
        return sources[0], Scale(detached=cut)
    if node.role is not Role.POINTWISE or node.name not in ("add", "mul", "div"):
        return None
    first, second = node.arguments[:2]
    if node.name == "add":
        kept = Scale(2.0, (), 2.0, is_repeated=True) if first is second else Scale()
        return (sources[0], kept) if len(sources) == 1 else None
    orders = [(first, second)] if node.name == "div" else [(first, second), (second, first)]
    for carried, factor in orders:
        if isinstance(carried, Node) and carried.live and (scale := _factor(factor, carried)):
            return carried, scale if node.name == "mul" else _inverse(scale)
    return None


def chain(node: Node) -> list[tuple[Node, Scale]]:
    """`node` and each value behind it that it is a scaled copy of, nearest first."""
    steps = [(node, Scale())]
    while step := step_back(steps[-1][0]):
        steps.append((step[0], steps[-1][1] * step[1]))
    return steps


def unscaled(node: Node) -> Node:
    """The earliest value that `node` is a moved or scaled copy of."""
    return chain(node)[-1][0]


def is_nonlinear(node: Node) -> bool:
    return node.role is Role.POINTWISE and node.name != "add" and not step_back(node)


def _factor(factor: Node | float, carried: Node) -> Scale | None:
    if not isinstance(factor, Node):
        return Scale(float(factor), (), float(factor)) if isinstance(factor, int | float) else None
    if factor.live:
        if factor.size == carried.size and (not _is_gate(factor) or _is_gate(carried)):
            return None
        # x * sigmoid(x) is an activation, not a gated x.
        if factor.size > carried.size or _is_pointwise_in(factor, carried):
            return None
        is_computed = factor.ancestry != factor.bit and factor.name != "unsqueeze"
        return Scale(1.0, ("gate",) if is_computed else (), None)
    value = _uniform_value(factor)
    if factor.parameters:
        name = _own_name(min(factor.parameters))
        return Scale(1.0, (name,), value, parameters=factor.parameters)
    if factor.from_input or factor.from_stream or (value is None and not factor.buffer):
        return Scale()  # a padding or dropout mask
    if value is None:
        return Scale(1.0, (factor.buffer.rpartition(".")[2],), None)
    return Scale(value, (), value)


def _own_name(path: str) -> str:
    """An entry of an nn.ParameterList is named by its number, which would read as a factor."""
    *owners, name = path.split(".")
    return f"{''.join(owners[-1:]) or 'weights'}[{name}]" if name.isdigit() else name


def _inverse(scale: Scale) -> Scale:
    value = 1 / scale.value if scale.value else None
    number = 1 / scale.number if scale.number else math.inf
    names = tuple(f"(1 / {name})" for name in scale.names)
    return Scale(number, names, value, parameters=scale.parameters)


def _uniform_value(constant: Node) -> float | None:
    if constant.value is None or not constant.size or constant.value.is_complex():
        return None
    low, high = float(constant.value.detach().min()), float(constant.value.detach().max())
    return low if low == high else None


def _is_gate(node: Node) -> bool:
    while node.name not in _GATES and node.role in SIMPLE and len(node.sources) == 1:
        node = node.sources[0]
    return node.name in _GATES


def _is_pointwise_in(node: Node, origin: Node) -> bool:
    """Whether `node` is computed from `origin` with no layer between them."""
    return node is origin or (
        node.comes_from(origin)
        and node.role in SIMPLE
        and any(_is_pointwise_in(source, origin) for source in node.sources)
    )
