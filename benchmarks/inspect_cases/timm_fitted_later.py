"""More tiny timm models, model-labelled from timm 1.0.32's source."""

from functools import partial

from timm import models
from torch import nn

from inspect_cases.timm_fitted import MIXES, NO_FINAL, STAGES, SWIN, VIT, case


def coat():
    return models.CoaT(
        img_size=64,
        patch_size=4,
        embed_dims=(16, 32, 32, 32),
        serial_depths=(1, 1, 1, 1),
        parallel_depth=1,
    )


def efficientformer_v2():
    # The first two stages have no attention, and are left empty.
    return models.EfficientFormerV2(
        depths=(0, 0, 2, 1), img_size=64, embed_dims=(16, 16, 32, 48), num_vit=2
    )


def focalnet():
    return models.FocalNet(embed_dim=16, depths=(2, 2), use_post_norm=True, layerscale_value=1e-4)


def hiera():
    return models.Hiera(img_size=32, embed_dim=16, stages=(2, 1), q_pool=1, mask_unit_size=(4, 4))


def mobilevit_v2():
    stage = partial(models.mobilevit._mobilevitv2_block, d=1, s=2, transformer_depth=2)
    config = models.ByoModelCfg(
        blocks=(stage(c=32), stage(c=64)),
        stem_chs=16,
        stem_type="3x3",
        stem_pool="",
        downsample="",
        act_layer="silu",
    )
    return models.ByobNet(config)


def sequencer():
    return models.Sequencer2d(
        layers=(2, 1),
        patch_sizes=(4, 2),
        embed_dims=(16, 32),
        hidden_sizes=(8, 8),
        mlp_ratios=(3, 3),
    )


def visformer():
    return models.Visformer(
        img_size=64,
        init_channels=16,
        embed_dim=32,
        depth=(1, 2, 1),
        num_heads=2,
        spatial_conv="100",
        norm_layer=nn.BatchNorm2d,
        embed_norm=nn.BatchNorm2d,
    )


def vit_sam():
    return models.VisionTransformerSAM(
        **VIT, use_rel_pos=True, window_size=3, global_attn_indexes=(2,), neck_chans=16
    )


CASES = [
    # Four serial blocks, then one on each of three streams.
    case("coat", coat, "pre", 7, size=64),
    case(
        "deepseek_vit",
        partial(models.deepseek_vit.DeepseekVitEncoder, **VIT, downsample_ratio=2, out_features=32),
        "pre",
        3,
    ),
    # BatchNorm follows every projection.
    case("efficientformer_v2", efficientformer_v2, "branch-post", 3, MIXES, qk_norm=True, size=64),
    case("focalnet", focalnet, "branch-post", 4),
    case("hiera", hiera, "pre", 3),
    case("mambaout", partial(models.mambaout.MambaOut, depths=(2, 2), dims=(24, 48)), "pre", 4),
    # Its norms are GroupNorms. The strided convolutions have no skips.
    case("mobilevit_v2", mobilevit_v2, "pre", 4, MIXES),
    case("nest", partial(models.Nest, **STAGES, img_size=32, num_levels=2), "pre", 4),
    case(
        "pvt_v2",
        partial(models.PyramidVisionTransformerV2, **STAGES, sr_ratios=(2, 1), mlp_ratios=(4, 4)),
        "pre",
        4,
    ),
    case("sequencer", sequencer, "pre", 3),
    # Only the last block has a norm on the main road, which serves as the final norm.
    case("swin_v2_cr", partial(models.SwinTransformerV2Cr, **SWIN), "branch-post", 4, qk_norm=True),
    case("visformer", visformer, "pre", 4, MIXES, size=64),
    # The neck's first convolution reads the stream before any norm does.
    case("vit_sam", vit_sam, "pre", 3, NO_FINAL, final_norm=False),
    # The two class blocks take their feed-forward's skip after its norm. Queries and keys are
    # normalized along the tokens.
    case(
        "xcit",
        partial(models.Xcit, **VIT, tokens_norm=True),
        "mixed",
        5,
        MIXES,
        "skip-from-normalized",
        qk_norm=True,
    ),
]
