"""Is the rate and warmup that `normlab check -- COMMAND` recommends as good as a grid's best?

    python benchmarks/check_scripts.py [--scripts NAME ...]

It scores the stored probes and runs, and trains whatever today's rules ask for that is missing.
With another --out it trains all anew, in about 40 minutes on two cores.
"""

import argparse
import logging
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
import script_cases
import torch
from raw_store import Stored
from rescue_cases import outcome
from script_cases import FAMILIES, FITTED, HELD_OUT, SCRIPTS, train
from watch_runs import prepare_process

from normlab.core.readings import ProbeRecord
from normlab.studies.script.sandbox import Sandbox
from normlab.studies.script.verdict import ScriptRecord, ScriptVerdict

SEEDS = (0, 1, 2)  # the probes, the grid and the rivals have the first
TRAINED, AIM = 0.5, 0.95  # of the grid's best gain


class ScriptRuns(Stored):
    def __init__(self, name, folder):
        super().__init__(folder / f"{name}.json")
        self.name = name

    def gain(self, lr, warmup, seed):
        key = f"run {lr:g} {warmup} {seed}"
        return self.once(key, lambda: outcome(train(self.name, lr, warmup, seed))["gain"])

    def probe(self, peak, steps):
        def work():
            sandbox = Sandbox([sys.executable, script_cases.__file__, self.name], False)
            plan = {"peak": peak, "steps": steps, "seconds": 1e9, "run": None}
            return asdict(sandbox.probe(plan, time.monotonic() + 1e4, lambda _: None)) | {
                "code": []
            }

        return ProbeRecord(**self.once(f"probe {peak} {steps}", work))


def checked(stored):
    record = ScriptRecord(command=[], probes=[stored.probe(None, None)])
    while probe := (verdict := ScriptVerdict(record)).next_probe:
        record.probes.append(stored.probe(*probe))
    return verdict


def range_test(script, steps=150):
    """Smith's: the rate rises from 1e-6 to 10. It takes a tenth of that of the lowest loss."""
    torch.manual_seed(0)
    problem, draw, losses = FAMILIES[script.family].build(), torch.Generator().manual_seed(0), []
    optimizers, rates = script.optimizers(problem.model.train(), 1.0), np.geomspace(1e-6, 10, steps)
    for rate in rates:
        (loss := problem.loss(problem.model, problem.batch(draw, False))).backward()
        torch.nn.utils.clip_grad_norm_(problem.model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * float(rate)
            optimizer.step(), optimizer.zero_grad()
        losses.append(loss.item())
    smoothed = np.convolve(np.nan_to_num(losses, nan=1e9), np.ones(9) / 9, "valid")
    return float(f"{rates[smoothed.argmin() + 4] / 10:.2g}")


def score(name, options):
    prepare_process()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    script, stored = SCRIPTS[name], ScriptRuns(name, options.out)
    verdict, tenth = checked(stored), script.steps // 10
    probes = " ".join(f"{t.rate:g}:{t.start[0]}{t.loss:.3g}" for t in verdict.tried)
    grid = {(lr, w): stored.gain(lr, w, 0) for lr in script.grid for w in (tenth, 3 * tenth)}
    (lr, warmup), rate = max(grid, key=grid.get), verdict.recommended_rate
    if options.probes_only:
        gains = " ".join(f"{r:g}/{w}:{g / grid[lr, warmup]:.2f}" for (r, w), g in grid.items())
        return print(name, verdict.spent, verdict.start, rate, probes, "\n   ", gains, flush=True)
    own = [stored.gain(rate, verdict.warmup, seed) if rate else 0.0 for seed in SEEDS]
    rivals = [(script.lr, script.warmup), (3e-4, tenth)]
    rivals.insert(1, (stored.once("range test", lambda: range_test(script)), tenth))
    shares = [gain / grid[lr, warmup] for gain in (*own, *(stored.gain(*r, 0) for r in rivals))]
    own, rivals = shares[: len(own)], shares[len(own) :]
    # The best of a noisy grid is partly luck, which its other seeds show.
    again = [stored.gain(lr, warmup, seed) / grid[lr, warmup] for seed in SEEDS[1:]]
    print(
        f"| {name} | {verdict.start} | {lr:g}, {warmup} "
        f"| {', '.join(f'{each:.0%}' for each in again)} | {rate}, {verdict.warmup} "
        f"| {verdict.spent / script.steps:.2f} | {', '.join(f'{each:.0%}' for each in own)} "
        f"| {' | '.join(f'{each:.0%}' for each in rivals)} |",
        flush=True,
    )
    return min(own) >= TRAINED, [own[0], *rivals]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "raw/check-scripts")
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--probes-only", action="store_true", help="and the grid, to fix rules by")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    print("| Script | `start` | Best of the grid | Its gain in other seeds | Recommended ", end="")
    print("| Cost | Its gain, by seed | As written | The range test | 3e-4 |")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {name: pool.submit(score, name, options) for name in options.scripts}
        scores = {name: job.result() for name, job in jobs.items()}
    for title, half in (
        {} if options.probes_only else {"Fitted": FITTED, "Held out": HELD_OUT}.items()
    ):
        if own := [scores[name] for name in half if name in scores]:
            shares = np.array([each for _, each in own])
            print(
                f"{title}: trains in all seeds in {sum(trains for trains, _ in own)} of {len(own)}."
            )
            print("  Reach the aim:", (shares >= AIM).sum(0), "Mean:", shares.mean(0).round(2))


if __name__ == "__main__":
    main()
