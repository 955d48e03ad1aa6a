import copy
import json
import math
import shutil
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from torch import nn
from watched import BAD_RATE, GOOD_RATE, Model, are_identical, batch, fresh, loss_of, train, watch

import normlab
from normlab.core.text import rate_text
from normlab.live.states import States

pytestmark = pytest.mark.slow

RATE = 1e-2  # at which the small model below learns within 40 steps


def small(**options):
    return fresh(RATE, depth=1, pre=True, **options)


def input_gain(model):
    """On new batches, in eval mode."""
    tokens, targets = batch(512)
    with torch.no_grad():
        model.eval()
        return (loss_of(model(tokens.roll(1, 0)), targets) - loss_of(model(tokens), targets)).item()


def loop(model, optimizer, steps, rate=lambda _: RATE, factor=lambda _: 1.0, start=0):
    """Sets the rate by hand, and checks that it reads it back. Returns those that were applied."""
    applied = []
    with optimizer.register_step_pre_hook(
        lambda own, *_: applied.append(own.param_groups[0]["lr"])
    ):
        for step in range(start + 1, start + steps + 1):
            optimizer.param_groups[0]["lr"] = rate(step)
            tokens, targets = batch(16)
            (loss_of(model(tokens), targets) * factor(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert optimizer.param_groups[0]["lr"] == rate(step)
    return applied


def actions(watcher):
    return [(each["action"], each["cause"]) for each in watcher.result().rescues]


@pytest.mark.parametrize(
    "options",
    [{}, {"passes": 2}, {"dtype": torch.float16}],
    ids=["plain", "accumulating", "scaled"],
)
def test_a_collapse_is_undone_and_the_run_learns(options, capsys):
    model, optimizers = fresh()
    with watch(rescue=True) as watcher:
        train(model, optimizers, 170, rows=32 // options.get("passes", 1), **options)
    [rescue], said = watcher.result().rescues, capsys.readouterr().err
    assert (rescue["cause"], rescue["back_to"]) == ("signal-lost", 0) and rescue["step"] < 60
    assert watcher.status == "learning" and input_gain(model) > 0.3
    assert said.count(f"steps 1 to {rescue['step']}, which are undone") == 1
    assert said.count("Rescue keeps 4 states in host memory") == 1
    assert "Runs like this rarely recover" not in said


@pytest.fixture(scope="module")
def rescued(tmp_path_factory):
    """A run at far too high a rate: its result, folder and checkpoint, and its last rate."""
    folder, (model, [optimizer]) = tmp_path_factory.mktemp("rescued"), fresh()
    with normlab.watch(out=folder, rescue=True) as watcher:
        last = loop(model, optimizer, 200, lambda _: 0.5)[-1]
    return watcher.result(), folder, (model.state_dict(), optimizer.state_dict()), last


def test_the_script_that_follows_the_advice_needs_no_rescue(rescued):
    advice, rescues = rescued[0].advice, rescued[0].rescues
    assert advice["peak"] <= 0.5 * rescues[0]["scale"] * 1.01 < 0.05
    assert f"from 0.5 to {normlab.core.text.rate_text(advice['peak'])}" in advice["text"]
    model, [optimizer] = fresh()
    with watch(rescue=True) as watcher:
        loop(model, optimizer, 200, lambda step: advice["peak"] * min(1, step / advice["warmup"]))
    assert (watcher.status, actions(watcher), watcher.result().advice) == ("learning", [], None)


PLANS = {
    "nothing": {},
    "a warm restart": {"rate": lambda step: RATE * (1 - step % 60 / 61)},
    "a warmup in stages": {"rate": lambda step: RATE if step > 60 else RATE / 10},
    "heavy tails": {"factor": lambda step: 8 if step % 17 == 0 else 1},
}


@pytest.mark.parametrize("plan", PLANS)
def test_a_healthy_run_is_bit_for_bit(plan):
    alone, [optimizer] = small()
    loop(alone, optimizer, 130, **PLANS[plan])
    model, [optimizer] = small()
    with watch(rescue=True) as watcher:
        loop(model, optimizer, 130, **PLANS[plan])
    assert are_identical(alone, model) and actions(watcher) == []


def with_a_new_optimizer(model, optimizer):
    loop(model, optimizer, 70)
    second = torch.optim.SGD(model.parameters(), 0.5)
    loop(model, second, 40, lambda _: 0.5, lambda _: 1.0)
    loop(model, torch.optim.AdamW(model.parameters()), 40, factor=lambda _: 256.0)


def with_weight_averaging(model, optimizer):
    loop(model, optimizer, 100, lambda _: RATE / 30)
    averaging = torch.optim.swa_utils.SWALR(optimizer, RATE, anneal_epochs=30)
    train(model, [optimizer], 60, after_step=lambda _: averaging.step())


def with_its_own_guard(model, optimizer):
    for step in range(60):
        optimizer.zero_grad()
        tokens, targets = batch(16)
        (loss_of(model(tokens), targets) * (math.nan if step == 40 else 1)).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()


def with_a_large_stage(model, optimizer):
    loop(model, optimizer, 260, lambda step: RATE if step > 220 else RATE / 30)


@pytest.mark.parametrize(
    "recipe", [with_a_new_optimizer, with_weight_averaging, with_its_own_guard, with_a_large_stage]
)
def test_what_a_script_plans_is_left_alone(recipe):
    alone, [optimizer] = small()
    recipe(alone, optimizer)
    model, [optimizer] = small()
    with watch(rescue=True) as watcher:
        recipe(model, optimizer)
    assert are_identical(alone, model) and actions(watcher) == []


def test_no_rescue_goes_back_into_the_last_fold_or_keeps_its_peak():
    model, [optimizer] = fresh()
    start = copy.deepcopy(model.state_dict())
    with watch(rescue=True) as watcher:
        loop(model, optimizer, 80, lambda _: 0.5)
        for rate in (GOOD_RATE, BAD_RATE):
            model.load_state_dict(start)
            second = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
            applied = loop(model, second, 80, lambda _, rate=rate: rate)
            assert (applied == [rate] * 80) == (rate == GOOD_RATE)
    assert [each["back_to"] for each in watcher.result().rescues] == [0, 160]


def test_bad_batches_that_the_model_gets_over_are_left_alone():
    def trained():
        model, [optimizer] = small()
        for step in range(200):
            tokens, targets = batch(16)
            loss_of(model(tokens), targets.roll(int(100 <= step < 130), 0)).backward()
            optimizer.step(), optimizer.zero_grad()
        return model

    alone = trained()
    with watch(rescue=True) as watcher:
        assert are_identical(alone, trained())
    assert [each["cause"] for each in watcher.result().findings] == ["batch"]
    assert actions(watcher) == []


@pytest.mark.parametrize(("factor", "cause"), [(math.nan, "non-finite"), (1e6, "wild-gradient")])
def test_a_bad_update_is_skipped_and_said_once(factor, cause, capsys):
    model, [optimizer] = small()
    with watch(rescue=True) as watcher:
        loop(model, optimizer, 49)
        before = [weight.clone() for weight in model.parameters()]
        loop(model, optimizer, 1, factor=lambda _: factor)
        assert all(map(torch.equal, before, model.parameters()))
        loop(model, optimizer, 40, factor=lambda step: factor if step == 20 else 1)
    [rescue], advice = watcher.result().rescues, watcher.result().advice
    assert [rescue[key] for key in ("step", "cause", "back_to", "times")] == [50, cause, None, 2]
    assert watcher.status == "learning" and capsys.readouterr().err.count("is skipped") == 1
    assert (advice["skips_non_finite"], bool(advice["clip"])) == (factor != 1e6, factor == 1e6)


@pytest.mark.parametrize("before", [0, 40])
def test_running_statistics_that_a_nan_has_spoiled_are_put_back(before):
    model, [optimizer] = small()
    with watch(rescue=True) as watcher:
        loop(model, optimizer, before)
        with model.embedding.register_forward_hook(lambda *given: given[-1] * math.nan):
            loop(model, optimizer, 1)
        loop(model, optimizer, 80 - before)
    assert input_gain(model) > 0.3 and watcher.result().advice["drops_non_finite_inputs"]


def test_a_wild_jump_of_the_rate_is_capped_while_it_lasts():
    model, [optimizer] = fresh(RATE, depth=2, pre=True)
    with watch(rescue=True) as watcher:
        applied = loop(model, optimizer, 120, lambda step: RATE * (100 if 80 < step <= 100 else 1))
    assert applied == pytest.approx([RATE] * 120) and actions(watcher) == [("cap", "rate-jump")]
    assert watcher.result().advice["cap"] == RATE and watcher.result().rescues[0]["scale"] == 0.01


def test_a_slow_climb_of_the_rate_long_after_the_warmup_is_undone():
    model, [optimizer] = small()
    with watch(rescue=True) as watcher:
        applied = loop(model, optimizer, 220, lambda step: RATE * 1.05 ** max(0, step - 100))
    [rescue] = watcher.result().rescues
    assert (rescue["back_to"], watcher.status) == (100, "learning")
    assert applied[-1] == pytest.approx(RATE) == watcher.result().advice["cap"]


def everything(model, optimizers):
    """A copy of all that a restore must put back."""
    return copy.deepcopy([model.state_dict(), [each.state_dict()["state"] for each in optimizers]])


class Counting(torch.optim.SGD):
    """It keeps a count in its groups and a list in its state, as optimizers outside torch do."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 1
        self.state["history"] = [torch.tensor(float(self.param_groups[0]["k"]))]
        return super().step(closure)


@pytest.mark.parametrize("memory", [None, 0])
def test_a_jump_that_does_harm_is_undone_with_every_optimizer_and_buffer(memory, capsys):
    torch.manual_seed(0)
    model, scale = Model(depth=1, pre=True), nn.Parameter(torch.ones(()))
    model.norm.bias.requires_grad_(False)
    rest = [w for name, w in model.named_parameters() if not name.startswith("head")]
    optimizers = [
        torch.optim.AdamW([*rest, scale], 0.03),
        Counting(model.head.parameters(), 0.1, 0.9),
    ]
    torch.optim.SGD([scale])  # from then on, its own step runs the hooks too, inside Counting's
    states = []
    with watch(rescue=True, rescue_memory=memory) as watcher:
        for step in range(1, 201):
            for group in (each.param_groups[0] for each in optimizers if step == 101):
                group["lr"] *= 20
            tokens, targets = batch(16)
            loss = loss_of(scale * model(tokens), targets)
            buffers = everything(model, optimizers)[0]  # a state is kept after the forward pass
            loss.backward()
            if step == 101:
                kept = [buffers, everything(model, optimizers)[1], scale.item()]
            for each in optimizers:
                each.step(), each.zero_grad()
            states.append([*everything(model, optimizers), scale.item()])
    [rescue] = watcher.result().rescues
    assert (rescue["back_to"], rescue["scale"]) == (100, 0.05) and watcher.status == "learning"
    torch.testing.assert_close(states[rescue["step"] - 1], kept, rtol=0, atol=0)
    assert optimizers[1].param_groups[0]["k"] == 200 - (rescue["step"] - 100)
    assert ("a temporary file" in capsys.readouterr().err) == (memory == 0) and not [
        *Path().iterdir()
    ]


@pytest.mark.parametrize("rate", [3e-4, RATE])
def test_it_gives_up_on_shuffled_labels_and_says_why(rate, capsys):
    model, [optimizer] = fresh(rate, depth=2, pre=True)
    with watch(rescue=True) as watcher:
        while ("give-up", "labels-unrelated") not in actions(
            watcher
        ) and watcher.record.steps < 900:
            for _ in range(50):
                loss_of(model(batch()[0]), batch()[1]).backward()
                optimizer.step(), optimizer.zero_grad()
    tries = [("rewind", "labels-unrelated")] * (rate == RATE)
    assert actions(watcher) == [*tries, ("give-up", "labels-unrelated")]
    assert capsys.readouterr().err.count("link between these inputs and their labels") == 1


def test_stop_waits_for_the_rescue_unless_no_rate_can_mend_the_run():
    with watch(rescue=True, stop=True) as watcher:
        train(*fresh(), 60)
    assert watcher.result().ending == "finished"
    model = nn.Linear(4, 4).half()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    with watch(rescue=True, stop=True) as watcher:
        for _ in range(60):
            (1e-4 * model(torch.randn(8, 4).half()).square().mean()).backward()
            optimizer.step(), optimizer.zero_grad()
    assert watcher.result().ending == "stopped" and ("give-up", "non-finite") in actions(watcher)


class Hiding(torch.optim.AdamW):
    def __init__(self, weights):
        super().__init__(weights, BAD_RATE)
        self.slow_weights = [w.detach().clone() for w in self.param_groups[0]["params"]]


def by_hand(model):
    for _ in range(20):
        loss_of(model(batch()[0]), batch()[1]).backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad
            weight.grad = None


def in_turns(model):
    other, optimizers = small(), [torch.optim.AdamW(model.parameters(), BAD_RATE)]
    train(model, optimizers, 20, after_step=lambda _: train(*other, 1))


CANNOT_BE_WHOLE = {
    "Hiding keeps state of its own": lambda model: train(model, [Hiding(model.parameters())], 20),
    "no torch optimizer updates": by_hand,
    "another model or optimizer": in_turns,
    "sets its own rate": lambda model: train(
        model, [transformers.optimization.Adafactor(model.parameters())], 20
    ),
}


@pytest.mark.parametrize("reason", CANNOT_BE_WHOLE)
def test_where_a_restore_cannot_be_whole_it_says_so_and_only_watches(reason, capsys):
    CANNOT_BE_WHOLE[reason](alone := fresh()[0])
    with watch(rescue=True) as watcher:
        CANNOT_BE_WHOLE[reason](model := fresh()[0])
    said = capsys.readouterr().err
    assert are_identical(alone, model) and actions(watcher) == []
    assert said.count(reason) == 1 and "Rescue keeps" not in said


def test_a_weight_that_thaws_after_all_states_were_dropped_has_a_copy_in_each():
    model = nn.Linear(2, 2).requires_grad_(False)
    states = States(model, None, Path())
    states.open(), states.keep(1), states.keep(2), states.drop([1, 2])
    model.requires_grad_(True)
    for name in (3, 4):
        model.weight.data.fill_(name), states.keep(name)
    states.restore(3)
    assert model.weight.eq(3).all()


def test_states_that_do_not_fit_are_named_at_the_start(monkeypatch, capsys):
    monkeypatch.setattr("normlab.live.states._SHARE_OF_DISK", 0)
    with watch(rescue=True, rescue_memory=1e-4) as watcher:
        train(model := fresh()[0], [torch.optim.AdamW(model.parameters(), BAD_RATE)], 1)
        said = capsys.readouterr().err
    assert "4 states need 0.54 MB, and there is room for 0.1 MB in memory" in said
    assert actions(watcher) == []


def test_a_state_that_cannot_be_written_ends_the_rescue_and_not_the_run(monkeypatch, capsys):
    def fail(*_):
        raise OSError(28, "No space left on device")

    alone, model = small(), None
    train(*alone, 50)
    model = small()
    with watch(rescue=True):
        train(*model, 10)
        monkeypatch.setattr("normlab.live.states._Copy.write", fail)
        train(*model, 40)
    assert are_identical(alone[0], model[0]) and "No space left" in capsys.readouterr().err


def test_a_model_that_has_changed_its_shape_is_not_restored_in_part(capsys):
    model, optimizers = fresh()
    with watch(rescue=True) as watcher:
        train(model, optimizers, 2)
        model.register_buffer("late", torch.zeros(3))
        train(model, optimizers, 40)
    assert (watcher.status, actions(watcher)) == ("collapsed", [])
    assert "since late is new, or has another shape." in capsys.readouterr().err


def test_a_rate_that_stays_lowered_without_a_rewind_is_told(capsys):
    model, [optimizer] = small()

    def rate(step):
        if step == 102:
            model.register_buffer("late", torch.zeros(3))
        return RATE * 1.05 ** max(0, step - 100)

    with watch(rescue=True):
        applied = loop(model, optimizer, 220, rate)
    assert applied[-1] == pytest.approx(RATE)
    assert (
        f"could not go back, and goes on at a rate of {rate_text(RATE)}" in capsys.readouterr().err
    )


@pytest.mark.parametrize("memory", [None, 0])
def test_buffers_that_refuse_a_plain_write_are_put_back_too(memory):
    model, optimizers = fresh()
    model.register_buffer("expanded", (row := torch.zeros(3)).expand(2, 3))
    model.register_buffer("strided", torch.zeros(6)[::2])
    with torch.inference_mode():  # as in a validation
        model.register_buffer("cached", torch.zeros(3))
    with watch(rescue=True, rescue_memory=memory) as watcher:
        train(model, optimizers, 24, after_step=lambda step: step == 2 and row.add_(1))
    assert actions(watcher) == [("rewind", "signal-lost")] and not model.expanded.any()


@pytest.mark.usefixtures("no_figure_files")
@pytest.mark.parametrize("own_rate", [0.5, 0.05])
def test_a_resume_keeps_the_lowered_peak_and_the_page_tells_all(rescued, own_rate):
    _, folder, (weights, moments), last = rescued
    shutil.copytree(folder, "out")
    again, [resumed] = fresh()
    again.load_state_dict(weights), resumed.load_state_dict(copy.deepcopy(moments))
    with normlab.watch(out="out", rescue=True) as watcher:
        applied = loop(again, resumed, 100, lambda _: own_rate)
    assert last < 0.05 and max(applied[2:]) == pytest.approx(last, rel=0.3)
    result = normlab.report("out", progress=False)
    [rescue] = result.rescues
    assert (result.status, result.resumes, watcher.record.steps) == ("learning", [200], 300)
    assert [each["code"] for each in result.findings] == ["signal-lost"]
    page = Path("out/report.html").read_text("utf-8")
    assert f"1 to {rescue['step']}" in page and result.advice["text"] in result.finding
    assert "as the script set it" in page and "rewind, for signal-lost" in page


def test_a_compiled_model_is_rescued():
    model, optimizers = fresh(dropout=0.0)
    with watch(rescue=True) as watcher:
        train(torch.compile(model, backend="aot_eager"), optimizers, 150, rows=32)
    assert actions(watcher) == [("rewind", "signal-lost")] and input_gain(model) > 0.3


def test_transformers_trainer_is_rescued():
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 4}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("openai-gpt", vocab_size=32, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config)
    rows = [
        {"input_ids": row, "labels": row}
        for row in (torch.randint(32, (512, 1)) + torch.arange(8)) % 32
    ]
    options = {"max_steps": 150, "learning_rate": 1.0, "save_strategy": "no", "disable_tqdm": True}
    args = transformers.TrainingArguments("trainer", use_cpu=True, report_to=[], **options)
    with watch(rescue=True) as watcher:
        transformers.Trainer(model, args, train_dataset=rows).train()
    assert watcher.status == "learning" and watcher.result().rescues[0]["back_to"] == 0


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.rates = Model(), set()

    def training_step(self, rows):
        self.rates.add(self.trainer.optimizers[0].param_groups[0]["lr"])
        return loss_of(self.net(rows[0]), rows[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), BAD_RATE, betas=(0.9, 0.95))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("option", ["rescue", "auto_warmup"])
def test_lightning_is_helped_and_reads_its_own_rate(option):
    torch.manual_seed(0)
    module, rows = Lit(), torch.utils.data.TensorDataset(*batch(32 * 170))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with watch(**{option: True}) as watcher:
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(rows, batch_size=32))
    assert watcher.status == "learning" and len(actions(watcher)) == (option == "rescue")
    assert module.rates == {BAD_RATE}


def test_the_watchers_automatic_warmup_climbs_as_the_scheduler_does():
    model, [optimizer] = fresh()
    schedule = normlab.AutoWarmup(optimizer, model, progress=False)
    expected = loop(model, optimizer, 40, lambda _: BAD_RATE)
    model, [optimizer] = fresh()
    with watch(auto_warmup=True) as watcher:
        applied = loop(model, optimizer, 41, lambda _: BAD_RATE)
    # It does not know the model until the first batch has passed.
    assert applied[0] == BAD_RATE / 1024 and applied[1:5] == expected[:4]
    assert applied[-1] == pytest.approx(schedule.get_last_lr()[0], rel=0.5)
    readings = watcher.result().readings[1:]
    assert [each["rate"] for each in readings] == [applied[each["step"] - 1] for each in readings]
    assert "ended during its automatic warmup" in watcher.result().notes[-1]


def test_each_model_of_a_sweep_is_rescued_by_itself():
    with normlab.watch(out="out", rescue=True, progress=False):
        train(*fresh(GOOD_RATE), 40)
        train(*fresh(), 40)
    first, second = (json.loads(Path(f"out/{n}/results.json").read_text()) for n in ("", "run-2"))
    assert (len(first["rescues"]), len(second["rescues"])) == (0, 1)
    assert not any("No rescue" in note for run in (first, second) for note in run["notes"])


@pytest.mark.parametrize("options", [{"rescue_memory": 1}, {"rescue": True, "rescue_memory": -1}])
def test_a_wrong_budget_is_named(options):
    with pytest.raises(normlab.InputError, match="memory for a rescue"):
        normlab.watch(**options)
