"""Inputs for any model: the first from its layers, and the others from their names."""

import inspect
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normlab.core.spec import ModelSpec
from normlab.inspection.example_inputs.maker import BATCH, LENGTH, Maker
from normlab.inspection.example_inputs.shapes import float_shapes, setting

_MOST_SHAPES = 24
_LARGEST = 1 << 22  # entries of one example
_TEXT_LENGTH = 5
_TEXT_WIDTHS = (
    "caption_channels cross_attention_input_dim joint_attention_dim text_embed_dim text_dim "
    "cap_feat_dim context_dim cross_attention_dim"
)
_FLOAT_INPUTS = r"hidden_states|sample|img|image|images|pixel_values|video|audio|latents?"


def for_any(model: nn.Module, make: Maker) -> Iterator[Any]:
    try:
        parameters = [*inspect.signature(model.forward).parameters.values()]
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    needed = [p.name for p in parameters if p.name in names[1:] and p.default is p.empty]
    # diffusers gives arguments a default of None, and then needs them.
    optional = [name for name in names[1:] if name not in needed and hasattr(model, "config")]
    for main in _main_inputs(
        model, make, wants_floats=bool(re.fullmatch(_FLOAT_INPUTS, "".join(names[:1])))
    ):
        named = {name: _by_name(name, model, main, make) for name in (*needed, *optional)}
        others = [_like(main, make) if named[name] is None else named[name] for name in needed]
        if extra := {name: named[name] for name in optional if named[name] is not None}:
            yield dict(zip([names[0], *needed], [main, *others], strict=True)) | extra
        yield (main, *others)


def _main_inputs(model: nn.Module, make: Maker, wants_floats: bool) -> Iterator[Tensor]:
    vocabs = [layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)]
    lengths = (LENGTH, 2, ModelSpec().context) if vocabs else ()
    ids = (make.ids(min(vocabs), length) for length in lengths)
    shapes = [shape for shape in dict.fromkeys(float_shapes(model)) if math.prod(shape) <= _LARGEST]
    floats = (make.floats(BATCH, *shape) for shape in shapes[:_MOST_SHAPES])
    return itertools.chain(floats, ids) if wants_floats else itertools.chain(ids, floats)


def _like(main: Tensor, make: Maker) -> Tensor:
    return make.floats(*main.shape) if main.is_floating_point() else main.flip(0)


def _by_name(name: str, model: nn.Module, main: Tensor, make: Maker) -> Any:
    """None for a name that says nothing."""
    text = setting(model, *_TEXT_WIDTHS.split())
    pooled = setting(model, "pooled_projection_dim")
    if re.fullmatch(r"t|times?|timesteps?|sigmas?|noise_level", name):
        return make.floats(BATCH).abs()
    if re.fullmatch(r"class_labels|class_ids|classes|y", name) and main.is_floating_point():
        return make.ids(2, length=1)[:, 0]
    if re.fullmatch(r"encoder_hidden_states|context|text_embeds?", name) and isinstance(text, int):
        return make.floats(BATCH, _TEXT_LENGTH, text)
    if re.fullmatch(r"encoder_(attention|hidden_states)_mask", name) and text:
        return main.new_ones((BATCH, _TEXT_LENGTH), dtype=torch.bool)
    if name == "pooled_projections" and pooled:
        return make.floats(BATCH, pooled)
    if name in ("img_ids", "txt_ids"):
        return make.floats(main.shape[1] if name == "img_ids" else _TEXT_LENGTH, 3).abs()
    if name in ("original_size", "target_size", "crop_coords"):
        return make.floats(BATCH, 2).abs()
    if re.fullmatch(r"(attention_)?mask", name) and not hasattr(model, "config"):
        return main.new_ones(main.shape[:2], dtype=torch.bool)
    return None
