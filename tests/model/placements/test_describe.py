import pytest
import torch

from normlab import Placement
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.placements.describe import formula, wirings


def route(rule):
    """The last wiring as text: side road, then skip, then what follows the join."""
    return [
        "|".join(" ".join(s.label for s in part) for part in (each.side, each.skip, each.after))
        for each in wirings("", rule, 8)[-1].stretches
    ]


@pytest.mark.parametrize(
    ("name", "equation", "first_stretch"),
    [
        ("pre", "x + F(Norm(x))", "Norm Attention||"),
        ("post", "Norm(x + F(x))", "Attention||Norm"),
        ("sandwich", "x + Norm(F(Norm(x)))", "Norm Attention Norm||"),
        ("branch-post", "x + Norm(F(x))", "Attention Norm||"),
        ("deepnorm", "Norm(2 * x + F(x))", "Attention|× 2|Norm"),
        ("scaled-pre", "x + F(Norm(x) / 2.83)", "Norm ÷ 2.83 Attention||"),
        ("keel", "Norm(16 * x + F(Norm(x)))", "Norm Attention|× 16|Norm"),
        ("rezero", "x + gate * F(x)", "Attention × gate||"),
        ("parallel", "x + Attention(Norm(x)) + MLP(Norm(x))", "Norm Attention + MLP||"),
        ("admin", "Norm(w * x + F(x))", "Attention|× w[0]|Norm"),
        ("layerscale", "x + g * F(Norm(x))", "Norm Attention × g[0]||"),
    ],
)
def test_formula_and_diagram_come_from_the_rule(name, equation, first_stretch):
    assert formula(BUILT_IN[name], 8, 8) == equation
    assert route(BUILT_IN[name])[0] == first_stretch
    assert len(route(BUILT_IN[name])) == (1 if name == "parallel" else 2)


def test_blocks_that_are_wired_differently_are_drawn_separately():
    drawn = [(wiring.blocks, wiring.formula) for wiring in wirings("", BUILT_IN["mix"], 12)]
    assert drawn == [("blocks 1 to 3", "Norm(x + F(x))"), ("blocks 4 to 12", "x + F(Norm(x))")]


def test_a_rule_may_use_torch_and_may_put_the_branch_first():
    class Highway(Placement):
        learns = {"g": 0.0}

        def sublayer(self, x, f, norm):
            gate = torch.sigmoid(self.learned["g"])
            return f(norm(x)).tanh() * gate + (1 - gate) * x

    assert formula(Highway, 1, 1) == "tanh(F(Norm(x))) * sigmoid(g) + (1 - sigmoid(g)) * x"
    assert route(Highway)[1] == "Norm MLP tanh × sigmoid(g)|× 1 - sigmoid(g)|"


def test_a_rule_without_a_main_road_keeps_its_formula():
    class Plain(Placement):
        def sublayer(self, x, f, norm):
            return norm(x * f(x))

    assert (formula(Plain, 1, 1), route(Plain)) == ("Norm(x * F(x))", [])


def test_each_stream_gets_a_line():
    assert formula(BUILT_IN["resi-dual"], 1, 1).splitlines() == [
        "start: x, y = x, x",
        "h = F(x)",
        "x' = Norm(x + h)",
        "y' = y + h",
        "output: x + Norm(y)",
    ]


def test_a_rule_that_symbols_cannot_follow_shows_its_source():
    class Halves(Placement):
        def sublayer(self, x, f, norm):
            """Not shown."""
            half = x.shape[-1] // 2
            return x + f(norm(x)).roll(half, -1)

    [wiring] = wirings("", Halves, 2)
    assert wiring.formula.splitlines()[:2] == [
        "def sublayer(self, x, f, norm):",
        "    half = x.shape[-1] // 2",
    ]
    assert not wiring.stretches
