"""Runs a model once, forward and back, and keeps what the analysis needs."""

import bisect
import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from normlab.core.errors import InputError, describe_exception
from normlab.inspection.graph import Node, upstream
from normlab.inspection.tracing import TooLongError, Tracer
from normlab.probe.aside import borrowed
from normlab.probe.internals import tree_map_only
from normlab.probe.tensors import tensors_in

_MINOR_OUTPUT = 1e-6  # reaches a second head's parameters without bending the profile
Tampering = Callable[[Tensor], Tensor]


class ForwardError(InputError):
    """The model raised on these inputs."""


@dataclass(frozen=True)
class Backward:
    gradients: dict[str, float] | None = None  # norms; a parameter that got none is left out
    note: str = ""  # on how they were taken
    error: Exception | None = None
    culprit: Node | None = None  # whose backward step raised, or first gave NaN or infinity
    overwriter: Node | None = None  # of a tensor that the culprit needed


@dataclass(frozen=True)
class Trace:
    """What one forward and backward pass showed."""

    outputs: list[Node]
    nodes: list[Node]  # all that the outputs are computed from, constants too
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


def trace_model(model: nn.Module, inputs: Any, differentiate: bool) -> Trace:
    trace = _trace(model, inputs, differentiate, dropping=False)
    if differentiate and not trace.backward.error and any(map(_drops_in_place, model.modules())):
        training = _trace(model, inputs, differentiate, dropping=True).backward
        return replace(trace, backward=training) if training.error else trace
    return trace


def _drops_in_place(module: nn.Module) -> bool:
    """True for in-place dropout."""
    return isinstance(module, nn.modules.dropout._DropoutNd) and module.inplace


def _trace(model: nn.Module, inputs: Any, differentiate: bool, dropping: bool) -> Trace:
    with borrowed(model) as lent, warnings.catch_warnings(action="ignore"):
        _settle_lazy_weights(lent, inputs)
        for module in filter(_drops_in_place, lent.modules()):
            module.training = dropping
        tracer, had_graph = Tracer(lent), bool(_kept_with_graph(lent))
        given, input_nodes, result = _recorded(tracer, lent, inputs)
        outputs = {tensor: tracer.node_of(tensor) for tensor in tensors_in(result)}
        parameters = dict(lent.named_parameters()) | tracer.unregistered
        graph = _Autograd([tensor for tensor in outputs if tensor.requires_grad], tracer.nodes)
        backward = graph.run(outputs, parameters) if differentiate else Backward()
        known = {*lent.parameters(), *given}
        # A graph from before this pass is the user's, and a second pass would free it.
        kept = [*map(tracer.node_of, _kept_with_graph(lent))] if not had_graph else []
    may_fail_later = differentiate and kept and not backward.error and not tracer.changes_state
    if may_fail_later and (error := second_step_error(model, inputs)):
        backward = replace(backward, error=error, culprit=kept[0])
    ends = [*outputs.values()] or [node for node in tracer.nodes if node.live][-1:]
    needed = upstream(ends, lambda node: node.inputs)
    prediction = prediction_in(result)
    if prediction is not None and not prediction.is_meta:
        outputs[prediction].value = prediction.detach()
    return Trace(
        outputs=ends,
        nodes=needed,
        inputs=input_nodes,
        prediction=None if prediction is None else outputs[prediction],
        has_named_logits=isinstance(result, Mapping) and result.get("logits") is prediction,
        non_finite_output=next((n for t, n in outputs.items() if n.live and _is_spoilt(t)), None),
        parameters=parameters,
        unregistered={leaf: user for leaf, user in graph.leaves.items() if leaf not in known},
        reached=frozenset().union(*(node.parameters for node in needed if not node.inputs)),
        backward=backward,
        has_gradient=any(tensor.requires_grad for tensor in outputs),
        changes_state=tracer.changes_state,
    )


def _settle_lazy_weights(model: nn.Module, inputs: Any) -> None:
    if any(nn.parameter.is_lazy(t) for t in (*model.parameters(), *model.buffers())):
        run_on_copies(model, inputs)


def _recorded(
    tracer: Tracer, model: nn.Module, inputs: Any
) -> tuple[list[Tensor], list[Node], Any]:
    """The copies of the inputs, their nodes, and the model's result."""
    on_meta = any(parameter.is_meta for parameter in model.parameters())
    copy = functools.partial(tracer.copy_input, on_meta=on_meta)
    arguments = tree_map_only(Tensor, copy, as_arguments(inputs))
    given = [*tensors_in(arguments)]  # also those inside the user's own classes
    nodes = [*map(tracer.mark_input, given)]
    with tracer.recording():
        return given, nodes, run_model(model, *arguments)


@contextlib.contextmanager
def tampered(
    model: nn.Module, inputs: Any, changes: Mapping[Node, Tampering], watched: Sequence[Node]
) -> Iterator[tuple[list[Tensor], list[Tensor], Any]]:
    """Run again, changing some values of the first trace as they arise.

    It gives the `watched` values as they were made, the tensors that held them, and the result.
    """
    wanted = {node.index: node for node in (*watched, *changes)}
    seen: dict[int, tuple[Tensor, Tensor]] = {}

    def intervene(node: Node, tensor: Tensor) -> None:
        first = wanted.get(node.index)
        is_same = first is not None and first.shape == node.shape
        # A fused sum is traced in its parts, and the model goes on with the fused result.
        part = node.inputs[0].index if node.name == "alias" and node.op is None else -1
        with torch._C._DisableTorchDispatch():
            if wanted.get(part) in changes and seen[part][0].shape == tensor.shape:
                tensor.data.copy_(seen[part][0])
            if is_same and first and first in changes:
                tensor.data.copy_(changes[first](tensor.data))
            if is_same:
                seen[node.index] = tensor.data.clone(), tensor

    with borrowed(model) as lent, warnings.catch_warnings(action="ignore"):
        _settle_lazy_weights(lent, inputs)
        result = _recorded(Tracer(lent, intervene), lent, inputs)[2]
        if wanted.keys() - seen.keys():
            raise InputError("the model took another path the second time")
        pairs = [seen[node.index] for node in watched]
        yield [value for value, _ in pairs], [tensor for _, tensor in pairs], result


def prediction_in(result: Any) -> Tensor | None:
    floats = (each for each in tensors_in(result) if each.is_floating_point())
    return next((each for each in floats if each.numel() > 1 and not each.is_nested), None)


def _is_spoilt(output: Tensor) -> bool:
    """True if an output is not finite. Minus infinity may mask logits, if some are left."""
    if output.is_meta or output.is_nested or output.is_complex() or not output.numel():
        return False
    return not bool(output.max().isfinite())


def as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def run_on_copies(model: nn.Module, inputs: Any) -> Any:
    copies = tree_map_only(Tensor, lambda t: t.detach().clone(), as_arguments(inputs))
    return run_model(model, *copies)


def run_model(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return model(*args, **kwargs)
    except TooLongError:
        raise
    except Exception as error:
        given = describe_inputs(kwargs or args)
        raise ForwardError(
            f"The model failed on the inputs ({given}). {describe_exception(error)}. "
            "Check the inputs' shapes and types."
        ) from error


def describe_inputs(inputs: Any) -> str:
    def summary(value: Any) -> str:
        if isinstance(value, Tensor):
            return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
        return type(value).__name__

    args, kwargs = as_arguments(inputs)
    named = [f"{name}: {summary(value)}" for name, value in kwargs.items() if name != "use_cache"]
    return "; ".join([*map(summary, args), *named])


def second_step_error(model: nn.Module, inputs: Any, training: bool = False) -> Exception | None:
    """The error of a second step, as when a kept result drags along a graph that was freed."""
    with borrowed(model) as lent:
        for module in lent.modules():
            module.training = training
        try:
            for _ in range(2):
                results = tensors_in(run_on_copies(lent, inputs))
                outputs = [tensor.float().mean() for tensor in results if tensor.requires_grad]
                with _Autograd(outputs, []).own_gradients():
                    torch.autograd.backward(outputs)
        except Exception as error:
            return error
    return None


def _kept_with_graph(model: nn.Module) -> list[Tensor]:
    kept = ([*module._buffers.values(), *vars(module).values()] for module in model.modules())
    return [tensor for tensor in tensors_in([*kept], depth=3) if tensor.grad_fn]


class _Autograd:
    """The graph behind `outputs`, with the traced node for each of its steps."""

    def __init__(self, outputs: Sequence[Tensor], nodes: Sequence[Node]) -> None:
        self._outputs, self._nodes = outputs, nodes
        self.leaves: dict[Tensor, Node | None] = {}  # with the operation that reads each
        self._steps: dict[Any, Node | None] = {}
        waiting: list[tuple[Any, Node | None]] = [(each.grad_fn, None) for each in outputs]
        while waiting:
            step, user = waiting.pop()
            if hasattr(step, "variable"):
                self.leaves[step.variable] = user
            elif step is not None and step not in self._steps:
                node = self._steps[step] = self._node_of(step) or user
                waiting += [(earlier, node) for earlier, _ in step.next_functions]

    def run(self, traced: Mapping[Tensor, Node], parameters: Mapping[str, Tensor]) -> Backward:
        if not self._outputs:
            return Backward(note="The outputs carry no gradient, so none was measured.")
        # A scalar that does not depend on the input, such as a temperature, is no loss.
        main = min(self._outputs, key=lambda tensor: (not traced[tensor].live, tensor.ndim > 0))
        # A plain sum would send almost nothing back through a final norm.
        directions = [
            (torch.randn_like(each) / each.numel() ** 0.5 if each.ndim else torch.ones_like(each))
            * (1.0 if each is main else _MINOR_OUTPUT)
            for each in self._outputs
        ]
        with self.own_gradients():
            try:
                torch.autograd.backward(self._outputs, directions, retain_graph=True)
            except Exception as error:
                if "training mode" in str(error):  # as cuDNN's recurrent layers and Reformer say
                    return Backward(note="Its backward pass needs training mode, so none was run.")
                culprit = self._culprit(directions)
                return Backward(error=error, culprit=culprit, overwriter=self._overwriter(culprit))
            norms = {name: _norm(w.grad) for name, w in parameters.items() if w.grad is not None}
            is_finite = all(map(math.isfinite, norms.values()))
            culprit = None if is_finite else self._culprit(directions)
        of = "a fixed random projection of the output" if main.ndim else "the model's own loss"
        return Backward(norms, f"Gradients are those of {of}.", culprit=culprit)

    @contextlib.contextmanager
    def own_gradients(self) -> Iterator[None]:
        """Clear the gradients and restore them after, also of weights that the model hides."""
        saved = {leaf: leaf.grad for leaf in self.leaves}
        for leaf in saved:
            leaf.grad = None
        try:
            yield
        finally:
            for leaf, gradient in saved.items():
                leaf.grad = gradient

    def _node_of(self, step: Any) -> Node | None:
        """The node that a backward step undoes, or None if it predates the forward pass."""
        number = step._sequence_nr()
        if not self._nodes or number <= self._nodes[0].sequence:
            return None
        index = bisect.bisect_left(self._nodes, number, key=lambda node: node.sequence)
        later = (self._nodes[n] for n in range(index, len(self._nodes)))
        return next((node for node in later if node.inputs), None)

    def _overwriter(self, culprit: Node | None) -> Node | None:
        if culprit is None:
            return None
        needed = {node.storage for node in (culprit, *culprit.inputs)}
        later = self._nodes[culprit.index + 1 :]
        return next((node for node in later if node.is_in_place and node.storage in needed), None)

    def _culprit(self, directions: Sequence[Tensor]) -> Node | None:
        """Go back once more, and stop at the step that raises or is not finite."""
        begun: list[Node | None] = [None]

        def check(gradients: Any, _incoming: Any) -> None:
            if not all(math.isfinite(_norm(each)) for each in gradients if each is not None):
                raise FloatingPointError

        with contextlib.ExitStack() as hooks, contextlib.suppress(Exception):
            for step, node in self._steps.items():
                hooks.enter_context(step.register_prehook(lambda _, at=node: begun.append(at)))
                hooks.enter_context(step.register_hook(check))
            torch.autograd.backward(self._outputs, directions)
        return begun[-1]


def _norm(gradient: Tensor) -> float:
    return float((gradient.to_dense() if gradient.is_sparse else gradient).abs().double().norm())
