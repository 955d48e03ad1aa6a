"""Which placement a watched model's blocks have, read as `inspect` reads it."""

import copy
import inspect

from torch import nn

from normlab.inspection.reading import Subject, read
from normlab.inspection.records import Family
from normlab.live.probe import Probe


def placements(probe: Probe, blocks: list[nn.Module]) -> set[Family]:
    """Traces a twin that shares the weights' memory, but none of their gradients or hooks."""
    model, call = probe.model, probe.calls[0].copied()
    shared = {id(weight): nn.Parameter(weight.detach(), False) for weight in model.parameters()}
    names = inspect.signature(model.forward).parameters
    inputs = dict(zip(names, call.args, strict=False)) | call.kwargs if call.kwargs else call.args
    with probe.untouched():
        twin = copy.deepcopy(model, shared)
        for module in twin.modules():  # as Accelerate's, which would run the original
            vars(module).pop("forward", None)
        sublayers = read(Subject(twin, inputs, "shrunken")).sublayers  # so: no backward pass
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in blocks)
    inside = (each for each in sublayers if f"{each.module}.".startswith(prefixes))
    return {each.placement for each in inside if each.counted}
