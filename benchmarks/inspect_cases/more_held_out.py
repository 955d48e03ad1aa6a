"""Models of many small packages, model-labelled from their source.

pip install --no-deps timm==1.0.32 vit-pytorch==1.26.14 monai==1.6.2 diffusers==0.43.0
pip install --no-deps litgpt==0.5.13 torchscale==0.3.0 gluonts==0.17.0 torch-geometric==2.8.1
pip install --no-deps open_clip_torch==4.3.0 openai-whisper==20250625 conformer==0.3.2
pip install --no-deps rtdl_revisiting_models==0.0.2 tab-transformer-pytorch==0.6.1
pip install --no-deps perceiver-pytorch==0.11.0 performer-pytorch==1.1.4 linformer==0.2.3
pip install --no-deps local-attention==1.11.2

Their dependencies:

pip install --no-deps axial_positional_embedding==0.3.12 beartype==0.23.1
pip install --no-deps discrete-continuous-embed-readout==0.2.12 einops==0.8.2 einx==0.4.3
pip install --no-deps fairscale==0.4.13 frozendict==2.5.1 ftfy==6.3.1 hyper-connections==0.4.11
pip install --no-deps jsonargparse==4.41.0 llvmlite==0.50.0 loguru==0.8.0 more-itertools==11.2.1
pip install --no-deps numba==0.68.1 pandas==2.3.3 pyparsing==3.3.4 python-dateutil==2.9.0.post0
pip install --no-deps pytz==2026.6 six==1.17.0 tiktoken==0.14.0 torch-einops-utils==0.2.11
pip install --no-deps tzdata==2026.6 x-mlps-pytorch==0.6.9
pip install lightning==2.6.6
"""

import sys
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

from inspect_cases import Case
from inspect_cases.others_fitted import HEADS, dit, model, noise, noised, tokens

# litgpt and gluonts import Lightning, whose metrics take the stub of torchvision for the real one.
sys.modules.setdefault("torchvision.models", mock.MagicMock())

CLONED = "cloned-layers"
DOUBLE = "double-norm"
MIXES = "norm-mixes-positions"
NO_FINAL = "missing-final-norm"
STALE_SKIP = "skip-bypasses-sublayer"

IMAGES = noise(2, 3, 16, 16)
LAYERS = {"dim": 32, "depth": 2, "heads": 2, "dim_head": 16}
LATENTS = {
    "depth": 2,
    "num_latents": 8,
    "latent_dim": 32,
    "latent_heads": 2,
    "cross_dim_head": 16,
    "latent_dim_head": 16,
}
COLUMNS = {"categories": (5, 7, 6, 9), "num_continuous": 3}
VISION_TOWER = {"image_size": 16, "patch_size": 4, "width": 32, "head_width": 16}
TEXT_TOWER = {"context_length": 12, "vocab_size": 50, "width": 32, "heads": 2}


def case(name, build, inputs, placement, blocks, *faults, qk_norm=False, final_norm=True):
    return Case(name, build, inputs, placement, blocks, qk_norm, final_norm, frozenset(faults))


def litgpt(name, **config):
    sizes = {"n_layer": 3, "n_embd": 32, "n_head": 2, "head_size": 16, "intermediate_size": 64}
    text = {"block_size": 16, "vocab_size": 50, "padded_vocab_size": 64}
    return lambda: resolve_name("litgpt:GPT").from_name(name, **sizes, **text, **config)


def torchscale(path, config_class, embeddings=(), **config):
    def build():
        args = resolve_name(f"torchscale.architecture.config:{config_class}")(
            vocab_size=50, **config
        )
        tables = {name: nn.Embedding(50, 32) for name in embeddings}
        return resolve_name(f"torchscale.{path}")(args, **tables)

    return build


def side(name):
    sizes = {"embed_dim": 32, "attention_heads": 2, "ffn_embed_dim": 64, "layers": 2}
    return {f"{name}_{key}": value for key, value in sizes.items()}


def forecaster(path, norm_first=False, **config):
    return model(
        f"gluonts.torch.model.{path}",
        prediction_length=4,
        context_length=24,
        d_model=32,
        nhead=2,
        dim_feedforward=64,
        dropout=0.1,
        activation="relu",
        norm_first=norm_first,
        num_encoder_layers=2,
        scaling="mean",
        **config,
    )


def series(*shape):
    return lambda: (torch.rand(shape) + 0.5, torch.ones(shape))


def graphs():
    """Two rings of six nodes: their features, their edges and each node's graph."""
    nodes = torch.arange(12)
    graph = nodes // 6
    edges = torch.stack([nodes, 6 * graph + (nodes + 1) % 6])
    return torch.randn(12, 32), torch.cat([edges, edges.flip(0)], dim=1), graph


class GraphGPS(nn.Module):
    """torch_geometric has the layer, and leaves the stack to its users."""

    def __init__(self):
        super().__init__()
        geometric = resolve_name("torch_geometric.nn")
        self.embed = nn.Linear(32, 32)
        self.layers = nn.ModuleList(
            geometric.GPSConv(32, geometric.GCNConv(32, 32), heads=2) for _ in range(3)
        )
        self.pool = geometric.SumAggregation()
        self.head = nn.Linear(32, 1)

    def forward(self, x, edges, graph):
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x, edges, graph)
        return self.head(self.pool(x, graph))


def rows():
    return torch.randint(5, (4, 4)), torch.randn(4, 3)


def captioned_images():
    return (*IMAGES(), *tokens())


def whisper():
    source = resolve_name("whisper.model")
    audio = {"n_audio_ctx": 10, "n_audio_state": 32, "n_audio_head": 2, "n_audio_layer": 2}
    text = {"n_text_ctx": 16, "n_text_state": 32, "n_text_head": 2, "n_text_layer": 2}
    built = source.Whisper(source.ModelDimensions(n_mels=8, n_vocab=50, **audio, **text))
    nn.init.normal_(built.decoder.positional_embedding, std=0.02)  # left empty for a checkpoint
    return built


def text_then_image():
    return noised(
        2,
        12,
        4,
        encoder_hidden_states=torch.randn(2, 12, 24),
        position_ids=torch.arange(12)[:, None].repeat(2, 1, 3),
        segment_ids=torch.ones(2, 12, dtype=torch.long),
        indicator=torch.tensor([3] * 4 + [2] * 8).repeat(2, 1),
    )


CASES = [
    case("litgpt/pythia", litgpt("pythia-14m"), tokens, "parallel", 3),
    case("litgpt/phi2", litgpt("phi-2"), tokens, "parallel", 3),
    case("litgpt/llama3", litgpt("Llama-3.2-1B", n_query_groups=1), tokens, "pre", 3),
    case(
        "litgpt/gemma3",
        litgpt(
            "Gemma-3-1b-it",
            sliding_window_size=4,
            sliding_window_indices=[1, 1, 0],
            rope_indices=[1, 1, 0],
        ),
        tokens,
        "sandwich",
        3,
        qk_norm=True,
    ),
    case(
        "litgpt/olmo2",
        litgpt("OLMo-2-1124-7B", n_query_groups=2),
        tokens,
        "branch-post",
        3,
        qk_norm=True,
    ),
    case(
        "litgpt/mixtral",
        litgpt("Mixtral-8x7B-v0.1", n_query_groups=1, n_expert=4),
        tokens,
        "pre",
        3,
    ),
    case(
        "torchscale/retnet",
        torchscale(
            "architecture.retnet:RetNetDecoder",
            "RetNetConfig",
            ["embed_tokens"],
            decoder_embed_dim=32,
            decoder_value_embed_dim=64,
            decoder_retention_heads=2,
            decoder_ffn_embed_dim=64,
            decoder_layers=3,
        ),
        tokens,
        "pre",
        3,
    ),
    # Each branch has a second norm inside it, before its last projection.
    case(
        "torchscale/magneto",
        torchscale(
            "architecture.decoder:Decoder",
            "DecoderConfig",
            ["embed_tokens"],
            **side("decoder"),
            xpos_rel_pos=True,
        ),
        tokens,
        "pre",
        2,
    ),
    case(
        "torchscale/deepnet",
        torchscale(
            "architecture.encoder_decoder:EncoderDecoder",
            "EncoderDecoderConfig",
            ["encoder_embed_tokens", "decoder_embed_tokens"],
            **side("encoder"),
            **side("decoder"),
            deepnorm=True,
        ),
        lambda: (*tokens(), *tokens()),
        "post",
        4,
        final_norm=False,
    ),
    # Image and text share one stream and its sums, though each has its own norms and matrices.
    case(
        "torchscale/beit3",
        torchscale(
            "model.BEiT3:BEiT3",
            "EncoderConfig",
            **side("encoder"),
            multiway=True,
            no_output_layer=True,
            img_size=16,
            patch_size=4,
            max_source_positions=16,
        ),
        lambda: (*tokens(), *IMAGES()),
        "pre",
        2,
    ),
    # nn.TransformerEncoder copies one layer, and its own norm follows the last sum's.
    case(
        "gluonts/patch_tst",
        forecaster(
            "patch_tst:PatchTSTModel",
            patch_len=4,
            stride=4,
            padding_patch="end",
            num_feat_dynamic_real=0,
        ),
        series(2, 24),
        "post",
        2,
        CLONED,
        DOUBLE,
    ),
    case(
        "gluonts/i_transformer",
        forecaster("i_transformer:ITransformerModel"),
        series(2, 24, 5),
        "post",
        2,
        CLONED,
        DOUBLE,
    ),
    case(
        "gluonts/lag_tst",
        forecaster("lag_tst:LagTSTModel", norm_first=True, freq="D", lags_seq=[1, 2, 7]),
        series(2, 31),
        "pre",
        2,
        CLONED,
    ),
    # Message passing and attention each have a sum and a BatchNorm. The MLP follows their total.
    case("torch_geometric/gps", GraphGPS, graphs, "post", 3, MIXES, final_norm=False),
    # Two blocks on the set, then a pooling block and another on the seeds.
    case(
        "torch_geometric/set_transformer",
        model(
            "torch_geometric.nn:SetTransformerAggregation",
            channels=32,
            num_seed_points=3,
            num_encoder_blocks=2,
            heads=2,
            layer_norm=True,
        ),
        lambda: graphs()[::2],
        "post",
        4,
        final_norm=False,
    ),
    # Two post-norm attentions, beside two branch-post convolutions that both skip from the input.
    case(
        "torch_geometric/sgformer",
        model(
            "torch_geometric.nn.models:SGFormer",
            in_channels=32,
            hidden_channels=32,
            out_channels=10,
            gnn_num_layers=2,
        ),
        graphs,
        "mixed",
        4,
        MIXES,
        NO_FINAL,
        STALE_SKIP,
        qk_norm=True,
        final_norm=False,
    ),
    case(
        "torch_geometric/qformer",
        model(
            "torch_geometric.nn.attention:QFormer",
            input_dim=32,
            hidden_dim=64,
            output_dim=16,
            num_heads=2,
            num_layers=3,
        ),
        noise(2, 10, 32),
        "post",
        3,
        CLONED,
        final_norm=False,
    ),
    # The first attention has no norm, and nor has the embedding.
    case(
        "rtdl_revisiting_models/ft_transformer",
        model(
            "rtdl_revisiting_models:FTTransformer",
            n_cont_features=3,
            cat_cardinalities=[5, 7, 6, 9],
            d_out=1,
            n_blocks=3,
            d_block=32,
            attention_n_heads=2,
            attention_dropout=0.2,
            ffn_d_hidden_multiplier=4 / 3,
            ffn_dropout=0.1,
            residual_dropout=0.0,
        ),
        lambda: rows()[::-1],
        "mixed",
        3,
    ),
    # The norm beside the head is for the continuous columns, which do not enter the stack.
    case(
        "tab_transformer_pytorch/tab_transformer",
        model("tab_transformer_pytorch:TabTransformer", **COLUMNS, **LAYERS, mlp_act=nn.ReLU()),
        rows,
        "pre",
        2,
        NO_FINAL,
        final_norm=False,
    ),
    case(
        "tab_transformer_pytorch/ft_transformer",
        model("tab_transformer_pytorch:FTTransformer", **COLUMNS, **LAYERS),
        rows,
        "pre",
        2,
    ),
    # Each level is a cross-attention block and a self-attention block.
    case(
        "perceiver_pytorch/perceiver",
        model(
            "perceiver_pytorch:Perceiver", **LATENTS, num_freq_bands=4, max_freq=8, num_classes=10
        ),
        noise(2, 8, 8, 3),
        "pre",
        4,
    ),
    # A cross-attention block, then two. The decoder has no skip, and normalizes the latents.
    case(
        "perceiver_pytorch/perceiver_lm",
        model("perceiver_pytorch:PerceiverLM", **LATENTS, dim=32, num_tokens=50, max_seq_len=16),
        tokens,
        "pre",
        3,
    ),
    # The last norm is the fourth sum's. The convolution's branch holds a BatchNorm.
    case(
        "conformer/conformer",
        model("conformer:Conformer", **LAYERS, conv_kernel_size=5),
        noise(2, 20, 32),
        "mixed",
        2,
        MIXES,
        final_norm=False,
    ),
    case(
        "performer_pytorch/performer",
        model("performer_pytorch:PerformerLM", **LAYERS, num_tokens=50, max_seq_len=16),
        tokens,
        "pre",
        2,
    ),
    # The model's only norm is the one before its head.
    case(
        "performer_pytorch/rezero",
        model(
            "performer_pytorch:PerformerLM",
            **LAYERS,
            num_tokens=50,
            max_seq_len=16,
            use_rezero=True,
        ),
        tokens,
        "none",
        2,
    ),
    case(
        "linformer/linformer",
        model("linformer:LinformerLM", **LAYERS, num_tokens=50, seq_len=12, k=4),
        tokens,
        "pre",
        2,
        NO_FINAL,
        final_norm=False,
    ),
    case(
        "local_attention/local_transformer",
        model(
            "local_attention:LocalTransformer",
            **LAYERS,
            num_tokens=50,
            max_seq_len=16,
            local_attn_window_size=4,
        ),
        tokens,
        "pre",
        2,
    ),
    # The tied embeddings start at N(0, 1).
    case(
        "whisper/whisper",
        whisper,
        lambda: (torch.randn(2, 8, 20), *tokens()),
        "pre",
        4,
        "logits-too-large",
    ),
    case(
        "open_clip/clip",
        model(
            "open_clip:CLIP",
            embed_dim=16,
            vision_cfg=VISION_TOWER | {"layers": 2},
            text_cfg=TEXT_TOWER | {"layers": 2},
        ),
        captioned_images,
        "pre",
        4,
    ),
    # A block in each tower and two in the decoder, which normalizes the normalized image again.
    case(
        "open_clip/coca",
        model(
            "open_clip:CoCa",
            embed_dim=32,
            vision_cfg=VISION_TOWER
            | {"layers": 1, "output_tokens": True, "attentional_pool": True}
            | {"attn_pooler_queries": 5, "attn_pooler_heads": 2},
            text_cfg=TEXT_TOWER | {"layers": 1, "embed_cls": True, "output_tokens": True},
            multimodal_cfg=TEXT_TOWER | {"layers": 1},
        ),
        captioned_images,
        "pre",
        4,
        DOUBLE,
    ),
    # A BatchNorm reads the spectrogram. The first output holds probabilities, from a sigmoid.
    case(
        "open_clip/htsat",
        model(
            "open_clip.audio.htsat:HTSATEncoder",
            spec_size=32,
            num_classes=10,
            embed_dim=16,
            depths=(2, 2),
            num_heads=(2, 4),
            window_size=4,
            config=SimpleNamespace(
                sample_rate=8000, window_size=128, hop_size=32, mel_bins=16, fmin=50, fmax=4000
            ),
        ),
        lambda: ({"waveform": torch.randn(2, 2000)},),
        "pre",
        4,
        MIXES,
        "output-is-softmax",
    ),
    # A block on each of two streams, then two. The MLP skips from before attention.
    case(
        "diffusers/aura_flow",
        model(
            "diffusers:AuraFlowTransformer2DModel",
            **HEADS,
            sample_size=8,
            num_mmdit_layers=1,
            num_single_dit_layers=2,
            joint_attention_dim=32,
            caption_projection_dim=32,
            pos_embed_max_size=16,
        ),
        lambda: noised(2, 4, 8, 8),
        "pre",
        4,
        NO_FINAL,
        STALE_SKIP,
        qk_norm=True,
        final_norm=False,
    ),
    # Two blocks on each of two streams, but the text's last never reaches the output.
    case(
        "diffusers/cogview4",
        dit(
            "CogView4Transformer2DModel",
            **HEADS,
            out_channels=4,
            text_embed_dim=32,
            time_embed_dim=16,
            condition_dim=4,
        ),
        lambda: noised(
            2,
            4,
            8,
            8,
            original_size=torch.full((2, 2), 64.0),
            target_size=torch.full((2, 2), 64.0),
            crop_coords=torch.zeros(2, 2),
        ),
        "pre",
        3,
        qk_norm=True,
    ),
    case(
        "diffusers/ernie_image",
        dit(
            "ErnieImageTransformer2DModel",
            hidden_size=32,
            num_attention_heads=2,
            ffn_hidden_size=64,
            out_channels=4,
            text_in_dim=24,
            rope_axes_dim=(4, 6, 6),
        ),
        lambda: (torch.randn(2, 4, 4, 4), torch.rand(2), torch.randn(2, 6, 24), torch.full([2], 6)),
        "pre",
        2,
        qk_norm=True,
    ),
    case(
        "diffusers/ideogram4",
        dit(
            "Ideogram4Transformer2DModel",
            **HEADS,
            intermediate_size=64,
            adaln_dim=16,
            llm_features_dim=24,
            mrope_section=(4, 2, 2),
        ),
        text_then_image,
        "sandwich",
        2,
        qk_norm=True,
    ),
    case(
        "diffusers/minimax_music3_depth_decoder",
        model(
            "diffusers:MiniMaxMusic3RVQDepthDecoder",
            hidden_size=32,
            num_layers=3,
            num_attention_heads=2,
            intermediate_size=64,
            audio_vocab_size=16,
        ),
        noise(2, 8, 32),
        "pre",
        3,
    ),
    case(
        "monai/decoder_only",
        model(
            "monai.networks.nets:DecoderOnlyTransformer",
            num_tokens=50,
            max_seq_len=16,
            attn_layers_dim=32,
            attn_layers_depth=3,
            attn_layers_heads=2,
        ),
        tokens,
        "pre",
        3,
        NO_FINAL,
        final_norm=False,
    ),
    # A block at each of two scales. Each class token is then projected, and has a lone attention.
    case(
        "timm/crossvit",
        model(
            "timm.models:CrossVit",
            img_size=16,
            patch_size=(4, 8),
            num_classes=10,
            embed_dim=(16, 32),
            depth=((1, 1, 0),),
            num_heads=(2, 2),
        ),
        IMAGES,
        "pre",
        4,
    ),
    # Convolutions with a skip and no norm downsample and make the global query. They do not count.
    case(
        "timm/gcvit",
        model(
            "timm.models:GlobalContextVit",
            img_size=32,
            num_classes=10,
            window_size=(4, 4),
            embed_dim=16,
            depths=(2, 2),
            num_heads=(2, 4),
        ),
        noise(2, 3, 32, 32),
        "pre",
        4,
    ),
    # A stage has two blocks, and the second runs its feed-forward before its attention.
    case(
        "vit_pytorch/scalable_vit",
        model(
            "vit_pytorch.scalable_vit:ScalableViT",
            num_classes=10,
            dim=16,
            depth=(1, 1),
            heads=2,
            reduction_factor=(2, 1),
            window_size=(4, None),
        ),
        noise(2, 3, 32, 32),
        "pre",
        4,
    ),
]
