import math

import pytest
import torch
from helpers import built_in_trial
from torch import nn

from normlab.train.text_problems import validation_loss


def table_model(logits):
    """A model whose logits depend on the last token alone."""
    return nn.Embedding.from_pretrained(logits)


def test_perplexity_weighs_tokens_not_batches():
    def row(target, loss):
        probabilities = torch.full((5,), (1 - math.exp(-loss)) / 4)
        probabilities[target] = math.exp(-loss)
        return probabilities.log()

    model = table_model(torch.stack([row(1, 3), row(2, 3), row(3, 3), row(4, 1), row(0, 9)]))
    loss = validation_loss(model, torch.arange(5), context=3, batch=1)
    assert math.exp(loss) == pytest.approx(12.18, abs=0.005)


@pytest.mark.parametrize(("context", "batch"), [(1, 1), (7, 2), (10, 3), (100, 1), (200, 5)])
def test_every_token_but_the_first_is_scored_once(context, batch):
    torch.manual_seed(0)
    logits, tokens = torch.randn(9, 9), torch.randint(9, (101,))
    expected = -logits.log_softmax(-1)[tokens[:-1], tokens[1:]].mean().item()
    assert validation_loss(table_model(logits), tokens, context, batch) == pytest.approx(expected)


def test_uniform_logits_give_the_vocabulary_size():
    loss = validation_loss(table_model(torch.zeros(37, 37)), torch.arange(37), 8, 2)
    assert math.exp(loss) == pytest.approx(37)


def test_z_loss_is_minimized_but_not_reported(corpus):
    problem = built_in_trial({"model.depth": 1, "train.z_loss": 0.1}, corpus).problem
    problem.model = table_model(torch.zeros(8, 8))
    loss = problem.loss(torch.arange(8)[None])
    assert loss.reported.item() == pytest.approx(math.log(8))
    assert loss.objective.item() == pytest.approx(math.log(8) + 0.1 * math.log(8) ** 2)
