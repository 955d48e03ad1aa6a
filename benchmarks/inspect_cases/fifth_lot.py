"""A further 40 models of the lot in third_lot.py, model-labelled from the source before a reading.

From each package's list, in the order of `draw`, the next four after those that third_lot.py and
fourth_lot.py used or passed over are taken. A draw gives way to the next only if it cannot be built
small on a CPU without downloads, and none did. Where a list runs out, one more is taken from each
of the other packages that have any left, in alphabetical order, round after round. darts,
speechbrain and timm had none left and pytorch_widedeep three, so diffusers and tsai give five each,
vit_pytorch six, and funasr, mmpretrain and spandrel seven each.

The conventions are those of drawn.py, drawn_next.py and third_lot.py. They need the packages of the
other case files, and no more.
"""

from collections import OrderedDict
from types import SimpleNamespace

import torch
from torch import nn

from inspect_cases import fourth_lot
from inspect_cases.drawn import FLOW, PICTURES, draw, grid, leaf, names_of, utterances
from inspect_cases.drawn_next import vit_nd
from inspect_cases.fourth_lot import DECODER, acoustics, other_tsai, vit
from inspect_cases.others_fitted import HEADS, VIT, dit, model, noise, noised
from inspect_cases.third_lot import (
    CANDIDATES,
    CHANNELS,
    COLUMNS,
    FRAMES,
    funasr,
    mmpretrain,
    photographs,
    rows,
    spandrel,
    stand_in,
    tsai,
    widedeep,
)
from inspect_cases.unseen import DOUBLE, IMAGES, MIXES, NO_FINAL, case

GONE = fourth_lot.GONE | names_of(fourth_lot.CASES)

VIDEO = {**HEADS, "out_channels": 4, "time_embed_dim": 16, "text_embed_dim": 32}
PATCHES = {
    "arch": {"embed_dims": 32, "num_layers": 3, "num_heads": 2, "feedforward_channels": 64},
    "img_size": 16,
    "patch_size": 4,
}
GROUPS = {"img_size": 8, "embed_dim": 32, "depths": [2, 2], "window_size": 4}
TABLE = {"classes": dict.fromkeys("abcde", range(50)), "cont_names": list("wxyz"), "n_heads": 2}


def proteins():
    """Eight residues each, with no annotations of their atoms."""
    same = torch.zeros(2, 8, dtype=torch.long)
    kinds = ["hbond", "pistack", "pication", "saltbridge", "hydrophobic", "metal-coord"]
    labels = ["molecule_iid", "molecule_entity_id", "condition_index-group_1_token"]
    places = torch.arange(8)
    return {
        "bb_ca": torch.randn(2, 8, 3),
        "local_latents": torch.randn(2, 8, 4),
        "bb_ca_time": torch.rand(2),
        "local_latents_time": torch.rand(2),
        "padding_mask": torch.ones(2, 8, dtype=torch.bool),
        "token_type": same,
        "atom37_mask": torch.ones(2, 8, 37, dtype=torch.bool),
        "conditioning": {
            **{f"condition_{kind}_1_atom": torch.zeros(2, 8, 37).long() for kind in kinds},
            **dict.fromkeys(labels, same),
            "token_bond_path_length": (places - places[:, None]).abs().repeat(2, 1, 1),
            "is_in_context_conditioning": same.bool(),
            "supports_local_latent": ~same.bool(),
        },
    }


def prompted_clip():
    """Six tokens of text and eight of video. The model has no batch, and takes one sequence."""
    places = torch.arange(14)
    return {
        "input_ids": torch.randint(1, 50, (6,)),
        "text_indexes": places[:6],
        "position_ids": places.repeat(3, 1),
        "und_len": 6,
        "sequence_length": 14,
        "vision_tokens": [torch.randn(1, 4, 2, 4, 4)],
        "vision_token_shapes": [(2, 2, 2)],
        "vision_sequence_indexes": places[6:],
        "vision_mse_loss_indexes": places[6:],
        "vision_timesteps": torch.full((8,), 500.0),
        "vision_noisy_frame_indexes": [torch.arange(2)],
    }


def mossformer():
    # The model imports its parts and its base class from places that the package has dropped.
    for half in ("encoder", "decoder"):
        source = leaf(f"funasr.models.mossformer.mossformer_{half}:")
        parts = {name: each for name, each in vars(source).items() if name.startswith("Moss")}
        stand_in(f"funasr.models.{half}.mossformer_{half}", **parts)
    stand_in("funasr.models.base_model", FunASRModel=nn.Module)
    return funasr("mossformer.e2e_ss:MossFormer", in_channels=32, out_channels=32, num_blocks=3)()


def rwkv():
    # Training calls a CUDA kernel, so the package's own step for inference is run along time.
    source = leaf("funasr.models.rwkv_bat.rwkv_attention:")
    step = source.SelfAttention.wkv_linear_attention.__wrapped__  # with gradients

    def scan(decay, bonus, keys, values):
        nothing = torch.zeros_like(keys[:, 0])
        state, outputs = (nothing, nothing, nothing - 1e30), []
        for key, value in zip(keys.unbind(1), values.unbind(1), strict=True):
            output, state = step(None, decay, bonus, key, value, state)
            outputs.append(output)
        return torch.stack(outputs, 1)

    source.WKVLinearAttentionEncoder = SimpleNamespace(apply=scan)
    return funasr(
        "rwkv_bat.rwkv_encoder:RWKVEncoder", input_size=16, output_size=32, num_blocks=2
    )()


def sense_voice():
    stubs = ["funasr.utils.load_utils", "rapidfuzz", "rapidfuzz.distance"]
    network = leaf("funasr.models.sense_voice.model:SenseVoiceEncoderSmall", stubs)
    return network(**FRAMES | {"input_size": 32}, linear_units=64, tp_blocks=2)


def pooled_tsai(name, **config):
    """It pools by a mean alone, since its default pooling is fastai's."""

    def build():
        tsai("TST:TST", seq_len=24)()  # it puts the stand-ins in place
        leaf(f"tsai.models.{name}:").OrderedDict = OrderedDict  # which they lack
        return tsai(f"{name}:{name}", seq_len=24, depth=3, concat_pool=False, **config)()

    return build


def records():
    return *rows(), torch.randn(2, 4)


CASES = [
    # Two blocks on each of two streams, but the text's last never reaches the output. An adaptive
    # norm follows the final one, here and in the next. By default it has no layers for faces.
    case(
        "diffusers/consisid",
        dit(
            "ConsisIDTransformer3DModel",
            **VIDEO,
            sample_width=8,
            sample_height=8,
            sample_frames=5,
            max_text_seq_length=6,
        ),
        lambda: noised(2, 2, 4, 8, 8),
        "pre",
        3,
        DOUBLE,
        qk_norm=True,
    ),
    case(
        "diffusers/easyanimate",
        dit("EasyAnimateTransformer3DModel", **VIDEO, patch_size=2),
        lambda: noised(2, 4, 2, 6, 6),
        "pre",
        3,
        DOUBLE,
        qk_norm=True,
    ),
    # Two blocks on the residues, where a plain norm follows attention's adaptive one, and one on
    # their pairs. Three heads open with a norm, but the fourth projects the stream as it is.
    case(
        "diffusers/rfd4_proteina",
        model(
            "diffusers:RFD4ProteinaTransformer",
            nlayers=2,
            token_dim=32,
            nheads=2,
            dim_cond=16,
            pair_repr_dim=24,
            latent_dim=4,
            t_emb_dim=16,
            tri_mult_c=16,
        ),
        proteins,
        "pre",
        3,
        DOUBLE,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    # Two pre-norm blocks on each of two streams, then two parallel blocks.
    case(
        "diffusers/ovis_image",
        dit("OvisImageTransformer2DModel", **FLOW, out_channels=4, axes_dims_rope=(4, 6, 6)),
        grid,
        "mixed",
        6,
        qk_norm=True,
    ),
    # Two blocks on each of two streams, but the text's last never reaches the output.
    case(
        "diffusers/cosmos3",
        model(
            "diffusers:Cosmos3OmniTransformer",
            head_dim=16,
            hidden_size=32,
            intermediate_size=64,
            latent_channel=4,
            num_attention_heads=2,
            num_hidden_layers=2,
            num_key_value_heads=1,
            patch_latent_dim=16,
            vocab_size=50,
            rope_axes_dim=[4, 2, 2],
        ),
        prompted_clip,
        "pre",
        3,
        qk_norm=True,
    ),
    # A block is one sum, with a second norm and the convolutions' skips inside its branch. A
    # GroupNorm follows the stack's own norm. The skip around the stack is no block.
    case("funasr/mossformer", mossformer, noise(2, 200), "pre", 3, DOUBLE, MIXES),
    # It takes more than one example only in training mode, as built.
    case("funasr/rwkv_bat", rwkv, utterances, "pre", 2),
    # Two stacks of two blocks, each of which ends in a norm. It scales its input in place.
    case(
        "funasr/sense_voice",
        sense_voice,
        lambda: (torch.randn(2, 24, 32), torch.tensor([24, 24])),
        "pre",
        4,
    ),
    # A block is two sums: an MLP and a convolution in one branch, then cross-attention. A last MLP
    # has no skip, and its norm is the first to read the stream.
    case(
        "funasr/paraformer",
        funasr("paraformer.decoder:ParaformerSANMDecoder", **DECODER),
        acoustics,
        "pre",
        2,
    ),
    # The stem has a GroupNorm. The convolution with a skip before the stack is a position encoding.
    case(
        "funasr/data2vec",
        funasr(
            "data2vec.data2vec_encoder:Data2VecEncoder",
            input_size=16,
            extractor_mode="default",
            conv_feature_layers="[(24, 2, 2)] * 2",
            encoder_layers=3,
            encoder_embed_dim=32,
            encoder_ffn_embed_dim=64,
            encoder_attention_heads=2,
            conv_pos=8,
            conv_pos_groups=4,
        ),
        utterances,
        "post",
        3,
        MIXES,
        final_norm=False,
    ),
    case(
        "funasr/transformer",
        funasr("transformer.encoder:TransformerEncoder", **FRAMES, linear_units=64),
        utterances,
        "pre",
        2,
    ),
    # Three pre-norm sublayers, one with a BatchNorm, then a norm on the main road. The encoder's
    # own follows the last.
    case(
        "funasr/conformer",
        funasr(
            "conformer.encoder:ConformerEncoder",
            **FRAMES,
            linear_units=64,
            cnn_module_kernel=5,
            rel_pos_type="latest",
        ),
        utterances,
        "mixed",
        2,
        DOUBLE,
        MIXES,
    ),
    # As in Reformer, attention adds to one half of the stream and the MLP to the other, and each
    # reads the opposite half through a norm. The final norm spans both.
    case(
        "mmpretrain/revvit", mmpretrain("revvit:RevVisionTransformer", **PATCHES), IMAGES, "pre", 3
    ),
    case(
        "mmpretrain/deit",
        mmpretrain("deit:DistilledVisionTransformer", **PATCHES),
        IMAGES,
        "pre",
        3,
    ),
    # In three blocks pooling has no norm and the feed-forward ends in a BatchNorm. The last is
    # pre-norm.
    case(
        "mmpretrain/efficientformer",
        mmpretrain(
            "efficientformer:EfficientFormer",
            arch={
                "layers": [1, 1, 1, 1],
                "embed_dims": [16, 32, 32, 32],
                "downsamples": [False, True, False, False],
                "vit_num": 1,
            },
        ),
        noise(2, 3, 56, 56),
        "mixed",
        4,
        MIXES,
    ),
    # Its norms are GroupNorms. The mixer only scales and shifts, and takes away its normalized
    # input inside the branch.
    case(
        "mmpretrain/riformer",
        mmpretrain(
            "riformer:RIFormer", arch={"layers": [2, 2], "embed_dims": [16, 32]}, out_indices=2
        ),
        noise(2, 3, 32, 32),
        "pre",
        4,
        MIXES,
    ),
    # Three pre-norm blocks run beside five bottlenecks, placed as BoTNet's, that end with no norm.
    # What the two streams pass across is no block, but it adds the class token to itself.
    case(
        "mmpretrain/conformer",
        mmpretrain(
            "conformer:Conformer",
            arch={"embed_dims": 32, "depths": 3, "num_heads": 2, "channel_ratio": 1},
            base_channels=32,
        ),
        PICTURES,
        "mixed",
        8,
        MIXES,
        NO_FINAL,
        "skip-counted-twice",
        final_norm=False,
    ),
    # A BatchNorm closes each branch. The pointwise convolutions have no skips, and the last reads
    # the stream before any norm does.
    case(
        "mmpretrain/convmixer",
        mmpretrain(
            "convmixer:ConvMixer",
            arch={"embed_dims": 32, "depth": 3, "patch_size": 4, "kernel_size": 3},
        ),
        IMAGES,
        "branch-post",
        3,
        MIXES,
        NO_FINAL,
        final_norm=False,
    ),
    # Each of the first two stages is two lone MLPs, and ends in a merge's norm. The third has seven
    # blocks with attention, the fewest with which it runs.
    case(
        "mmpretrain/hivit",
        mmpretrain(
            "hivit:HiViT",
            arch={"embed_dims": 64, "depths": [1, 1, 7], "num_heads": 2},
            img_size=64,
            out_indices=[6],
        ),
        PICTURES,
        "pre",
        11,
        NO_FINAL,
        final_norm=False,
    ),
    # Only with this option does a layer have skips, here and in the next. A block is attention and
    # a feed-forward of one matrix.
    case(
        "pytorch_widedeep/self_attention_mlp",
        widedeep(
            "tabular.mlp.self_attention_mlp:SelfAttentionMLP",
            **COLUMNS,
            n_heads=2,
            with_addnorm=True,
        ),
        rows,
        "post",
        3,
        final_norm=False,
    ),
    case(
        "pytorch_widedeep/context_attention_mlp",
        widedeep(
            "tabular.mlp.context_attention_mlp:ContextAttentionMLP", **COLUMNS, with_addnorm=True
        ),
        rows,
        "post",
        3,
        final_norm=False,
    ),
    # Attention adds its queries to its output, inside the branch.
    case(
        "pytorch_widedeep/tab_fastformer",
        widedeep("tabular.transformers.tab_fastformer:TabFastFormer", **COLUMNS, n_heads=2),
        rows,
        "post",
        4,
        final_norm=False,
    ),
    # A block is a gating mixer and a convolutional feed-forward. The skip around the stack is no
    # block.
    case(
        "spandrel/safmn",
        spandrel("SAFMN.__arch.safmn:SAFMN", dim=16, n_blocks=3, upscaling_factor=2),
        photographs(16),
        "pre",
        3,
        NO_FINAL,
        final_norm=False,
    ),
    # Each of two groups has four pre-norm blocks. As in MaxViT an inverted bottleneck opens the
    # first, here with no norm. Channel attention normalizes queries and keys along the tokens.
    case(
        "spandrel/omnisr",
        spandrel("OmniSR.__arch.OmniSR:OmniSR", num_feat=16, window_size=4, res_num=2, up_scale=2),
        photographs(16),
        "mixed",
        8,
        MIXES,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    # A group is five densely joined blocks, and a convolution reads each one's stream before any
    # norm does. The skip around the group is no block.
    case(
        "spandrel/drct",
        spandrel(
            "DRCT.__arch.drct_arch:DRCT",
            **GROUPS | {"depths": [1]},
            num_heads=[2],
            gc=8,
            upscale=2,
            upsampler="pixelshuffle",
        ),
        photographs(8),
        "pre",
        5,
        NO_FINAL,
        final_norm=False,
    ),
    # A block is one sum, which also takes a constant from the skip. The convolutions beside the
    # stack are not counted.
    case(
        "spandrel/mosr",
        spandrel("MoSR.__arch.mosr_arch:MoSR", upscale=2, n_block=3, dim=16),
        photographs(8),
        "pre",
        3,
        NO_FINAL,
        final_norm=False,
    ),
    # Its groups are as SwinIR's, here and in the next. A norm closes each branch, and attention is
    # a cosine.
    case(
        "spandrel/grl",
        spandrel(
            "GRL.__arch.grl:GRL",
            **GROUPS,
            num_heads_window=[2, 2],
            num_heads_stripe=[2, 2],
            stripe_size=[4, 4],
        ),
        photographs(8),
        "branch-post",
        4,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    case(
        "spandrel/swin2sr",
        spandrel("Swin2SR.__arch.Swin2SR:Swin2SR", **GROUPS, num_heads=[2, 2], upscale=1),
        photographs(8),
        "branch-post",
        4,
        NO_FINAL,
        qk_norm=True,
        final_norm=False,
    ),
    # A block is one sum. The skip around the whole model is no block.
    case(
        "spandrel/plksr",
        spandrel("PLKSR.__arch.PLKSR:PLKSR", dim=16, n_blocks=3, upscaling_factor=2, kernel_size=7),
        photographs(8),
        "none",
        3,
        NO_FINAL,
        final_norm=False,
    ),
    # Two post-norm blocks on the columns. The head is two pre-norm gMLP blocks, which end without
    # a norm.
    case(
        "tsai/gated_tab_transformer",
        other_tsai("GatedTabTransformer:GatedTabTransformer", **TABLE, n_layers=2, mlp_layers=2),
        records,
        "mixed",
        4,
        NO_FINAL,
        final_norm=False,
    ),
    # A BatchNorm follows each sum. The recurrent layer before them has no skip.
    case(
        "tsai/rnn_attention",
        other_tsai(
            "RNNAttention:RNNAttention", c_in=3, seq_len=24, hidden_size=32, n_heads=2, d_ff=64
        ),
        CHANNELS,
        "post",
        3,
        MIXES,
        final_norm=False,
    ),
    case(
        "tsai/tab_fusion_transformer",
        other_tsai("TabFusionTransformer:TabFusionTransformer", **TABLE, n_layers=3),
        records,
        "post",
        3,
        final_norm=False,
    ),
    # The LSTMs expect time first and are given the batch first, so they run across the examples.
    case(
        "tsai/ts_sequencer",
        pooled_tsai("TSSequencerPlus"),
        CHANNELS,
        "post",
        3,
        "mixes-batch",
        final_norm=False,
    ),
    case("tsai/tsit", pooled_tsai("TSiTPlus", n_heads=2), CHANNELS, "post", 3, final_norm=False),
    # A block for each of its attentions: windowed, linear and full.
    case(
        "vit_pytorch/jet_vit",
        model(
            "vit_pytorch.jet_vit:JetViT",
            **VIT,
            depth=3,
            window_size=2,
            attn_layers=["WA", "LA", "FA"],
        ),
        IMAGES,
        "pre",
        3,
    ),
    case(
        "vit_pytorch/simple_vit_with_register_tokens",
        vit("simple_vit_with_register_tokens:SimpleViT"),
        IMAGES,
        "pre",
        3,
    ),
    # Two blocks on the image and two on the actions. The last cross-attention normalizes the
    # normalized image again.
    case(
        "vit_pytorch/vat_siglip",
        model(
            "vit_pytorch.vat_siglip:SigLIPVAT",
            dim=32,
            depth=2,
            heads=2,
            dim_head=16,
            mlp_dim=64,
            dim_action=5,
            action_chunk_len=7,
            self_attn_heads=2,
            self_attn_dim_head=16,
            vit_layer_indices=(1, 2),
            siglip_image_size=16,
            siglip_patch_size=4,
            siglip_dim=32,
            siglip_depth=2,
            siglip_heads=2,
            siglip_mlp_dim=64,
        ),
        noise(2, 1, 3, 16, 16),
        "pre",
        4,
        DOUBLE,
    ),
    # Each unit is a window block and a grid block. The last unit's convolution has a skip, and
    # ends in a BatchNorm.
    case(
        "vit_pytorch/max_vit",
        model(
            "vit_pytorch.max_vit:MaxViT",
            num_classes=10,
            dim=16,
            depth=(1, 2),
            dim_head=8,
            window_size=2,
        ),
        noise(2, 3, 32, 32),
        "mixed",
        6,
        MIXES,
    ),
    case("vit_pytorch/vit_nd", vit_nd("vit_nd"), IMAGES, "pre", 3),
    # Two blocks run twice, between a first and a last. Only the values are normalized.
    case(
        "vit_pytorch/looped_vit",
        model(
            "vit_pytorch.looped_vit:LoopedViT",
            **VIT,
            pre_loop_depth=1,
            num_looped_blocks=2,
            post_loop_depth=1,
            loop_depth=2,
        ),
        IMAGES,
        "pre",
        6,
    ),
]

assert sorted(each.name for each in CASES) == sorted(draw(CANDIDATES, "third_lot", GONE))
