"""The next 40 models of the lot in third_lot.py, model-labelled from the source before a reading.

From each package's list, in the order of `draw`, the next four after those that third_lot.py used
or passed over are taken. A draw gives way to the next only if it cannot be built small on a CPU
without downloads. Two did, darts/tirex2 and funasr/whisper_lid, since their constructors fetch a
pretrained model. Where a list runs out, one more is taken from each of the other packages that have
any left, in alphabetical order. darts had three left and speechbrain two, so diffusers, funasr and
mmpretrain give five each.

The conventions are those of drawn.py, drawn_next.py and third_lot.py. They need the packages of the
other case files, and no more.
"""

from pkgutil import resolve_name

import torch
from torch import nn

from inspect_cases.drawn import CLONED, FLOW, PICTURES, draw, grid, leaf, names_of, utterances
from inspect_cases.others_fitted import HEADS, VIT, dit, model, noise, noised, tokens
from inspect_cases.third_lot import (
    CANDIDATES,
    CHANNELS,
    COLUMNS,
    FRAMES,
    batch,
    darts,
    forecaster,
    funasr,
    mmpretrain,
    photographs,
    rows,
    spandrel,
    stand_in,
    tsai,
    widedeep,
)
from inspect_cases.third_lot import CASES as EARLIER
from inspect_cases.third_lot import PASSED_OVER as PASSED_OVER_EARLIER
from inspect_cases.unseen import DOUBLE, IMAGES, MIXES, NO_FINAL, SPEECH, case, speechbrain

PASSED_OVER = {"darts/tirex2", "funasr/whisper_lid"}
GONE = PASSED_OVER | PASSED_OVER_EARLIER | names_of(EARLIER)

FROM_NORMALIZED = "skip-from-normalized"

DECODER = {
    "vocab_size": 50,
    "encoder_output_size": 32,
    "attention_heads": 2,
    "linear_units": 64,
    "num_blocks": 2,
    "att_layer_num": 2,
    "kernel_size": 5,
}


def tsmixer():
    return forecaster(
        "tsmixer_model:_TSMixerModule",
        input_dim=3,
        output_dim=3,
        past_cov_dim=0,
        future_cov_dim=0,
        static_cov_dim=0,
        nr_params=1,
        hidden_size=32,
        ff_size=64,
        num_blocks=2,
        activation="ReLU",
        dropout=0.1,
        norm_type="LayerNorm",
        normalize_before=False,
    )


def transformer():
    return forecaster(
        "transformer_model:_TransformerModule",
        input_size=3,
        output_size=3,
        nr_params=1,
        d_model=32,
        nhead=2,
        num_encoder_layers=2,
        num_decoder_layers=2,
        dim_feedforward=64,
        dropout=0.1,
        activation="relu",
    )


def training_batch():
    (fields,) = batch(past_target=(64, 3), future_target=(6, 3))()
    fields.stage = darts("utils.data.torch_datasets.utils:ModuleStage.TRAIN")
    return (fields,)


def patchtst_fm():
    sizes = {"d_patch": 8, "d_model": 32, "n_head": 2, "n_layer": 3, "num_quantile": 9}
    return forecaster("patchtst_fm_model:_PatchTSTFMModule", context_length=128, **sizes)


def glyphs():
    return noised(
        2,
        4,
        8,
        8,
        prior_token_id=torch.randint(50, (2, 16)),
        prior_token_drop=torch.zeros(2, dtype=torch.bool),
        target_size=torch.full((2, 2), 8.0),
        crop_coords=torch.zeros(2, 2),
    )


def filmed():
    """Three frames, each with a camera's pose and its four intrinsics."""
    camera = torch.cat([torch.eye(4).flatten(), torch.tensor([4.0, 4.0, 2.0, 2.0])])
    return noised(
        2,
        4,
        3,
        4,
        4,
        timestep=torch.randint(1000, (2, 1, 3)),
        encoder_attention_mask=torch.ones(2, 6),
        camera_conditions=camera.repeat(2, 3, 1),
    )


def acoustics():
    """Ten encoded frames, and an embedding for each of twelve tokens."""
    memory, embeddings = torch.randn(2, 10, 32), torch.randn(2, 12, 32)
    return memory, torch.tensor([10, 10]), embeddings, torch.tensor([12, 12])


def sond():
    # The encoder imports two names from places where the package no longer has them.
    stand_in("funasr.models.encoder.abs_encoder", AbsEncoder=nn.Module)
    leaf("funasr.models.ctc:").CTC = leaf("funasr.models.ctc.ctc:CTC")
    return funasr(
        "sond.encoder.self_attention_encoder:SelfAttentionEncoder",
        **FRAMES | {"input_size": 32},
        linear_units=64,
        input_layer="pe",
    )()


def levit():
    """It turns down sizes given directly, so a small set is entered among its named ones."""
    sizes = {"embed_dims": [32], "num_heads": [2], "depths": [3], "key_dims": [8]}
    mmpretrain("levit:LeViT.arch_zoo.update", small=sizes)()
    return mmpretrain("levit:LeViT", arch="small", img_size=64)()


def fastspeech2():
    stack = {"num_layers": 2, "num_head": 2, "ffn_dim": 64, "dropout": 0.1}
    stack |= dict.fromkeys(["d_model", "k_dim", "v_dim"], 32)
    return speechbrain(
        "FastSpeech2:FastSpeech2",
        **{f"{side}_{key}": value for side in ("enc", "dec") for key, value in stack.items()},
        **{f"{name}_pred_kernel_size": 3 for name in ("dur", "pitch", "energy")},
        normalize_before=False,
        ffn_type="1dcnn",
        ffn_cnn_kernel_size_list=[3, 1],
        n_char=50,
        n_mels=16,
        postnet_embedding_dim=24,
        postnet_kernel_size=5,
        postnet_n_convolutions=3,
        postnet_dropout=0.1,
        padding_idx=0,
        variance_predictor_dropout=0.1,
    )()


def phonemes():
    """Tokens with their durations, and each frame's pitch and energy, as in training."""
    return *tokens(), torch.full((2, 12), 2), torch.rand(2, 24), torch.rand(2, 24)


def resepformer():
    stack = speechbrain("resepformer:SBTransformerBlock_wnormandskip", **SPEECH, num_layers=2)
    return speechbrain(
        "resepformer:ResourceEfficientSeparator",
        input_dim=32,
        layer=2,
        segment_size=8,
        mem_type="av",
        seg_model=stack(),
        mem_model=stack(),
    )()


def halonet():
    source = resolve_name("timm.models.byobnet")
    config = source.ByoModelCfg(
        blocks=(
            source.ByoBlockCfg(type="bottle", d=2, c=32, s=1, gs=0, br=0.5),
            source.ByoBlockCfg(type="self_attn", d=2, c=64, s=2, gs=0, br=0.5),
        ),
        stem_type="tiered",
        self_attn_layer="halo",
        self_attn_kwargs={"block_size": 4, "halo_size": 1, "num_heads": 2},
    )
    return source.ByobNet(config, num_classes=10)


def other_tsai(path, **config):
    """A model of tsai's that does not take the sizes which `tsai` gives."""

    def build():
        tsai("TST:TST", seq_len=24)()  # it puts the stand-ins in place
        return leaf(f"tsai.models.{path}")(c_out=10, **config)

    return build


def vit(path):
    return model(f"vit_pytorch.{path}", **VIT, depth=3)


CASES = [
    # As in neuralforecast's TSMixerx, a feed-forward with a projected skip opens the first block,
    # and each LayerNorm spans time and features.
    case("darts/tsmixer", tsmixer, batch(past_target=(64, 3)), "post", 2, MIXES, final_norm=False),
    # The copied layers are drawn again, and each stack's own norm follows the last sum's. In
    # training the decoder runs once.
    case("darts/transformer", transformer, training_batch, "post", 4, DOUBLE),
    # The input is standardized along time. The lone MLPs at both ends, with projected skips, are
    # not counted.
    case(
        "darts/patchtst_fm",
        patchtst_fm,
        batch(past_target=(64, 3)),
        "pre",
        3,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # Two blocks on each of two streams, but the text's last never reaches the output.
    case(
        "diffusers/glm_image",
        dit(
            "GlmImageTransformer2DModel",
            **HEADS,
            out_channels=4,
            text_embed_dim=32,
            time_embed_dim=16,
            condition_dim=4,
            prior_vq_quantizer_codebook_size=50,
        ),
        glyphs,
        "pre",
        3,
        qk_norm=True,
    ),
    # Cross-attention reads the stream without a norm. The first block's attention is a gated delta
    # rule, whose keys start at zero, and the second's a softmax.
    case(
        "diffusers/sana_wm",
        dit(
            "SanaWMTransformer3DModel",
            hidden_size=32,
            num_attention_heads=2,
            linear_head_dim=16,
            softmax_every_n=2,
            caption_channels=32,
        ),
        filmed,
        "mixed",
        2,
        qk_norm=True,
    ),
    # Two pre-norm blocks on each of two streams, then two parallel blocks.
    case(
        "diffusers/bria",
        dit("BriaTransformer2DModel", **FLOW, axes_dims_rope=[4, 6, 6]),
        grid,
        "mixed",
        6,
        qk_norm=True,
    ),
    # Two blocks refine the text. Two pre-norm blocks on each stream follow, then two parallel ones.
    case(
        "diffusers/hunyuan_image",
        dit(
            "HunyuanImageTransformer2DModel",
            **HEADS,
            out_channels=4,
            num_single_layers=2,
            text_embed_dim=32,
            rope_axes_dim=(8, 8),
        ),
        lambda: noised(2, 4, 4, 4, encoder_attention_mask=torch.ones(2, 6)),
        "mixed",
        8,
        qk_norm=True,
    ),
    case(
        "diffusers/skyreels_v2",
        dit(
            "SkyReelsV2Transformer3DModel",
            **HEADS,
            out_channels=4,
            text_dim=32,
            freq_dim=16,
            ffn_dim=64,
        ),
        lambda: noised(2, 4, 2, 6, 6),
        "pre",
        2,
        qk_norm=True,
    ),
    # A block is two sums: an MLP and a convolution in one branch, then cross-attention. A last MLP
    # has no skip, and its norm is the first to read the stream.
    case(
        "funasr/e_paraformer",
        funasr("e_paraformer.decoder:ParaformerSANMDecoder", **DECODER),
        acoustics,
        "pre",
        2,
    ),
    # As the one before, but the last sum holds a second cross-attention, behind its own norm.
    case(
        "funasr/contextual_paraformer",
        funasr("contextual_paraformer.decoder:ContextualParaformerDecoder", **DECODER),
        lambda: (*acoustics(), torch.randn(2, 5, 32)),
        "pre",
        2,
    ),
    case("funasr/sond", sond, lambda: (torch.randn(2, 24, 32), torch.tensor([24, 24])), "pre", 2),
    # Each sublayer opens with a norm and takes its skip after it, so the norms are on the main
    # road. The encoder's own reads the last sum. It defines `__call__`, and no forward.
    case(
        "funasr/eend",
        funasr(
            "eend.encoder:EENDOLATransformerEncoder", idim=16, n_layers=3, n_units=32, e_units=64
        ),
        noise(2, 24, 16),
        "post",
        3,
        FROM_NORMALIZED,
    ),
    # Attention and a gated MLP share a sum between two feed-forwards. A norm on the main road
    # closes each block, and the encoder's own follows the last.
    case(
        "funasr/e_branchformer",
        funasr(
            "e_branchformer.encoder:EBranchformerEncoder",
            **FRAMES,
            cgmlp_linear_units=64,
            cgmlp_conv_kernel=5,
            linear_units=64,
            use_ffn=True,
            macaron_ffn=True,
        ),
        utterances,
        "mixed",
        2,
        DOUBLE,
    ),
    # A BatchNorm opens each branch, and a LayerNorm ends each stage. The mixer's own skip, of its
    # normalized input, is inside the branch.
    case(
        "mmpretrain/van",
        mmpretrain(
            "van:VAN",
            arch={"embed_dims": [16, 32], "depths": [2, 2], "ffn_ratios": [2, 2]},
            out_indices=(1,),
        ),
        noise(2, 3, 32, 32),
        "pre",
        4,
        MIXES,
    ),
    # Its norms are GroupNorms.
    case(
        "mmpretrain/poolformer",
        mmpretrain(
            "poolformer:PoolFormer", arch={"layers": [2, 2], "embed_dims": [16, 32]}, out_indices=2
        ),
        noise(2, 3, 32, 32),
        "pre",
        4,
        MIXES,
    ),
    # As in timm's, the first stage has no attention and is left empty. Each block has a BatchNorm
    # on its main road, but after a convolution and not after a sum.
    case(
        "mmpretrain/tinyvit",
        mmpretrain(
            "tinyvit:TinyViT",
            arch={"channels": [16, 32, 48], "num_heads": [1, 2, 2], "depths": [0, 2, 1]},
            img_size=(64, 64),
            window_size=[4, 4, 4],
            out_indices=2,
        ),
        PICTURES,
        "pre",
        3,
        MIXES,
    ),
    # Two stages of two blocks, each of which ends in a norm. The convolutions around them have
    # BatchNorms and no skips.
    case(
        "mmpretrain/mobilevit",
        mmpretrain(
            "mobilevit:MobileViT",
            arch=[["mobilevit", width, 2, 32, 64, 2, 2] for width in (24, 48)],
            out_indices=(1,),
        ),
        noise(2, 3, 32, 32),
        "pre",
        4,
        MIXES,
    ),
    # BatchNorm follows every projection. One stage, as in timm's, but the backbone has no head.
    case(
        "mmpretrain/levit",
        levit,
        PICTURES,
        "branch-post",
        3,
        MIXES,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    # The first attention has no norm, and nor has the embedding.
    case(
        "pytorch_widedeep/ft_transformer",
        widedeep("tabular.transformers.ft_transformer:FTTransformer", **COLUMNS, n_heads=2),
        rows,
        "mixed",
        4,
        NO_FINAL,
        final_norm=False,
    ),
    # Only with this option does a layer have a skip, and the third, which pools, never has. There
    # is no feed-forward, so each attention is a block. The shared LSTM is on the main road.
    case(
        "pytorch_widedeep/stacked_attentive_rnn",
        widedeep(
            "text.rnns.stacked_attentive_rnn:StackedAttentiveRNN",
            vocab_size=50,
            embed_dim=32,
            hidden_dim=32,
            with_addnorm=True,
        ),
        tokens,
        "post",
        2,
        final_norm=False,
    ),
    # Each level is a cross-attention block and a self-attention block. As in ExcelFormer, a block
    # opens with a norm on the main road, and its feed-forward has a norm inside the skip.
    case(
        "pytorch_widedeep/tab_perceiver",
        widedeep(
            "tabular.transformers.tab_perceiver:TabPerceiver",
            **COLUMNS,
            n_latents=6,
            latent_dim=32,
            n_latent_blocks=1,
            n_perceiver_blocks=2,
        ),
        rows,
        "mixed",
        4,
        FROM_NORMALIZED,
        final_norm=False,
    ),
    case(
        "pytorch_widedeep/tab_transformer",
        widedeep("tabular.transformers.tab_transformer:TabTransformer", **COLUMNS, n_heads=2),
        rows,
        "post",
        4,
        final_norm=False,
    ),
    # In each of seven stages a block takes half of the channels, and a projection reads its stream.
    # The skip around it is no block, nor is the lone residual convolution on the other half.
    case(
        "spandrel/scunet",
        spandrel("SCUNet.__arch.SCUNet:SCUNet", config=[1] * 7, input_resolution=64),
        photographs(64),
        "pre",
        7,
        NO_FINAL,
        final_norm=False,
    ),
    # Its groups are as SwinIR's. Three attentions share a sum, and the dictionary's is a cosine.
    # The dictionary's update, with an InstanceNorm over the pixels and no matrix, is no block.
    case(
        "spandrel/atd",
        spandrel(
            "ATD.__arch.atd_arch:ATD",
            img_size=8,
            embed_dim=32,
            depths=(2, 2),
            num_heads=(2, 2),
            window_size=4,
            category_size=16,
            num_tokens=12,
            reducted_dim=8,
        ),
        photographs(8),
        "pre",
        4,
        MIXES,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    # Its groups are as SwinIR's. A second skip, with a small learned scale, goes around each block.
    # At a smaller width the position bias would have norms of one or two features.
    case(
        "spandrel/rgt",
        spandrel(
            "RGT.__arch.rgt:RGT",
            img_size=32,
            embed_dim=128,
            depth=[2, 2],
            num_heads=[2, 2],
            mlp_ratio=1.0,
            upscale=1,
            split_size=[4, 4],
        ),
        photographs(32),
        "pre",
        4,
        NO_FINAL,
        "skip-counted-twice",
        final_norm=False,
    ),
    # A layer is a local block, whose experts' sums are inside the branch, and a global one. It
    # takes more than one example only in training mode, as built.
    case(
        "spandrel/seemore",
        spandrel(
            "SeemoRe.__arch.seemore_arch:SeemoRe",
            scale=2,
            num_experts=3,
            num_layers=2,
            embedding_dim=16,
        ),
        photographs(16),
        "pre",
        4,
    ),
    # Each stack's own norm follows the last sum's. The lone residual convolutions that refine the
    # spectrogram are not counted.
    case("speechbrain/fastspeech2", fastspeech2, phonemes, "post", 4, DOUBLE),
    # Two stacks, copies of one, run within the segments. One between them attends across the whole
    # batch's segments. Each ends in its own norm, then one over time. Their skips are no blocks.
    case(
        "speechbrain/resepformer",
        resepformer,
        noise(2, 32, 20),
        "post",
        6,
        CLONED,
        DOUBLE,
        "mixes-batch",
        MIXES,
    ),
    # The smallest hybrid takes only ResNet's stem, which has a GroupNorm.
    case(
        "timm/vit_hybrid",
        model(
            "timm.models.vision_transformer_hybrid:vit_tiny_r_s16_p8_224",
            img_size=64,
            patch_size=4,
            embed_dim=32,
            depth=3,
            num_heads=2,
            num_classes=10,
        ),
        PICTURES,
        "pre",
        3,
        MIXES,
    ),
    # Its sublayers are placed as BoTNet's are.
    case("timm/halonet", halonet, PICTURES, "branch-post", 4, MIXES, NO_FINAL, final_norm=False),
    # Four blocks are ConvNeXt's. In three more, queries and keys are normalized along the tokens,
    # and the MLP skips from before attention.
    case(
        "timm/edgenext",
        model(
            "timm.models.edgenext:EdgeNeXt",
            dims=(16, 24, 36, 48),
            depths=(1, 2, 2, 2),
            heads=(2,) * 4,
            num_classes=10,
        ),
        PICTURES,
        "unknown",
        7,
        MIXES,
        "skip-bypasses-sublayer",
        qk_norm=True,
    ),
    # A block is one sum, with a LayerNorm in mid-branch.
    case(
        "timm/convnext",
        model(
            "timm.models.convnext:ConvNeXt",
            depths=(1, 1, 2, 1),
            dims=(16, 24, 32, 48),
            num_classes=10,
        ),
        PICTURES,
        "unknown",
        5,
    ),
    # The input is standardized along time. A BatchNorm follows each sum.
    case(
        "tsai/patchtst",
        tsai("PatchTST:PatchTST", seq_len=24, n_heads=2, d_ff=64, patch_len=8, stride=4),
        CHANNELS,
        "post",
        2,
        MIXES,
        final_norm=False,
    ),
    # The norm beside the head is for the continuous columns, which do not enter the stack.
    case(
        "tsai/tab_transformer",
        other_tsai(
            "TabTransformer:TabTransformer",
            classes=dict.fromkeys("abcde", range(50)),
            cont_names=list("wxyz"),
            n_layers=3,
            n_heads=2,
        ),
        lambda: (*rows(), torch.randn(2, 4)),
        "post",
        3,
        final_norm=False,
    ),
    # A block is one sum, whose branch is a norm, attention, a norm and an MLP, and a layer is two.
    # The final norm is a BatchNorm, which follows a mean over the latents.
    case(
        "tsai/ts_perceiver",
        other_tsai(
            "TSPerceiver:TSPerceiver",
            c_in=3,
            seq_len=24,
            n_latents=6,
            d_latent=32,
            n_layers=2,
            self_n_heads=2,
        ),
        CHANNELS,
        "pre",
        4,
        MIXES,
    ),
    # The depth is fixed. A norm follows each sum, and attention's branch ends in one more. The stem
    # has BatchNorms.
    case(
        "tsai/convtran",
        tsai("ConvTranPlus:ConvTranPlus", seq_len=24, dim_ff=64),
        CHANNELS,
        "post",
        1,
        MIXES,
        final_norm=False,
    ),
    # The second output is a loss over the batch, and no example's own.
    case("vit_pytorch/vit_with_decorr", vit("vit_with_decorr:ViT"), IMAGES, "pre", 3),
    # The final norm follows a mean over the tokens.
    case(
        "vit_pytorch/simple_flash_attn_vit",
        vit("simple_flash_attn_vit:SimpleViT"),
        IMAGES,
        "pre",
        3,
    ),
    # In training mode each example keeps a random half of its own patches.
    case(
        "vit_pytorch/simple_vit_with_patch_dropout",
        vit("simple_vit_with_patch_dropout:SimpleViT"),
        IMAGES,
        "pre",
        3,
    ),
    case(
        "vit_pytorch/simple_vit_with_sparse_gating",
        vit("simple_vit_with_sparse_gating:SimpleViTWithSparseGating"),
        IMAGES,
        "pre",
        3,
    ),
]

assert sorted(each.name for each in CASES) == sorted(draw(CANDIDATES, "third_lot", GONE))
