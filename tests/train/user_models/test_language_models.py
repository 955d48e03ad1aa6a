"""A user's language model, built, validated and trained in this process."""

import json
import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import saved
from own_targets import trained, validated
from torch import nn

from normlab import InputError
from normlab.probe.blocks import find_blocks
from normlab.train.text_problems import hide_some, masked_validation_loss

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def corpus(corpus):
    """With less to score, which would take longer than the training."""
    return replace(corpus, scored=corpus.scored[:200])


class Language(nn.Module):
    def __init__(self, inputs=256, outputs=256, mask="causal", batch_first=True, after=None):
        super().__init__()
        self.embedding = nn.Embedding(inputs, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.1, batch_first=batch_first)
        self.stack = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.output, self.mask, self.after = nn.Linear(8, outputs), mask, after or nn.Identity()

    def forward(self, tokens):
        hidden = {"causal": 1, "one-ahead": 2, "none": 99}[self.mask]
        mask = torch.ones(8, 8, dtype=torch.bool).triu(hidden) if self.mask != "none" else None
        return self.after(self.output(self.stack(self.embedding(tokens), mask)))


class Over(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gate, self.norm = (
            function,
            nn.Parameter(torch.zeros(())),
            nn.BatchNorm1d(256),
        )

    def forward(self, logits):
        return self.function(self, logits)


def language(function):
    return lambda: Language(after=Over(function))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: Language(mask="none"), "can see later tokens"),
        (lambda: Language(mask="one-ahead"), "can see later tokens"),
        (language(lambda m, x: x + m.gate * x.flip(1)), "can see later tokens"),
        (language(lambda m, x: m.norm(x.mT).mT), "can see later tokens: in train mode"),
        (lambda: Language(mask="none", batch_first=False), "batch_first=True"),
        (lambda: Language(outputs=100), "vocabulary is too small: it has 100 outputs.*256"),
        (lambda: Language(inputs=100), "vocabulary is too small: it does not take token 255"),
        (language(lambda _, x: x[:, -1]), r"must return logits .* It gave shape \(3, 256\)"),
        (language(lambda _, x: x.detach()), "no gradient"),
        (language(lambda _, x: x * math.nan), "nan before any update"),
        (lambda: nn.Linear(4, 4), "failed on token ids"),
        (lambda: 3, "must return a torch.nn.Module"),
        (lambda: nn.Identity(), "no weights"),
        (lambda model=Language(): model, "same weights each time"),  # noqa: B008
        (lambda depth: None, "needs its argument depth"),
        (lambda: 1 / 0, r"test_language_models.py, line \d+: ZeroDivisionError"),
        (lambda: sys.exit(3), "SystemExit"),
        (Language(), "a function that builds the model"),
    ],
)
def test_a_model_that_could_not_give_a_true_answer_is_refused(corpus, target, message):
    with pytest.raises(InputError, match=message):
        validated(target, corpus)


@pytest.mark.parametrize(
    "target",
    [
        Language,
        lambda: (Language(), torch.zeros(1, 8)),
        language(lambda _, x: (x, None)),
        language(lambda _, x: {"logits": x}),
        lambda: Language().double(),
        lambda vocab: nn.Sequential(nn.Embedding(vocab, 8), nn.LazyLinear(vocab)),
    ],
)
def test_a_causal_model_trains_whatever_it_wraps_its_logits_in(corpus, target):
    run = trained(target, corpus)
    assert run.loss < run.initial_loss and run.sample


def test_a_misspelt_argument_gets_a_suggestion(corpus):
    with pytest.raises(InputError, match="Did you mean outputs"):
        validated(Language, corpus, {"model.args.ouputs": 300})


@pytest.mark.parametrize("finish", [lambda model: model, lambda model: model.to("cpu")])
def test_a_model_too_large_is_refused_with_the_numbers_before_it_is_built(corpus, finish):
    def huge():
        layer = nn.TransformerEncoderLayer(8192, 8, 32768, batch_first=True)
        return finish(nn.TransformerEncoder(layer, 100))

    with pytest.raises(InputError, match=r"80,541,286,400 weights.* 2,900.1 GB .* has 10.0 GB"):
        validated(huge, corpus)


def test_a_batch_too_large_is_refused(corpus):
    with pytest.raises(InputError, match="needs about"):
        validated(Language, corpus, {"train.batch": 1_000_000})


def test_a_fixed_seed_in_the_factory_is_pointed_out(corpus):
    def fixed():
        torch.manual_seed(0)
        return Language()

    assert "same weights with every seed" in validated(fixed, corpus).notes[0]
    assert validated(Language, corpus).notes == []


def test_arms_of_a_seed_start_alike_and_seeds_differ(corpus):
    runs = [
        trained(Language, corpus, {"train.warmup": w}, seed=s) for s, w in [(0, 0), (0, 5), (1, 0)]
    ]
    assert runs[0].curve[0].loss == runs[1].curve[0].loss != runs[2].curve[0].loss
    assert len(runs[0].snapshots[0].likeness) == 2


def test_the_blocks_of_both_stacks_are_found():
    model = nn.Transformer(8, 2, 2, 3, 8, batch_first=True)
    assert find_blocks(model) == [*model.encoder.layers, *model.decoder.layers]
    assert find_blocks(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))) == []


def config(model_type, **fields):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    content = {"model_type": model_type, "vocab_size": 256, "intermediate_size": 16} | sizes
    return str(saved(json.dumps(content | fields), "config.json"))


@pytest.mark.parametrize(
    ("model_type", "fields", "task"),
    [
        ("gpt2", {}, "next-token"),
        ("bert", {}, "masked-token"),
        ("roberta", {"is_decoder": True}, "next-token"),
        ("mixtral", {"num_key_value_heads": 2, "num_local_experts": 4}, "next-token"),
    ],
)
def test_a_hugging_face_config_gets_its_own_kind_of_task(corpus, model_type, fields, task):
    target = config(model_type, **fields)
    run = trained(target, corpus)
    assert validated(target, corpus).task == task
    assert run.loss < run.initial_loss and len(run.snapshots[0].gradient) == 2


def test_config_fields_are_set_by_either_name_and_lists_follow_the_depth(corpus):
    deeper = {"model.args.num_hidden_layers": 3}
    assert len(trained(config("gpt2"), corpus, deeper).snapshots[0].stream) == 3
    target = config("qwen2", num_key_value_heads=2, layer_types=["full_attention"] * 2)
    assert len(trained(target, corpus, deeper).snapshots[0].stream) == 3
    target = config("gpt_neo", attention_types=[[["global", "local"], 1]])
    assert len(trained(target, corpus, deeper).snapshots[0].stream) == 3


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("bert", {"model.task": "next-token"}, "can see later tokens"),
        ("gpt2", {"model.task": "masked-token"}, "no masked-token head"),
        ("gpt2", {"model.args.n_layers": 2}, "Did you mean n_layer"),
        ("gpt2", {"model.args.vocab_size": 100}, "vocabulary is too small"),
        ("gpt2", {"model.args.n_positions": 4}, "lower model.context"),
        ("t5", {}, "normlab.Task"),
        ("lama", {}, "Did you mean llama"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(corpus, model_type, changes, message):
    with pytest.raises(InputError, match=message):
        validated(config(model_type), corpus, changes)


def test_a_number_saved_as_text_in_a_config_is_named(corpus):
    with pytest.raises(InputError, match=r"Correct the config.*vocab_size.*expected int, got str"):
        validated(config("llama", vocab_size="256"), corpus)


def test_a_stand_in_is_narrow_and_as_deep_and_only_comes_on_request(corpus):
    sizes = {"hidden_size": 8192, "num_attention_heads": 512, "intermediate_size": 28672}
    target = config("llama", **sizes, num_hidden_layers=9, vocab_size=128_000)
    with pytest.raises(InputError, match=r"weights.*--stand-in"):
        validated(target, corpus)
    run = trained(target, corpus, {"model.stand_in": True, "train.steps": 1})
    assert run.parameters < 200_000 and len(run.snapshots[0].stream) == 9


def test_masking_hides_a_seventh_and_asks_for_just_those():
    tokens = np.random.default_rng(0).integers(50, size=(5, 28))
    shown, targets = hide_some(tokens, 99, np.random.default_rng(1)).swapaxes(0, 1)
    assert ((shown == 99).sum(axis=1) == 4).all()
    assert (np.where(shown == 99, targets, shown) == tokens).all()
    assert (targets[shown != 99] == -100).all()


@pytest.mark.parametrize(("length", "context"), [(40, 8), (45, 8), (9, 3)])
def test_masked_validation_hides_and_scores_every_token_once(length, context):
    """Only a hidden position gets this row of logits, so the loss is that of a unigram model."""
    torch.manual_seed(0)
    table, tokens = torch.randn(10, 10), torch.randint(9, (length,))
    loss = masked_validation_loss(nn.Embedding.from_pretrained(table), tokens, 9, context, batch=2)
    assert loss == pytest.approx(-table[9].log_softmax(-1)[tokens].mean().item())


def test_a_model_with_its_own_random_stream_is_not_accused_of_cheating(corpus):
    noisy = language(lambda _, x: x + torch.from_numpy(np.random.default_rng().random(x.shape)))
    assert "could not rule out" in validated(noisy, corpus).notes[0]
