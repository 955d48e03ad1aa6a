"""Quicker kernels for a CPU, put into the plain model from outside.

They compute what torch's own do, to within rounding, and are tested against them.
"""

import contextlib
import functools
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST_PRODUCT = 2**20  # multiplications; below this oneDNN's set-up outweighs its speed
_SMALLEST_PROBABILITY = 1e-30  # below this, one may have been rounded to zero


def use_onednn(model: nn.Module) -> None:
    """Let the linear layers multiply with oneDNN. Their weights and names stay as they are."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _OneDnnLinear


@functools.cache
def prefers_onednn() -> bool:
    """True on an AMD CPU with AVX-512, which oneDNN uses and torch's MKL does not.

    It gains on Zen 5, and loses without AVX-512. The kind of CPU decides, and never a timing,
    so that a resumed run decides alike.
    """
    vendor = platform.processor()
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as facts:
        vendor += facts.read(200)
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "AMD" in vendor.replace("AMD64", "") and has_avx512 and has_onednn()


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T`. Either may be a transposed view, but a transposed `left` is copied."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")
    return product


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _times_transposed(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        outputs, inputs = weight.shape
        rows, gradient_rows = x.reshape(-1, inputs), gradient.reshape(-1, outputs).contiguous()
        if inputs == outputs:
            of_weight = gradient_rows.T @ rows
        elif inputs < outputs:  # the narrower of the two is the one to copy
            of_weight = _times_transposed(rows.T, gradient_rows.T).T
        else:
            of_weight = _times_transposed(gradient_rows.T, rows.contiguous().T)
        of_bias = gradient_rows.sum(0) if ctx.needs_input_grad[2] else None
        return _times_transposed(gradient, weight.T), of_weight, of_bias


class _OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.numel() * self.out_features < _SMALLEST_PRODUCT:
            return super().forward(input)
        output: Tensor = _Linear.apply(input, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return output


class CrossEntropy(torch.autograd.Function):
    """The mean loss of logits (n, vocab), whose gradient needs no second array of their size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.probabilities, ctx.targets = logits.softmax(-1), targets[:, None]
        of_targets: Tensor = ctx.probabilities.gather(1, ctx.targets)
        if of_targets.min() < _SMALLEST_PROBABILITY:
            return nn.functional.cross_entropy(logits, targets)
        return -of_targets.log().mean()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        of_logits, ctx.probabilities = ctx.probabilities, None  # spent by the lines below
        of_logits.scatter_(1, ctx.targets, -1.0, reduce="add")
        return of_logits.mul_(gradient / len(of_logits)), None
