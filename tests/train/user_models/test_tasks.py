"""A user's own batches, loss and optimizer."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import saved
from own_targets import trained, validated
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from normlab import InputError, Task
from normlab.train.user_models.task_problem import BatchStream

pytestmark = pytest.mark.slow


def points(count=40):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(0))
    return x, x.sum(1, keepdim=True)


def squared_error(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def regression(**changes):
    def model():
        return nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.Linear(8, 1))

    return Task(**{"model": model, "batches": [points()], "loss": squared_error} | changes)


def noisy_batch(_step=None):
    x = torch.randn(4, 3) + random.random() + np.random.rand()
    return x, x.sum(1, keepdim=True)


def some_batches():
    yield from (noisy_batch() for _ in range(5))


BATCHES = {
    "list": [points(4), points(6), points(8)],
    "of the step": lambda step: noisy_batch(step),
    "one a call": noisy_batch,
    "generator function": some_batches,
    "loader": DataLoader(TensorDataset(*points()), 8, shuffle=True),
    "loader function": lambda: DataLoader(TensorDataset(*points()), 8, shuffle=True),
}


@pytest.mark.parametrize("form", BATCHES)
def test_a_task_resumes_bit_for_bit_with_any_form_of_batches(corpus, form):
    task = regression(
        batches=BATCHES[form], optimizer=lambda m, lr: torch.optim.NAdam(m.parameters(), lr)
    )
    undisturbed = trained(task, corpus)
    assert trained(task, corpus, stop_at=7) is None
    resumed = trained(task, corpus)
    assert (resumed.resumed_from_step, resumed.curve) == (7, undisturbed.curve)
    assert resumed.loss == undisturbed.loss < undisturbed.initial_loss


def holding(buffer):
    def model():
        layer = nn.Linear(3, 1)
        layer.register_buffer("constant", buffer())
        return layer

    return model


def channels_last():
    convolution = nn.Conv2d(3, 1, 3, padding=1).to(memory_format=torch.channels_last)
    return nn.Sequential(nn.Unflatten(1, (3, 1, 1)), convolution, nn.Flatten())


@pytest.mark.parametrize("model", [channels_last, holding(lambda: torch.ones(1).expand(4))])
def test_a_task_resumes_bit_for_bit_however_its_tensors_lie_in_memory(corpus, model):
    undisturbed = trained(regression(model=model), corpus)
    assert trained(regression(model=model), corpus, stop_at=7) is None
    resumed = trained(regression(model=model), corpus)
    assert (resumed.resumed_from_step, resumed.loss) == (7, undisturbed.loss)


def test_a_loader_with_its_own_generator_is_reshuffled_each_pass_and_alike_for_each_arm():
    loader = DataLoader(range(9), 9, shuffle=True, generator=torch.Generator())

    def passes(seed):
        stream = BatchStream(loader, seed)
        return [stream.at(number).tolist() for number in range(2)]

    assert passes(0) == passes(0) != passes(1)
    assert passes(0)[0] != passes(0)[1]


def test_a_tasks_score_weighs_examples_not_batches(corpus):
    x, y = points()
    whole, split = [(x, y)], [(x[:1], y[:1]), (x[1:], y[1:])]
    losses = [trained(regression(validation=v), corpus).loss for v in (whole, split)]
    assert losses[0] == pytest.approx(losses[1])


def test_the_schedule_scales_each_group_of_an_own_optimizer(corpus):
    def optimizer(model, lr):
        groups = [
            {"params": model[0].parameters()},
            {"params": model[2].parameters(), "lr": lr / 10},
        ]
        made = torch.optim.SGD(groups, lr)
        made.register_step_pre_hook(
            lambda o, *_: saved(json.dumps([g["lr"] for g in o.param_groups]), "rates") and None
        )
        return made

    trained(
        regression(optimizer=optimizer), corpus, {"train.warmup": 4, "train.lr": 0.1}, stop_at=2
    )
    assert json.loads(Path("rates").read_text()) == pytest.approx([0.05, 0.005])


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": lambda m, lr: torch.optim.SGD([{"params": m.parameters(), "rule": len}], lr)},
        {"model": holding(lambda: torch.eye(3).to_sparse())},
        {"model": holding(lambda: torch.ones(3, dtype=torch.complex128))},
    ],
)
def test_a_run_that_cannot_be_saved_still_finishes_and_says_so(corpus, changes):
    notes = []
    assert trained(regression(**changes), corpus, stop_at=3, notes=notes).steps_trained == 12
    assert len(notes) == 1 and "will start again" in notes[0]


def test_a_cross_entropy_is_told_from_a_loss_in_its_own_units(corpus):
    def classify(model, batch):
        return nn.functional.binary_cross_entropy_with_logits(model(batch[0]), 1.0 * (batch[1] > 0))

    assert not validated(regression(), corpus).in_nats
    assert validated(regression(loss=classify), corpus).in_nats
    assert validated(regression(in_nats=True), corpus).in_nats


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": nn.Linear(3, 1)}, "function that builds one"),
        ({"batches": iter([])}, "only once"),
        ({"batches": 3}, "must be a list"),
        ({"batches": []}, "no batches"),
        ({"loss": lambda model, batch: model(batch[0])}, r"not shape \(40, 1\)"),
        ({"loss": lambda model, batch: 0.5}, "not float"),
        ({"loss": lambda m, b: -squared_error(m, b), "in_nats": False}, "below zero"),
        ({"optimizer": lambda m, lr: torch.optim.SGD(m.parameters(), 0.1)}, "ignores the rate"),
        ({"optimizer": lambda m, lr: None}, "must return a torch optimizer"),
    ],
)
def test_a_faulty_task_is_refused(corpus, changes, message):
    with pytest.raises(InputError, match=message):
        trained(regression(**changes), corpus)


def test_a_loss_may_use_up_its_batch(corpus):
    def wasteful(model, batch):
        return nn.functional.mse_loss(model(batch["x"].mul_(2)), batch.pop("y"))

    x, y = points()
    run = trained(regression(batches=[{"x": x, "y": y}], loss=wasteful), corpus)
    assert run.loss == trained(regression(batches=[(2 * x, y)]), corpus).loss


def test_a_loss_may_take_gradients_itself(corpus):
    def slope_error(model, batch):
        x = batch[0].requires_grad_()
        [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope - 1).square().mean()

    run = trained(regression(loss=slope_error), corpus)
    assert run.loss < run.initial_loss


def test_complex_weights_train(corpus):
    task = regression(
        model=lambda: nn.Linear(3, 1, dtype=torch.cfloat),
        loss=lambda model, batch: (model(batch[0].cfloat()) - batch[1]).abs().mean(),
    )
    run = trained(task, corpus)
    assert run.loss < run.initial_loss


def test_a_module_that_merges_its_weights_for_evaluation_goes_on_training(corpus):
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

        def forward(self, x):
            assert not (self.merged and self.training)
            return super().forward(x)

    run = trained(regression(model=lambda: Merging(3, 1)), corpus)
    assert run.loss == trained(regression(model=lambda: nn.Linear(3, 1)), corpus).loss


def test_a_function_may_return_its_batches_as_a_long_list_of_tensors():
    stream = BatchStream(lambda: torch.arange(20).split(2), 0)
    assert [stream.at(number).tolist() for number in (0, 9, 10)] == [[0, 1], [18, 19], [0, 1]]


def test_persistent_workers_carry_nothing_over_from_the_run_before():
    loader = DataLoader(
        range(2), num_workers=1, persistent_workers=True, collate_fn=lambda _: torch.rand(())
    )
    assert BatchStream(loader, 0).at(2) == BatchStream(loader, 0).at(2)


def test_changed_batches_rename_a_task_even_if_no_file_shows_it(corpus, monkeypatch):
    task = regression(batches=lambda: points(int(os.environ["POINTS"])))
    names = []
    for count in ("5", "5", "6"):
        monkeypatch.setenv("POINTS", count)
        names.append(validated(task, corpus).id)
    assert names[0] == names[1] != names[2]


def test_batches_that_never_repeat_leave_a_task_its_name(corpus):
    task = regression(batches=lambda: points(np.random.default_rng().integers(2, 999)))
    assert validated(task, corpus).id == validated(task, corpus).id


def test_swapping_two_files_that_a_model_maps_renames_it(corpus):
    def model():
        return nn.Linear(3, 1 + 0 * sum(int(np.memmap(name)[0]) for name in (".cache/a", "b")))

    saved("1", ".cache/a"), saved("2", "b")
    before = validated(regression(model=model), corpus).id
    saved("2", ".cache/a"), saved("1", "b")
    assert validated(regression(model=model), corpus).id != before
