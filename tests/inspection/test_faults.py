"""Faults that people report, each on the line that holds it. The cases are model-labelled."""

import json
import linecache
import re
from pathlib import Path

import pytest
import torch
from helpers import ROOT, saved
from torch import nn

import normlab

VOCAB, WIDTH = 256, 32
EXAMPLE = ROOT / "examples/encoder.py"


class Norm(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.gain = fault, nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x if self.fault == "half" else x.float()
        root = (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        normalized = wide / root if self.fault == "inverted" else wide * root
        return self.gain * normalized.to(x.dtype)


class Block(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.first, self.qkv = fault, Norm(fault), nn.Linear(WIDTH, 3 * WIDTH)
        self.second = self.first if fault == "shared" else Norm(fault)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def attend(self, x):
        q, k, v = self.qkv(self.first(x)).chunk(3, -1)
        future = torch.ones(x.shape[1], x.shape[1]).triu(int(self.fault != "masked row")).bool()
        scores = (q @ k.mT / 6).masked_fill(future, -torch.inf)
        return scores.softmax(-2 if self.fault == "axis" else -1) @ v

    def forward(self, x):
        if self.fault == "in place":
            x += self.attend(x)
        h = x if self.fault == "in place" else x + self.attend(x)
        return (x if self.fault == "stale" else h) + self.mlp(self.second(h))


class Model(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.fault, self.tokens = fault, nn.Embedding(VOCAB, WIDTH)
        blocks = [Block(fault) for _ in range(3)]
        self.blocks = blocks if fault == "list" else nn.ModuleList(blocks)
        self.last, self.head = Norm(fault), nn.Linear(WIDTH, VOCAB)
        if fault == "tied":
            self.head.weight = self.tokens.weight
        for weight in self.parameters() if fault == "gains" else ():
            nn.init.normal_(weight, std=0.02)
        if fault in ("half", "sound half"):
            self.tokens.weight.data[:, 0] = 400.0
            self.half()
        if fault == "unused":
            self.spare = nn.Linear(2, 2)

    def forward(self, ids):
        x = self.tokens(ids)
        if self.fault == "memory":
            x = self.memory = x + getattr(self, "memory", 0)
        for block in self.blocks:
            x = x + block(x) if self.fault == "doubled" else block(x)
        logits = self.head(self.last(x))
        if self.fault == "detached":
            return logits.detach()
        return logits.softmax(-1) if self.fault == "softmax" else logits


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def named_lines(message, file=__file__):
    numbers = re.findall(rf"{re.escape(str(file))}:(\d+)", message)
    return "".join(linecache.getline(str(file), int(number)) for number in numbers)


@pytest.mark.parametrize(
    ("fault", "code", "line"),
    [
        ("axis", "mask-leaks", "scores.softmax("),
        ("masked row", "non-finite", "scores.softmax("),
        ("softmax", "output-is-softmax", "logits.softmax("),
        ("tied", "logits-too-large", "self.head("),
        ("inverted", "broken-norm", "wide / root"),
        ("half", "broken-norm", "self.gain *"),
        ("gains", "broken-norm", "self.gain *"),
        ("stale", "skip-bypasses-sublayer", '"stale"'),
        ("doubled", "skip-counted-twice", "x + block(x)"),
        ("list", "unregistered-weights", "self.gain *"),
        ("in place", "backward-fails", "x += "),
        ("detached", "backward-fails", "logits.detach()"),
        ("memory", "backward-fails", "self.memory ="),
        ("unused", "no-gradient", "self.spare ="),
    ],
)
def test_a_fault_is_named_with_its_line(fault, code, line):
    result = normlab.inspect(Model(fault))
    first = result.findings[0]
    assert first["code"] == code and line in named_lines(first["message"])
    assert ("No known wiring fault" in result.finding) == (code == "no-gradient")
    assert "cannot be seen through" not in result.finding and result.weights != "trained"


@pytest.mark.parametrize("twin", ["", "sound half", "shared"])
def test_a_sound_twin_has_none_and_shared_weights_get_a_note(twin):
    result = normlab.inspect(Model(twin))
    assert result.findings == [] and ("ALBERT" in " ".join(result.notes)) == (twin == "shared")


def test_unregistered_weights_are_left_without_gradients():
    model = Model("list")
    assert normlab.inspect(model).placement == "pre"
    assert all(weight.grad is None for weight in model.blocks[0].parameters())


def test_a_norm_over_one_feature():
    layer = nn.TransformerEncoderLayer(1, 1, 8, batch_first=True)
    [finding, *_] = normlab.inspect(layer, torch.randn(4, 12, 1)).findings
    assert finding["code"] == "broken-norm" and "a single number" in finding["message"]


@pytest.mark.parametrize(
    ("shape", "is_fault"), [((4, 8), True), ((1, 8), True), (None, True), ((8, 4), False)]
)
def test_time_first_layers_are_a_fault_for_inputs_that_look_batch_first(shape, is_fault):
    def model(batch_first):
        layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=batch_first)
        return nn.Sequential(nn.Embedding(50, 16), layer)

    ids = shape and torch.randint(50, shape)
    result = normlab.inspect(model(False), ids)
    assert result.faults == ["mixes-batch"] * is_fault and "batch_first=True" in repr(result)
    assert "batch_first" not in repr(normlab.inspect(model(True), ids))


def test_a_factory_of_torchs_own_layers_is_told_its_own_lines():
    for finding in normlab.inspect(f"{EXAMPLE}:stock").findings:
        assert "nn.Transformer" in named_lines(finding["message"], EXAMPLE)


SOFTMAX = """from torch import nn
def model(): return nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1))"""


def test_strict_fails_on_any_fault_that_is_not_allowed(cli):
    target = f"{saved(SOFTMAX, 'mine.py')}:model"
    code, output, _ = cli("inspect", target)
    assert code == 0 and output.startswith("1 fault found.\n- output-is-softmax")
    assert "only if its loss expects logits" in output
    assert cli("inspect", target, "--strict")[0] == 1
    assert cli("inspect", target, "--strict", "--allow", "output-is-softmax")[0] == 0
    assert cli("inspect", f"{EXAMPLE}:repaired", "--strict")[0] == 0
    code, _, errors = cli("inspect", target, "--allow", "output-is-sofmax")
    assert code == 2 and "Did you mean output-is-softmax?" in errors


@pytest.mark.usefixtures("no_figure_files")
def test_the_page_leads_with_its_faults_repeats_its_command_and_is_redrawn(cli):
    stock = f"{EXAMPLE}:stock"
    flags = ["--strict", "--expect", "pre", "--against", stock, "--out", "out"]
    code, output, _ = cli("inspect", stock, *flags, "--json")
    page, document = Path("out/report.html").read_text("utf-8"), json.loads(output)
    assert code == 1 and document["command"].endswith(" ".join(flags))
    assert page.index("2 faults found") < page.index("Placement: pre") < page.index("--expect pre")
    Path("out/report.html").unlink()
    assert json.loads(cli("report", "out", "--json")[1]) == document
    assert Path("out/report.html").read_text("utf-8") == page
    assert cli("report", "out", "--tensorboard", "logs")[0] == 2
