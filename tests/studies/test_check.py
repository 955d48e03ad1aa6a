"""The rules and the plan of `check`, on made-up runs whose truth is known."""

import math
import random
from collections import Counter

import pytest
import torch
from made_up_checks import PLATEAU, SLOW, assessed, carried_out, checked, two_arms

from normlab.core.records import CurvePoint
from normlab.core.schedule import Schedule
from normlab.reporting.cells import CellRuns, gather
from normlab.studies.check.report import check_report


@pytest.mark.parametrize(
    ("without", "verdict"),
    [
        (PLATEAU, "needs-warmup"),
        (5000, "needs-warmup"),
        (80, "needs-warmup"),
        (73, "warmup-helps"),
        (53.5, "warmup-helps"),
        (52, "not-needed"),
        (30, "not-needed"),
    ],
)
def test_the_verdict_follows_the_gap(without, verdict):
    result = checked(two_arms(without, 50))
    assert (result.verdict, result.holds_for["seeds"]) == (verdict, [0, 1, 2])
    assert result.finding.startswith(f"{verdict}: at a rate of 0.004")
    assert (result.warmup is None) == (result.paste is None) == (verdict == "not-needed")


def test_the_thresholds_can_be_set():
    assert checked(two_arms(60, 50), needs=1.1).verdict == "needs-warmup"
    assert checked(two_arms(60, 50), helps=1.3).verdict == "not-needed"


def test_one_failure_beside_a_pair_that_trained_is_enough():
    result = checked(lambda warmup, _, seed: PLATEAU if (warmup, seed) == (0, 1) else 50)
    assert result.verdict == "needs-warmup" and "in 1 of 3 seeds" in result.finding


@pytest.mark.parametrize(("enough", "found"), [(2, 3), (10, 12), (40, 50), (100, 100), (101, 200)])
def test_the_search_finds_the_shortest_halving_that_suffices(enough, found):
    result = checked(lambda warmup, *_: 50 if warmup >= enough else PLATEAU)
    assert (result.warmup, result.rule_of_thumb) == (found, 40)
    assert len(result.runs) <= 6 + 3 * 3
    assert result.steps_trained == 800 * len(result.runs)


def test_where_both_arms_fail_a_rate_that_trains_is_found():
    result = checked(lambda _, rate, seed: 50 if rate < 2e-3 / (1 + seed) else PLATEAU, lr=0.1)
    assert (result.verdict, result.rate_that_trains) == ("fails-either-way", 3.2e-4)


def test_no_other_rate_is_sought_if_this_one_trains_without_warmup():
    result = checked(lambda warmup, _, seed: SLOW if warmup and seed == 0 else 355)
    assert result.verdict == "not-needed" and "No rate was found" not in result.finding
    assert not any("train.lr" in run["factors"] for run in result.runs)


def test_a_plateau_that_no_rate_leaves_is_not_called_a_collapse():
    result = checked(lambda *_: PLATEAU)
    assert result.verdict == "inconclusive" and "Raise train.steps to 1,600" in result.finding


def test_a_rate_too_low_for_a_trial_is_not_called_a_failure():
    result = checked(lambda _, rate, __: 50 if rate > 1e-4 else 1020, lr=1e-6)
    assert (result.verdict, result.rate_that_trains) == ("inconclusive", 3.2e-4)


def test_a_run_only_a_little_later_off_the_plateau_than_its_pair_is_no_failure():
    record, cells = carried_out(two_arms(SLOW, 330), search=False)
    assert assessed(record, cells).verdict == "needs-warmup"
    late = [CurvePoint(step=400, rate=1, loss=math.log(SLOW))]
    for seed, run in cells[1].stored.items():
        cells[1].stored[seed] = run.model_copy(update={"curve": late})
    assert assessed(record, cells).verdict == "inconclusive"


def test_one_seed_cannot_show_that_warmup_is_not_needed():
    assert checked(two_arms(50, 50), seeds=1).verdict == "inconclusive"


def test_a_missing_run_leaves_even_a_plain_case_inconclusive():
    record, cells = carried_out(two_arms(PLATEAU, 50), search=False)
    del cells[0].stored[2]
    cells = gather(record, {run.id: run for cell in cells for run in cell.stored.values()})
    assert assessed(record, cells).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("here", "lower", "verdict"),
    [
        (50, 60, "not-needed"),
        (600, 50, "fails-either-way"),
        (200, 60, "inconclusive"),
        (900, 900, "inconclusive"),
    ],
)
def test_without_a_baseline_two_stuck_arms_are_not_called_safe(here, lower, verdict):
    assert checked(lambda _, rate, __: here if rate > 1e-3 else lower, own=True).verdict == verdict


@pytest.mark.parametrize(
    ("ratio", "noise", "wrong", "most"),
    [
        (1.0, 0.01, ["needs-warmup", "warmup-helps", "inconclusive"], 0.02),
        (1.0, 0.10, ["needs-warmup", "warmup-helps"], 0.05),
        (1.05, 0.03, ["not-needed"], 0.05),
        (1.2, 0.05, ["not-needed", "needs-warmup", "inconclusive"], 0.02),
        (1.5, 0.15, ["not-needed", "warmup-helps"], 0.05),
    ],
)
def test_wrong_verdicts_are_rare_even_at_a_threshold(ratio, noise, wrong, most):
    draw, verdicts = random.Random(0), Counter()

    def truth(warmup, *_):
        return 50 * (1 if warmup else ratio) * math.exp(draw.gauss(0, noise))

    for _ in range(300):
        record, cells = carried_out(truth, search=False)
        verdicts[assessed(record, cells).verdict] += 1
    assert sum(verdicts[verdict] for verdict in wrong) <= most * 300


def arms_that_end_at(off, on, own=False):
    """Each arm is (validation loss, last training loss)."""
    truth = two_arms(math.exp(off[0]), math.exp(on[0]))
    record, cells = carried_out(truth, own=own, search=False)
    for cell, (_, loss) in zip(cells, (off, on), strict=False):
        for seed, run in cell.stored.items():
            curve = [CurvePoint(step=800, rate=1, loss=loss)]
            cell.stored[seed] = run.model_copy(update={"curve": curve})
    return assessed(record, cells)


@pytest.mark.parametrize(
    ("off", "on", "reason"),
    [
        ((9, 1), (9, 1), "overfit"),
        ((9, 9), (9, 9), "too-high"),
        ((9, 1), (4, 1), "overfit"),
        ((9, 9), (4, 1), "rescued"),
        ((5, 5), (5.5, 1), "overfit"),
        ((5, 1), (5.5, 1), "gap"),
    ],
)
def test_a_verdict_that_the_training_losses_contradict_is_withheld(off, on, reason):
    need = arms_that_end_at(off, on)
    assert need.reason == reason and (need.verdict == "inconclusive") == (reason == "overfit")


@pytest.mark.parametrize(
    ("without", "with_warmup", "verdict"),
    [(0.04, 0.002, "inconclusive"), (0.04, 0.035, "not-needed"), (0.001, 0.0001, "not-needed")],
)
def test_a_collapse_onto_a_rare_labels_frequency_is_not_called_safe(without, with_warmup, verdict):
    result = checked(lambda warmup, *_: math.exp(with_warmup if warmup else without), own=True)
    assert result.verdict == verdict
    assert ("in_nats=False" in result.finding) == (verdict == "inconclusive")


def test_the_page_and_the_json_give_the_same_statuses():
    result = checked(two_arms(600, 50), own=True, search=False)
    assert result.verdict == "needs-warmup" and "falls far behind" in result.finding
    shown = [row[1] for row in result._summary.tables[0].rows]
    assert shown == [cell["outcome"] for cell in result.cells] == ["trained", "trained"]


def test_a_verdict_names_the_clipping_and_the_schedule_that_it_had():
    result = checked(two_arms(50, 50), changes={"train.clip": 0, "train.schedule": "linear"})
    assert "800 steps on the linear schedule, no gradient clipping" in result.finding


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant", "inverse-sqrt"])
def test_the_lines_to_paste_run_and_give_the_checked_recipe(schedule):
    import transformers

    changes = {"train.beta2": 0.98, "train.weight_decay": 0.1, "train.schedule": schedule}
    paste = checked(lambda warmup, *_: 50 if warmup > 60 else PLATEAU, changes=changes).paste
    names = {"torch": torch, "model": torch.nn.Linear(2, 2), "TrainingArguments": dict}
    exec("\n".join(paste.values()), names)
    (matrices, vectors), args = names["optimizer"].param_groups, names["args"]
    assert (matrices["weight_decay"], vectors["weight_decay"]) == (0.1, 0)
    assert (matrices["betas"], args["adam_beta2"]) == ((0.9, 0.98), 0.98)
    assert args.keys() <= transformers.TrainingArguments.__dataclass_fields__.keys()
    theirs = transformers.get_scheduler(
        args["lr_scheduler_type"],
        torch.optim.SGD(names["model"].parameters(), args["learning_rate"]),
        args["warmup_steps"],
        800,
        args.get("lr_scheduler_kwargs"),
    )
    shares = [Schedule(1, 800, 100, schedule, 0.1).rate(step) for step in range(800)]
    assert [*map(names["scheduler"].lr_lambdas[0], range(800))] == pytest.approx(shares)
    # Its warmup starts from zero, one step earlier.
    assert [*map(theirs.lr_lambdas[0], range(800))] == pytest.approx(shares, abs=0.011)


def test_a_schedule_that_transformers_lacks_is_not_pasted_as_another():
    changes = {"train.schedule": "inverse-sqrt"}
    paste = checked(lambda warmup, *_: 50 if warmup else PLATEAU, changes=changes).paste
    assert "inverse_sqrt" not in paste["transformers"] and "optimizers=" in paste["transformers"]


def test_runs_that_go_nan_in_both_arms_still_give_a_verdict():
    record, cells = carried_out(two_arms(60, 50), seeds=3, search=False)
    for cell, seeds in zip(cells, ([0, 1], [2]), strict=False):
        for seed in seeds:
            lost = {"status": "diverged", "loss": None, "steps_trained": 1}
            lost["curve"] = [CurvePoint(step=1, rate=0.01, loss=None)]
            cell.stored[seed] = cell.stored[seed].model_copy(update=lost)
    cells = [CellRuns(cell.record, cell.data, cell.stored) for cell in cells]
    assert check_report(record, cells, [])[0].verdict == "inconclusive"
