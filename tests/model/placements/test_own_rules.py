"""A user's placement, from a file or a notebook: what it holds is trained, or refused."""

import textwrap
from pathlib import Path

import pytest
import torch
from helpers import ROOT, built_in_trial, saved, write_tiny_study
from torch import nn

import normlab
from normlab import InputError, Placement
from normlab.core.spec import ModelSpec
from normlab.model.init import build_model
from normlab.model.placements.built_in import BUILT_IN

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figure_files")]

HEADER = """\
import torch
from torch import nn
from normlab import Placement
class Mine(Placement):
"""
PRE = "def sublayer(self, x, f, norm): return x + f(norm(x))\n"
TOKENS = torch.arange(12).view(2, 6)


def write_rule(body):
    saved(HEADER + textwrap.indent(body, "    "), "mine.py")


def run(placement="mine.py:Mine", **changes):
    changes = {"model.placement": placement, "train.warmup": 0, "data.eval_tokens": 128} | changes
    return normlab.run(write_tiny_study(), set=changes, jobs=1, progress=False)


def built(rule, seed=0, **constants):
    spec = ModelSpec(depth=2, width=16, placement_args=constants)
    return build_model(spec, rule, torch.ones(12), seed)


def own_weights(model):
    return {name: w.clone() for name, w in model.named_parameters() if "holder" in name}


class InSetup(Placement):
    def setup(self, width):
        self.gate = nn.Linear(width, width)
        self.parts = {"gains": [nn.Parameter(torch.randn(width))]}

    def sublayer(self, x, f, norm):
        return x + self.gate(x).sigmoid() * self.parts["gains"][0] * f(norm(x))


class InInit(InSetup):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        InSetup.setup(self, 16)

    def setup(self, width):
        pass


@pytest.mark.parametrize("rule", [InSetup, InInit])
def test_a_rules_own_layers_are_drawn_once_by_the_seed_and_trained(rule):
    model = built(rule)
    before = own_weights(model)
    assert len(before) == 2 * 3
    assert torch.equal(model(TOKENS), model(TOKENS))
    torch.testing.assert_close(own_weights(built(rule)), before, atol=0, rtol=0)
    other_seed = own_weights(built(rule, seed=1))
    assert not any(torch.equal(before[name], other_seed[name]) for name in before)
    model(TOKENS).square().sum().backward()
    assert all(w.grad.any() for name, w in model.named_parameters() if name in before)


def test_own_layers_leave_the_shared_weights_as_any_other_arm_has_them():
    own = built(InSetup).state_dict()
    for name, weight in built(BUILT_IN["pre"]).state_dict().items():
        assert torch.equal(own[name], weight)


def test_a_sum_of_stacked_terms_is_pre_norm():
    class Stacked(Placement):
        def sublayer(self, x, f, norm):
            return torch.stack([x, f(norm(x))]).sum(0)

    torch.testing.assert_close(built(Stacked)(TOKENS), built(BUILT_IN["pre"])(TOKENS))


def carried(pack, unpack):
    """Pre-norm, with its stream in another shape between blocks."""

    class Carried(Placement):
        def enter(self, x):
            return pack(x)

        def sublayer(self, state, f, norm):
            return pack(unpack(state) + f(norm(unpack(state))))

        def leave(self, state, norm):
            return unpack(state)

    return Carried


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: (x, x), lambda s: s[0]),
        (lambda x: {"stream": x, "count": 3}, lambda s: s["stream"]),
        (lambda x: torch.stack([x, x]), lambda s: s[0]),
        (lambda x: torch.stack([x, x], -1), lambda s: s[..., 0]),
        (lambda x: x.transpose(0, 1), lambda s: s.transpose(0, 1)),
        (lambda x: x.repeat_interleave(2, 0), lambda s: s[::2]),
        (lambda x: x.repeat(2, 1, 1), lambda s: s.chunk(2)[0]),
    ],
)
def test_the_measures_do_not_depend_on_the_streams_shape(corpus, pack, unpack, monkeypatch):
    values = {"model.depth": 2, "model.width": 16, "model.context": 8}
    plain = built_in_trial(values, corpus).snapshot(0, ())
    monkeypatch.setitem(BUILT_IN, "pre", carried(pack, unpack))
    reshaped = built_in_trial(values, corpus).snapshot(0, ())
    for measure in ("signal", "likeness", "stream", "gradient"):
        assert getattr(reshaped, measure) == pytest.approx(getattr(plain, measure), rel=1e-4)


def test_a_stream_that_cannot_be_measured_is_named_in_a_note_and_under_its_figures():
    write_rule(
        "def enter(self, x): return x.flatten(0, 1), x.shape\n"
        "def leave(self, s, norm): return s[0].view(s[1])\n"
        "def sublayer(self, s, f, norm):\n"
        "    return s[0] + f(norm(s[0].view(s[1]))).flatten(0, 1), s[1]\n"
    )
    result = run(["pre", "mine.py:Mine"])
    assert result.runs[0]["loss"] == pytest.approx(result.runs[1]["loss"], rel=1e-5)
    assert any("not measured by block" in note for note in result.notes)
    assert "cannot be measured in them: mine.py:Mine" in result.figure("likeness").caption


def test_a_class_from_a_notebook_is_varied_by_its_constants_and_an_edit_trains_again():
    def defined(power):
        notebook = {"__name__": "__main__"}
        rule = f"alpha = 1.0\n{PRE.replace('x + f', f'x + self.alpha ** {power} * f')}"
        exec(HEADER + textwrap.indent(rule, "    "), notebook)
        return notebook["Mine"]

    result = run(["pre", defined(1)], **{"model.placement_args.alpha": [1, 0.5]})
    assert [len(cell["factors"]) for cell in result.cells] == [1, 2, 2]
    pre, whole, half = result.frame()["loss"]
    assert whole == pytest.approx(pre, rel=1e-5) and abs(half - pre) > 10 * abs(whole - pre)
    edited = run(defined(2), **{"model.placement_args.alpha": 0.5})
    assert edited.runs[0]["id"] not in result.frame()["id"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.placement_args.strat": 1}, "Did you mean start"),
        ({"model.placement_args.start": "small"}, "must be a number"),
    ],
)
def test_a_wrong_constant_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        run("layerscale", **changes)


def test_a_placement_depends_on_the_users_modules_that_it_imports():
    write_rule("from my_helper import GAIN\n" + PRE)
    saved("from my_constants import GAIN", "my_helper.py")
    ids = []
    for gain in (1, 2):
        saved(f"GAIN = {gain}", "my_constants.py")
        ids.append(run(**{"train.steps": 0}).runs[0]["id"])
    assert ids[0] != ids[1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "mine.py does not exist"),
        ("x = (", "SyntaxError"),
        ("\n1 / 0", "mine.py, line 2: ZeroDivisionError"),
        ("class Mine: pass", "Subclass normlab.Placement"),
        (HEADER.replace("Mine", "Mien") + "  pass", "Did you mean Mien"),
    ],
)
def test_a_file_without_a_placement_is_named(source, message):
    if source is not None:
        Path("mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        run()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "defines sublayer"),
        (
            "kept = [nn.Linear(16, 16)]\ndef setup(self, width): self.g = self.kept[0]\n" + PRE,
            "one run would start from what another has learned",
        ),
        (PRE.replace("return ", ""), "returned None|NoneType"),
        (PRE.replace("f(norm", "g(norm"), "line 5: NameError"),
        ("learns = {'g': torch.ones(16)}\n" + PRE, "holds single numbers"),
        ("gate = nn.Linear(16, 16)\n" + PRE.replace("x + ", "self.gate(x) + "), "never be trained"),
        (PRE.replace("x + ", "nn.Linear(16, 16)(x) + "), "never be trained"),
        (
            "def setup(self, width): self.g = 2 * nn.Parameter(torch.ones(1))\n" + PRE,
            "self.g needs",
        ),
        (PRE.replace("x + ", "x.mean(1, keepdim=True) + "), "later tokens"),
        (
            "def enter(self, x): return x, x\ndef sublayer(self, s, f, norm): return s",
            "Define leave",
        ),
        (
            "def setup(self, width): self.calls = 0\n"
            "def sublayer(self, x, f, norm):\n    self.calls += 1\n    return x + f(x)",
            "changes self.calls",
        ),
    ],
)
def test_a_mistake_in_a_rule_is_named_before_any_training(body, message):
    write_rule(body)
    with pytest.raises(InputError, match=message):
        run()


COUNTER = "nn.Identity()\n    self.c.n = 0\n"


@pytest.mark.parametrize(
    ("start", "step", "note"),
    [
        ("learns = {'g': 1.0}", "x = float(self.learned['g'].data) * x", "depend on learned.g,"),
        ("def setup(self, width): self.g = nn.Linear(2, 2)", "pass", "depend on self.g.weight,"),
        ("", "self.n = getattr(self, 'n', 0) + 1", "self.n is set during a pass"),
        (f"def setup(self, width):\n    self.c = {COUNTER}", "self.c.n += 1", "self.c.n changes"),
        ("", "x = nn.functional.dropout(x, 0.5)", "random in validation"),
        ("", "x = nn.functional.dropout(x, 0.5, self.training)", None),
    ],
)
def test_what_a_rule_would_lose_gets_a_note(start, step, note):
    write_rule(f"{start}\ndef sublayer(self, x, f, norm):\n    {step}\n    return x + f(norm(x))")
    result = run("mine.py:Mine" if note else ["pre", "mine.py:Mine"])
    notes = [text for text in result.notes if text.startswith("With mine.py")]
    if note:
        assert note in notes[0]
    else:
        pre, own = result.runs
        assert (
            not notes and pre["initial_loss"] == own["initial_loss"] and pre["loss"] != own["loss"]
        )


def test_a_layer_is_shared_among_blocks_through_the_stream_and_an_idle_constant_is_named():
    write_rule(
        "alpha = 1.0\n"
        "def setup(self, width): self.gate = nn.Linear(16, 16) if self.number == 1 else None\n"
        "def enter(self, x): return x, self.gate\n"
        "def sublayer(self, s, f, norm): return s[0] + s[1](f(norm(s[0]))), s[1]\n"
        "def leave(self, s, norm): return s[0]"
    )
    result = run(["pre", "mine.py:Mine"], **{"model.placement_args.alpha": [1, 2]})
    pre, own, _ = result.frame()["parameters"]
    assert own - pre == 16 * 16 + 16 and None not in result.frame("blocks")["signal"]
    assert "Does the rule use that constant?" in result.finding


def test_the_examples_are_swept_against_pre_and_post_norm():
    write_tiny_study()
    tiny = {"data.source": "text.txt", "data.tokenizer": "bytes", "model.depth": 2}
    tiny |= {"model.width": 16, "model.context": 8, "train.steps": 60, "train.lr": [0.01, 0.03]}
    tiny |= {"data.eval_tokens": 256}
    result = normlab.run(ROOT / "examples/two_streams.toml", set=tiny, seeds=2, progress=False)
    assert result.complete and len(result.rate_sweeps) == 3
    assert not any(sweep["best_rate_on_edge"] for sweep in result.rate_sweeps)
    pre, post, own = dict(
        zip(*map(result.frame().get, ["model.placement", "parameters"]), strict=True)
    ).values()
    assert own - pre == 2 * (16 * 16 + 16) + 2 * 16 > 0 < pre - post
    normlab.report(result.report_path, format="tex", progress=False)
    table = (result.report_path.parent / "paper/each-at-its-best-rate.tex").read_text()
    assert r"two\_streams.py:TwoStreams" in table
    gated = run(f"{ROOT / 'examples/gated_post.py'}:GatedPost")
    assert "Norm(x + gate * F(x))" in gated.report_path.read_text(encoding="utf-8")
