"""Why does post-norm collapse without warmup? Each arm removes one suspected cause.

    python benchmarks/mechanism.py    # about 8 minutes on one core

The default study's post-norm model, without warmup, for its first 250 steps.
"""

import itertools
import tempfile
from functools import partial
from pathlib import Path

import torch

from normlab.model.placements.built_in import BUILT_IN
from normlab.studies.design.files import load_study
from normlab.train.data.corpus import StoredCorpus
from normlab.train.data.prepare import prepare
from normlab.train.text_problems import built_in_problem
from normlab.train.trial import Trial

STEPS, LOOKS, SEEDS = 250, (4, 8, 16, 32, 64), (0, 1, 2)


def without_shared_vectors(model):
    """Take from each branch's output what all examples of the batch have in common."""
    for block in model.blocks:
        for branch in (block.attention, block.mlp):
            branch.register_forward_hook(lambda _module, _inputs, out: out - out.mean(0))


def balanced(model, groups, is_fixed):
    """Give each group's gradient the size 0.1: at every step, or by factors fixed at the first."""
    factors = {}

    def rescale(_positions):  # their gradient is the last to arrive
        for number, weights in enumerate(groups(model)):
            if not (is_fixed and number in factors):
                size = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
                factors[number] = 0.1 / size.clamp_min(1e-30)
            for weight in weights:
                weight.grad *= factors[number]

    model.positions.register_post_accumulate_grad_hook(rescale)


def by_block(is_fixed):
    return partial(
        balanced, groups=lambda m: [[*b.parameters()] for b in m.blocks], is_fixed=is_fixed
    )


def by_weight(is_fixed):
    return partial(
        balanced, groups=lambda m: [[w] for w in m.blocks.parameters()], is_fixed=is_fixed
    )


ARMS = {
    "Nothing changed": ({}, None),
    "The output already knows the token frequencies": ({"model.output_bias": True}, None),
    "No branch may add the same vector to every example": ({}, without_shared_vectors),
    "The blocks' gradients are balanced at init": ({}, by_block(is_fixed=True)),
    "The blocks' gradients are balanced at every step": ({}, by_block(is_fixed=False)),
    "Each weight's gradient is balanced at init": ({}, by_weight(is_fixed=True)),
    "The same without clipping": ({"train.clip": 0}, by_weight(is_fixed=True)),
    "Each weight's gradient is balanced at every step": ({}, by_weight(is_fixed=False)),
    "The whole gradient has one size at every step": ({"train.clip": 1e-2}, None),
}


def outcome(changes, intervene, corpus, seed):
    recipe = {"model.placement": "post", "train.warmup": 0, "train.kernels": "plain"} | changes
    [cell] = load_study("warmup").changed(recipe).cells()
    problem = built_in_problem(cell.spec, BUILT_IN["post"], corpus, seed)
    if intervene:
        intervene(problem.model)
    trial, losses, signals = Trial(problem, cell.spec.train, seed), [], []
    for update in itertools.islice(trial.updates(), STEPS):
        losses.append(update.loss)
        if update.step in LOOKS:
            signals.append(trial.snapshot(update.step).head)
    return min(signals), torch.stack(losses[-25:]).mean().exp().item()


def main():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    with tempfile.TemporaryDirectory() as folder:
        spec = load_study("warmup").cells()[0].spec
        record = prepare(spec.data, spec.model.context, Path(folder), print, print)
        corpus = StoredCorpus(Path(folder), record.id).open()
        print(f"| Arm | Lowest signal to step {LOOKS[-1]} | Training perplexity at step {STEPS} |")
        for name, arm in ARMS.items():
            signals, ends = zip(*(outcome(*arm, corpus, seed) for seed in SEEDS), strict=True)
            columns = [f"{signal:.0e}" for signal in signals], [f"{end:.0f}" for end in ends]
            print(f"| {name} |", " | ".join(map(", ".join, columns)), "|", flush=True)


if __name__ == "__main__":
    main()
