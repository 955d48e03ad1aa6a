import copy
import gc
import math
import pickle
import threading
import weakref
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler
from watched import (
    BAD_RATE,
    GOOD_RATE,
    Model,
    are_identical,
    batch,
    fresh,
    global_hooks,
    loss_of,
    train,
)

import normlab
from normlab.core.text import percent
from normlab.probe.ramp import FALLBACK_STEPS
from normlab.probe.tensors import tensors_in

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _without_farewells_of_other_tests(capsys):
    """An unfinished warmup says so when it is collected."""
    gc.collect()
    capsys.readouterr()


def rates_of(model, optimizer, schedule, steps, **options):
    """The rate after each step. A step's batch and dropout depend on its number alone."""
    rates = []
    for _ in range(steps):
        torch.manual_seed(schedule.last_epoch)
        train(model, [optimizer], 1, **options)
        schedule.step()
        rates.append(schedule.get_last_lr()[0])
    return rates


def rates_alone(schedule, steps):
    """The rates of a schedule that needs no model."""
    rates = []
    for _ in range(steps):
        schedule.optimizer.step(), schedule.step()
        rates.append(schedule.get_last_lr()[0])
    return rates


def warmed(lr=GOOD_RATE, decay=None, **options):
    model, [optimizer] = fresh(lr, **options)
    return model, optimizer, normlab.AutoWarmup(optimizer, model, decay and decay(optimizer))


def pasted(code, optimizer):
    names = {"optimizer": optimizer, "torch": torch}
    exec(code, names)
    return names["scheduler"]


def test_a_model_that_collapses_without_it_learns_to_read_its_input():
    def input_gain(with_warmup):
        model, [optimizer] = fresh()
        schedule = (
            normlab.AutoWarmup(optimizer, model)
            if with_warmup
            else lr_scheduler.ConstantLR(optimizer, 1)
        )
        rates_of(model, optimizer, schedule, 150, rows=32)
        tokens, targets = batch(512)
        return (loss_of(model(tokens.roll(1, 0)), targets) - loss_of(model(tokens), targets)).item()

    assert abs(input_gain(False)) < 0.01 and input_gain(True) > 0.5


def test_a_riskier_rate_gets_a_longer_warmup():
    mild, risky = warmed(GOOD_RATE), warmed(BAD_RATE)
    shares = [rates_of(*run, 30)[-1] / run[2].base_lrs[0] for run in (mild, risky)]
    assert shares[0] > 2 * shares[1]


def test_measuring_changes_nothing():
    model, optimizer, schedule = warmed()
    rates = [schedule.get_last_lr()[0], *rates_of(model, optimizer, schedule, 30)]
    plain, [optimizer] = fresh(1.0)
    rates_of(plain, optimizer, lr_scheduler.LambdaLR(optimizer, rates.__getitem__), 30)
    assert are_identical(model, plain)


def test_it_tells_its_length_has_a_schedule_to_paste_and_then_leaves_no_hook(capsys):
    hooks = global_hooks()
    model, optimizer, schedule = warmed()
    assert global_hooks() - hooks
    assert isinstance(schedule, lr_scheduler.LRScheduler) and schedule.warmup_steps is None
    rates = rates_of(model, optimizer, schedule, 150)
    end = schedule.warmup_steps
    assert rates[end - 2] < GOOD_RATE == min(rates[end - 1 :]) and schedule.fallback is None
    said = capsys.readouterr().err
    assert said.startswith(f"normlab: The warmup took {end} steps.") and said.count("\n") == 1
    assert schedule.get_lr() == schedule.get_last_lr() == [GOOD_RATE]
    assert global_hooks() <= hooks
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks
    again = rates_alone(pasted(schedule.paste, fresh(GOOD_RATE)[1][0]), 150)
    assert again == pytest.approx(rates, rel=0.15)


def test_an_abandoned_one_leaves_no_global_hook():
    hooks = global_hooks()
    rates_of(*warmed(), 2)
    gc.collect()
    assert global_hooks() <= hooks


def test_an_unfinished_one_keeps_no_other_model_alive():
    unfinished, (other, optimizers) = warmed(), fresh()
    train(other, optimizers, 1)
    parts = weakref.WeakSet(other.modules())
    del other, optimizers
    gc.collect()
    assert not parts and unfinished[2].warmup_steps is None


DECAYS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 200),
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.99),
    "transformers": lambda optimizer: transformers.get_scheduler("linear", optimizer, 0, 200),
}


@pytest.mark.parametrize("decay", DECAYS.values(), ids=DECAYS)
def test_a_decay_is_multiplied_by_the_warmup_and_then_has_its_own_rates(decay):
    alone = rates_alone(decay(fresh(GOOD_RATE, depth=1)[1][0]), 120)
    model, optimizer, schedule = warmed(decay=decay, depth=1)
    rates, end = rates_of(model, optimizer, schedule, 120), schedule.warmup_steps
    assert rates[end - 1 :] == alone[end - 1 :]
    assert all(0 < a < b for a, b in zip(rates[: end - 1], alone, strict=False))


def test_the_groups_keep_their_relative_rates_even_one_that_is_added():
    model = Model(depth=1)
    groups = [{"params": model.blocks.parameters()}, {"params": model.head.parameters(), "lr": 0}]
    optimizer = torch.optim.AdamW(groups, 1e-3)
    schedule = normlab.AutoWarmup(optimizer, model)
    rates_of(model, optimizer, schedule, 2)
    optimizer.add_param_group({"params": model.embedding.parameters(), "lr": 3e-3})
    rates_of(model, optimizer, schedule, 1)
    first, frozen, added = schedule.get_last_lr()
    assert (frozen, added) == (0, pytest.approx(3 * first)) and first < 1e-3


@pytest.mark.parametrize(("rows", "stops"), [(8, [0, 3, 11, 110]), (4, [11])])
def test_it_resumes_bit_for_bit_from_a_file(rows, stops):
    options = {"decay": DECAYS["cosine"], "depth": 2}
    whole, expected = warmed(**options), []
    for stop in [*stops, 120]:
        expected += rates_of(*whole, stop - len(expected), rows=rows)
        torch.save([part.state_dict() for part in whole], f"{stop}.pt")
    for stop in stops:
        resumed = warmed(**options)
        for part, state in zip(resumed, torch.load(f"{stop}.pt"), strict=True):
            part.load_state_dict(state)
        assert rates_of(*resumed, 120 - stop, rows=rows) == expected[stop:]
        assert are_identical(whole[0], resumed[0]) and whole[2].paste == resumed[2].paste


@pytest.mark.parametrize(
    "options", [{"passes": 3}, {"dtype": torch.bfloat16}, {"dtype": torch.float16}, {"rows": 1}]
)
def test_other_loops_are_measured(options):
    model, optimizer, schedule = warmed(depth=2)
    rates = rates_of(model, optimizer, schedule, 30, **options)
    assert schedule.fallback is None and rates[-1] > 10 * rates[0]


def test_updates_that_a_scaler_skips_do_not_raise_the_rate():
    model = Model(depth=1)
    optimizer = torch.optim.AdamW(model.parameters(), GOOD_RATE, fused=True)
    schedule, scaler = normlab.AutoWarmup(optimizer, model), torch.amp.GradScaler("cpu")
    first, (tokens, targets) = schedule.get_last_lr(), batch(8)
    for _ in range(12):
        scaler.scale(loss_of(model(tokens), targets) * math.inf).backward()
        scaler.step(optimizer)
        scaler.update()
    assert schedule.get_last_lr() == first and schedule.fallback is None


def test_the_watcher_offers_it_for_a_collapse():
    with normlab.watch(out=False) as watcher:
        train(*fresh(), 12)
    assert "normlab.AutoWarmup(optimizer, model)" in watcher.result().findings[0]["remedy"]


def test_a_scheduler_that_is_stepped_once_an_epoch_warms_up_alike():
    expected = rates_of(*warmed(depth=1), 1)
    model, optimizer, schedule = warmed(depth=1)
    train(model, [optimizer], 1)
    assert schedule.get_last_lr() == expected


def test_a_model_that_cannot_be_run_again_gets_the_stated_ramp(capsys):
    class Fragile(Model):
        def forward(self, tokens):
            assert self.training, "only for training"
            return super().forward(tokens)

    model = Fragile(depth=1)
    optimizer = torch.optim.AdamW(model.parameters(), GOOD_RATE)
    schedule = normlab.AutoWarmup(optimizer, model)
    rates = rates_of(model, optimizer, schedule, 60)
    said = capsys.readouterr().err
    assert schedule.fallback == "unmeasured" and said.count("normlab:") == 1
    assert f"{FALLBACK_STEPS:,} steps" in said and "only for training" in said
    assert rates[-1] - rates[-2] == pytest.approx(GOOD_RATE / FALLBACK_STEPS)


def test_a_small_batch_that_cannot_be_copied_gets_it_too(capsys):
    class Locked(Model):
        def forward(self, tokens, _lock):
            return super().forward(tokens)

    model = Locked(depth=1)
    optimizer = torch.optim.AdamW(model.parameters(), GOOD_RATE)
    schedule = normlab.AutoWarmup(optimizer, model)
    train(lambda tokens: model(tokens, threading.Lock()), [optimizer], 10, rows=2)
    assert schedule.fallback == "unmeasured" and "cannot pickle" in capsys.readouterr().err


def test_a_head_that_is_called_apart_is_not_taken_for_the_model(capsys):
    model = nn.ModuleList([Model(depth=1), nn.Linear(32, 400)])
    optimizer = torch.optim.AdamW(model.parameters(), BAD_RATE)
    schedule = normlab.AutoWarmup(optimizer, model)
    train(lambda tokens: model[1](model[0](tokens)), [optimizer], 12)
    assert schedule.fallback == "unmeasured" and schedule.get_last_lr()[0] < BAD_RATE / 100
    assert "only its Linear was seen" in capsys.readouterr().err


def applied_rates(optimizer):
    """What each update really uses, seen from inside the step."""
    rates = []
    optimizer.register_step_pre_hook(
        lambda own, *_: rates.append([float(group["lr"]) for group in own.param_groups])
    )
    return rates


def test_a_second_one_on_the_same_optimizer_is_refused():
    model, optimizer, _schedule = warmed(depth=1)
    with pytest.raises(normlab.InputError, match="already has an AutoWarmup"):
        normlab.AutoWarmup(optimizer, model)


def test_a_rate_that_is_set_by_hand_is_the_decay_and_reads_back_as_written():
    model, optimizer, schedule = warmed(depth=1)
    applied, expected = applied_rates(optimizer), []
    for step in range(20):
        optimizer.param_groups[0]["lr"] = written = 3e-3 * (1 - step / 100)
        expected.append(schedule.get_last_lr())
        train(model, [optimizer], 1)
        assert optimizer.param_groups[0]["lr"] == written
    assert applied == expected and applied[0] == [3e-3 / 1024] and applied[-1][0] > 1e-3


def test_another_scheduler_beside_it_is_the_same_as_its_decay():
    expected = rates_of(*warmed(decay=DECAYS["exponential"], depth=1), 20)
    model, optimizer, schedule = warmed(depth=1)
    beside, rates = DECAYS["exponential"](optimizer), []
    for step in range(20):
        torch.manual_seed(step)
        train(model, [optimizer], 1)
        beside.step()
        rates += schedule.get_last_lr()
    assert rates == expected


def test_a_scripts_own_warmup_does_not_steepen_the_climb():
    alone = rates_of(*warmed(BAD_RATE), 80)
    own = lambda optimizer: lr_scheduler.LinearLR(optimizer, 1 / 40, total_iters=40)  # noqa: E731
    assert rates_of(*warmed(BAD_RATE, own), 80)[-1] == pytest.approx(alone[-1], rel=0.5)


def test_several_optimizers_get_one_share():
    model = Model(depth=2)
    matrices = {weight for weight in model.blocks.parameters() if weight.ndim == 2}
    first = torch.optim.SGD([w for w in model.parameters() if w in matrices], 0.1)
    second = torch.optim.AdamW([w for w in model.parameters() if w not in matrices], 2e-3)
    decays = [DECAYS["cosine"](each) for each in (first, second)]
    schedule = normlab.AutoWarmup([first, second], model, decays)
    applied = [applied_rates(each) for each in (first, second)]
    train(model, [first, second], 20, after_step=lambda _: schedule.step())
    assert [a / b for [a], [b] in zip(*applied, strict=True)] == pytest.approx([50] * 20)
    assert applied[0][:2] == [[0.1 / 1024], [pytest.approx(0.1 / 512, rel=1e-3)]]
    assert schedule.fallback is None and decays[1].last_epoch == 20


def test_a_tensor_rate_reaches_its_peak_in_a_group_that_is_added_too():
    model = Model(depth=1)
    rate = torch.tensor(GOOD_RATE)
    optimizer = torch.optim.AdamW(model.blocks.parameters(), rate)
    schedule, applied = normlab.AutoWarmup(optimizer, model), applied_rates(optimizer)
    train(model, [optimizer], 3)
    optimizer.add_param_group({"params": model.head.parameters()})
    train(model, [optimizer], 150)
    assert applied[3] == pytest.approx([GOOD_RATE / 128] * 2) and schedule.warmup_steps
    assert applied[-1] == pytest.approx([GOOD_RATE] * 2) and optimizer.param_groups[0]["lr"] is rate


@pytest.mark.filterwarnings("ignore")
def test_distributed_checkpoints_resume_it_bit_for_bit():
    expected, first, second = rates_of(*warmed(), 20), warmed(), warmed()
    rates = rates_of(*first, 5)
    weights, moments = copy.deepcopy(get_state_dict(*first[:2]))
    get_state_dict(*second[:2])  # it steps a fresh optimizer at a rate of zero
    set_state_dict(*second[:2], model_state_dict=weights, optim_state_dict=moments)
    assert second[2].get_last_lr() == [GOOD_RATE / 1024]
    second[2].load_state_dict(first[2].state_dict())
    assert rates + rates_of(*second, 15) == expected


def test_a_checkpoint_from_the_middle_of_a_step_holds_the_scripts_own_rate():
    model, optimizer, _schedule = warmed(depth=1)

    def interrupt(*_):
        raise KeyboardInterrupt

    with optimizer.register_step_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        train(model, [optimizer], 1)
    assert optimizer.state_dict()["param_groups"][0]["lr"] == GOOD_RATE
    train(model, [optimizer], 1)
    assert optimizer.param_groups[0]["lr"] == GOOD_RATE


def test_its_state_holds_no_training_example_and_small_batches_go_on_from_it():
    first, second = warmed(depth=1), warmed(depth=1)
    rates_of(*first, 3, rows=1)
    assert not [*tensors_in(first[2].state_dict())]
    for part, earlier in zip(second, first, strict=True):
        part.load_state_dict(earlier.state_dict())
    whole, resumed = (rates_of(*run, 30, rows=1)[-1] for run in (first, second))
    assert resumed == pytest.approx(whole, rel=0.5) and second[2].fallback is None


def test_a_run_that_ends_before_the_peak_is_told_so(capsys):
    run = warmed(BAD_RATE)
    share = rates_of(*run, 20)[-1] / BAD_RATE
    del run
    gc.collect()
    said = f"ended during its automatic warmup, after 20 steps and at {percent(share)} of"
    assert share < 0.5 and said in capsys.readouterr().err


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_in_mid_warmup_goes_on_as_the_original_would(copied):
    expected, original = rates_of(*warmed(depth=1), 12), warmed(depth=1)
    original[0].schedule = original[2]
    rates = rates_of(*original, 3)
    assert rates + rates_of(*copied(original), 9) == expected
    assert original[2].get_last_lr() == rates[-1:]


def test_a_copy_that_is_never_trained_stops_listening(monkeypatch):
    monkeypatch.setattr("normlab.live.warmup._MOST_STRANGERS", 100)
    original, hooks = warmed(depth=1), global_hooks()
    idle = copy.deepcopy(original)
    rates_of(*original, 150)
    assert original[2].warmup_steps and idle[2].warmup_steps is None and global_hooks() < hooks


def test_the_watcher_beside_it_changes_nothing_and_raises_no_alarm():
    alone = rates_of(*warmed(), 40)
    with normlab.watch(out=False) as watcher:
        assert rates_of(*warmed(), 40) == alone
    assert watcher.result().findings == [] and watcher.result().steps == 40


def test_wrong_arguments_and_states_are_named():
    model, optimizer, schedule = warmed(depth=1)
    other = warmed(depth=1, decay=DECAYS["cosine"])
    for match, mistake in {
        "a Model and a AdamW": lambda: normlab.AutoWarmup(model, optimizer),
        "LambdaLR": lambda: normlab.AutoWarmup(optimizer, model, math.cos),
        "same optimizer": lambda: normlab.AutoWarmup(optimizer, model, other[2]),
        "not an AutoWarmup's": lambda: schedule.load_state_dict({"last_epoch": 3}),
        "with a decay, or without": lambda: schedule.load_state_dict(other[2].state_dict()),
    }.items():
        with pytest.raises(normlab.InputError, match=match):
            mistake()


@pytest.mark.parametrize("has_decay", [True, False])
def test_transformers_trainer_warms_up_keeps_its_decay_and_resumes(has_decay):
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 4}
    config = transformers.AutoConfig.for_model("openai-gpt", vocab_size=32, **shape)
    torch.manual_seed(0)
    start = transformers.AutoModelForCausalLM.from_config(config)
    rows = [{"input_ids": row, "labels": label} for row, label in zip(*batch(256), strict=True)]

    def trained(checkpoint=None):
        model = copy.deepcopy(start)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        decay = transformers.get_scheduler("cosine", optimizer, 0, 24) if has_decay else None
        schedule, applied = normlab.AutoWarmup(optimizer, model, decay), []
        optimizer.register_step_post_hook(lambda own, *_: applied.append(own.param_groups[0]["lr"]))
        steps = {"max_steps": 24, "save_steps": 10, "gradient_accumulation_steps": 2}
        steps["lr_scheduler_type"] = "cosine"
        options = transformers.TrainingArguments("trainer", use_cpu=True, report_to=[], **steps)
        trainer = transformers.Trainer(
            model, options, train_dataset=rows, optimizers=(optimizer, schedule)
        )
        trainer.train(checkpoint)
        assert checkpoint or applied[12] == pytest.approx(5e-3)  # the script's own, half way
        return model, schedule

    (model, schedule), (resumed, again) = trained(), trained(str(Path("trainer/checkpoint-10")))
    assert schedule.fallback is None and schedule.warmup_steps is None
    assert are_identical(model, resumed) and again.paste == schedule.paste


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Model(dropout=0.0)

    def training_step(self, rows):
        return loss_of(self.net(rows[0]), rows[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), BAD_RATE)
        self.schedule = normlab.AutoWarmup(optimizer, self, DECAYS["cosine"](optimizer))
        return [optimizer], [{"scheduler": self.schedule, "interval": "step"}]


@pytest.mark.filterwarnings("ignore")
def test_lightning_warms_up_and_resumes():
    torch.manual_seed(0)
    start = Lit()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*batch(96)), batch_size=8)

    def trained(epochs, checkpoint=None):
        module = copy.deepcopy(start)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, logger=False)
        trainer.fit(module, loader, ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")
        return module

    whole, _, resumed = trained(2), trained(1), trained(2, "last.ckpt")
    assert whole.schedule.fallback is None and 1e-4 < whole.schedule.get_last_lr()[0] < BAD_RATE / 2
    assert are_identical(whole, resumed) and whole.schedule.paste == resumed.schedule.paste
