"""Reads a block's equation as one residual stream with branches, for its diagram."""

from collections.abc import Callable

from normlab.core.wiring import Operation, Residual
from normlab.model.placements.symbols import LAYERS, Symbol, X, walk


class NotResidualError(Exception):
    """The rule is not a residual stream with branches, so only its formula can be shown."""


def find_residuals(stream: Symbol) -> tuple[tuple[Operation, ...], tuple[Residual, ...]]:
    """Follow the residual stream back from a block's output to its input."""
    residuals: list[Residual] = []
    while True:
        join, after = _follow(stream, until=lambda symbol: symbol is X or symbol.name == "+")
        if join is X:
            return after, tuple(residuals)
        terms = [join.inputs[1], join.inputs[0]]
        while (found := _split_sum(terms)) is None:
            if terms[-1].name != "+":
                raise NotResidualError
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
    except NotResidualError:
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
            raise NotResidualError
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
