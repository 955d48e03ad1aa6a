"""Models that look as if they had a fault, and the second experiment that each fault needs."""

import pytest
import torch
from helpers import ROOT
from torch import nn

import normlab
from normlab.inspection.faults.confirming import Experiments

WIDTH = 32
X = torch.randn(3, 7, WIDTH, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.first, self.second = norm(WIDTH), norm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.attention(*[self.first(x)] * 3)[0]
        return x + self.mlp(self.second(x))


class Stack(nn.Module):
    def __init__(self, rule=lambda block, x, _: block(x), norm=nn.LayerNorm, head=None):
        super().__init__()
        self.rule, self.stem = rule, nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(norm) for _ in range(3))
        self.head = head or nn.LayerNorm(WIDTH)

    def forward(self, x, *more):
        x = start = self.stem(x)
        for block in self.blocks:
            x = self.rule(block, x, start, *more)
        return self.head(x)


def unknown(result):
    return " ".join(each["message"] for each in result.findings if each["code"] == "unknown")


@pytest.mark.parametrize(
    "rule", [lambda block, x, start: block(x + start), lambda block, x, start: block(x) + start]
)
def test_a_stack_that_adds_its_input_again_on_purpose_is_sound(rule):
    result = normlab.inspect(Stack(rule), X)
    assert (result.placement, result.faults, len(result.sublayers)) == ("pre", [], 6)


def by_edges(block, x, _, edges):
    messages = block.first(x)[edges[0]]
    x = x + block.attention.out_proj(torch.zeros_like(x).index_add(0, edges[1], messages))
    return x + block.mlp(block.second(x))


def by_adjacency(block, x, _, adjacency):
    x = x + block.attention.out_proj(adjacency @ block.first(x))
    return x + block.mlp(block.second(x))


@pytest.mark.parametrize(
    ("rule", "graph"),
    [
        (by_edges, torch.tensor([[0, 1, 2, 3, 4, 5, 6, 6], [1, 2, 3, 4, 5, 6, 0, 2]])),
        (by_adjacency, torch.rand(7, 7, generator=torch.Generator().manual_seed(0))),
    ],
)
def test_the_nodes_of_a_graph_are_no_batch(rule, graph):
    result = normlab.inspect(Stack(rule), (X[0], graph))
    assert (result.placement, result.faults) == ("pre", [])


@pytest.mark.parametrize("is_centred", [True, False])
@pytest.mark.parametrize("power", [0.25, 1, 2])
def test_a_norm_that_divides_by_another_power_of_the_variance_is_broken(power, is_centred):
    class Norm(nn.LayerNorm):
        def forward(self, x):
            x = x - x.mean(-1, keepdim=True) if is_centred else x
            return self.weight * x / (x.pow(2).mean(-1, keepdim=True) + 1e-5) ** power

    assert normlab.inspect(Stack(norm=Norm), X).faults == ["broken-norm"]


def test_where_the_two_experiments_disagree_it_is_unknown_and_says_why():
    head = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.LayerNorm(WIDTH))
    result = normlab.inspect(Stack(head=head), X, strict=True)
    assert result.faults == result.mismatches == []
    assert "missing-final-norm is unknown" in unknown(result) and "tripled" in unknown(result)
    assert normlab.inspect(Stack(head=head[0]), X).faults == ["missing-final-norm"]


def test_a_head_that_starts_at_zero_hides_no_missing_norm_and_stays_at_zero():
    head = nn.Linear(WIDTH, 4)
    nn.init.zeros_(head.weight)
    assert normlab.inspect(Stack(head=head), X).faults == ["missing-final-norm"]
    assert not head.weight.any()


def test_a_backward_pass_that_raises_only_in_eval_mode_is_no_fault():
    def refuse(_):
        raise TypeError("no random state was recorded")

    def rule(block, x, _):
        if not block.training and x.requires_grad:
            x.register_hook(refuse)
        return block(x)

    result = normlab.inspect(Stack(rule), X)
    assert result.faults == [] and "backward-fails is unknown" in unknown(result)


def test_without_weights_no_fault_is_confirmed():
    result = normlab.inspect(Stack(head=nn.Linear(WIDTH, 4)).to("meta"), X)
    assert result.faults == [] and "no weights to run" in unknown(result)


@pytest.mark.parametrize(
    "experiment",
    [
        Experiments.is_not_finite,
        Experiments.backward_raises,
        Experiments.output_has_no_gradient,
        Experiments.has_other_weights,
        lambda run: run.loss_is_large(-5e3, 8),
        lambda run: run.gives_probabilities(None, lambda values: values.min() >= 0),
    ],
)
def test_no_experiment_confirms_its_fault_in_a_sound_model(experiment):
    assert experiment(Experiments(Stack(), X))


def test_the_same_command_gives_the_same_measurements_and_leaves_the_random_state():
    readings = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        readings.append(normlab.inspect(f"{ROOT}/examples/encoder.py:stock").sublayers)
        assert torch.get_rng_state().equal(state)
    assert readings[0] == readings[1] and readings[0][0]["gradient"]
