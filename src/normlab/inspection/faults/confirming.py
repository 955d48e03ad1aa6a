"""The second experiment for each fault. The trace only suggests one.

Most run the real model again, change one value inside it, and see whether another value answers
as the fault says it must.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.core.errors import describe_exception
from normlab.core.records import Issue
from normlab.inspection.graph import Node
from normlab.inspection.passes import (
    Tampering,
    prediction_in,
    run_on_copies,
    second_step_error,
    tampered,
)
from normlab.inspection.stacks import Unit, feature_axes
from normlab.probe.aside import borrowed
from normlab.probe.tensors import tensors_in

_ALIKE = 0.05  # of their size; rounding and a norm's eps stay under it
_FAINT = 0.1


class Suspect(NamedTuple):
    """A fault as the first experiment reads it. `confirm` gives a reason if the second differs."""

    code: str
    message: str
    remedy: str
    confirm: Callable[["Experiments"], str]


def confirmed(
    found: Iterable[Issue | Suspect], model: nn.Module, inputs: Any, has_weights: bool
) -> Iterator[Issue]:
    experiments = Experiments(model, inputs)
    for each in found:
        if isinstance(each, Issue):
            yield each
            continue
        doubt = "the model has no weights to run"
        try:
            doubt = each.confirm(experiments) if has_weights else doubt
        except Exception as error:  # the model may refuse what an experiment gives it
            doubt = f"it could not be carried out ({describe_exception(error)[:200]})"
        if not doubt:
            yield Issue(each.code, each.message, each.remedy)
            continue
        message = (
            f"Whether it has the fault {each.code} is unknown. The first experiment says: "
            f"{each.message} A second does not confirm that: {doubt}."
        )
        yield Issue("unknown", message, "Read that line yourself.", fault=False)


def _tripled(value: Tensor) -> Tensor:
    return 3 * value


def _disturbed(value: Tensor) -> Tensor:
    noise = torch.randn(value.shape, generator=torch.Generator().manual_seed(0)).to(value)
    return value + noise * (value.float().square().mean().sqrt().nan_to_num(1, 1) + 1e-3)


def _distance(old: Tensor, new: Tensor) -> float:
    """How far `new` is from `old`, as a share of its size. A masked logit does not count."""
    old, new = (each.float().nan_to_num(0, 0, 0) for each in (old, new))
    return float((new - old).norm() / (old * (old > -5e3)).norm().clamp_min(1e-30))


class Experiments:
    """Second experiments. Each returns "" if it confirms its fault, and otherwise what it saw."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self._model, self._inputs = model, inputs

    def _values(self, nodes: Sequence[Node], changes: Mapping[Node, Tampering]) -> list[Tensor]:
        """The values of these nodes in a run with these changes, and last the prediction."""
        with tampered(self._model, self._inputs, changes, nodes) as (values, _, result):
            prediction = prediction_in(result)
            prediction = next(tensors_in(result)) if prediction is None else prediction
            return [*values, prediction.detach()]

    def _response(
        self,
        node: Node,
        changes: Mapping[Node, Tampering],
        held: Mapping[Node, Tampering] | None = None,
    ) -> float:
        before, after = (self._values([node], {**(held or {}), **c})[0] for c in ({}, changes))
        return _distance(before, after)

    def skip_bypasses(self, unit: Unit, inner: Node) -> str:
        silenced = dict.fromkeys(unit.join.weighted_layers[-1:], torch.zeros_like)
        arrives = self._response(unit.join.node, {inner: _disturbed}, silenced) > _ALIKE
        return "that result still arrives when the later layer is silenced" * arrives

    def stream_doubles(self, units: Sequence[Unit], total: Node) -> str:
        silenced = {term.node: torch.zeros_like for unit in units for term in unit.join.branches}
        fork = units[0].join.fork
        runs = (self._values([fork, total], silenced | c) for c in ({}, {fork: _disturbed}))
        start, end, _ = (new.float() - old.float() for old, new in zip(*runs, strict=True))
        factor = float(end.norm() / start.norm())
        return f"with its branches silenced, the stream grows {factor:.2g} times" * (factor < 1.9)

    def skip_is_normalized(self, unit: Unit) -> str:
        norm = [node.norm for node in unit.before if node.norm][-1]
        silenced = {term.node: torch.zeros_like for term in unit.join.branches}
        # Once it is large, the norm's eps cannot pass for a clear road.
        sums = [
            self._values([unit.join.node], silenced | {norm.entry: change})[0]
            for change in (lambda x: 10 * x, lambda x: 30 * x)
        ]
        return "the sum grows with the stream before that norm" * (_distance(*sums) > _ALIKE)

    def output_grows(self, end: Node) -> str:
        changes = (lambda x: x, _tripled, _disturbed)
        with borrowed(self._model) as lent:
            for weight in (each for each in lent.parameters() if each.ndim > 1 and not each.any()):
                nn.init.normal_(weight, std=0.02)  # a head that starts at zero would hide it
            woken = Experiments(lent, self._inputs)
            usual, larger, other = (woken._values([], {end: change})[-1] for change in changes)
        grows = _distance(usual, larger) > _distance(usual, other) / 2
        return "the output hardly changes when the stream is tripled there" * (not grows)

    def norm_is_idle(self, first: Node, second: Node) -> str:
        matters = self._response(second, {first: _tripled}) > _ALIKE
        return "the size of the first one's result still matters after the second" * matters

    def norm_mixes(self, unit: Unit, stream: Node, norm: Node) -> str:
        """Two tokens that share a statistic both change some one entry of the result."""
        assert norm.norm
        if norm.norm.label == "BatchNorm":
            module = copy.deepcopy(self._model.get_submodule(norm.module)).train()
            for weight in module.parameters():  # a gain that starts at zero would hide it
                nn.init.ones_(weight)
            value = self._values([norm.norm.entry], {})[0]
            moved = (module(_nudged(value, None)) != module(value.clone())).sum()
            return "in training mode too, each value is normalized alone" * bool(moved < 2)

        def moved_by(axis: int | None) -> Tensor:
            result = self._values([norm], {stream: lambda value: _nudged(value, axis)})[0]
            return ~torch.isclose(usual, result, atol=1e-5)

        usual, features = self._values([norm], {})[0], feature_axes(unit, stream)
        axes = [axis for axis, size in enumerate(stream.shape) if size > 1 and [axis] != features]
        first = moved_by(None)
        is_shared = any((first & moved_by(axis)).any() for axis in axes)
        return "a change to one token leaves the others as they were" * (not is_shared)

    def skip_has_no_gradient(self, unit: Unit) -> str:
        nodes = [unit.join.node, unit.join.fork, *(term.node for term in unit.join.branches)]
        with tampered(self._model, self._inputs, {}, nodes) as (_, (end, fork, *branches), _):
            for branch in (each for each in branches if each.requires_grad):
                branch.register_hook(torch.zeros_like)
            [gradient] = torch.autograd.grad(end, fork, torch.ones_like(end), allow_unused=True)
        return "a gradient does come back along it" * bool(gradient is not None and gradient.any())

    def weights_are_copies(self, first: Sequence[Tensor], second: Sequence[Tensor]) -> str:
        def has_copy(weight: Tensor) -> bool:
            return any(weight.data_ptr() != w.data_ptr() and weight.equal(w) for w in second)

        return "they differ, or share their memory" * (not all(map(has_copy, first)))

    def norm_fails(self, entry: Node, norm: Node) -> str:
        """A sound norm gives a size near 1, answers to its input, and ignores that input's size."""
        changes = (lambda x: x, _tripled, _disturbed)
        usual, larger, other = (self._values([norm], {entry: each})[0] for each in changes)
        size = float(usual.float().square().mean().sqrt())
        is_sound = _FAINT < size < math.inf and _distance(usual, larger) < _ALIKE
        return "on the model's own values it works" * (is_sound and _distance(usual, other) > 1e-3)

    def gives_probabilities(self, node: Node | None, test: Callable[[Tensor], bool]) -> str:
        value = self._values([node], {})[0] if node else self._prediction_with_other_weights()
        return "in another run its rows do not sum to 1" * (not test(value))

    def loss_is_large(self, masked: float, least: float) -> str:
        with borrowed(self._model) as lent:
            logits = prediction_in(run_on_copies(lent, self._inputs))
            assert logits is not None
            rows = logits.detach().flatten(0, -2).double().cpu().repeat(1 + 256 // len(logits), 1)
            labels = torch.multinomial((rows > masked).double(), 1)[:, 0]
        loss = float(functional.cross_entropy(rows, labels))
        return f"on labels that were really drawn, the loss is {loss:.3g}" * (loss < 0.9 * least)

    def is_not_finite(self) -> str:
        with borrowed(self._model) as lent:
            outputs = [*tensors_in(run_on_copies(lent, self._inputs))]
            if trained := [each for each in outputs if each.requires_grad]:
                directions = [torch.randn_like(each) / each.numel() ** 0.5 for each in trained]
                weights = [each for each in lent.parameters() if each.requires_grad]
                outputs += torch.autograd.grad(trained, weights, directions, materialize_grads=True)
        dense = (each.to_dense() for each in outputs if each.numel())
        return "run plainly, it is finite" * all(each.isfinite().all() for each in dense)

    def backward_raises(self) -> str:
        error = second_step_error(self._model, self._inputs, training=True)
        return "two plain steps in training mode raise nothing" * (error is None)

    def output_has_no_gradient(self) -> str:
        with borrowed(self._model) as lent:
            results = tensors_in(run_on_copies(lent, self._inputs))
            return "run plainly, it has one" * any(each.requires_grad for each in results)

    def has_other_weights(self) -> str:
        with borrowed(self._model) as lent:
            outputs = tensors_in(run_on_copies(lent, self._inputs))
            steps = [each.grad_fn for each in outputs if each.grad_fn]
            listed, seen = set(lent.parameters()), set(steps)
        for step in steps:
            if hasattr(step, "variable") and step.variable not in listed:
                return ""
            steps += (earlier := {each for each, _ in step.next_functions if each} - seen)
            seen |= earlier
        return "run plainly, it trains only weights that it lists"

    def _prediction_with_other_weights(self) -> Tensor:
        """Predict with shifted weights, since fresh ones may give rows that sum to 1 by chance."""
        with borrowed(self._model) as lent, torch.no_grad():
            for weight in (each for each in lent.parameters() if each.is_floating_point()):
                weight.mul_(1.1).add_(0.01)
            prediction = prediction_in(run_on_copies(lent, self._inputs))
        assert prediction is not None
        return prediction


def _nudged(value: Tensor, axis: int | None) -> Tensor:
    """A copy with its first entry changed, or the one next to that along `axis`."""
    nudged = value.clone()
    place = tuple(int(each == axis) for each in range(value.ndim))
    nudged[place] += 10 * value.float().std() + 1
    return nudged
