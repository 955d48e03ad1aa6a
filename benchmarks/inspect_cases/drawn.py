"""Models drawn by lot, model-labelled from the source before a reading.

The rule was fixed before any source was read. `CANDIDATES` lists, by name, architectures with
attention or a token mixer in ten packages, leaving out those in the other case files. `draw`
shuffles a package's list with a seeded generator, and the first four that build on a CPU without
downloads are taken. Two were passed over, monai/transchex and pypots/moment, since their
constructors fetch a pretrained model.

A norm that feeds a skip as well as a branch's norm is not doubled. A norm in a stem counts towards
`norm-mixes-positions`, and so does one that standardizes an input series along time.

They need the packages of the other case files, and these:

pip install --no-deps braindecode==1.2.0 espnet==202412 neuralforecast==3.1.2 recbole==1.2.1
pip install --no-deps torchtune==0.6.1

Their dependencies:

pip install --no-deps docstring-inheritance==2.2.2 torchinfo==1.8.0 typeguard==4.4.4
pip install --no-deps nvsubquadratic==0.1.1 omegaconf==2.3.0 antlr4-python3-runtime==4.9.3
"""

import importlib.util
import random
import sys
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest import mock

import torch

from inspect_cases.others_fitted import HEADS, VIT, dit, model, noise, noised, tokens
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

# neuralforecast imports Lightning, whose metrics take the stub of torchvision for the real one.
sys.modules.setdefault("torchvision.models", mock.MagicMock())

CANDIDATES = {
    "braindecode": "atcnet attn_sleep biot ctnet eegconformer labram msvtnet signal_jepa",
    "diffusers": """anyflow bria chronoedit consisid cosmos3 dreamlite easyanimate flux3 glm_image
        helios hunyuan_image joyimage kandinsky6 longcat_image minimax_h3 motif_video
        nucleusmoe_image ovis_image pan2 rfd4_proteina sana_video sana_wm skyreels_v2""",
    "espnet": """contextual_block_conformer contextual_block_transformer
        dynamic_convolution_decoder e_branchformer lightweight_convolution_decoder longformer
        mlm_decoder multiconvformer s4_decoder transformer_md_decoder transformer_multispkr""",
    "monai": """controlnet diffusion_model_unet hyena_nd_unetr spade_diffusion_model_unet transchex
        unetr""",
    "neuralforecast": "fedformer softs tft timemixer timexer tsmixer tsmixerx vanillatransformer",
    "pypots": """etsformer helix imputeformer moderntcn moment nonstationary_transformer raindrop
        timemixerpp tslanet""",
    "recbole": "bert4rec core fdsa fearec gcsan lightsans s3rec sasrec",
    "timm": """botnet caformer coatnet convformer cpubone edgenext fasternet gmixer halonet
        inception_next lowformer nextvit""",
    "torchtune": "gemma gemma2 llama3_2_vision mistral phi3 qwen2 t5",
    "vit_pytorch": """attn_residual_with_dca_simple_vit jet_vit learnable_memory_vit local_vit
        looped_vit simple_flash_attn_vit simple_vit_attn_residual
        simple_vit_with_relative_proj_pos_bias simple_vit_with_sparse_gating vaat vat vit_detpool
        vit_nd_pope vit_nd_rotary vit_with_decorr vivit_with_moss wwt""",
}

CLONED = "cloned-layers"

PICTURES = noise(2, 3, 64, 64)
SCANS = noise(2, 1, 64, 64)
SIGNALS = noise(2, 3, 384)
SPEECH = {"attention_heads": 2, "linear_units": 64, "num_blocks": 2}
ENCODER = {**SPEECH, "input_size": 16, "output_size": 32, "cgmlp_linear_units": 64}
FLOW = {**HEADS, "num_single_layers": 2, "joint_attention_dim": 32}
STAGES = {
    "width_list": (8, 16, 16, 32, 48),
    "depth_list": (0, 1, 1, 1, 2),
    "head_widths": (64, 64),
    "num_classes": 10,
}
UNET = {
    "spatial_dims": 2,
    "in_channels": 1,
    "channels": (32,),
    "num_res_blocks": 1,
    "attention_levels": (True,),
    "norm_num_groups": 4,
    "num_head_channels": 16,
    "with_conditioning": True,
    "cross_attention_dim": 32,
    "transformer_num_layers": 2,
}
RECBOLE = {
    "USER_ID_FIELD": "user",
    "ITEM_ID_FIELD": "item",
    "LIST_SUFFIX": "_list",
    "ITEM_LIST_LENGTH_FIELD": "length",
    "NEG_PREFIX": "negative_",
    "MAX_ITEM_LIST_LENGTH": 12,
    "device": "cpu",
    "n_layers": 2,
    "n_heads": 2,
    "hidden_size": 32,
    "inner_size": 64,
    "hidden_dropout_prob": 0.1,
    "attn_dropout_prob": 0.1,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "initializer_range": 0.02,
    "loss_type": "CE",
}


def draw(candidates, seed, gone):
    """A lot of 40: round after round, the next name of each package's shuffled list not `gone`."""
    turns = []
    for package, listed in candidates.items():
        names = sorted(listed.split())
        shuffled = random.Random(f"{seed}/{package}").sample(names, len(names))
        turns += enumerate(full for name in shuffled if (full := f"{package}/{name}") not in gone)
    return {name for _, name in sorted(turns)[:40]}


def names_of(*lots):
    return {each.name for cases in lots for each in cases}


def leaf(path, stubs=()):
    """Like `part`, but past the __init__ of every package above the module."""
    names = path.partition(":")[0].split(".")
    for depth in range(1, len(names)):
        package = ".".join(names[:depth])
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return part(path, stubs)


def braindecode(path, **config):
    stubs = ["h5py", "mne", "mne.filter", "mne.utils", "sklearn", "sklearn.utils"]
    stubs += ["torchaudio", "torchaudio.functional"]
    sizes = {"n_outputs": 4, "n_chans": 3, "n_times": 384}
    return lambda: leaf(f"braindecode.models.{path}", stubs)(**sizes, **config)


def grid():
    return noised(2, 16, 4, img_ids=torch.rand(16, 3), txt_ids=torch.zeros(6, 3))


def utterances():
    return torch.randn(2, 48, 16), torch.tensor([48, 48])


def transcripts():
    lengths = torch.tensor([10, 10])
    memory, speech = torch.randn(2, 10, 32), torch.randn(2, 10, 32)
    return memory, lengths, *tokens(), torch.tensor([12, 12]), speech, lengths


def guided(name, channels):
    return lambda: {
        "x": torch.randn(2, 1, 6, 6),
        "timesteps": torch.tensor([1, 7]),
        "context": torch.randn(2, 5, 32),
        name: torch.rand(2, channels, 6, 6),
    }


def neuralforecast(path, **config):
    stubs = ["utilsforecast", "utilsforecast.compat", "utilsforecast.processing"]
    return lambda: leaf(f"neuralforecast.models.{path}", stubs)(h=6, input_size=24, **config)


def windows(series):
    return lambda: ({"insample_y": torch.randn(2, 24, series), "futr_exog": None},)


def timemixerpp():
    backbone = pypots(
        "timemixerpp:BackboneTimeMixerPP",
        **SERIES,
        task_name="imputation",
        n_steps=24,
        n_features=5,
        n_pred_steps=24,
        n_pred_features=5,
        top_k=2,
        n_kernels=2,
        channel_mixing=False,
        channel_independence=False,
        downsampling_layers=1,
        downsampling_window=2,
        downsampling_method="avg",
        use_future_temporal_feature=False,
    )()
    backbone.forward = backbone.imputation  # it has a method for each task, and no forward
    return backbone


def imputeformer():
    error = pypots("loss:MAE")
    return leaf("pypots.imputation.imputeformer.core:_ImputeFormer", ["sklearn"])(
        n_steps=12,
        n_features=5,
        n_layers=2,
        d_input_embed=16,
        d_learnable_embed=16,
        d_proj=4,
        d_ffn=64,
        n_temporal_heads=2,
        dropout=0.1,
        input_dim=1,
        output_dim=1,
        ORT_weight=1,
        MIT_weight=1,
        training_loss=error(),
        validation_metric=error(),
    )


def recbole(path, **extra):
    def build():
        stubs = ["colorama", "colorlog", "texttable"]
        network = leaf(f"recbole.model.sequential_recommender.{path}", stubs)
        genres = {"genre": torch.arange(50) % 7, "year": torch.arange(50) % 5}
        dataset = SimpleNamespace(
            num=lambda field: 50,
            field2seqlen={"item_list": 12},
            field2type=dict.fromkeys(genres, resolve_name("recbole.utils:FeatureType.TOKEN")),
            get_item_feature=lambda: SimpleNamespace(to=lambda device: genres),
        )
        return network(RECBOLE | extra, dataset)

    return build


def histories():
    return *tokens(), torch.tensor([12, 12])


def coatnet():
    source = resolve_name("timm.models.maxxvit")
    config = source.MaxxVitCfg(
        embed_dim=(32, 64), depths=(2, 2), block_type=("C", "T"), stem_width=32
    )
    return source.MaxxVit(config, img_size=64, num_classes=10)


def torchtune(name, **config):
    def build():
        stubs = ["torchao", "torchao.dtypes", "torchao.dtypes.nf4tensor"]
        return leaf(f"torchtune.models.{name}._component_builders:{name}", stubs)(
            vocab_size=50,
            num_layers=3,
            num_heads=2,
            num_kv_heads=1,
            embed_dim=32,
            intermediate_dim=64,
            max_seq_len=16,
            **config,
        )

    return build


def learnable_memory():
    source = resolve_name("vit_pytorch.learnable_memory_vit")
    return source.Adapter(vit=source.ViT(**VIT, depth=3), num_memories_per_layer=3, num_classes=10)


def vaat():
    source = part("vit_pytorch.vaat", ["torchaudio", "torchaudio.transforms"])
    sizes = {"dim": 32, "depth": 2, "heads": 2, "dim_head": 16, "mlp_dim": 64}
    # The input is a spectrogram already, so the transform is never called.
    with mock.patch.object(source, "Spectrogram", torch.nn.Identity):
        return source.VAAT(
            vit={**VIT, "depth": 2},
            ast={**sizes, "patch_size": 4, "accept_spec": True},
            **sizes,
            dim_action=5,
            self_attn_heads=2,
            self_attn_dim_head=16,
            vit_layer_indices=(1, 2),
            ast_layer_indices=(1, 2),
        )


CASES = [
    # The stem has BatchNorms. The skip around the stack is no block.
    case(
        "braindecode/ctnet",
        braindecode("ctnet:CTNet", heads=2, emb_size=32, depth=3),
        SIGNALS,
        "post",
        3,
        MIXES,
        final_norm=False,
    ),
    # The stem has a GroupNorm. The copied layers are drawn again, and the encoder's own norm
    # follows the last sum's. The decoder never runs.
    case(
        "braindecode/signal_jepa",
        braindecode(
            "signal_jepa:SignalJEPA",
            chs_info=[{"loc": [place, 0.5, -place]} for place in (0.1, 0.2, 0.3)],
            feature_encoder__conv_layers_spec=((8, 16, 16), (32, 4, 4)),
            pos_encoder__spat_dim=12,
            pos_encoder__time_dim=20,
            transformer__d_model=32,
            transformer__num_encoder_layers=2,
            transformer__num_decoder_layers=1,
            transformer__nhead=2,
        ),
        SIGNALS,
        "post",
        2,
        DOUBLE,
        MIXES,
    ),
    # The stems have BatchNorms. nn.TransformerEncoder starts every layer as a copy of one.
    case(
        "braindecode/msvtnet",
        braindecode("msvtnet:MSVTNet", n_filters_list=(4, 4, 4, 4), num_heads=2),
        SIGNALS,
        "pre",
        2,
        CLONED,
        MIXES,
    ),
    # The stem has GroupNorms. The final norm follows a mean over the tokens.
    case(
        "braindecode/labram",
        braindecode("labram:Labram", patch_size=32, emb_size=32, n_layers=3, att_num_heads=2),
        SIGNALS,
        "pre",
        3,
        MIXES,
    ),
    # Two pre-norm blocks on each of two streams, then two parallel blocks.
    case(
        "diffusers/motif_video",
        dit(
            "MotifVideoTransformer3DModel",
            **HEADS,
            out_channels=4,
            num_single_layers=2,
            text_embed_dim=32,
            rope_axes_dim=(4, 6, 6),
        ),
        lambda: noised(2, 4, 2, 6, 6),
        "mixed",
        6,
        qk_norm=True,
    ),
    case(
        "diffusers/helios",
        dit(
            "HeliosTransformer3DModel",
            **HEADS,
            out_channels=4,
            text_dim=32,
            freq_dim=16,
            ffn_dim=64,
            rope_dim=(4, 6, 6),
        ),
        lambda: noised(2, 4, 2, 6, 6),
        "pre",
        2,
        qk_norm=True,
    ),
    # Two pre-norm blocks on each of two streams, then two parallel blocks.
    case(
        "diffusers/longcat_image",
        dit("LongCatImageTransformer2DModel", **FLOW, axes_dims_rope=[4, 6, 6]),
        grid,
        "mixed",
        6,
        qk_norm=True,
    ),
    # Two blocks on each of two streams. Two joint layers then have a sum on each stream, but the
    # text's last never reaches the output.
    case(
        "diffusers/flux3",
        dit("Flux3Transformer2DModel", **FLOW, cond_in_channels=4, axes_dims_rope=(4, 6, 6)),
        grid,
        "parallel",
        7,
        qk_norm=True,
    ),
    # Three pre-norm sublayers, then a norm on the main road. The encoder's own follows the last.
    case(
        "espnet/multiconvformer",
        model(
            "espnet2.asr.encoder.multiconvformer_encoder:MultiConvConformerEncoder",
            **ENCODER,
            multicgmlp_kernel_sizes="3,5",
            multicgmlp_merge_conv_kernel=5,
            rel_pos_type="latest",
        ),
        utterances,
        "mixed",
        2,
        DOUBLE,
    ),
    # Each of two speakers has a block of its own, then runs the two shared ones.
    case(
        "espnet/transformer_multispkr",
        model(
            "espnet2.asr.encoder.transformer_encoder_multispkr:TransformerEncoder",
            **SPEECH,
            input_size=16,
            output_size=32,
            num_blocks_sd=1,
            num_inf=2,
        ),
        utterances,
        "pre",
        6,
    ),
    # A block is self-attention, two cross-attentions and an MLP.
    case(
        "espnet/transformer_md_decoder",
        model(
            "espnet2.asr.decoder.transformer_decoder:TransformerMDDecoder",
            **SPEECH,
            vocab_size=50,
            encoder_output_size=32,
        ),
        transcripts,
        "pre",
        2,
    ),
    # Attention and a gated MLP share a sum between two feed-forwards. A norm on the main road
    # closes each block, and the encoder's own follows the last.
    case(
        "espnet/e_branchformer",
        model(
            "espnet2.asr.encoder.e_branchformer_encoder:EBranchformerEncoder",
            **ENCODER,
            cgmlp_conv_kernel=5,
            use_ffn=True,
            macaron_ffn=True,
        ),
        utterances,
        "mixed",
        2,
        DOUBLE,
    ),
    # Four stacks of two blocks, each of which ends in a projection and no norm. The skips around
    # them are no blocks, nor are the pre-norm residual convolutions, which have GroupNorms.
    case(
        "monai/spade_diffusion_model_unet",
        model(
            "monai.networks.nets:SPADEDiffusionModelUNet",
            **UNET,
            out_channels=1,
            label_nc=3,
            spade_intermediate_channels=8,
        ),
        guided("seg", 3),
        "pre",
        8,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # A block in each of four stages, which end in a merge's norm. The mixer normalizes its queries
    # and keys, and has a GroupNorm. The head's lone residual convolutions are not counted.
    case(
        "monai/hyena_nd_unetr",
        model(
            "monai.networks.nets.hyena_nd_unetr:HyenaNDUNETR",
            in_channels=1,
            out_channels=3,
            hyena_stages=(True,) * 4,
            feature_size=12,
            depths=(1,) * 4,
            spatial_dims=2,
        ),
        SCANS,
        "pre",
        4,
        MIXES,
        qk_norm=True,
    ),
    # The depth is fixed. The head's lone residual convolutions, with InstanceNorms, do not count.
    case(
        "monai/unetr",
        model(
            "monai.networks.nets:UNETR",
            in_channels=1,
            out_channels=3,
            img_size=64,
            feature_size=4,
            hidden_size=32,
            mlp_dim=64,
            num_heads=2,
            spatial_dims=2,
        ),
        SCANS,
        "pre",
        12,
        MIXES,
    ),
    # Two stacks of two blocks, each between lone residual convolutions with GroupNorms.
    case(
        "monai/controlnet",
        model("monai.networks.nets:ControlNet", **UNET, conditioning_embedding_num_channels=(8,)),
        guided("controlnet_cond", 1),
        "pre",
        4,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # The input is standardized along time. Only the global token has the cross-attention. The
    # encoder's own norm follows the last sum's.
    case(
        "neuralforecast/timexer",
        neuralforecast(
            "timexer:TimeXer", n_series=3, patch_len=4, hidden_size=32, n_heads=2, d_ff=64
        ),
        windows(3),
        "post",
        2,
        DOUBLE,
        MIXES,
    ),
    # The input is standardized along time. A BatchNorm opens each branch.
    case(
        "neuralforecast/tsmixer",
        neuralforecast("tsmixer:TSMixer", n_series=32, dropout=0.1),
        windows(32),
        "pre",
        2,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # Only with independent channels does a block have a skip. Two layers have a sum at each of two
    # scales, and never call their LayerNorm. The input is standardized along time.
    case(
        "neuralforecast/timemixer",
        neuralforecast(
            "timemixer:TimeMixer", n_series=3, e_layers=2, moving_avg=5, channel_independence=1
        ),
        windows(3),
        "none",
        4,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # Taking away a moving average is no norm. Each stack's last norm also centres along time.
    case(
        "neuralforecast/fedformer",
        neuralforecast("fedformer:FEDformer", hidden_size=32, decoder_layers=2, MovingAvg_window=5),
        windows(1),
        "none",
        4,
        MIXES,
    ),
    # Two layers have a sum and a norm at each of two scales, but the last coarse one never reaches
    # the output. Both attentions in a branch pass the stream on, so it is added three times. The
    # periods are picked from the spectrum of the whole batch.
    case(
        "pypots/timemixerpp",
        timemixerpp,
        lambda: (torch.randn(2, 24, 5), None),
        "post",
        3,
        "mixes-batch",
        "skip-counted-twice",
        final_norm=False,
    ),
    # The mask is causal, but heads and positions are swapped before the heads are joined.
    case(
        "pypots/nonstationary_transformer",
        pypots(
            "nonstationary_transformer:NonstationaryTransformerEncoder",
            **SERIES,
            d_k=16,
            d_v=16,
            attn_dropout=0.1,
        ),
        lambda: {"x": torch.randn(2, 24, 32), "tau": None, "delta": None},
        "post",
        2,
        "mask-leaks",
        final_norm=False,
    ),
    # A block is one sum. Its BatchNorms are in mid-branch, as in ConvNeXt.
    case(
        "pypots/moderntcn",
        pypots(
            "moderntcn:BackboneModernTCN",
            n_steps=24,
            n_features=3,
            n_predict_features=3,
            patch_size=4,
            patch_stride=2,
            downsampling_ratio=2,
            ffn_ratio=2,
            num_blocks=[3],
            large_size=[7],
            small_size=[3],
            dims=[32],
        ),
        noise(2, 3, 24),
        "unknown",
        3,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # A layer is a block along time and one across series.
    case(
        "pypots/imputeformer",
        imputeformer,
        lambda: ({"X": torch.randn(2, 12, 5), "missing_mask": torch.rand(2, 12, 5).round()},),
        "post",
        4,
        final_norm=False,
    ),
    # Every parameter is drawn again around zero, the gains too, which then average 0.09 in size.
    # The stack only weighs the embeddings, so the output's unit length is no final norm.
    case(
        "recbole/core",
        recbole(
            "core:CORE",
            embedding_size=32,
            dnn_type="trm",
            sess_dropout=0.1,
            item_dropout=0.1,
            temperature=0.07,
        ),
        tokens,
        "post",
        2,
        "broken-norm",
        final_norm=False,
    ),
    # The layers are copies of one. The matrices that pool keys and values are not drawn again.
    case(
        "recbole/lightsans",
        recbole("lightsans:LightSANs", k_interests=5),
        histories,
        "post",
        2,
        CLONED,
        final_norm=False,
    ),
    # The copied layers are drawn again.
    case("recbole/sasrec", recbole("sasrec:SASRec"), histories, "post", 2, final_norm=False),
    # Two blocks on the items and two on their features. A projection reads both before the norm.
    case(
        "recbole/fdsa",
        recbole("fdsa:FDSA", selected_features=["genre", "year"], pooling_mode="mean"),
        histories,
        "post",
        4,
        final_norm=False,
    ),
    # A block is pre-norm attention and MLP, and a convolutional feed-forward that ends in a
    # BatchNorm. The first two stages only downsample. The head opens with a convolution.
    case(
        "timm/cpubone",
        model("timm.models.cpubone:CPUBone", **STAGES),
        PICTURES,
        "mixed",
        3,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # Its sublayers and its head are placed as CPUBone's are.
    case(
        "timm/lowformer",
        model("timm.models.lowformer:LowFormer", **STAGES),
        PICTURES,
        "mixed",
        3,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # A block is one sum, with a BatchNorm in mid-branch. The head's norm follows a projection.
    case(
        "timm/inception_next",
        model(
            "timm.models.inception_next:MetaNeXt",
            depths=(2, 2),
            dims=(32, 48),
            mlp_ratios=2,
            num_classes=10,
        ),
        PICTURES,
        "unknown",
        4,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # A stage of two convolutions, each behind a BatchNorm, and a stage of two transformer blocks.
    # Each stage's first skip is pooled.
    case("timm/coatnet", coatnet, PICTURES, "pre", 4, MIXES),
    case("torchtune/mistral", torchtune("mistral"), tokens, "pre", 3),
    case("torchtune/phi3", torchtune("phi3"), tokens, "pre", 3),
    # The tied embeddings start at N(0, 1).
    case("torchtune/gemma", torchtune("gemma", head_dim=16), tokens, "pre", 3, LARGE_LOGITS),
    case("torchtune/qwen2", torchtune("qwen2"), tokens, "pre", 3),
    # The blocks are frozen. Only the memories, a class token and the head are trained.
    case("vit_pytorch/learnable_memory_vit", learnable_memory, IMAGES, "pre", 3),
    # Two blocks on the slots and two on the patches, whose last never reaches the output. The MLP
    # that hands attention logits to the next layer has no skip.
    case(
        "vit_pytorch/wwt",
        model("vit_pytorch.wwt:WWT", **VIT, depth=2, num_slots=5),
        IMAGES,
        "pre",
        3,
    ),
    # Two blocks each on the image, the sound and the actions. The sound's stack ends in two norms.
    case(
        "vit_pytorch/vaat",
        vaat,
        lambda: (torch.randn(2, 1, 3, 16, 16), torch.randn(2, 12, 16)),
        "pre",
        6,
        DOUBLE,
    ),
    # Only the position bias reads the stream before attention's norm.
    case(
        "vit_pytorch/simple_vit_with_relative_proj_pos_bias",
        model(
            "vit_pytorch.simple_vit_with_relative_proj_pos_bias:SimpleViT",
            **VIT,
            depth=3,
            max_dist=8,
        ),
        IMAGES,
        "pre",
        3,
    ),
]
