from pathlib import Path

import pytest
import torch
from helpers import ROOT

from normlab import InputError, Placement
from normlab.placements.describe import formula, wirings
from normlab.placements.rules import BUILT_IN
from normlab.user_models.bundle import resolve_target
from normlab.user_models.placement import validate_placement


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


def loaded(name):
    return validate_placement(resolve_target(name), "", 2, Path())


def test_the_example_placement_loads():
    name = f"{ROOT / 'examples/gated_post.py'}:GatedPost"
    assert loaded(name)[1][0].formula == "Norm(x + gate * F(x))"


HEADER = "from normlab import Placement\nclass Mine(Placement):\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "mine.py does not exist"),
        ("x = (", "SyntaxError"),
        ("\n1 / 0", "mine.py, line 2: ZeroDivisionError"),
        ("class Mine: pass", "Subclass normlab.Placement"),
        (HEADER.replace("Mine", "Mien") + "  pass", "Did you mean Mien"),
        (HEADER + "  pass", "defines sublayer"),
        (HEADER + "  def sublayer(self, x, f, norm):\n    x + f(x)", "The rule"),
        (HEADER + "  def sublayer(self, x, f, norm):\n    return x + g(x)", "line 4: NameError"),
    ],
)
def test_a_mistake_in_a_users_placement_is_named(source, message):
    if source is not None:
        Path("mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        loaded("mine.py:Mine")


def test_a_placement_depends_on_the_users_modules_that_it_imports():
    Path("mine.py").write_text(
        f"from my_helper import GAIN\n{HEADER}  sublayer = lambda _, x, f, norm: x + f(x)"
    )
    Path("my_helper.py").write_text("from my_constants import GAIN")
    Path("my_constants.py").write_text("GAIN = 1")
    before = loaded("mine.py:Mine")[0].fingerprint
    Path("my_constants.py").write_text("GAIN = 2")
    assert loaded("mine.py:Mine")[0].fingerprint != before
    assert before.count("# ") == 2
