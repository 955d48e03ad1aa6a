"""Faults in the numbers that a model gives, in its backward pass, and inside its norms."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from normlab.core.errors import describe_exception
from normlab.core.text import count
from normlab.inspection.faults.confirming import Experiments, Suspect
from normlab.inspection.graph import Node, Piece, Role, chain, unscaled, upstream
from normlab.inspection.joins import Join
from normlab.inspection.layers import growth, piece_ending_at, with_centring
from normlab.inspection.passes import Trace
from normlab.inspection.stacks import Stack

_MASKED = -5e3  # a logit under this has been ruled out on purpose
_FEWEST_CLASSES = 5  # a narrower output may as well be a regression's
_LEAST_EXCESS = 4.0  # nats over a uniform guess
_FUSED = ("layer_norm", "group_norm", "rms_norm")
_SPREADS = ("var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm")
_NEAR_ZERO = 0.1
_ONE_FEATURE = "takes its statistics over a single number, so its output has lost its input"
_NOT_NORMALIZING = "takes statistics, and does not normalize"
_REMEDIES = {
    _ONE_FEATURE: "Project the input to a wider stream first, or drop this norm.",
    _NOT_NORMALIZING: "It should be (x - mean) / sqrt(var + eps), or x / sqrt(mean(x * x) + eps), "
    "with an eps near 1e-5.",
}


def non_finite(trace: Trace) -> Iterator[Suspect]:
    if trace.non_finite_output:
        yield _forward_origin(trace.non_finite_output)
    elif (culprit := trace.backward.culprit) and not trace.backward.error:
        yield Suspect(
            "non-finite",
            f"The output is finite, but the gradient is not. That first arises going back through "
            f"`{culprit.name}` in {culprit.place}.",
            "Keep its input away from where its slope is infinite, as with sqrt(x + 1e-6). A "
            "torch.where or a mask after it does not help: mask its input.",
            Experiments.is_not_finite,
        )


def _forward_origin(output: Node) -> Suspect:
    spoilt = upstream([output], lambda node: [n for n in node.inputs if not _is_finite(n)])
    # A mask's infinities are meant. Any others have overflowed, or come from a division by zero.
    first = next((node for node in spoilt if _has_nan(node) or _overflows(node)), output)
    what = "NaN" if _has_nan(first) else "infinity"
    if not first.inputs:
        holder = min(first.parameters, default=first.buffer) or "an input"
        reader = next((node for node in spoilt if first in node.inputs), output)
        return Suspect(
            "non-finite",
            f"The output is not finite: {holder} already holds {what} when {reader} reads it.",
            "Initialize it (torch.empty leaves any bits), or clean the data.",
            Experiments.is_not_finite,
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
    message = f"The output is not finite: {what} first arises from `{first.name}` in {first.place}."
    return Suspect("non-finite", message, remedy, Experiments.is_not_finite)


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


def backward_fails(trace: Trace) -> Iterator[Suspect]:
    error, culprit = trace.backward.error, trace.backward.culprit
    if error:
        where = f" at `{culprit.name}` in {culprit.place}" if culprit else ""
        cause, remedy = describe_exception(error), "Give that step a backward pass that works."
        if "inplace" in str(error):
            writer = trace.backward.overwriter or "a later step"
            cause = f"It needs a tensor that {writer} has overwritten in place"
            remedy = "Make a new tensor there: x = x + y for x += y, inplace=False, or a clone()."
        elif "second time" in str(error):
            cause = "The model keeps a result with its graph, and uses it again in the next step"
            remedy = "Keep its detach(), or compute it afresh in each forward pass."
        yield Suspect(
            "backward-fails",
            f"The backward pass raises{where}. {cause}.",
            remedy,
            Experiments.backward_raises,
        )
    elif trace.prediction and not trace.has_gradient:
        behind = upstream([trace.prediction], lambda node: node.inputs)
        # A model that runs wholly under no_grad is meant for inference.
        if any(node.live and node.has_gradient for node in behind):
            cut = (n for n in behind[::-1] if n.name == "detach" or not n.grad_mode)
            yield Suspect(
                "backward-fails",
                "The output carries no gradient, so loss.backward() will raise. It is cut at "
                f"{next(cut, trace.prediction).line}.",
                "Remove the detach(), .data, no_grad or torch.tensor(...) on the way to it.",
                Experiments.output_has_no_gradient,
            )


def unregistered_weights(trace: Trace) -> Iterator[Suspect]:
    if readers := [node for node in trace.unregistered.values() if node]:
        size = sum(weight.numel() for weight in trace.unregistered)
        yield Suspect(
            "unregistered-weights",
            f"The model uses {count(len(readers), 'trainable tensor')} ({count(size, 'weight')}) "
            "that model.parameters() does not list, so nothing will train or save them. The first "
            f"is used at {min(readers, key=lambda node: node.index).line}.",
            "Make layers in __init__, and keep them in an nn.ModuleList or nn.ModuleDict. Put any "
            "scaling or .to(...) inside nn.Parameter(...), not after it.",
            Experiments.has_other_weights,
        )


def output_is_softmax(trace: Trace, nodes: Sequence[Node]) -> Iterator[Suspect]:
    remedy = "Cross-entropy takes its own softmax, so give it the logits."
    for loss in (node for node in nodes if node.name == "log_softmax"):
        origin = unscaled(loss.sources[0])
        if origin.name.endswith("softmax") and origin.name != "log_softmax":
            message = f"The softmax at {origin.line} goes into another, at {loss.line}."
            yield Suspect(
                "output-is-softmax",
                message,
                remedy,
                partial(Experiments.gives_probabilities, node=origin, test=_are_probabilities),
            )
            return
    if (output := trace.prediction) is None or not output.live:
        return
    origin = unscaled(output)
    if origin.name == "softmax" if output.value is None else _are_probabilities(output.value):
        yield Suspect(
            "output-is-softmax",
            f"The model returns probabilities ({origin.line}). This is a fault only if its loss "
            "expects logits, as cross_entropy does: then the loss can hardly fall.",
            f"{remedy} If your loss takes probabilities, `inspect --allow output-is-softmax` "
            "accepts them.",
            lambda run: run.gives_probabilities(None, _are_probabilities),
        )


def _are_probabilities(output: Tensor) -> bool:
    """True if all rows sum to 1. With a wider tolerance, a row or two might do so by chance."""
    tolerance = 4 * torch.finfo(output.dtype).eps + 1e-5
    sums = (output.double().sum(axis) for axis in range(output.ndim) if output.shape[axis] > 1)
    return bool(output.min() >= 0) and any((each - 1).abs().max() < tolerance for each in sums)


def logits_too_large(trace: Trace, nodes: Sequence[Node]) -> Iterator[Suspect]:
    """Find logits that start far too sure. It is for fresh weights: a trained model may be."""
    output = trace.prediction
    if output is None or output.value is None or trace.non_finite_output:
        return
    if any(node.norm and node.norm.label in ("BatchNorm", "RunningNorm") for node in nodes):
        return  # fresh running statistics normalize nothing, unlike those of a training batch
    classes, head = output.shape[-1], unscaled(output)
    tables = {node.inputs[0].shape[0] for node in nodes if node.name == "embedding"}
    is_classifier = len(output.shape) == 2 and classes >= _FEWEST_CLASSES
    is_sure = trace.has_named_logits or (classes in tables and head.is_weighted_layer)
    if classes < 2 or not (is_sure or (is_classifier and head.is_weighted_layer)):
        return
    logits = output.value.double()
    losses = -logits.log_softmax(-1)[logits > _MASKED]
    loss, uniform = float(losses.mean()), math.log(classes)
    if loss > (least := uniform + max(uniform, _LEAST_EXCESS)):
        yield Suspect(
            "logits-too-large",
            f"With fresh weights, the logits from {head.place} give a cross-entropy of {loss:.3g} "
            f"on random labels, where a uniform guess gives {uniform:.3g}. Training must first "
            "undo that." + " This is a fault only if they are logits." * (not is_sure),
            "Start the output layer with a standard deviation of 0.02. If it is tied to an "
            "nn.Embedding, whose default is 1, do so for that.",
            lambda run: run.loss_is_large(_MASKED, least),
        )


def mark_broken_norms(nodes: Sequence[Node], joins: Sequence[Join]) -> None:
    """Mark failed norms where a norm would sit. In a branch, a statistic may serve a gate."""
    stream = {node for join in joins for end in (join.fork, join.node) for node, _ in chain(end)}
    for node in nodes:
        is_fused = node.name.endswith(_FUSED)
        if is_fused and _group_size(node) == 1:
            node.flaw = _ONE_FEATURE
        elif node.role is Role.OPAQUE and piece_ending_at(node):
            piece = _whole_piece(node)
            spreads = [each for each in piece.nodes if _is_spread(each)]
            if any(each.size == each.live_inputs[0].size for each in spreads):
                node.flaw = _ONE_FEATURE
            elif is_fused or (spreads and unscaled(piece.entry) in stream):
                with contextlib.suppress(Exception):  # someone else's kernel may refuse to run
                    factor = growth(piece)
                    evidence = f"3 times the input gives {factor:.2g} times the output"
                    node.flaw = f"{_NOT_NORMALIZING}: {evidence}" * (abs(factor - 1) > 0.05)


def _whole_piece(last: Node) -> Piece:
    """What would be a norm, from before it subtracts the mean."""
    piece = piece_ending_at(last) or Piece(last.live_inputs[0], [last])
    longer = with_centring(piece)
    return longer if longer and any(each.name == "mean" for each in longer.nodes[:2]) else piece


def broken_norms(
    nodes: Sequence[Node], stacks: Sequence[Stack], parameters: Mapping[str, Tensor] | None
) -> Iterator[Suspect]:
    """Norms that do not do a norm's work. `parameters` are given if they may be fresh."""
    if flawed := [node for node in nodes if node.flaw]:
        flaw = flawed[0].flaw
        yield _broken_norm(flawed, flaw, _REMEDIES[flaw.partition(":")[0]])
    if overflowing := [node for node in nodes if node.norm and _statistics_overflow(node)]:
        yield _broken_norm(
            overflowing,
            "overflows while it takes its statistics, so its output is zero or NaN",
            "Take them in float32: x.float(), and cast the result back.",
        )
    # A small gain at a branch's end is a known way to start, as in Swin V2.
    units = [unit for stack in stacks for unit in stack.units]
    placed = [n for u in units for b in u.branches for n in (*b.opening, *u.stream_norms)]
    placed += [node for stack in stacks for node in stack.final_norms]
    if parameters and (faint := [n for n in dict.fromkeys(placed) if _is_faint(n, parameters)]):
        yield _broken_norm(
            faint,
            f"starts with gains near zero, so its output has a size of {faint[0].rms:.2g}, not 1",
            "Leave the norms' gains at 1: draw only the matrices (p.ndim > 1) at random.",
        )


def is_drawn_around_zero(gain: Tensor) -> bool:
    """True for gains that an init drew as it draws matrices. Trained ones are mostly positive."""
    gain = gain.detach().float()
    return gain.numel() > 1 and bool(gain.mean().abs() < 0.75 * gain.std() < _NEAR_ZERO)


def _broken_norm(norms: Sequence[Node], flaw: str, remedy: str) -> Suspect:
    more = f" ({count(len(norms), 'such norm')})" if len(norms) > 1 else ""
    first = norms[0]
    entry = first.norm.entry if first.norm else _whole_piece(first).entry
    return Suspect(
        "broken-norm",
        f"The norm in {norms[0].place} {flaw}{more}.",
        remedy,
        lambda run: run.norm_fails(entry, first),
    )


def _group_size(fused: Node) -> int:
    if "group" in fused.name:
        channels, places, groups = fused.arguments[4:7]
        return int(channels * places // groups)
    return int(math.prod(fused.arguments[1]))


def _is_spread(node: Node) -> bool:
    if node.name not in ("mean", "sum"):
        return node.name in _SPREADS
    summed = node.live_inputs[0]
    is_square = summed.name == "mul" and summed.arguments[0] is summed.arguments[1]
    return is_square or summed.name in ("pow", "abs")


def _statistics_overflow(last: Node) -> bool:
    assert last.norm
    entry = last.norm.entry
    inside = upstream([last], lambda node: [] if node is entry else node.live_inputs)
    is_infinite = any(math.isinf(node.rms or 0) and node.name != "rsqrt" for node in inside)
    return last.dtype != torch.float64 and math.isfinite(entry.rms or 0) and is_infinite


def _is_faint(node: Node, parameters: Mapping[str, Tensor]) -> bool:
    assert node.norm
    if node.rms is None or not node.rms < _NEAR_ZERO or not node.norm.parameters:
        return False
    return all(
        is_drawn_around_zero(weight) or -_NEAR_ZERO < weight.min() == weight.max() < _NEAR_ZERO
        for weight in map(parameters.__getitem__, node.norm.parameters)
    )
