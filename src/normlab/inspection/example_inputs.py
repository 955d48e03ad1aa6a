"""Makes inputs for a model that came without any. The first that it accepts are used."""

import inspect
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normlab.core.spec import ModelSpec

BATCH, LENGTH = 2, 7  # odd, so that it is not mistaken for the width
AUDIO_SAMPLES = 8000
_MOST_SHAPES = 24
_LARGEST = 1 << 22  # entries of one example
_TEXT_LENGTH = 5
_TEXT_WIDTHS = (
    "caption_channels cross_attention_input_dim joint_attention_dim text_embed_dim text_dim "
    "cap_feat_dim context_dim cross_attention_dim"
)
_FLOAT_INPUTS = r"hidden_states|sample|img|image|images|pixel_values|video|audio|latents?"
Shape = tuple[int, ...]  # of one example
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SIZE_NAMES = ("img_size", "image_size", "input_size", "sample_size", "resolution")
_USUAL_SIDES = {1: (64, AUDIO_SAMPLES), 2: (32, 64, 224, 256, 384), 3: (16, 32, 96)}
_FIRST_LAYERS = 3


class Maker:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def ids(self, vocab: int, length: int = LENGTH, batch: int = BATCH) -> Tensor:
        """Ordinary tokens: the lowest and the highest ids are often special."""
        low, high = (5, min(vocab, 1000)) if vocab > 20 else (0, vocab)
        return torch.randint(low, high, (batch, length), generator=self.generator).to(self.device)


def example_inputs(model: nn.Module) -> Iterator[Any]:
    first = next(model.parameters(), torch.zeros(()))
    dtype = first.dtype if first.is_floating_point() else torch.float32
    maker = Maker(torch.device("cpu") if first.is_meta else first.device, dtype)
    is_transformers = hasattr(model, "config") and hasattr(model, "main_input_name")
    return _for_transformers(model, maker) if is_transformers else _for_any(model, maker)


def _for_transformers(model: Any, make: Maker) -> Iterator[dict[str, Any]]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    text = config.get_text_config()
    vocab = getattr(text, "vocab_size", None) or 100
    options: dict[str, Any] = {"use_cache": False} if "use_cache" in accepted else {}
    if "decoder_input_ids" in accepted:
        options["decoder_input_ids"] = make.ids(vocab, length=5)
    tokens = {"input_ids": make.ids(vocab)} if "input_ids" in accepted else {}
    media = [{key: make.floats(*shape)} for key, shape in _media_shapes(config) if key in accepted]
    placeholder = getattr(config, "image_token_id", None)
    images = [extra for extra in media if "pixel_values" in extra]
    if tokens and images and isinstance(placeholder, int):
        for count in _image_token_counts(config):
            text_ids = tokens["input_ids"].masked_fill(tokens["input_ids"] == placeholder, 5)
            ids = torch.cat([text_ids.new_full((BATCH, count), placeholder), text_ids], dim=1)
            yield options | images[-1] | {"input_ids": ids}
    if tokens and model.main_input_name == "input_ids":
        yield options | tokens
    for extra in media:
        yield options | extra
        if tokens:
            yield options | tokens | extra
    if tokens:
        # Some models pool or chunk their sequence, or look for its end.
        longer = make.ids(vocab, length=64)
        end = getattr(text, "eos_token_id", None)
        longer[:, -1] = end if isinstance(end, int) else longer[:, -1]
        yield options | {"input_ids": longer}


def _image_token_counts(config: Any) -> list[int]:
    """How many places an image may take in the text. Models state it in different ways."""
    names = ("mm_tokens_per_image", "num_query_tokens", "image_seq_length")
    counts = [getattr(config, name, None) for name in names]
    vision = getattr(config, "vision_config", None)
    size, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    if isinstance(size, int) and isinstance(patch, int):
        counts.append((size // patch) ** 2)
    return list(dict.fromkeys(count for count in counts if isinstance(count, int)))


def _media_shapes(config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    def setting(*names: str, default: Any) -> Any:
        parts = [getattr(config, key, None) for key in ("vision_config", "audio_config", "encoder")]
        found = (getattr(part, name, None) for part in (*parts, config) for name in names)
        return next(filter(None, found), default)

    size = setting("image_size", default=224)
    image = (setting("num_channels", default=3), *((size, size) if isinstance(size, int) else size))
    frames = setting("num_frames", "frames_per_clip", default=0)
    video = (BATCH, frames, *image)
    yield from [("pixel_values", video), ("pixel_values_videos", video)] if frames else []
    yield "pixel_values", (BATCH, *image)
    bins = setting(
        "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80
    )
    if length := setting("max_length", default=0) if hasattr(config, "num_mel_bins") else 0:
        yield "input_values", (BATCH, length, bins)
    yield "input_values", (BATCH, AUDIO_SAMPLES)
    yield "input_values", (BATCH, setting("audio_channels", default=1), AUDIO_SAMPLES)
    yield "input_features", (BATCH, bins, 2 * setting("max_source_positions", default=50))
    yield "input_features", (BATCH, 101, bins)


def _for_any(model: nn.Module, make: Maker) -> Iterator[Any]:
    """The first input is made from the model's layers, and the others from their names."""
    try:
        parameters = [*inspect.signature(model.forward).parameters.values()]
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    needed = [p.name for p in parameters if p.name in names[1:] and p.default is p.empty]
    # diffusers gives arguments a default of None, and then needs them.
    optional = [name for name in names[1:] if name not in needed and hasattr(model, "config")]
    wants_floats = bool(re.fullmatch(_FLOAT_INPUTS, "".join(names[:1])))
    for main in _main_inputs(model, make, wants_floats):
        named = {name: _by_name(name, model, main, make) for name in (*needed, *optional)}
        others = [_like(main, make) if named[name] is None else named[name] for name in needed]
        if extra := {name: named[name] for name in optional if named[name] is not None}:
            yield dict(zip([names[0], *needed], [main, *others], strict=True)) | extra
        yield (main, *others)


def _main_inputs(model: nn.Module, make: Maker, wants_floats: bool) -> Iterator[Tensor]:
    vocabs = [layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)]
    lengths = (LENGTH, 2, ModelSpec().context) if vocabs else ()
    ids = (make.ids(min(vocabs), length) for length in lengths)
    shapes = [
        shape for shape in dict.fromkeys(_float_shapes(model)) if math.prod(shape) <= _LARGEST
    ]
    floats = (make.floats(BATCH, *shape) for shape in shapes[:_MOST_SHAPES])
    return itertools.chain(floats, ids) if wants_floats else itertools.chain(ids, floats)


def _like(main: Tensor, make: Maker) -> Tensor:
    return make.floats(*main.shape) if main.is_floating_point() else main.flip(0)


def _by_name(name: str, model: nn.Module, main: Tensor, make: Maker) -> Any:
    """The input that an argument's name suggests, or None if it suggests nothing."""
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


def setting(model: nn.Module, *names: str) -> Any:
    """The first of these that the model's config states, or any of its modules."""
    configs = [getattr(model, name, None) for name in ("config", "default_cfg")]
    stated = [c if isinstance(c, Mapping) else getattr(c, "__dict__", {}) for c in configs]
    owners = [stated[0], *map(vars, model.modules()), stated[1]]
    values = (owner.get(name) for owner in owners for name in names)
    return next((v for v in values if v and isinstance(v, int | tuple | list)), None)


def _float_shapes(model: nn.Module) -> Iterator[Shape]:
    """Shapes for the main input, the likeliest first, from the first layers and stated sizes."""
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
    """Shapes that a diffusers config implies: images, video in either order, tokens or audio."""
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
