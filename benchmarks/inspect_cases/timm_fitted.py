"""Tiny timm models that `inspect` may be fitted to, model-labelled from timm 1.0.32's source."""

from functools import partial

import torch
from timm import layers, models
from torch import nn

from inspect_cases import Case

MIXES = "norm-mixes-positions"
NO_FINAL = "missing-final-norm"
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}
MIXER = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "num_blocks": 3}
SWIN = {"img_size": 32, "embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4), "window_size": 4}
STAGES = {"embed_dims": (16, 32), "depths": (2, 2), "num_heads": (2, 4)}


def case(name, build, placement, blocks, *faults, qk_norm=False, final_norm=True, size=32):
    def images():
        return (torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0)),)

    return Case(
        f"timm/{name}", build, images, placement, blocks, qk_norm, final_norm, frozenset(faults)
    )


def efficientvit_msra():
    return models.EfficientVitMsra(
        img_size=128,
        embed_dim=(32, 64),
        key_dim=(8, 8),
        depth=(1, 1),
        num_heads=(2, 2),
        window_size=(4, 4),
    )


def eva02():
    return models.Eva(
        **VIT,
        qkv_fused=False,
        swiglu_mlp=True,
        scale_mlp=True,
        scale_attn_inner=True,
        use_rot_pos_emb=True,
    )


def gemma4_vit():
    return models.gemma4_vit.Gemma4VitEncoder(
        **VIT, head_dim=16, intermediate_size=64, position_embedding_size=8, pooling_kernel_size=2
    )


def hieradet_sam2():
    return models.hieradet_sam2.HieraDet(
        embed_dim=16, stages=(2, 1), q_pool=1, window_spec=(4, 2), global_att_blocks=(1,)
    )


def maxvit():
    config = models.MaxxVitCfg(
        embed_dim=(32, 64), depths=(1, 1), block_type=("M", "M"), stem_width=16, head_hidden_size=32
    )
    return models.MaxxVit(config, img_size=64)


def mvit_v2():
    config = models.MultiScaleVitCfg(depths=(2, 1), embed_dim=16, stride_kv_adaptive=(2, 2))
    return models.MultiScaleVit(config, img_size=32)


def naflexvit():
    config = models.NaFlexVitCfg(
        patch_size=8, embed_dim=32, depth=3, num_heads=2, global_pool="map"
    )
    return models.NaFlexVit(config)


def pit():
    return models.PoolingVisionTransformer(
        img_size=32, patch_size=8, stride=4, base_dims=(16, 16), depth=(2, 2), heads=(1, 2)
    )


def poolformer():
    return models.MetaFormer(
        depths=(2, 2),
        dims=(16, 32),
        downsample_norm=None,
        mlp_act=nn.GELU,
        mlp_bias=True,
        norm_layers=layers.GroupNorm1,
        layer_scale_init_values=1e-5,
        res_scale_init_values=None,
        use_mlp_head=False,
    )


def resmlp():
    source = models.mlp_mixer
    return models.MlpMixer(
        **MIXER, mlp_ratio=4, block_layer=source.ResBlock, norm_layer=source.Affine
    )


def gmlp():
    block = models.mlp_mixer.SpatialGatingBlock
    return models.MlpMixer(**MIXER, mlp_ratio=4, block_layer=block, mlp_layer=layers.GatedMlp)


def tnt():
    return models.TNT(
        img_size=32,
        patch_size=8,
        embed_dim=32,
        inner_dim=16,
        depth=2,
        num_heads_outer=2,
        legacy=True,
    )


def vit_parallel():
    block = models.vision_transformer.ParallelScalingBlock
    return models.VisionTransformer(**VIT, block_fn=block, qk_norm=True, qkv_bias=False)


def vit_relpos():
    block = models.vision_transformer_relpos.ResPostRelPosBlock
    return models.VisionTransformerRelPos(**VIT, block_fn=block, rel_pos_dim=16)


def vitamin():
    source = models.vitamin
    stem = source.MbConvStages(
        source.VitCfg(embed_dim=(24, 32, 48), depths=(1, 1, 1), stem_width=16)
    )
    return models.VisionTransformer(
        **VIT | {"img_size": 64, "patch_size": 1, "embed_dim": 48},
        embed_layer=partial(layers.HybridEmbed, backbone=stem, proj=False),
        mlp_layer=source.GeGluMlp,
        class_token=False,
        global_pool="avg",
    )


def volo():
    return models.VOLO(
        (1, 2), img_size=64, stem_hidden_dim=16, embed_dims=(16, 32), num_heads=(2, 4)
    )


CASES = [
    case("beit", partial(models.Beit, **VIT, use_rel_pos_bias=True, init_values=0.1), "pre", 3),
    # Three blocks on the patches, and two on the class token.
    case("cait", partial(models.Cait, **VIT), "pre", 5),
    case(
        "convit",
        partial(models.ConVit, **VIT | {"embed_dim": 8, "num_heads": 4}, local_up_to_layer=2),
        "pre",
        3,
    ),
    # Each unit of depth is a window block and a channel block.
    case("davit", partial(models.DaVit, **STAGES | {"depths": (1, 1)}, window_size=4), "pre", 4),
    case("deit", partial(models.VisionTransformerDistilled, **VIT), "pre", 3),
    # Pooling has no norm, its feed-forward ends in a BatchNorm, and the last block is pre-norm.
    case(
        "efficientformer",
        partial(models.EfficientFormer, depths=(1, 2), embed_dims=(16, 32), num_vit=1),
        "mixed",
        3,
        MIXES,
        size=56,
    ),
    # Two feed-forwards in each unit and two around the merge. BatchNorm follows every projection.
    case("efficientvit_msra", efficientvit_msra, "branch-post", 6, MIXES, qk_norm=True, size=128),
    case("eva02", eva02, "pre", 3),
    case("gemma4_vit", gemma4_vit, "sandwich", 3, NO_FINAL, qk_norm=True, final_norm=False),
    case("gmlp", gmlp, "pre", 3),
    case("hieradet_sam2", hieradet_sam2, "pre", 3),
    # BatchNorm follows every projection, and opens the head. One stage: a merge has no skip.
    case(
        "levit",
        partial(models.Levit, img_size=64, embed_dim=(32,), key_dim=8, depth=(3,), num_heads=(2,)),
        "branch-post",
        3,
        MIXES,
        qk_norm=True,
        size=64,
    ),
    # Each unit is a convolution behind a BatchNorm, a window block and a grid block.
    case("maxvit", maxvit, "pre", 4, MIXES, size=64),
    case("mlp_mixer", partial(models.MlpMixer, **MIXER), "pre", 3),
    # Queries and keys are projected, pooled and then normalized.
    case("mvit_v2", mvit_v2, "pre", 3, qk_norm=True),
    case("naflexvit", naflexvit, "pre", 3),
    case("pit", pit, "pre", 4),
    case("poolformer", poolformer, "pre", 4, MIXES),
    # The merger opens with the final norm.
    case("qwen3_vit", partial(models.qwen3_vit.Qwen3VitEncoder, **VIT, out_features=32), "pre", 3),
    # Its norms only scale and shift.
    case("resmlp", resmlp, "none", 3, NO_FINAL, final_norm=False),
    case("swin", partial(models.SwinTransformer, **SWIN), "pre", 4),
    case("swin_v2", partial(models.SwinTransformerV2, **SWIN), "branch-post", 4, qk_norm=True),
    # Two blocks on the pixels, and two on the patches.
    case("tnt", tnt, "pre", 4),
    case(
        "twins",
        partial(models.Twins, **STAGES, img_size=32, sr_ratios=(2, 1), wss=(4, 2)),
        "pre",
        4,
    ),
    case("vit_parallel", vit_parallel, "parallel", 3, qk_norm=True),
    case("vit_relpos", vit_relpos, "branch-post", 3),
    # The feed-forward opens with a norm of its own, right after the block's.
    case("vitamin", vitamin, "pre", 3, "double-norm", size=64),
    # One outlooker, two transformer blocks, and two on the class token.
    case("volo", volo, "pre", 5, size=64),
]
