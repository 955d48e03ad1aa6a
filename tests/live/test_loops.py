"""However the loop is written, the watcher sees the collapse and leaves the training as it was."""

import copy
import functools
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from watched import (
    BAD_RATE,
    GOOD_RATE,
    are_identical,
    batch,
    codes,
    fresh,
    global_hooks,
    loss_of,
    train,
    unmeasured,
    watch,
)

import normlab

pytestmark = pytest.mark.slow

STEPS = 16  # the last reading covers a quarter of them


def plain(**options):
    model, optimizers = fresh(reentrant=options.pop("reentrant", None))
    return model, train(model, optimizers, STEPS, **options)


def two_optimizers():
    model, _ = fresh()
    groups = [[w for w in model.parameters() if (w.ndim > 1) == is_matrix] for is_matrix in (1, 0)]
    return model, train(model, [torch.optim.Adam(group, BAD_RATE) for group in groups], STEPS)


def through_forward():
    model, optimizers = fresh()
    return model, train(model.forward, optimizers, STEPS)


def compiled(how):
    torch.compiler.reset()
    model, optimizers = fresh()
    if how == "method":
        model.compile(backend="aot_eager")
    called = torch.compile(model, backend="aot_eager") if how == "wrapper" else model
    for block in model.blocks if how == "blocks" else []:
        block.compile(backend="aot_eager")
    return model, train(called, optimizers, STEPS)


LOOPS = {
    "plain": plain,
    "accumulation": lambda: plain(passes=3),
    "batches of one": lambda: plain(rows=1, passes=8),
    "bfloat16": lambda: plain(dtype=torch.bfloat16),
    "float16 with a scaler": lambda: plain(dtype=torch.float16),
    "checkpointing": lambda: plain(reentrant=False),
    "reentrant checkpointing": lambda: plain(reentrant=True),
    "two optimizers": two_optimizers,
    "model.forward": through_forward,
    "torch.compile": lambda: compiled("wrapper"),
    "model.compile": lambda: compiled("method"),
    "compiled blocks": lambda: compiled("blocks"),
}


@functools.cache
def unwatched(name):
    """The model, its losses, and the random state at the end."""
    return *LOOPS[name](), torch.get_rng_state()


@pytest.mark.parametrize("name", LOOPS)
def test_the_collapse_is_seen_and_the_weights_are_bit_for_bit(name):
    alone, losses, state = unwatched(name)
    with watch() as watcher:
        watched, _ = LOOPS[name]()
    assert are_identical(alone, watched) and torch.equal(state, torch.get_rng_state())
    result = watcher.result()
    assert (result.status, codes(watcher)) == ("collapsed", ["signal-lost"])
    assert watched.norm.num_batches_tracked == len(losses)  # the model ran once a pass
    cause = "The rate was 5e-2 from the first step"
    if "compile" in name:
        assert unmeasured(watcher) == ["signal", "largest attention logit"]
    else:
        assert unmeasured(watcher) == ["signal"]  # it has dropout
        cause = f"which are post-norm. {cause}"
    assert cause in result.findings[0]["message"]
    assert result.blocks == [f"blocks.{n}" for n in range(6)]
    if "scaler" not in name:  # which skips steps
        assert result.steps == STEPS
        last_quarter = sum(losses[-len(losses) // 4 :])
        assert result.readings[-1]["loss"] == pytest.approx(last_quarter / (STEPS / 4))
    assert all(0 < norm < 100 for norm in result.readings[0]["gradient"])


@pytest.mark.parametrize("name", ["plain", "batches of one", "bfloat16", "model.forward"])
def test_a_replay_takes_the_signal_under_dropout_and_changes_nothing(name):
    alone, _, state = unwatched(name)
    with watch(replay=True) as watcher:
        watched, _ = LOOPS[name]()
    assert are_identical(alone, watched) and torch.equal(state, torch.get_rng_state())
    first, *_, last = watcher.result().readings
    assert min(first["signal"]) > 0.1 > 1e-5 > last["head"] and unmeasured(watcher) == []


def test_inductor_compiles_no_more_graphs_and_gives_the_same_weights():
    def run():
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(32, 8), nn.Dropout(0.1), nn.Linear(8, 32))
        train(torch.compile(model, fullgraph=True), [torch.optim.Adam(model.parameters())], 9)
        return model, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    alone, graphs = run()
    with watch() as watcher:
        watched, watched_graphs = run()
    assert are_identical(alone, watched) and graphs == watched_graphs == 1
    assert watcher.result().readings[-1]["gain"] is not None


def test_a_sound_run_hears_nothing_until_its_end(capsys):
    with watch() as watcher:
        train(*fresh(GOOD_RATE, depth=2, dropout=0.0), 200)
    assert capsys.readouterr() == ("", "normlab: learning after 200 steps.\n")
    metrics, last = watcher.metrics(), watcher.result().readings[-1]
    assert metrics["normlab/signal"] == min(last["head"], last["signal"][-1])
    assert metrics["normlab/gradient/block-02"] == last["gradient"][1]


def test_a_model_with_its_own_state_and_random_draws_is_left_as_it_was():
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.calls, self.history = fresh()[0], 0, []
            self.register_buffer("total", torch.zeros(()))

        def forward(self, tokens):
            self.calls += 1
            self.history.append(random.random() + np.random.rand())
            self.total += torch.rand(())
            tokens.clamp_(max=30)
            return self.inner(tokens) * (1 + self.history[-1] / self.calls) + self.total.clone()

    def run():
        random.seed(0), np.random.seed(0)
        model = Restless()
        train(model, [torch.optim.Adam(model.parameters(), BAD_RATE)], 24)
        return model

    alone = run()
    with watch(replay=True) as watcher:
        watched = run()
    assert are_identical(alone, watched) and alone.history == watched.history
    assert watcher.metrics()["normlab/step"] == 24


def test_a_model_copied_or_pickled_while_watched_carries_nothing_of_the_watcher():
    model, optimizers = fresh()
    backward, copies = torch.autograd.backward, []
    hooks = global_hooks()
    with watch():
        train(model, optimizers, 4, after_step=lambda _: copies.append(copy.deepcopy(model)))
        assert b"normlab" not in pickle.dumps([model, copies])
    assert torch.autograd.backward is backward
    assert global_hooks() <= hooks


def test_a_model_that_cannot_be_run_again_is_reported_once_and_trains_on(capsys):
    def run():
        model, optimizers = fresh()
        model.head.register_forward_pre_hook(lambda head, *_: None if head.training else 1 / 0)
        train(model, optimizers, 12)
        return model

    with watch(replay=True) as watcher:
        watched = run()
    assert are_identical(run(), watched)
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1
    assert watcher.status == "collapsed"  # by the real pass


def test_a_frozen_teacher_and_validation_passes_do_not_mislead_it():
    teacher = fresh(depth=8)[0].requires_grad_(False)
    model, [optimizer] = fresh(dropout=0.0)
    with watch() as watcher:
        with torch.no_grad():
            model(torch.zeros(4, 8, dtype=torch.long))
        for _ in range(4):
            tokens, _ = batch()
            (teacher(tokens) - model(tokens)).square().mean().backward()
            optimizer.step()
    assert len(watcher.result().blocks) == 6 and watcher.result().readings[0]["head"] > 0.1


def test_of_two_models_the_named_one_is_watched():
    (first, first_optimizers), (second, second_optimizers) = fresh(), fresh(GOOD_RATE, depth=2)
    with watch(second, second_optimizers) as watcher:
        train(first, first_optimizers, 12, after_step=lambda _: train(second, second_optimizers, 1))
    result = watcher.result()
    assert (result.steps, len(result.blocks), result.findings) == (12, 2, [])
    assert result.readings[-1]["rate"] == GOOD_RATE


def test_a_model_inside_a_compiled_function_is_found_and_not_compiled_again():
    def run(model, optimizer):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        loss = torch.compile(lambda x, y: loss_of(model(x), y), backend="eager")
        for _ in range(24):
            loss(*batch()).backward()
            optimizer.step(), optimizer.zero_grad()
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    model, [optimizer] = fresh()
    with watch(model, inputs=batch()[0]) as watcher:
        run(model, optimizer)
    assert watcher.status == "collapsed" and watcher.metrics()["normlab/signal"] < 1e-6
    model, [optimizer] = fresh()
    with watch() as watcher:
        graphs = run(model, optimizer)
    assert (watcher.status, watcher.result().model, graphs) == ("collapsed", "Model", 1)


@pytest.mark.parametrize("copies", [1, 4])
def test_one_example_learned_by_heart_is_no_collapse(copies):
    model, [optimizer] = fresh(GOOD_RATE, dropout=0.0)
    tokens, targets = (each.repeat(copies, 1) for each in batch(1))
    with watch() as watcher:
        for _ in range(16):
            loss_of(model(tokens), targets).backward()
            optimizer.step(), optimizer.zero_grad()
    assert watcher.status == "plateau" and codes(watcher) == []
    assert "no two examples that differ" in watcher.result().notes[0]


def test_stop_leaves_the_block_even_through_a_loop_that_catches_errors():
    model, optimizers = fresh()
    with watch(stop=True) as watcher:
        for _ in range(100):
            try:
                train(model, optimizers, 1)
            except Exception:
                continue
    result = watcher.result()
    assert result.ending == "stopped" and result.findings[0]["step"] <= result.steps < 16


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (["train.py"], {}, "normlab watch train.py"),
        ([None, "adam"], {}, "torch.optim.Optimizer"),
        ([], {"log": "wand"}, "Did you mean wandb"),
        ([], {"on_finding": 3}, "must be a function"),
        ([], {"inputs": torch.zeros(2)}, "Pass it too"),
    ],
)
def test_wrong_arguments_are_named(arguments, options, cause):
    with pytest.raises(normlab.InputError, match=cause):
        normlab.watch(*arguments, **options)


class Stateful(nn.Module):
    """Each part keeps state that a forward pass changes, also in eval mode."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(32, 8, max_norm=1.0)
        self.quantize = torch.ao.quantization.FusedMovingAvgObsFakeQuantize()
        self.noise, self.memory = torch.Generator().manual_seed(0), torch.zeros(8)
        self.head = nn.Linear(8, 32)
        self.embedding.register_forward_hook(lambda *call: SEEN.append(call[-1].mean()))

    def forward(self, tokens):
        x = self.quantize(self.embedding(tokens)) + torch.rand(8, generator=self.noise)
        x = x + self.memory.clone()
        self.memory.copy_(x.detach().mean((0, 1)))
        self.head.weight.data = 0.99 * self.head.weight.data
        return self.head(x)


SEEN = []


@pytest.mark.filterwarnings("ignore")
def test_observers_constraints_generators_and_hooks_are_left_as_they_were():
    def run():
        torch.manual_seed(0), SEEN.clear()
        model = Stateful()
        train(model, [torch.optim.Adam(model.parameters(), 0.1)], 12, rows=4)
        return model, torch.stack(SEEN)

    alone, seen = run()
    with watch(replay=True) as watcher:
        watched, watched_seen = run()
    assert are_identical(alone, watched) and torch.equal(seen, watched_seen)
    assert watcher.metrics()["normlab/signal"] > 1e-3


def test_each_run_of_a_sweep_gets_its_own_verdict_and_folder(capsys):
    with normlab.watch(out="out") as watcher:
        for rate in (GOOD_RATE, BAD_RATE, GOOD_RATE):
            train(*fresh(rate), 24)
    folders = ("out", "out/run-2", "out/run-3")
    results = [json.loads(Path(folder, "results.json").read_text()) for folder in folders]
    assert [(r["status"], r["steps"]) for r in results] == [
        ("plateau", 24),
        ("collapsed", 24),
        ("plateau", 24),
    ]
    first_losses = [result["readings"][0]["loss"] for result in results]
    assert first_losses == [first_losses[0]] * 3  # each is watched from its first step
    assert watcher.status == "plateau" and "in turn" not in capsys.readouterr().err


def test_steps_are_counted_through_a_caught_error_a_wrapper_and_a_new_optimizer():
    class Wrapped(torch.optim.Adam):
        def step(self):
            super().step()

    model, [optimizer] = fresh(GOOD_RATE, depth=2)
    with watch() as watcher:
        train(model, [optimizer], 3)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        torch.optim.Adam(model.parameters())  # which makes Adam's own step call the hooks too
        train(model, [Wrapped(model.parameters())], 5)
    assert watcher.result().steps == 8


def test_a_gan_is_two_models_in_turn_and_has_no_fault(capsys):
    torch.manual_seed(0)
    maker, critic = (
        nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 2)),
        nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1)),
    )
    optimizers = {part: torch.optim.Adam(part.parameters(), 2e-3) for part in (maker, critic)}

    def judged(points, label):
        logits = critic(points)
        return nn.functional.binary_cross_entropy_with_logits(
            logits, logits.new_full((16, 1), label)
        )

    with watch() as watcher:
        for _ in range(300):
            critic.zero_grad()
            judged(torch.randn(16, 2) + 3, 1).backward()
            judged((fake := maker(torch.randn(16, 2))).detach(), 0).backward()
            optimizers[critic].step()
            maker.zero_grad()
            judged(fake, 1).backward()
            optimizers[maker].step()
    assert (watcher.status, watcher.result().steps, codes(watcher)) == ("unknown", 300, [])
    assert capsys.readouterr().err.count("in turn") == 1


def test_lbfgs_has_one_loss_a_step():
    model, (tokens, targets) = fresh(depth=2, dropout=0.0)[0], batch()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model(tokens), targets)).backward()
        return loss

    with watch() as watcher:
        losses = [optimizer.step(closure).item() for _ in range(10)]
    result = watcher.result()
    assert (result.steps, result.findings) == (10, [])
    assert [each["loss"] for each in result.readings[:2]] == pytest.approx(losses[:2])
