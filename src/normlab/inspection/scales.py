"""Steps that leave a value recognisable: moves, biases, and factors such as 0.22 or a gate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from normlab.inspection.graph import SIMPLE, Node, Role

_GATES = ("sigmoid", "softmax", "tanh", "hardsigmoid")


@dataclass(frozen=True)
class Scale:
    """A number times some named factors. `value` is the whole product, if it is one number."""

    number: float = 1.0
    names: tuple[str, ...] = ()
    value: float | None = 1.0
    detached: bool = False
    parameters: frozenset[str] = frozenset()
    is_repeated: bool = False  # one value is added more than once

    def __mul__(self, other: "Scale") -> "Scale":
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
