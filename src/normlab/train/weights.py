"""A finished run's weights, kept so that the model can be asked for predictions."""

from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from normlab.core.errors import DamagedFileError
from normlab.core.spec import ModelSpec
from normlab.core.store.files import replacing
from normlab.model.init import build_model
from normlab.model.placements.built_in import BUILT_IN
from normlab.train.data.corpus import Corpus
from normlab.train.language import likeliest_tokens


def save_weights(path: Path, model: nn.Module) -> None:
    weights = {n: w.detach().to("cpu", copy=True).contiguous() for n, w in model.named_parameters()}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(weights))


def predict_with(
    path: Path, spec: ModelSpec, corpus: Corpus, prompt: list[int], top: int
) -> list[tuple[str, float]]:
    with torch.random.fork_rng(devices=[]):
        model = build_model(spec, BUILT_IN[spec.placement], torch.ones(corpus.record.vocab), seed=0)
    try:
        saved = safetensors.torch.load(path.read_bytes())
        for name, weight in model.named_parameters():
            weight.data.copy_(saved[name])
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise DamagedFileError(f"{path} is damaged") from error
    return likeliest_tokens(model, torch.tensor(prompt[-spec.context :]), corpus, top)
