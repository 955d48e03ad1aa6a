"""The next 40 models of the lot in drawn.py, model-labelled from the source before a reading.

From each package's list, in the order of `draw`, the next four after those that drawn.py used or
passed over are taken. A draw gives way to the next only if it cannot be built small on a CPU
without downloads. One did, espnet/longformer, whose attention comes from a package that is not on
PyPI. Where a list runs out, one more is taken from each of the other packages that have any left,
in alphabetical order. monai had one left and torchtune three, so diffusers, espnet, timm and
vit_pytorch give five each.

The conventions are those of drawn.py. A residual path with an activation on it and no norm counts
as clear for `missing-final-norm`. A gain of zero that closes a branch is no `broken-norm`.

They need the packages of the other case files, and this dependency:

pip install --no-deps linear-attention-transformer==0.19.1
"""

import contextlib
import io
from pkgutil import resolve_name
from types import SimpleNamespace

import torch
from torch import nn

from inspect_cases.drawn import (
    CANDIDATES,
    CLONED,
    PICTURES,
    RECBOLE,
    SIGNALS,
    SPEECH,
    UNET,
    braindecode,
    draw,
    histories,
    leaf,
    names_of,
    neuralforecast,
    torchtune,
    utterances,
    windows,
)
from inspect_cases.drawn import CASES as EARLIER
from inspect_cases.others_fitted import HEADS, VIT, WIDTHS, dit, model, noise, noised, tokens
from inspect_cases.unseen import (
    DOUBLE,
    IMAGES,
    LARGE_LOGITS,
    MIXES,
    NO_FINAL,
    SERIES,
    case,
    part,
    pypots,
)

PASSED_OVER = {"espnet/longformer", "monai/transchex", "pypots/moment"}
GONE = PASSED_OVER | names_of(EARLIER)

DECODER = {**SPEECH, "vocab_size": 50, "encoder_output_size": 32}
STREAMING = {
    **SPEECH,
    "input_size": 16,
    "output_size": 32,
    "block_size": 8,
    "hop_size": 4,
    "look_ahead": 2,
}
TORCHAO = ["torchao", "torchao.dtypes", "torchao.dtypes.nf4tensor"]


def biot():
    path = "linear_attention_transformer.linear_attention_transformer:LinearAttentionTransformer"
    stack = part(path, ["product_key_memory"])
    resolve_name("linear_attention_transformer").LinearAttentionTransformer = stack
    return braindecode("biot:BIOT", emb_size=32, att_num_heads=2, n_layers=3)()


def attn_sleep():
    stubs = ["h5py", "mne", "mne.filter", "mne.utils", "sklearn", "sklearn.utils"]
    stubs += ["torchaudio", "torchaudio.functional"]
    # The width is the length of the stem's output, which is 32 for this many samples.
    return leaf("braindecode.models.attn_sleep:AttnSleep", stubs)(
        n_outputs=4, n_chans=1, n_times=1150, sfreq=100, d_model=32, d_ff=64, n_attn_heads=2
    )


def nucleus():
    network = dit(
        "NucleusMoEImageTransformer2DModel",
        **HEADS,
        num_layers=3,
        out_channels=1,
        joint_attention_dim=32,
        axes_dims_rope=(4, 6, 6),
        mlp_ratio=6.0,
        dense_moe_strategy="leave_first_block_dense",
        num_experts=4,
        moe_intermediate_dim=32,
        capacity_factors=2.0,
    )()
    for name, weight in network.named_parameters():
        if ".experts." in name:  # the constructor leaves these as empty memory
            nn.init.normal_(weight, std=0.1)
    return network


def transcript():
    return torch.randn(2, 10, 32), torch.tensor([10, 10]), *tokens(), torch.tensor([12, 12])


def covariates(future=0):
    def inputs():
        known = torch.randn(2, 30, future) if future else None
        series = torch.randn(2, 24, 1 if future else 3)
        return ({"insample_y": series, "futr_exog": known, "hist_exog": None, "stat_exog": None},)

    return inputs


def gaps():
    return {"X": torch.randn(2, 12, 5), "missing_mask": torch.rand(2, 12, 5).round()}


def raindrop():
    # torch_scatter has to be compiled, and torch_geometric has the same sum in plain torch.
    scatter = resolve_name("torch_geometric.utils:scatter")
    stubs = ["sklearn", "torch_scatter", "torch_sparse"]
    part("pypots.nn.modules.raindrop.layers", stubs).scatter = scatter
    sizes = {**SERIES, "d_model": 16, "n_features": 4, "n_classes": 3, "max_len": 12}
    return pypots("raindrop:BackboneRaindrop", **sizes)()


def etsformer():
    error = pypots("loss:MAE")
    return leaf("pypots.imputation.etsformer.core:_ETSformer", ["sklearn"])(
        n_steps=12,
        n_features=5,
        n_encoder_layers=3,
        n_decoder_layers=3,
        d_model=32,
        n_heads=2,
        d_ffn=64,
        dropout=0.1,
        top_k=2,
        ORT_weight=1,
        MIT_weight=1,
        training_loss=error(),
        validation_metric=error(),
    )


def recbole(path, unused="", **extra):
    """As in drawn.py, with a fuller dataset. `unused` names settings that no layer depends on."""

    def build():
        stubs = ["colorama", "colorlog", "texttable", "recbole.data", "recbole.data.interaction"]
        network = leaf(f"recbole.model.sequential_recommender.{path}", stubs)
        dataset = SimpleNamespace(
            num=lambda field: 50,
            item_num=50,
            inter_feat={"item": torch.arange(50)},
            get_item_feature=dict,
        )
        with contextlib.redirect_stdout(io.StringIO()):
            return network(RECBOLE | dict.fromkeys(unused.split()) | extra, dataset)

    return build


def metaformer(*mixers):
    def build():
        source = resolve_name("timm.models.metaformer")
        norms = {"SepConv": source.LayerNorm2dNoBias, "Attention": source.LayerNormNoBias}
        return source.MetaFormer(
            depths=(2, 2),
            dims=(32, 64),
            token_mixers=[getattr(source, mixer) for mixer in mixers],
            norm_layers=[norms[mixer] for mixer in mixers],
            res_scale_init_values=(None, 1.0),
            num_classes=10,
        )

    return build


def botnet():
    source = resolve_name("timm.models.byobnet")
    config = source.ByoModelCfg(
        blocks=(
            source.ByoBlockCfg(type="bottle", d=2, c=32, s=1, gs=0, br=0.5),
            source.ByoBlockCfg(type="self_attn", d=2, c=64, s=2, gs=0, br=0.5),
        ),
        stem_type="tiered",
        fixed_input_size=True,
        self_attn_layer="bottleneck",
    )
    return source.ByobNet(config, img_size=64, num_classes=10)


def nextvit():
    """NextViT fixes its widths, up to 1024, so one narrow stage is put together from its parts."""
    source = resolve_name("timm.models.nextvit")
    kinds = [source.NextConvBlock, source.NextConvBlock, source.NextTransformerBlock]
    return nn.Sequential(
        source.ConvNormAct(3, 16, stride=2),
        source.NextStage(16, [32, 32, 64], kinds, sr_ratio=2, mix_block_ratio=0.5, head_dim=16),
        nn.BatchNorm2d(64),
        source.ClassifierHead(64, 10),
    )


def builders(*names):
    """Import these models' builders in turn, past the tokenizers, and return the last."""
    return [leaf(f"torchtune.models.{name}._component_builders:", TORCHAO) for name in names][-1]


def gemma2():
    builders("gemma")
    return torchtune("gemma2", head_dim=16)()


def llama_vision():
    source = builders("clip", "llama3", "llama3_1", "llama3_2_vision")
    encoder = source.llama3_2_vision_encoder(
        patch_size=4,
        num_heads=2,
        clip_embed_dim=32,
        clip_num_layers=2,
        clip_hidden_states=[1],
        num_layers_projection=2,
        decoder_embed_dim=32,
        tile_size=16,
    )
    decoder = source.llama3_2_vision_decoder(
        vocab_size=50,
        num_layers=2,
        fusion_interval=2,
        num_special_tokens=2,
        num_heads=2,
        num_kv_heads=1,
        embed_dim=32,
        max_seq_len=16,
        encoder_max_seq_len=17,
        intermediate_dim=64,
    )
    fusion = resolve_name("torchtune.modules.model_fusion:DeepFusionModel")
    return fusion(decoder, encoder, decoder_trainable=True, encoder_trainable=True)


def t5():
    return builders("t5").t5_encoder(
        embed_dim=32,
        mlp_dim=64,
        num_heads=2,
        head_dim=16,
        num_layers=3,
        rel_pos_num_buckets=8,
        rel_pos_max_dist=16,
        vocab_size=50,
        norm_eps=1e-6,
        max_seq_len=12,
    )


def vit_nd(name):
    def build():
        # FlexAttention cannot train on a CPU, so the package's own plain attention is chosen.
        resolve_name("vit_pytorch.vit_nd_masking").flex_attention_supported = lambda device: False
        network = resolve_name(f"vit_pytorch.{name}:ViTND")
        return network(**WIDTHS, ndim=2, input_shape=16, patch_size=4, depth=3)

    return build


CASES = [
    # The stem has a BatchNorm.
    case(
        "braindecode/eegconformer",
        braindecode("eegconformer:EEGConformer", n_filters_time=32, att_depth=3, att_heads=2),
        SIGNALS,
        "pre",
        3,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # Queries and keys each pass a softmax, which is no norm.
    case("braindecode/biot", biot, SIGNALS, "pre", 3, NO_FINAL, final_norm=False),
    # A convolution on the main road opens each block, and keys and values are read from before it,
    # without the norm. The layers are copies of one. The stem, with BatchNorms, has a lone skip.
    case("braindecode/attn_sleep", attn_sleep, noise(2, 1, 1150), "pre", 2, CLONED, MIXES),
    # Each of two windows has pre-norm attention, then two convolutions that end in a BatchNorm and
    # an activation. No feed-forward parts them, so a window is one block.
    case(
        "braindecode/atcnet",
        braindecode("atcnet:ATCNet", n_windows=2, conv_block_pool_size_2=4),
        SIGNALS,
        "mixed",
        2,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    case(
        "diffusers/anyflow",
        dit(
            "AnyFlowTransformer3DModel",
            **HEADS,
            out_channels=4,
            text_dim=32,
            freq_dim=16,
            ffn_dim=64,
        ),
        lambda: noised(2, 3, 4, 6, 6, timestep=torch.rand(2, 3), r_timestep=torch.rand(2, 3)),
        "pre",
        2,
        qk_norm=True,
    ),
    # Two blocks refine the text. Two on each stream follow, but the text's last never reaches the
    # output.
    case(
        "diffusers/pan2",
        dit(
            "PAN2Transformer3DModel",
            **HEADS,
            out_channels=4,
            num_refiner_layers=2,
            text_embed_dim=32,
            rope_axes_dim=(4, 6, 6),
        ),
        lambda: noised(2, 4, 2, 6, 6),
        "pre",
        5,
        qk_norm=True,
    ),
    # Two blocks on each of two streams, but the text's last never reaches the output.
    case(
        "diffusers/joyimage",
        dit(
            "JoyImageEditTransformer3DModel",
            hidden_size=32,
            num_attention_heads=2,
            text_dim=32,
            rope_dim_list=[4, 6, 6],
        ),
        lambda: noised(2, 4, 2, 6, 6),
        "pre",
        3,
        qk_norm=True,
    ),
    # The text has no stream. Experts pick their tokens within each example.
    case(
        "diffusers/nucleusmoe_image",
        nucleus,
        lambda: noised(2, 16, 4, img_shapes=[(1, 4, 4)] * 2),
        "pre",
        3,
        qk_norm=True,
    ),
    # A GroupNorm and a projection open the stack, and a projection ends it. The skip around it is
    # no block.
    case(
        "diffusers/dreamlite",
        model(
            "diffusers.models.transformers.transformer_2d_dreamlite:DreamLiteTransformer2DModel",
            **HEADS,
            in_channels=8,
            num_layers=2,
            norm_num_groups=2,
            cross_attention_dim=32,
        ),
        lambda: noised(2, 8, 4, 4),
        "pre",
        2,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    case(
        "espnet/mlm_decoder",
        model("espnet2.asr.decoder.mlm_decoder:MLMDecoder", **DECODER),
        transcript,
        "pre",
        2,
    ),
    # Three pre-norm sublayers, then a norm on the main road. The encoder's own follows the last,
    # with only slices between. The convolution's branch holds a BatchNorm.
    case(
        "espnet/contextual_block_conformer",
        model(
            "espnet2.asr.encoder.contextual_block_conformer_encoder"
            ":ContextualBlockConformerEncoder",
            **STREAMING,
            cnn_module_kernel=5,
        ),
        utterances,
        "mixed",
        2,
        DOUBLE,
        MIXES,
    ),
    # The frames are cut into two windows, which pass a context token on between layers.
    case(
        "espnet/contextual_block_transformer",
        model(
            "espnet2.asr.encoder.contextual_block_transformer_encoder"
            ":ContextualBlockTransformerEncoder",
            **STREAMING,
        ),
        utterances,
        "pre",
        2,
    ),
    # A block is a causal convolution, cross-attention and an MLP, here and in the next.
    case(
        "espnet/dynamic_convolution_decoder",
        model(
            "espnet2.asr.decoder.transformer_decoder:DynamicConvolutionTransformerDecoder",
            **DECODER,
            conv_kernel_length=(5, 5),
        ),
        transcript,
        "pre",
        2,
    ),
    case(
        "espnet/lightweight_convolution_decoder",
        model(
            "espnet2.asr.decoder.transformer_decoder:LightweightConvolutionTransformerDecoder",
            **DECODER,
            conv_kernel_length=(5, 5),
        ),
        transcript,
        "pre",
        2,
    ),
    # Four stacks of two blocks, each of which ends in a projection and no norm. The skips around
    # them are no blocks, nor are the lone residual convolutions, which have GroupNorms.
    case(
        "monai/diffusion_model_unet",
        model("monai.networks.nets:DiffusionModelUNet", **UNET, out_channels=1),
        lambda: (torch.randn(2, 1, 6, 6), torch.tensor([1, 7]), torch.randn(2, 5, 32)),
        "pre",
        8,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # Seven lone feed-forwards select the variables: one for each of three past and two future
    # ones, and two, with projected skips, that weigh them. The LSTM and attention then have a
    # block each. The last sum is a skip around the decoder, and no block.
    case(
        "neuralforecast/tft",
        neuralforecast("tft:TFT", hidden_size=32, n_head=2, futr_exog_list=["price", "rain"]),
        covariates(future=2),
        "post",
        9,
        final_norm=False,
    ),
    # Each stack's own norm follows the last sum's. The decoder's causal mask is never applied.
    case(
        "neuralforecast/vanillatransformer",
        neuralforecast(
            "vanillatransformer:VanillaTransformer", hidden_size=32, n_head=2, decoder_layers=2
        ),
        windows(1),
        "post",
        4,
        DOUBLE,
    ),
    # The input is standardized along time. The mixer pools over the series.
    case(
        "neuralforecast/softs",
        neuralforecast("softs:SOFTS", n_series=3, hidden_size=32, d_core=16, d_ff=64),
        windows(3),
        "post",
        2,
        MIXES,
        final_norm=False,
    ),
    # A feed-forward opens the first of three blocks. Each LayerNorm spans time and features.
    case(
        "neuralforecast/tsmixerx",
        neuralforecast("tsmixerx:TSMixerx", n_series=3, ff_dim=32),
        covariates(),
        "post",
        3,
        MIXES,
        final_norm=False,
    ),
    # A block is one sum. Its branch is a norm, a spectral filter, a second norm and convolutions.
    case(
        "pypots/tslanet",
        pypots(
            "tslanet:BackboneTSLANet",
            task_name="imputation",
            seq_len=24,
            num_channels=5,
            pred_len=24,
            n_layers=3,
            patch_size=4,
            emb_dim=32,
            dropout=0.1,
            mask_ratio=0.4,
        ),
        noise(2, 24, 5),
        "pre",
        3,
        NO_FINAL,
        final_norm=False,
    ),
    # A block along time and one across series run in both orders, on shared matrices. The final
    # norm reads the mean of their four outputs and the embedding.
    case(
        "pypots/helix",
        pypots(
            "helix:BackboneHELIX",
            n_features=5,
            d_pe=8,
            d_feature_embed=2,
            d_model=32,
            n_heads=2,
            n_layers=1,
            dropout=0.1,
        ),
        gaps,
        "post",
        4,
    ),
    # nn.TransformerEncoder starts every layer as a copy of one. The graph layers have no skips.
    case(
        "pypots/raindrop",
        raindrop,
        lambda: (torch.randn(2, 12, 4), torch.rand(2, 12).cumsum(1), torch.tensor([12, 12])),
        "post",
        2,
        CLONED,
        final_norm=False,
    ),
    # A block subtracts a smoothed growth and adds an MLP. Taking away the strongest frequencies has
    # no weights, and is no sublayer. The third layer's two sums never reach the output.
    case("pypots/etsformer", etsformer, lambda: (gaps(),), "post", 2, final_norm=False),
    # In training mode, as built, the delays are picked from a mean over the batch. With the
    # package's defaults the causal mask is never applied.
    case(
        "recbole/fearec",
        recbole(
            "fearec:FEARec",
            unused="lmd lmd_sem contrast tau sim fredom fredom_type",
            train_batch_size=2,
            topk_factor=1,
            global_ratio=1,
            dual_domain=False,
            std=False,
            use_filter=False,
        ),
        histories,
        "post",
        2,
        "mixes-batch",
        final_norm=False,
    ),
    # The copied layers are drawn again, here and in the next two.
    case(
        "recbole/s3rec",
        recbole(
            "s3rec:S3Rec",
            unused="pre_model_path mask_ratio aap_weight mip_weight map_weight sp_weight",
            item_attribute="genre",
            train_stage="pretrain",
        ),
        tokens,
        "post",
        2,
        final_norm=False,
    ),
    # The head's norm follows a projection.
    case(
        "recbole/bert4rec",
        recbole(
            "bert4rec:BERT4Rec",
            unused="MASK_ITEM_SEQ POS_ITEMS NEG_ITEMS MASK_INDEX",
            mask_ratio=0.2,
        ),
        tokens,
        "post",
        2,
        final_norm=False,
    ),
    # The stem's lone gated graph convolution is not counted, nor is the skip around the stack. The
    # graph looks ahead of the causal mask, but only the last position is returned.
    case(
        "recbole/gcsan",
        recbole("gcsan:GCSAN", unused="reg_weight", step=1, weight=0.6),
        histories,
        "post",
        2,
        final_norm=False,
    ),
    # A block is one sum, with a BatchNorm in mid-branch.
    case(
        "timm/fasternet",
        model(
            "timm.models.fasternet:FasterNet",
            embed_dim=32,
            depths=(2, 2),
            feature_dim=64,
            num_classes=10,
        ),
        PICTURES,
        "unknown",
        4,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # The final norm follows a mean over the tokens, here and in CAFormer.
    case("timm/convformer", metaformer("SepConv", "SepConv"), PICTURES, "pre", 4),
    # A stage of two convolutions and a stage of two attentions, whose first skip is projected. A
    # BatchNorm closes each branch, and a ReLU follows each sum.
    case("timm/botnet", botnet, PICTURES, "branch-post", 4, MIXES, NO_FINAL, final_norm=False),
    # Attention and the MLPs are pre-norm. The convolutions have their BatchNorm in mid-branch.
    case("timm/nextvit", nextvit, noise(2, 3, 32, 32), "unknown", 3, MIXES),
    case("timm/caformer", metaformer("SepConv", "Attention"), PICTURES, "pre", 4),
    # The tied embeddings start at N(0, 1). The soft cap comes before the projection to logits.
    case("torchtune/gemma2", gemma2, tokens, "sandwich", 3, LARGE_LOGITS),
    # Two blocks on the image, copies of one, and two in an adapter that ends without a norm. The
    # text has two, and a cross-attention block, which alone normalizes its queries and keys.
    case(
        "torchtune/llama3_2_vision",
        llama_vision,
        lambda: {
            "tokens": tokens()[0],
            "encoder_input": {"images": torch.randn(2, 1, 1, 3, 16, 16)},
        },
        "pre",
        7,
        CLONED,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    case("torchtune/t5", t5, tokens, "pre", 3),
    case(
        "vit_pytorch/vit_detpool",
        model("vit_pytorch.vit_detpool:ViTDetPool", **VIT, depth=3),
        IMAGES,
        "pre",
        3,
    ),
    # Attention over all earlier outputs takes the place of the sums. A norm opens each sublayer.
    case(
        "vit_pytorch/simple_vit_attn_residual",
        model("vit_pytorch.simple_vit_attn_residual:SimpleViTAttnResidual", **VIT, depth=3),
        IMAGES,
        "pre",
        3,
    ),
    case("vit_pytorch/vit_nd_rotary", vit_nd("vit_nd_rotary"), IMAGES, "pre", 3),
    # Queries, keys and values each read their own mix of earlier outputs, through a norm that comes
    # before the projection. The values' mix is the skip. The stem's MLP has none.
    case(
        "vit_pytorch/attn_residual_with_dca_simple_vit",
        model("vit_pytorch.attn_residual_with_dca_simple_vit:SimpleViT", **VIT, depth=3),
        IMAGES,
        "pre",
        3,
    ),
    case("vit_pytorch/vit_nd_pope", vit_nd("vit_nd_pope"), IMAGES, "pre", 3),
]

assert sorted(each.name for each in CASES) == sorted(draw(CANDIDATES, "drawn", GONE))
