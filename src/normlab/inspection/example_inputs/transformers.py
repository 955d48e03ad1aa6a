"""Inputs for a transformers model, from its config."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from normlab.inspection.example_inputs.maker import AUDIO_SAMPLES, BATCH, Maker


def for_transformers(model: Any, make: Maker) -> Iterator[dict[str, Any]]:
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
