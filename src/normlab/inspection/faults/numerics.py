"""Faults in the numbers that a model gives, and in its backward pass."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from normlab.core.errors import describe_exception
from normlab.core.records import Issue
from normlab.core.text import count
from normlab.inspection.graph import Node, Role, upstream
from normlab.inspection.probe import Probe
from normlab.inspection.scales import chain

_MASKED = -5e3  # a logit under this has been ruled out on purpose
_FEWEST_CLASSES = 5  # a narrower output may as well be a regression's
_LEAST_EXCESS = 4.0  # nats over a uniform guess


def non_finite(probed: Probe) -> Iterator[Issue]:
    if probed.non_finite_output:
        yield _forward_origin(probed.non_finite_output)
    elif (culprit := probed.backward.culprit) and not probed.backward.error:
        yield Issue(
            "non-finite",
            f"The output is finite, but the gradient is not. That first arises going back through "
            f"`{culprit.name}` in {culprit.place}.",
            "Keep its input away from where its slope is infinite, as with sqrt(x + 1e-6). A "
            "torch.where or a mask after it does not help: mask its input.",
        )


def _forward_origin(output: Node) -> Issue:
    spoilt = upstream([output], lambda node: [n for n in node.inputs if not _is_finite(n)])
    # A mask's infinities are meant. Any others have overflowed, or come from a division by zero.
    first = next((node for node in spoilt if _has_nan(node) or _overflows(node)), output)
    what = "NaN" if _has_nan(first) else "infinity"
    if not first.inputs:
        holder = min(first.parameters, default=first.buffer) or "an input"
        reader = next((node for node in spoilt if first in node.inputs), output)
        return Issue(
            "non-finite",
            f"The output is not finite: {holder} already holds {what} when {reader} reads it.",
            "Initialize it (torch.empty leaves any bits), or clean the data.",
        )
    if "softmax" in first.name or (what == "NaN" and not all(map(_is_finite, first.inputs))):
        remedy = (
            "Leave each row of a mask one open place, as triu(1) does, and apply it with "
            "masked_fill: 0 times infinity is NaN too."
        )
    elif first.dtype == torch.float16:
        remedy = "float16 ends at 65,504. Compute this step in float32, or use bfloat16."
    else:
        remedy = "Look for a zero divisor, a log or root of 0 or less, or an exp without a bound."
    return Issue(
        "non-finite",
        f"The output is not finite. {what[0].upper()}{what[1:]} first arises from `{first.name}` "
        f"in {first.place}.",
        remedy,
    )


def _size(node: Node) -> float:
    if node.live or node.value is None or not node.size or not node.dtype.is_floating_point:
        return node.rms or 0.0
    return float(node.value.detach().abs().max())


def _is_finite(node: Node) -> bool:
    return math.isfinite(_size(node))


def _has_nan(node: Node) -> bool:
    return math.isnan(_size(node))


def _overflows(node: Node) -> bool:
    is_filled = node.role is Role.MOVE and node.name != "to_copy"
    return node.live and not is_filled and all(map(_is_finite, node.inputs))


def backward_fails(probed: Probe) -> Iterator[Issue]:
    error, culprit = probed.backward.error, probed.backward.culprit
    if error and "inplace" in str(error) and culprit:
        writer = probed.backward.overwriter
        yield Issue(
            "backward-fails",
            f"The backward pass raises: `{culprit.name}` in {culprit.place} needs a tensor that "
            f"{writer or 'a later step'} has overwritten in place.",
            "Make a new tensor there: x = x + y for x += y, inplace=False, or a clone() first.",
        )
    elif error and "second time" in str(error) and culprit:
        yield Issue(
            "backward-fails",
            "The second step's backward pass raises: the model keeps a result with its graph, and "
            f"uses it again in the next step ({culprit.line}).",
            "Keep its detach(), or compute it afresh in each forward pass.",
        )
    elif error:
        where = f" at `{culprit.name}` in {culprit.place}" if culprit else ""
        message = f"The backward pass raises{where}. {describe_exception(error)}."
        yield Issue("backward-fails", message, "Give that step a backward pass that works.")
    elif probed.prediction and not probed.has_gradient:
        behind = upstream([probed.prediction], lambda node: node.inputs)
        # A model that runs wholly under no_grad is meant for inference.
        if any(node.live and node.has_gradient for node in behind):
            cut = (n for n in behind[::-1] if n.name == "detach" or not n.grad_mode)
            yield Issue(
                "backward-fails",
                "The output carries no gradient, so loss.backward() will raise. It is cut at "
                f"{next(cut, probed.prediction).line}.",
                "Remove the detach(), .data, no_grad or torch.tensor(...) on the way to it.",
            )


def unregistered_weights(probed: Probe) -> Iterator[Issue]:
    if readers := [node for node in probed.unregistered.values() if node]:
        size = sum(weight.numel() for weight in probed.unregistered)
        yield Issue(
            "unregistered-weights",
            f"The model uses {count(len(readers), 'trainable tensor')} ({count(size, 'weight')}) "
            "that model.parameters() does not list, so nothing will train or save them. The first "
            f"is used at {min(readers, key=lambda node: node.index).line}.",
            "Make layers in __init__, and keep them in an nn.ModuleList or nn.ModuleDict. Put any "
            "scaling or .to(...) inside nn.Parameter(...), not after it.",
        )


def output_is_softmax(probed: Probe, nodes: Sequence[Node]) -> Iterator[Issue]:
    remedy = "Cross-entropy takes its own softmax, so give it the logits."
    for loss in (node for node in nodes if node.name == "log_softmax"):
        if (origin := chain(loss.sources[0])[-1][0]).name.endswith("softmax") and (
            origin.name != "log_softmax"
        ):
            message = f"The softmax at {origin.line} goes into another, at {loss.line}."
            yield Issue("output-is-softmax", message, remedy)
            return
    if (output := probed.prediction) is None or not output.live:
        return
    origin = chain(output)[-1][0]
    if origin.name == "softmax" if output.value is None else _are_probabilities(output.value):
        yield Issue(
            "output-is-softmax",
            f"The model returns probabilities ({origin.line}). This is a fault only if its loss "
            "expects logits, as cross_entropy does: then the loss can hardly fall.",
            f"{remedy} If your loss takes probabilities, `inspect --allow output-is-softmax` "
            "accepts them.",
        )


def _are_probabilities(output: Tensor) -> bool:
    """A sum of 1 could be chance in a row or two, were the tolerance any wider."""
    tolerance = 4 * torch.finfo(output.dtype).eps + 1e-5
    sums = (output.double().sum(axis) for axis in range(output.ndim) if output.shape[axis] > 1)
    return bool(output.min() >= 0) and any((each - 1).abs().max() < tolerance for each in sums)


def logits_too_large(probed: Probe, nodes: Sequence[Node]) -> Iterator[Issue]:
    """Only for fresh weights. A trained model is right to be sure."""
    output = probed.prediction
    if output is None or output.value is None or probed.non_finite_output:
        return
    if any(node.norm and node.norm.label in ("BatchNorm", "RunningNorm") for node in nodes):
        return  # fresh running statistics normalize nothing, unlike those of a training batch
    classes, head = output.shape[-1], chain(output)[-1][0]
    tables = {node.inputs[0].shape[0] for node in nodes if node.name == "embedding"}
    is_classifier = len(output.shape) == 2 and classes >= _FEWEST_CLASSES
    is_sure = probed.has_named_logits or (classes in tables and head.is_weighted_layer)
    if classes < 2 or not (is_sure or (is_classifier and head.is_weighted_layer)):
        return
    logits = output.value.double()
    losses = -logits.log_softmax(-1)[logits > _MASKED]
    loss, uniform = float(losses.mean()), math.log(classes)
    if loss > uniform + max(uniform, _LEAST_EXCESS):
        yield Issue(
            "logits-too-large",
            f"With fresh weights, the logits from {head.place} give a cross-entropy of {loss:.3g} "
            f"on random labels, where a uniform guess gives {uniform:.3g}. Training must first "
            "undo that." + " This is a fault only if they are logits." * (not is_sure),
            "Start the output layer with a standard deviation of 0.02. If it is tied to an "
            "nn.Embedding, whose default is 1, do so for that.",
        )
