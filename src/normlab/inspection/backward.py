"""The backward pass of a traced model: its gradients, and the operation at which it goes wrong."""

import bisect
import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normlab.inspection.graph import Node

_MINOR_OUTPUT = 1e-6  # reaches a second head's parameters without bending the profile


@dataclass(frozen=True)
class Backward:
    gradients: dict[str, float] | None = None  # norms; a parameter that got none is left out
    note: str = ""  # on how they were taken
    error: Exception | None = None
    culprit: Node | None = None  # whose backward step raised, or first gave NaN or infinity
    overwriter: Node | None = None  # of a tensor that the culprit needed


class Autograd:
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

    def run(self, main: Tensor, parameters: Mapping[str, Tensor]) -> Backward:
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
            norms = {
                name: _norm(weight.grad)
                for name, weight in parameters.items()
                if weight.grad is not None
            }
            is_finite = all(map(math.isfinite, norms.values()))
            culprit = None if is_finite else self._culprit(directions)
        of = "a fixed random projection of the output" if main.ndim else "the model's own loss"
        return Backward(norms, f"Gradients are those of {of}.", culprit=culprit)

    @contextlib.contextmanager
    def own_gradients(self) -> Iterator[None]:
        """Also for weights that the model does not list."""
        saved = {leaf: leaf.grad for leaf in self.leaves}
        for leaf in saved:
            leaf.grad = None
        try:
            yield
        finally:
            for leaf, gradient in saved.items():
                leaf.grad = gradient

    def _node_of(self, step: Any) -> Node | None:
        """None for a step that was made before the forward pass."""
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
