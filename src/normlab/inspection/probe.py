"""Runs a model once, forward and back, and keeps what the analysis needs."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from normlab.core.errors import InputError, describe_exception
from normlab.inspection.backward import Autograd, Backward
from normlab.inspection.graph import Node, upstream
from normlab.inspection.tracing import MOST_OPERATIONS, TooLongError, Tracer
from normlab.probe.aside import borrowed
from normlab.probe.tensors import tensors_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class ForwardError(InputError):
    """The model raised on these inputs."""


@dataclass(frozen=True)
class Probe:
    outputs: list[Node]
    inputs: list[Node]  # one for each tensor in the arguments
    prediction: Node | None  # the first output that is no scalar, with its value
    has_named_logits: bool
    non_finite_output: Node | None
    parameters: dict[str, Tensor]
    unregistered: dict[Tensor, Node | None]  # trainable, with the operation that reads each
    reached: frozenset[str]  # parameters that the outputs are computed from
    backward: Backward
    has_gradient: bool
    changes_state: bool
    is_random: bool


def probe(model: nn.Module, inputs: Any, differentiate: bool) -> Probe:
    probed = _probe(model, inputs, differentiate, dropping=False)
    if differentiate and not probed.backward.error and any(map(_drops_in_place, model.modules())):
        training = _probe(model, inputs, differentiate, dropping=True).backward
        return replace(probed, backward=training) if training.error else probed
    return probed


def _drops_in_place(module: nn.Module) -> bool:
    """Which overwrites a tensor in training only."""
    return isinstance(module, nn.modules.dropout._DropoutNd) and module.inplace


def _probe(model: nn.Module, inputs: Any, differentiate: bool, dropping: bool) -> Probe:
    with borrowed(model) as lent, warnings.catch_warnings(action="ignore"):
        if any(nn.parameter.is_lazy(t) for t in (*lent.parameters(), *lent.buffers())):
            call(lent, *copied_arguments(inputs))
        for module in filter(_drops_in_place, lent.modules()):
            module.training = dropping
        tracer, had_graph = Tracer(lent), bool(_kept_with_graph(lent))
        on_meta = any(parameter.is_meta for parameter in lent.parameters())
        arguments = tree_map_only(
            Tensor, lambda t: tracer.copy_input(t, on_meta), as_arguments(inputs)
        )
        given = [*tensors_in(arguments)]  # also those inside the user's own classes
        input_nodes = [*map(tracer.mark_input, given)]
        try:
            with tracer.recording():
                result = call(lent, *arguments)
            outputs = {tensor: tracer.node_of(tensor) for tensor in tensors_in(result)}
            parameters = dict(lent.named_parameters()) | tracer.unregistered
            graph = Autograd([tensor for tensor in outputs if tensor.requires_grad], tracer.nodes)
            backward = _go_back(graph, outputs, parameters) if differentiate else Backward()
        finally:
            tracer.undo_writes()
        known = {*lent.parameters(), *given}
        # A graph from before this pass is the user's, and a second pass would free it.
        kept = [*map(tracer.node_of, _kept_with_graph(lent))] if not had_graph else []
    may_fail_later = differentiate and kept and not backward.error and not tracer.changed_state
    if may_fail_later and (error := _second_step_error(model, inputs)):
        backward = replace(backward, error=error, culprit=kept[0])
    ends = [*outputs.values()] or [node for node in tracer.nodes if node.live][-1:]
    needed = upstream(ends, lambda node: node.inputs)
    prediction = prediction_in(result)
    if prediction is not None and not prediction.is_meta:
        outputs[prediction].value = prediction.detach()
    return Probe(
        outputs=ends,
        inputs=input_nodes,
        prediction=None if prediction is None else outputs[prediction],
        has_named_logits=isinstance(result, Mapping) and result.get("logits") is prediction,
        non_finite_output=next((n for t, n in outputs.items() if n.live and _is_spoilt(t)), None),
        parameters=parameters,
        unregistered={leaf: user for leaf, user in graph.leaves.items() if leaf not in known},
        reached=frozenset().union(*(node.parameters for node in needed if not node.inputs)),
        backward=backward,
        has_gradient=any(tensor.requires_grad for tensor in outputs),
        changes_state=tracer.changed_state,
        is_random=any(map(_draws_random_numbers, needed)),
    )


def prediction_in(result: Any) -> Tensor | None:
    floats = (each for each in tensors_in(result) if each.is_floating_point())
    return next((each for each in floats if each.numel() > 1 and not each.is_nested), None)


def _is_spoilt(output: Tensor) -> bool:
    """Minus infinity is how a logit is masked, so long as some are left."""
    if output.is_meta or output.is_nested or output.is_complex() or not output.numel():
        return False
    return not bool(output.max().isfinite())


def _draws_random_numbers(node: Node) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.op, "tags", ())
    return is_seeded and "attention" not in node.name


def as_arguments(inputs: Any) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def copied_arguments(inputs: Any) -> Arguments:
    copies: Arguments = tree_map_only(Tensor, lambda t: t.detach().clone(), as_arguments(inputs))
    return copies


def call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
    args, kwargs = as_arguments(inputs)
    named = [f"{name}: {_summary(value)}" for name, value in kwargs.items() if name != "use_cache"]
    return "; ".join([*map(_summary, args), *named])


def _summary(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    return type(value).__name__


def _go_back(
    graph: Autograd, outputs: Mapping[Tensor, Node], parameters: Mapping[str, Tensor]
) -> Backward:
    """A scalar that does not depend on the input, such as a temperature, is no loss."""
    candidates = [tensor for tensor in outputs if tensor.requires_grad]
    if not candidates:
        return Backward(note="The outputs carry no gradient, so none was measured.")
    main = min(candidates, key=lambda tensor: (not outputs[tensor].live, tensor.ndim > 0))
    return graph.run(main, parameters)


def _second_step_error(model: nn.Module, inputs: Any) -> Exception | None:
    """A result kept from one step to the next drags along a graph that has been freed."""
    with borrowed(model) as lent:
        try:
            for _ in range(2):
                results = tensors_in(call(lent, *copied_arguments(inputs)))
                outputs = [tensor.float().mean() for tensor in results if tensor.requires_grad]
                with Autograd(outputs, []).own_gradients():
                    torch.autograd.backward(outputs)
        except RuntimeError as error:
            return error
    return None


def _kept_with_graph(model: nn.Module) -> list[Tensor]:
    kept = ([*module._buffers.values(), *vars(module).values()] for module in model.modules())
    return [tensor for tensor in tensors_in([*kept], depth=3) if tensor.grad_fn]
