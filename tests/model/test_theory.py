"""Xiong et al. 2020, in its own setting: one head, square Xavier matrices, no queries or keys."""

import statistics

import pytest
import torch
from torch.nn import functional

from normlab.core.spec import ModelSpec
from normlab.model.init import build_model
from normlab.model.placements.built_in import BUILT_IN

WIDTH, LENGTH = 128, 32


def xiong_model(placement, depth, seed):
    spec = ModelSpec(
        depth=depth,
        width=WIDTH,
        heads=1,
        mlp_ratio=1,
        activation="relu",
        init="xavier",
        init_std=WIDTH**-0.5,
        tie_embeddings=False,
    )
    model = build_model(spec, BUILT_IN[placement], torch.ones(64), seed)
    with torch.no_grad():
        for block in model.blocks:
            block.attention.qkv.weight[: 2 * WIDTH] = 0
    return model


def gaussian(seed):
    return torch.randn(2, LENGTH, WIDTH, generator=torch.Generator().manual_seed(seed))


def test_lemma_2_the_sum_entering_the_last_post_norm_has_squared_length_one_and_a_half_d():
    lengths = [[] for _ in range(8)]
    for seed in range(12):
        x = gaussian(seed)
        for seen, block in zip(lengths, xiong_model("post", 8, seed).blocks, strict=True):
            block.norms[1].register_forward_pre_hook(
                lambda _, inputs, seen=seen: seen.append(inputs[0].square().mean().item())
            )
            x = block(x)
    assert [statistics.fmean(seen) for seen in lengths] == pytest.approx([1.5] * 8, rel=0.08)


def test_lemma_2_the_pre_norm_stream_grows_linearly():
    lengths = torch.zeros(12)
    for seed in range(8):
        x = gaussian(seed)
        for index, block in enumerate(xiong_model("pre", 12, seed).blocks):
            x = block(x)
            lengths[index] += x.square().mean().item() / 8
    blocks = torch.arange(1, 13)
    assert ((1 + blocks / 2 <= lengths) & (lengths <= 1 + 3 * blocks / 2)).all()


def last_matrix_gradient(placement, depth):
    norms = []
    for seed in range(6):
        model, x = xiong_model(placement, depth, seed), gaussian(seed)
        for block in model.blocks:
            x = block(x)
        # The theorem is about the loss at one position.
        logits = model.output(model.final_norm(x))[:, -1]
        loss = functional.cross_entropy(logits, torch.tensor([3, 7]))
        norms.append(torch.autograd.grad(loss, model.blocks[-1].mlp.out.weight)[0].norm().item())
    return statistics.fmean(norms)


def test_theorem_1_the_last_gradient_is_flat_in_depth_for_post_norm_and_falls_for_pre_norm():
    post, pre = (last_matrix_gradient(p, 32) / last_matrix_gradient(p, 8) for p in ("post", "pre"))
    assert post == pytest.approx(1, rel=0.15)
    assert pre == pytest.approx((8 / 32) ** 0.5, rel=0.2)
