import pytest
import torch
from torch import nn

from normlab.core.spec import ModelSpec
from normlab.model.init import build_model
from normlab.model.placements.built_in import BUILT_IN


def built(placement="pre", seed=0, frequencies=None, **keys):
    spec = ModelSpec(**{"depth": 2, "width": 128} | keys)
    frequencies = torch.ones(300) if frequencies is None else frequencies
    return build_model(spec, BUILT_IN[placement], frequencies, seed)


def spreads(model):
    block = model.blocks[1]
    query, _, value = block.attention.qkv.weight.chunk(3)
    matrices = [query, value, block.attention.out.weight, block.mlp.up.weight, block.mlp.out.weight]
    return [matrix.std().item() for matrix in matrices]


def torch_spreads(fill):
    shapes = [(128, 128)] * 3 + [(128, 512), (512, 128)]
    return [fill(nn.Linear(*shape).weight).std().item() for shape in shapes]


def test_each_scheme_has_its_published_scale():
    xavier, shrink = torch_spreads(nn.init.xavier_uniform_), (8 * 2) ** -0.25
    expected = {
        "normal": [0.02] * 5,
        "gpt2": [0.02, 0.02, 0.01, 0.02, 0.01],
        "xavier": xavier,
        "torch": torch_spreads(lambda weight: weight),
        "deepnorm": [xavier[0], *(shrink * spread for spread in xavier[1:])],
    }
    for scheme, scales in expected.items():
        assert spreads(built(init=scheme)) == pytest.approx(scales, rel=0.03), scheme


def test_the_deepnorm_rule_and_its_init_switch_separately():
    assert spreads(built("deepnorm")) == spreads(built("post", init="deepnorm"))
    assert spreads(built("deepnorm", init="normal")) == spreads(built("post"))


def test_arms_of_a_seed_share_their_weights_whatever_else_differs():
    plain, other = built("pre"), built("sandwich", depth=3, qk_norm=True, activation="swiglu")
    for name, weight in plain.named_parameters():
        assert torch.equal(weight, other.get_parameter(name)), name
    assert not torch.equal(plain.embedding.weight, built(seed=1).embedding.weight)
    assert not torch.equal(plain.blocks[0].mlp.up.weight, plain.blocks[1].mlp.up.weight)


@pytest.mark.parametrize("scheme", ["normal", "torch"])
def test_no_weight_comes_from_the_global_random_state(scheme):
    keys = {"init": scheme, "biases": True, "tie_embeddings": False, "output_bias": True}
    first, second = built(activation="swiglu", **keys), built(activation="swiglu", **keys)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_the_output_bias_starts_at_the_token_frequencies():
    frequencies = torch.tensor([0.5, 0.3, 0.2])
    model = built(frequencies=frequencies, output_bias=True)
    torch.testing.assert_close(model.output.bias.softmax(0), frequencies)


def test_the_parameter_estimate_is_close():
    for keys in ({}, {"activation": "swiglu", "tie_embeddings": False, "positions": "rotary"}):
        model = built(**keys)
        counted = sum(parameter.numel() for parameter in model.parameters())
        assert model.spec.parameters(300) == pytest.approx(counted, rel=0.005)
