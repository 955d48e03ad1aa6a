"""Lets a model be run and differentiated, and leaves it exactly as it was."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[nn.Module]:
    """The model in eval mode with gradients on, which keeps torch off its fused shortcuts."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(aside())
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
            model = copy.deepcopy(model)  # its first forward pass changes it for good
        else:
            for module in model.modules():
                undo.enter_context(own_attributes(module))
            for parameter in model.parameters():
                undo.enter_context(_own_gradient(parameter))
        for module in model.modules():
            module.training = False  # not .eval(), which a module may override with side effects
        yield model


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Run with random streams of its own, without compiling, and without torch's fused layers."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    is_compiled = "torch._dynamo" in sys.modules
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        with (
            torch.random.fork_rng(devices=devices),
            torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext(),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def own_attributes(module: nn.Module) -> Iterator[None]:
    """Undoes whatever a forward pass assigns or appends: modes, caches, counters and hooks."""
    training, attributes = module.training, dict(vars(module))
    containers = [value for value in attributes.values() if isinstance(value, (dict, list))]
    contents = [(each, _items(each) if each else ([], [])) for each in containers]
    try:
        yield
    finally:
        for container, (keys, values) in contents:
            if not container and not values:  # as most of a module's tables of hooks are
                continue
            new_keys, new_values = _items(container)
            # An unchanged container is left alone: it may be frozen.
            if [*map(id, new_keys + new_values)] != [*map(id, keys + values)]:
                container.clear()
                if isinstance(container, dict):
                    container.update(dict(zip(keys, values, strict=True)))
                else:
                    container.extend(values)
        vars(module).clear()
        vars(module).update(attributes)
        module.training = training  # a scripted module keeps it elsewhere


def _items(container: dict[Any, Any] | list[Any]) -> tuple[list[Any], list[Any]]:
    if isinstance(container, dict):
        return list(container), list(container.values())
    return [], list(container)


@contextlib.contextmanager
def _own_gradient(parameter: Tensor) -> Iterator[None]:
    gradient, required, data = parameter.grad, parameter.requires_grad, parameter.data
    # Such a hook may step an optimizer.
    hooks = [(own, dict(own)) for name in _GRADIENT_HOOKS if (own := getattr(parameter, name))]
    try:
        for own, _ in hooks:
            own.clear()
        parameter.grad = None
        if parameter.is_floating_point() and not parameter.is_inference():
            parameter.requires_grad_(True)
        yield
    finally:
        if not parameter.is_meta and not parameter.is_inference():
            parameter.data = data
        if parameter.requires_grad != required:
            parameter.requires_grad_(required)
        parameter.grad = gradient
        for own, saved in hooks:
            own.update(saved)
