"""The shapes that a model's main input may have, from its first layers and its stated sizes."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from normlab.inspection.example_inputs.maker import AUDIO_SAMPLES, LENGTH

Shape = tuple[int, ...]  # of one example
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SIZE_NAMES = ("img_size", "image_size", "input_size", "sample_size", "resolution")
_USUAL_SIDES = {1: (64, AUDIO_SAMPLES), 2: (32, 64, 224, 256, 384), 3: (16, 32, 96)}
_FIRST_LAYERS = 3


def setting(model: nn.Module, *names: str) -> Any:
    """The first of these that the model's config states, or any of its modules."""
    configs = [getattr(model, name, None) for name in ("config", "default_cfg")]
    stated = [c if isinstance(c, Mapping) else getattr(c, "__dict__", {}) for c in configs]
    owners = [stated[0], *map(vars, model.modules()), stated[1]]
    values = (owner.get(name) for owner in owners for name in names)
    return next((v for v in values if v and isinstance(v, int | tuple | list)), None)


def float_shapes(model: nn.Module) -> Iterator[Shape]:
    """The likeliest first. A model that names no sizes gets usual ones."""
    layers = [m for m in model.modules() if isinstance(m, (nn.Linear, *_CONVOLUTIONS))]
    convolution = next((layer for layer in layers if isinstance(layer, _CONVOLUTIONS)), None)
    features = [*dict.fromkeys(m.in_features for m in layers if isinstance(m, nn.Linear))]
    yield from _from_config(model)
    if convolution and convolution is layers[0]:
        yield from _for_convolution(model, convolution)
    for width in features[:1]:
        is_patched = any(hasattr(module, "axes_lengths") for module in model.modules())
        yield from [] if is_patched else [(LENGTH, width), (width,)]
        yield from _for_patches(model, width)
    if convolution:
        yield from _for_convolution(model, convolution)
    for width in features[:_FIRST_LAYERS]:
        yield from ((length, width) for length in (LENGTH, *_table_lengths(model)))
        yield (width,)
    # The input layer may be defined last. No other layer writes the width that it reads.
    written = {layer.out_features for layer in layers if isinstance(layer, nn.Linear)}
    for width in (width for width in features if width not in written):
        yield from _for_patches(model, width)


def _from_config(model: nn.Module) -> Iterator[Shape]:
    """As diffusers' models state it: images, video in either order, tokens or audio."""
    config = getattr(model, "config", None)
    if isinstance(config, Mapping) and (channels := config.get("in_channels")):
        side = config.get("sample_size") or config.get("sample_height") or 16
        side = side if isinstance(side, int) else side[0]
        yield from [(channels, side, side), (channels, 2, side, side), (2, channels, side, side)]
        yield from [(16, channels), (channels, side)]


def _for_convolution(model: nn.Module, layer: Any) -> Iterator[Shape]:
    axes = len(layer.kernel_size)
    yield from ((layer.in_channels, *sides) for sides in _sides(model, axes, layer.stride))
    yield from [(LENGTH, layer.in_channels)] * (axes == 1)


def _for_patches(model: nn.Module, width: int) -> Iterator[Shape]:
    """A linear layer may read flattened patches, which are square unless einops says more."""
    stated: Any = next(filter(None, (vars(m).get("axes_lengths") for m in model.modules())), {})
    patch = sorted(stated.items(), key=lambda item: "f" not in item[0])  # frames come first
    sides = tuple(size for name, size in patch if name.startswith("p"))
    guesses = [sides, sides * 2] if sides else []
    guesses += [(math.isqrt(width // channels),) * 2 for channels in (3, 1, 4)]
    for guess in guesses:
        if len(guess) <= 3 and math.prod(guess) > 1 and width % math.prod(guess) == 0:
            channels = width // math.prod(guess)
            yield from ((channels, *each) for each in _sides(model, len(guess), guess))


def _sides(model: nn.Module, axes: int, patch: Shape) -> Iterator[Shape]:
    if stated := setting(model, *_SIZE_NAMES):
        yield (stated,) * axes if isinstance(stated, int) else (*patch, *stated)[-axes:]
    for length in _table_lengths(model):
        for tokens in (length, length - 1, length - 2):  # less any class tokens
            # A video may have few frames.
            for frames in (None, *range(1, 9)) if axes == 3 else (None,):
                shared = axes - bool(frames)
                across = round((tokens / (frames or 1)) ** (1 / shared))
                grid = (frames,) * bool(frames) + (across,) * shared
                if across > 1 and math.prod(filter(None, grid)) == tokens:
                    yield tuple((n or 1) * size for n, size in zip(grid, patch, strict=True))
    yield from ((side,) * axes for side in _USUAL_SIDES[axes])


def _table_lengths(model: nn.Module) -> list[int]:
    """How many places each table of positions has."""
    own = (
        (name, value)
        for module in model.modules()
        for name, value in (vars(module) | module._buffers | module._parameters).items()
    )
    shapes = (getattr(value, "shape", ()) for name, value in own if name.startswith(("pos", "pe")))
    lengths = (max(shape[:-1]) for shape in shapes if len(shape) in (2, 3))
    return [*dict.fromkeys(length for length in lengths if 2 < length <= 4096)][:2]
