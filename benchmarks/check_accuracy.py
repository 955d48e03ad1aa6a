"""How often `normlab check` is right, against runs twice as long on other seeds.

python benchmarks/check_accuracy.py [--out DIR] [--steps N]

Stop it at any time: the same command goes on from the stored runs.

Each check has trials of 500 steps and no search. The truth is three runs an arm of 1,000 steps.
Safe is `not-needed` or `warmup-helps`. No rule was fitted to these cases.
"""

import argparse
import json
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from scipy.stats import beta

import normlab
from normlab.core.machine import usable_cores

MODELS = Path(__file__).with_name("check_models.py")
TRUTH_SEEDS = [100, 101, 102]
UNSAFE, SAFE = ("needs-warmup", "fails-either-way"), ("warmup-helps", "not-needed")

SIZE = {"vocab_size": 1024, "hidden_size": 64, "num_attention_heads": 2}
MLP = {"intermediate_size": 128}
BERT = MLP | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
GPT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
OPT = {"ffn_dim": 128, "word_embed_proj_dim": 64, "dropout": 0.0}


@dataclass(frozen=True)
class Case:
    name: str
    model: str  # a transformers model type, or a name in check_models.py
    is_post: bool
    depth: int
    lr: float
    options: dict = field(default_factory=dict)


# Each was fixed before it was run. The last two are there so that a third need warmup.
CASES = [
    Case("BERT decoder", "bert", True, 10, 2e-3, BERT | {"is_decoder": True}),
    Case("BERT decoder", "bert", True, 2, 2e-3, BERT | {"is_decoder": True}),
    Case("GPT-1", "openai-gpt", True, 6, 4e-3, GPT),
    Case("OPT post-norm", "opt", True, 8, 3e-3, OPT | {"do_layer_norm_before": False}),
    Case("ELECTRA decoder", "electra", True, 4, 8e-3, BERT | {"is_decoder": True}),
    Case("BERT masked", "bert", True, 2, 3e-3, BERT),
    Case("GPT-2", "gpt2", False, 6, 1e-2, GPT | {"n_inner": 128}),
    Case("Llama", "llama", False, 3, 2e-3, MLP),
    Case("GPT-NeoX", "gpt_neox", False, 4, 3e-2, MLP),
    Case("OLMo 2", "olmo2", False, 4, 1e-3, MLP),
    Case("nn, tutorial", "Decoder", True, 12, 5e-3, {"tutorial": True}),
    Case("nn, default", "Decoder", True, 8, 1e-2),
    Case("nn, default", "Decoder", True, 6, 5e-4),
    Case("nn, tied", "Decoder", True, 6, 6e-3, {"tied": True}),
    Case("nn, norm_first", "Decoder", False, 8, 4e-3, {"norm_first": True}),
    Case("nn.Transformer, reversal", "reversal", True, 4, 6e-3),
    Case("RoBERTa decoder", "roberta", True, 5, 6e-3, BERT | {"is_decoder": True}),
    Case("nn, tied", "Decoder", True, 8, 4e-3, {"tied": True}),
]


def target_of(case, folder):
    if case.model in ("Decoder", "reversal"):
        args = case.options | {"depth": case.depth}
        return f"{MODELS}:{case.model}", {f"model.args.{name}": v for name, v in args.items()}
    config = SIZE | case.options | {"model_type": case.model, "num_hidden_layers": case.depth}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder / "config.json"), {}


def truth_of(runs):
    """The verdicts' definitions applied to the long runs as they fell, with no statistics."""
    off, on = ([r for r in runs if bool(r["factors"]["train.warmup"]) == w] for w in (False, True))
    pairs = list(zip(off, on, strict=True))
    gap = math.exp(statistics.fmean((a["loss"] or 50) - (b["loss"] or 50) for a, b in pairs))
    if all(run["status"] != "trained" for run in runs):
        return "fails-either-way", gap
    if gap > 1.5 or any(a["status"] != "trained" == b["status"] for a, b in pairs):
        return "needs-warmup", gap
    return "warmup-helps" if gap > 1.05 else "not-needed", gap


def examine(number, case, out, steps):
    folder = out / f"{number:02}"
    target, args = target_of(case, folder)
    shared = {"jobs": 1, "progress": False}
    # A check has one core here, so it gets twice the default budget.
    trials = {"set": args | {"train.steps": steps}, "minutes": 30, "search": False}
    check = normlab.check(target, case.lr, out=folder / "check", **trials, **shared)
    study = {
        "model.target": target,
        "train": {"lr": case.lr, "steps": 2 * steps},
        "vary": {"train.warmup": [0, math.ceil(steps / 4)]},
    }
    long = normlab.run(study, set=args, seeds=TRUTH_SEEDS, out=folder / "truth", **shared)
    truth, true_gap = truth_of(long.runs)
    minutes = sum(run["seconds"] for run in check.runs) / 60
    print(
        f"| {case.name} | {case.depth} | {case.lr:g} | {truth} ({true_gap:.2f}) | {check.verdict} "
        f"({check.gap['value']:.2f}) | {check.start} | {check.steps_trained:,} |",
        flush=True,
    )
    return case, truth, check.verdict, check.steps_trained, minutes


def tally(name, answers, truths):
    pairs = list(zip(answers, truths, strict=True))
    unsafe = sum(truth in UNSAFE for truth in truths)
    undecided = answers.count("inconclusive")
    falsely_safe = sum(answer in SAFE and truth in UNSAFE for answer, truth in pairs)
    alarms = sum(answer in UNSAFE and truth in SAFE for answer, truth in pairs)
    bound = beta.ppf(0.95, falsely_safe + 1, unsafe - falsely_safe) if falsely_safe < unsafe else 1
    right = len(pairs) - undecided - falsely_safe - alarms
    print(
        f"{name}: right about whether it is safe in {right} of {len(pairs)}, inconclusive in "
        f"{undecided}, {alarms} false alarms, and falsely safe in {falsely_safe} of {unsafe} "
        f"unsafe cases (a rate under {bound:.0%}, with 95% confidence)."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("normlab-runs/check-accuracy"))
    parser.add_argument("--steps", type=int, default=500, help="the length of a check's trials")
    options = parser.parse_args()
    print("| Model | Depth | Rate | Truth (gap) | `check` (gap) | `start` | Steps trained |")
    print("|---|---|---|---|---|---|---|")
    with ThreadPoolExecutor(usable_cores()) as pool:
        jobs = [
            pool.submit(examine, *each, options.out, options.steps) for each in enumerate(CASES)
        ]
        cases, truths, verdicts, steps, minutes = zip(*(job.result() for job in jobs), strict=True)
    exact = sum(verdict == truth for verdict, truth in zip(verdicts, truths, strict=True))
    print(f"\nThe verdict is the truth's in {exact} of {len(cases)} cases.")
    tally("check", verdicts, truths)
    tally("Post needs warmup", [UNSAFE[0] if c.is_post else SAFE[1] for c in cases], truths)
    print(
        f"A check trained a median of {statistics.median(steps):,.0f} steps, in "
        f"{statistics.median(minutes):.1f} minutes of one core (at most {max(minutes):.1f})."
    )


if __name__ == "__main__":
    main()
