"""Hugging Face models. The labels are model-labelled, from the source of transformers 5.27."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import ROOT, saved

import normlab
from normlab.inspection import targets

pytestmark = pytest.mark.slow

FIELDS = ("placement", "norm", "qk_norm", "final_norm")
CASES = {
    case["id"]: case
    for path in sorted(Path(__file__).parent.glob("*.json"))
    for case in json.loads(path.read_text(encoding="utf-8"))
}
# Judgement calls.
JUDGEMENT_CALLS = {
    "mobilebert": {"placement": "none"},
    "wav2vec2-conformer": {"placement": "mixed"},
    "convnext": {"placement": "unknown"},
    "llava": {"final_norm": True},
}
FAULTS = {
    "funnel": {"logits-too-large"},  # its tied embeddings start at N(0, 1)
    "minimax": {"skip-from-normalized"},
    "wav2vec2-conformer": {"double-norm"},
    "poolformer": {"missing-final-norm", "norm-mixes-positions"},
    "convnext": {"not-recognised"},
    "opt:pre-nofinal": {"missing-final-norm"},
    "bloom:residual-post-ln": {"skip-from-normalized"},
}
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 99,
}


def config_of(name):
    return transformers.AutoConfig.for_model(CASES[name]["model_type"], **CASES[name]["config"])


@pytest.mark.parametrize("name", CASES)
def test_architecture(name):
    expected = CASES[name] | JUDGEMENT_CALLS.get(name, {})
    model = getattr(transformers, expected["auto_class"]).from_config(config_of(name))
    reading = normlab.inspect(model).to_dict()
    assert {field: reading[field] for field in FIELDS} == {
        field: expected[field] for field in FIELDS
    }
    codes = {finding["code"] for finding in reading["findings"]} - {"no-gradient", "zero-gradient"}
    assert codes == FAULTS.get(name, set())


@pytest.mark.parametrize("name", ["bert", "modernbert", "fnet", "albert", "gpt2", "t5"])
def test_embedding_norm(name):
    config_of(name).save_pretrained("model")
    assert normlab.inspect("model").embedding_norm == (name not in ("gpt2", "t5"))


def test_a_branch_scale_is_read_from_the_computation():
    transformers.GraniteConfig(**LLAMA, residual_multiplier=0.22).save_pretrained("model")
    first = normlab.inspect("model/config.json").sublayers[0]
    assert (first["formula"], first["branch_scale"]) == ("x + 0.22 * Attention(RMSNorm(x))", 0.22)
    assert first["module"] == "model.layers.0.self_attn"
    file, _, line = first["source"].rpartition(":")
    source = Path(transformers.__file__).parent.parent / file
    assert "residual + hidden_states" in source.read_text("utf-8").splitlines()[int(line) - 1]


@pytest.mark.parametrize(
    ("name", "mode"), [("qwen3", "meta"), ("mixtral", "meta"), ("switch_transformers", "shrunken")]
)
def test_a_large_config_needs_no_weights_and_gives_no_dynamics(monkeypatch, name, mode):
    config_of(name).save_pretrained("model")
    real = normlab.inspect("model")
    monkeypatch.setattr(targets, "LARGEST_REAL", real.parameters - 1)
    large = normlab.inspect("model")
    assert (real.mode, large.mode, large.parameters) == ("real", mode, real.parameters)
    assert [s["formula"] for s in large.sublayers] == [s["formula"] for s in real.sublayers]
    assert large.qk_norm == real.qk_norm
    assert {(s["gradient"], s["stream"]) for s in large.sublayers} == {(None, None)}


def test_weights_are_loaded_only_on_request():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    with torch.no_grad():
        model.model.embed_tokens.weight.fill_(5)
    model.save_pretrained("model")
    fresh, trained = normlab.inspect("model"), normlab.inspect("model", pretrained=True)
    assert (fresh.weights, trained.weights) == ("fresh", "trained")
    assert fresh.sublayers[0]["stream"] < 0.1
    assert trained.sublayers[0]["stream"] == pytest.approx(5, rel=0.01)


REMOTE = """
import pathlib, torch, transformers
pathlib.Path("ran").touch()
class Config(transformers.PretrainedConfig):
    model_type = "homemade"
class Model(transformers.PreTrainedModel):
    config_class = Config
    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(100, 8)
        self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    def forward(self, input_ids):
        return self.layer(self.embed(input_ids))
"""


def test_remote_code_runs_only_with_the_flag(cli, monkeypatch):
    cache = str(Path("modules").resolve())
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)
    monkeypatch.setattr(sys, "path", list(sys.path))
    saved(REMOTE, "model/homemade.py")
    classes = {"AutoConfig": "homemade.Config", "AutoModel": "homemade.Model"}
    saved(json.dumps({"model_type": "homemade", "auto_map": classes}), "model/config.json")
    code, _, errors = cli("inspect", "model")
    assert (code, "--trust-remote-code" in errors, Path("ran").exists()) == (2, True, False)
    assert cli("inspect", "model", "--trust-remote-code", "--expect", "post")[0] == 0


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    code, _, errors = cli("inspect", ROOT / "examples/small-llama")
    assert (code, "`hf` extra" in errors) == (2, True)


@pytest.mark.parametrize("name", ["funnel", "bert"])
def test_logits_too_large_agrees_with_the_models_own_first_loss(name):
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(config_of(name))
    tokens, labels = torch.randint(model.config.vocab_size, (2, 8, 16))
    is_large = model(tokens, labels=labels).loss > 2 * math.log(model.config.vocab_size)
    assert ("logits-too-large" in normlab.inspect(model).faults) == is_large == (name == "funnel")


def test_a_fresh_resnet_has_no_fault_though_its_batch_norms_are_idle_in_eval_mode():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[32], depths=[16], num_labels=10
    )
    model = transformers.ResNetForImageClassification(config)
    assert normlab.inspect(model, torch.randn(2, 3, 16, 16)).faults == []
