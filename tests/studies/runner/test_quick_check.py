"""`check --quick`, fine-tuning and faulty models, through real workers."""

import json
import shlex

import pytest
import torch
from helpers import ROOT, TEXT, saved
from torch import nn

import normlab

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figure_files")]

TINY = {"data.tokenizer": "bytes", "model.context": 8, "train.batch": 8}
FAULTY = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, vocab, fault=""):
        super().__init__()
        self.fault, self.tokens, self.head = fault, nn.Embedding(vocab, 16), nn.Linear(16, vocab)
        self.layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=fault != "rows")

    def forward(self, ids):
        length = ids.shape[self.fault != "rows"]
        future, x = torch.ones(length, length).triu(1).bool(), self.tokens(ids)
        if self.fault == "axis":
            x = x + (x @ x.mT / 16).masked_fill(future, -torch.inf).softmax(-2) @ x
        logits = self.head(self.layer(x, future))
        if self.fault == "root":
            return logits + (0 * logits).sqrt()
        return logits.softmax(-1) if self.fault == "softmax" else logits
"""


def checked(fault, **options):
    saved(TEXT), saved(FAULTY, "model.py")
    changes = TINY | {"model.args.fault": fault, "train.steps": 40}
    return normlab.check("model.py:Model", 1e-2, data="text.txt", set=changes, jobs=1, **options)


def test_a_doomed_rate_is_told_early_and_a_lower_one_is_found(cli):
    arguments = [ROOT / "examples/shapes.py:task", "--lr", "0.027", "--quick", "--out", "out"]
    arguments += ["--set", "model.args.depth=4", "--set", "train.warmup=5000", "--seeds", "1"]
    code, output, errors = cli("check", *arguments, "--jobs", "1", "--json")
    result = json.loads(output)
    assert (code, result["start"], result["verdict"]) == (0, "collapses", None)
    assert result["advice"] == "keep" and "warmup of 5,000 steps" in result["finding"]
    assert errors.index("says collapses") < errors.index("rate 0.009")
    doomed, *others = result["start_runs"]
    assert doomed["steps_trained"] <= 48 and doomed["signal"] < 1e-8
    started = [run for run in others if run["status"] == "trained" and not run["is_marginal"]]
    highest = max(started, key=lambda run: run["factors"]["train.lr"])
    assert result["highest_safe_rate"] == pytest.approx(highest["factors"]["train.lr"] / 2, 0.05)
    assert highest["loss"] < highest["baseline"] and highest["steps_trained"] < 800
    assert json.loads(cli("report", "out", "--json")[1]) == result


@pytest.mark.parametrize("name", ["task", "language_model"])
def test_the_gpt_example_starts_without_warmup(name):
    changes = {"model.args.n_layer": 2, "model.args.n_embd": 32}
    changes |= TINY | {"data.source": str(saved(TEXT))} if name == "language_model" else {}
    target = f"{ROOT}/examples/gpt.py:{name}"
    result = normlab.check(target, 3e-3, quick=True, search=False, seeds=1, set=changes, jobs=1)
    assert (result.start, result.highest_safe_rate, result.findings) == ("learns", None, [])
    assert result.steps_trained < 400


@pytest.mark.parametrize(
    ("fault", "message"),
    [("rows", "mixes the sequences.*batch_first"), ("axis", r"later tokens.*model\.py:15")],
)
def test_a_leak_is_refused_with_its_line(fault, message):
    with pytest.raises(normlab.InputError, match=message):
        checked(fault)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("softmax", "output-is-softmax"), ("root", "finite")],
)
def test_when_no_rate_helps_the_model_is_blamed(fault, cause):
    result = checked(fault, seeds=1)
    assert result.verdict in ("inconclusive", "fails-either-way") and result.start != "learns"
    assert cause in result.finding.partition("the rate is not to blame")[2]
    assert max(run["factors"].get("train.lr", 0) for run in result.runs + result.start_runs) < 1


def test_trials_that_cannot_fit_are_left_out_and_a_command_that_fits_is_given(cli):
    saved(TEXT), saved(FAULTY, "model.py")
    arguments = ["model.py:Model", "--lr", "0.01", "--data", "text.txt", "--no-search", "--json"]
    arguments += [word for pair in TINY.items() for word in ("--set", "{}={}".format(*pair))]
    _, output, errors = cli("check", *arguments, "--set", "train.steps=100000000", "--jobs", "1")
    result = json.loads(output)
    assert (result["verdict"], result["start"], result["runs"]) == ("inconclusive", "learns", [])
    assert errors.index("cannot fit the budget") < errors.index("Training")
    fitting = shlex.split(result["next_command"])[1:]
    # The model is timed anew, and a busy machine's pace varies.
    assert json.loads(cli(*fitting, "--dry-run", "--json")[1])["estimated_seconds"] < 3 * 15 * 60


def test_a_deep_stack_of_batch_norms_is_no_collapse():
    def model():
        blocks = [
            nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(16)
        ]
        return nn.Sequential(nn.Sequential(*blocks), nn.Linear(32, 2))

    def batch():
        labels = torch.randint(2, (64,))
        return torch.randn(64, 32) + 2 * labels[:, None], labels

    task = normlab.Task(
        model, batch, lambda net, rows: nn.functional.cross_entropy(net(rows[0]), rows[1])
    )
    assert normlab.check(task, 1e-3, quick=True, search=False, seeds=1, jobs=1).start == "learns"


@pytest.fixture
def checkpoint():
    """A small BERT with its tokenizer, and weights that no fresh one has."""
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(TEXT.lower().split()))]
    transformers.BertTokenizer({w: n for n, w in enumerate(words)}).save_pretrained("bert")
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=2, **shape)
    model = transformers.BertForMaskedLM(config)
    model.cls.predictions.bias.data[0] = 30
    model.save_pretrained("bert")
    return "bert"


def test_a_fine_tune_learns_the_label_of_a_table(checkpoint):
    rows = [f"{line},{line.startswith(('The', 'Every'))}" for line in TEXT.splitlines()]
    options = {"data": saved("\n".join(["text,kind", *rows]), "lines.csv"), "label": "kind"}
    options |= {"quick": True, "search": False, "seeds": 1, "jobs": 1}
    result = normlab.check(checkpoint, 5e-3, pretrained=True, **options)
    assert result.start == "learns" and result.start_runs[0]["loss"] < 0.3
    assert any("so fresh" in note and "classifier.weight" in note for note in result.notes)


def test_weights_are_loaded_only_on_request_and_fresh_ones_are_called_so(checkpoint):
    study = {"model.target": checkpoint, "data.source": str(saved(TEXT)), "seeds": 1}
    study |= {"data.tokenizer": checkpoint, "train.steps": 1, "model.context": 8}
    result = normlab.run(study | {"vary": {"model.pretrained": [False, True]}}, jobs=1)
    fresh, loaded = (run["initial_loss"] for run in result.runs)
    assert fresh < 5 and loaded > 25
    assert any("The weights are fresh" in note for note in result.notes)
