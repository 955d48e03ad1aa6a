"""The rate controller: multiplies the rates that a script has set, for the length of each update.

The script reads back what it wrote. A policy chooses the factor, which is called the share.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from normlab.probe import internals
from normlab.probe.weights import weights_in

WARMING = weakref.WeakSet[Optimizer]()  # those whose automatic warmup is under way
# The share of each optimizer's last update, by the id of each controller that it has.
_SHARES: "weakref.WeakKeyDictionary[Optimizer, dict[int, float]]" = weakref.WeakKeyDictionary()


class Policy(Protocol):
    def before_update(self, optimizer: Optimizer) -> float | None:
        """The share for all the model's optimizers, of which this steps first. None skips it."""

    def after_update(self, is_on_time: bool) -> None:
        """An update has ended. If an optimizer stayed away, that shows only at the next one."""


class RateController:
    """Applies a policy's share. It is told before and after each step of a model's optimizers."""

    def __init__(self, policy: Policy, optimizers: Iterable[Optimizer] = ()) -> None:
        self.optimizers = weakref.WeakSet(optimizers)  # that take part in an update
        self._policy = policy
        self._stepped = weakref.WeakSet[Optimizer]()  # in the update that is under way
        self._share: float | None = 1.0
        self._undo = contextlib.ExitStack()

    def before_step(self, optimizer: Optimizer) -> None:
        self._undo.close()  # a step that raised has had no after_step
        if optimizer in self._stepped:
            self.optimizers &= self._stepped
            self._end_update(is_on_time=False)
        # A model's second optimizer is first seen when the update seemed to be over.
        is_latecomer = bool(self.optimizers) and optimizer not in self.optimizers
        self.optimizers.add(optimizer)
        if not self._stepped and not is_latecomer:
            self._share = self._policy.before_update(optimizer)
        if self._stepped or not is_latecomer:
            self._stepped.add(optimizer)
        _SHARES.setdefault(optimizer, {})[id(self)] = self._share or 0.0
        if self._share is None:
            _clear_gradients(optimizer)
        if self._share != 1:
            self._multiply(optimizer, self._share or 0.0)

    def after_step(self) -> None:
        self._undo.close()
        if self._stepped and self._stepped >= self.optimizers:
            self._end_update(is_on_time=True)

    def release(self) -> None:
        self._undo.close()
        for shares in _SHARES.values():
            shares.pop(id(self), None)

    def _end_update(self, is_on_time: bool) -> None:
        self._stepped.clear()
        self._policy.after_update(is_on_time)

    def _multiply(self, optimizer: Optimizer, share: float) -> None:
        groups = optimizer.param_groups
        rates = [group["lr"] for group in groups]
        own = [rate.clone() if isinstance(rate, Tensor) else rate for rate in rates]
        for group, rate, saved in zip(groups, rates, own, strict=True):
            if isinstance(rate, Tensor):  # compiled code holds on to it, and groups may share one
                rate.copy_(saved * share)
                self._undo.callback(rate.copy_, saved)
            else:
                group["lr"] = rate * share
                self._undo.callback(group.__setitem__, "lr", saved)

        def with_own_rates(_: Optimizer, state: dict[str, Any]) -> None:
            """Give the script's rates to a checkpoint that Ctrl-C has saved in mid-step."""
            for group, saved in zip(state["param_groups"], own, strict=False):
                group["lr"] = saved

        self._undo.enter_context(optimizer.register_state_dict_post_hook(with_own_rates))


def as_list(given: Any) -> list[Any]:
    """An argument that may be None, one thing or several."""
    return [*given] if isinstance(given, Sequence) else [given] * (given is not None)


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer that really steps, inside a wrapper of Accelerate's or Lightning's."""
    return getattr(optimizer, "optimizer", optimizer)


def applied_share(optimizer: Optimizer) -> float:
    """What an optimizer's own rates were multiplied by, in its last update."""
    return math.prod(_SHARES.get(optimizer, {}).values())


def has_rates(optimizer: Optimizer) -> bool:
    """False for an optimizer that chooses its own rate, as transformers' Adafactor may."""
    return all(group.get("lr") is not None for group in optimizer.param_groups)


def highest_rate(optimizers: Iterable[Optimizer]) -> float:
    return max((float(group["lr"]) for own in optimizers for group in own.param_groups), default=0)


def planned_rate(optimizers: Iterable[Optimizer]) -> float:
    """The highest rate that any of torch's schedulers has been given."""
    groups = (group for own in optimizers for group in own.param_groups)
    peaks = (group.get(key) for group in groups for key in ("initial_lr", "max_lr", "swa_lr"))
    return max((float(peak) for peak in peaks if peak is not None), default=0.0)


def once_gradients_are_in(
    work: Callable[[], None], optimizer: Optimizer, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Defer a pre-hook's work until a closure, as Lightning's, has run. The hook returns this."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or isinstance(optimizer, LBFGS):  # which reads its rate before that
        return work()
    waiting = [internals.never_compiled(work)]

    def then_work() -> Any:
        loss = closure()
        while waiting:
            waiting.pop()()
        return loss

    if len(args) > 1:
        return (args[0], then_work, *args[2:]), kwargs
    return args, kwargs | {"closure": then_work}


def _clear_gradients(optimizer: Optimizer) -> None:
    """Zero the gradients. Some optimizers cannot do without any, and at no rate nothing moves."""
    with torch.no_grad():
        for weight in weights_in(optimizer):
            if weight.grad is not None:
                internals.local(weight.grad).zero_()
