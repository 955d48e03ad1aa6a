"""The gain that is read from a loss's graph, against the same number computed outright."""

import pytest
import torch
from torch.nn import functional

from normlab.probe.courier import fetched
from normlab.probe.gain import RowLayout, read_loss

EXAMPLES, SHIFT = 6, 2


def gain_of(loss):
    found = read_loss(loss, RowLayout(EXAMPLES))
    tally = found.tally(fetched(found.tensors))
    return tally and tally.pairs and tally.gain / tally.pairs


def flat(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


SPELLINGS = {
    "flattened": flat,
    "scaled and summed with another": lambda x, y: 65536 * (flat(x, y) / 4 + x.square().mean()),
    "classes first": lambda x, y: functional.cross_entropy(x.mT, y),
    "time first": lambda x, y: flat(x.transpose(0, 1).contiguous(), y.T),
    "smoothed": lambda x, y: flat(x, y, label_smoothing=0.1),
    "unreduced": lambda x, y: flat(x, y, reduction="none").view(y.shape).sum(1).mean(),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_cross_entropy_in_any_spelling(name):
    torch.manual_seed(0)
    labels = torch.randint(7, (EXAMPLES, 5))
    logits = (torch.randn(EXAMPLES, 5, 7) + functional.one_hot(labels, 7)).requires_grad_()
    truth = flat(logits, labels.roll(SHIFT, 0)) - flat(logits, labels)
    assert gain_of(SPELLINGS[name](logits, labels)) == pytest.approx(truth.item(), rel=1e-4)


@pytest.mark.parametrize(
    "loss",
    [
        functional.mse_loss,
        functional.huber_loss,
        functional.smooth_l1_loss,
        functional.binary_cross_entropy_with_logits,
    ],
)
def test_other_losses(loss):
    torch.manual_seed(0)
    targets = torch.rand(EXAMPLES, 3, 4)
    predictions = (targets + 0.1 * torch.randn_like(targets)).requires_grad_()
    truth = loss(predictions, targets.roll(SHIFT, 0)) - loss(predictions, targets)
    assert gain_of(loss(predictions, targets)) == pytest.approx(truth.item(), rel=1e-4)


def test_soft_labels_gain_in_the_same_proportion():
    torch.manual_seed(0)
    targets = torch.randn(EXAMPLES, 4).softmax(1)
    logits = (3 * targets).requires_grad_()
    loss = functional.cross_entropy(logits, targets)
    truth = functional.cross_entropy(logits, targets.roll(SHIFT, 0)) - loss
    assert 4 * gain_of(loss) == pytest.approx(truth.item(), rel=1e-4)


@pytest.mark.parametrize("ignored", [-100, 0, 255])
def test_a_model_that_knows_only_positions_and_padding_gains_nothing(ignored):
    torch.manual_seed(0)
    labels = (torch.arange(8) + torch.randint(1, 3, (EXAMPLES, 8))).where(
        torch.arange(8) < torch.randint(3, 9, (EXAMPLES, 1)), ignored
    )
    logits = 5.0 * functional.one_hot(torch.arange(8) + 1, 12).add(
        functional.one_hot(torch.arange(8) + 2, 12)
    )
    logits = logits.expand(EXAMPLES, 8, 12) * (labels != ignored)[..., None]
    assert gain_of(flat(logits.requires_grad_(), labels, ignore_index=ignored)) == pytest.approx(
        0, abs=1e-5
    )


def test_a_loss_written_by_hand_has_none():
    assert gain_of(torch.randn(EXAMPLES, requires_grad=True).square().mean()) is None
