"""Runs a model again on changed inputs, to find leaks between examples and through masks."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from normlab.inspection.faults.confirming import Suspect
from normlab.inspection.graph import PASSABLE, Node, Role, upstream
from normlab.inspection.layers import is_attention
from normlab.inspection.passes import ForwardError, Trace, as_arguments, prediction_in, run_model
from normlab.inspection.tracing import operation_name, running_lines
from normlab.probe.aside import borrowed
from normlab.probe.internals import DispatchMode
from normlab.probe.tensors import tensors_in

OtherInputs = Mapping[int, Tensor]  # by the tensor's number among the inputs
_TIME_FIRST = (
    "The model takes (time, batch) inputs: it mixes along their first axis, and not their second. "
    "If your data has its batch first, set batch_first=True."
)
_BY_ROW = "Look for something indexed by the batch, such as positions sliced with x.size(0)."
_ACROSS_ROWS = (
    "Set batch_first=True on torch's layers, take no statistic or softmax over axis 0, and swap "
    "axes with transpose, never with view or reshape."
)
_SHORTEST = 3  # tokens


class Reruns:
    """Runs a model on changed inputs, and finds the operation at which a change first spreads."""

    def __init__(self, model: nn.Module, inputs: Any, model_line: str) -> None:
        self._model, self._model_line = model, model_line
        args, kwargs = as_arguments(inputs)
        self._leaves, self._layout = tree_flatten((args, kwargs))
        self._places = [n for n, leaf in enumerate(self._leaves) if isinstance(leaf, Tensor)]
        self.inputs: list[Tensor] = [self._leaves[place].detach() for place in self._places]
        # Tensors inside the user's own classes cannot be changed.
        self.are_complete = len(self.inputs) == len([*tensors_in(self._leaves)])
        self.have_lists = any(isinstance(a, list | dict) for a in (*args, *kwargs.values()))
        self._unchanged: Tensor | None = None

    def output(self, changes: OtherInputs, tape: "_Tape | None" = None) -> Tensor | None:
        """The model's prediction on the changed inputs, or None if it refuses them."""
        if not changes and not tape and self._unchanged is not None:
            return self._unchanged
        leaves = list(self._leaves)
        for number, place in enumerate(self._places):
            leaves[place] = changes.get(number, self.inputs[number]).clone()
        with (
            borrowed(self._model) as lent,
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
            contextlib.suppress(ForwardError),
            tape or contextlib.nullcontext(),
        ):
            output = prediction_in(run_model(lent, *tree_unflatten(leaves, self._layout)))
            self._unchanged = self._unchanged if changes else output
            return output
        return None

    def first_place(
        self, before: OtherInputs, after: OtherInputs, is_wrong: Callable[[Tensor, Tensor], bool]
    ) -> str:
        """The first operation whose two results differ, and in a wrong way."""
        tapes = _Tape(), _Tape()
        for changes, tape in zip((before, after), tapes, strict=True):
            self.output(changes, tape)
        for (name, lines, old), (*_, new) in zip(*(tape.results for tape in tapes), strict=False):
            if old.shape == new.shape and changed(old, new).any() and is_wrong(old, new):
                line = lines[1] or self._model_line or lines[0]
                return f" It starts with `{name}` at {line}."
        return f" The model is made at {self._model_line}." * bool(self._model_line)


def changed(old: Tensor, new: Tensor) -> Tensor:
    """Where two results differ by more than their rounding can explain."""
    tolerance = torch.finfo(old.dtype).eps ** 0.5 / 2
    old, new = old.float(), new.float()
    ordinary = old[old.abs() < 5e3]  # not a mask's filling
    scale = float(ordinary.square().mean().sqrt()) if ordinary.numel() else 0.0
    return ~torch.isclose(old, new, tolerance, tolerance * scale, equal_nan=True)


class _Tape(DispatchMode):
    """Keeps the result of each operation, with its name and its lines."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.results: list[tuple[str, tuple[str, str], Tensor]] = []

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not getattr(func, "is_view", False) and (first := prediction_in(result)) is not None:
            name = operation_name(func)
            name = "attention" if "attention" in name else name
            self.results.append((name, running_lines(), first.clone()))
        return result


class _Mixing(NamedTuple):
    is_by_row: bool
    before: OtherInputs
    after: OtherInputs


def find_leaks(
    reruns: Reruns, trace: Trace, nodes: Sequence[Node], made_up: bool, notes: list[str]
) -> Iterator[Suspect]:
    if trace.changes_state or not reruns.are_complete or trace.prediction is None:
        notes.append(
            "Leaks between examples and through masks were not looked for. That needs plain "
            "tensors as inputs, more than a loss as output, and a model that keeps no state."
        )
    elif not trace.non_finite_output:
        yield from _mixes_batch(reruns, trace, made_up, notes)
        yield from _mask_leaks(reruns, nodes, trace.inputs)


def _mixes_batch(
    reruns: Reruns, trace: Trace, made_up: bool, notes: list[str]
) -> Iterator[Suspect]:
    """Does one example's output depend on another example, or on its row in the batch?"""
    tags = (getattr(node.op, "tags", ()) for node in trace.nodes if "attention" not in node.name)
    is_random = any(torch.Tag.nondeterministic_seeded in each for each in tags)
    main = next((tensor for tensor in reruns.inputs if tensor.ndim >= 2), None)
    if (
        main is None
        or _holds_nodes(main, trace)
        or not (mixing := _mixing(reruns, main, 0, is_random))
    ):
        return
    is_time_first = not _mixing(reruns, main, 1, is_random, when_unknown=mixing)
    # A trial batch is seldom longer than its sequences. Made-up floats suit either order.
    if is_time_first and (len(main) > main.shape[1] or (made_up and main.is_floating_point())):
        notes.append(_TIME_FIRST)
        return
    rows, is_by_row = max(2, len(main)), mixing.is_by_row and not is_time_first

    def is_wrong(old: Tensor, new: Tensor) -> bool:
        is_spread = int((~changed(old, new)).sum()) < old.numel() / rows / 2
        return _rows_differ(new, rows) if is_by_row else is_spread

    cause = "its row in the batch" if is_by_row else "the other rows of the batch"
    where = reruns.first_place(mixing.before, mixing.after, is_wrong)
    remedy = _BY_ROW if is_by_row else _ACROSS_ROWS
    if is_time_first:
        remedy = f"{_TIME_FIRST} If not, give inputs that are longer than their batch is large."
    yield Suspect(
        "mixes-batch",
        f"An example's output depends on {cause}.{where}",
        remedy,
        lambda _: _differs_alone(reruns, main, mixing),
    )


def _holds_nodes(main: Tensor, trace: Trace) -> bool:
    """Whether another input says which rows are added into which, as a graph's edges do."""
    sums = (node for node in trace.nodes if node.name in ("index_add", "scatter_add"))
    return any(
        node.live and node.shape[0] == len(main) and main.is_floating_point()
        for node in sums
        if any(each.from_input and not each.dtype.is_floating_point for each in node.inputs)
    )


def _differs_alone(reruns: Reruns, main: Tensor, mixing: _Mixing) -> str:
    """The second experiment. An example can run alone, unlike a node of a graph or a channel."""
    rows = max(2, len(main))
    whole = {**dict(enumerate(reruns.inputs)), **mixing.before}
    axes = {n: axis for n, t in whole.items() if (axis := _batch_axis(t, 0, rows)) is not None}
    together = reruns.output(mixing.before)
    for row in (rows - 1, 0):
        alone = reruns.output({n: whole[n].narrow(axis, row, 1) for n, axis in axes.items()})
        if together is None or alone is None or alone.numel() * rows != together.numel():
            return (
                "one row does not run by itself, so the first axis may hold something other "
                "than examples, such as the nodes of a graph"
            )
        if all(
            changed(p[row].flatten(), alone.flatten()).any() for p in _by_example(together, rows)
        ):
            return ""
    return "run by itself, an example gives what it gives in the batch"


def _mixing(
    reruns: Reruns, main: Tensor, axis: int, is_random: bool, when_unknown: _Mixing | None = None
) -> _Mixing | None:
    """Fill the batch with copies of one example: each must give what that example gave before."""
    rows = main.shape[axis]
    if rows == 1 and axis:
        return None
    axes = {n: _batch_axis(t, axis, rows) for n, t in enumerate(reruns.inputs)}
    batched = {n: own for n, own in axes.items() if own is not None}
    # A list, or a tensor that has its examples in another layout, cannot be copied with the rest.
    others = (t for n, t in enumerate(reruns.inputs) if n not in batched and not _is_mask(t))
    is_loose = (
        t.ndim and ((len(t) > 1 and len(t) % rows == 0) or rows in t.shape[1:2]) for t in others
    )
    has_loose_rows = reruns.have_lists or any(is_loose)
    inputs = {n: reruns.inputs[n] for n in batched}
    if rows == 1:  # a second row is made from the first
        inputs = {n: torch.cat([t, t.flip(-1) if t is main else t]) for n, t in inputs.items()}
    before = inputs if rows == 1 else {}
    rows, original = max(2, rows), reruns.output(before)
    for kept in (rows - 1, 0):
        copies = {n: t.narrow(batched[n], kept, 1).expand_as(t) for n, t in inputs.items()}
        after = {n: t.contiguous() for n, t in copies.items()}
        output = reruns.output(after)
        if original is None or output is None or output.shape != original.shape:
            return when_unknown
        layouts = [*zip(_by_example(original, rows), _by_example(output, rows), strict=True)]
        if not layouts:
            return when_unknown
        unmoved = [new for old, new in layouts if not changed(old[kept], new[kept]).any()]
        is_alike = any(not changed(new[kept].expand_as(new), new).any() for new in unmoved)
        if not unmoved or not (is_alike or is_random or has_loose_rows):
            return _Mixing(bool(unmoved), before, after)
    return None


def _is_mask(tensor: Tensor) -> bool:
    is_square = tensor.ndim == 2 and len(tensor) == tensor.shape[1]
    return is_square and (tensor.dtype == torch.bool or len(tensor.unique()) <= 2)


def _batch_axis(tensor: Tensor, axis: int, rows: int) -> int | None:
    """Beside time-first inputs, a padding mask still has its batch first."""
    if _is_mask(tensor) and tensor[0, -1] != tensor[-1, 0] and tensor[0, 0] == tensor[-1, -1]:
        return None  # causal, and shared by all rows
    fitting = [own for own in (axis, 0) if own < tensor.ndim and tensor.shape[own] == rows]
    return next(iter(fitting), None)


def _by_example(output: Tensor, rows: int) -> Iterator[Tensor]:
    """Each way in which the output might hold a part for each example, with those parts first."""
    for axis in range(min(3, output.ndim)):
        moved = output.movedim(axis, 0)
        if len(moved) == rows:
            yield moved
        elif len(moved) % rows == 0 and (axis == 0 or rows not in output.shape):
            yield moved.unflatten(0, (rows, -1))
            yield moved.unflatten(0, (-1, rows)).movedim(1, 0)
    if output.shape == (rows, rows):  # similarities between the examples, as in CLIP
        yield output.diagonal()


def _rows_differ(result: Tensor, rows: int) -> bool:
    """True unless each value occurs once for each row, as identical rows give in any layout."""
    if result.numel() % rows:
        return False
    groups = result.flatten().float().nan_to_num(0, 0, 0).sort().values.view(-1, rows)
    within, between = groups[:, -1] - groups[:, 0], groups[1:, 0] - groups[:-1, -1]
    return bool(within.median() > 0.2 * between.median()) if len(between) else False


def _mask_leaks(reruns: Reruns, nodes: Sequence[Node], inputs: Sequence[Node]) -> Iterator[Suspect]:
    """Do later tokens reach earlier outputs, in a model whose attention has a causal mask?"""
    masked, length = next(_causal_steps(nodes), (None, 0))
    original = reruns.output({}) if masked else None
    if masked is None or original is None:
        return
    # An encoder's input may be as long, but the first masked attention does not read it.
    behind = upstream([masked], lambda node: node.live_inputs)
    lookups = [n.inputs[1] for n in behind if n.role is Role.SOURCE and len(n.inputs) > 1]
    read = {*behind, *upstream(lookups, lambda node: node.inputs)}
    fitting = [n for n, node in enumerate(inputs) if node in read and length in node.shape]
    if not fitting:
        return
    given, cut, leaks = reruns.inputs[fitting[0]], length - length // 2, []
    for axis in (axis for axis in (1, 0, 2) if axis < given.ndim and given.shape[axis] == length):
        after = {fitting[0]: _with_other_ending(given, axis, cut)}
        output = reruns.output(after)
        if output is None or output.shape != original.shape:
            return
        if not _reaches_back(original, output, length, cut):
            return
        leaks.append(after)
        leaks_along = axis
    if leaks:
        where = reruns.first_place({}, leaks[0], lambda a, b: _reaches_back(a, b, length, cut))
        yield Suspect(
            "mask-leaks",
            f"Attention has a causal mask ({masked.line}), and yet earlier outputs change when "
            f"only later tokens do.{where}",
            "Put minus infinity above the diagonal of the scores, before a softmax over the last "
            "axis, in every block. Pad convolutions on the left, and normalize each token alone.",
            lambda _: _last_token_reaches_back(reruns, fitting[0], leaks_along, length),
        )


def _last_token_reaches_back(reruns: Reruns, number: int, axis: int, length: int) -> str:
    """The second experiment: a single token, further on, and another change to it."""
    given = reruns.inputs[number]
    for place in (length - 1, length - 2):
        other = given.clone()
        token = other.narrow(axis, place, 1)
        ids = torch.where(token == given.min(), given.max(), given.min())
        token.copy_(2 * token.flip(-1) - 1 if given.is_floating_point() else ids)
        before, after = reruns.output({}), reruns.output({number: other})
        if before is not None and after is not None and _reaches_back(before, after, length, place):
            return ""
    return "a change to one of the last tokens alone reaches no earlier output"


def _causal_steps(nodes: Sequence[Node]) -> Iterator[tuple[Node, int]]:
    """Each operation that brings a triangular mask into attention, and the mask's length."""
    for attention in filter(is_attention, nodes):
        if "attention" in attention.name:
            is_causal = any(a is True for a in (*attention.arguments, *attention.keywords.values()))
            if is_causal and attention.inputs[0].shape[-2] >= _SHORTEST:
                yield attention, attention.inputs[0].shape[-2]
            steps = [attention]
        else:
            steps = upstream([attention], lambda n: [u for u in n.users if u.role in PASSABLE])
        for step in steps:
            masks = (each.value for each in step.inputs if each.value is not None)
            yield from ((step, mask.shape[-1]) for mask in masks if _is_triangular(mask))


def _is_triangular(mask: Tensor) -> bool:
    """True for a causal mask either way up, since one fault is a mask that hides the past."""
    if mask.ndim < 2 or not _SHORTEST <= mask.shape[-1] == mask.shape[-2]:
        return False
    first = mask.detach()[(0,) * (mask.ndim - 2)].float()
    for square in (first, first.T):
        hidden = square[torch.ones_like(square, dtype=torch.bool).triu(1)]
        is_mask = hidden.max() < -1e3 or len(square.unique()) == 2
        is_even = hidden.max() < -1e3 or hidden.min() == hidden.max()
        if is_mask and is_even and ((square[1, 0] - hidden[0]).abs() > 0.5):
            return bool(hidden.max() >= -1e3 or square[1, 0] > -1e3)
    return False


def _with_other_ending(tokens: Tensor, axis: int, cut: int) -> Tensor:
    """The tokens with others after the cut. Ids come from the batch, so that they are valid."""
    ending = tokens.narrow(axis, cut, tokens.shape[axis] - cut)
    if tokens.is_floating_point():
        other = 1 - ending.flip(-1)
    else:
        other = torch.where(ending == tokens.max(), tokens.min(), tokens.max())
    return torch.cat([tokens.narrow(axis, 0, cut), other], dim=axis)


def _reaches_back(old: Tensor, new: Tensor, length: int, cut: int) -> bool:
    """Whether something changed that is before the cut on every axis that might be time."""
    moved = changed(old, new)
    if length not in moved.shape and moved.ndim == 2 and len(moved) % length == 0:
        layouts = [moved.unflatten(0, sizes) for sizes in ((-1, length), (length, -1))]
    else:
        layouts = [moved] if length in moved.shape else []
    earlier = (m[tuple(slice(cut if n == length else n) for n in m.shape)] for m in layouts)
    return bool(layouts) and all(bool(each.any()) for each in earlier)
