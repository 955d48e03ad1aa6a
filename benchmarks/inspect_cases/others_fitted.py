"""Models from diffusers, MONAI, vit-pytorch and x-transformers, model-labelled from their code."""

from pkgutil import resolve_name

import torch

from inspect_cases import Case

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
WIDTHS = {"num_classes": 10, "dim": 32, "heads": 2, "dim_head": 16, "mlp_dim": 64}
VIT = {**WIDTHS, "image_size": 16, "patch_size": 4}
VOLUME = {
    "in_channels": 1,
    "img_size": (16, 16, 16),
    "patch_size": (4, 4, 4),
    "hidden_size": 48,
    "mlp_dim": 64,
    "num_layers": 2,
    "num_heads": 2,
}


def model(path, **config):
    return lambda: resolve_name(path)(**config)


def dit(name, num_layers=2, **config):
    return model(f"diffusers:{name}", in_channels=4, num_layers=num_layers, **config)


def decoder(**config):
    layers = model("x_transformers.Decoder", dim=32, depth=2, heads=2, attn_dim_head=16, **config)
    return lambda: resolve_name("x_transformers.TransformerWrapper")(
        num_tokens=50, max_seq_len=16, attn_layers=layers()
    )


def noise(*shape):
    return lambda: (torch.randn(shape),)


def noised(*shape, **extra):
    """A denoiser's inputs: latents of this shape, timesteps and six tokens of text."""
    return {
        "hidden_states": torch.randn(shape),
        "timestep": torch.rand(2),
        "encoder_hidden_states": torch.randn(2, 6, 32),
        **extra,
    }


def tokens():
    return (torch.randint(1, 50, (2, 12)),)


CASES = [
    # The last block's text stream never reaches the output. norm_out follows norm_final.
    Case(
        "diffusers/cogvideox",
        dit(
            "CogVideoXTransformer3DModel",
            **HEADS,
            out_channels=4,
            time_embed_dim=16,
            text_embed_dim=32,
            sample_width=8,
            sample_height=8,
            sample_frames=5,
            max_text_seq_length=6,
        ),
        lambda: noised(2, 2, 4, 8, 8),
        "pre",
        3,
        qk_norm=True,
        final_norm=True,
        faults=frozenset({"double-norm"}),
    ),
    # The last block's text stream never reaches the output.
    Case(
        "diffusers/cogview3plus",
        dit(
            "CogView3PlusTransformer2DModel",
            **HEADS,
            out_channels=4,
            text_embed_dim=32,
            time_embed_dim=16,
            condition_dim=4,
            pos_embed_max_size=8,
            sample_size=8,
        ),
        lambda: noised(
            2,
            4,
            8,
            8,
            original_size=torch.ones(2, 2),
            target_size=torch.ones(2, 2),
            crop_coords=torch.zeros(2, 2),
        ),
        "pre",
        3,
        qk_norm=True,
        final_norm=True,
    ),
    # Two pre-norm blocks on each of two streams, then two parallel blocks.
    Case(
        "diffusers/flux",
        dit(
            "FluxTransformer2DModel",
            **HEADS,
            num_single_layers=2,
            joint_attention_dim=32,
            pooled_projection_dim=16,
            axes_dims_rope=(4, 6, 6),
        ),
        lambda: noised(
            2,
            16,
            4,
            pooled_projections=torch.randn(2, 16),
            img_ids=torch.rand(16, 3),
            txt_ids=torch.zeros(6, 3),
        ),
        "mixed",
        6,
        qk_norm=True,
        final_norm=True,
    ),
    # The norm that merges the long skip, before a projection, belongs to no sublayer.
    Case(
        "diffusers/hunyuan_dit",
        dit(
            "HunyuanDiT2DModel",
            **HEADS,
            num_layers=4,
            patch_size=2,
            sample_size=8,
            hidden_size=32,
            cross_attention_dim=32,
            cross_attention_dim_t5=16,
            pooled_projection_dim=16,
            text_len=6,
            text_len_t5=4,
            use_style_cond_and_image_meta_size=False,
        ),
        lambda: noised(
            2,
            4,
            8,
            8,
            text_embedding_mask=torch.ones(2, 6),
            encoder_hidden_states_t5=torch.randn(2, 4, 16),
            text_embedding_mask_t5=torch.ones(2, 4),
        ),
        "pre",
        4,
        qk_norm=True,
        final_norm=True,
    ),
    # Cross-attention reads the stream without a norm.
    Case(
        "diffusers/ltx_video",
        dit(
            "LTXVideoTransformer3DModel",
            **HEADS,
            out_channels=4,
            cross_attention_dim=32,
            caption_channels=32,
        ),
        lambda: noised(
            2,
            32,
            4,
            encoder_attention_mask=torch.ones(2, 6, dtype=torch.bool),
            num_frames=2,
            height=4,
            width=4,
        ),
        "mixed",
        2,
        qk_norm=True,
        final_norm=True,
    ),
    # One refiner block for the text, one for the image, and two for both.
    Case(
        "diffusers/lumina2",
        dit(
            "Lumina2Transformer2DModel",
            sample_size=8,
            hidden_size=32,
            num_refiner_layers=1,
            num_attention_heads=2,
            num_kv_heads=1,
            multiple_of=16,
            axes_dim_rope=(4, 6, 6),
            axes_lens=(32, 32, 32),
            cap_feat_dim=32,
        ),
        lambda: noised(2, 4, 8, 8, encoder_attention_mask=torch.ones(2, 6, dtype=torch.bool)),
        "sandwich",
        4,
        qk_norm=True,
        final_norm=True,
    ),
    # The adaptive LayerNorm follows the stack's RMSNorm, with only a slice between.
    Case(
        "diffusers/omnigen",
        dit(
            "OmniGenTransformer2DModel",
            hidden_size=32,
            num_attention_heads=2,
            num_key_value_heads=2,
            intermediate_size=64,
            pad_token_id=0,
            vocab_size=50,
            pos_embed_max_size=8,
            time_step_dim=16,
            rope_scaling={"short_factor": [1.0] * 8, "long_factor": [1.0] * 8},
        ),
        lambda: {
            "hidden_states": torch.randn(2, 4, 8, 8),
            "timestep": torch.rand(2),
            "input_ids": torch.randint(1, 50, (2, 7)),
            "input_img_latents": [torch.randn(1, 4, 4, 4)],
            "input_image_sizes": {0: [[1, 5]]},
            "attention_mask": torch.ones(2, 24, 24),
            "position_ids": torch.arange(24).repeat(2, 1),
        },
        "pre",
        2,
        qk_norm=False,
        final_norm=True,
        faults=frozenset({"double-norm"}),
    ),
    # Cross-attention reads the stream without a norm.
    Case(
        "diffusers/pixart",
        dit(
            "PixArtTransformer2DModel",
            **HEADS,
            cross_attention_dim=32,
            caption_channels=32,
            sample_size=8,
        ),
        lambda: noised(2, 4, 8, 8),
        "mixed",
        2,
        qk_norm=False,
        final_norm=True,
    ),
    # The last block does not update the text stream.
    Case(
        "diffusers/sd3",
        dit(
            "SD3Transformer2DModel",
            **HEADS,
            out_channels=4,
            sample_size=8,
            joint_attention_dim=32,
            caption_projection_dim=32,
            pooled_projection_dim=16,
            pos_embed_max_size=8,
        ),
        lambda: noised(2, 4, 8, 8, pooled_projections=torch.randn(2, 16)),
        "pre",
        3,
        qk_norm=False,
        final_norm=True,
    ),
    # The residual convolutions on the input and on the output are not counted.
    Case(
        "diffusers/stable_audio",
        dit(
            "StableAudioDiTModel",
            **HEADS,
            out_channels=4,
            sample_size=12,
            num_key_value_attention_heads=1,
            cross_attention_dim=16,
            time_proj_dim=16,
            global_states_input_dim=16,
            cross_attention_input_dim=32,
        ),
        lambda: noised(2, 4, 12, global_hidden_states=torch.randn(2, 1, 16)),
        "pre",
        2,
        qk_norm=False,
        final_norm=False,
        faults=frozenset({"missing-final-norm"}),
    ),
    Case(
        "monai/masked_autoencoder",
        model(
            "monai.networks.nets.MaskedAutoEncoderViT",
            **VOLUME,
            decoder_hidden_size=24,
            decoder_mlp_dim=48,
            decoder_num_layers=1,
            decoder_num_heads=2,
        ),
        noise(2, 1, 16, 16, 16),
        "pre",
        3,
        qk_norm=False,
        final_norm=True,
    ),
    # Swin UNETR's encoder. Each feature map it returns passes a LayerNorm without weights.
    Case(
        "monai/swin",
        model(
            "monai.networks.nets.swin_unetr.SwinTransformer",
            in_chans=1,
            embed_dim=8,
            window_size=(2, 2, 2),
            patch_size=(2, 2, 2),
            depths=(2, 2, 1, 1),
            num_heads=(1, 2, 2, 4),
        ),
        noise(2, 1, 32, 32, 32),
        "pre",
        6,
        qk_norm=False,
        final_norm=True,
    ),
    Case(
        "monai/vit_autoencoder",
        model("monai.networks.nets.ViTAutoEnc", **VOLUME),
        noise(2, 1, 16, 16, 16),
        "pre",
        2,
        qk_norm=False,
        final_norm=True,
    ),
    # Each of four stages has a short-range block and a long-range one.
    Case(
        "vit_pytorch/crossformer",
        model(
            "vit_pytorch.crossformer.CrossFormer",
            num_classes=10,
            dim=(32, 32, 64, 64),
            depth=1,
            global_window_size=2,
            local_window_size=2,
            cross_embed_kernel_sizes=((2, 4),) * 4,
            cross_embed_strides=2,
        ),
        noise(2, 3, 32, 32),
        "pre",
        8,
        qk_norm=False,
        final_norm=False,
        faults=frozenset({"missing-final-norm"}),
    ),
    # The norm on the attention weights runs over heads.
    Case(
        "vit_pytorch/deepvit",
        model("vit_pytorch.deepvit.DeepViT", **VIT | {"heads": 4}, depth=3),
        noise(2, 3, 16, 16),
        "pre",
        3,
        qk_norm=False,
        final_norm=True,
    ),
    # BatchNorms follow the query, key, value and output projections; the MLP has no norm.
    # One stage, since the attention between stages has no skip and blurs the count.
    Case(
        "vit_pytorch/levit",
        model(
            "vit_pytorch.levit.LeViT",
            image_size=64,
            num_classes=10,
            dim=32,
            depth=2,
            heads=2,
            mlp_mult=2,
            stages=1,
            dim_key=16,
            dim_value=16,
        ),
        noise(2, 3, 64, 64),
        "mixed",
        2,
        qk_norm=True,
        final_norm=False,
        faults=frozenset({"missing-final-norm", "norm-mixes-positions"}),
    ),
    # A sum holds two attentions or two MLPs, never one of each.
    Case(
        "vit_pytorch/parallel_vit",
        model("vit_pytorch.parallel_vit.ViT", **VIT, depth=2),
        noise(2, 3, 16, 16),
        "pre",
        2,
        qk_norm=False,
        final_norm=True,
    ),
    Case(
        "vit_pytorch/pit",
        model("vit_pytorch.pit.PiT", **VIT, depth=(2, 1)),
        noise(2, 3, 16, 16),
        "pre",
        3,
        qk_norm=False,
        final_norm=True,
    ),
    Case(
        "vit_pytorch/rvt",
        model("vit_pytorch.rvt.RvT", **VIT, depth=2),
        noise(2, 3, 16, 16),
        "pre",
        2,
        qk_norm=False,
        final_norm=True,
    ),
    # The norm that closes the first stage lies between stages.
    Case(
        "vit_pytorch/sep_vit",
        model("vit_pytorch.sep_vit.SepViT", num_classes=10, dim=16, depth=(1, 2), heads=(1, 2)),
        noise(2, 3, 56, 56),
        "pre",
        3,
        qk_norm=False,
        final_norm=True,
    ),
    Case(
        "vit_pytorch/simple_vit_3d",
        model(
            "vit_pytorch.simple_vit_3d.SimpleViT",
            **WIDTHS,
            image_size=16,
            image_patch_size=4,
            frames=4,
            frame_patch_size=2,
            depth=2,
        ),
        noise(2, 3, 4, 16, 16),
        "pre",
        2,
        qk_norm=False,
        final_norm=True,
    ),
    Case(
        "vit_pytorch/simple_vit_with_fft",
        model("vit_pytorch.simple_vit_with_fft.SimpleViT", **VIT, freq_patch_size=8, depth=2),
        noise(2, 3, 16, 16),
        "pre",
        2,
        qk_norm=False,
        final_norm=True,
    ),
    Case(
        "vit_pytorch/simple_vit_with_value_residual",
        model("vit_pytorch.simple_vit_with_value_residual.SimpleViT", **VIT, depth=3),
        noise(2, 3, 16, 16),
        "pre",
        3,
        qk_norm=False,
        final_norm=True,
    ),
    # Two layers a stage, each a local and a global block; the last stage has only global ones.
    # A stage's embedding norm feeds the first attention's norm.
    Case(
        "vit_pytorch/twins_svt",
        model(
            "vit_pytorch.twins_svt.TwinsSVT",
            num_classes=10,
            **{
                f"s{stage}_{key}": value
                for stage in range(1, 5)
                for key, value in {
                    "emb_dim": 16,
                    "patch_size": 2,
                    "local_patch_size": 2,
                    "global_k": 1,
                    "depth": 1,
                }.items()
            },
        ),
        noise(2, 3, 32, 32),
        "pre",
        14,
        qk_norm=False,
        final_norm=False,
        faults=frozenset({"double-norm", "missing-final-norm"}),
    ),
    # The first sum has no norm after it, so it is pre. Each later sum's norm feeds a branch's.
    Case(
        "vit_pytorch/vit_with_keel_post_ln",
        model("vit_pytorch.vit_with_keel_post_ln.ViT", **VIT, depth=3),
        noise(2, 3, 16, 16),
        "mixed",
        3,
        qk_norm=False,
        final_norm=False,
        faults=frozenset({"double-norm"}),
    ),
    # The merger's norm lies between stages.
    Case(
        "vit_pytorch/vit_with_patch_merger",
        model("vit_pytorch.vit_with_patch_merger.ViT", **VIT, depth=4, patch_merge_num_tokens=4),
        noise(2, 3, 16, 16),
        "pre",
        4,
        qk_norm=False,
        final_norm=True,
    ),
    # Queries and keys are normalized along the tokens, and the local convolution has a BatchNorm.
    Case(
        "vit_pytorch/xcit",
        model("vit_pytorch.xcit.XCiT", **VIT, depth=2, cls_depth=1),
        noise(2, 3, 16, 16),
        "pre",
        3,
        qk_norm=True,
        final_norm=True,
        faults=frozenset({"norm-mixes-positions"}),
    ),
    Case(
        "x_transformers/encoder_decoder",
        model(
            "x_transformers.XTransformer",
            dim=32,
            **{
                f"{side}_{key}": value
                for side in ("enc", "dec")
                for key, value in {
                    "num_tokens": 50,
                    "max_seq_len": 16,
                    "depth": 2,
                    "heads": 2,
                    "attn_dim_head": 16,
                    "attn_qk_norm": True,
                }.items()
            },
        ),
        lambda: tokens() + tokens(),
        "pre",
        4,
        qk_norm=True,
        final_norm=True,
    ),
    Case(
        "x_transformers/macaron",
        decoder(macaron=True),
        tokens,
        "pre",
        2,
        qk_norm=False,
        final_norm=True,
    ),
    Case(
        "x_transformers/post_norm",
        decoder(pre_norm=False),
        tokens,
        "post",
        2,
        qk_norm=False,
        final_norm=False,
    ),
]
