"""The models and data that the watcher is judged on. Each family builds a `Problem`."""

import functools
import math
import re
import sysconfig
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional

from normlab.core.spec import DataSpec
from normlab.train.data.corpus import StoredCorpus
from normlab.train.data.prepare import prepare

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCAB, WIDTH, CONTEXT = 1024, 64, 32
PACKAGES = ("asyncio", "email", "logging", "xml")
ANGLES, SIDE = 8, 16


@dataclass
class Problem:
    model: nn.Module
    batch: Callable  # of a torch.Generator, and whether it is for validation
    loss: Callable  # of the model and a batch
    blind_loss: float  # the best that can be had without reading the input


@functools.cache
def corpus():
    with tempfile.TemporaryDirectory() as folder:
        record = prepare(DataSpec(), CONTEXT, Path(folder), lambda _: None, lambda _: None)
        opened = StoredCorpus(Path(folder), record.id).open()
        train, held_out = (
            torch.tensor(np.array(t), dtype=torch.long) for t in (opened.train, opened.scored)
        )
    return train, held_out


def language(model, rows=16):
    train, held_out = corpus()

    def batch(draw, validation):
        text = held_out if validation else train
        starts = torch.randint(len(text) - CONTEXT - 1, (rows, 1), generator=draw)
        return text[starts + torch.arange(CONTEXT + 1)]

    def loss(model, windows):
        output = model(windows[:, :-1])
        logits = getattr(output, "logits", output).float()
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    frequencies = (train.bincount(minlength=VOCAB) + 1) / (len(train) + VOCAB)
    return Problem(model, batch, loss, -frequencies[held_out].log().mean().item())


@functools.cache
def source_lines():
    """Lines of four packages of Python's own library, for training and for validation."""
    library = Path(sysconfig.get_path("stdlib"))
    texts = [
        "\n".join(file.read_text(encoding="utf-8") for file in sorted((library / p).rglob("*.py")))
        for p in PACKAGES
    ]
    lines = [
        sorted({s for line in text.splitlines() if len(s := line.strip()) > 40}) for text in texts
    ]
    return [
        [[line for n, line in enumerate(own) if (n % 8 == 0) == held_out] for own in lines]
        for held_out in (False, True)
    ]


def hashed_words(lines):
    words = [re.findall(r"[A-Za-z]+", line.lower())[:15] for line in lines]
    ids = [
        torch.tensor([2, *(3 + zlib.crc32(w.encode()) % (VOCAB - 3) for w in each)])
        for each in words
    ]
    padded = nn.utils.rnn.pad_sequence(ids, batch_first=True)
    return {"input_ids": padded, "attention_mask": (padded > 0).long()}


def classification(model, encode=hashed_words, rows=32):
    """Which package is a line from? Batches are padded to their longest line."""

    def batch(draw, validation):
        labels = torch.randint(len(PACKAGES), (rows,), generator=draw)
        pools = [source_lines()[validation][label] for label in labels]
        lines = [pool[torch.randint(len(pool), (), generator=draw)] for pool in pools]
        return {**encode(lines), "labels": labels}

    return Problem(model, batch, lambda model, batch: model(**batch).loss, math.log(len(PACKAGES)))


def vision(model, rows=32):
    """At which of eight angles does a noisy bar lie?"""

    def batch(draw, _validation):
        labels = torch.randint(ANGLES, (rows,), generator=draw)
        angle = (labels * math.pi / ANGLES)[:, None, None]
        y, x = torch.meshgrid(*[torch.linspace(-1, 1, SIDE)] * 2, indexing="ij")
        distance = x * angle.sin() - y * angle.cos() - torch.rand(rows, 1, 1, generator=draw) + 0.5
        noise = 0.5 * torch.randn(rows, SIDE, SIDE, generator=draw)
        return ((-((distance / 0.15) ** 2)).exp() + noise)[:, None], labels

    def loss(model, batch):
        output = model(batch[0])
        return functional.cross_entropy(getattr(output, "logits", output), batch[1])

    return Problem(model, batch, loss, math.log(ANGLES))


def reversal(model, loss):
    """Write eight random tokens backwards."""

    def batch(draw, _validation):
        source = torch.randint(4, 20, (32, 8), generator=draw)
        return source, source.flip(1)

    return Problem(model, batch, loss, math.log(16))


def torch_layers(depth, dropout, is_pre, **options):
    return nn.ModuleList(
        nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout, norm_first=is_pre, **options)
        for _ in range(depth)
    )


class TorchLanguageModel(nn.Module):
    def __init__(self, dropout, is_pre):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = torch_layers(6, dropout, is_pre, batch_first=True)
        self.norm = nn.LayerNorm(WIDTH) if is_pre else nn.Identity()
        self.output = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.output(self.norm(x))


class TorchVisionModel(nn.Module):
    """Its stream has time first, as torch's layers expect by default."""

    def __init__(self, dropout, is_pre):
        super().__init__()
        self.patches = nn.Conv2d(1, WIDTH, 4, stride=4)
        self.positions = nn.Parameter(0.2 * torch.randn((SIDE // 4) ** 2, 1, WIDTH))
        self.blocks = torch_layers(6, dropout, is_pre)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, ANGLES))

    def forward(self, images):
        x = self.patches(images).flatten(2).permute(2, 0, 1) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(0))


def hub_model(head, kind, **fields):
    shape = {"vocab_size": VOCAB, "hidden_size": WIDTH, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **shape | {"num_hidden_layers": 6} | fields)
    config.use_cache = False
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def bert_like(dropout):
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return {"intermediate_size": 2 * WIDTH, **drops}


def gpt_like(dropout):
    return dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)


def fine_tuning(name, dropout, rows=16):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=4, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout
    )
    options = {"padding": True, "truncation": True, "max_length": 16, "return_tensors": "pt"}
    return classification(model, functools.partial(tokenizer, **options), rows)


def bart(dropout, is_pre):
    sizes = {"layers": 3, "attention_heads": 2, "ffn_dim": 2 * WIDTH}
    fields = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    config = transformers.AutoConfig.for_model(
        "pegasus" if is_pre else "bart",
        vocab_size=20,
        d_model=WIDTH,
        dropout=dropout,
        max_position_embeddings=16,
        decoder_start_token_id=2,
        scale_embedding=is_pre,
        use_cache=False,
        **fields,
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    return reversal(model, lambda model, batch: model(batch[0], labels=batch[1]).loss)


@dataclass(frozen=True)
class Family:
    build: Callable  # of the dropout, and whether it is pre-norm
    rates: dict  # "post" or "pre" -> peak rates
    steps: int = 500


FITTED = {
    "torch.nn language model": Family(
        lambda p, pre: language(TorchLanguageModel(p, pre)),
        {"post": (3e-3, 1.5e-2), "pre": (3e-2,)},
    ),
    "BERT decoder": Family(
        lambda p, _: language(hub_model("CausalLM", "bert", is_decoder=True, **bert_like(p))),
        {"post": (2e-3, 8e-3, 2e-2)},
    ),
    "GPT-2": Family(
        lambda p, _: language(hub_model("CausalLM", "gpt2", n_inner=2 * WIDTH, **gpt_like(p))),
        {"pre": (3e-3, 3e-2, 0.3)},
    ),
    "torch.nn vision": Family(
        lambda p, pre: vision(TorchVisionModel(p, pre)), {"post": (2e-3, 1e-2), "pre": (3e-2,)}
    ),
    "BERT classifier": Family(
        lambda p, _: classification(
            hub_model("SequenceClassification", "bert", num_labels=4, **bert_like(p))
        ),
        {"post": (5e-4, 3e-3, 1e-2)},
    ),
    "MiniLM fine-tune": Family(
        lambda p, _: fine_tuning("sentence-transformers/all-MiniLM-L6-v2", p),
        {"post": (1e-4, 7e-4, 2e-3)},
        steps=200,
    ),
}

HELD_OUT = {
    "OPT": Family(
        lambda p, pre: language(
            hub_model(
                "CausalLM",
                "opt",
                ffn_dim=2 * WIDTH,
                word_embed_proj_dim=WIDTH,
                dropout=p,
                do_layer_norm_before=pre,
            )
        ),
        {"post": (2e-3, 8e-3), "pre": (2e-2,)},
    ),
    "GPT-1": Family(
        lambda p, _: language(hub_model("CausalLM", "openai-gpt", **gpt_like(p))),
        {"post": (1e-3, 3e-3, 8e-3)},
    ),
    "BART and Pegasus": Family(bart, {"post": (2e-3, 1.5e-2), "pre": (5e-3,)}),
    "ViT": Family(
        lambda p, _: vision(
            hub_model(
                "ImageClassification",
                "vit",
                image_size=SIDE,
                patch_size=4,
                num_channels=1,
                num_labels=ANGLES,
                **bert_like(p),
            )
        ),
        {"pre": (1e-3, 1e-2, 0.1)},
    ),
    "DistilBERT classifier": Family(
        lambda p, _: classification(
            hub_model(
                "SequenceClassification",
                "distilbert",
                hidden_dim=2 * WIDTH,
                num_labels=4,
                dropout=p,
                attention_dropout=p,
                seq_classif_dropout=p,
            )
        ),
        {"post": (5e-4, 3e-3, 1e-2)},
    ),
    "E5 fine-tune": Family(
        lambda p, _: fine_tuning("intfloat/e5-small-v2", p), {"post": (1e-4, 5e-4, 1.5e-3)}, 200
    ),
}
