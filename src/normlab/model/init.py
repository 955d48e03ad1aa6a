"""Starting weights. Each comes from the seed and its own name, so all arms of a seed agree."""

import contextlib
import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from normlab.core.spec import ModelSpec
from normlab.model.layers import MakeNorm
from normlab.model.placements.rules import Admin, Placement
from normlab.model.transformer import Block, Transformer
from normlab.probe.aside import evaluating

_PROFILED_ROWS = 8


def random_seed(seed: int, purpose: str) -> int:
    """A seed for one purpose, unrelated to the seeds for all others."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:8]) >> 1


def build_model(
    spec: ModelSpec,
    rule: type[Placement],
    frequencies: Tensor,
    seed: int,
    make_norm: MakeNorm | None = None,
) -> Transformer:
    """A fresh model for a vocabulary whose tokens have these frequencies.

    A placement's own layers keep the init that it gives them, drawn from the seed and the block.
    """

    def seed_block(number: int) -> None:
        torch.default_generator.manual_seed(random_seed(seed, f"block{number}.placement"))

    with torch.random.fork_rng(devices=[]):
        model = Transformer(spec, rule, len(frequencies), make_norm, seed_block)
    filler = _Filler(rule.init if spec.init == "auto" else spec.init, spec, seed)
    with torch.no_grad():
        filler.table("embedding", model.embedding.weight)
        if isinstance(model.positions, nn.Parameter):
            filler.table("positions", model.positions)
        for number, block in enumerate(model.blocks, start=1):
            assert isinstance(block, Block)
            filler.block(f"block{number}", block)
        if not spec.tie_embeddings:
            filler.output(model.output.weight)
        if spec.output_bias:
            model.output.bias.copy_(frequencies.log())
        if issubclass(rule, Admin) and spec.placement_args.get("profiled", rule.profiled):
            draw = torch.Generator().manual_seed(random_seed(seed, "profile"))
            tokens = frequencies.multinomial(_PROFILED_ROWS * spec.context, True, generator=draw)
            _profile_skips(model, tokens.view(_PROFILED_ROWS, -1))
    return model


def _profile_skips(model: Transformer, tokens: Tensor) -> None:
    """Admin's init: a skip's weight is the size of the previous sum, before its norm."""
    size = 0.0

    def set_skip(skip: Tensor, _layer: nn.Module, inputs: tuple[Tensor], branch: Tensor) -> None:
        nonlocal size
        # The paper's embeddings have unit variance. Smaller ones would drown in the branches.
        size = size or 1 / float(inputs[0].std())
        skip.fill_(size)
        size = math.sqrt((size * inputs[0]).var() + branch.var())

    with contextlib.ExitStack() as hooks, evaluating(model):
        for block in cast(Iterable[Any], model.blocks):
            skips = block.holder.lend({}).w
            for skip, layer in zip(skips, (block.attention, block.mlp), strict=True):
                hooks.enter_context(layer.register_forward_hook(partial(set_skip, skip)))
        model(tokens)


@dataclass(frozen=True)
class _Filler:
    scheme: str
    spec: ModelSpec
    seed: int

    def table(self, name: str, weight: Tensor) -> None:
        self._normal(name, weight, 1.0 if self.scheme == "torch" else self.spec.init_std)

    def output(self, weight: Tensor) -> None:
        if self.scheme == "torch":
            self._matrix("output", weight)
        else:
            self.table("output", weight)

    def block(self, name: str, block: Block) -> None:
        attention, mlp, depth = block.attention, block.mlp, self.spec.depth
        query, key, value = attention.qkv.weight.chunk(3)
        inner = (8 * depth) ** -0.25 if self.scheme == "deepnorm" else 1.0
        outer = (2 * depth) ** -0.5 if self.scheme == "gpt2" else inner
        self._matrix(f"{name}.query", query)
        self._matrix(f"{name}.key", key)
        self._matrix(f"{name}.value", value, inner)
        self._matrix(f"{name}.attention_out", attention.out.weight, outer)
        self._matrix(f"{name}.up", mlp.up.weight, inner)
        if mlp.gate is not None:
            self._matrix(f"{name}.gate", mlp.gate.weight, inner)
        self._matrix(f"{name}.mlp_out", mlp.out.weight, outer)
        own = {attention.qkv, attention.out, mlp.up, mlp.gate, mlp.out}
        for path, layer in block.named_modules():
            if isinstance(layer, nn.Linear) and self.spec.biases and layer in own:
                bound = 1 / math.sqrt(layer.in_features) if self.scheme == "torch" else 0.0
                self._uniform(f"{name}.{path}.bias", layer.bias, bound)

    def _matrix(self, name: str, weight: Tensor, gain: float = 1.0) -> None:
        fan_out, fan_in = weight.shape
        if self.scheme in ("xavier", "deepnorm"):
            self._uniform(name, weight, gain * math.sqrt(6 / (fan_in + fan_out)))
        elif self.scheme == "torch":
            self._uniform(name, weight, 1 / math.sqrt(fan_in))
        else:
            self._normal(name, weight, gain * self.spec.init_std)

    def _normal(self, name: str, weight: Tensor, std: float) -> None:
        weight.normal_(0, std, generator=self._stream(name))

    def _uniform(self, name: str, weight: Tensor, bound: float) -> None:
        weight.uniform_(-bound, bound, generator=self._stream(name))

    def _stream(self, name: str) -> torch.Generator:
        return torch.Generator().manual_seed(random_seed(self.seed, name))
