"""Symbols that stand in for tensors, so that running a rule records its equation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "@": 2, "**": 3}
_LARGEST = 150  # symbols in an expression; a longer one is no formula to read
_PROPERTIES = ("shape", "ndim", "dtype", "device", "T", "mT", "data", "requires_grad", "training")


def _operator(sign: str, *, reflected: bool = False) -> Callable[[Symbol, Any], Symbol]:
    def apply(self: Symbol, other: Any) -> Symbol:
        is_identity = sign == "*" or (sign == "/" and not reflected)
        if is_identity and isinstance(other, int | float) and other == 1:
            return self
        return call(sign, other, self) if reflected else call(sign, self, other)

    return apply


@dataclass(frozen=True, eq=False)
class Symbol:
    """A name, or an operator or function applied to other symbols."""

    name: str
    inputs: tuple[Symbol, ...] = ()
    size: int = 1

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __matmul__, __rmatmul__ = _operator("@"), _operator("@", reflected=True)
    __pow__ = _operator("**")
    __hash__ = object.__hash__
    __iter__ = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Symbol):
            raise TypeError("a symbol has no value to compare")
        return self is other

    def __call__(self, *arguments: Any, **options: Any) -> Symbol:
        """A layer of the placement's own."""
        return call(str(self), *arguments, **options)

    def __getitem__(self, index: Any) -> Symbol:
        if self.inputs or not isinstance(index, int | str):
            raise TypeError("only a placement's own lists can be indexed")
        return Symbol(f"{self}[{index}]")

    def __neg__(self) -> Symbol:
        return call("*", -1, self)

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value to branch on")

    def __getattr__(self, method: str) -> Callable[..., Symbol]:
        """Any tensor method, such as `gate.sigmoid()`."""
        if method.startswith("_") or method.endswith("_") or method in _PROPERTIES:
            raise AttributeError(method)
        return partial(call, method, self)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Symbol:
        """Any torch function, such as `torch.tanh(gate)`."""
        return call(function.__name__, *args, **(kwargs or {}))

    def __str__(self) -> str:
        if self.name == "[]":
            return f"[{', '.join(map(str, self.inputs))}]"
        if self.name.endswith("="):
            return f"{self.name}{self.inputs[0]}"
        if self.name not in _PRECEDENCE:
            arguments = ", ".join(map(str, self.inputs))
            return f"{self.name}({arguments})" if arguments else self.name
        left, right = self.inputs
        level = _PRECEDENCE[self.name]
        right_level = level if self.name in "+*" else level + 1
        return f"{left._bracketed(level)} {self.name} {right._bracketed(right_level)}"

    def _bracketed(self, level: int) -> str:
        return f"({self})" if _PRECEDENCE.get(self.name, level) < level else str(self)


X = Symbol("x")
LAYERS = ("Attention", "MLP", "F")


def call(name: str, /, *arguments: Any, **options: Any) -> Symbol:
    inputs = (*map(_as_symbol, arguments), *(call(f"{key}=", v) for key, v in options.items()))
    if (size := 1 + sum(each.size for each in inputs)) > _LARGEST:
        raise OverflowError("the formula is too long")
    return Symbol(name, inputs, size)


def _as_symbol(value: Any) -> Symbol:
    if isinstance(value, Symbol):
        return value
    if isinstance(value, list | tuple):
        return call("[]", *value)
    if callable(value) or getattr(value, "shape", None):
        raise TypeError("this has no place in a formula")
    return Symbol(f"{value:.3g}" if isinstance(value, float) else str(value))


def walk(symbol: Symbol) -> Iterator[Symbol]:
    """The symbol and everything that it is computed from."""
    yield symbol
    for source in symbol.inputs:
        yield from walk(source)
