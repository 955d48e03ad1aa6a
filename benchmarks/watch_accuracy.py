"""How often, and how early, does the watcher flag a run that fails?

    python benchmarks/watch_accuracy.py [--fitted-only]

It judges the stored numbers of 144 small runs. With another --out it trains them again, in about 40
minutes on two cores, and goes on from where it was. The watcher's rules and its rivals' are
fixed on the fitted families alone.

A run's lead is the nats by which its validation loss beats the best guess that ignores the input.
It fails with a lead under 0.05, and trains well with half its family's best. The rival is the best
of 1,056 early-stopping rules with no alarm on a fitted run that trains well.
"""

import argparse
import functools
import itertools
import math
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from watch_families import FITTED, HELD_OUT
from watch_runs import Case, first_alarm, first_alarm_of_replay, trained

FAMILIES = FITTED | HELD_OUT
FAILS_UNDER = 0.05  # nats of gain
WELL_OVER = 0.5  # of the family's best gain


def cases(families):
    for name, family in families.items():
        rates = [(placement, lr) for placement, own in family.rates.items() for lr in own]
        grid = itertools.product(rates, (0, family.steps // 5), (0.0, 0.1))
        for seed, ((placement, lr), warmup, dropout) in enumerate(grid):
            yield Case(name, placement, lr, warmup, dropout, family.steps, seed, seed % 5 == 4)


def train(case, folder):
    return trained(FAMILIES[case.family].build, case, folder) | {"case": case}


def with_truth(families, folder):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        runs = list(pool.map(train, cases(families), itertools.repeat(folder)))
    for run in runs:
        own = (other["gain"] for other in runs if other["case"].family == run["case"].family)
        best = max(filter(math.isfinite, own))
        is_well = run["gain"] >= WELL_OVER * best
        run["truth"] = ("well" if is_well else "poorly") if run["gain"] >= FAILS_UNDER else "fails"
    return runs


def stalled(run, window, patience, margin, ceiling):
    """Early stopping: the mean loss makes no new low, and is still near its first value."""
    losses = np.array([step["loss"] for step in run["steps"] if "loss" in step])
    means = np.convolve(losses, np.ones(window) / window, "valid")
    lowest, since = math.inf, 0
    for step, mean in enumerate(means, start=window):
        if mean < lowest * (1 - margin):
            lowest, since = mean, step
        if not math.isfinite(mean) or (step - since >= patience and mean > ceiling * losses[0]):
            return step
    return None


def best_rule(rule, grid, runs):
    """The most failures flagged without a false alarm, and then the earliest."""

    def merit(candidate):
        false, _, flagged, median = score(candidate, runs)
        return -false, flagged, -median

    settings = (
        dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())
    )
    return max((functools.partial(rule, **each) for each in settings), key=merit)


def score(rule, runs):
    shares = {"well": [], "poorly": [], "fails": []}
    for run in runs:
        if (step := rule(run)) is not None:
            shares[run["truth"]].append(step / run["case"].steps)
    return *map(len, shares.values()), statistics.median(shares["fails"] or [math.inf])


def print_scores(title, rules, runs):
    well, poorly, fails = (sum(r["truth"] == t for r in runs) for t in ("well", "poorly", "fails"))
    print(
        f"\n| {title} | Alarms on {well} that train well | On {poorly} that train poorly ", end=""
    )
    print(f"| On {fails} that fail | Median share of the run |\n|---|---|---|---|---|")
    for name, rule in rules.items():
        *counts, median = score(rule, runs)
        print(f"| {name} | {' | '.join(map(str, counts))} | {median:.0%} |")
    for run in runs:
        if (run["truth"] == "fails") == (first_alarm(run) is None):
            print(f"{run['case'].name}: gain {run['gain']:.2f}, {run['truth']}, {first_alarm(run)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "raw/watch-accuracy")
    parser.add_argument("--fitted-only", action="store_true")
    options = parser.parse_args()
    fitted = with_truth(FITTED, options.out)
    grid = {
        "window": (4, 16, 48),
        "patience": (10, 20, 30, 45, 60, 80, 100, 130, 160, 200, 300),
        "margin": (0.002, 0.01, 0.03, 0.1),
        "ceiling": (0, 0.5, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95),
    }
    rival = best_rule(stalled, grid, fitted)
    print("The best rule on the loss alone:", rival.keywords)
    rules = {
        "The watcher": first_alarm,
        "A replay's readings": first_alarm_of_replay,
        "The loss alone": rival,
    }
    print_scores("Fitted", rules, fitted)
    if not options.fitted_only:
        print_scores("Held out", rules, with_truth(HELD_OUT, options.out))


if __name__ == "__main__":
    main()
