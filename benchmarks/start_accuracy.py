"""How often `normlab check --quick` is right, against whole runs on other seeds.

    python benchmarks/start_accuracy.py [--families NAME ...]
    python benchmarks/start_accuracy.py --safe-rates

It judges the stored numbers, and trains whatever is missing. The truth is two seeds in a plain
loop, for 600 steps without warmup (150 for a fine-tune). A case is safe if each ends 0.05 under
the best guess that ignores the input. With --safe-rates, each held-out family's
`highest_safe_rate` is put to that test in five seeds.
"""

import argparse
import multiprocessing
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from start_cases import FAMILIES, FITTED, HELD_OUT
from start_runs import FamilyRuns
from watch_runs import prepare_process

LOOK_SEEDS, TRUTH_SEEDS, FRESH_SEEDS = (0, 1), (100, 101), range(200, 205)
LEAST_LEAD = 0.05


def opened(name, out):
    prepare_process()
    warnings.simplefilter("ignore")
    return FamilyRuns(name, out)


def examine(name, lr, out):
    runs = opened(name, out)
    statuses, marginal, steps = zip(*(runs.look(lr, seed) for seed in LOOK_SEEDS), strict=True)
    answer = "learns" if set(statuses) == {"trained"} and not any(marginal) else "unclear"
    answer = "collapses" if set(statuses) <= {"collapsed", "diverged"} else answer
    leads = [runs.lead(lr, seed) for seed in TRUTH_SEEDS]
    print(f"| {name} | {lr:g} | {leads} | {answer} | {sum(steps)} |", flush=True)
    alarms = {"Post needs warmup": FAMILIES[name].is_post}
    alarms["Over the critical rate"] = runs.is_over_critical_rate(lr)
    answers = {rule: "collapses" if alarm else "learns" for rule, alarm in alarms.items()}
    return min(leads) > LEAST_LEAD, {"`check --quick`": answer, **answers}, sum(steps)


def try_safe_rate(name, out):
    runs = opened(name, out)
    rate = runs.highest_safe_rate()
    leads = [runs.lead(rate, seed) for seed in FRESH_SEEDS] if rate else []
    print(f"| {name} | {rate} | {leads} |", flush=True)
    return rate and min(leads) > LEAST_LEAD


def tally(title, cases):
    unsafe = sum(not is_safe for is_safe, *_ in cases)
    steps = statistics.median(steps for *_, steps in cases)
    print(f"\n{title}: {len(cases)} cases, {unsafe} unsafe. A look took {steps:.0f} steps.\n")
    print("| Rule | Right | Unclear | False `collapses` | False `learns` |")
    for rule in cases[0][1]:
        pairs = [(answers[rule], is_safe) for is_safe, answers, _ in cases]
        unclear = sum(answer == "unclear" for answer, _ in pairs)
        wrong = pairs.count(("collapses", True)), pairs.count(("learns", False))
        print(
            f"| {rule} | {len(cases) - unclear - sum(wrong)} | {unclear} | {wrong[0]} | "
            f"{wrong[1]} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "raw/start-accuracy")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--safe-rates", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        if options.safe_rates:
            names = [name for name in options.families if name in HELD_OUT]
            passed = [*pool.map(try_safe_rate, names, [options.out] * len(names))]
            print(f"{sum(map(bool, passed))} of {len(names)} train in every seed.")
            return
        pairs = [(name, lr) for name in options.families for lr in FAMILIES[name].rates]
        jobs = {pair: pool.submit(examine, *pair, options.out) for pair in pairs}
        cases = {pair: job.result() for pair, job in jobs.items()}
    for title, half in (("Fitted", FITTED), ("Held out", HELD_OUT)):
        if own := [case for (name, _), case in cases.items() if name in half]:
            tally(title, own)


if __name__ == "__main__":
    main()
