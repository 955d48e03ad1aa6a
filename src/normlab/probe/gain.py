"""The gain: how much better the predictions fit their own labels than another example's.

A model that ignores its input gains nothing, whatever its loss, so the gain needs no baseline.
The predictions and the labels are found in the loss's own graph, before its backward pass.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from normlab.probe.courier import Numbers
from normlab.probe.internals import saved_tensor, saved_value

_MOST_NODES, _DEEPEST = 48, 8  # of the graph, under the loss
_MOST_LABELS, _MOST_EXAMPLES = 2048, 64
_LOWEST_SCALE, _LOWEST_FIXED_SCALE = 128, 1024  # under these, a factor is no gradient scaler's
_COSTS: dict[str, Callable[..., Tensor]] = {
    "MseLossBackward0": functional.mse_loss,
    "SmoothL1LossBackward0": functional.smooth_l1_loss,
    "HuberLossBackward0": functional.huber_loss,
    "BinaryCrossEntropyBackward0": functional.binary_cross_entropy,
    "BinaryCrossEntropyWithLogitsBackward0": functional.binary_cross_entropy_with_logits,
}


class Tally(NamedTuple):
    """Sums over the rows of one backward pass."""

    gain: float
    fit: float
    pairs: int
    labels: int | None
    lowest: float  # label
    highest: float


@dataclass
class LossGraph:
    """What is taken from one loss. The tensors are small, and stay on its device."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    task: str = ""
    ignored: int = -100  # the class that does not count
    labels: Tensor | None = None  # classes, as (examples, positions)
    is_fixed_factor: bool = False  # the loss was multiplied by a Python number

    def scale(self, numbers: Numbers, was_scaled: bool) -> float | None:
        """A gradient scaler's factor. Every scaler starts high, and keeps to powers of two."""
        factor = float(numbers.get("factor", math.nan))
        lowest = 1 if was_scaled else _LOWEST_FIXED_SCALE if self.is_fixed_factor else _LOWEST_SCALE
        return factor if factor >= lowest and math.frexp(factor)[0] == 0.5 else None

    def tally(self, numbers: Numbers) -> Tally | None:
        if "costs" in numbers:
            own, other, lowest, highest = numbers["costs"].tolist()
            return Tally(other - own, own, int(lowest != highest), None, lowest, highest)
        if "logs" not in numbers:
            return None
        labels, logs = numbers["labels"], numbers["logs"]
        counts = labels != self.ignored
        own, other = logs[counts.all(-1)].T  # a padded row's predictions mean nothing
        classes = labels[..., 0][counts[..., 0]]
        counted = int(numbers["counted"]) if "counted" in numbers else len(classes)
        has_enough = len(labels) > 3 and len(classes)  # to tell that a batch holds one class
        lowest, highest = (classes.min(), classes.max()) if has_enough else (0, 1)
        with np.errstate(invalid="ignore"):
            gain = float(own.sum() - np.maximum(other, -100).sum())  # a masked class is -inf
        return Tally(gain, float(-own.sum()), len(own), counted, lowest, highest)

    def copied(self, tokens: list[Tensor], ahead: int) -> Tensor | None:
        """The largest share of the labels that stand in any input, `ahead` of their position."""
        if self.labels is None:
            return None
        shares = []
        for ids in (each[:, ahead:] for each in tokens if each.device == self.labels.device):
            if len(ids) == len(self.labels) and abs(ids.shape[1] - self.labels.shape[1]) < 3:
                labels = self.labels[:, : ids.shape[1]]
                counts = labels != self.ignored
                matches = (ids[:, : labels.shape[1]] == labels) & counts
                shares.append(matches.sum() / counts.sum().clamp(min=8))
        return torch.stack(shares).max() if shares else None


@dataclass
class RowLayout:
    """What is known of a run's batches, since a loss's rows do not tell whose they are."""

    examples: int | None = None
    is_time_first: bool = False
    last_labels: Tensor | None = None  # of a batch of one, to pair with the next


def read_loss(loss: Tensor, layout: RowLayout) -> LossGraph:
    found = LossGraph({"loss": loss.detach().clone()})
    nodes = list(_nodes_under(loss))
    # A sharded scaler casts its product back.
    top = next((node for node in nodes[:2] if _name(node) != "ToCopyBackward0"), None)
    if _name(top) == "MulBackward0" and top.next_functions[1][0] is None:  # type: ignore[union-attr]
        factor = saved_tensor(top, "other")
        if factor is not None and factor.numel() == 1:
            found.tensors["factor"] = factor.reshape(()).clone()
            found.is_fixed_factor = factor.dtype != torch.float32
    with torch.no_grad():
        if classes := [node for node in nodes if _name(node).startswith("NllLoss")]:
            _read_classes(found, classes[0], layout)
        elif regressions := [node for node in nodes if _name(node) in _COSTS]:
            node = regressions[0]
            predictions, targets = saved_tensor(node, "self"), saved_tensor(node, "target")
            _read_costs(found, _name(node), predictions, targets, _COSTS[_name(node)])
        elif soft := [node for node in nodes if _is_soft_cross_entropy(node)]:
            first, second = (source for source, _ in soft[0].next_functions)
            logs = saved_tensor(first or second, "result")
            targets = saved_tensor(soft[0], "other" if first else "self")
            _read_costs(found, "SoftLabels", logs, targets, lambda p, y: -(p * y).mean(), True)
    return found


def _read_classes(found: LossGraph, node: Any, layout: RowLayout) -> None:
    logs, labels = saved_tensor(node, "self"), saved_tensor(node, "target")
    if logs is None or labels is None or logs.ndim < 2 or not labels.numel():
        return
    if logs.ndim > 2:  # the classes come before the positions
        logs, labels = logs.flatten(2).mT, labels.flatten(1)
    else:
        rows = _unflattened(node, len(labels))
        logs, labels = logs.view(*rows, -1), labels.reshape(rows)
    # Time may come first, and the packed tokens of one example come as rows.
    may_be_swapped = len(labels) != layout.examples or layout.is_time_first
    if may_be_swapped and labels.shape[1] == layout.examples:
        logs, labels = logs.transpose(0, 1), labels.T
    found.task, found.labels = f"{logs.shape[2]} classes", labels
    found.ignored = (saved_value(node, "ignore_index") + 2**63) % 2**64 - 2**63  # saved unsigned
    if labels.numel() > _MOST_LABELS or len(labels) == 1:
        found.tensors["counted"] = (labels != found.ignored).sum()
    # Rows are paired at one position, or labels that depend on it alone would give a gain.
    if len(labels) > 1:
        others = _others(labels)
    else:
        last, layout.last_labels = layout.last_labels, labels.clone()
        if last is None or last.device != labels.device:
            last = torch.full_like(labels, found.ignored)
        labels, others = labels[:, : last.shape[1]], last[:, : labels.shape[1]]
    pairs = torch.stack([labels, others], dim=-1)
    if labels.numel() > _MOST_LABELS:
        stride = math.ceil(labels[:_MOST_EXAMPLES].numel() / _MOST_LABELS)
        logs, pairs = logs[:_MOST_EXAMPLES, ::stride], pairs[:_MOST_EXAMPLES, ::stride]
    found.tensors["labels"] = pairs
    found.tensors["logs"] = logs.gather(2, pairs.long().clamp(0, logs.shape[2] - 1))


def _read_costs(
    found: LossGraph,
    kind: str,
    predictions: Tensor | None,
    targets: Tensor | None,
    cost: Callable[[Tensor, Tensor], Tensor],
    needs_every_column: bool = False,
) -> None:
    if predictions is None or targets is None or predictions.shape != targets.shape:
        return
    found.task = kind.removesuffix("Backward0")
    if not targets.ndim or len(targets) < 2 or not targets.numel():
        return
    predictions, targets = (t[:_MOST_EXAMPLES] for t in (predictions, targets))
    stride = 1 if needs_every_column else targets.numel() // (8 * _MOST_LABELS) | 1
    predictions, targets = (t.reshape(len(t), -1)[:, ::stride] for t in (predictions, targets))
    predictions, targets = predictions.float(), targets.float()
    costs = [cost(predictions, targets), cost(predictions, _others(targets))]
    found.tensors["costs"] = torch.stack([*costs, *targets.aminmax()])


def _others(labels: Tensor) -> Tensor:
    """Another example's labels for each. Neighbours may share a class, and halves be copies."""
    return labels.roll(max(1, len(labels) // 3), 0)


def _unflattened(node: Any, rows: int) -> tuple[int, int]:
    """The examples and the positions that a loss's rows had before they were flattened."""
    for _ in range(_DEEPEST):
        node = node.next_functions[0][0]
        if not _name(node).startswith(("LogSoftmax", "ToCopy", "Clone", "View", "Unsafe", "Res")):
            break
        shape = list(saved_value(node, "self_sym_sizes") or ())
        if len(shape) > 2 and math.prod(shape[:-1]) == rows:
            return shape[0], rows // shape[0]
    return rows, 1


def _is_soft_cross_entropy(node: Any) -> bool:
    """True for log-probabilities times constants, as with mixup and distillation."""
    if _name(node) != "MulBackward0":
        return False
    return {_name(source) for source, _ in node.next_functions} == {"LogSoftmaxBackward0", ""}


def _nodes_under(loss: Tensor) -> Iterator[Any]:
    """The nodes of a loss, nearest first. What lies under a loss function is the model's."""
    waiting, seen = deque([(loss.grad_fn, 0)]), set[Any]()
    while waiting and len(seen) < _MOST_NODES:
        node, depth = waiting.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            name = _name(node)
            if depth < _DEEPEST and name not in _COSTS and not name.startswith(("Nll", "LogSoft")):
                waiting.extend((source, depth + 1) for source, _ in node.next_functions)


def _name(node: Any) -> str:
    return "" if node is None else type(node).__name__
