import itertools

import pytest
import torch
from torch import nn

from normlab.probe.aside import SidePass
from normlab.probe.blocks import find_blocks
from normlab.probe.courier import fetched
from normlab.probe.recorder import Recorder, by_block, measure
from normlab.probe.signal import likeness, stream_size


def test_likeness_is_the_mean_cosine_over_pairs_of_different_tokens():
    stream = torch.randn(3, 6, 8, generator=torch.Generator().manual_seed(0)) + 0.5
    cosines = [
        torch.cosine_similarity(a, b, dim=0)
        for row in stream
        for a, b in itertools.combinations(row, 2)
    ]
    assert likeness(stream) == pytest.approx(torch.stack(cosines).mean().item(), abs=1e-6)
    assert likeness(torch.ones(1, 4, 3)) == pytest.approx(1)
    assert likeness(torch.eye(4)[None]) == 0


def test_stream_size_is_the_root_mean_square():
    assert stream_size(torch.tensor([[[3.0, -3.0], [3.0, 3.0]]])) == 3


def test_a_snapshot_matches_backward_and_leaves_no_trace():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 4))
    model[2].eval()
    x, state = torch.randn(2, 3, 4), torch.get_rng_state()
    snapshot = SidePass(model, [model[0], model[2]]).snapshot(
        [lambda: model(x).square().sum()], step=7
    )
    assert torch.equal(state, torch.get_rng_state())
    assert [module.training for module in model] == [True, True, False]
    assert all(p.grad is None for p in model.parameters())
    assert not model[0]._forward_hooks

    model.eval()(x).square().sum().backward()
    expected = [torch.cat([p.grad.flatten() for p in model[i].parameters()]).norm() for i in (0, 2)]
    assert snapshot.gradient == pytest.approx([norm.item() for norm in expected], rel=1e-5)


def test_a_recorder_listens_to_any_pass_and_runs_nothing_itself():
    model, calls = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), []
    model.register_forward_hook(lambda *_: calls.append(1))
    with Recorder(model, list(model)) as recorder:
        output = model(torch.randn(2, 3, 4))
    streams = by_block(fetched(measure([recorder])), 2)["stream"]
    assert streams[1] == pytest.approx(output.square().mean().sqrt().item(), rel=1e-5)
    assert calls == [1] and not model[0]._forward_hooks


def _layer(kind=nn.Sequential):
    return kind(nn.Linear(8, 8), nn.Linear(8, 8))


class A(nn.Sequential):
    pass


class B(nn.Sequential):
    pass


@pytest.mark.parametrize("kinds", [(A, A, B, A, A, B), (B, A, A), (A, B, A), (A, A)])
def test_every_layer_of_a_stack_is_a_block_whatever_its_class(kinds):
    blocks = [*map(_layer, kinds)]
    assert find_blocks(nn.Sequential(nn.Embedding(9, 8), *blocks, nn.Linear(8, 9))) == blocks
