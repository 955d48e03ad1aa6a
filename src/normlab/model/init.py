"""Starting weights. Each comes from the seed and its own name, so all arms of a seed agree.

`normal` draws all from N(0, `init_std`), and `gpt2` divides both output projections by sqrt(2 x
depth). `xavier` is Xavier uniform in the blocks, and `deepnorm` multiplies all of that but the
queries and keys by (8 x depth)^(-1/4). `torch` takes torch's own defaults.
"""

import contextlib
import hashlib
import math
from collections.abc import Iterable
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
    with torch.no_grad():
        _draw_weights(model, rule.init if spec.init == "auto" else spec.init, seed)
        if spec.output_bias:
            model.output.bias.copy_(frequencies.log())
        if issubclass(rule, Admin) and spec.placement_args.get("profiled", rule.profiled):
            draw = torch.Generator().manual_seed(random_seed(seed, "profile"))
            tokens = frequencies.multinomial(_PROFILED_ROWS * spec.context, True, generator=draw)
            _profile_skips(model, tokens.view(_PROFILED_ROWS, -1))
    return model


def _draw_weights(model: Transformer, scheme: str, seed: int) -> None:
    spec = model.spec

    def stream(name: str) -> torch.Generator:
        return torch.Generator().manual_seed(random_seed(seed, name))

    def table(name: str, weight: Tensor) -> None:
        weight.normal_(0, 1.0 if scheme == "torch" else spec.init_std, generator=stream(name))

    def matrix(name: str, weight: Tensor, gain: float = 1.0) -> None:
        xavier = gain * math.sqrt(6 / sum(weight.shape))
        bounds = {"xavier": xavier, "deepnorm": xavier, "torch": 1 / math.sqrt(weight.shape[1])}
        if scheme in bounds:
            weight.uniform_(-bounds[scheme], bounds[scheme], generator=stream(name))
        else:
            weight.normal_(0, gain * spec.init_std, generator=stream(name))

    table("embedding", model.embedding.weight)
    if isinstance(model.positions, nn.Parameter):
        table("positions", model.positions)
    if not spec.tie_embeddings:
        (matrix if scheme == "torch" else table)("output", model.output.weight)
    inner = (8 * spec.depth) ** -0.25 if scheme == "deepnorm" else 1.0
    outer = (2 * spec.depth) ** -0.5 if scheme == "gpt2" else inner
    for number, block in enumerate(cast(Iterable[Block], model.blocks), start=1):
        name, attention, mlp = f"block{number}", block.attention, block.mlp
        query, key, value = attention.qkv.weight.chunk(3)
        matrix(f"{name}.query", query)
        matrix(f"{name}.key", key)
        matrix(f"{name}.value", value, inner)
        matrix(f"{name}.attention_out", attention.out.weight, outer)
        matrix(f"{name}.up", mlp.up.weight, inner)
        if mlp.gate is not None:
            matrix(f"{name}.gate", mlp.gate.weight, inner)
        matrix(f"{name}.mlp_out", mlp.out.weight, outer)
        own = {attention.qkv, attention.out, mlp.up, mlp.gate, mlp.out}
        for path, layer in block.named_modules():
            if spec.biases and layer in own:
                bound = 1 / math.sqrt(layer.in_features) if scheme == "torch" else 0.0
                layer.bias.uniform_(-bound, bound, generator=stream(f"{name}.{path}.bias"))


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
