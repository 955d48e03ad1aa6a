"""Put a user's norm, optimizer and schedule into a run, and try them before any run is trained."""

import inspect
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normlab.core.errors import InputError, ModelFaultError, describe_exception
from normlab.core.schedule import OwnDecay
from normlab.core.spec import NORM, OPTIMIZER, SCHEDULE, TrainSpec
from normlab.core.text import first_few
from normlab.model.holder import Holder
from normlab.model.layers import MakeNorm
from normlab.model.transformer import Transformer
from normlab.probe.aside import evaluating
from normlab.train.optimizer import TorchOptimizers, own_optimizer
from normlab.train.trial import Trial
from normlab.train.user_models.parts import FORMS
from normlab.train.user_models.validation import check_token_model

_MOST_CHECKED_STEPS = 2000
_HOW_TO_HOLD = (
    "Make it in setup(self, width), and set it on self. To share it among blocks, return it from "
    "enter as part of the stream."
)


def as_norm(make: Callable[..., Any], name: str) -> MakeNorm:
    def make_norm(width: int) -> nn.Module:
        norm = _called(NORM, name, make, width)
        if not isinstance(norm, nn.Module):
            raise InputError(f"{NORM} takes {FORMS[NORM]}, and {name} gave {type(norm).__name__}.")
        return norm

    return make_norm


def as_optimizer(make: Callable[..., Any], model: nn.Module, spec: TrainSpec) -> TorchOptimizers:
    is_class = isinstance(make, type) and issubclass(make, torch.optim.Optimizer)
    first = "params" if is_class else next(iter(inspect.signature(make).parameters), "")
    takes_weights = first.startswith(("param", "weights"))

    def made(model: nn.Module, rate: float) -> Any:
        if takes_weights:
            return _called(OPTIMIZER, spec.optimizer, make, model.parameters(), lr=rate)
        return _called(OPTIMIZER, spec.optimizer, make, model, rate)

    optimizer = own_optimizer(made, model, spec.lr, f"The optimizer {spec.optimizer}")
    optimizer.set_mode(training=True)
    return optimizer


def as_decay(share: Callable[..., Any], spec: TrainSpec) -> OwnDecay:
    def decay(step: int, steps: int) -> float:
        value = _called(SCHEDULE, spec.schedule, share, step, steps)
        if not (hasattr(value, "__float__") and 0 <= float(value) < math.inf):
            raise InputError(
                f"{spec.schedule} gives {value!r} at step {step:,} of {steps:,}. A schedule "
                "returns a share of the peak rate: a number from 0, usually up to 1."
            )
        return float(value)

    steps = spec.steps - spec.fixed_warmup
    for step in range(steps - 1, -1, -math.ceil(steps / _MOST_CHECKED_STEPS) or -1):
        decay(step, steps)
    return decay


def _called(key: str, name: str, function: Callable[..., Any], *given: Any, **named: Any) -> Any:
    try:
        return function(*given, **named)
    except Exception as error:
        cause = describe_exception(error)
        raise InputError(f"{name} failed. {cause}. {key} takes {FORMS[key]}.") from error


def rehearse(build: Callable[[], Trial], names: str, vocab: int) -> list[str]:
    """Try a step with the user's parts, called `names`. Refuse them, or return notes."""
    try:
        return [f"With {names}: {note}" for note in _notes(build, vocab)]
    except ModelFaultError as error:
        raise InputError(
            f"With {names}, a token's output depends on later tokens or on other sequences, which "
            "would let the model cheat. Take means and other statistics over the width alone."
        ) from error
    except InputError as error:
        raise InputError(str(error) if names in str(error) else f"With {names}: {error}") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"With {names}, a step failed. {describe_exception(error)}") from error


def _notes(build: Callable[[], Trial], vocab: int) -> Iterator[str]:
    earlier, trial = build(), build()
    model = trial.problem.model
    assert isinstance(model, Transformer)
    if set(model.parameters()) & set(earlier.problem.model.parameters()):
        raise InputError(
            "A layer or parameter is kept outside the model, so one run would start from what "
            f"another has learned. {_HOW_TO_HOLD}"
        )
    del earlier
    yield from _idle_weights(trial, model)
    yield from _unsaved_state(trial, model)
    blocks: list[Any] = list(model.blocks)
    if any(block.axes is not None and not any(block.axes) for block in blocks):
        yield (
            "the stream has no separate axes for the batch and the positions, so its signal, size "
            "and likeness are not measured by block."
        )
    tokens = torch.arange(2 * model.spec.context, device=trial.device).view(2, -1) % vocab
    with torch.no_grad(), evaluating(model):
        if not torch.allclose(model(tokens), model(tokens), equal_nan=True):
            yield "the model is random in validation too. Drop or draw only `if self.training`."
    yield from check_token_model(model, model.spec.context, vocab, True, trial.device)


def _idle_weights(trial: Trial, model: Transformer) -> Iterator[str]:
    problem = trial.problem
    reached = set(_weights_behind(problem.loss(problem.batches_at(0)[0]).objective))
    if reached - set(model.parameters()):
        raise InputError(
            "The rule uses a layer or parameter that normlab cannot find, so it would never be "
            f"trained. {_HOW_TO_HOLD}"
        )
    alike: dict[str, set[Tensor]] = {}  # `enter` and `leave` use the weights of one block alone
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            alike.setdefault(_own_name(name), set()).add(weight)
    if unused := [name for name, weights in alike.items() if not weights & reached]:
        yield f"the loss does not depend on {first_few(unused, 4, ', ')}, which is never trained."
    if isinstance(problem.optimizer, TorchOptimizers):
        held = set(problem.optimizer.weights)
        if omitted := [name for name, weights in alike.items() if weights - held]:
            names = first_few(omitted, 4, ", ")
            yield f"the optimizer does not hold {names}, which is never trained."


def _unsaved_state(trial: Trial, model: Transformer) -> Iterator[str]:
    """Take a step, and name any number that would be lost between passes, or on resuming."""

    def numbers() -> dict[str, float]:
        named = (
            (f"{path}.{k}", v) for path, m in model.named_modules() for k, v in vars(m).items()
        )
        return {name: value for name, value in named if type(value) in (int, float)}

    before, passing = numbers(), set[str]()
    for holder in (module for module in model.modules() if isinstance(module, Holder)):
        holder.passing = passing
    if trial.spec.steps:
        next(trial.updates())
    changed = [_own_name(name) for name, value in numbers().items() if before.get(name) != value]
    remedy = "To count steps, register a buffer in a layer that setup makes."
    if passing:
        yield f"self.{min(passing)} is set during a pass, and is gone by the next. {remedy}"
    if changed:
        yield f"{changed[0]} changes but is not saved, so a resumed run would differ. {remedy}"


def _own_name(path: str) -> str:
    """A weight's name as its author knows it, and the same in every block."""
    return re.sub(r"^blocks\.\d+\.(holder\.)?", "", path).replace("/", ".")


def _weights_behind(loss: Tensor) -> Iterator[torch.Tensor]:
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
