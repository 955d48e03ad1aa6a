"""Puts a user's norm, optimizer and schedule into a run, and refuses one of the wrong form."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from normlab.core.errors import InputError, describe_exception
from normlab.core.schedule import OwnDecay
from normlab.core.spec import NORM, OPTIMIZER, SCHEDULE, TrainSpec
from normlab.model.layers import MakeNorm
from normlab.train.optimizer import TorchOptimizers, own_optimizer
from normlab.train.user_models.parts import FORMS

_MOST_CHECKED_STEPS = 2000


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
