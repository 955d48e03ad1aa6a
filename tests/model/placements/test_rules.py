import math

import pytest
import torch

from normlab.core.spec import ModelSpec
from normlab.model.init import build_model
from normlab.model.placements.built_in import BUILT_IN

DEPTH = 8


def each_sublayer(rule):
    """A block's equation from a sublayer's, which gets the norms that it has not used yet."""
    return lambda x, a, m, norms, number: rule(rule(x, a, norms, number), m, norms, number)


def post(x, f, norms, _):
    return norms.pop(0)(x + f(x))


def pre(x, f, norms, _):
    return x + f(norms.pop(0)(x))


def sandwich(x, f, norms, _):
    branch = f(norms.pop(0)(x))
    return x + norms.pop(0)(branch)


def keel(x, f, norms, number):
    branch = f(norms.pop(0)(x))
    return norms.pop(0)((16 if number > 1 else 1) * x + branch)


def parallel(x, a, m, norms, _):
    h = norms.pop(0)(x)
    return x + a(h) + m(h)


def b2t(x, a, m, norms, _):
    h = norms.pop(0)(x + a(x))
    return norms.pop(0)(x + h + m(h))


EQUATIONS = {
    "pre": each_sublayer(pre),
    "post": each_sublayer(post),
    "sandwich": each_sublayer(sandwich),
    "branch-post": each_sublayer(lambda x, f, n, _: x + n.pop(0)(f(x))),
    "deepnorm": each_sublayer(lambda x, f, n, _: n.pop(0)(2 * x + f(x))),
    "mix": each_sublayer(lambda x, f, n, k: (post if k <= 2 else pre)(x, f, n, k)),
    "scaled-pre": each_sublayer(lambda x, f, n, k: x + f(n.pop(0)(x) / math.sqrt(k))),
    "keel": each_sublayer(keel),
    "rezero": each_sublayer(lambda x, f, n, _: x + 0.3 * f(x)),
    "parallel": parallel,
    "b2t": b2t,
    "hybrid": lambda x, a, m, norms, _: (h := norms.pop(0)(x + a(x))) + m(h),
}


def built(name):
    return build_model(ModelSpec(depth=DEPTH, width=16), BUILT_IN[name], torch.ones(9), 0)


@pytest.mark.parametrize("name", EQUATIONS)
def test_every_block_follows_its_equation(name):
    torch.manual_seed(0)
    for number, block in enumerate(built(name).blocks, start=1):
        with torch.no_grad():
            for parameter in block.parameters():
                parameter.normal_(0, 0.5) if parameter.ndim else parameter.fill_(0.3)
        x, norms = torch.randn(2, 5, 16), list(block.norms)
        expected = EQUATIONS[name](x, block.attention, block.mlp, norms, number)
        torch.testing.assert_close(block(x), expected)
        assert not norms


def test_which_placements_have_a_final_norm():
    without = {name for name in BUILT_IN if isinstance(built(name).final_norm, torch.nn.Identity)}
    assert without == {"post", "deepnorm", "keel", "rezero", "b2t", "admin", "resi-dual"}


def test_rezero_starts_as_the_identity_with_one_gate_a_block():
    block, x = built("rezero").blocks[0], torch.randn(1, 4, 16)
    assert torch.equal(block(x), x)
    assert [name for name, p in block.named_parameters() if p.ndim < 2] == ["learned.gate"]
