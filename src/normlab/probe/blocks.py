"""The map of a model's blocks: what is measured one by one, and what Muon updates."""

from collections import Counter

from torch import nn


def find_blocks(model: nn.Module) -> list[nn.Module]:
    return [block for stack in find_stacks(model) for block in stack]


def find_stacks(model: nn.Module) -> list[list[nn.Module]]:
    """The outermost sequences of repeated layers, such as an encoder and a decoder."""
    if _is_sequence(model) and (blocks := _blocks_in(model)):
        return [blocks]
    stacks = (stack for child in model.children() for stack in find_stacks(child))
    return list({stack[0]: stack for stack in stacks}.values())  # two parts may hold the same one


def _is_sequence(module: nn.Module) -> bool:
    """True for a list, or a numbered dict as in torchtitan. Named entries may be rival heads."""
    if isinstance(module, nn.ModuleDict):
        return all(key[-1].isdigit() for key in module)
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _blocks_in(container: nn.Module) -> list[nn.Module]:
    """Layers of any repeated class, and those of other classes that are no stem or head."""
    layers = [child for child in container.children() if _is_compound(child)]
    counts = Counter(map(type, layers))
    if counts[nn.Sequential] < max(counts.values(), default=0):
        del counts[nn.Sequential]  # a stem and a head often share this class
    repeated = [index for index, layer in enumerate(layers) if counts[type(layer)] > 1]
    if not repeated:
        return []
    width = next((shape[1] for shape in _matrix_shapes(layers[repeated[0]])), None)

    def is_block(index: int) -> bool:
        shapes = _matrix_shapes(layers[index])
        is_between = repeated[0] < index < repeated[-1]
        return len(shapes) > 1 and (is_between or shapes[0][1] == shapes[-1][0] == width)

    return [layer for index, layer in enumerate(layers) if index in repeated or is_block(index)]


def _is_compound(layer: nn.Module) -> bool:
    """True for more than one linear layer or norm, and for FSDP's wrapper, which joins them."""
    return len(list(layer.parameters())) > 2 or hasattr(layer, "_fsdp_wrapped_module")


def _matrix_shapes(layer: nn.Module) -> list[tuple[int, ...]]:
    return [w.shape for w in layer.parameters() if not nn.parameter.is_lazy(w) and w.ndim > 1]
