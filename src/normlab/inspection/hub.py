"""The ways to build a Hugging Face model for tracing, with or without its weights."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from normlab.inspection.reading import Subject
from normlab.train.user_models.bundle import Bundle, refusal
from normlab.train.user_models.hub import (
    import_transformers,
    load_config,
    load_pretrained,
    shrunken,
)

LARGEST_REAL = 250_000_000  # parameters; above it, a config is traced without weights


@dataclass(frozen=True)
class Hub:
    bundle: Bundle

    def subjects(self, args: Mapping[str, Any], pretrained: bool) -> Iterator[Subject]:
        """The ways to trace the model, best first. A later one is built only if it is asked for."""
        config = load_config(self.bundle, args)
        if pretrained:
            yield self._pretrained(config)
            return
        skeleton = self._build(config, "meta")
        size = sum(parameter.numel() for parameter in skeleton.parameters())
        if size <= LARGEST_REAL:
            note = "Built from the config with fresh weights; none were downloaded."
            yield Subject(self._build(config, "cpu"), None, "real", "fresh", notes=[note])
            return
        yield Subject(skeleton, None, "meta")
        yield Subject(skeleton.to(torch.bfloat16), None, "meta")  # some experts take nothing else
        small = shrunken(config, widest_mlp=32)
        if sum(p.numel() for p in self._build(small, "meta").parameters()) <= 4 * LARGEST_REAL:
            yield Subject(self._build(small, "cpu"), None, "shrunken", parameters=size)

    def _class_for(self, config: Any) -> Any:
        """The architecture that the config names, or else the most usual head."""
        transformers = import_transformers()
        remote = getattr(config, "auto_map", None) or {}
        for name in getattr(config, "architectures", None) or []:
            if not (remote and self.bundle.trust_remote_code) and hasattr(transformers, name):
                return getattr(transformers, name)
        for head in ("Seq2SeqLM", "MaskedLM", "CausalLM"):
            auto = getattr(transformers, f"AutoModelFor{head}")
            fits = head == "Seq2SeqLM" or not config.is_encoder_decoder
            if fits and (auto.__name__ in remote or type(config) in auto._model_mapping):
                return auto
        return transformers.AutoModel

    def _build(self, config: Any, device: str) -> nn.Module:
        config, kind = copy.deepcopy(config), self._class_for(config)
        try:
            with torch.device(device), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                model: nn.Module = (
                    kind.from_config(
                        config, dtype=torch.float32, trust_remote_code=self.bundle.trust_remote_code
                    )
                    if hasattr(kind, "from_config")
                    else kind._from_config(config, dtype=torch.float32)
                )
        except Exception as error:
            raise refusal(self.bundle.target, "build", error) from error
        return model

    def _pretrained(self, config: Any) -> Subject:
        model, notes = load_pretrained(self.bundle, self._class_for(config), config)
        return Subject(model, None, "real", "trained", notes=notes)
