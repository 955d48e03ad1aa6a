"""`normlab.AutoWarmup`: the automatic warmup as a torch scheduler."""

import contextlib
import copy
import dataclasses
import traceback
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from normlab.core.errors import InputError
from normlab.core.readings import Fallback
from normlab.live import ranks
from normlab.live.warmup import Warmup, how_it_went
from normlab.probe import internals
from normlab.probe.controller import (
    WARMING,
    RateController,
    as_list,
    has_rates,
    highest_rate,
    inner_optimizer,
    once_gradients_are_in,
)
from normlab.probe.ramp import Ramp

_LOWERED = "is_warming_up"  # marks a group that release 0.1.0 saved with its rate lowered


class AutoWarmup(LRScheduler):
    """Warms the rate up for as long as the model needs it, and then steps aside.

    Each update has the rate that the script has set, by a scheduler or by hand, times one share
    that rises to 1. The share moves at each `optimizer.step()`, however often this is stepped.

    Use it as the scheduler of a `Trainer`, whose `lr_scheduler_type` is then the decay, or of
    Lightning, with `"interval": "step"`. Make one on every rank. `get_last_lr()` has the real
    rates, `warmup_steps` the length, and `paste` the warmup as code. A resume from `state_dict()`
    is bit for bit if an update has four examples or more.

    It takes 50 to 400 steps, and does not choose the peak. Its rule was tuned with AdamW on runs of
    up to 800 steps. `ReduceLROnPlateau` needs `step(metric)`. Write `torch.compile(model)`: after
    `model.compile()`, keyword arguments are not seen.

    Args:
        optimizer: One, or all of the model's. Their rates are the peak.
        model: What they train. It is measured now and then, and left as it was.
        decay: Schedulers of those optimizers, one or several, that `step()` should step too.
        progress: Say on standard error when the warmup ends, or falls back on a fixed ramp.
    """

    _farewell: "weakref.finalize[Any, Any] | None"  # tells of a warmup that never ended

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        model: nn.Module,
        decay: LRScheduler | Sequence[LRScheduler] | None = None,
        *,
        progress: bool = True,
    ) -> None:
        self._optimizers = [*map(inner_optimizer, as_list(optimizer))]
        self._decays: list[LRScheduler] = as_list(decay)
        _check(self._optimizers, model, self._decays)
        self.optimizer, self.last_epoch = self._optimizers[0], 0
        self.base_lrs = [g.setdefault("initial_lr", float(g["lr"])) for g in self._groups]
        self._model, self._progress, self._ramp = model, progress, Ramp()
        self._trainers_decay: list[Callable[[int], float]] = []  # for each group
        self._full_rates: list[float] = []  # from a state of release 0.1.0
        self._hooks = contextlib.ExitStack()
        self._attach()

    def __getstate__(self) -> dict[str, Any]:
        unsaved = ("_hooks", "_warmup", "_controller", "_farewell")
        return {name: value for name, value in vars(self).items() if name not in unsaved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _hooks=contextlib.ExitStack())
        self._attach()

    @property
    def warmup_steps(self) -> int | None:
        """How long the warmup took; None until it has ended."""
        return self._ramp.length if self._ramp.is_done else None

    @property
    def fallback(self) -> Fallback | None:
        """Why a fixed ramp took over, if one did: "unmeasured" or "plateau"."""
        return self._ramp.fallback

    @property
    def paste(self) -> str:
        """The warmup as code for a fixed schedule, which needs no normlab."""
        return self._ramp.as_code()

    def get_last_lr(self) -> list[Any]:
        """The rates of the coming update. The optimizers themselves keep the script's own."""
        self._migrate_rates()
        return [float(group["lr"]) * self._ramp.share for group in self._groups]

    get_lr = get_last_lr

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Step the decay, with any arguments that it takes."""
        self._migrate_rates()
        if self._ramp.is_done:
            self._hooks.close()  # not from a hook, since torch is then going through them
        if not self._decays and not self._trainers_decay:
            self._trainers_decay = _decay_of_trainer(self)
        self.last_epoch += 1
        # It is a function of the step, and so needs no state.
        for group, share in zip(self._groups, self._trainers_decay, strict=False):
            _set_rate(group, group["initial_lr"] * share(self.last_epoch))
        for decay in self._decays:
            decay.step(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        self._migrate_rates()
        decays = [decay.state_dict() for decay in self._decays]
        ramp = dataclasses.asdict(self._ramp)
        return {"last_epoch": self.last_epoch, "ramp": ramp, "decays": decays}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "ramp" not in state_dict:
            raise InputError(
                "This state is not an AutoWarmup's. If that run's warmup was over, go on with its "
                "own scheduler."
            )
        decays = state_dict.get("decays") or as_list(state_dict.get("decay"))
        if len(decays) != len(self._decays):
            raise InputError("Make the AutoWarmup as it was when saved: with a decay, or without.")
        for decay, state in zip(self._decays, decays, strict=True):
            decay.load_state_dict(state)
        self._hooks.close()
        self.last_epoch = state_dict["last_epoch"]
        self._ramp = Ramp(**copy.deepcopy(state_dict["ramp"]))
        self._full_rates = [*state_dict.get("full_rates", ())]
        self._attach()

    def before_update(self, optimizer: Optimizer) -> float:
        """Give the rate controller the share of the script's rate for the coming update."""
        self._migrate_rates()
        return self._warmup.before_update(optimizer, highest_rate(self._optimizers))

    def after_update(self, is_on_time: bool) -> None:
        ramp, was_done, steps = self._ramp, self._ramp.is_done, len(self._ramp.shares)
        self._warmup.after_update(is_on_time)
        if ramp.is_done and not was_done:
            self._say(how_it_went(ramp))
            WARMING.difference_update(self._optimizers)
        if self._progress and not self._farewell and len(ramp.shares) > steps and not ranks.rank():
            self._farewell = weakref.finalize(self, _say_if_unfinished, ramp)
            self._hooks.callback(self._farewell.detach)

    def _say(self, text: str) -> None:
        if self._progress:
            ranks.say(text)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _attach(self) -> None:
        if self._ramp.is_done:
            return
        self._warmup = Warmup(self._model, self._ramp, self._say)
        self._controller = RateController(self, self._optimizers)
        self._farewell = None
        before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
        for optimizer in self._optimizers:
            self._hooks.enter_context(optimizer.register_step_pre_hook(before))
            self._hooks.enter_context(optimizer.register_step_post_hook(after))
            self._hooks.callback(WARMING.discard, optimizer)
            WARMING.add(optimizer)
        self._hooks.callback(self._controller.release)
        self._hooks.callback(weakref.finalize(self, self._warmup.gauge.stop))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._ramp.is_done or internals.steps_under_way(optimizer) > 1:
            return None
        work = partial(self._controller.before_step, optimizer)
        return once_gradients_are_in(work, optimizer, args, kwargs)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if internals.steps_under_way(optimizer) <= 1:
            self._controller.after_step()

    def _migrate_rates(self) -> None:
        """Put back the full rates, which release 0.1.0 saved apart from a lowered optimizer's.

        The two states may be loaded in either order.
        """
        for index, group in enumerate(self._groups):
            if group.get(_LOWERED):
                if index >= len(self._full_rates):
                    raise InputError(
                        "The optimizer was saved during an automatic warmup, so its rate is not "
                        "the peak. Load the AutoWarmup's state_dict too."
                    )
                _set_rate(group, self._full_rates[index])
            group.pop(_LOWERED, None)


def _say_if_unfinished(ramp: Ramp) -> None:
    if max(ramp.shares) < 1:
        ranks.say(how_it_went(ramp))


def _decay_of_trainer(scheduler: AutoWarmup) -> list[Callable[[int], float]]:
    """The decay that transformers' Trainer was asked for, if it is stepping this in its place."""
    for frame, _ in traceback.walk_stack(None):
        is_trainers = frame.f_globals.get("__name__", "").startswith("transformers.trainer")
        trainer: Any = frame.f_locals.get("self") if is_trainers else None
        if getattr(trainer, "lr_scheduler", None) is scheduler:
            from transformers import get_scheduler

            args, steps = trainer.args, trainer.state.max_steps
            kind, options = args.lr_scheduler_type, args.lr_scheduler_kwargs
            decay = get_scheduler(kind, scheduler.optimizer, 0, steps, options)
            if not isinstance(decay, LambdaLR):
                raise InputError(
                    "The Trainer must step this kind of scheduler itself. Keep the AutoWarmup, and "
                    "pass optimizers=(optimizer, None)."
                )
            return decay.lr_lambdas
    return []


def _set_rate(group: dict[str, Any], rate: float) -> None:
    group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def _check(optimizers: list[Any], model: Any, decays: list[Any]) -> None:
    for optimizer in optimizers or [None]:
        if not isinstance(optimizer, Optimizer) or not isinstance(model, nn.Module):
            raise InputError(
                "AutoWarmup takes torch optimizers and then a torch.nn.Module, and was given a "
                f"{type(optimizer).__name__} and a {type(model).__name__}."
            )
        if not has_rates(optimizer):
            name = type(optimizer).__name__
            raise InputError(f"This {name} sets its own rate. Give it one, as `lr`.")
    if any(
        inner_optimizer(getattr(decay, "optimizer", None)) not in optimizers for decay in decays
    ):
        raise InputError(
            "`decay` must be a scheduler of the same optimizer. For a function of the step, pass "
            "torch.optim.lr_scheduler.LambdaLR(optimizer, function)."
        )
    if any(optimizer in WARMING for optimizer in optimizers):
        raise InputError("This optimizer already has an AutoWarmup. Make both anew.")
