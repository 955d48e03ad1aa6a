"""AutoWarmup beside the fixed choices, on families that its rule was not tuned on.

python benchmarks/auto_warmup.py [--out DIR] [--jobs N] [--arms NAME ...]
python benchmarks/auto_warmup.py --deep fitted  # or held-out: 8 to 20 blocks, beside fixed warmups
python benchmarks/auto_warmup.py --real-size    # BERT-base's shape, at a rate that collapses

It trains only the runs that --out lacks. After a change of the rule, remove those of AutoWarmup.
"""

import argparse
import functools
import itertools
import json
import math
import multiprocessing
import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import deep_cases
import torch
from start_cases import FAMILIES
from watch_real_size import fresh
from watch_runs import gain, prepare_process

import normlab
from normlab.core.machine import usable_cores

CASES = {
    "ELECTRA decoder": (1e-3, 4e-3, 1.2e-2),
    "RoFormer decoder": (1e-3, 6e-3, 1.2e-2, 2e-2),
    "GPT-1, 4 blocks": (5e-4, 2e-3, 3.5e-3, 6e-3),
    "OPT, post-norm": (7e-4, 2e-3, 4e-3, 1.2e-2),
    "Llama": (3e-3, 5e-2),
    "GPT-NeoX": (3e-3, 0.1),
    "OLMo 2": (3e-3,),
    "DeiT": (1e-3, 5e-3, 3e-2),
    "ALBERT classifier": (3e-4, 4e-3, 7e-3, 1e-2),
    "MPNet classifier": (5e-4, 5e-3, 1e-2),
    "Marian, reversal": (1.2e-2,),
    "T5, reversal": (3e-3,),
    "Forecast, post-norm": (5e-4, 2.5e-3, 4e-3, 6e-3, 1e-2),
    "Rare spikes": (3e-4, 3e-3, 6e-3, 1e-2),
    "MS MARCO fine-tune": (5e-5, 3e-4, 1.2e-3),
}
DEEP = {"fitted": deep_cases.FITTED, "held-out": deep_cases.HELD_OUT}
BETAS, WEIGHT_DECAY, MOST_STEPS, SEED = (0.9, 0.95), 0.01, 500, 7
AUTO, THUMB = "AutoWarmup", "2 / (1 - beta2)"
SHARES = {"10%": 0.1, "25%": 0.25, "75%": 0.75}
ARMS = (AUTO, "None", *SHARES, THUMB, "RAdam", "GI-Adam")


def start_at_squared_gradient(optimizer, *_):
    """GI-Adam (arXiv 2406.09405): the second moment starts there, and keeps its bias correction."""
    for weight in optimizer.param_groups[0]["params"]:
        if weight.grad is not None and weight not in optimizer.state:
            moments = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": weight.grad.square()}
            optimizer.state[weight] = {"step": torch.zeros(()), **moments}


def optimizer_and_schedule(arm, model, lr, steps):
    """Every arm multiplies the same cosine decay to a tenth."""
    options = {"lr": lr, "betas": BETAS, "weight_decay": WEIGHT_DECAY}
    if arm == "RAdam":
        options |= {"decoupled_weight_decay": True, "foreach": True}
        optimizer = torch.optim.RAdam(model.parameters(), **options)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **options)
    if arm == "GI-Adam":
        optimizer.register_step_pre_hook(start_at_squared_gradient)
    warmup = round(2 / (1 - BETAS[1]) if arm == THUMB else SHARES.get(arm, 0) * steps) or 1

    def share(step):
        return (0.55 + 0.45 * math.cos(math.pi * step / steps)) * min(1, (step + 1) / warmup)

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
    if arm == AUTO:
        schedule = normlab.AutoWarmup(optimizer, model, schedule, progress=False)
    return optimizer, schedule


def trained(build, name, lr, steps, arm, folder, seed=SEED):
    """A run that ends worse than the best blind guess is scored as that guess."""
    path = folder / (re.sub(r"[^\w.]+", "-", f"{name} {lr:g} {steps} {arm} {seed}") + ".json")
    if not path.exists():
        prepare_process()
        torch.manual_seed(seed)
        problem, draw = build(), torch.Generator().manual_seed(seed)
        optimizer, schedule = optimizer_and_schedule(arm, problem.model.train(), lr, steps)
        for _ in range(steps):
            problem.loss(problem.model, problem.batch(draw, False)).backward()
            torch.nn.utils.clip_grad_norm_(problem.model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        gained = max(0.0, gain(problem))  # which also turns NaN into 0
        run = {"gain": gained, "trains": gained > 0.05 * min(1, problem.blind_loss)}
        if arm == AUTO:
            run |= {"warmup": schedule.warmup_steps, "fallback": schedule.fallback}
        folder.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(json.dumps(run))
        path.with_suffix(".partial").replace(path)
    return json.loads(path.read_text())


def run_case(name, lr, arms, folder):
    if name in FAMILIES:
        build, steps = FAMILIES[name].build, min(MOST_STEPS, FAMILIES[name].steps)
    else:
        build, steps = (deep_cases.FITTED | deep_cases.HELD_OUT)[name][0], MOST_STEPS
    return {arm: trained(build, name, lr, steps, arm, folder) for arm in arms}


def at_real_size(folder):
    build = functools.partial(fresh, "bert", is_decoder=True)
    print(trained(build, "BERT-base decoder", 2e-4, 600, AUTO, folder))


def summarize(cases, arms):
    """`cases` has each arm's run. The best of a case is that of the rivals, with hindsight."""
    rivals = [arm for arm in arms if arm != AUTO]
    possible = [case for case in cases if any(case[arm]["trains"] for arm in rivals)]

    def lags(arm, among):
        return [max(case[each]["gain"] for each in rivals) - case[arm]["gain"] for case in among]

    gaps = zip(possible, lags("None", possible), strict=True)  # as `check` defines needs-warmup
    needy = [case for case, gap in gaps if not case["None"]["trains"] or gap > math.log(1.5)]
    print(
        f"\nOf {len(cases)} cases, a rival trains in {len(possible)}; {len(needy)} need warmup.\n"
    )
    print("| | Trains | Over the best: mean | Where warmup is needed | Elsewhere | Worst |")
    print("|---|---|---|---|---|---|")
    groups = (cases, needy, [case for case in cases if case not in needy])
    for arm in arms:
        ratios = [
            *(statistics.fmean(lags(arm, each) or [math.nan]) for each in groups),
            max(lags(arm, cases)),
        ]
        columns = " | ".join(f"{math.exp(ratio):.3f}" for ratio in ratios)
        print(f"| {arm} | {sum(case[arm]['trains'] for case in possible)} | {columns} |")


def summarize_deep(cases, arms):
    """Beside the better of each two fixed warmups, and the best of all, chosen for each case."""
    fixed = [arm for arm in arms if arm in SHARES]
    print(f"\nIt trains in {sum(case[AUTO]['trains'] for case in cases)} of {len(cases)} cases.")
    for rivals in [*itertools.combinations(fixed, 2), fixed]:
        lags = [max(case[arm]["gain"] for arm in rivals) - case[AUTO]["gain"] for case in cases]
        mean, worst = math.exp(statistics.fmean(lags)), math.exp(max(lags))
        print(f"Over the best of {', '.join(rivals)}: {mean:.3f}, and at worst {worst:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "raw/auto-warmup")
    parser.add_argument("--jobs", type=int, default=usable_cores())
    parser.add_argument("--arms", nargs="+", choices=ARMS)
    parser.add_argument("--deep", choices=DEEP)
    parser.add_argument("--real-size", action="store_true")
    options = parser.parse_args()
    if options.real_size:
        at_real_size(options.out)
        return
    arms, cases = options.arms or ([AUTO, *SHARES] if options.deep else ARMS), []
    chosen = {name: case[1] for name, case in DEEP[options.deep].items()} if options.deep else CASES
    print(f"| Gain | Rate | {' | '.join(arms)} | Its steps |\n|{'---|' * (len(arms) + 3)}")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        pairs = [(name, lr) for name, rates in chosen.items() for lr in rates]
        jobs = [pool.submit(run_case, *pair, arms, options.out) for pair in pairs]
        for (name, lr), job in zip(pairs, jobs, strict=True):
            cases.append(case := job.result())
            gains = " | ".join(f"{case[arm]['gain']:.2f}" for arm in arms)
            took = " ".join(str(case.get(AUTO, {}).get(k) or "") for k in ("warmup", "fallback"))
            print(f"| {name} | {lr:g} | {gains} | {took.strip()} |", flush=True)
    summarize(cases, arms) if "None" in arms else summarize_deep(cases, arms)


if __name__ == "__main__":
    main()
