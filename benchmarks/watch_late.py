"""Does the watcher tell a late failure in time and with its cause, and leave a healthy run alone?

    python benchmarks/watch_late.py [--fitted-only]

It judges the stored numbers of 112 runs of 1,500 steps. With another --out it trains them again, in
about 15 minutes on two cores, and goes on from where it was. The watcher's rules and its rival's
are fixed on the fitted families alone.

Half the runs meet something planned, such as a warm restart, and half a fault between steps 600 and
970. A run fails once its validation loss has given back a quarter of its fall. The rival is the
best of 192 rules for a leap of the loss.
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
from late_cases import FAULTS, FITTED, HELD_OUT, PLANNED, train
from watch_runs import judged, steps_of, stored

FAMILIES = FITTED | HELD_OUT
HARM = 0.25  # of the validation loss's fall so far, lost again
IN_TIME = 20  # steps


def trained(case, folder):
    name, plan, seed = case
    event = 600 + 37 * (seed % 11)

    def work():
        with steps_of() as raw:
            validation = train(FAMILIES[name], plan, event, seed)
        return raw | {"validation": [*validation.items()]}

    run = stored(folder / f"{name}_{plan}.json.xz".replace(" ", "-"), work)
    return run | {"family": name, "plan": plan, "event": event} | truth(run, plan, event)


def truth(run, plan, event):
    """From the validation loss alone. A planted fault that does no harm is neither kind."""
    losses = dict(run["validation"])
    before = min(loss for step, loss in losses.items() if step < event)
    limit = before + HARM * (losses[0] - before)
    harmed = [step for step, loss in losses.items() if step >= event and loss > limit]
    ends_harmed = statistics.median([*losses.values()][-5:]) > limit
    if plan in PLANNED:  # a new data set has its own level
        return {"truth": "neither" if ends_harmed and plan != "new data" else "healthy"}
    if not harmed:
        return {"truth": "neither"}
    onset = harmed[0] if plan == "rate climb" else event + 1
    return {"truth": "fails", "onset": onset, "ends_harmed": ends_harmed}


def runs_of(families, folder):
    cases = itertools.product(FAMILIES, [*PLANNED, *FAULTS])
    seeded = [(name, plan, seed) for seed, (name, plan) in enumerate(cases) if name in families]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(trained, seeded, itertools.repeat(folder)))


def watcher(run):
    """Each alarm's step and cause, and whether the last word is that the run is well."""
    judge = judged(run)
    return [(each.step, each.cause or each.code) for each in judge.findings], judge.status


def leap(run, window, history, deviations, share):
    """The recent median loss is over the mean before it, by some deviations and by a share."""
    losses = np.array([step["loss"] for step in run["steps"] if "loss" in step])
    views = np.lib.stride_tricks.sliding_window_view(losses, history + window)
    with np.errstate(invalid="ignore", over="ignore"):
        level, spread = views[:, :history].mean(1), views[:, :history].std(1)
        rise = np.median(views[:, history:], axis=1) - level
        is_sound = rise <= np.maximum(deviations * spread, share * (losses[0] - level).clip(level))
    steps = np.flatnonzero(~is_sound)[:1] + history + window
    return [(step, "") for step in steps.tolist()], "failing" if len(steps) else "learning"


def score(rule, runs):
    counts = dict.fromkeys(["false", "told", "in time", "right cause", "ends learning"], 0)
    mistakes = []
    for run in runs:
        alarms, status = rule(run)
        is_right = True
        if run["truth"] == "healthy":
            counts["false"] += bool(alarms)
            is_right = not alarms
        elif run["truth"] == "fails":
            step, cause = alarms[0] if alarms and alarms[0][0] >= run["event"] else (math.inf, "")
            is_in_time = step <= run["onset"] + IN_TIME
            is_right = is_in_time and cause in FAULTS[run["plan"]]
            is_praised = run["ends_harmed"] and status == "learning"
            counts["told"] += step < math.inf
            counts["in time"] += is_in_time
            counts["right cause"] += is_right
            counts["ends learning"] += is_praised
            is_right &= not is_praised
        if not is_right:
            when = run.get("onset", run["event"])
            mistakes.append(f"{run['family']}, {run['plan']} at {when}: {alarms[:3]}, {status}")
    return counts, mistakes


def best_rival(runs):
    """The most failures told in time, where a false alarm costs as much as three."""
    grid = {
        "window": (1, 3, 7, 15),
        "history": (32, 128),
        "deviations": (2, 3, 6, 10),
        "share": (0.05, 0.1, 0.2, 0.4, 0.8, 1.5),
    }
    settings = (dict(zip(grid, each, strict=True)) for each in itertools.product(*grid.values()))

    def merit(rule):
        counts, _ = score(rule, runs)
        return counts["in time"] - 3 * counts["false"]

    return max((functools.partial(leap, **each) for each in settings), key=merit)


def print_scores(title, rival, runs):
    healthy, fails = (sum(run["truth"] == kind for run in runs) for kind in ("healthy", "fails"))
    lasting = sum(run.get("ends_harmed", False) for run in runs)
    print(f"\n| {title} | Alarms on {healthy} healthy | Of {fails} failures, told ", end="")
    print(f"| Within {IN_TIME} steps | And the right cause | Of {lasting} lasting, `learning` |")
    for name, rule in {"The loss alone": rival, "The watcher": watcher}.items():
        counts, mistakes = score(rule, runs)
        print(f"| {name} | {' | '.join(map(str, counts.values()))} |")
    print(*mistakes, sep="\n")
    print("Neither:", [f"{r['family']}, {r['plan']}" for r in runs if r["truth"] == "neither"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "raw/watch-late")
    parser.add_argument("--fitted-only", action="store_true")
    options = parser.parse_args()
    fitted = runs_of(FITTED, options.out)
    rival = best_rival(fitted)
    print("The best rule on the loss alone:", rival.keywords)
    print_scores("Fitted", rival, fitted)
    if not options.fitted_only:
        print_scores("Held out", rival, runs_of(HELD_OUT, options.out))


if __name__ == "__main__":
    main()
