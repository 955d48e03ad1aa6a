import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, saved
from torch import nn

import normlab
from normlab.core.spec import ModelSpec
from normlab.model.init import build_model
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.placements.describe import formula

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/encoder.py"
X = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))
FAMILIES = {
    "deepnorm": "post",
    "keel": "post",
    "scaled-pre": "pre",
    "rezero": "none",
    "mix": "mixed",
}


class Block(nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.rule, self.norm = rule, nn.LayerNorm(16)
        self.f = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        return self.rule(x, self.f, self.norm)


def pre(x, f, norm):
    return x + f(norm(x))


def stack(*rules, final_norm=True):
    rules = rules * 3 if len(rules) == 1 else rules
    return nn.Sequential(*map(Block, rules), *[nn.LayerNorm(16)] * final_norm)


def codes(result):
    return {finding["code"] for finding in result.findings}


def own_model(placement, **keys):
    return build_model(ModelSpec(depth=4, width=16, **keys), BUILT_IN[placement], torch.ones(30), 0)


OTHER_SCHEMES = {
    "b2t": "post",
    "hybrid": "mixed",
    "admin": "post",
    "layerscale": "pre",
    **dict.fromkeys(["resi-dual", "siamese", "hyper", "mhc"], "unknown"),
}


@pytest.mark.parametrize("name", OTHER_SCHEMES)
def test_a_scheme_is_read_as_its_family_or_as_unknown(name):
    result = normlab.inspect(own_model(name))
    assert result.placement == OTHER_SCHEMES[name]
    assert not [finding for finding in result.findings if finding["fault"]]
    if name == "b2t":
        assert result.sublayers[1]["formula"] == "LayerNorm(x + MLP(x) + ...)"


class TwoStreams(nn.Module):
    def __init__(self, collect):
        super().__init__()
        self.collect, self.blocks = collect, nn.ModuleList(Block(None) for _ in range(3))

    def forward(self, x):
        branches = []
        for block in self.blocks:
            branches.append(block.f(x))
            x = block.norm(x + branches[-1])
        return x + self.collect(branches)


@pytest.mark.parametrize(
    ("collect", "placement"),
    [
        (sum, "unknown"),
        (lambda branches: sum(0.1 * each for each in branches), "unknown"),
        (lambda branches: torch.stack(branches).mean(0), "unknown"),
        (lambda branches: 0, "post"),
    ],
)
def test_two_streams_are_never_plain_post_norm(collect, placement):
    assert normlab.inspect(TwoStreams(collect), X).placement == placement


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in OTHER_SCHEMES])
def test_normlabs_own_placements_are_read_back(name):
    result = normlab.inspect(own_model(name))
    assert (result.placement, result.final_norm) == (
        FAMILIES.get(name, name),
        BUILT_IN[name].final_norm,
    )
    for sublayer in result.sublayers:
        expected = formula(BUILT_IN[name], sublayer["block"], 4).replace("Norm", "LayerNorm")
        if name == "scaled-pre" and sublayer["block"] > 1:  # a division is read back as a factor
            expected = f"x + F({sublayer['block'] ** -0.5:.3g} * LayerNorm(x))"
        assert sublayer["formula"] == expected.replace("F(", f"{sublayer['kind']}(")
    assert len(result.sublayers) == (4 if name == "parallel" else 8)
    assert codes(result) == ({"zero-gradient"} if name == "rezero" else set())


@pytest.mark.parametrize("placement", ["pre", "post", "sandwich"])
@pytest.mark.parametrize(("norm", "kind"), [("rmsnorm", "rmsnorm"), ("dyt", "other")])
def test_own_norm_kinds_and_qk_norm_are_read_back(placement, norm, kind):
    result = normlab.inspect(own_model(placement, norm=norm, qk_norm=True, positions="rotary"))
    assert (result.placement, result.norm, result.qk_norm) == (placement, kind, True)


def through_numpy(x):
    return torch.from_numpy(np.tanh(x.detach().numpy()))


@pytest.mark.parametrize(
    ("rule", "placement", "finding"),
    [
        (lambda x, f, n: (h := n(x)) + f(h), "post", "skip-from-normalized"),
        (lambda x, f, n: x.detach() + f(n(x)), "pre", "detached-skip"),
        (lambda x, f, n: x.data + f(n(x)), "pre", "detached-skip"),
        (lambda x, f, n: n(x + f(x)), "post", "double-norm"),
        (lambda x, f, n: x + f(x), "none", "no-gradient"),
        (
            lambda x, f, n: x + f(nn.functional.layer_norm(x, x.shape[1:])),
            "pre",
            "norm-mixes-positions",
        ),
        (
            lambda x, f, n: x + f((x - x.mean(1, True)) / x.std(1, keepdim=True)),
            "pre",
            "norm-mixes-positions",
        ),
        (lambda x, f, n: x + f(x - x.mean(-1, True)), "unknown", "not-recognised"),
        (lambda x, f, n: x + f(x / (1 + x * x).sqrt()), "unknown", "not-recognised"),
        (
            lambda x, f, n: x + f[2](f[1](nn.functional.layer_norm(f[0](x), [32]))),
            "unknown",
            "not-recognised",
        ),
        (lambda x, f, n: x + f(through_numpy(x)), "unknown", "no-residual-path"),
        (lambda x, f, n: f(n(x)), "unknown", "no-residual-path"),
    ],
)
def test_faults_and_what_cannot_be_read(rule, placement, finding):
    result = normlab.inspect(stack(rule), X)
    assert (result.placement, finding in codes(result)) == (placement, True)
    assert result.norm != "none"
    assert all(each["message"] and each["remedy"] for each in result.findings)


def test_an_unknown_operation_is_named_with_its_line():
    def rule(x, f, _):
        return x + f(torch.renorm(x, 2, 0, 1e9))

    result = normlab.inspect(stack(rule, final_norm=False), X)
    assert (result.placement, result.norm) == ("unknown", "other")
    assert (
        f"`renorm` at {__file__}:{rule.__code__.co_firstlineno + 1}"
        in result.findings[0]["message"]
    )


def test_one_odd_block_is_shown_and_never_outvoted():
    mixed = normlab.inspect(stack(pre, pre, lambda x, f, n: x + f(x), pre), X)
    assert [each["placement"] for each in mixed.sublayers] == ["pre", "pre", "none", "pre"]
    assert (mixed.placement, "1-2, 4" in repr(mixed)) == ("mixed", True)
    no_skip = normlab.inspect(stack(pre, pre, lambda x, f, n: f(n(x)), pre, pre), X)
    assert no_skip.placement == "unknown"


def test_the_faults_of_stock_torch_models():
    assert codes(normlab.inspect(f"{EXAMPLE}:stock")) == {"missing-final-norm", "cloned-layers"}
    assert codes(normlab.inspect(f"{EXAMPLE}:repaired")) == set()
    result = normlab.inspect(nn.Transformer(16, 2, 2, 2, 32, batch_first=True), (X, X[:, :3]))
    assert (result.placement, result.final_norm, codes(result)) == ("post", True, {"double-norm"})
    assert codes(normlab.inspect(nn.Sequential(*[Block(pre)] * 3, nn.LayerNorm(16)), X)) == set()


def test_measurements_match_a_direct_computation():
    class WithLoss(nn.Sequential):
        def forward(self, x):
            return {"hidden": (y := super().forward(x)), "loss": y[..., 0].square().mean()}

    model = WithLoss(*stack(lambda x, f, n: 2 * x + 0.5 * f(n(x))))
    result = normlab.inspect(model, {"x": X})
    model(X)["loss"].backward()
    block, first = model[0], result.sublayers[0]
    expected = {
        "gradient": torch.cat([p.grad.flatten() for p in block.parameters()]).norm(),
        "stream": block(X).square().mean().sqrt(),
        "branch_to_skip": (0.5 * block.f(block.norm(X))).norm() / (2 * X).norm(),
    }
    for name, value in expected.items():
        assert first[name] == pytest.approx(value.item(), rel=1e-3)
    assert (first["skip_scale"], first["branch_scale"], result.weights) == (2, 0.5, "fresh")
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert normlab.inspect(model, X).weights == "trained"


class Restless(nn.Module):
    """Its forward pass changes everything that it can."""

    def __init__(self, fails):
        super().__init__()
        self.blocks, self.fails, self.seen = stack(pre), fails, []
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.cache = x.add_(torch.randn(()) + random.random() + np.random.rand())
        self.seen.append(1)
        with torch.no_grad():
            self.blocks[0].f[0].weight.mul_(2)
        if self.fails:
            raise RuntimeError("no luck")
        return self.blocks(x)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_are_left_as_they_were(fails):
    model, x, fired = Restless(fails), X.clone(), []
    model.blocks[1].eval().requires_grad_(False)
    weight = model.blocks[2].f[0].weight
    weight.grad = torch.ones_like(weight)
    weight.register_post_accumulate_grad_hook(fired.append)

    def state():
        return (
            {name: tensor.tolist() for name, tensor in model.state_dict().items()},
            [(p.requires_grad, p.grad is None or p.grad.tolist()) for p in model.parameters()],
            [(m.training, sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()],
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
            (np.random.get_state()[2], x.tolist(), model.seen, fired),
            torch.backends.mha.get_fastpath_enabled(),
        )

    before = copy.deepcopy(state())
    if fails:
        with pytest.raises(normlab.InputError, match="no luck"):
            normlab.inspect(model, x)
    else:
        with torch.no_grad():
            assert normlab.inspect(model, x).sublayers[1]["gradient"] > 0
    assert state() == before
    model.blocks(X).sum().backward()
    assert len(fired) == 1


def test_a_lazy_model_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(16), stack(pre))
    assert normlab.inspect(model, X).placement == "pre"
    assert model[0].has_uninitialized_params()


def test_expect_and_against_set_the_exit_code(cli):
    stock, repaired = f"{EXAMPLE}:stock", f"{EXAMPLE}:repaired"
    assert cli("inspect", stock, "--expect", "pre", "--against", stock)[0] == 0
    code, output, _ = cli("inspect", stock, "--expect", "post", "--against", repaired, "--json")
    first, second = json.loads(output)["mismatches"]
    assert (code, first) == (1, "expected post, and found pre")
    assert "final_norm is False here and True there" in second


def test_against_ignores_spelling_but_not_scales_depth_or_doubt():
    def differences(ours, theirs):
        return " ".join(normlab.inspect(ours, X, against=(theirs, X)).mismatches)

    by_hand = stack(lambda x, f, n: f((x - x.mean(-1, True)) / x.std(-1, keepdim=True)).add_(x))
    assert differences(stack(pre), by_hand) == ""
    assert "x + 0.5 * MLP(LayerNorm(x)) there" in differences(
        stack(pre), stack(lambda x, f, n: x + f(n(x)) / 2)
    )
    assert "3 sublayers here and 2 there" in differences(stack(pre), stack(pre, pre))
    assert "cannot be confirmed" in differences(nn.Linear(16, 4), nn.Linear(16, 4))


FACTORIES = """\
import torch
from neighbour import WIDTH
print("loading")
def layer(): return torch.nn.TransformerEncoderLayer(WIDTH, 2, 16)
def raises(): return {}["depth"]
def misshapen(): return layer(), torch.zeros(2, 3, 5)
def number(): return 3
def no_clue(): return torch.nn.Unflatten(9, (2, 2))
"""


def test_a_factory_in_a_file_or_a_module(cli):
    saved(FACTORIES, "project/my_models.py")
    for target, neighbour in (
        ("project/my_models.py:layer", "project/neighbour.py"),
        ("project.my_models:layer", "neighbour.py"),
    ):
        saved("WIDTH = 8", neighbour)
        code, output, _ = cli("inspect", target, "--json")
        assert (code, json.loads(output)["placement"]) == (0, "post")
    assert not Path("normlab-runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone.py:model", "gone.py does not exist"),
        ("gone/config.json", "gone/config.json does not exist"),
        ("no_such_module:model", "No module named 'no_such_module'"),
        ("nobody/nothing", "Cannot read the config of nobody/nothing"),
        (".", "has no config.json"),
        ("broken.json", "broken.json is not valid JSON"),
        ("mine.py", "mine.py:NAME"),
        ("mine.py:lair", "Choose from: layer"),
        ("mine.py:raises", "mine.py, line 5: KeyError: 'depth'"),
        ("mine.py:misshapen", "float32 of shape (2, 3, 5)"),
        ("mine.py:number", "Expected a torch.nn.Module"),
        ("mine.py:no_clue", "returns (model, inputs)"),
        ("mine.py:layer --expect prenorm", "--expect cannot be 'prenorm'"),
        ("mine.py:layer --pretrained", "is for Hugging Face names"),
        ("mine.py:layer --open", "Add --out"),
    ],
)
def test_bad_input_gets_its_cause(cli, arguments, message):
    saved(FACTORIES, "mine.py")
    saved("WIDTH = 8", "neighbour.py")
    saved("{", "broken.json")
    code, output, errors = cli("inspect", *arguments.split())
    assert (code, output) == (2, "")
    assert message in errors
