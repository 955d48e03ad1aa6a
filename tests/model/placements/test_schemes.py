"""Each scheme against a property that its paper states."""

import pytest
import torch
from torch.nn import functional

from normlab.core.spec import ModelSpec
from normlab.model.init import build_model
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.placements.connections import ManifoldConnection

VOCAB = 64
TOKENS = torch.randint(VOCAB, (8, 16), generator=torch.Generator().manual_seed(0))


def built(name, depth=4, seed=0, constants=None, **keys):
    spec = ModelSpec(depth=depth, width=32, context=16, placement_args=constants or {}, **keys)
    return build_model(spec, BUILT_IN[name], torch.ones(VOCAB), seed)


def streams(model):
    seen = []
    hooks = [b.register_forward_hook(lambda _, __, out: seen.append(out)) for b in model.blocks]
    model(TOKENS)
    for hook in hooks:
        hook.remove()
    return seen


def gradient_reaching_the_bottom(name, **keys):
    """Over that of the top block, once the branches are large and do not depend on the input."""
    model = built(name, depth=16, biases=True, init="xavier", **keys)
    draw = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for block in model.blocks:
            block.attention.out.bias.normal_(0, 3, generator=draw)
    functional.cross_entropy(model(TOKENS).flatten(0, 1), TOKENS.roll(1).flatten()).backward()
    first, *_, last = (block.mlp.out.weight.grad.norm() for block in model.blocks)
    return float(first / last)


@pytest.mark.parametrize("name", ["resi-dual", "b2t", "siamese"])
def test_the_extra_path_keeps_the_gradient_that_post_norm_loses(name):
    assert gradient_reaching_the_bottom("post") < 1e-4
    assert gradient_reaching_the_bottom(name) > 1e-2


def test_residuals_first_stream_is_post_norm_and_its_second_sums_the_branches():
    model, branches = built("resi-dual"), []
    for layer in (layer for block in model.blocks for layer in (block.attention, block.mlp)):
        layer.register_forward_hook(lambda _, __, out: branches.append(out))
    x, y = streams(model)[-1]
    torch.testing.assert_close(x, streams(built("post"))[-1])
    torch.testing.assert_close(y, model.embedding(TOKENS) + model.positions + sum(branches))


def test_siameses_first_stream_stays_bounded_while_its_second_grows():
    sizes = [(x.std(), y.std()) for x, y in streams(built("siamese", depth=16, init="xavier"))]
    assert max(x for x, _ in sizes) < 1.5
    assert sizes[-1][1] > 3 * sizes[0][1]


@pytest.mark.parametrize("qkv_norm", [True, False])
def test_hybrid_attention_does_not_depend_on_the_size_of_its_weights(qkv_norm):
    model = built("hybrid", constants={"qkv_norm": qkv_norm}, init="xavier", norm_eps=1e-12)
    attention, x = model.blocks[0].attention, torch.randn(2, 16, 32)
    before = attention(x)
    with torch.no_grad():
        attention.qkv.weight *= 10
    assert torch.allclose(attention(x), before, atol=1e-4) == qkv_norm


def test_admins_squared_skip_weights_add_up_the_variances_of_the_branches_below():
    model, variances = built("admin", depth=6, scale_embeddings=True), []
    layers = [layer for block in model.blocks for layer in (block.attention, block.mlp)]
    for layer in layers:
        layer.register_forward_hook(lambda _, __, out: variances.append(out.var().item()))
    model(TOKENS)
    skips = [w[0].item() ** 2 for block in model.blocks for w in block.holder.lend({}).w]
    assert skips[0] * 32 * 0.02**2 == pytest.approx(1, rel=0.1)
    assert skips[-1] - skips[1] == pytest.approx(sum(variances[1:-1]), rel=0.1)


def test_admin_damps_how_much_a_small_change_of_weights_moves_the_output():
    def change(name, seed, **constants):
        model = built(name, 24, seed, constants, init="xavier", scale_embeddings=True)
        before, draw = streams(model)[-1], torch.Generator().manual_seed(seed)
        with torch.no_grad():
            for weight in (w for w in model.blocks.parameters() if w.ndim == 2):
                weight += 1e-3 * torch.randn(weight.shape, generator=draw)
        return (streams(model)[-1] - before).var().item()

    for seed in range(3):
        assert change("admin", seed) < change("post", seed) / 2
    assert change("admin", 0, profiled=False) == pytest.approx(change("post", 0))


def test_layerscale_is_pre_norm_with_its_gains_folded_into_the_weights():
    scaled, plain = built("layerscale", constants={"start": 0.3}), built("pre")
    with torch.no_grad():
        for own, other in zip(scaled.blocks, plain.blocks, strict=True):
            for gain, layer in zip(
                own.holder.lend({}).g, (other.attention, other.mlp), strict=True
            ):
                assert gain.tolist() == pytest.approx([0.3] * 32)
                layer.out.weight *= gain.uniform_()[:, None]
    torch.testing.assert_close(scaled(TOKENS), plain(TOKENS))


@pytest.mark.parametrize("count", [1, 2, 4])
def test_hyper_connections_start_as_pre_norm(count):
    model = built("hyper", constants={"streams": count}, norm_eps=1e-12)
    assert streams(model)[0].shape == (8, 16, count, 32)
    torch.testing.assert_close(model(TOKENS), built("pre", norm_eps=1e-12)(TOKENS))


def disturbed_connection():
    torch.manual_seed(0)
    connection = ManifoldConnection(width=8, streams=4, iterations=20)
    with torch.no_grad():
        connection.static.normal_()
        connection.scales.uniform_(0.5, 2)
        connection.dynamic.normal_(0, 0.1)
    return connection


def test_mhcs_mixing_is_doubly_stochastic_through_any_depth():
    connection = disturbed_connection()
    mixes = [connection(torch.randn(2, 3, 4, 8))[1] for _ in range(30)]
    product = torch.eye(4)
    for mix in mixes:
        product = mix @ product
    for axis in (-1, -2):
        torch.testing.assert_close(product.sum(axis), torch.ones(2, 3, 4), atol=1e-2, rtol=0)
    assert (product >= 0).all()


def test_mhc_agrees_with_deepseek_v4_in_transformers():
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as theirs

    config = theirs.DeepseekV4Config(hidden_size=8, hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-9)
    reference, connection = theirs.DeepseekV4HyperConnection(config), disturbed_connection()
    reference.load_state_dict(
        {"fn": connection.dynamic, "base": connection.static, "scale": connection.scales}
    )
    x = torch.randn(2, 3, 4, 8)
    read, mix, write = connection(x)
    their_write, their_mix, collapsed = reference(x)
    torch.testing.assert_close((read * x).sum(2), collapsed)
    torch.testing.assert_close(write[..., 0], their_write)
    torch.testing.assert_close(mix, their_mix.mT)
