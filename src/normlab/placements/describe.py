"""Runs a rule on symbols to get its formula, its diagram and the number of its norms."""

import itertools
from collections.abc import Callable
from functools import partial

from normlab.placements.rules import Placement
from normlab.placements.symbols import Symbol, call, walk
from normlab.placements.wiring import Operation, Residual, Wiring

_X = Symbol("x")
_LAYERS = ("Attention", "MLP", "F")


class _NotResidualError(Exception):
    """The rule is not a residual stream with branches, so only its formula can be shown."""


def count_norms(rule: type[Placement], number: int, depth: int) -> int:
    stream = _trace_block(_on_symbols(rule, number, depth))
    return len({symbol for symbol in walk(stream) if symbol.name == "Norm"})


def formula(rule: type[Placement], number: int, depth: int) -> str:
    placement = _on_symbols(rule, number, depth)
    if rule.block is not Placement.block:
        return str(_trace_block(placement))
    return str(placement.sublayer(_X, partial(call, "F"), partial(call, "Norm")))


def wirings(title: str, rule: type[Placement], depth: int) -> list[Wiring]:
    """One wiring for each run of like blocks; only the first and last if there are many."""
    numbers = range(1, depth + 1)
    runs = [list(run) for _, run in itertools.groupby(numbers, lambda n: formula(rule, n, depth))]
    shown = runs if len(runs) <= 3 else [runs[0], runs[-1]]
    return [_wiring(title, rule, run, depth) for run in shown]


def _on_symbols(rule: type[Placement], number: int, depth: int) -> Placement:
    return rule(number, depth, {name: Symbol(name) for name in rule.learns})


def _trace_block(placement: Placement) -> Symbol:
    layer: Callable[[str], Callable[[Symbol], Symbol]] = partial(partial, call)
    stream = placement.block(_X, layer("Attention"), layer("MLP"), layer("Norm"))
    if not isinstance(stream, Symbol):
        raise TypeError(f"the rule must return the new stream, not {stream!r}")
    return stream


def _wiring(title: str, rule: type[Placement], numbers: list[int], depth: int) -> Wiring:
    first, last = numbers[0], numbers[-1]
    blocks = f"block {first}" if first == last else f"blocks {first} to {last}"
    try:
        before, residuals = _residuals(_trace_block(_on_symbols(rule, first, depth)))
    except _NotResidualError:
        before, residuals = (), ()
    return Wiring(title, blocks, formula(rule, first, depth), residuals, before)


def _residuals(stream: Symbol) -> tuple[tuple[Operation, ...], tuple[Residual, ...]]:
    """Follow the residual stream back from a block's output to its input."""
    residuals: list[Residual] = []
    while True:
        join, after = _follow(stream, until=lambda symbol: symbol is _X or symbol.name == "+")
        if join is _X:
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
        carriers = [source for source in symbol.inputs if _X in set(walk(source))]
        if len(carriers) != 1:
            raise _NotResidualError
        operations.insert(0, _operation(symbol, carriers[0]))
        symbol = carriers[0]
    return symbol, tuple(operations)


def _operation(symbol: Symbol, carrier: Symbol) -> Operation:
    if symbol.name == "Norm":
        return Operation("norm", "Norm")
    if symbol.name in _LAYERS:
        return Operation("layer", symbol.name)
    if symbol.name == "*" or (symbol.name == "/" and symbol.inputs[0] is carrier):
        factor = next(source for source in symbol.inputs if source is not carrier)
        return Operation("scale", f"{'×' if symbol.name == '*' else '÷'} {factor}")
    return Operation("other", symbol.name)
