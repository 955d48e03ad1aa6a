"""A run's status: on made-up signals, and on tasks whose use of their input is known."""

import math

import pytest
import torch
from own_targets import trained
from torch import nn
from torch.nn import functional

from normlab import Task
from normlab.core.readings import Snapshot
from normlab.probe.judging.trial import Score, TrialJudge

SKEWED = torch.tensor([0.85, 0.05, 0.05, 0.05])
SHORT = {"train.steps": 60, "train.lr": 0.05}


def course(last_signal, steps=800):
    def snapshot(step, signal):
        return Snapshot(step=step, gradient=[], stream=[1], likeness=[], signal=[0.5], head=signal)

    return TrialJudge(math.log(1030), [snapshot(0, 0.5), snapshot(steps, last_signal)])


@pytest.mark.parametrize(
    ("perplexity", "signal", "steps", "status"),
    [
        (60, 0.5, 800, "trained"),
        (360, 0.5, 800, "trained"),
        (362, 0.5, 800, "plateau"),
        (1028, 0.5, 10, "plateau"),
        (380, 1e-12, 10, "collapsed"),
        (380, 1e-4, 800, "collapsed"),
        (380, 1e-4, 50, "plateau"),
        (1100, 0.5, 800, "diverged"),
        (math.inf, 0.5, 800, "diverged"),
        (math.nan, 0.5, 800, "diverged"),
    ],
)
def test_a_small_gain_alone_is_no_collapse(perplexity, signal, steps, status):
    score = Score(math.log(perplexity), math.log(380), uniform=math.log(1024))
    assert course(signal, steps).outcome(score) == status


@pytest.mark.parametrize(
    ("first_gradients", "status"),
    [((1, 1e-4, 1e-5), "collapsed"), ((1, 1e-4, 0.5), "plateau"), ((1, 0.01, 0.01), "plateau")],
)
def test_a_gradient_that_stays_steep_tells_a_collapse_before_the_signal(first_gradients, status):
    snapshots = [
        Snapshot(step=8 * n, gradient=[first, 1], stream=[], likeness=[], signal=[0.5, 1e-6])
        for n, first in enumerate(first_gradients)
    ]
    judge = TrialJudge(math.log(1030), snapshots, stack_ends=[2])
    assert judge.status == "plateau"
    judge.weigh_gradients(snapshots)
    assert judge.status == status


class Classifier(nn.Module):
    def __init__(self, is_blind=False):
        super().__init__()
        self.is_blind, self.head = is_blind, nn.Linear(4, 4)

    def forward(self, x):
        return self.head(x * (not self.is_blind))


def skewed_labels(_step, rows=64):
    labels = torch.multinomial(SKEWED, rows, replacement=True)
    return functional.one_hot(labels, 4) + 0.1 * torch.randn(rows, 4), labels


def cross_entropy(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def test_learning_how_common_each_label_is_does_not_pass_for_training(corpus):
    run = trained(Task(lambda: Classifier(True), skewed_labels, cross_entropy), corpus, SHORT)
    entropy = -(SKEWED * SKEWED.log()).sum().item()
    assert run.status == "collapsed" and run.loss < run.initial_loss / 2
    assert run.baseline == pytest.approx(entropy, abs=0.08)


def test_labels_that_the_input_cannot_tell_leave_a_run_on_the_plateau(corpus):
    def unrelated(step):
        return torch.randn(64, 4), skewed_labels(step)[1]

    assert trained(Task(Classifier, unrelated, cross_entropy), corpus, SHORT).status == "plateau"


@pytest.mark.parametrize("rows", [64, 1])
def test_a_model_that_reads_its_input_beats_its_baseline(corpus, rows):
    held_out = [(functional.one_hot(y, 4).float(), y) for y in (torch.arange(64) % 4).split(rows)]
    task = Task(Classifier, skewed_labels, cross_entropy, validation=held_out)
    run = trained(task, corpus, SHORT | {"train.lr": 0.2})
    assert run.status == "trained" and run.baseline > math.log(4) > run.loss


def test_a_fine_tune_that_gains_little_has_trained(corpus):
    def pretrained():
        model = Classifier()
        model.head.weight.data = 4 * torch.eye(4)
        return model

    changes = {"train.steps": 10, "train.lr": 5e-5}
    run = trained(Task(pretrained, skewed_labels, cross_entropy), corpus, changes)
    assert run.status == "trained" and 0 < run.initial_loss - run.loss < 0.01


class Wandering(torch.optim.SGD):
    """Like a schedule-free optimizer, it trains at one point and is scored at another."""

    is_training = False

    def train(self):
        self.move(to_training=True)

    def eval(self):
        self.move(to_training=False)

    def move(self, to_training):
        for weight in self.param_groups[0]["params"]:
            weight.data[0] += 5 * (to_training - self.is_training)
        self.is_training = to_training

    def step(self):
        assert self.is_training


def test_a_schedule_free_optimizer_is_scored_in_its_eval_mode(corpus):
    def scored_with(optimizer):
        task = Task(Classifier, skewed_labels, cross_entropy, optimizer=optimizer)
        return trained(task, corpus, {"train.lr": 1e-9}).loss

    plain = scored_with(lambda model, lr: torch.optim.SGD(model.parameters(), lr))
    own = scored_with(lambda model, lr: Wandering(model.parameters(), lr))
    assert own == pytest.approx(plain, abs=1e-5)
