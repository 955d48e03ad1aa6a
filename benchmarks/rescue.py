"""Does `--rescue` finish a run that would have been lost, and leave a healthy one alone?

    python benchmarks/rescue.py [--fitted-only] [--again ARM ...]

It scores the stored outcomes, and trains any that are missing: with another --out, all of them, in
over an hour on two cores. `--again rescue` repeats one arm, after a change of the rules.
Those are fixed on the fitted families alone.
"""

import argparse
import collections
import copy
import json
import math
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, replace
from pathlib import Path

from rescue_cases import (
    FAMILIES,
    FITTED,
    HELD_OUT,
    READ_ONCE,
    gradient_norm,
    grid,
    outcome,
    sound,
    suspects,
    train,
)
from watch_runs import prepare_process

import normlab

TRAINED = 0.5  # of the best gain, as in the watcher's benchmark; a run with less is lost
ARMS = {
    "alone": "Alone",
    "skip": "Skipping bad updates",
    "halve": "Rewinding and halving",
    "rescue": "`--rescue`",
    "advised": "The script as advised",
}


class Skipping:
    """Skips an update whose loss or gradient is not finite, or six deviations over the last 128."""

    def __init__(self):
        self.histories = [collections.deque(maxlen=128) for _ in range(2)]

    def __call__(self, model, optimizer, loss):
        pairs = list(zip((loss, gradient_norm(model).item()), self.histories, strict=True))
        if all(math.isfinite(value) for value, _ in pairs):
            if not any(self.is_outlier(*pair) for pair in pairs):
                optimizer.step()
            for value, history in pairs:
                history.append(value)

    @staticmethod
    def is_outlier(value, history):
        mean = statistics.fmean(history or [0])
        spread = math.sqrt(statistics.fmean([(each - mean) ** 2 for each in history] or [0]))
        return len(history) >= 16 and value > mean + 6 * spread


class Halving:
    """Keeps two states, 32 steps apart. On trouble it takes the older, and halves the rate.

    Trouble is a NaN, a smoothed loss 15% over its best for 20 steps, or the watcher's collapse.
    """

    def __init__(self):
        self.states, self.scale, self.steps = collections.deque(maxlen=2), 1.0, 0
        self.watcher, self.collapses = None, 0
        self.smoothed, self.best, self.high_steps = None, math.inf, 0

    def __call__(self, model, optimizer, loss):
        self.smoothed = loss if self.smoothed is None else 0.9 * self.smoothed + 0.1 * loss
        self.best = min(self.best, self.smoothed)
        self.high_steps = (self.high_steps + 1) * (self.smoothed > 1.15 * self.best)
        is_collapsed = self.watcher.status == "collapsed" and self.steps >= 48 * bool(
            self.collapses
        )
        if not math.isfinite(loss) or self.high_steps >= 20 or is_collapsed:
            weights, moments, self.best = self.states[0]
            model.load_state_dict(weights)
            optimizer.load_state_dict(copy.deepcopy(moments))
            self.states = collections.deque([self.states[0]], maxlen=2)
            self.scale, self.steps, self.smoothed, self.high_steps = self.scale / 2, 1, None, 0
            self.collapses += is_collapsed
            return
        if self.steps % 32 == 0 and not self.high_steps and self.watcher.status != "collapsed":
            best = self.best if self.states else math.inf
            self.states.append(copy.deepcopy((model.state_dict(), optimizer.state_dict(), best)))
        self.steps += 1
        optimizer.param_groups[0]["lr"] *= self.scale
        optimizer.step()


def advised(script, advice):
    changes = {"lr": advice["peak"], "warmup": advice["warmup"], "clip": advice["clip"]}
    changes |= {"cap": advice["cap"], "checks_gradient": advice["skips_non_finite"]}
    changes["checks_input"] = advice["drops_non_finite_inputs"]
    return replace(script, **{name: value for name, value in changes.items() if value})


def run(family, script, arm):
    if arm in ("alone", "skip"):
        return outcome(train(family, script, Skipping() if arm == "skip" else None))
    halving = Halving() if arm == "halve" else None
    options = {} if halving else {"rescue": True}
    with normlab.watch(out=False, progress=False, **options) as watcher:
        if halving:
            halving.watcher = watcher
        problem = train(family, script, halving)
    if halving:
        return outcome(problem)
    result = watcher.result()
    rescues = [
        [each[key] for key in ("step", "cause", "back_to", "scale")] for each in result.rescues
    ]
    return outcome(problem) | {"rescues": rescues, "advice": result.advice, "status": result.status}


class Outcomes:
    """Of one family's runs, in one file."""

    def __init__(self, name, folder, again):
        self.family, self.path = FAMILIES[name], folder / f"{name.replace(' ', '-')}.json"
        stored = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.runs = {key: each for key, each in stored.items() if key.split()[0] not in again}

    def of(self, script, arm):
        key = " ".join(
            [arm, *(f"{x:g}" if isinstance(x, float) else str(x) for x in astuple(script))]
        )
        if key not in self.runs:
            self.runs[key] = run(self.family, script, arm)
            lines = (f"{json.dumps(key)}: {json.dumps(each)}" for key, each in self.runs.items())
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.with_suffix(".partial").write_text("{\n" + ",\n".join(lines) + "\n}\n")
            self.path.with_suffix(".partial").replace(self.path)
        return self.runs[key]


def cases_of(name, options):
    """Each lost run with the outcome of every arm, and each healthy one alone and with a rescue."""
    prepare_process()
    outcomes, family = Outcomes(name, options.out, options.again), FAMILIES[name]
    best = max(grid(family), key=lambda script: outcomes.of(script, "alone")["gain"])
    best_gain, lost, healthy = outcomes.of(best, "alone")["gain"], [], []
    candidates = suspects(name, family, best)
    if not name.endswith("fine-tune"):
        candidates["sound"] = sound(family, best)
    for kind, scripts in candidates.items():
        for script in scripts:
            alone = outcomes.of(script, "alone")
            case = {
                "family": name,
                "kind": kind,
                "script": script,
                "best": best_gain,
                "alone": alone,
            }
            if kind != "sound" and alone["gain"] < TRAINED * best_gain:
                case |= {arm: outcomes.of(script, arm) for arm in options.arms if arm != "advised"}
                if "advised" in options.arms:
                    advice = case["rescue"]["advice"]
                    case["advised"] = outcomes.of(
                        advised(script, advice) if advice else script, "rescue"
                    )
                lost.append(case)
            elif (
                kind == "sound"
                and alone["gain"] >= TRAINED * best_gain
                and "advised" in options.arms
            ):
                healthy.append(case | {"rescue": outcomes.of(script, "rescue")})
    return lost, healthy


def share(case, arm):
    """An advised script counts only if it needs no rescue."""
    return 0.0 if arm == "advised" and case[arm]["rescues"] else case[arm]["gain"] / case["best"]


def print_scores(title, lost, healthy, arms):
    kinds = collections.Counter(case["kind"] for case in lost)
    columns = " | ".join(f"{kind}, of {count}" for kind, count in kinds.items())
    print(f"\n| {title} | Trained, of {len(lost)} | Over 75% | Median gain | {columns} |")
    for arm in arms:
        shares = [share(case, arm) for case in lost]
        by_kind = [sum(share(c, arm) >= TRAINED for c in lost if c["kind"] == k) for k in kinds]
        counts = [sum(each >= limit for each in shares) for limit in (TRAINED, 0.75)]
        row = [ARMS[arm], *counts, f"{statistics.median(shares):.0%}", *by_kind]
        print(f"| {' | '.join(map(str, row))} |")
    touched = [case for case in healthy if case["alone"]["digest"] != case["rescue"]["digest"]]
    print(f"Bit for bit: {len(healthy) - len(touched)} of {len(healthy)} healthy runs.")
    for case in touched:
        print("Touched:", case["family"], case["script"].event, case["rescue"]["rescues"])


def print_case(case):
    script, arms = case["script"], [arm for arm in ARMS if arm in case]
    print(
        f"{case['family']}, {script.lr:g}, {script.warmup}, {script.event or case['kind']}:",
        *(f"{share(case, arm):.2f}" for arm in arms),
        *(case["rescue"][key] for key in ("status", "rescues") if "rescue" in case),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "raw/rescue")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--fitted-only", action="store_true")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--again", nargs="+", choices=ARMS, default=[])
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--cases", action="store_true", help="print each lost run")
    options = parser.parse_args()
    halves = {"Fitted": FITTED | READ_ONCE} | (
        {} if options.fitted_only else {"Held out": HELD_OUT}
    )
    halves = {title: [n for n in half if n in options.families] for title, half in halves.items()}
    halves = {title: names for title, names in halves.items() if names}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {
            name: pool.submit(cases_of, name, options) for half in halves.values() for name in half
        }
        for title, half in halves.items():
            lost, healthy = (
                [case for name in half for case in jobs[name].result()[n]] for n in (0, 1)
            )
            for case in lost if options.cases else ():
                print_case(case)
            print_scores(title, lost, healthy, options.arms)


if __name__ == "__main__":
    main()
