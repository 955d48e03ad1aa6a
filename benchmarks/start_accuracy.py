"""How often `normlab check --quick --no-search` is right, against whole runs on other seeds.

python benchmarks/start_accuracy.py [--out DIR] [--jobs N]

Stop it at any time: the same command goes on from the stored runs.
"""

import argparse
import csv
import json
import multiprocessing
import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from scipy.stats import beta
from start_cases import FAMILIES
from start_truth import truth
from watch_families import PACKAGES, source_lines

import normlab
from normlab.core.machine import usable_cores

CASES = Path(__file__).with_name("start_cases.py")


def arguments(name, folder):
    """The target and options of `check`, with the plain loop's recipe."""
    family = FAMILIES[name]
    recipe = {"train.steps": family.steps, "train.weight_decay": 0.01}
    if family.config:
        (folder / "config.json").write_text(json.dumps(family.config))
        return str(folder / "config.json"), {"set": recipe}
    if not family.pretrained:
        return f"{CASES}:task", {"set": recipe | {"model.args.family": name}}
    with (table := folder / "lines.csv").open("w", newline="", encoding="utf-8") as file:
        pools = zip(PACKAGES, source_lines()[False], strict=True)
        rows = [(line, package) for package, lines in pools for line in lines]
        csv.writer(file).writerows([("text", "package"), *rows])
    recipe |= {"model.context": 16, "train.batch": 16, "train.beta2": 0.95}
    return family.pretrained, {"pretrained": True, "data": table, "label": "package", "set": recipe}


def examine(name, lr, out):
    folder = out / re.sub(r"[^\w.]+", "-", f"{name}-{lr:g}")
    found = truth(name, lr, folder)
    target, options = arguments(name, folder)
    look = normlab.check(
        target, lr, quick=True, search=False, out=folder / "look", jobs=1, progress=False, **options
    )
    gains = ", ".join(f"{gain:.2f}" for gain in found["gains"])
    outcome = "safe" if found["is_safe"] else "unsafe"
    print(f"| {name} | {lr:g} | {outcome} ({gains}) | {look.start} | {look.steps_trained} |")
    return found | {"start": look.start, "steps": look.steps_trained, "name": name}


def tally(name, answers, cases):
    pairs = [(answer, case["is_safe"]) for answer, case in zip(answers, cases, strict=True)]
    unsafe, unclear = sum(not case["is_safe"] for case in cases), answers.count("unclear")
    falsely_safe, alarms = pairs.count(("learns", False)), pairs.count(("collapses", True))
    bound = beta.ppf(0.95, falsely_safe + 1, unsafe - falsely_safe) if falsely_safe < unsafe else 1
    right = len(cases) - unclear - falsely_safe - alarms
    print(f"| {name} | {right} | {unclear} | {alarms} | {falsely_safe} (under {bound:.0%}) |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("normlab-runs/start-accuracy"))
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    print("| Model | Rate | Truth (gains) | `check --quick` | Steps |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        pairs = [(name, lr) for name, family in FAMILIES.items() for lr in family.rates]
        jobs = [pool.submit(examine, *pair, options.out) for pair in pairs]
        cases = [job.result() for job in jobs]
    unsafe = [case for case in cases if not case["is_safe"]]
    pre_norm = sum(not FAMILIES[case["name"]].is_post for case in unsafe)
    print(f"\n{len(cases)} cases; {len(unsafe)} are unsafe, {pre_norm} of them not post-norm.\n")
    print("| Rule | Right | Unclear | False alarms | Falsely safe (95% bound) |")
    print("|---|---|---|---|---|")
    tally("`check --quick`", [case["start"] for case in cases], cases)
    rivals = {
        "Post needs warmup": [FAMILIES[case["name"]].is_post for case in cases],
        "Over the critical rate": [case["over_critical_rate"] for case in cases],
    }
    for name, alarms in rivals.items():
        tally(name, ["collapses" if alarm else "learns" for alarm in alarms], cases)
    print(f"\nA look trained a median of {statistics.median(c['steps'] for c in cases):.0f} steps.")


if __name__ == "__main__":
    main()
