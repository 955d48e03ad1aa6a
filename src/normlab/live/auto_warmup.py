"""A learning-rate scheduler whose warmup follows the model's signal."""

import contextlib
import copy
import dataclasses
import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from normlab.core.errors import InputError
from normlab.core.readings import Fallback
from normlab.core.text import sentence
from normlab.live import ranks
from normlab.live.replay import Gauge
from normlab.probe import internals
from normlab.probe.ramp import FALLBACKS, Ramp, Response

_WARMED_UP: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_LOWERED = "is_warming_up"  # in each group, so that it is saved with a rate that is not the peak


class AutoWarmup(LRScheduler):
    """Warms the rate up for as long as the model needs it, and then steps aside.

    Each group's rate is the one that it would have had, times one share that rises to 1. The
    share moves at each `optimizer.step()`, however often this scheduler is stepped.

    Args:
        optimizer: Its rates are the peak.
        model: What the optimizer trains. It is measured now and then, and left as it was.
        decay: Another scheduler of the same optimizer, without warmup. `step()` steps it too.
        progress: Say on standard error when the warmup ends, or falls back on a fixed ramp.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        decay: LRScheduler | None = None,
        *,
        progress: bool = True,
    ) -> None:
        self.optimizer = _checked(optimizer, model, decay)
        self._model, self._decay, self._progress = model, decay, progress
        self._ramp, self._gauge, self._hooks = Ramp(), Gauge(model), contextlib.ExitStack()
        self._full_rates, self._applied = self.get_last_lr(), list[float]()
        groups = self.optimizer.param_groups
        self.base_lrs = [group.setdefault("initial_lr", float(group["lr"])) for group in groups]
        self.last_epoch = 0
        self._lacks_state = any(group.get(_LOWERED) for group in groups)
        if self._lacks_state and self.optimizer in _WARMED_UP:
            raise InputError("This optimizer already has an AutoWarmup. Make both anew.")
        self._attach()
        self._gauge.start()
        self._apply()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_gauge": None, "_hooks": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy, as in an averaged model, stays idle unless its own optimizer steps."""
        vars(self).update(state, _gauge=Gauge(state["_model"]), _hooks=contextlib.ExitStack())
        if not self._ramp.is_done:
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
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Step the decay, with any arguments that it takes."""
        self.last_epoch += 1
        if self._ramp.is_done:
            self._hooks.close()  # not from a hook, since torch is then going through them
            if self._decay is not None:
                self._decay.step(*args, **kwargs)
        elif self._decay is not None:
            self._check_rates()
            self._write(self._full_rates)  # many schedulers go on from the rate that they find
            self._decay.step(*args, **kwargs)
            self._full_rates = self.get_last_lr()
            self._apply()

    def state_dict(self) -> dict[str, Any]:
        return {
            "last_epoch": self.last_epoch,
            "ramp": dataclasses.asdict(self._ramp),
            "full_rates": self.get_last_lr() if self._ramp.is_done else [*self._full_rates],
            "batches": self._gauge.saved_batches(),
            "decay": None if self._decay is None else self._decay.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "ramp" not in state_dict:
            raise InputError(
                "This state is not an AutoWarmup's. If that run's warmup was over, go on with its "
                "own scheduler."
            )
        if (state_dict["decay"] is None) != (self._decay is None):
            raise InputError("Make the AutoWarmup as it was when saved: with a decay, or without.")
        if self._decay is not None:
            self._decay.load_state_dict(state_dict["decay"])
        self._hooks.close()
        self.last_epoch, self._full_rates = state_dict["last_epoch"], [*state_dict["full_rates"]]
        self._ramp, self._lacks_state = Ramp(**copy.deepcopy(state_dict["ramp"])), False
        if not self._ramp.is_done:
            self._attach()
            self._listen()
            self._gauge.restore_batches(state_dict["batches"])
        self._apply()

    def _attach(self) -> None:
        before, after = map(torch.compiler.disable, (self._before_update, self._after_update))
        self._hooks.enter_context(self.optimizer.register_step_pre_hook(before))
        self._hooks.enter_context(self.optimizer.register_step_post_hook(after))
        self._hooks.callback(weakref.finalize(self, self._gauge.stop))
        _WARMED_UP.add(self.optimizer)

    def _listen(self) -> None:
        if not self._ramp.fallback:
            self._gauge.start()

    def _before_update(self, _: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._ramp.is_done:
            return None
        self._check_rates()
        self._listen()
        if not self._ramp.needs_change:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._gauge.read_before()
            return None

        def then_read() -> Any:  # as in Lightning, where the batch runs inside the step
            loss = closure()
            self._gauge.read_before()
            return loss

        if len(args) > 1:
            return (args[0], then_read, *args[2:]), kwargs
        return args, kwargs | {"closure": then_read}

    def _check_rates(self) -> None:
        if self._lacks_state:
            raise InputError(
                "The optimizer was saved during an automatic warmup, so its rate is not the peak. "
                "Load the AutoWarmup's state_dict too."
            )
        rates, known = self.get_last_lr(), len(self._applied)
        if not all(map(_is_same_rate, rates, self._applied)):
            raise InputError(
                "Something else has set the optimizer's rate during AutoWarmup's warmup. Pass "
                "another scheduler as AutoWarmup(optimizer, model, decay=scheduler), and step only "
                "the AutoWarmup. To resume, load its state_dict as well as the optimizer's."
            )
        if len(rates) > known:  # a group was added
            self._full_rates += rates[known:]
            self._apply()

    def _after_update(self, *_: object) -> None:
        if self._ramp.is_done or internals.steps_under_way() > 1:
            return
        ramp, response, had_fallen_back = self._ramp, Response(), self._ramp.fallback
        # A gradient scaler steps a fused optimizer even when it wants the update skipped.
        if ramp.needs_change and getattr(self.optimizer, "found_inf", None):
            self._gauge.end_step()
            return
        if ramp.is_reading_due:
            response = Response(*ranks.geometric_means(self._gauge.read(), self._model))
        self._gauge.end_step()
        ramp.advance(response)
        self._apply()
        if ramp.fallback and not had_fallen_back:
            self._gauge.stop()
            cause = self._gauge.trouble if ramp.fallback == "unmeasured" else ""
            self._say(f"{sentence(FALLBACKS[ramp.fallback])} {cause}".strip())
        if ramp.is_done:
            self._gauge.stop()
            said = f"The warmup took {ramp.length:,} steps."
            if ramp.is_on_plateau and not ramp.fallback:
                said += f" The model has not left its plateau yet: its signal is {ramp.signal:.0e}."
            self._say(f"{said} As a fixed schedule:\n{self.paste}")

    def _apply(self) -> None:
        self._write([rate * self._ramp.share for rate in self._full_rates])
        self._applied = self.get_last_lr()
        for group in self.optimizer.param_groups:
            group[_LOWERED] = self._ramp.share < 1

    def _write(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            if isinstance(group["lr"], Tensor):  # as a compiled optimizer keeps it
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def _say(self, text: str) -> None:
        if self._progress:
            ranks.say(text)


def _is_same_rate(found: float, applied: float) -> bool:
    return math.isclose(found, applied, rel_tol=1e-6)


def _checked(optimizer: Any, model: Any, decay: Any) -> Optimizer:
    inner = _unwrapped(optimizer)
    if not isinstance(inner, Optimizer) or not isinstance(model, nn.Module):
        raise InputError(
            "AutoWarmup takes a torch optimizer and then a torch.nn.Module, and was given a "
            f"{type(optimizer).__name__} and a {type(model).__name__}."
        )
    if decay is not None and _unwrapped(getattr(decay, "optimizer", None)) is not inner:
        raise InputError(
            "`decay` must be a scheduler of the same optimizer. For a function of the step, pass "
            "torch.optim.lr_scheduler.LambdaLR(optimizer, function)."
        )
    if any(group.get("lr") is None for group in inner.param_groups):
        raise InputError(f"This {type(inner).__name__} sets its own rate. Give it one, as `lr`.")
    return inner


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate and Lightning hand out wrappers, and it is the inner optimizer that steps."""
    return getattr(optimizer, "optimizer", optimizer)
