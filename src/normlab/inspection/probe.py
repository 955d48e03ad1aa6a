"""Runs a model once, forward and back, and keeps what the analysis needs."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from normlab.errors import InputError, describe_exception
from normlab.inspection.graph import Node, upstream
from normlab.inspection.tracing import MOST_OPERATIONS, TooLongError, Tracer
from normlab.inspection.untouched import borrowed
from normlab.measure.tensors import tensors_in

_MINOR_OUTPUT = 1e-6  # reaches a second head's parameters without bending the profile


class ForwardError(InputError):
    """The model raised on these inputs."""


@dataclass(frozen=True)
class Probe:
    outputs: list[Node]
    parameters: dict[str, Tensor]
    gradients: dict[str, float] | None  # norms; a parameter that got none is left out
    reached: frozenset[str]  # parameters that the outputs are computed from
    note: str  # on how the gradient was taken


def probe(model: nn.Module, inputs: Any, differentiate: bool) -> Probe:
    with borrowed(model) as lent, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        args, kwargs = _as_arguments(inputs)
        if any(nn.parameter.is_lazy(t) for t in (*lent.parameters(), *lent.buffers())):
            _call(lent, *tree_map_only(Tensor, torch.clone, (args, kwargs)))
        tracer = Tracer(lent)
        on_meta = any(parameter.is_meta for parameter in lent.parameters())
        args, kwargs = tree_map_only(
            Tensor, lambda t: tracer.copy_input(t, on_meta), (args, kwargs)
        )
        for tensor in tensors_in([args, kwargs]):  # also those inside the user's own classes
            tracer.mark_input(tensor)
        try:
            with tracer.recording():
                result = _call(lent, args, kwargs)
            outputs = [tracer.node_of(tensor) for tensor in tensors_in(result)]
            gradients, note = _gradients(lent, result) if differentiate else (None, "")
        finally:
            tracer.undo_writes()
        parameters: dict[str, Tensor] = dict(lent.named_parameters())
    outputs = outputs or [node for node in tracer.nodes if node.live][-1:]
    needed = upstream(outputs, lambda node: node.inputs)
    reached = frozenset().union(*(node.parameters for node in needed if not node.inputs))
    return Probe(outputs, parameters, gradients, reached, note)


def _as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def _call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return model(*args, **kwargs)
    except TooLongError:
        raise InputError(
            f"The forward pass has over {MOST_OPERATIONS:,} operations. Give shorter inputs."
        ) from None
    except Exception as error:
        given = describe_inputs(kwargs or args)
        raise ForwardError(
            f"The model failed on the inputs ({given}). {describe_exception(error)}. "
            "Check the inputs' shapes and types."
        ) from error


def describe_inputs(inputs: Any) -> str:
    args, kwargs = _as_arguments(inputs)
    named = [f"{name}: {_summary(value)}" for name, value in kwargs.items() if name != "use_cache"]
    return "; ".join([*map(_summary, args), *named])


def _summary(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    return type(value).__name__


def _gradients(model: nn.Module, result: Any) -> tuple[dict[str, float] | None, str]:
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    if not outputs:
        return None, "The outputs carry no gradient, so none was measured."
    losses = [tensor for tensor in outputs if tensor.ndim == 0]
    main = (losses or outputs)[0]
    # A plain sum would send almost nothing back through a final norm.
    directions = [
        torch.randn_like(tensor) / tensor.numel() ** 0.5 if tensor.ndim else torch.ones_like(tensor)
        for tensor in outputs
    ]
    weights = [1.0 if tensor is main else _MINOR_OUTPUT for tensor in outputs]
    try:
        torch.autograd.backward(outputs, [d * w for d, w in zip(directions, weights, strict=True)])
    except Exception as error:
        cause = describe_exception(error)
        return None, f"The backward pass failed, so no gradient was measured. {cause}"
    norms = {
        name: float((grad.to_dense() if grad.is_sparse else grad).abs().double().norm())
        for name, parameter in model.named_parameters()
        if (grad := parameter.grad) is not None
    }
    of = "the model's own loss" if losses else "a fixed random projection of the output"
    return norms, f"Gradients are those of {of}."
