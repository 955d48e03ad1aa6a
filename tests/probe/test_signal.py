import math

import pytest
import torch
from torch import nn
from watched import snapshot_of

from normlab.probe.signal import sample, signal
from normlab.probe.weights import WeightChange


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def signal_of(*streams, keep=None):
    return signal([sample(stream).without_padding(keep) for stream in streams]).item()


@pytest.mark.parametrize("share", [0.5, 1e-3, 1e-8, 1e-12])
def test_it_recovers_a_planted_share_however_small(share):
    common = torch.randn(32, 256)
    stream = math.sqrt(1 - share) * common + math.sqrt(share) * torch.randn(16, 32, 256)
    assert signal_of(stream) == pytest.approx(share, rel=0.05, abs=0)


def test_it_is_torchs_variance_between_examples_over_the_mean_square():
    stream = (torch.randn(5, 7, 3) + 2).double()
    assert signal_of(stream) == pytest.approx(
        (stream.var(0).mean() / stream.square().mean()).item()
    )


def test_a_stream_that_varies_only_with_position_has_none():
    assert signal_of(torch.randn(1, 9, 8).expand(4, 9, 8)) < 1e-15


def test_batches_of_one_add_up_to_their_batch_and_one_alone_says_nothing():
    stream = torch.randn(4, 6, 8) + 1
    assert signal_of(*stream.split(1)) == pytest.approx(signal_of(stream))
    assert math.isnan(signal_of(stream[:1]))


def test_padding_neither_adds_nor_dilutes_it():
    stream, keep = torch.randn(4, 6, 8) + 1, torch.arange(10).expand(4, 10) < 6
    padded = torch.cat([stream, 100 * torch.randn(4, 4, 8)], dim=1)
    assert signal_of(padded, keep=keep) == pytest.approx(signal_of(stream))


def test_time_first_layers_read_as_batch_first_ones_even_when_both_axes_are_as_long():
    layers = [
        nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=first) for first in (True, False)
    ]
    layers[1].load_state_dict(layers[0].state_dict())
    x, signals = 0.1 * torch.randn(5, 5, 8) + torch.randn(5, 8), []
    for layer, batch in zip(layers, (x, x.transpose(0, 1)), strict=True):
        signals += snapshot_of(layer, [layer], batch).signal
    assert signals[0] == pytest.approx(signals[1], rel=1e-4) and signals[0] < 0.05


def test_the_head_is_what_the_last_matrix_reads():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    nn.init.constant_(model[1].bias, 8.0)
    snapshot = snapshot_of(model, [model[0]], torch.randn(8, 4))
    assert snapshot.signal[0] > 0.1 and snapshot.head < 1e-12


def test_the_relative_update_is_the_change_over_the_size():
    layer = nn.Linear(300, 300)
    change, before = WeightChange([layer]), layer.weight.detach().clone()
    layer.weight.data += 1e-3 * torch.randn(300, 300).sign()
    truth = ((layer.weight - before).norm() / before.norm()).item()
    assert [*map(float, change.relative_sizes([layer]))] == pytest.approx([truth], rel=0.05)
