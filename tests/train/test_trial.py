import copy
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import built_in_trial

from normlab.core.spec import KEYS, TARGET_KEYS
from normlab.studies.design.grid import Cell
from normlab.studies.runner.planner import run_id
from normlab.train import trial as trial_module
from normlab.train.settings import resolve
from normlab.train.user_models.parts import BuiltInModel

TINY = {"model.depth": 2, "model.width": 16, "model.context": 8, "train.steps": 6, "train.batch": 4}
CHECKPOINT = Path("checkpoint.safetensors")


@pytest.fixture(scope="module")
def corpus(corpus):
    """With less to score, which would take longer than the training."""
    return replace(corpus, scored=corpus.scored[:200])


def new_trial(corpus, changes, seed=0):
    return built_in_trial(TINY | changes, corpus, seed)


def finish(trial, stop_at=None, notes=None, checkpoint=CHECKPOINT):
    steps = []
    note = (notes if notes is not None else []).append
    return trial.run(
        "id", checkpoint, lambda step, _: steps.append(step), note, lambda: steps[-1] == stop_at
    )


def outcome(run):
    return run.model_dump(exclude={"seconds", "resumed_from_step"})


@pytest.fixture(scope="module")
def usual_run(corpus, tmp_path_factory):
    return finish(new_trial(corpus, {}), checkpoint=tmp_path_factory.mktemp("usual") / CHECKPOINT)


@pytest.mark.parametrize("optimizer", ["adamw", "radam", "sgd", "muon"])
def test_20_steps_equal_7_and_13_bit_for_bit(corpus, optimizer):
    changes = {
        "train.steps": 20,
        "train.warmup": 10,
        "model.dropout": 0.2,
        "train.optimizer": optimizer,
    }
    undisturbed = finish(new_trial(corpus, changes))
    assert finish(new_trial(corpus, changes), stop_at=7) is None
    resumed = finish(new_trial(corpus, changes))
    assert (undisturbed.resumed_from_step, resumed.resumed_from_step) == (0, 7)
    assert outcome(resumed) == outcome(undisturbed)
    assert undisturbed.loss < undisturbed.initial_loss


def test_an_automatic_warmup_resumes_bit_for_bit(corpus):
    changes = {"train.steps": 100, "train.warmup": "auto", "model.dropout": 0.2}
    undisturbed = finish(new_trial(corpus, changes))
    assert finish(new_trial(corpus, changes), stop_at=7) is None
    assert outcome(finish(new_trial(corpus, changes))) == outcome(undisturbed)
    rates = [point.rate for point in undisturbed.curve]
    assert rates[0] < max(rates) / 100 and 7 < undisturbed.warmup_steps < 100


@pytest.mark.parametrize("place", [0, 20, 0.5, -1, "cut"])
def test_a_damaged_checkpoint_is_named_and_the_run_starts_again(corpus, usual_run, place):
    finish(new_trial(corpus, {}), stop_at=3)
    content = bytearray(CHECKPOINT.read_bytes())
    if place == "cut":
        del content[len(content) // 2 :]
    else:
        content[int(place * len(content)) if place == 0.5 else place] ^= 1
    CHECKPOINT.write_bytes(content)
    notes = []
    again = finish(new_trial(corpus, {}), notes=notes)
    assert notes == [f"{CHECKPOINT} is damaged, so its run starts again."]
    assert (again.resumed_from_step, outcome(again)) == (0, outcome(usual_run))


def test_a_run_saves_as_it_goes(corpus, monkeypatch):
    monkeypatch.setattr(trial_module, "CHECKPOINT_SECONDS", 0)
    finish(new_trial(corpus, {}))
    assert finish(new_trial(corpus, {})).resumed_from_step > 0


def test_the_curve_has_the_loss_of_each_first_step(corpus, usual_run):
    losses = [update.loss.item() for update in new_trial(corpus, {}).updates()]
    assert [point.loss for point in usual_run.curve] == losses


def test_measuring_changes_nothing(corpus):
    measured, plain = (new_trial(corpus, {"model.dropout": 0.2}) for _ in range(2))
    finish(measured)
    list(plain.updates())
    torch.testing.assert_close(
        measured.problem.model.state_dict(), plain.problem.model.state_dict(), rtol=0, atol=0
    )


def test_the_loop_is_a_plain_torch_loop_and_logs_the_rate_that_it_used(corpus):
    trial = new_trial(corpus, {"train.warmup": 3, "train.clip": 0.5})
    model = copy.deepcopy(trial.problem.model)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    for update in trial.updates():
        optimizer.param_groups[0]["lr"] = update.rate
        windows = torch.from_numpy(corpus.batch(0, update.step - 1, 4, 8))
        loss = torch.nn.functional.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert update.loss.item() == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(
        trial.problem.model.state_dict(), model.state_dict(), atol=1e-5, rtol=1e-3
    )


def test_accumulated_batches_are_one_step(corpus):
    whole = finish(new_trial(corpus, {"train.batch": 8, "train.warmup": 3}))
    split = finish(new_trial(corpus, {"train.batch": 2, "train.accumulate": 4, "train.warmup": 3}))
    assert [point.rate for point in whole.curve] == [point.rate for point in split.curve]
    assert split.loss == pytest.approx(whole.loss, rel=1e-5)


def test_clip_zero_means_off(corpus):
    off, huge = (finish(new_trial(corpus, {"train.clip": clip})) for clip in (0, 1e9))
    assert off.loss == huge.loss < off.initial_loss


def test_a_diverged_run_is_a_result_that_json_can_hold(corpus):
    run = finish(new_trial(corpus, {"train.lr": 1e30, "model.placement": "rezero"}))
    assert (run.status, run.loss) == ("diverged", None)
    assert run.steps_trained < 6
    assert json.dumps(run.model_dump(), allow_nan=False)


def test_no_steps_measures_at_init_only(corpus):
    run = finish(new_trial(corpus, {"train.steps": 0}))
    first, last = run.snapshots[0].gradient
    assert (run.status, run.loss, run.grad_ratio) == ("untrained", run.initial_loss, last / first)


def test_rezero_has_no_gradient_ratio(corpus):
    assert finish(new_trial(corpus, {"model.placement": "rezero"})).grad_ratio is None


OTHER_VALUES = {
    "model.preset": "llama",
    "model.placement": "post",
    "model.depth": 3,
    "model.width": 8,
    "model.heads": 1,
    "model.context": 4,
    "model.mlp_ratio": 2,
    "model.activation": "relu",
    "model.norm": "rmsnorm",
    "model.norm_eps": 1e-2,
    "model.final_norm": False,
    "model.qk_norm": True,
    "model.positions": "rotary",
    "model.biases": True,
    "model.dropout": 0.1,
    "model.init": "gpt2",
    "model.init_std": 0.1,
    "model.scale_embeddings": True,
    "model.tie_embeddings": False,
    "model.output_bias": True,
    "train.steps": 5,
    "train.batch": 2,
    "train.accumulate": 2,
    "train.lr": 1e-3,
    "train.warmup": 2,
    "train.schedule": "linear",
    "train.decay_to": 0.5,
    "train.optimizer": "sgd",
    "train.beta1": 0.5,
    "train.beta2": 0.5,
    "train.eps": 1e-3,
    "train.weight_decay": 0.5,
    "train.clip": 0,
    "train.z_loss": 0.1,
    "train.precision": "bfloat16",
}

TESTED_ELSEWHERE = (*TARGET_KEYS, "train.compile", "train.kernels", "train.validate_every")


@pytest.mark.parametrize(
    "key", [key for key in KEYS if not key.startswith("data.") and key not in TESTED_ELSEWHERE]
)
def test_every_key_changes_the_name_of_a_run_and_its_result(corpus, usual_run, key):
    changed = new_trial(corpus, {key: OTHER_VALUES[key]})
    specs = resolve(TINY), resolve(TINY | {key: OTHER_VALUES[key]})
    assert (
        len({run_id(Cell({}, spec), 0, corpus.record, BuiltInModel(), {}) for spec in specs}) == 2
    )
    assert list(changed.updates())[-1].loss.item() != usual_run.curve[-1].loss


@pytest.mark.parametrize("changes", [{}, {"train.lr": 1e30, "model.placement": "rezero"}])
def test_reading_the_losses_late_as_on_a_gpu_changes_no_record(corpus, changes):
    prompt, late = (new_trial(corpus, changes | {"train.steps": 64}) for _ in range(2))
    late.seconds_ahead, reads = 1e9, []
    run = late.run("id", CHECKPOINT, lambda step, _: reads.append(step), print, lambda: False)
    assert outcome(run) == outcome(finish(prompt))
    assert set(reads) <= {snapshot.step for snapshot in run.snapshots}


def test_compiling_trains_through_torch_compile_and_is_recorded(corpus, monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=backend))
    compiled = finish(new_trial(corpus, {"train.compile": True}))
    plain = finish(new_trial(corpus, {"train.kernels": "plain"}))
    assert graphs and compiled.loss == pytest.approx(plain.loss, rel=1e-6)
    assert (compiled.environment["compiled"], plain.environment["compiled"]) == (True, False)


def test_bfloat16_trains_much_as_float32_does_and_is_recorded(corpus, usual_run):
    half = finish(new_trial(corpus, {"train.precision": "bfloat16"}))
    assert half.loss == pytest.approx(usual_run.loss, rel=1e-2)
    assert half.environment["precision"] == "bfloat16"


def test_a_checkpoint_in_another_devices_layout_is_not_misread(corpus):
    finish(new_trial(corpus, {"train.kernels": "plain"}), stop_at=3)
    notes = []
    assert finish(new_trial(corpus, {}), notes=notes).resumed_from_step == 0
    assert "another kind of device" in notes[0]
