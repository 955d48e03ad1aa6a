"""A placement's formula and diagram, from running its rule on symbols in place of tensors.

Where the symbols fail, the rule's source stands in.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import inspect
import itertools
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from normlab.core.wiring import Operation, Residual, Wiring
from normlab.model.placements.holdings import attributes, is_layer_or_tensor, leaves, overrides
from normlab.model.placements.rules import Placement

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


_ATTENTION, _MLP, _F = (partial(call, name) for name in LAYERS)
_NORM = partial(call, "Norm")
_STREAM_NAMES, _SHARED_NAMES = "xyzabc", "hijk"


def formula(rule: type[Placement], number: int, depth: int) -> str:
    try:
        return "\n".join(_equations(rule, number, depth))
    except Exception:  # whether the rule itself is at fault shows once it runs on tensors
        return source(rule)


def source(rule: type[Placement]) -> str:
    """The methods that the stream passes through, without their comments and annotations."""
    methods = [m for m in ("enter", "block", "sublayer", "leave") if overrides(rule, m)]
    try:
        texts = [textwrap.dedent(inspect.getsource(getattr(rule, name))) for name in methods]
        tree = ast.parse("\n".join(texts))
    except (OSError, TypeError, SyntaxError):
        return "(its source cannot be read)"
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
            node.body = node.body[bool(ast.get_docstring(node)) :] or node.body
    return ast.unparse(tree).replace("\n\n", "\n")


def wirings(title: str, rule: type[Placement], depth: int) -> list[Wiring]:
    """One wiring for each run of like blocks; only the first and last if there are many."""
    numbers = range(1, depth + 1)
    runs = [list(run) for _, run in itertools.groupby(numbers, lambda n: formula(rule, n, depth))]
    shown = runs if len(runs) <= 3 else [runs[0], runs[-1]]
    return [_wiring(title, rule, run, depth) for run in shown]


def _wiring(title: str, rule: type[Placement], numbers: list[int], depth: int) -> Wiring:
    first, last = numbers[0], numbers[-1]
    blocks = f"block {first}" if first == last else f"blocks {first} to {last}"
    text = formula(rule, first, depth)
    if not overrides(rule, "enter") and text != source(rule):
        with contextlib.suppress(_NotResidualError, OverflowError):
            stream = _on_symbols(rule, first, depth).block(X, _ATTENTION, _MLP, _NORM)
            before, residuals = _find_residuals(stream)
            return Wiring(title, blocks, text, residuals, before)
    return Wiring(title, blocks, text, ())


def _on_symbols(rule: type[Placement], number: int, depth: int) -> Placement:
    """A placement with a symbol for each thing that `setup`, which needs torch, would set."""
    placement = rule(number, depth, {name: Symbol(name) for name in rule.learns})
    setups = [vars(kind)["setup"] for kind in rule.__mro__ if "setup" in vars(kind)]
    steps = (step for setup in setups for step in dis.get_instructions(setup))
    names = [step.argval for step in steps if step.opname == "STORE_ATTR"]
    for name, value in attributes(placement).items():
        names += [name] * any(map(is_layer_or_tensor, leaves(value).values()))
    vars(placement).update({name: Symbol(name) for name in names})
    return placement


def _equations(rule: type[Placement], number: int, depth: int) -> list[str]:
    def fresh() -> Placement:
        return _on_symbols(rule, number, depth)

    entered = fresh().enter(X)
    is_several = isinstance(entered, tuple | list)
    streams = [X, *(Symbol(_STREAM_NAMES[n]) for n in range(1, len(entered) if is_several else 1))]
    state: Any = type(entered)(streams) if is_several else X

    def lines(result: Any) -> list[str]:
        shared, texts = _with_shared_parts(result if is_several else [result])
        named = (f"{old}' = {new}" for old, new in zip(streams, texts, strict=True))
        return [*shared, *(named if is_several else texts)]

    def one_sublayer(index: int) -> list[str]:
        placement = fresh()
        placement.sublayer_index = index
        return lines(placement.sublayer(state, _F, _NORM))

    if overrides(rule, "block"):
        equations = lines(fresh().block(state, _ATTENTION, _MLP, _NORM))
    else:
        # Weights that differ only in the sublayer's index share a letter, as in a paper.
        first, second = ([line.replace(f"[{n}]", "") for line in one_sublayer(n)] for n in (0, 1))
        equations = (
            first if first == second else lines(fresh().block(state, _ATTENTION, _MLP, _NORM))
        )
    if overrides(rule, "enter"):
        start = ", ".join(_with_shared_parts(entered if is_several else [entered])[1])
        equations.insert(0, f"start: {', '.join(map(str, streams))} = {start}")
    if overrides(rule, "leave"):
        equations.append(f"output: {_with_shared_parts([fresh().leave(state, _NORM)])[1][0]}")
    if rule.qkv_norm:
        equations.append("Attention normalizes Q, K and V")
    return equations


def _with_shared_parts(results: Sequence[Any]) -> tuple[list[str], list[str]]:
    """A line for each part that holds a sublayer and is used twice, and the results by those."""
    if not all(isinstance(result, Symbol) for result in results):
        raise TypeError("the rule's result is no symbol")
    distinct = dict.fromkeys(symbol for result in results for symbol in walk(result))
    uses = Counter(source for symbol in distinct for source in symbol.inputs)
    lines: list[str] = []
    renamed: dict[Symbol, Symbol] = {}

    def rewritten(symbol: Symbol) -> Symbol:
        if symbol not in renamed:
            renamed[symbol] = Symbol(symbol.name, tuple(map(rewritten, symbol.inputs)))
            if uses[symbol] > 1 and any(each.name in LAYERS for each in walk(renamed[symbol])):
                lines.append(f"{_SHARED_NAMES[len(lines)]} = {renamed[symbol]}")
                renamed[symbol] = Symbol(_SHARED_NAMES[len(lines) - 1])
        return renamed[symbol]

    return lines, [str(rewritten(result)) for result in results]


class _NotResidualError(Exception):
    """The rule is not a residual stream with branches, so only its formula can be shown."""


def _find_residuals(stream: Symbol) -> tuple[tuple[Operation, ...], tuple[Residual, ...]]:
    """Follow the residual stream back from a block's output to its input."""
    residuals: list[Residual] = []
    while True:
        join, after = _follow(stream, until=lambda symbol: symbol is X or symbol.name == "+")
        if join is X:
            return after, tuple(residuals)
        terms = [join.inputs[1], join.inputs[0]]
        while (found := _split_sum(terms)) is None:
            if terms[-1].name != "+":
                raise _NotResidualError
            terms += reversed(terms.pop().inputs)
        stream, skip, side = found
        residuals.insert(0, Residual(side, skip, after))


def _split_sum(
    terms: list[Symbol],
) -> tuple[Symbol, tuple[Operation, ...], tuple[Operation, ...]] | None:
    """Find the fork, skip and branch of a sum whose terms all lead back to one point."""
    shared = set.intersection(*(set(walk(term)) for term in terms))
    try:
        fork, _ = _follow(terms[-1], until=shared.__contains__)
        paths = [_follow(term, until=lambda symbol: symbol is fork)[1] for term in terms]
    except _NotResidualError:
        return None
    sides = [path for path in reversed(paths) if any(s.kind == "layer" for s in path)]
    skips = [path for path in paths if path not in sides]
    if len(skips) != 1 or len({len(side) for side in sides}) != 1:
        return None
    side_by_side = tuple(
        Operation(operations[0].kind, " + ".join(dict.fromkeys(s.label for s in operations)))
        for operations in zip(*sides, strict=True)
    )
    return fork, skips[0], side_by_side


def _follow(
    symbol: Symbol, until: Callable[[Symbol], bool]
) -> tuple[Symbol, tuple[Operation, ...]]:
    """Walk back along an unbranched chain, collecting its operations in forward order."""
    operations: list[Operation] = []
    while not until(symbol):
        carriers = [source for source in symbol.inputs if X in set(walk(source))]
        if len(carriers) != 1:
            raise _NotResidualError
        operations.insert(0, _operation(symbol, carriers[0]))
        symbol = carriers[0]
    return symbol, tuple(operations)


def _operation(symbol: Symbol, carrier: Symbol) -> Operation:
    if symbol.name == "Norm":
        return Operation("norm", "Norm")
    if symbol.name in LAYERS:
        return Operation("layer", symbol.name)
    if symbol.name == "*" or (symbol.name == "/" and symbol.inputs[0] is carrier):
        factor = next(source for source in symbol.inputs if source is not carrier)
        return Operation("scale", f"{'×' if symbol.name == '*' else '÷'} {factor}")
    return Operation("other", symbol.name)
