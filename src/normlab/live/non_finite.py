"""Find where a NaN or an infinity first arises."""

from typing import Any

import torch
from torch import nn

from normlab.live.capture import Call
from normlab.live.probe import Probe
from normlab.probe.tensors import tensors_in
from normlab.probe.weights import local

_LOWER_RATE = "Lower the rate, add warmup or clip the gradients."
_SUSPECTS = (
    "Look there for a log, a root or a division at zero, an overflow, or a fully masked row."
)


def is_finite(value: Any) -> bool:
    return all(local(tensor).isfinite().all() for tensor in tensors_in(value))


def forward_origin(probe: Probe, call: Call | None) -> tuple[str, str]:
    """Where the loss of this call went wrong, and a remedy."""
    weights = dict(probe.model.named_parameters())
    if broken := [name for name, weight in weights.items() if not is_finite(weight)]:
        return f"The last update had already made {broken[0]} non-finite.", _LOWER_RATE
    if call is None or probe.is_sharded:  # the other ranks would not run it with this one
        return "The weights are finite, so it arises in the forward pass or the loss.", _SUSPECTS
    given = [*tensors_in([call.args, call.kwargs])]  # after the first, masks may hold infinities
    if not is_finite(given[:1]) or any(tensor.isnan().any() for tensor in given):
        return "The model's input is already not finite.", "Check the data and its normalization."
    origins: list[str] = []

    def check(module: nn.Module, inputs: Any, output: Any) -> None:
        first = next(tensors_in(output), None)  # a mask, with its infinities, is never first
        if not origins and first is not None and not is_finite(first):
            name = probe.names.get(module) or "the model's own forward"
            where = "in" if is_finite(next(tensors_in(inputs), None)) else "just before"
            origins.append(f"{where} {name} ({type(module).__name__})")

    with probe.untouched(), nn.modules.module.register_module_forward_hook(check):
        output = probe.replay(call)
    if origins and not is_finite(output):
        is_half = torch.float16 in (call.autocast, *(weight.dtype for weight in weights.values()))
        is_huge = max(local(weight).abs().max().item() for weight in weights.values()) > 1e3
        remedy = _LOWER_RATE if is_huge else _SUSPECTS + " Try bfloat16." * is_half
        return f"It first arises {origins[0]}.", remedy
    return (
        "The model's output is finite in eval mode, so it arises in the loss, or in a layer that "
        "acts only in training.",
        f"{_SUSPECTS} A batch whose labels are all ignored also gives NaN.",
    )


def backward_origin(probe: Probe) -> tuple[str, str]:
    """It spreads towards the input, so the last weight that it reaches is nearest to its origin."""
    broken = [name for name, w in probe.model.named_parameters() if not is_finite(w.grad)]
    return f"It arises in the backward pass, at or just after {broken[-1]}.", _SUSPECTS
