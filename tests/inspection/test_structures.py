"""Stages, late tokens, and streams that split, join or mix. The cases are model-labelled."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import normlab

WIDTH = 16


def norm(x):
    return functional.layer_norm(x, x.shape[-1:])


def mlp(width=WIDTH, layer=nn.Linear):
    return nn.Sequential(layer(width, 40), nn.GELU(), layer(40, width))


class Attention(nn.Module):
    def __init__(self, out=WIDTH):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, out) for _ in range(3))

    def forward(self, x, context=None, turn=lambda x: x):
        context = x if context is None else context
        return (turn(self.q(x)) @ turn(self.k(context)).mT).softmax(-1) @ self.v(context)


class Model(nn.Module):
    """Two attentions, two MLPs and any other `parts`, run by `rule`."""

    def __init__(self, rule, **parts):
        super().__init__()
        self.rule = rule
        self.blocks = nn.ModuleList(nn.ModuleList([Attention(), mlp()]) for _ in range(2))
        for name, part in parts.items():
            setattr(self, name, part)

    def layers(self):
        return [layer for block in self.blocks for layer in block]

    def body(self, x):
        for layer in self.layers():
            x = x + layer(norm(x))
        return x

    def forward(self, *inputs):
        return self.rule(self, *inputs)


def merged_patches(m, x):
    x = m.reduce(norm(m.body(x).reshape(len(x), 3, 2 * WIDTH)))
    return norm(x + m.last(norm(x)))


def projected_skip(m, x):
    h = norm(m.body(x))
    x = m.project(h) + m.widen(h)
    return norm(x + m.last(norm(x)))


def late_class_token(m, x):
    token = m.token.expand(len(x), 1, WIDTH)
    both = norm(torch.cat([token, m.body(x)], 1))
    token = token + m.read(both[:, :1], both)
    return norm(token + m.last(norm(token)))


def split_and_joined(m, x):
    parts = m.body(x).split(3, dim=1)
    for attention, feed in m.later.blocks:
        h = norm(x := torch.cat(parts, 1))
        parts = (x + attention(h) + feed(h)).split(3, dim=1)
    return norm(parts[0])


def mixed_streams(m, x):
    x = torch.stack([x, x], 2)
    for layer in m.layers():
        mixed = (m.mix(norm(x)).tanh() + 1).mT @ x
        x = mixed[:, :, 1:] + layer(norm(mixed[:, :, 0])).unsqueeze(2)
    return norm(x.sum(2))


def convolutional_feed_forward(m, x):
    for (attention, _), feed in zip(m.blocks, m.feeds, strict=True):
        x = x + attention(norm(x))
        x = x + feed(norm(x).mT).mT
    return norm(x)


def token_mixing(m, x):
    for across, (_, feed) in zip(m.across, m.blocks, strict=True):
        x = x + across(norm(x).mT).mT
        x = x + feed(norm(x))
    return norm(x)


def norm_in_mid_block(m, x):
    for attention, feed in m.blocks:
        x = norm(x + attention(norm(x)))
        x = x + feed(x)
    return norm(x)


def dropped_tokens(m, x):
    for attention, feed in m.blocks:
        h = norm(x := x + attention(norm(x)))
        x = x + torch.cat([feed(h[:, :4]), h[:, 4:]], 1)
    return norm(x)


def two_post_norm_roads(m, x):
    for local, (attention, feed) in zip(m.local, m.blocks, strict=True):
        x = norm(x + local(x)) + norm(x + attention(x))
        x = norm(x + feed(x))
    return x


def closed(m, x):
    return norm(m.body(x))


def two_closed_stacks(m, x):
    return m.second(m.first(x))


def one_block_and_its_norm(m, x):
    attention, feed = m.blocks[0]
    x = x + attention(norm(x))
    return norm(x + feed(norm(x)))


def gated_parallel(m, x):
    gate, x = m.gate(x), m.embed(x)
    for attention, feed in m.blocks:
        h = norm(x)
        x = x + gate * (attention(h) + feed(h))
    return norm(x)


def block_with_a_tail(m, x):
    attention, feed = m.blocks[0]
    x = x + attention(norm(x))
    x = x + feed(norm(x))
    return x + m.local(norm(x).mT).mT


def with_a_tail():
    return Model(block_with_a_tail, local=convolutions(3)[0])


def projected_out_and_in(m, x):
    return norm(m.later.body(m.into(m.out(m.body(x)))))


def twice(make):
    return nn.ModuleList([make(), make()])


def convolutions(size):
    return twice(lambda: mlp(layer=lambda *widths: nn.Conv1d(*widths, size, padding="same")))


torch.manual_seed(0)
# The rule, its parts, and the truth: placement, blocks, sublayers, stacks, final norm.
CASES = [
    (
        merged_patches,
        {"reduce": nn.Linear(2 * WIDTH, WIDTH), "last": mlp()},
        ("pre", 3, 5, 2, True),
    ),
    (
        projected_skip,
        {"project": nn.Linear(WIDTH, 24), "widen": Attention(24), "last": mlp(24)},
        ("pre", 3, 6, 1, True),
    ),
    (
        late_class_token,
        {"token": nn.Parameter(torch.randn(1, 1, WIDTH)), "read": Attention(), "last": mlp()},
        ("pre", 3, 6, 2, True),
    ),
    (split_and_joined, {"later": Model(None)}, ("mixed", 4, 6, 1, True)),
    (mixed_streams, {"mix": nn.Linear(WIDTH, 3)}, ("pre", 2, 4, 1, True)),
    (convolutional_feed_forward, {"feeds": convolutions(1)}, ("pre", 2, 4, 1, True)),
    (convolutional_feed_forward, {"feeds": convolutions(3)}, ("pre", 2, 4, 1, True)),
    (token_mixing, {"across": twice(lambda: mlp(6))}, ("pre", 2, 4, 1, True)),
    (norm_in_mid_block, {}, ("mixed", 2, 4, 1, True)),
    (dropped_tokens, {}, ("pre", 2, 4, 1, True)),
    (
        two_post_norm_roads,
        {"local": twice(lambda: nn.Linear(WIDTH, WIDTH))},
        ("post", 2, 6, 1, False),
    ),
    (two_closed_stacks, {"first": Model(closed), "second": Model(closed)}, ("pre", 4, 8, 2, True)),
    (
        two_closed_stacks,
        {"first": Model(one_block_and_its_norm), "second": Model(one_block_and_its_norm)},
        ("mixed", 2, 4, 1, False),
    ),
    (
        lambda m, x: norm(m.second(m.first(x))),
        {"first": with_a_tail(), "second": with_a_tail()},
        ("pre", 2, 6, 1, True),
    ),
    (
        projected_out_and_in,
        {"later": Model(None), "out": nn.Linear(WIDTH, 8), "into": nn.Linear(8, WIDTH)},
        ("pre", 4, 8, 2, True),
    ),
    (
        gated_parallel,
        {"gate": nn.Linear(WIDTH, WIDTH), "embed": nn.Linear(WIDTH, WIDTH)},
        ("parallel", 2, 2, 1, True),
    ),
]
X = torch.randn(2, 6, WIDTH)


@pytest.mark.parametrize(("rule", "parts", "truth"), CASES)
def test_structure(rule, parts, truth):
    result = normlab.inspect(Model(rule, **parts), X)
    rows = result.sublayers
    blocks, stacks = (len({row[key] for row in rows}) for key in ("block", "stack"))
    assert (result.placement, blocks, len(rows), stacks, result.final_norm) == truth
    assert result.faults == [] and not result.embedding_norm


def test_taking_away_a_moving_average_begins_no_block():
    def decomposed(m, x):
        for layer in m.layers():
            x = x + layer(x)
            x = x - functional.avg_pool1d(x.mT, 3, 1, 1).mT
        return x

    rows = normlab.inspect(Model(decomposed), X).sublayers
    assert [row["block"] for row in rows if row["counted"]] == [1, 1, 2, 2]


def test_taking_away_a_season_is_not_counted():
    def decomposed(m, x):
        for layer in m.layers():
            x = x - torch.fft.irfft(torch.fft.rfft(x, dim=1)[:, :2], n=6, dim=1)
            x = norm(x + layer(x))
        return x

    result = normlab.inspect(Model(decomposed), X)
    assert result.placement == "post"
    assert [row["block"] for row in result.sublayers if row["counted"]] == [1, 1, 2, 2]


class Residual(nn.Module):
    def __init__(self, branch, skip=None):
        super().__init__()
        self.branch, self.skip = branch, skip or nn.Identity()

    def forward(self, x, *context):
        return self.skip(x) + self.branch(norm(x), *context)


class AlongTime(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mT).mT


def block_numbers(model, inputs=X):
    return [row["block"] for row in normlab.inspect(model, inputs).sublayers if row["counted"]]


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
def test_a_resnet_has_the_blocks_of_its_config(layer_type):
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32, 64], "depths": [2, 3, 2]}
    model = transformers.ResNetModel(transformers.ResNetConfig(layer_type=layer_type, **sizes))
    result = normlab.inspect(model, torch.randn(2, 3, 64, 64))
    assert result.placement == "branch-post"
    assert [row["block"] for row in result.sublayers] == [1, 2, 3, 4, 5, 6, 7]


def test_an_adapter_beside_a_layer_is_no_block():
    def rule(m, x):
        return norm(m.body(m.embed(x) + m.adapter(x)))

    model = Model(rule, embed=nn.Linear(WIDTH, WIDTH), adapter=mlp())
    assert [row["block"] for row in normlab.inspect(model, X).sublayers] == [1, 1, 2, 2]


def test_a_stage_of_convolutions_is_no_part_of_the_next_block():
    local = nn.Sequential(*(Residual(AlongTime(each)) for each in convolutions(3)))
    model = Model(lambda m, x: norm(m.body(m.local(x))), local=local)
    assert block_numbers(model) == [1, 2, 3, 3, 4, 4]


def test_a_convolution_before_attention_is_no_feed_forward():
    local = [Residual(AlongTime(each)) for each in convolutions(3)]
    assert block_numbers(nn.Sequential(*local, Residual(Attention()))) == [1, 2, 3]


def test_two_streams_that_share_their_layers_are_both_read():
    def rule(m, x, y):
        y = m.cross(y, x)
        return norm(m.cross(x, y))

    assert len(block_numbers(Model(rule, cross=Residual(Attention())), (X, -X))) == 2


def test_a_sum_that_is_not_read_makes_the_placement_unknown():
    odd = Residual(mlp(), skip=mlp())
    result = normlab.inspect(nn.Sequential(odd, Residual(Attention()), Residual(mlp())), X)
    assert result.placement == "unknown"
    assert "In 0 (1 sublayer)" in result.finding and "has no plain skip" in result.finding


def test_scores_that_are_summed_from_block_to_block_are_no_stream():
    def realformer(m, x):
        scores = 0
        for attention, feed in m.blocks:
            scores = scores + attention.q(x) @ attention.k(x).mT
            x = norm(x + scores.softmax(-1) @ attention.v(x))
            x = norm(x + feed(x))
        return x

    result = normlab.inspect(Model(realformer), X)
    assert (result.placement, len(result.sublayers)) == ("post", 4)


def test_a_norm_that_only_part_of_a_branch_s_result_has_passed_does_not_close_it():
    def rule(m, x):
        for (_, feed), local in zip(m.blocks, m.local, strict=True):
            inner = norm(feed(norm(x)))
            x = x + inner + local(inner.mT).mT
        return norm(x)

    local = twice(lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1))
    assert normlab.inspect(Model(rule, local=local), X).placement == "pre"


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_stem_has_no_sublayers(kind):
    model = Model(
        lambda m, x: norm(m.body(m.stem(x)[0])), stem=kind(WIDTH, WIDTH, batch_first=True)
    )
    result = normlab.inspect(model, X)
    assert (result.placement, len(result.sublayers), result.faults) == ("pre", 4, [])


def test_a_recurrent_layer_across_the_tokens_does_not_make_them_the_features():
    def rule(m, x):
        for _, feed in m.blocks:
            x = norm(x + m.back(m.across(x.mT)[0]).mT)
            x = norm(x + feed(x))
        return x

    model = Model(rule, across=nn.LSTM(6, 8, batch_first=True), back=nn.Linear(8, 6))
    assert normlab.inspect(model, X).faults == []


class CachesItsBias(Attention):
    """As in LeViT, eval mode reads a table that only `eval()` makes."""

    def train(self, mode=True):
        self.table = self.q.bias.detach()
        return super().train(mode)

    def forward(self, x):
        return super().forward(x + (self.q.bias if self.training else self.table))


def test_a_module_that_fails_in_eval_mode_is_read_in_training_mode():
    model = nn.Sequential(Residual(CachesItsBias()), Residual(mlp()), nn.Dropout(0.5))
    result = normlab.inspect(model, X)
    assert (result.placement, result.faults) == ("pre", ["missing-final-norm"])
    assert any("CachesItsBias failed in eval mode" in note for note in result.notes)
    assert all(each.training and not each._forward_pre_hooks for each in model.modules())
    with pytest.raises(normlab.InputError, match="failed on the inputs"):
        normlab.inspect(model, X[..., :5])


def test_a_stream_that_each_block_normalizes_lacks_no_final_norm():
    def opened(m, x):
        for attention, feed in m.blocks:
            x = (h := norm(x)) + attention(h)
            x = x + feed(norm(x))
        return x

    assert "missing-final-norm" not in normlab.inspect(Model(opened), X).faults


@pytest.mark.parametrize(("axis", "faults"), [(1, []), (3, ["norm-mixes-positions"])])
def test_an_image_as_wide_as_its_channels(axis, faults):
    def rule(m, x):
        for convolution in m.convolutions:
            x = x + convolution(norm(x.movedim(axis, -1)).movedim(-1, axis))
        return norm(x.mean((2, 3)))

    model = Model(rule, convolutions=twice(lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=1)))
    assert normlab.inspect(model, torch.randn(2, WIDTH, WIDTH, WIDTH)).faults == faults


def test_a_returned_temperature_is_no_loss():
    model = Model(lambda m, x: (norm(m.body(x)), m.heat.exp()), heat=nn.Parameter(torch.zeros(())))
    assert 0.1 < normlab.inspect(model, X).sublayers[0]["gradient"] < 100


def test_a_scale_in_a_parameter_list_is_not_read_as_its_index():
    def rule(m, x):
        for layer in m.layers():
            x = m.keep[0] * x + layer(norm(x))
        return norm(x)

    model = Model(rule, keep=nn.ParameterList([torch.full((WIDTH,), 0.5)]))
    first = normlab.inspect(model, X).sublayers[0]
    assert (first["formula"], first["skip_scale"]) == ("keep[0] * x + Attention(LayerNorm(x))", 0.5)


def test_qk_norm_is_seen_behind_rotary_angles_that_are_an_input():
    def rule(m, x, positions):
        angle = positions @ torch.arange(WIDTH).float()[None]
        for attention, _ in m.blocks:
            x = x + attention(
                norm(x), turn=lambda t: norm(t) * angle.cos() + norm(t).flip(-1) * angle.sin()
            )
        return norm(x)

    assert normlab.inspect(Model(rule), (X, torch.randn(6, 1))).qk_norm


class Stem(nn.Module):
    def __init__(self, first, to_tokens, positions=None):
        super().__init__()
        self.first, self.to_tokens, self.rest = first, to_tokens, Model(Model.body)
        self.positions = nn.Parameter(torch.zeros(1, positions or 1, WIDTH))

    def forward(self, x):
        return norm(self.rest(self.to_tokens(self.first, x) + self.positions))


class Denoiser(Stem):
    def forward(self, x, timestep, context):
        assert timestep.shape == (len(x),) and context.shape[2] == self.context_dim
        return super().forward(x)


def denoiser():
    model = Denoiser(nn.Conv2d(4, WIDTH, 2, 2), convolved)
    model.context_dim = 11
    return model


def input_layer_last():
    return Model(lambda m, x: norm(m.body(unshuffled(m.embed, x))), embed=nn.Linear(48, WIDTH))


def convolved(layer, x):
    return layer(x).flatten(2).mT


def unshuffled(layer, x):
    return layer(functional.pixel_unshuffle(x, 4).flatten(2).mT)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: Stem(nn.Linear(48, WIDTH), unshuffled), "(2, 3, 32, 32)"),
        (input_layer_last, "(2, 3, 32, 32)"),
        (lambda: Stem(nn.Conv2d(3, WIDTH, 32, 32), convolved, 144), "(2, 3, 384, 384)"),
        (lambda: Stem(nn.Conv3d(1, WIDTH, 8, 8), convolved, 27), "(2, 1, 24, 24, 24)"),
        (lambda: Stem(nn.Conv1d(1, WIDTH, 400, 320), convolved), "(2, 1, 8000)"),
        (lambda: Stem(nn.Linear(9, WIDTH), lambda f, x: f(x).view(2, 1, WIDTH)), "(2, 9)"),
        (denoiser, "(2, 5, 11)"),
    ],
)
def test_inputs_are_made_up_for_images_volumes_audio_tables_and_diffusion(build, shape):
    result = normlab.inspect(build())
    assert result.placement == "pre" and shape in " ".join(result.notes)
