"""Run a model again on changed inputs, and find the operation at which a change first spreads."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from normlab.inspection.lines import running_lines
from normlab.inspection.operations import operation_name
from normlab.inspection.probe import ForwardError, as_arguments, call, prediction_in
from normlab.probe.aside import borrowed
from normlab.probe.tensors import tensors_in

Changes = Mapping[int, Tensor]  # by the tensor's number among the inputs


class Reruns:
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

    def output(self, changes: Changes, tape: "_Tape | None" = None) -> Tensor | None:
        """None if the model refuses these inputs."""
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
            output = prediction_in(call(lent, *tree_unflatten(leaves, self._layout)))
            self._unchanged = self._unchanged if changes else output
            return output
        return None

    def first_place(
        self, before: Changes, after: Changes, is_wrong: Callable[[Tensor, Tensor], bool]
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


class _Tape(TorchDispatchMode):
    supports_higher_order_operators = True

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
