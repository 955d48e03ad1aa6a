"""Further models from diffusers, MONAI and x-transformers, model-labelled from their code."""

from pkgutil import resolve_name

import torch
from torch import nn

from inspect_cases import Case
from inspect_cases.others_fitted import HEADS, decoder, dit, model, noise, noised, tokens


def text_mask():
    return torch.ones(2, 6, dtype=torch.bool)


def multiple_instance():
    return resolve_name("monai.networks.nets.MILModel")(
        num_classes=10,
        mil_mode="att_trans",
        pretrained=False,
        backbone=nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.Flatten()),
        backbone_num_features=32,
        trans_blocks=2,
    )


CASES = [
    Case(
        "diffusers/ace_step",
        model(
            "diffusers:AceStepTransformer1DModel",
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=16,
            in_channels=12,
            audio_acoustic_hidden_dim=4,
            sliding_window=2,
        ),
        lambda: noised(2, 15, 4, timestep_r=torch.rand(2), context_latents=torch.randn(2, 15, 8)),
        "pre",
        2,
        qk_norm=True,
        final_norm=True,
    ),
    # Cross-attention reads the stream without a norm.
    Case(
        "diffusers/allegro",
        dit(
            "AllegroTransformer3DModel",
            **HEADS,
            cross_attention_dim=32,
            caption_channels=32,
            sample_height=8,
            sample_width=8,
            sample_frames=2,
        ),
        lambda: noised(2, 4, 2, 8, 8),
        "mixed",
        2,
        qk_norm=False,
        final_norm=True,
    ),
    # The position embedding that each block adds again holds no layer.
    Case(
        "diffusers/cosmos",
        dit(
            "CosmosTransformer3DModel",
            **HEADS,
            out_channels=4,
            text_embed_dim=32,
            adaln_lora_dim=8,
            max_size=(4, 16, 16),
            concat_padding_mask=False,
        ),
        lambda: noised(2, 4, 2, 8, 8),
        "pre",
        2,
        qk_norm=True,
        final_norm=True,
    ),
    # Single-stream blocks only. Attention and the MLP share both of their matrices.
    Case(
        "diffusers/flux2_single_stream",
        dit(
            "Flux2Transformer2DModel",
            **HEADS,
            num_layers=0,
            num_single_layers=3,
            joint_attention_dim=32,
            timestep_guidance_channels=16,
            axes_dims_rope=(4, 4, 4, 4),
            guidance_embeds=False,
        ),
        lambda: noised(2, 16, 4, img_ids=torch.rand(16, 4), txt_ids=torch.zeros(6, 4)),
        "parallel",
        3,
        qk_norm=True,
        final_norm=True,
    ),
    # One block on each of two streams, then two on both. All but the text's have experts.
    Case(
        "diffusers/hidream",
        dit(
            "HiDreamImageTransformer2DModel",
            **HEADS,
            num_layers=1,
            num_single_layers=2,
            patch_size=2,
            caption_channels=(32, 16),
            text_emb_dim=16,
            axes_dims_rope=(8, 4, 4),
            max_resolution=(8, 8),
            llama_layers=(0, 1, 2),
        ),
        lambda: {
            "hidden_states": torch.randn(2, 4, 8, 8),
            "timesteps": torch.rand(2),
            "encoder_hidden_states_t5": torch.randn(2, 6, 32),
            "encoder_hidden_states_llama3": torch.randn(3, 2, 5, 16),
            "pooled_embeds": torch.randn(2, 16),
        },
        "pre",
        4,
        qk_norm=True,
        final_norm=True,
    ),
    # A refiner block for the text, a pre-norm block on each of two streams, two parallel blocks.
    Case(
        "diffusers/hunyuan_video",
        dit(
            "HunyuanVideoTransformer3DModel",
            **HEADS,
            out_channels=4,
            num_layers=1,
            num_single_layers=2,
            num_refiner_layers=1,
            text_embed_dim=32,
            pooled_projection_dim=16,
            rope_axes_dim=(4, 6, 6),
        ),
        lambda: noised(
            2,
            4,
            2,
            8,
            8,
            encoder_attention_mask=text_mask(),
            pooled_projections=torch.randn(2, 16),
            guidance=torch.rand(2),
        ),
        "mixed",
        5,
        qk_norm=True,
        final_norm=True,
    ),
    # A block across the text encoder's layers, one across its tokens, and two for text and image.
    Case(
        "diffusers/krea2",
        dit(
            "Krea2Transformer2DModel",
            **HEADS,
            num_key_value_heads=1,
            intermediate_size=64,
            timestep_embed_dim=16,
            text_hidden_dim=24,
            num_text_layers=3,
            text_num_attention_heads=2,
            text_num_key_value_heads=2,
            text_intermediate_size=48,
            num_layerwise_text_blocks=1,
            num_refiner_text_blocks=1,
            axes_dims_rope=(4, 6, 6),
        ),
        lambda: noised(
            2, 16, 4, encoder_hidden_states=torch.randn(2, 6, 3, 24), position_ids=torch.rand(22, 3)
        ),
        "pre",
        4,
        qk_norm=True,
        final_norm=True,
    ),
    # Cross-attention reads the stream without a norm. The skip around the stack is no block.
    Case(
        "diffusers/longcat_audio",
        model(
            "diffusers:LongCatAudioDiTTransformer",
            dit_dim=32,
            dit_depth=2,
            dit_heads=2,
            dit_text_dim=32,
            latent_dim=4,
            text_conv=False,
        ),
        lambda: noised(2, 12, 4, encoder_attention_mask=text_mask()),
        "mixed",
        2,
        qk_norm=True,
        final_norm=True,
    ),
    # Two blocks on the video stream and two on the audio stream. Both streams are returned.
    Case(
        "diffusers/ltx2",
        dit(
            "LTX2VideoTransformer3DModel",
            **HEADS,
            out_channels=4,
            cross_attention_dim=32,
            audio_in_channels=4,
            audio_out_channels=4,
            audio_num_attention_heads=2,
            audio_attention_head_dim=8,
            audio_cross_attention_dim=16,
            caption_channels=32,
        ),
        lambda: noised(
            2,
            32,
            4,
            audio_hidden_states=torch.randn(2, 10, 4),
            audio_encoder_hidden_states=torch.randn(2, 6, 32),
            num_frames=2,
            height=4,
            width=4,
            audio_num_frames=10,
        ),
        "pre",
        4,
        qk_norm=True,
        final_norm=True,
    ),
    # Self-attention and cross-attention share one sum and the norms at its two ends.
    Case(
        "diffusers/lumina_next",
        dit(
            "LuminaNextDiT2DModel",
            sample_size=8,
            hidden_size=32,
            num_attention_heads=2,
            num_kv_heads=1,
            multiple_of=16,
            cross_attention_dim=32,
        ),
        lambda: noised(
            2,
            4,
            8,
            8,
            encoder_mask=text_mask(),
            image_rotary_emb=torch.polar(torch.ones(4, 4, 8), torch.rand(4, 4, 8)),
            cross_attention_kwargs={},
        ),
        "sandwich",
        2,
        qk_norm=True,
        final_norm=True,
    ),
    Case(
        "diffusers/prior",
        model(
            "diffusers:PriorTransformer", **HEADS, num_layers=3, embedding_dim=32, num_embeddings=6
        ),
        lambda: noised(2, 32, proj_embedding=torch.randn(2, 32), attention_mask=text_mask()),
        "pre",
        3,
        qk_norm=False,
        final_norm=True,
    ),
    # The residual convolutions at both ends are not counted, nor is the added local condition,
    # which does not read the stream.
    Case(
        "diffusers/stable_audio3",
        model(
            "diffusers:StableAudio3DiTModel",
            io_channels=4,
            embed_dim=32,
            depth=2,
            num_heads=2,
            cond_token_dim=32,
            global_cond_dim=16,
            local_add_cond_dim=5,
            timestep_features_dim=16,
            num_memory_tokens=3,
        ),
        lambda: noised(
            2, 4, 12, global_hidden_states=torch.randn(2, 16), local_add_cond=torch.randn(2, 5, 12)
        ),
        "pre",
        2,
        qk_norm=True,
        final_norm=False,
        faults=frozenset({"missing-final-norm"}),
    ),
    Case(
        "diffusers/t5_film",
        model(
            "diffusers:T5FilmDecoder",
            input_dims=8,
            targets_length=12,
            d_model=32,
            num_layers=2,
            num_heads=2,
            d_kv=16,
            d_ff=64,
        ),
        lambda: ([(torch.randn(2, 6, 32), torch.ones(2, 6))], torch.randn(2, 12, 8), torch.rand(2)),
        "pre",
        2,
        qk_norm=False,
        final_norm=True,
    ),
    # One refiner block for the image, one for the text, and two for both.
    Case(
        "diffusers/z_image",
        model(
            "diffusers:ZImageTransformer2DModel",
            in_channels=4,
            dim=32,
            n_layers=2,
            n_refiner_layers=1,
            n_heads=2,
            n_kv_heads=2,
            cap_feat_dim=16,
            axes_dims=(4, 6, 6),
            axes_lens=(64, 16, 16),
        ),
        lambda: (list(torch.randn(2, 4, 1, 8, 8)), torch.rand(2), list(torch.randn(2, 6, 16))),
        "sandwich",
        4,
        qk_norm=True,
        final_norm=True,
    ),
    # nn.TransformerEncoder starts every layer as a copy of one.
    Case(
        "monai/multiple_instance",
        multiple_instance,
        noise(2, 5, 3, 8, 8),
        "post",
        2,
        qk_norm=False,
        final_norm=False,
        faults=frozenset({"cloned-layers"}),
    ),
    # A block each for the encoder, latent, decoder and refinement. The norms are InstanceNorms.
    Case(
        "monai/restormer",
        model(
            "monai.networks.nets.restormer.Restormer",
            dim=16,
            num_blocks=(1, 1),
            heads=(1, 2),
            num_refinement_blocks=1,
        ),
        noise(2, 3, 12, 12),
        "pre",
        4,
        qk_norm=True,
        final_norm=False,
        faults=frozenset({"missing-final-norm", "norm-mixes-positions"}),
    ),
    # There is no feed-forward, so each attention is a block.
    Case(
        "x_transformers/attention_only_dynamic_tanh",
        decoder(only_attn=True, use_dynamic_tanh=True),
        tokens,
        "pre",
        2,
        qk_norm=False,
        final_norm=True,
    ),
    # A sum's norm feeds the next skip as well as the next branch's norm, so it is not doubled.
    Case(
        "x_transformers/pre_and_post_norm",
        decoder(pre_and_post_norm=True, use_rmsnorm=True),
        tokens,
        "post",
        2,
        qk_norm=False,
        final_norm=False,
    ),
    # One block runs twice. Its matrices are shared, not cloned.
    Case(
        "x_transformers/tied_without_final_norm",
        decoder(
            weight_tie_layers=True,
            pre_norm_has_final_norm=False,
            use_scalenorm=True,
            shift_tokens=1,
            attn_qk_norm=True,
        ),
        tokens,
        "pre",
        2,
        qk_norm=True,
        final_norm=False,
        faults=frozenset({"missing-final-norm"}),
    ),
    # The second block reads and updates only the first third of the stream's channels.
    Case(
        "x_transformers/variable_width",
        decoder(variable_width=(48, 16)),
        tokens,
        "pre",
        2,
        qk_norm=False,
        final_norm=True,
    ),
]
