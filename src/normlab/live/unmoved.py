"""Find trainable weights that training never moves."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from normlab.core.readings import Alarm
from normlab.core.text import count
from normlab.live.probe import Probe
from normlab.probe.weights import local

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_CAUSES = {
    "unowned": (
        "no optimizer has them",
        "Build the optimizer from model.parameters() once the model is complete, and keep layers "
        "in an nn.ModuleList, not a list. To freeze them, set requires_grad to False.",
    ),
    "no-gradient": (
        "they run, but no gradient reaches them",
        "Look for a detach(), a no_grad() or an output that is dropped.",
    ),
    "no-backward": ("no gradient reaches any weight", "Call loss.backward() before each step."),
    "cleared": (
        "they get a gradient, but it is gone by the update",
        "Call zero_grad() after optimizer.step(), not between backward() and step().",
    ),
    "no-rate": ("their group's rate is 0", "Raise it, or set requires_grad to False."),
    "rounded": (
        "each update is too small for their 16 bits, and is rounded away",
        "Keep the weights in float32, and use autocast.",
    ),
}


class Unmoved:
    """Follows each weight until it first changes."""

    def __init__(self, probe: Probe, ran: Iterable[nn.Module]) -> None:
        """`ran` are the modules of a forward pass. Those in a plain list have no name."""
        ran = dict.fromkeys(ran)
        self._names: dict[Tensor, str] = {}
        for module in dict.fromkeys([*probe.names, *ran]):
            owner = probe.names.get(module, f"an unregistered {type(module).__name__}'s ")
            for name, weight in module.named_parameters(recurse=False):
                if weight.requires_grad:
                    self._names.setdefault(weight, f"{owner}.{name}".replace(" .", " ").strip("."))
        self._checksums = {weight: _checksum(weight) for weight in self._names}
        # Outside the blocks, an unused pooler or second head is common and harmless.
        inner = (m for block in probe.blocks or [probe.model] for m in block.modules() if m in ran)
        self._needed = {w for m in inner if not m._modules for w in m.parameters()}
        self._has_any_moved = False
        self._reached: set[Tensor] = set()
        self._pushed: set[Tensor] = set()  # by a gradient that is not zero

    def after_backward(self) -> None:
        for weight in self._checksums.keys() - self._pushed:
            if weight.grad is not None:
                self._reached.add(weight)
                self._pushed.update([weight] if local(weight.grad).any() else [])

    def forget_moved(self) -> None:
        unmoved = {w: old for w, old in self._checksums.items() if _checksum(w) == old}
        self._has_any_moved |= len(unmoved) < len(self._checksums)
        self._checksums = unmoved

    def alarm(self, step: int, optimizers: Iterable[Optimizer], is_warm: bool) -> Alarm | None:
        """During a warmup, a small update or a rate of zero proves nothing."""
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        rates = {weight: group.get("lr") for group in groups for weight in group["params"]}
        by_cause: dict[str, list[str]] = {}
        for weight in (weight for weight in self._checksums if weight.requires_grad):
            if weight not in rates:
                cause = "unowned" if weight in self._pushed else None
            elif not self._reached and not self._has_any_moved:
                cause = "no-backward"
            elif weight not in self._reached:
                cause = "no-gradient" if weight in self._needed else None
            elif not is_warm or weight not in self._pushed:
                cause = None
            elif rates[weight] == 0:
                cause = "no-rate"
            elif weight.element_size() == 2:
                cause = "rounded"
            else:
                cause = None if self._has_any_moved else "cleared"
            if cause:
                by_cause.setdefault(cause, []).append(self._names[weight])
        if not by_cause:
            return None
        opening = f"In {step:,} steps, training" if step else "No update has come, and training"
        message = " ".join(
            f"{opening} has not moved {count(len(names), 'trainable tensor')}, "
            f"such as {names[0]}: {_CAUSES[cause][0]}."
            for cause, names in by_cause.items()
        )
        remedy = " ".join(_CAUSES[cause][1] for cause in by_cause)
        return Alarm(code="weights-not-trained", step=step, message=message, remedy=remedy)


def _checksum(weight: Tensor) -> int:
    """The sum of its bits, which no rounding can hide a change from."""
    entries = local(weight).reshape(-1)
    return int(entries.view(_INTEGERS.get(entries.element_size(), torch.int64)).sum())
