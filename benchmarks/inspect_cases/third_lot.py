"""A third lot of 40 models, model-labelled from the source before a reading.

The rule was fixed before any source was read. `CANDIDATES` lists, by name, architectures with
attention or a token mixer in ten packages, six of them new, leaving out those that another case
file has from the same package. `draw` shuffles a package's list with a seeded generator, and the
first four that can be built small on a CPU without downloads are taken. Three were passed over:
darts/t0 and darts/tirex, since their constructors fetch a pretrained model, and funasr/sa_asr,
since the package no longer holds its decoder.

The conventions are those of drawn.py and drawn_next.py. A stack has no final norm if a layer with
weights reads its stream before any norm does.

They need the packages of the other case files, and these:

pip install --no-deps darts==0.48.1 funasr==1.4.16 mmpretrain==1.2.0 pytorch-widedeep==1.7.0
pip install --no-deps spandrel==0.4.2 tsai==1.0.1

Their dependencies:

pip install --no-deps addict==2.4.0 mmcv-lite==2.2.0 mmengine==0.10.7 narwhals==2.31.0
pip install --no-deps termcolor==3.4.0
"""

import sys
import typing
from dataclasses import replace
from pkgutil import resolve_name
from types import ModuleType
from unittest import mock

import torch
from torch import nn

from inspect_cases.drawn import CLONED, PICTURES, draw, histories, leaf, utterances
from inspect_cases.others_fitted import HEADS, VIT, WIDTHS, dit, model, noise, noised, tokens
from inspect_cases.unseen import (
    DOUBLE,
    IMAGES,
    MIXES,
    NO_FINAL,
    SEQUENCES,
    SPEECH,
    case,
    part,
    speechbrain,
)

CANDIDATES = {
    "darts": "chronos2 patchtst_fm t0 tft timesfm2p5 timesfm3 tirex tirex2 transformer tsmixer",
    "diffusers": """bria chronoedit consisid cosmos3 easyanimate glm_image hunyuan_image kandinsky6
        minimax_h3 ovis_image rfd4_proteina sana_video sana_wm skyreels_v2""",
    "funasr": """branchformer conformer conformer_rwkv contextual_paraformer ct_transformer
        ct_transformer_streaming data2vec e_branchformer e_paraformer eend emotion2vec
        language_model lcbnet mfcca mossformer paraformer qwen_audio rwkv_bat sa_asr sanm scama
        sense_voice sond transformer whisper_lid""",
    "mmpretrain": """beit conformer convmixer convnext davit deit deit3 edgenext efficientformer
        hivit hornet levit mixmim mlp_mixer mobilevit mvit poolformer replknet repmlp revvit
        riformer swin_transformer swin_transformer_v2 t2t_vit tinyvit tnt twins van vig
        vision_transformer vit_eva02 vit_sam xcit""",
    "pytorch_widedeep": """autoint autoint_plus basic_transformer context_attention_mlp
        ft_transformer saint self_attention_mlp stacked_attentive_rnn tab_fastformer tab_perceiver
        tab_transformer""",
    "spandrel": """atd craft dat dctlsa ditn drct fdat fftformer grl hat hvicidnet ipt kbnet
        mixdehazenet moesr mosr nafnet omnisr plksr restoreformer retinexformer rgt safmn scunet
        seemore swin2sr swinir uformer""",
    "speechbrain": "beats fastspeech2 resepformer transformer_se transformer_st wav2vec",
    "timm": "convnext edgenext gmixer halonet lambda_resnet mobilevit starnet vit_hybrid",
    "tsai": """convtran gated_tab_transformer gmlp patchtst rnn_attention tab_fusion_transformer
        tab_transformer transformer_model transformer_rnn ts_perceiver ts_sequencer tsit tst""",
    "vit_pytorch": """cait cct jet_vit local_vit looped_vit max_vit simple_flash_attn_vit
        simple_vit_with_hyper_connections simple_vit_with_patch_dropout
        simple_vit_with_register_tokens simple_vit_with_sparse_gating vat vat_siglip vit_nd
        vit_with_decorr vivit_with_moss""",
}

PASSED_OVER = {"darts/t0", "darts/tirex", "funasr/sa_asr"}

COLUMNS = {
    "column_idx": {name: place for place, name in enumerate("abcde")},
    "cat_embed_input": [(name, 50) for name in "abcde"],
    "input_dim": 32,
}
MIXING = {
    "model_dims": 32,
    "hidden_dims": 64,
    "num_heads": 2,
    "attention_norm": "rms",
    "feedforward_norm": "rms",
    "qk_norm": "rms",
    "use_bias": False,
}
FRAMES = {"input_size": 16, "output_size": 32, "attention_heads": 2, "num_blocks": 2}
CHANNELS = noise(2, 3, 24)


def stand_in(name, **contents):
    """Put a module with only these contents in the place of one that does not import."""
    if name not in sys.modules:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(contents)


def darts(path):
    leaf("darts.logging:")
    sys.modules["darts"].TimeSeries = object  # only annotations name it
    stubs = ["sklearn", "sklearn.utils", "darts.models.forecasting.torch_forecasting_model"]
    stubs += ["darts.models.forecasting.foundation_model"]
    stubs += ["darts.models.components.huggingface_connector"]
    return leaf(f"darts.{path}", stubs)


def forecaster(path, **config):
    network = darts(f"models.forecasting.{path}")
    shapes = {"past_target": (64, 3)}
    return network(
        input_chunk_length=64, output_chunk_length=6, train_sample_shape=shapes, **config
    )


def batch(**shapes):
    def inputs():
        fields = {name: torch.randn(2, *shape) for name, shape in shapes.items()}
        return (darts("utils.data.torch_datasets.utils:PLModuleInput")(**fields),)

    return inputs


def tft():
    known = ["price", "rain"]
    variables = {
        "reals_input": ["sales", *known, "size"],
        "static_input": ["size"],
        "static_input_numeric": ["size"],
        "static_input_categorical": [],
        "time_varying_encoder_input": ["sales", *known],
        "time_varying_decoder_input": known,
    }
    return forecaster(
        "tft_model:_TFTModule",
        output_dim=(1, 1),
        variables_meta={"model_config": variables},
        num_static_components=1,
        hidden_size=16,
        lstm_layers=1,
        num_attention_heads=2,
        full_attention=False,
        feed_forward="GatedResidualNetwork",
        hidden_continuous_size=8,
        categorical_embedding_sizes={},
        dropout=0.1,
        add_relative_index=False,
        norm_type="LayerNorm",
    )


def timesfm3():
    layer = {"use_rope_seq": True, "use_rope_var": False, "ff_activation": "relu"}
    stem = {"hidden_dims": 32, "output_dims": 32, "use_bias": False, "activation": "relu"}
    return forecaster(
        "timesfm3_model:_TimesFM3Module",
        input_patch_len=8,
        output_patch_len=16,
        residual_block_config=stem,
        transformer_config={
            "num_layers": 2,
            "transformer": {**MIXING, **layer, "deterministic": True},
        },
    )


def timesfm2p5():
    """The sizes are an attribute of the class, so the model is given smaller ones of its own."""
    network = darts("models.forecasting.timesfm2p5_model:_TimesFM2p5Module")
    full = network.config
    layer = replace(full.stacked_transformers.transformer, **MIXING)
    head = replace(full.output_projection_point, input_dims=32, hidden_dims=32, output_dims=80)
    small = replace(
        full,
        input_patch_len=8,
        output_patch_len=8,
        tokenizer=replace(full.tokenizer, input_dims=16, hidden_dims=32, output_dims=32),
        stacked_transformers=replace(full.stacked_transformers, num_layers=2, transformer=layer),
        output_projection_point=head,
        output_projection_quantiles=head,
    )
    with mock.patch.object(network, "config", small):
        built = forecaster("timesfm2p5_model:_TimesFM2p5Module")
    built.config = small
    return built


def chronos2():
    patches = dict.fromkeys(["input_patch_size", "input_patch_stride", "output_patch_size"], 8)
    return forecaster(
        "chronos2_model:_Chronos2Module",
        d_model=32,
        d_kv=16,
        d_ff=64,
        num_layers=2,
        num_heads=2,
        chronos_config={
            **patches,
            "context_length": 64,
            "time_encoding_scale": 64,
            "quantiles": [0.1, 0.5, 0.9],
            "use_reg_token": True,
            "use_arcsinh": True,
        },
    )


def packed():
    """One sequence of six tokens of text, twelve of video and four of sound."""
    places = torch.arange(22)
    return {
        "hidden_states": torch.randn(2, 12, 16),
        "audio_hidden_states": torch.randn(2, 4, 4),
        "encoder_hidden_states": torch.randn(2, 6, 32),
        "timestep": torch.rand(1),
        "timestep_indices": torch.zeros_like(places),
        "token_tags": torch.tensor([1] * 6 + [0] * 12 + [2] * 4),
        "position_ids": torch.rand(22, 3),
        "text_indices": places[:6],
        "video_indices": places[6:18],
        "audio_indices": places[18:],
    }


def funasr(path, **config):
    return lambda: leaf(f"funasr.models.{path}", ["funasr.utils.load_utils"])(**config)


def mfcca():
    # The encoder imports its layer and its base class from a folder that the package has dropped.
    layer = leaf("funasr.models.mfcca.encoder_layer_mfcca:EncoderLayer")
    stand_in("funasr.models.encoder.encoder_layer_mfcca", EncoderLayer=layer)
    stand_in("funasr.models.encoder.abs_encoder", AbsEncoder=nn.Module)
    return funasr(
        "mfcca.mfcca_encoder:MFCCAEncoder",
        **FRAMES,
        linear_units=64,
        cnn_module_kernel=5,
        rel_pos_type="latest",
    )()


def ct_transformer():
    leaf("funasr.models.sanm.encoder:")  # it enters the encoder in the package's register
    network = funasr(
        "ct_transformer.model:CTTransformer",
        encoder="SANMEncoder",
        encoder_conf={**FRAMES, "input_size": 32, "linear_units": 64, "input_layer": "pe"},
        vocab_size=50,
        punc_list=list("_,.?"),
        embed_unit=32,
        att_unit=32,
    )()
    network.forward = network.punc_forward  # its own forward returns only the loss
    return network


def mmpretrain(path, **config):
    def build():
        stubs = ["cv2", "yapf", "yapf.yapflib", "yapf.yapflib.yapf_api"]
        return leaf(f"mmpretrain.models.backbones.{path}", stubs)(**config)

    return build


def widedeep(path, **config):
    def build():
        # The package's list of types imports all of it, and the models take only these from there.
        types = {name: getattr(typing, name) for name in typing.__all__}
        stand_in("pytorch_widedeep.wdtypes", **types, Tensor=torch.Tensor)
        leaf("pytorch_widedeep.utils.general_utils:")
        return leaf(f"pytorch_widedeep.models.{path}")(**config)

    return build


def rows():
    return (torch.randint(1, 50, (2, 5)),)


def spandrel(path, **config):
    return lambda: leaf(f"spandrel.architectures.{path}")(**config)


def photographs(size):
    return lambda: (torch.rand(2, 3, size, size),)


def wav2vec():
    """The package has the two halves, and its recipes join them."""
    extractor = speechbrain(
        "wav2vec:W2VLatentExtractor", out_channels=[16, 16], kernel_sizes=[11, 3], strides=[5, 2]
    )
    encoder = speechbrain(
        "transformer.Transformer:TransformerEncoder", **SPEECH, num_layers=3, normalize_before=True
    )
    wrapper = speechbrain(
        "wav2vec:EncoderWrapper", in_dim=16, embedding_dim=32, latent_encoder=encoder()
    )
    return nn.Sequential(extractor(), wrapper())


def beats():
    stubs = ["soundfile", "torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi"]
    source = part("speechbrain.lobes.models.beats:", stubs)
    config = source.BEATsConfig(
        {
            "embed_dim": 24,
            "encoder_layers": 3,
            "encoder_embed_dim": 32,
            "encoder_ffn_embed_dim": 64,
            "encoder_attention_heads": 2,
            "conv_pos": 8,
            "conv_pos_groups": 4,
        }
    )
    # It reads its sizes only from a checkpoint.
    with mock.patch.object(source, "BEATsConfig", return_value=config):
        network = source.BEATs(freeze=False)
    network.preprocess = lambda spectrogram, *scales: spectrogram  # in place of torchaudio's
    return network


def mobilevit():
    source = resolve_name("timm.models.mobilevit")
    sizes = {"d": 1, "s": 2, "transformer_depth": 2, "patch_size": 2}
    config = source.ByoModelCfg(
        blocks=tuple(source._mobilevit_block(**sizes, c=c, transformer_dim=32) for c in (24, 48)),
        stem_chs=16,
        stem_type="3x3",
        stem_pool="",
        downsample="",
        act_layer="silu",
        num_features=64,
    )
    return source.ByobNet(config, num_classes=10)


def lambda_resnet():
    source = resolve_name("timm.models.byobnet")
    config = source.ByoModelCfg(
        blocks=(
            source.ByoBlockCfg(type="bottle", d=2, c=32, s=1, gs=0, br=0.5),
            source.ByoBlockCfg(type="self_attn", d=2, c=64, s=2, gs=0, br=0.5),
        ),
        stem_type="tiered",
        self_attn_layer="lambda",
        self_attn_kwargs={"r": 5},
    )
    return source.ByobNet(config, num_classes=10)


def gmixer():
    return resolve_name("timm.models.mlp_mixer:MlpMixer")(
        img_size=16,
        patch_size=4,
        num_blocks=3,
        embed_dim=32,
        mlp_ratio=(1.0, 4.0),
        mlp_layer=resolve_name("timm.layers:GluMlp"),
        act_layer=nn.SiLU,
        num_classes=10,
    )


class Prepared(nn.Module):
    """A module whose constructor need not call its parent's, as tsai's expect."""

    def __new__(cls, *args, **kwargs):
        module = super().__new__(cls)
        nn.Module.__init__(module)
        return module


def tsai(path, **config):
    def build():
        # fastai patches torch for the whole process, so the few names taken from it are given here.
        unused = "defaults partial named_partial AvgPool Mish NormType noop"
        stand_in(
            "tsai.imports",
            **{name: getattr(typing, name) for name in typing.__all__},
            **dict.fromkeys(unused.split(), mock.MagicMock(__name__="")),
            torch=torch,
            nn=nn,
            F=nn.functional,
            Tensor=torch.Tensor,
            Module=Prepared,
            Flatten=nn.Flatten,
            default_device=lambda: "cpu",
            ifnone=lambda value, other: other if value is None else value,
        )
        stand_in("tsai.utils")
        stand_in("tsai.models.utils")
        stubs = ["fastai", "fastai.layers", "fastai.losses"]
        stubs += ["fastcore", "fastcore.basics", "fastcore.test"]
        return leaf(f"tsai.models.{path}", stubs)(c_in=3, c_out=10, d_model=32, **config)

    return build


CASES = [
    # Eight lone feed-forwards select the variables, as in neuralforecast's, and four make contexts
    # of the static one. The LSTM and attention have a block each. The last sum is no block.
    case(
        "darts/tft",
        tft,
        batch(
            past_target=(64, 1),
            historic_future_covariates=(64, 2),
            future_covariates=(6, 2),
            static_covariates=(1, 1),
        ),
        "post",
        14,
        final_norm=False,
    ),
    # A block is attention along time, attention across series and an MLP. The input is standardized
    # along time. The stem's lone MLP, with a projected skip, is not counted.
    case(
        "darts/timesfm3",
        timesfm3,
        batch(past_target=(64, 3)),
        "sandwich",
        2,
        MIXES,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    # Every gain starts at zero, also where it opens a branch. The input is standardized along time.
    # The lone MLPs at both ends, with projected skips, are not counted, here and in the next.
    case(
        "darts/timesfm2p5",
        timesfm2p5,
        batch(past_target=(64, 3)),
        "sandwich",
        2,
        "broken-norm",
        MIXES,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    # The input is standardized along time. A block's second attention runs across the whole batch,
    # but its mask keeps the examples apart.
    case("darts/chronos2", chronos2, batch(past_target=(64, 3)), "pre", 2, MIXES),
    case(
        "diffusers/chronoedit",
        dit(
            "ChronoEditTransformer3DModel",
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
    # The video and the sound have two blocks each, and each reads its own two on the text, which
    # end without a norm. The sound's adaptive final norm is followed by a plain one.
    case(
        "diffusers/kandinsky6",
        model(
            "diffusers:Kandinsky6Transformer3DModel",
            in_visual_dim=4,
            out_visual_dim=4,
            in_text_dim=32,
            in_text_dim2=16,
            time_dim=16,
            model_dim=32,
            ff_dim=64,
            num_text_blocks=2,
            num_visual_blocks=2,
            axes_dims=(4, 6, 6),
            visual_cond=False,
        ),
        lambda: noised(
            2,
            2,
            6,
            6,
            4,
            pooled_projections=torch.randn(2, 16),
            audio_hidden_states=torch.randn(2, 10, 20),
        ),
        "pre",
        8,
        DOUBLE,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    # Cross-attention reads the stream without a norm. The skip around the convolution along time is
    # inside the feed-forward's branch.
    case(
        "diffusers/sana_video",
        dit(
            "SanaVideoTransformer3DModel",
            **HEADS,
            out_channels=4,
            num_cross_attention_heads=2,
            cross_attention_head_dim=16,
            cross_attention_dim=32,
            caption_channels=32,
        ),
        lambda: noised(2, 4, 2, 6, 6),
        "mixed",
        2,
        qk_norm=True,
    ),
    # Two blocks refine the text, and two take text, video and sound as one stream.
    case(
        "diffusers/minimax_h3",
        dit(
            "MiniMaxH3Transformer3DModel",
            **HEADS,
            hidden_size=32,
            ffn_dim=64,
            audio_in_channels=4,
            text_dim=32,
            freq_dim=16,
            time_embed_hidden_dim=32,
            time_embed_dim=16,
            rope_freq_dim=2,
        ),
        packed,
        "pre",
        4,
        qk_norm=True,
    ),
    # The final norm follows a mean over pairs of frames.
    case(
        "funasr/qwen_audio",
        funasr(
            "qwen_audio.audio:QwenAudioEncoder",
            n_mels=8,
            n_ctx=12,
            n_state=32,
            n_head=2,
            n_layer=3,
            output_dim=16,
        ),
        noise(2, 8, 24),
        "pre",
        3,
    ),
    # A block is one sum of attention and a gated MLP, each behind a norm, and then a norm on the
    # main road, as in Keel. The encoder's own follows the last.
    case(
        "funasr/branchformer",
        funasr(
            "branchformer.encoder:BranchformerEncoder",
            **FRAMES,
            cgmlp_linear_units=64,
            cgmlp_conv_kernel=5,
        ),
        utterances,
        "post",
        2,
        DOUBLE,
    ),
    # An example is eight rows, one for each microphone. A block is four pre-norm sublayers, one
    # with a BatchNorm, and a norm on the main road. Convolutions precede the encoder's own norm.
    case(
        "funasr/mfcca",
        mfcca,
        lambda: (torch.randn(16, 48, 16), torch.full((16,), 48), 8),
        "mixed",
        2,
        MIXES,
        final_norm=False,
    ),
    # The convolution over the values, with its skip, is inside attention's branch.
    case("funasr/ct_transformer", ct_transformer, histories, "pre", 2),
    # Four blocks are ConvNeXt's. In three more, queries and keys are normalized along the tokens,
    # and the MLP skips from before attention.
    case(
        "mmpretrain/edgenext",
        mmpretrain(
            "edgenext:EdgeNeXt",
            arch={"channels": [16, 24, 36, 48], "depths": [1, 2, 2, 2], "num_heads": [2] * 4},
        ),
        PICTURES,
        "unknown",
        7,
        MIXES,
        "skip-bypasses-sublayer",
        qk_norm=True,
    ),
    # As in timm's, the two class blocks take their feed-forward's skip after its norm, and queries
    # and keys are normalized along the tokens.
    case(
        "mmpretrain/xcit",
        mmpretrain(
            "xcit:XCiT",
            img_size=32,
            patch_size=8,
            embed_dims=32,
            depth=3,
            num_heads=2,
            tokens_norm=True,
        ),
        noise(2, 3, 32, 32),
        "mixed",
        5,
        MIXES,
        "skip-from-normalized",
        qk_norm=True,
    ),
    # Two blocks on the pixels, and two on the patches.
    case(
        "mmpretrain/tnt",
        mmpretrain(
            "tnt:TNT",
            arch={
                "embed_dims_outer": 32,
                "embed_dims_inner": 12,
                "num_layers": 2,
                "num_heads_outer": 2,
                "num_heads_inner": 2,
            },
            img_size=32,
        ),
        noise(2, 3, 32, 32),
        "pre",
        4,
    ),
    # Each stage is a window block and a channel block. The depthwise convolutions with a skip and
    # no norm are position encodings.
    case(
        "mmpretrain/davit",
        mmpretrain(
            "davit:DaViT",
            arch={"embed_dims": 24, "depths": [1, 1], "num_heads": [2, 2]},
            window_size=4,
            out_indices=(1,),
        ),
        noise(2, 3, 32, 32),
        "pre",
        4,
    ),
    # There is no feed-forward, so each attention is a block, here and in the next. The MLP beside
    # the stack has no skip.
    case(
        "pytorch_widedeep/autoint_plus",
        widedeep("rec.autoint_plus:AutoIntPlus", **COLUMNS, num_layers=3),
        rows,
        "none",
        3,
        NO_FINAL,
        final_norm=False,
    ),
    case(
        "pytorch_widedeep/autoint",
        widedeep("rec.autoint:AutoInt", **COLUMNS, num_layers=3),
        rows,
        "none",
        3,
        NO_FINAL,
        final_norm=False,
    ),
    case(
        "pytorch_widedeep/basic_transformer",
        widedeep(
            "rec.basic_transformer:Transformer",
            vocab_size=50,
            seq_length=12,
            input_dim=32,
            n_heads=2,
            n_blocks=3,
        ),
        tokens,
        "post",
        3,
        final_norm=False,
    ),
    # A layer is a block across the columns and one across the batch, whose norms span all of a
    # row's column tokens.
    case(
        "pytorch_widedeep/saint",
        widedeep("tabular.transformers.saint:SAINT", **COLUMNS, n_heads=2),
        rows,
        "post",
        4,
        "mixes-batch",
        MIXES,
        final_norm=False,
    ),
    # A block in each of nine stages. The skip around the whole model is no block.
    case(
        "spandrel/uformer",
        spandrel(
            "Uformer.__arch.Uformer:Uformer",
            img_size=32,
            embed_dim=8,
            depths=[1] * 9,
            num_heads=[2] * 9,
            win_size=4,
            mlp_ratio=2.0,
        ),
        photographs(32),
        "pre",
        9,
        NO_FINAL,
        final_norm=False,
    ),
    # Two groups of two blocks. A convolution ends each, and reads the stream before the model's
    # last norm does. The skips around the groups are no blocks.
    case(
        "spandrel/swinir",
        spandrel(
            "SwinIR.__arch.SwinIR:SwinIR",
            img_size=8,
            embed_dim=32,
            depths=[2, 2],
            num_heads=[2, 2],
            window_size=4,
        ),
        photographs(8),
        "pre",
        4,
        NO_FINAL,
        final_norm=False,
    ),
    # Its groups are as SwinIR's. Attention holds BatchNorms, and in every second block normalizes
    # its queries and keys. At a smaller width the position bias would have norms of one feature.
    case(
        "spandrel/dat",
        spandrel(
            "DAT.__arch.DAT:DAT",
            img_size=8,
            embed_dim=128,
            depth=[2, 2],
            num_heads=[2, 2],
            expansion_factor=2.0,
        ),
        photographs(8),
        "pre",
        4,
        MIXES,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    # Six blocks on the brightness, whose fifth never reaches the output, and six lone attentions on
    # the colour, whose feed-forwards have no skips. Queries and keys are normalized along tokens.
    case(
        "spandrel/hvicidnet",
        spandrel("HVICIDNet.__arch.cidnet:CIDNet", channels=[12, 12, 24, 48], heads=[1, 2, 2, 2]),
        photographs(32),
        "pre",
        11,
        MIXES,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    # The encoder's own norm follows the last sum's.
    case(
        "speechbrain/transformer_se",
        speechbrain(
            "transformer.TransformerSE:CNNTransformerSE", **SPEECH, output_size=16, num_layers=3
        ),
        SEQUENCES,
        "post",
        3,
        DOUBLE,
    ),
    # The waveform is standardized along time. An activation parts the extractor's last two norms.
    case("speechbrain/wav2vec", wav2vec, noise(2, 160), "pre", 3, MIXES),
    # Each stack's own norm follows the last sum's.
    case(
        "speechbrain/transformer_st",
        speechbrain(
            "transformer.TransformerST:TransformerST",
            **SPEECH,
            tgt_vocab=50,
            input_size=8,
            num_encoder_layers=2,
            num_decoder_layers=2,
        ),
        lambda: (torch.randn(2, 20, 8), *tokens()),
        "post",
        4,
        DOUBLE,
    ),
    # The convolution with a skip before the stack is a position encoding.
    case(
        "speechbrain/beats",
        beats,
        lambda: (torch.randn(2, 32, 64), torch.ones(2)),
        "post",
        3,
        final_norm=False,
    ),
    # A block is one sum, with two BatchNorms in mid-branch.
    case(
        "timm/starnet",
        model("timm.models.starnet:StarNet", base_dim=16, depths=[2, 2], num_classes=10),
        PICTURES,
        "unknown",
        4,
        MIXES,
    ),
    # Two stages of two blocks, each of which ends in a norm. The convolutions around them have
    # BatchNorms and no skips.
    case("timm/mobilevit", mobilevit, noise(2, 3, 32, 32), "pre", 4, MIXES),
    # Its sublayers are placed as BoTNet's are. Queries and values pass BatchNorms, but keys only a
    # softmax.
    case(
        "timm/lambda_resnet",
        lambda_resnet,
        PICTURES,
        "branch-post",
        4,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    case("timm/gmixer", gmixer, IMAGES, "pre", 3),
    # A block is one sum. The gate's norm is a second one, inside the branch.
    case(
        "tsai/gmlp",
        tsai("gMLP:gMLP", seq_len=24, d_ffn=64, depth=3),
        CHANNELS,
        "pre",
        3,
        NO_FINAL,
        final_norm=False,
    ),
    # nn.TransformerEncoder copies one layer, and its own norm follows the last sum's.
    case(
        "tsai/transformer_model",
        tsai("TransformerModel:TransformerModel", n_head=2, n_layers=3),
        CHANNELS,
        "post",
        3,
        CLONED,
        DOUBLE,
    ),
    # Time and batch are swapped for layers that expect the batch first, so attention runs across
    # the examples. So does the recurrent layer after them, which has no skip.
    case(
        "tsai/transformer_rnn",
        tsai(
            "TransformerRNNPlus:TransformerRNNPlus",
            seq_len=24,
            nhead=2,
            num_encoder_layers=3,
            dim_feedforward=64,
        ),
        CHANNELS,
        "post",
        3,
        "mixes-batch",
        final_norm=False,
    ),
    # A BatchNorm follows each sum.
    case(
        "tsai/tst",
        tsai("TST:TST", seq_len=24, n_heads=2, d_ff=64),
        CHANNELS,
        "post",
        3,
        MIXES,
        final_norm=False,
    ),
    # The norm after attention is on the main road, and the feed-forward has no other.
    case(
        "vit_pytorch/cct",
        model(
            "vit_pytorch.cct:CCT",
            img_size=16,
            embedding_dim=32,
            num_layers=2,
            num_heads=2,
            num_classes=10,
        ),
        IMAGES,
        "mixed",
        2,
        "skip-from-normalized",
    ),
    # Three blocks on the patches, and two on the class token, which read the patches with no norm.
    case(
        "vit_pytorch/cait",
        model("vit_pytorch.cait:CaiT", **VIT, depth=3, cls_depth=2),
        IMAGES,
        "pre",
        5,
        NO_FINAL,
        final_norm=False,
    ),
    # Two blocks in space and two in time, whose norm the head's follows. The motion module between
    # them is no block. It is not causal here, since a causal class token would see only itself.
    case(
        "vit_pytorch/vivit_with_moss",
        model(
            "vit_pytorch.vivit_with_moss:ViViT",
            **WIDTHS,
            image_size=16,
            image_patch_size=4,
            frames=6,
            frame_patch_size=2,
            spatial_depth=2,
            temporal_depth=2,
            moss_hidden_dim=16,
            moss_causal=False,
        ),
        noise(2, 3, 6, 16, 16),
        "pre",
        4,
        DOUBLE,
    ),
    # Two blocks on the image and two on the actions. The last cross-attention normalizes the
    # normalized image again.
    case(
        "vit_pytorch/vat",
        model(
            "vit_pytorch.vat:VAT",
            vit={**VIT, "depth": 2},
            dim=32,
            depth=2,
            heads=2,
            dim_head=16,
            mlp_dim=64,
            dim_action=5,
            self_attn_heads=2,
            self_attn_dim_head=16,
            vit_layer_indices=(1, 2),
        ),
        noise(2, 1, 3, 16, 16),
        "pre",
        4,
        DOUBLE,
    ),
]

assert sorted(each.name for each in CASES) == sorted(draw(CANDIDATES, "third_lot", PASSED_OVER))
