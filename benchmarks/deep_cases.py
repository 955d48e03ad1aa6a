"""Deep models for the automatic warmup. Its rule is tuned on FITTED, and never on HELD_OUT."""

from start_cases import MLP, NO_DROPOUT, classifier, forecast, translator
from torch import nn
from watch_families import (
    ANGLES,
    SIDE,
    WIDTH,
    TorchLanguageModel,
    gpt_like,
    hub_model,
    language,
    torch_layers,
    vision,
)


def decoder(kind, depth, **fields):
    return lambda: language(hub_model("CausalLM", kind, num_hidden_layers=depth, **fields), 8)


def torch_decoder(depth):
    def build():
        model = TorchLanguageModel(0.0, is_pre=False)
        model.blocks = nn.ModuleList(torch_layers(depth, 0.0, False, batch_first=True))
        return language(model, 8)

    return build


def pictures(kind, depth, **fields):
    shape = {"image_size": SIDE, "patch_size": 4, "num_channels": 1, "num_hidden_layers": depth}
    fields |= shape | MLP | {"num_labels": ANGLES}
    return lambda: vision(hub_model("ImageClassification", kind, **fields), 16)


def sides(layers, *names):
    sizes = {"layers": layers, "attention_heads": 2, "ffn_dim": 2 * WIDTH}
    return {f"{side}_{name}": size for side in names for name, size in sizes.items()}


_OPT = {"ffn_dim": 2 * WIDTH, "word_embed_proj_dim": WIDTH, "dropout": 0.0}
_GROUPED = MLP | {"num_key_value_heads": 1, "head_dim": 32}

# Each has its builder and its peak rates.
FITTED = {
    "BERT, 12": (decoder("bert", 12, is_decoder=True, **MLP, **NO_DROPOUT), (2e-3, 6e-3)),
    "torch.nn post-norm, 12": (torch_decoder(12), (4e-3,)),
    "GPT-1, 12": (decoder("openai-gpt", 12, **gpt_like(0.0)), (1e-3,)),
    "OPT post-norm, 12": (decoder("opt", 12, do_layer_norm_before=False, **_OPT), (3e-3,)),
    "GPT-2, 12": (decoder("gpt2", 12, n_inner=2 * WIDTH, **gpt_like(0.0)), (3e-3, 1e-2)),
    "Llama, 12": (decoder("llama", 12, **MLP), (6e-3,)),
    "ViT, 12": (pictures("vit", 12), (2e-3,)),
    "Forecast, 12": (forecast(12, is_pre=False), (2e-3,)),
}
HELD_OUT = {
    "ERNIE, 8": (decoder("ernie", 8, is_decoder=True, **MLP, **NO_DROPOUT), (5e-3,)),
    "TrOCR decoder, 16": (decoder("trocr", 16, dropout=0.0, **sides(16, "decoder")), (1e-3, 3e-3)),
    "Data2Vec, 20": (decoder("data2vec-text", 20, is_decoder=True, **MLP, **NO_DROPOUT), (2e-3,)),
    "Qwen3, 10": (decoder("qwen3", 10, **_GROUPED), (1e-2,)),
    "Falcon, 16": (decoder("falcon", 16, ffn_hidden_size=2 * WIDTH), (3e-3,)),
    "Phi, 10": (decoder("phi", 10, **MLP), (2e-3, 1e-2)),
    "DINOv2, 8": (pictures("dinov2", 8, mlp_ratio=2), (2e-3,)),
    "DeBERTa classifier, 8": (
        classifier("deberta-v2", num_hidden_layers=8, pooler_hidden_size=WIDTH, **NO_DROPOUT),
        (2e-3,),
    ),
    "PLBart reversal, 5 and 5": (
        translator("plbart", dropout=0.0, attention_dropout=0.0, **sides(5, "encoder", "decoder")),
        (3e-3,),
    ),
}
