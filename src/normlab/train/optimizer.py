"""The update rules behind one interface: clip, step at a rate, save and restore."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from normlab.core.errors import InputError
from normlab.core.spec import TrainSpec


class Optimizer(Protocol):
    name: str
    layout: str  # of its state
    beta2: float | None

    def clip(self, largest_norm: float) -> None: ...

    def step(self, rate: float) -> None:
        """Update the weights, and clear their gradients."""

    def set_mode(self, training: bool) -> None:
        """A schedule-free optimizer trains at one point, and is scored at another."""

    def state(self) -> Any:
        """Tensors and plain values, in lists and dicts."""

    def restore(self, state: Any) -> None: ...


class TorchOptimizers:
    """Preserve each parameter group's learning rate relative to `peak`."""

    layout = "torch"

    def __init__(self, parts: Sequence[torch.optim.Optimizer], peak: float) -> None:
        self._parts = parts
        groups = [group for part in parts for group in part.param_groups]
        self.shares = [float(group["lr"]) / peak for group in groups]
        self.weights = [weight for group in groups for weight in group["params"]]
        self.name = type(parts[0]).__name__
        betas = next((group["betas"] for group in groups if "betas" in group), None)
        self.beta2 = float(betas[1]) if betas and len(betas) > 1 else None
        self.schedule_free: list[Any] = [
            part for part in parts if hasattr(part, "train") and hasattr(part, "eval")
        ]

    def set_mode(self, training: bool) -> None:
        for part in self.schedule_free:
            (part.train if training else part.eval)()

    def clip(self, largest_norm: float) -> None:
        nn.utils.clip_grad_norm_(self.weights, largest_norm)

    def step(self, rate: float) -> None:
        shares = iter(self.shares)
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = rate * next(shares)
            part.step()
            part.zero_grad()

    def state(self) -> Any:
        return [part.state_dict() for part in self._parts]

    def restore(self, state: Any) -> None:
        for part, own in zip(self._parts, state, strict=True):
            part.load_state_dict(own)


def standard_optimizer(
    model: nn.Module, blocks: Sequence[nn.Module], spec: TrainSpec
) -> TorchOptimizers:
    """The one that the `train.*` keys describe. Muon takes the blocks' matrices, AdamW the rest."""
    parts = []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if spec.optimizer == "muon":
        inner = (weight for block in blocks for weight in block.parameters())
        matrices = dict.fromkeys(w for w in inner if w.ndim == 2 and w.requires_grad)
        if not matrices:
            raise InputError("Muon updates the matrices of a stack of blocks, and none was found.")
        weights = [weight for weight in weights if weight not in matrices]
        parts.append(_muon(list(matrices), spec))
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.ndim >= 2], "weight_decay": spec.weight_decay},
        {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
    ]
    return TorchOptimizers([*parts, _elementwise(groups, spec)], spec.lr)


def own_optimizer(
    make: Callable[[Any, float], Any],
    model: nn.Module,
    peak: float,
    name: str = "The task's optimizer",
) -> TorchOptimizers:
    def made_with(rate: float) -> TorchOptimizers:
        made = make(model, rate)
        parts = list(made) if isinstance(made, list | tuple) else [made]
        if not parts or not all(isinstance(part, torch.optim.Optimizer) for part in parts):
            raise InputError(
                f"{name} must return a torch optimizer, or a list of them, and "
                f"returned {type(made).__name__}. normlab sets the schedule itself."
            )
        return TorchOptimizers(parts, peak)

    other_shares, optimizer = made_with(2 * peak).shares, made_with(peak)
    if optimizer.shares == other_shares:
        raise InputError(
            f"{name} ignores the rate that it is given, so train.lr would do nothing. "
            "Write it as `lambda model, lr: torch.optim.AdamW(model.parameters(), lr)`."
        )
    return optimizer


def _muon(matrices: list[nn.Parameter], spec: TrainSpec) -> torch.optim.Optimizer:
    # Matching AdamW's update size lets one train.lr serve both.
    return torch.optim.Muon(
        matrices,
        lr=spec.lr,
        momentum=spec.beta1,
        weight_decay=spec.weight_decay,
        adjust_lr_fn="match_rms_adamw",
    )


def _elementwise(groups: list[dict[str, Any]], spec: TrainSpec) -> torch.optim.Optimizer:
    betas = (spec.beta1, spec.beta2)
    if spec.optimizer == "sgd":
        return torch.optim.SGD(groups, spec.lr, momentum=spec.beta1, foreach=True)
    if spec.optimizer == "radam":
        return torch.optim.RAdam(
            groups, spec.lr, betas, spec.eps, decoupled_weight_decay=True, foreach=True
        )
    is_real = not any(weight.is_complex() for group in groups for weight in group["params"])
    return torch.optim.AdamW(groups, spec.lr, betas, spec.eps, fused=is_real)
