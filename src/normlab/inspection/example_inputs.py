"""Makes inputs for a model that came without any. The first that it accepts are used."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normlab.spec import ModelSpec

# Odd, so that no axis is mistaken for the width.
_BATCH, _LENGTH = 2, 7
_AUDIO_SAMPLES = 8000


def example_inputs(model: nn.Module) -> Iterator[Any]:
    first = next(model.parameters(), torch.zeros(()))
    dtype = first.dtype if first.is_floating_point() else torch.float32
    maker = _Maker(torch.device("cpu") if first.is_meta else first.device, dtype)
    is_transformers = hasattr(model, "config") and hasattr(model, "main_input_name")
    return _for_transformers(model, maker) if is_transformers else _for_any(model, maker)


class _Maker:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def ids(self, vocab: int, length: int = _LENGTH, batch: int = _BATCH) -> Tensor:
        """Ordinary tokens: the lowest and the highest ids are often special."""
        low, high = (5, min(vocab, 1000)) if vocab > 20 else (0, vocab)
        return torch.randint(low, high, (batch, length), generator=self.generator).to(self.device)


def _for_any(model: nn.Module, make: _Maker) -> Iterator[Any]:
    try:
        parameters = inspect.signature(model.forward).parameters.values()
        needed = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    except (TypeError, ValueError):
        needed = 1
    shapes: list[tuple[int, ...]] = []
    vocabs = [layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)]
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            shapes += [(_BATCH, layer.in_channels, side, side) for side in (32, 224)]
        elif isinstance(layer, nn.Linear):
            shapes.append((_BATCH, _LENGTH, layer.in_features))
    for length in (_LENGTH, 2, ModelSpec().context) if vocabs else ():
        yield tuple(make.ids(min(vocabs), length) for _ in range(max(1, needed)))
    for shape in list(dict.fromkeys(shapes))[:4]:
        yield tuple(make.floats(*shape) for _ in range(max(1, needed)))


def _for_transformers(model: Any, make: _Maker) -> Iterator[dict[str, Any]]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    text = config.get_text_config()
    vocab = getattr(text, "vocab_size", None) or 100
    options: dict[str, Any] = {"use_cache": False} if "use_cache" in accepted else {}
    if "decoder_input_ids" in accepted:
        options["decoder_input_ids"] = make.ids(vocab, length=5)
    tokens = {"input_ids": make.ids(vocab)} if "input_ids" in accepted else {}
    media = [
        {name: make.floats(*shape)} for name, shape in _media_shapes(config) if name in accepted
    ]
    placeholder = getattr(config, "image_token_id", None)
    images = [extra for extra in media if "pixel_values" in extra]
    if tokens and images and isinstance(placeholder, int):
        for count in _image_token_counts(config):
            text_ids = tokens["input_ids"].masked_fill(tokens["input_ids"] == placeholder, 5)
            ids = torch.cat([text_ids.new_full((_BATCH, count), placeholder), text_ids], dim=1)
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
    size, patch = (
        getattr(getattr(config, "vision_config", None), n, None)
        for n in ("image_size", "patch_size")
    )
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
    video = (_BATCH, frames, *image)
    yield from [("pixel_values", video), ("pixel_values_videos", video)] if frames else []
    yield "pixel_values", (_BATCH, *image)
    bins = setting(
        "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80
    )
    if length := setting("max_length", default=0) if hasattr(config, "num_mel_bins") else 0:
        yield "input_values", (_BATCH, length, bins)
    yield "input_values", (_BATCH, _AUDIO_SAMPLES)
    yield "input_values", (_BATCH, setting("audio_channels", default=1), _AUDIO_SAMPLES)
    yield "input_features", (_BATCH, bins, 2 * setting("max_source_positions", default=50))
    yield "input_features", (_BATCH, 101, bins)
