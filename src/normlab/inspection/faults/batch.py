"""Does one example's output depend on another example, or on its row in the batch?"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from normlab.core.records import Issue
from normlab.inspection.faults.reruns import Changes, Reruns, changed

TIME_FIRST = (
    "The model takes (time, batch) inputs: it mixes along their first axis, and not their second. "
    "If your data has its batch first, set batch_first=True."
)


@dataclass(frozen=True)
class _Mixing:
    is_by_row: bool
    before: Changes
    after: Changes


def batch_findings(
    reruns: Reruns, is_random: bool, is_made_up: bool, notes: list[str]
) -> Iterator[Issue]:
    main = next((tensor for tensor in reruns.inputs if tensor.ndim >= 2), None)
    if main is None or not (mixing := _mixing(reruns, main, 0, is_random)):
        return
    is_time_first = not _mixing(reruns, main, 1, is_random, when_unknown=mixing)
    # A trial batch is seldom longer than its sequences. Made-up floats suit either order.
    if is_time_first and (len(main) > main.shape[1] or (is_made_up and main.is_floating_point())):
        notes.append(TIME_FIRST)
        return
    rows = max(2, len(main))
    if mixing.is_by_row and not is_time_first:
        where = reruns.first_place(mixing.before, mixing.after, lambda _, t: _rows_differ(t, rows))
        yield Issue(
            "mixes-batch",
            f"One example gives different outputs in different rows of a batch.{where}",
            "Look for something indexed by the batch, such as positions sliced with x.size(0).",
        )
        return
    where = reruns.first_place(
        mixing.before, mixing.after, lambda a, b: int((~changed(a, b)).sum()) < a.numel() / rows / 2
    )
    yield Issue(
        "mixes-batch",
        f"An example's output changes when only the other rows of the batch do.{where}",
        "The model takes (time, batch) inputs, which is a fault unless your data is so too. Set "
        "batch_first=True, or inspect it on inputs that are longer than their batch is large."
        if is_time_first
        else "Set batch_first=True on torch's layers, take no statistic or softmax over axis 0, "
        "and swap axes with transpose, never with view or reshape.",
    )


def _mixing(
    reruns: Reruns, main: Tensor, axis: int, is_random: bool, when_unknown: _Mixing | None = None
) -> _Mixing | None:
    """Fill the batch with copies of one example: each must give what that example gave before."""
    rows = main.shape[axis]
    if rows == 1 and axis:
        return None
    axes = {n: _batch_axis(t, axis, rows) for n, t in enumerate(reruns.inputs)}
    batched = {n: own for n, own in axes.items() if own is not None}
    # A list, or a tensor with several rows for each example, cannot be copied along with the rest.
    others = (t for n, t in enumerate(reruns.inputs) if n not in batched and not _is_mask(t))
    has_loose_rows = reruns.have_lists or any(
        t.ndim and len(t) > 1 and len(t) % rows == 0 for t in others
    )
    before = _with_second_row(reruns, batched, main) if rows == 1 else {}
    rows, original = max(2, rows), reruns.output(before)
    for kept in (rows - 1, 0):
        inputs = {n: before.get(n, reruns.inputs[n]) for n in batched}
        after = {
            n: t.narrow(batched[n], kept, 1).expand_as(t).contiguous() for n, t in inputs.items()
        }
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


def _with_second_row(reruns: Reruns, batched: Mapping[int, int], main: Tensor) -> Changes:
    inputs = {number: reruns.inputs[number] for number in batched}
    return {n: torch.cat([t, t.flip(-1) if t is main else t]) for n, t in inputs.items()}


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
    """In whatever layout, identical rows give each value once for each row."""
    if result.numel() % rows:
        return False
    groups = result.flatten().float().nan_to_num(0, 0, 0).sort().values.view(-1, rows)
    within, between = groups[:, -1] - groups[:, 0], groups[1:, 0] - groups[:-1, -1]
    return bool(within.median() > 0.2 * between.median()) if len(between) else False
