"""The cases of start_accuracy.py. The look's rule is fitted to FITTED, and never to HELD_OUT."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers
from torch import nn
from torch.nn import functional
from watch_families import (
    ANGLES,
    SIDE,
    VOCAB,
    WIDTH,
    Problem,
    classification,
    hub_model,
    language,
    reversal,
    torch_layers,
    vision,
)

import normlab

ROWS, LENGTH = 32, 12


@dataclass(frozen=True)
class Family:
    is_post: bool
    rates: tuple
    build: Callable  # a Problem, for the plain loop that gives the truth
    config: dict = field(default_factory=dict)  # `check` gets this config.json,
    pretrained: str = ""  # or this name and a table, or else a Task
    steps: int = 600


def decoder(is_post, rates, kind, depth, **fields):
    shape = {"vocab_size": VOCAB, "hidden_size": WIDTH, "num_attention_heads": 2}
    fields = shape | {"num_hidden_layers": depth} | fields

    def build():
        return language(hub_model("CausalLM", kind, **fields))

    return Family(is_post, rates, build, config=fields | {"model_type": kind})


def classifier(kind, **fields):
    fields |= {"num_labels": 4, "intermediate_size": 2 * WIDTH, "pad_token_id": 0}
    return lambda: classification(hub_model("SequenceClassification", kind, **fields))


def fine_tune(name, rates):
    def build():
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=4, ignore_mismatched_sizes=True
        )
        options = {"padding": True, "truncation": True, "max_length": 16, "return_tensors": "pt"}
        return classification(model, functools.partial(tokenizer, **options), rows=16)

    return Family(True, rates, build, pretrained=name, steps=150)


def translator(kind, **fields):
    def build():
        ids = {"vocab_size": 20, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 2}
        config = transformers.AutoConfig.for_model(kind, d_model=WIDTH, **ids, **fields)
        config.use_cache = False
        model = transformers.AutoModelForSeq2SeqLM.from_config(config)
        return reversal(model, lambda model, batch: model(batch[0], labels=batch[1]).loss)

    return build


def pictures(kind, depth, **fields):
    fields |= {"image_size": SIDE, "patch_size": 4, "num_channels": 1, "num_hidden_layers": depth}
    fields |= {"num_labels": ANGLES, "intermediate_size": 2 * WIDTH}
    return lambda: vision(hub_model("ImageClassification", kind, **fields))


class SeriesModel(nn.Module):
    def __init__(self, depth, is_pre):
        super().__init__()
        self.values = nn.Linear(1, WIDTH)
        self.positions = nn.Parameter(0.2 * torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*torch_layers(depth, 0.0, is_pre, batch_first=True))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1))

    def forward(self, series):
        return self.head(self.blocks(self.values(series[..., None]) + self.positions)[:, -1])[:, 0]


def forecast(depth, is_pre):
    """The next value of a noisy wave. The loss is a squared error, and the variance is 1."""

    def batch(draw, _validation):
        pace, phase = torch.rand(2, ROWS, 1, generator=draw)
        wave = (
            math.sqrt(2) * ((0.3 + 2.5 * pace) * torch.arange(LENGTH + 1) + math.tau * phase).sin()
        )
        return wave[:, :-1] + 0.1 * torch.randn(ROWS, LENGTH, generator=draw), wave[:, -1]

    def loss(model, batch):
        return functional.mse_loss(model(batch[0]), batch[1])

    return lambda: Problem(SeriesModel(depth, is_pre), batch, loss, 1.0)


def rare_spikes(depth):
    """One series in eight has a spike."""

    def batch(draw, _validation):
        labels = (torch.randperm(ROWS, generator=draw) < ROWS // 8).float()
        where = functional.one_hot(torch.randint(LENGTH, (ROWS,), generator=draw), LENGTH)
        return 0.5 * torch.randn(ROWS, LENGTH, generator=draw) + 2 * labels[:, None] * where, labels

    def loss(model, batch):
        return functional.binary_cross_entropy_with_logits(model(batch[0]), batch[1])

    entropy = -(math.log(1 / 8) + 7 * math.log(7 / 8)) / 8
    return lambda: Problem(SeriesModel(depth, is_pre=False), batch, loss, entropy)


MLP = {"intermediate_size": 2 * WIDTH}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SIDES = {"layers": 2, "attention_heads": 2, "ffn_dim": 2 * WIDTH}
MARIAN = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in SIDES.items()}

FITTED = {
    "ELECTRA decoder": decoder(
        True, (1e-3, 4e-3, 1.2e-2, 3e-2), "electra", 5, is_decoder=True, **MLP, **NO_DROPOUT
    ),
    "RoFormer decoder": decoder(
        True, (1e-3, 6e-3, 2e-2), "roformer", 4, is_decoder=True, embedding_size=WIDTH, **MLP
    ),
    "GPT-1, 4 blocks": decoder(
        True, (5e-4, 2e-3, 6e-3, 2e-2), "openai-gpt", 4, resid_pdrop=0.0, attn_pdrop=0.0
    ),
    "OPT, post-norm": decoder(
        True,
        (7e-4, 4e-3, 1.2e-2),
        "opt",
        5,
        ffn_dim=2 * WIDTH,
        word_embed_proj_dim=WIDTH,
        do_layer_norm_before=False,
    ),
    "Llama": decoder(False, (3e-3, 5e-2, 1.0, 3.0), "llama", 3, **MLP),
    "GPT-NeoX": decoder(False, (3e-3, 0.1, 1.0), "gpt_neox", 4, **MLP),
    "BLOOM": decoder(False, (1e-2, 0.5, 2.0), "bloom", 3),
    "OLMo 2": decoder(False, (3e-3, 0.3), "olmo2", 3, **MLP),
    "DeiT": Family(
        False,
        (1e-3, 3e-2, 0.2, 1.0),
        pictures("deit", 4, architectures=["DeiTForImageClassification"]),
    ),
    "ALBERT classifier": Family(
        True, (3e-4, 4e-3, 1e-2, 3e-2), classifier("albert", embedding_size=32, num_hidden_layers=4)
    ),
    "MPNet classifier": Family(
        True, (5e-4, 5e-3, 2e-2), classifier("mpnet", num_hidden_layers=4, **NO_DROPOUT)
    ),
    "Marian, reversal": Family(
        True,
        (2e-3, 1.2e-2, 4e-2),
        translator("marian", dropout=0.0, scale_embedding=True, **MARIAN),
    ),
    "T5, reversal": Family(
        False,
        (3e-3, 0.3, 3.0),
        translator("t5", num_layers=2, num_heads=2, d_kv=32, d_ff=2 * WIDTH, dropout_rate=0.0),
    ),
    "Forecast, post-norm": Family(True, (5e-4, 4e-3, 1e-2, 3e-2), forecast(6, is_pre=False)),
    "Forecast, pre-norm": Family(False, (2e-3, 0.1, 1.0), forecast(4, is_pre=True)),
    "Rare spikes": Family(True, (3e-4, 3e-3, 1e-2, 3e-2), rare_spikes(5)),
    "Post-norm decoder as a task": Family(
        True,
        (1e-3, 8e-3, 2e-2),
        lambda: language(hub_model("CausalLM", "roberta", is_decoder=True, **MLP, **NO_DROPOUT)),
    ),
    "BERT, 12 blocks": decoder(
        True, (1e-3, 2e-3, 3e-3, 5e-3), "bert", 12, is_decoder=True, **MLP, **NO_DROPOUT
    ),
    "E5 fine-tune": fine_tune("intfloat/e5-small-v2", (6e-5, 1e-3, 3e-3)),
    "MS MARCO fine-tune": fine_tune(
        "cross-encoder/ms-marco-MiniLM-L6-v2", (5e-5, 3e-4, 1.2e-3, 4e-3)
    ),
    "DistilBERT fine-tune": fine_tune("distilbert/distilbert-base-uncased", (5e-5, 2e-3)),
}
GROUPED = MLP | {"num_key_value_heads": 1, "head_dim": 32}
TROCR = {"decoder_attention_heads": 2, "decoder_ffn_dim": 2 * WIDTH, "dropout": 0.0}
HELD_OUT = {
    "ERNIE decoder": decoder(
        True, (7e-4, 2e-3, 6e-3, 2e-2), "ernie", 6, is_decoder=True, **MLP, **NO_DROPOUT
    ),
    "TrOCR decoder": decoder(True, (5e-4, 2e-3, 8e-3), "trocr", 8, **TROCR),
    "Data2Vec decoder": decoder(
        True, (1e-3, 5e-3, 2.5e-2), "data2vec-text", 3, is_decoder=True, **MLP
    ),
    "Qwen3": decoder(False, (4e-3, 0.1, 2.0), "qwen3", 3, **GROUPED),
    "Phi": decoder(False, (2e-3, 6e-2, 1.5), "phi", 3, **MLP),
    "GPT-2": decoder(False, (5e-3, 0.2, 3.0), "gpt2", 3, n_inner=2 * WIDTH),
    "ViT": Family(False, (7e-4, 1e-2, 0.5), pictures("vit", 3)),
    "DistilBERT classifier": Family(
        True,
        (4e-4, 2e-3, 8e-3, 3e-2),
        classifier("distilbert", num_hidden_layers=3, hidden_dim=2 * WIDTH),
    ),
    "RoFormer classifier": Family(
        True, (6e-4, 4e-3, 2e-2), classifier("roformer", num_hidden_layers=4, embedding_size=WIDTH)
    ),
    "BART, reversal": Family(True, (1e-3, 6e-3, 3e-2), translator("bart", dropout=0.0, **MARIAN)),
    "Forecast, 3 blocks": Family(True, (1e-3, 8e-3, 6e-2), forecast(3, is_pre=False)),
    "Rare spikes, 8 blocks": Family(True, (2e-4, 1.5e-3, 1e-2), rare_spikes(8)),
}
FAMILIES = FITTED | HELD_OUT


def task(family):
    build = FAMILIES[family].build
    problem = build()
    return normlab.Task(
        model=lambda: build().model,
        batches=lambda _: problem.batch(torch.default_generator, False),
        loss=problem.loss,
        validation=lambda _: problem.batch(torch.default_generator, True),
    )
