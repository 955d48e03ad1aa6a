"""More models, model-labelled from the source before a reading.

They need the packages of the other case files, and these:

pip install --no-deps speechbrain==1.1.2 pypots==1.5 fair-esm==2.0.0 pytorch-frame==0.3.0
pip install --no-deps kornia==0.7.1 mambapy==1.2.0 PaLM-pytorch==0.2.2 MEGABYTE-pytorch==0.3.6
pip install --no-deps g-mlp-pytorch==0.1.5 reformer-pytorch==1.4.4 dalle-pytorch==1.6.6
pip install --no-deps graph-transformer-pytorch==0.1.1

Their dependencies:

pip install --no-deps rotary-embedding-torch==0.9.2 joblib==1.6.0
pip install --no-deps hyperpyyaml==1.2.3 ruamel.yaml==0.19.1
"""

import importlib.util
import sys
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

from inspect_cases import Case
from inspect_cases.others_fitted import HEADS, VIT, dit, model, noise, noised, tokens

DOUBLE = "double-norm"
LARGE_LOGITS = "logits-too-large"
MIXES = "norm-mixes-positions"
NO_FINAL = "missing-final-norm"

IMAGES = noise(2, 3, 16, 16)
SEQUENCES = noise(2, 24, 32)
TEXT = {"num_tokens": 50, "dim": 32, "heads": 2}
SPEECH = {"d_model": 32, "nhead": 2, "d_ffn": 64}
SERIES = {"n_layers": 2, "d_model": 32, "n_heads": 2, "d_ffn": 64, "dropout": 0.1}


def case(name, build, inputs, placement, blocks, *faults, qk_norm=False, final_norm=True):
    return Case(name, build, inputs, placement, blocks, qk_norm, final_norm, frozenset(faults))


def part(path, stubs=()):
    """Import past a package's __init__, with stubs for imports that the model never uses."""
    package = path.partition(".")[0]
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    absent = [name for name in stubs if name not in sys.modules]
    sys.modules.update({name: mock.MagicMock(__version__="2.9.0") for name in absent})
    try:
        return resolve_name(path)
    finally:
        for name in absent:
            del sys.modules[name]


def speechbrain(path, **config):
    return lambda: part(f"speechbrain.lobes.models.{path}", ["torchaudio", "soundfile"])(**config)


def pypots(path, **config):
    return lambda: part(f"pypots.nn.modules.{path}", ["sklearn"])(**config)


def reformer():
    build = part("reformer_pytorch.reformer_pytorch:ReformerLM", ["product_key_memory"])
    return build(**TEXT, depth=2, dim_head=16, max_seq_len=12, bucket_size=2, ff_chunks=1)


def dalle():
    return part("dalle_pytorch.transformer:Transformer")(
        dim=32, depth=3, seq_len=24, heads=2, dim_head=16, sandwich_norm=True, rotary_emb=False
    )


def mamba():
    source = resolve_name("mambapy.mamba")
    return source.Mamba(source.MambaConfig(d_model=32, n_layers=3))


def jamba():
    source = resolve_name("mambapy.jamba")
    sizes = {"d_model": 32, "n_layers": 4, "mlp_size": 64, "vocab_size": 50, "num_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return source.JambaLM(source.JambaLMConfig(**sizes, **heads, attn_layer_offset=2))


def protein(name, alphabet, **config):
    def build():
        esm = resolve_name("esm")
        args = SimpleNamespace(
            layers=2, embed_dim=32, ffn_embed_dim=64, attention_heads=2, **config
        )
        return getattr(esm, name)(args, esm.Alphabet.from_architecture(alphabet))

    return build


def residues(*shape):
    return lambda: (torch.randint(4, 24, shape),)


def sepformer():
    stack = speechbrain("dual_path:SBTransformerBlock", **SPEECH, num_layers=2, norm_before=True)
    return speechbrain(
        "dual_path:Dual_Path_Model",
        in_channels=32,
        out_channels=32,
        intra_model=stack(),
        inter_model=stack(),
        K=8,
        linear_layer_after_inter_intra=False,
    )()


def informer():
    def layer():
        sparse = pypots("informer:ProbAttention", mask_flag=False, factor=2)()
        attention = pypots(
            "transformer:MultiHeadAttention", attn_opt=sparse, d_model=32, n_heads=2, d_k=16, d_v=16
        )()
        return pypots("informer:InformerEncoderLayer", attention=attention, d_model=32)()

    return pypots(
        "informer:InformerEncoder",
        attn_layers=[layer() for _ in range(3)],
        conv_layers=[pypots("informer:ConvLayer", c_in=32)() for _ in range(2)],
        norm_layer=nn.LayerNorm(32),
    )()


def crossformer():
    sizes = {"d_model": 32, "n_heads": 2, "d_ff": 64, "depth": 1, "dropout": 0.1, "factor": 3}
    scales = [
        pypots("crossformer:ScaleBlock", **sizes, win_size=merged, seg_num=8 // merged)()
        for merged in (1, 2)
    ]
    return pypots("crossformer:CrossformerEncoder", attn_layers=scales)()


def column_names():
    return {resolve_name("torch_frame:numerical"): list("abcde")}


def excelformer():
    statistic = resolve_name("torch_frame.data.stats:StatType")
    return resolve_name("torch_frame.nn:ExcelFormer")(
        in_channels=32,
        out_channels=3,
        num_cols=5,
        num_layers=3,
        num_heads=2,
        col_stats={name: {statistic.MEAN: 0.0, statistic.STD: 1.0} for name in "abcde"},
        col_names_dict=column_names(),
    )


def table():
    frame = resolve_name("torch_frame")
    return (frame.TensorFrame({frame.numerical: torch.randn(4, 5)}, column_names()),)


class DeepGraphTransformer(nn.Module):
    """torch_geometric has the layers, and leaves the stack to its users."""

    def __init__(self):
        super().__init__()
        geometric = resolve_name("torch_geometric.nn")
        self.embed = nn.Linear(8, 32)
        self.layers = nn.ModuleList(
            geometric.DeepGCNLayer(
                geometric.TransformerConv(32, 16, heads=2), nn.LayerNorm(32), nn.ReLU()
            )
            for _ in range(3)
        )
        self.head = nn.Sequential(nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 10))

    def forward(self, nodes, edges):
        nodes = self.embed(nodes)
        for layer in self.layers:
            nodes = layer(nodes, edges)
        return self.head(nodes)


def two_cliques():
    linked = torch.block_diag(torch.ones(6, 6), torch.ones(6, 6))
    return torch.randn(12, 8), linked.nonzero().T


CASES = [
    case(
        "palm_pytorch/palm",
        model("palm_pytorch:PaLM", **TEXT, depth=3, dim_head=16),
        tokens,
        "parallel",
        3,
    ),
    # Two blocks on the patches, and two on the bytes.
    case(
        "megabyte_pytorch/megabyte",
        model("MEGABYTE_pytorch:MEGABYTE", **TEXT, depth=(2, 2), max_seq_len=(4, 4), dim_head=16),
        tokens,
        "pre",
        4,
    ),
    # A block is one sum. Its small attention feeds the MLP's gate.
    case(
        "g_mlp_pytorch/amlp",
        model("g_mlp_pytorch:gMLP", **TEXT, depth=3, seq_len=12, attn_dim=8, causal=True),
        tokens,
        "pre",
        3,
    ),
    # Only the keys are normalized.
    case("reformer_pytorch/reformer", reformer, tokens, "pre", 2),
    case("dalle_pytorch/transformer", dalle, SEQUENCES, "sandwich", 3, NO_FINAL, final_norm=False),
    case("mambapy/mamba", mamba, SEQUENCES, "pre", 3, NO_FINAL, final_norm=False),
    case("mambapy/jamba", jamba, tokens, "pre", 4),
    case(
        "esm/esm1",
        protein("ProteinBertModel", "ESM-1", arch="protein_bert_base", final_bias=True),
        residues(2, 12),
        "pre",
        2,
        NO_FINAL,
        final_norm=False,
    ),
    # The tied embeddings start at N(0, 1).
    case(
        "esm/esm2",
        model("esm:ESM2", num_layers=3, embed_dim=32, attention_heads=2),
        residues(2, 12),
        "pre",
        3,
        LARGE_LOGITS,
    ),
    # A block is row attention, column attention and an MLP. The tied embeddings start at N(0, 1).
    case(
        "esm/msa_transformer",
        protein(
            "MSATransformer",
            "MSA Transformer",
            dropout=0.1,
            attention_dropout=0.1,
            activation_dropout=0.1,
            max_tokens=1024,
            max_positions=16,
        ),
        residues(2, 4, 12),
        "pre",
        2,
        LARGE_LOGITS,
    ),
    # The encoder's own norm follows the last sum's.
    case(
        "speechbrain/transformer_lm",
        speechbrain(
            "transformer.TransformerLM:TransformerLM", **SPEECH, vocab=50, num_encoder_layers=3
        ),
        tokens,
        "post",
        3,
        DOUBLE,
    ),
    case(
        "speechbrain/transformer_asr",
        speechbrain(
            "transformer.TransformerASR:TransformerASR",
            **SPEECH,
            tgt_vocab=50,
            input_size=8,
            num_encoder_layers=2,
            num_decoder_layers=2,
            normalize_before=True,
            causal=False,
        ),
        lambda: (torch.randn(2, 20, 8), *tokens()),
        "pre",
        4,
    ),
    # Attention and an MLP with a convolution in it share one sum, each behind its own norm.
    case(
        "speechbrain/branchformer",
        speechbrain(
            "transformer.Branchformer:BranchformerEncoder",
            num_layers=3,
            d_model=32,
            nhead=2,
            kernel_size=5,
            attention_type="regularMHA",
            csgu_linear_units=64,
        ),
        SEQUENCES,
        "parallel",
        3,
    ),
    # The encoder's own norm follows the last block's.
    case(
        "speechbrain/rope_conformer",
        speechbrain(
            "transformer.Conformer:ConformerEncoder",
            **SPEECH,
            num_layers=2,
            kernel_size=5,
            attention_type="RoPEMHA",
        ),
        SEQUENCES,
        "mixed",
        2,
        DOUBLE,
    ),
    # A GroupNorm follows each stack's own norm. The skip around a stack is no block.
    case("speechbrain/sepformer", sepformer, noise(2, 32, 20), "pre", 4, DOUBLE, MIXES),
    case(
        "pypots/saits",
        pypots(
            "saits:BackboneSAITS",
            **SERIES,
            n_steps=24,
            n_features=5,
            d_k=16,
            d_v=16,
            attn_dropout=0.1,
        ),
        lambda: (torch.randn(2, 24, 5), (torch.rand(2, 24, 5) > 0.2).float()),
        "post",
        4,
        final_norm=False,
    ),
    # The convolutions between blocks have BatchNorms. The encoder's norm follows the last sum's.
    case("pypots/informer", informer, SEQUENCES, "post", 3, DOUBLE, MIXES),
    # Taking away a moving average is no norm. The only norm, the last, also centres along time.
    case(
        "pypots/autoformer",
        pypots("autoformer:AutoformerEncoder", **SERIES, factor=1, moving_avg_window_size=5),
        SEQUENCES,
        "none",
        2,
        MIXES,
    ),
    # A scale is a block along time and one across series. The merge's norm follows a sum's.
    case(
        "pypots/crossformer", crossformer, noise(2, 5, 8, 32), "post", 4, DOUBLE, final_norm=False
    ),
    # The convolutions that make the coarser scales have BatchNorms.
    case(
        "pypots/pyraformer",
        pypots(
            "pyraformer:PyraformerEncoder",
            **SERIES,
            n_steps=24,
            attn_dropout=0.1,
            window_size=[2, 2],
            inner_size=3,
        ),
        SEQUENCES,
        "post",
        2,
        MIXES,
        final_norm=False,
    ),
    # A block along time and one across features. The sum around them never reaches the output.
    case(
        "pypots/csdi",
        pypots(
            "csdi.layers:CsdiDiffusionModel",
            n_diffusion_steps=10,
            d_diffusion_embedding=16,
            d_input=2,
            d_side=6,
            n_channels=32,
            n_heads=2,
            n_layers=1,
        ),
        lambda: (torch.randn(2, 2, 5, 12), torch.randn(2, 6, 5, 12), torch.tensor([1, 7])),
        "post",
        2,
        final_norm=False,
    ),
    # A block opens with a norm on the main road. Its feed-forward has a norm inside the skip.
    case(
        "torch_frame/excelformer",
        excelformer,
        table,
        "mixed",
        3,
        "skip-from-normalized",
        final_norm=False,
    ),
    # The copied layers are drawn again. The encoder's own norm follows the last sum's.
    case(
        "torch_frame/ft_transformer_convs",
        model("torch_frame.nn:FTTransformerConvs", channels=32, nhead=2),
        noise(4, 7, 32),
        "post",
        3,
        DOUBLE,
    ),
    # There is no feed-forward, so each attention is a block.
    case("torch_geometric/deep_transformer_conv", DeepGraphTransformer, two_cliques, "pre", 3),
    # Each sum weighs the skip and the branch by a gate that reads both.
    case(
        "graph_transformer_pytorch/graph_transformer",
        model(
            "graph_transformer_pytorch:GraphTransformer",
            dim=32,
            depth=2,
            heads=2,
            dim_head=16,
            edge_dim=8,
            with_feedforwards=True,
        ),
        lambda: (torch.randn(2, 6, 32), torch.randn(2, 6, 6, 8)),
        "pre",
        2,
        NO_FINAL,
        final_norm=False,
    ),
    # Two sums on each image's stream. A branch is attention, a norm, an MLP and a norm.
    case(
        "kornia/loftr",
        model(
            "kornia.feature.loftr.loftr_module:LocalFeatureTransformer",
            config={
                "d_model": 32,
                "nhead": 2,
                "layer_names": ["self", "cross"],
                "attention": "linear",
            },
        ),
        lambda: (*SEQUENCES(), *SEQUENCES()),
        "branch-post",
        4,
        NO_FINAL,
        final_norm=False,
    ),
    # The prompts have a block and a last attention. The image has one attention.
    case(
        "kornia/sam_two_way",
        model(
            "kornia.contrib.models.sam.architecture.transformer:TwoWayTransformer",
            depth=1,
            embedding_dim=32,
            num_heads=2,
            mlp_dim=64,
        ),
        lambda: (torch.randn(2, 32, 4, 4), torch.randn(2, 32, 4, 4), torch.randn(2, 5, 32)),
        "post",
        3,
        final_norm=False,
    ),
    case(
        "kornia/vit",
        model(
            "kornia.contrib:VisionTransformer",
            image_size=16,
            patch_size=4,
            embed_dim=32,
            depth=3,
            num_heads=2,
        ),
        IMAGES,
        "pre",
        3,
        NO_FINAL,
        final_norm=False,
    ),
    case(
        "vit_pytorch/vit_for_small_dataset",
        model("vit_pytorch.vit_for_small_dataset:ViT", **VIT, depth=3),
        IMAGES,
        "pre",
        3,
    ),
    # A block at each of two scales. Each class token then has a lone attention.
    case(
        "vit_pytorch/cross_vit",
        model(
            "vit_pytorch.cross_vit:CrossViT",
            image_size=16,
            num_classes=10,
            depth=1,
            sm_dim=24,
            lg_dim=24,
            sm_patch_size=4,
            lg_patch_size=8,
            cross_attn_depth=1,
            cross_attn_heads=2,
            cross_attn_dim_head=16,
            **{
                f"{scale}_enc_{key}": value
                for scale in ("sm", "lg")
                for key, value in {"depth": 1, "heads": 2, "mlp_dim": 64, "dim_head": 16}.items()
            },
        ),
        IMAGES,
        "pre",
        4,
    ),
    # A convolution reads the stream before its BatchNorm does.
    case(
        "vit_pytorch/mobile_vit_block",
        model(
            "vit_pytorch.mobile_vit:MobileViTBlock",
            dim=32,
            depth=2,
            channel=16,
            kernel_size=3,
            patch_size=(2, 2),
            mlp_dim=64,
        ),
        noise(2, 16, 8, 8),
        "pre",
        2,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # The feed-forward's only norm is inside it, as in ConvNeXt. The head opens with a convolution.
    case(
        "timm/fastvit",
        model(
            "timm.models.fastvit:FastVit",
            layers=(3,),
            token_mixers=("attention",),
            embed_dims=(32,),
            num_classes=10,
        ),
        noise(2, 3, 32, 32),
        "unknown",
        3,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # The local convolution's only norm is inside it, as in ConvNeXt.
    case(
        "timm/swiftformer",
        model(
            "timm.models.swiftformer:SwiftFormer",
            layers=(1, 1),
            embed_dims=(32, 48),
            num_classes=10,
        ),
        noise(2, 3, 32, 32),
        "unknown",
        2,
        MIXES,
        qk_norm=True,
    ),
    # Two blocks on each of two streams, but the text's last never reaches the output.
    case(
        "diffusers/qwen_image",
        dit(
            "QwenImageTransformer2DModel",
            **HEADS,
            out_channels=1,
            joint_attention_dim=32,
            axes_dims_rope=(4, 6, 6),
        ),
        lambda: noised(2, 16, 4, img_shapes=[(1, 4, 4)] * 2),
        "pre",
        3,
        qk_norm=True,
    ),
    case(
        "diffusers/prx",
        model(
            "diffusers:PRXTransformer2DModel",
            in_channels=4,
            context_in_dim=32,
            hidden_size=32,
            num_heads=2,
            depth=3,
            axes_dim=[8, 8],
        ),
        lambda: noised(2, 4, 8, 8),
        "pre",
        3,
        qk_norm=True,
    ),
    # Two parallel blocks. Two pre-norm MLPs make their modulation, and end without a norm.
    case(
        "diffusers/chroma_single_stream",
        dit(
            "ChromaTransformer2DModel",
            **HEADS,
            num_layers=0,
            num_single_layers=2,
            joint_attention_dim=32,
            axes_dims_rope=(4, 6, 6),
            approximator_num_channels=16,
            approximator_hidden_dim=32,
            approximator_layers=2,
        ),
        lambda: noised(2, 16, 4, img_ids=torch.rand(16, 3), txt_ids=torch.zeros(6, 3)),
        "mixed",
        4,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    # Cross-attention reads the text's two blocks, which end without a norm. The video has two.
    case(
        "diffusers/kandinsky5",
        model(
            "diffusers:Kandinsky5Transformer3DModel",
            in_text_dim=32,
            in_text_dim2=16,
            time_dim=16,
            model_dim=32,
            ff_dim=64,
            num_visual_blocks=2,
            axes_dims=(4, 6, 6),
        ),
        lambda: noised(
            2,
            2,
            8,
            8,
            4,
            pooled_projections=torch.randn(2, 16),
            visual_rope_pos=[torch.arange(size) for size in (2, 4, 4)],
            text_rope_pos=torch.arange(6),
        ),
        "pre",
        4,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    # A pre-norm block resamples the text. A sandwich block refines the image, and two take both.
    case(
        "diffusers/bria_fibo2",
        model(
            "diffusers:BriaFibo2Transformer2DModel",
            in_channels=4,
            dim=32,
            n_layers=2,
            n_refiner_layers=1,
            n_heads=2,
            cap_feat_dim=24,
            injection_layer_ids=(1,),
            perceiver_num_layers=1,
            min_num_gist_tokens=4,
            max_num_gist_tokens=8,
            gist_step=2,
            axes_dims=(4, 6, 6),
            axes_lens=(16, 16, 16),
        ),
        lambda: noised(2, 4, 8, 8, encoder_hidden_states=torch.randn(2, 2, 6, 24)),
        "mixed",
        4,
        qk_norm=True,
    ),
    # The residual convolutions at both ends are not counted.
    case(
        "diffusers/minimax_music3",
        dit(
            "MiniMaxMusic3Transformer1DModel",
            **HEADS,
            condition_dim=32,
            ff_inner_dim=64,
            rotary_dim=8,
            fourier_embedding_dim=16,
        ),
        lambda: noised(2, 4, 12, encoder_hidden_states=torch.randn(2, 12, 32)),
        "pre",
        2,
        NO_FINAL,
        final_norm=False,
    ),
    # Two clips of six frames pass a GroupNorm. The skip around the stack is no block.
    case(
        "diffusers/temporal",
        model(
            "diffusers:TransformerTemporalModel",
            **HEADS,
            in_channels=8,
            num_layers=2,
            norm_num_groups=2,
        ),
        lambda: {"hidden_states": torch.randn(12, 8, 3, 3), "num_frames": 6},
        "pre",
        2,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
]
