"""Tiny timm and vit-pytorch models, model-labelled from their source."""

from functools import partial

import torch
from timm import models
from timm.models._efficientnet_builder import decode_arch_def
from timm.models.csatv2 import CSATv2

from inspect_cases import Case
from inspect_cases.others_fitted import VIT, WIDTHS, model, noise
from inspect_cases.timm_fitted import MIXES, NO_FINAL, case

IMAGES = noise(2, 3, 16, 16)


def vit(path, config, placement, blocks, *faults, qk_norm=False, final_norm=True, inputs=IMAGES):
    name = f"vit_pytorch/{path.partition('.')[0]}"
    build = model(f"vit_pytorch.{path}", **config)
    return Case(name, build, inputs, placement, blocks, qk_norm, final_norm, frozenset(faults))


def csatv2():
    return CSATv2(dims=(32, 48), depths=(2, 1), transformer_depths=(2, 1))


def efficientvim():
    return models.efficientvim.EfficientViM(embed_dim=(32,), depths=(3,), state_dim=(9,))


def efficientvit_mit():
    # The stem and the first two stages only downsample.
    return models.efficientvit_mit.EfficientVit(
        widths=(16, 16, 16, 32, 48), depths=(0, 1, 1, 2, 1), head_dim=16, head_widths=(64, 64)
    )


def emo():
    # A stage's first unit downsamples and has no skip, so the first two stages have no sums.
    return models.emo.EMO(
        depths=(1, 1, 3, 2),
        embed_dims=(16, 16, 32, 48),
        dim_heads=(16,) * 4,
        window_sizes=(2,) * 4,
        version="v2",
    )


def iformer():
    return models.iformer.IFormer(
        dims=(32, 48), depths=(6, 3), attn_groups=(2, 1), attn_head_dim_reduction=(2, 4)
    )


def mobilenetv5():
    stages = [
        ["er_r1_k3_s2_e2_c16"],
        ["uir_r1_a5_k5_s2_e2_c32", *["mqa_r1_k3_h2_v2_s1_d16_c32", "uir_r1_a0_k0_s1_e2_c32"] * 2],
        ["uir_r1_a5_k5_s2_e2_c48", "mqa_r1_k3_h2_s1_d16_c48", "uir_r1_a0_k0_s1_e2_c48"],
    ]
    return models.mobilenetv5.MobileNetV5(
        decode_arch_def(stages),
        num_features=64,
        msfa_output_resolution=4,
        layer_scale_init_value=1e-5,
    )


def shvit():
    # Attention takes all the channels, so that its whole branch is behind its norm.
    return models.shvit.SHViT(embed_dim=(32, 48), partial_dim=(32, 48), depth=(1, 1))


def tiny_vit():
    # The first stage has no attention, and is left empty.
    return models.TinyVit(
        embed_dims=(16, 32, 48), depths=(0, 2, 1), num_heads=(1, 2, 2), window_sizes=(2, 2, 2)
    )


def tinynext():
    return models.tinynext.TinyNeXt(dims=(32, 48), depths=(2, 1), block_types=("former", "se"))


def mae():
    encoder = model("vit_pytorch.vit.ViT", **VIT, depth=2, pool="mean")()
    decoder = {"decoder_dim": 24, "decoder_depth": 2, "decoder_heads": 2, "decoder_dim_head": 16}
    return model("vit_pytorch.mae.MAE", encoder=encoder, **decoder)()


def packed_images():
    return ([[torch.randn(3, 16, 8), torch.randn(3, 8, 12)], [torch.randn(3, 16, 16)]],)


CASES = [
    # The pointwise convolutions have no skips, and the last reads the stream before any norm does.
    case(
        "convmixer",
        partial(models.ConvMixer, dim=32, depth=3, kernel_size=3, patch_size=4),
        "branch-post",
        3,
        NO_FINAL,
        final_norm=False,
    ),
    case("csatv2", csatv2, "pre", 3, size=64),
    # The mixer, a softmax over the tokens, is pre-norm. The other three end in a BatchNorm.
    case("efficientvim", efficientvim, "mixed", 3, MIXES, size=64),
    # The head's convolution reads the stream before any norm does.
    case(
        "efficientvit_mit",
        efficientvit_mit,
        "branch-post",
        3,
        MIXES,
        NO_FINAL,
        final_norm=False,
        size=64,
    ),
    # A block is one sum. Its convolution, with a skip and a BatchNorm, is inside the branch.
    case("emo", emo, "pre", 3, MIXES, size=64),
    # BatchNorm follows every projection, and opens the head.
    case("iformer", iformer, "branch-post", 3, MIXES, qk_norm=True),
    # Attention is pre-norm, and the feed-forward ends in a norm. The adapter opens with a
    # convolution, and at this size has no pooling between its last two norms.
    case("mobilenetv5", mobilenetv5, "mixed", 3, "double-norm", final_norm=False),
    # A BatchNorm follows the token mixer's sum, and another ends the feed-forward's branch.
    case("repvit", partial(models.RepVit, embed_dim=(32,), depth=(3,)), "mixed", 3),
    # Attention is a sandwich, and the rest branch-post. A block stands on each side of the merge.
    case("shvit", shvit, "mixed", 4, MIXES, qk_norm=True, size=128),
    # Each block has a BatchNorm on its main road, but after a convolution and not after a sum.
    case("tiny_vit", tiny_vit, "pre", 3, MIXES),
    # The depthwise convolution with a skip and no norm is a position encoding.
    case("tinynext", tinynext, "pre", 3, MIXES),
    vit("ats_vit.ViT", VIT | {"depth": 3, "max_tokens_per_depth": (16, 8, 4)}, "pre", 3),
    # The norm after attention is on the main road, and the feed-forward has no other.
    vit(
        "cct_3d.CCT",
        {
            "img_size": 16,
            "num_frames": 4,
            "embedding_dim": 32,
            "num_layers": 2,
            "num_heads": 2,
            "num_classes": 10,
        },
        "mixed",
        2,
        "skip-from-normalized",
        inputs=noise(2, 3, 4, 16, 16),
    ),
    # After each attention, the patches and the class tokens have a feed-forward each.
    vit(
        "jumbo_vit.JumboViT",
        VIT | {"depth": 3, "mlp_dim": 2, "jumbo_cls_k": 2, "jumbo_ff_mult": 1 / 32},
        "pre",
        3,
        "norm-mixes-positions",  # the jumbo token is two to attention, and one to its norm
    ),
    # Two blocks on each of two streams. A norm follows the fine stream's attention sum.
    vit(
        "look_vit.LookViT",
        {
            "dim": 32,
            "image_size": 16,
            "num_classes": 10,
            "depth": 2,
            "patch_size": 8,
            "highres_patch_size": 4,
            "heads": 2,
            "dim_head": 16,
            "cross_attn_heads": 2,
            "cross_attn_dim_head": 16,
        },
        "mixed",
        4,
    ),
    Case("vit_pytorch/mae", mae, IMAGES, "pre", 4, qk_norm=False, final_norm=True),
    # Each unit is a window block and a grid block. The last unit's convolution has a skip, and
    # ends in a BatchNorm.
    vit(
        "max_vit_with_registers.MaxViT",
        {"num_classes": 10, "dim": 16, "depth": (1, 2), "dim_head": 8, "window_size": 2},
        "mixed",
        6,
        MIXES,
        inputs=noise(2, 3, 32, 32),
    ),
    vit("na_vit.NaViT", VIT | {"depth": 2}, "pre", 2, qk_norm=True, inputs=packed_images),
    vit("normalized_vit.nViT", VIT | {"depth": 3}, "post", 3, qk_norm=True, final_norm=False),
    vit(
        "simple_vit_1d.SimpleViT",
        WIDTHS | {"seq_len": 32, "patch_size": 4, "depth": 2},
        "pre",
        2,
        inputs=noise(2, 3, 32),
    ),
    # The stream's unit vector only takes the parallel part out of the branch's output.
    vit("simple_vit_orthog_residual_update.SimpleViT", VIT | {"depth": 2}, "pre", 2),
    vit("simple_vit_with_specialized_cls.SimpleViT", VIT | {"depth": 3}, "pre", 3),
    # One block after each of the first two unfoldings, then two.
    vit(
        "t2t.T2TViT",
        WIDTHS | {"image_size": 16, "depth": 2, "channels": 4, "t2t_layers": ((2, 2),) * 3},
        "pre",
        4,
        inputs=noise(2, 4, 16, 16),
    ),
    vit("vit_5.ViT", VIT | {"depth": 2}, "pre", 2, qk_norm=True),
]
