"""AdamW over one buffer for all the weights, so that clipping and the update are one pass each.

It also spares each worker the 2 s in which torch's optimizers import the compiler.
"""

from typing import Any

import torch
from torch import nn

from normlab.core.spec import TrainSpec


class FlatAdamW:
    """For a model whose weights all get a gradient, or none ever does. They become views."""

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
