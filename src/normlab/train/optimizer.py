"""The update rules behind one interface: clip, step at a rate, save and restore.

A step also clears the gradients. A state is tensors and plain values, in lists and dicts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normlab.core.errors import InputError
from normlab.core.spec import TrainSpec


class TorchOptimizers:
    """One or more of torch's optimizers. Each group keeps its learning rate relative to `peak`."""

    layout = "torch"  # of its state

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
        """A schedule-free optimizer trains at one point, and is scored at another."""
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
            # A fused step needs each moment in its weight's memory order, such as channels last.
            for weight in filter(part.state.__contains__, self.weights):
                for name, value in part.state[weight].items():
                    if isinstance(value, Tensor) and value.shape == weight.shape:
                        arranged = torch.empty_like(weight, dtype=value.dtype, device=value.device)
                        part.state[weight][name] = arranged.copy_(value)


def standard_optimizer(
    model: nn.Module, blocks: Sequence[nn.Module], spec: TrainSpec
) -> TorchOptimizers:
    """The one that the `train.*` keys describe. Muon takes the blocks' matrices, AdamW the rest."""
    parts: list[torch.optim.Optimizer] = []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if spec.optimizer == "muon":
        if not hasattr(torch.optim, "Muon"):
            raise InputError(f"Muon needs torch 2.9 or newer, and this is {torch.__version__}.")
        inner = (weight for block in blocks for weight in block.parameters())
        matrices = dict.fromkeys(w for w in inner if w.ndim == 2 and w.requires_grad)
        if not matrices:
            raise InputError("Muon updates the matrices of a stack of blocks, and none was found.")
        weights = [weight for weight in weights if weight not in matrices]
        # Matching AdamW's update size lets one train.lr serve both.
        options: dict[str, Any] = {"momentum": spec.beta1, "weight_decay": spec.weight_decay}
        parts.append(
            torch.optim.Muon([*matrices], spec.lr, adjust_lr_fn="match_rms_adamw", **options)
        )
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.ndim >= 2], "weight_decay": spec.weight_decay},
        {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
    ]
    adam = groups, spec.lr, (spec.beta1, spec.beta2), spec.eps
    if spec.optimizer == "sgd":
        parts.append(torch.optim.SGD(groups, spec.lr, momentum=spec.beta1, foreach=True))
    elif spec.optimizer == "radam":
        parts.append(torch.optim.RAdam(*adam, decoupled_weight_decay=True, foreach=True))
    else:
        parts.append(torch.optim.AdamW(*adam, fused=not any(w.is_complex() for w in weights)))
    return TorchOptimizers(parts, spec.lr)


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


class FlatAdamW:
    """AdamW over one buffer for all the weights, so that clipping and the update are one pass each.

    It also spares each worker the 2 s in which torch's optimizers import the compiler. The weights
    become views of the buffer. Each must get a gradient in every step, or in none.
    """

    name = "AdamW"
    layout = "flat"

    def __init__(self, model: nn.Module, spec: TrainSpec) -> None:
        self.beta2: float | None = spec.beta2
        self._spec = spec
        self._weights = sorted(model.parameters(), key=lambda weight: weight.ndim < 2)
        sizes = [weight.numel() for weight in self._weights]
        self._flat = torch.cat([weight.detach().flatten() for weight in self._weights])
        self._gradient, self._mean, self._square = (torch.zeros_like(self._flat) for _ in range(3))
        for weight, part in zip(self._weights, self._flat.split(sizes), strict=True):
            weight.data = part.view_as(weight)
        self._slots = [
            part.view_as(weight)
            for weight, part in zip(self._weights, self._gradient.split(sizes), strict=True)
        ]
        self._matrices = sum(weight.numel() for weight in self._weights if weight.ndim >= 2)
        self._steps = torch.zeros(())
        self._largest_norm = 0.0

    def set_mode(self, training: bool) -> None:
        pass

    def clip(self, largest_norm: float) -> None:
        self._largest_norm = largest_norm

    @torch.no_grad()
    def step(self, rate: float) -> None:
        spec, pairs = self._spec, zip(self._slots, self._weights, strict=True)
        slots, gradients = zip(*((s, w.grad) for s, w in pairs if w.grad is not None), strict=True)
        torch._foreach_copy_(slots, gradients)
        for weight in self._weights:
            weight.grad = None
        excess = None
        if self._largest_norm:
            norm = self._gradient.dot(self._gradient).sqrt()
            excess = ((norm + 1e-6) / self._largest_norm).clamp(min=1.0)
        if spec.weight_decay:
            self._flat[: self._matrices].mul_(1 - rate * spec.weight_decay)
        self._steps += 1
        # The kernel behind torch.optim.AdamW(fused=True), without the compiler that it imports.
        torch._fused_adam_(
            *([self._flat], [self._gradient], [self._mean], [self._square], [], [self._steps]),
            lr=rate,
            beta1=spec.beta1,
            beta2=spec.beta2,
            weight_decay=0.0,
            eps=spec.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=excess,
        )

    def state(self) -> Any:
        return [self._steps, self._mean, self._square]

    def restore(self, state: Any) -> None:
        for own, saved in zip(self.state(), state, strict=True):
            own.copy_(saved)


Optimizer = TorchOptimizers | FlatAdamW
