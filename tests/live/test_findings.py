"""Each planted fault gets its own finding, and its harmless look-alike gets none."""

import gc
import re

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from watched import BAD_RATE, GOOD_RATE, batch, codes, fresh, loss_of, only, train, watch

import normlab


def watched(model, optimizers, steps=40, replay=False, **options):
    with watch(replay=replay) as watcher:
        train(model, optimizers, steps, **options)
    return watcher


def sound(**options):
    return fresh(GOOD_RATE, depth=2, **options)


def warmup(optimizer, steps):
    return lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / steps))


def test_a_collapse_after_a_short_warmup_names_the_warmup():
    model, optimizers = fresh(0.1)
    schedule = warmup(optimizers[0], 4)
    text = only(watched(model, optimizers, after_step=lambda _: schedule.step()), "signal-lost")
    assert "The rate rose to 0.1 over 4 steps" in text and "lengthen the warmup to 200" in text


def test_a_collapse_in_the_head_does_not_blame_the_blocks():
    model, optimizers = sound(pre=True, dropout=0.0)
    model.head = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), model.head)
    model.head[0].requires_grad_(False)

    def saturate(step):
        model.head[0].bias.data += 30 * (step == 10)

    text = only(watched(model, optimizers, after_step=saturate), "signal-lost")
    assert text.startswith("Since step 12 ") and "in the head, after the last block" in text


def test_a_harmless_plateau_hears_nothing(capsys):
    watcher = watched(*fresh(3e-5, depth=2), steps=130)
    assert (watcher.status, codes(watcher)) == ("plateau", [])
    assert capsys.readouterr().err == "normlab: plateau after 130 steps.\n"


@pytest.mark.parametrize(
    ("length", "steps_every", "cause"),
    [
        (1000, 10_000, "has not changed in any of 24 steps"),
        (1000, 10, "has changed in only 2 of 24 steps"),
        (100_000, 1, None),
    ],
)
def test_a_warmup_that_is_not_stepped_is_stuck_and_a_long_one_is_not(length, steps_every, cause):
    model, optimizers = sound()
    schedule = warmup(optimizers[0], length)
    watcher = watched(model, optimizers, after_step=lambda n: n % steps_every or schedule.step())
    assert cause in only(watcher, "rate-stuck") if cause else codes(watcher) == []


@pytest.mark.parametrize(("length", "expected"), [(3, ["rate-stuck"]), (40, [])])
def test_a_decay_that_counts_epochs_is_stuck_and_one_that_ends_with_the_run_is_not(
    length, expected
):
    model, optimizers = sound()
    schedule = lr_scheduler.PolynomialLR(optimizers[0], total_iters=length)
    assert codes(watched(model, optimizers, after_step=lambda _: schedule.step())) == expected


def test_a_head_replaced_after_the_optimizer_was_made_is_not_trained():
    model, optimizers = sound()
    model.head = nn.Linear(16, 32)
    text = only(watched(model, optimizers), "weights-not-trained")
    assert "2 trainable tensors, such as head.weight: no optimizer has them" in text


def test_layers_in_a_plain_list_are_not_trained():
    model, optimizers = sound()
    hidden = [nn.Linear(16, 16)]
    model.head.register_forward_pre_hook(lambda _, inputs: hidden[0](inputs[0]))
    assert "an unregistered Linear" in only(watched(model, optimizers), "weights-not-trained")


def test_a_detached_block_is_not_trained():
    model, optimizers = sound()
    model.blocks[0].register_forward_hook(lambda *call: call[-1].detach())
    text = only(watched(model, optimizers), "weights-not-trained")
    assert "such as blocks.0." in text and "no gradient reaches them" in text


def test_updates_that_16_bit_weights_round_away_are_named():
    model, optimizers = fresh(1e-4, depth=2)
    assert "rounded away" in only(watched(model.bfloat16(), optimizers), "weights-not-trained")


def test_frozen_and_unused_weights_are_no_fault():
    model, _ = sound()
    model.blocks[0].requires_grad_(False)
    model.pooler = nn.Linear(16, 16)
    assert codes(watched(model, [torch.optim.AdamW(model.parameters(), GOOD_RATE)])) == []


class Root(nn.Module):
    """The root of a negative number from its sixth step on, or of zero."""

    def __init__(self, value):
        super().__init__()
        self.value, self.is_on = value, False

    def forward(self, x):
        return x + (0 * x + self.value).sqrt() if self.is_on else x


@pytest.mark.parametrize(
    ("value", "replay", "origin"),
    [
        (-1, False, "the loss is nan. The weights were finite"),
        (-1, True, "the loss is nan. It first arises in blocks.1.dropout (Root)"),
        (0, False, "in the backward pass, at or just after blocks.1."),
    ],
)
def test_the_first_nan_is_located(value, replay, origin):
    model, optimizers = sound()
    root = model.blocks[1].dropout = Root(value)
    watcher = watched(
        model, optimizers, 40, replay, after_step=lambda n: setattr(root, "is_on", n >= 5)
    )
    text = only(watcher, "non-finite")
    assert text.startswith("At step 6 ") and origin in text and watcher.status == "diverged"


def test_a_batch_without_labels_does_no_harm_and_is_no_fault():
    model, [optimizer] = sound()
    with normlab.watch(out=False, stop=True) as watcher:
        for step in range(10):
            tokens, targets = batch()
            loss_of(model(tokens), targets.fill_(-100) if step == 3 else targets).backward()
            optimizer.step(), optimizer.zero_grad()
    assert codes(watcher) == []
    assert (watcher.status, watcher.result().steps) == ("plateau", 10)


def test_overflows_that_a_scaler_skips_are_no_fault():
    model, [optimizer] = sound()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**28)
    with normlab.watch(out=False) as watcher:
        for _ in range(30):
            tokens, targets = batch()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model(tokens), targets)
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    result = watcher.result()
    assert result.findings == [] and 10 < result.steps < 30
    assert all(2 < reading["loss"] < 4 for reading in result.readings[1:])


def test_growing_attention_logits_are_located():
    model, optimizers = sound()

    def grow(_):
        model.blocks[1].self_attn.in_proj_weight.data[:32] *= 1.15

    watcher = watched(model, optimizers, after_step=grow)
    text = only(watcher, "attention-logits-grow")
    assert "in block 2" in text and "QK-norm" in text and watcher.status == "failing"


def test_a_loss_that_explodes_and_stays_finite_has_diverged():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1), torch.randn(64, 4)
    optimizer = torch.optim.SGD(model.parameters(), 1.1)
    with normlab.watch(out=False) as watcher:
        for _ in range(40):
            model(x).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
    assert "over 100 times its first value" in only(watcher, "loss-explodes")
    assert watcher.status == "diverged"


def test_a_deep_stack_of_fresh_batch_norms_is_no_collapse():
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(8), nn.ReLU()) for _ in range(20)]
    model = nn.Sequential(nn.Embedding(32, 16), *layers, nn.Linear(16, 32))
    watcher = watched(model, [torch.optim.Adam(model.parameters())], steps=8, replay=True)
    assert codes(watcher) == [] and watcher.result().readings[0]["head"] > 1e-3


def test_relus_that_have_all_died_are_a_collapse():
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 32))

    def kill(step):
        model[1].bias.data -= 100 * (step == 10)

    watcher = watched(model, [torch.optim.Adam(model.parameters())], after_step=kill)
    assert only(watcher, "signal-lost").startswith("Since step 12 ")


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ("backward zero_grad step", "gone by the update"),
        ("step", "Call loss.backward()"),
        ("backward zero_grad", "Call optimizer.step()"),
        ("backward stale", "no optimizer has them"),
    ],
)
def test_a_loop_that_moves_no_weight_is_told_why(calls, cause):
    (_, [stale]), (model, [optimizer]) = sound(), sound()
    with normlab.watch(out=False) as watcher:
        for _ in range(40):
            tokens, targets = batch()
            loss = loss_of(model(tokens), targets)
            for name in calls.split():
                owner = {"backward": loss, "stale": stale}.get(name, optimizer)
                getattr(owner, name.replace("stale", "step"))()
    assert cause in only(watcher, "weights-not-trained")


def test_a_run_resumed_late_in_its_decay_is_not_stuck():
    model, optimizers = sound()
    schedule = lr_scheduler.MultiStepLR(optimizers[0], [2, 4])
    train(model, optimizers, 8, after_step=lambda _: schedule.step())
    assert codes(watched(model, optimizers, after_step=lambda _: schedule.step())) == []


def test_a_short_run_hears_at_its_end_of_a_block_that_no_optimizer_has():
    model, _ = sound()
    own = [w for name, w in model.named_parameters() if not name.startswith("blocks.1")]
    watcher = watched(model, [torch.optim.AdamW(own, GOOD_RATE)], steps=12)
    assert "such as blocks.1." in only(watcher, "weights-not-trained")
    assert watcher.status == "failing"


def test_the_remedy_for_a_collapse_can_be_followed_as_worded():
    def run(lr=BAD_RATE / 3, steps=1, automatic="", length=200):
        model, [optimizer] = fresh(lr, depth=10)
        scheduler = warmup(optimizer, steps)
        if automatic:
            scheduler = eval(automatic, {"normlab": normlab}, locals())
        return watched(model, [optimizer], length, after_step=lambda _: scheduler.step())

    remedy = run(length=40).result().findings[0]["remedy"]
    lower, steps = re.search(r"the rate to (\S+), or try a warmup of (\d+) steps", remedy).groups()
    automatic = re.search(r"normlab.AutoWarmup\(.*?\)", remedy)[0]
    followed = run(steps=int(steps)), run(float(lower)), run(automatic=automatic)
    assert [watcher.status for watcher in followed] == ["learning"] * 3


@pytest.mark.parametrize("steps", [12, 40])
def test_a_finding_stands_after_the_script_has_dropped_its_model(steps):
    def main():
        model, optimizers = sound()
        model.head = nn.Linear(16, 32)
        train(model, optimizers, steps)

    with watch() as watcher:
        main(), gc.collect()
    assert "head.weight" in only(watcher, "weights-not-trained") and watcher.status == "failing"


def test_weights_that_join_the_optimizer_later_end_their_finding():
    model, _ = sound()
    optimizer = torch.optim.AdamW(model.head.parameters(), GOOD_RATE)
    rest = {"params": [w for name, w in model.named_parameters() if "head" not in name]}
    watcher = watched(
        model, [optimizer], 70, after_step=lambda n: n == 40 and optimizer.add_param_group(rest)
    )
    assert watcher.result().findings[0]["until"] == 48 and watcher.status != "failing"


def test_a_last_block_that_the_head_does_not_read_is_no_fault():
    model, optimizers = sound()
    model.blocks[1].register_forward_hook(lambda _, inputs, __: inputs[0])
    assert codes(watched(model, optimizers)) == []


def test_a_loop_that_keeps_copying_its_model_gets_few_verdicts(capsys):
    with watch():
        for _ in range(14):
            train(*fresh(GOOD_RATE, depth=2), 6)
    errors = capsys.readouterr().err
    assert errors.count("after 6 steps") <= 9 and "No more are watched" in errors
