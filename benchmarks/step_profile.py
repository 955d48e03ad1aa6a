"""Where a run of the default study spends its time on one core.

python benchmarks/step_profile.py
"""

import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from normlab.model.placements.rules import Pre
from normlab.studies.design.files import load_study
from normlab.train.data.corpus import StoredCorpus
from normlab.train.data.prepare import prepare
from normlab.train.device import prepare_device
from normlab.train.text_problems import built_in_problem
from normlab.train.trial import Trial

PROFILED_STEPS = 40
KINDS = {
    "matrix products": ("_linear_pointwise", "aten::mm"),
    "attention": ("attention",),
    "copies": ("copy_", "aten::cat"),
    "GELU": ("gelu",),
    "norms": ("layer_norm",),
    "loss": ("softmax",),
    "optimizer": ("adam", "aten::dot"),
}


def timed(owner, name, seconds):
    function = getattr(owner, name)

    def wrapper(*arguments):
        started = time.perf_counter()
        result = function(*arguments)
        seconds[name] += time.perf_counter() - started
        return result

    setattr(owner, name, wrapper)


def main():
    prepare_device("cpu")
    spec = load_study("warmup").cells()[1].spec
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        corpus = StoredCorpus(folder, prepare(spec.data, 32, folder, print, print).id).open()
        trial, seconds = Trial(built_in_problem(spec, Pre, corpus, 0), spec.train, 0), Counter()
        for owner, name in [
            (trial, "snapshot"),
            (trial, "_save"),
            (trial.problem, "score"),
            (trial.problem, "sample"),
        ]:
            timed(owner, name, seconds)
        run = trial.run("profiled", folder / "checkpoint", lambda *_: None, print, lambda: False)
        shares = ", ".join(f"{name} {part / run.seconds:.1%}" for name, part in seconds.items())
        print(f"A run takes {run.seconds:.1f} s: {shares}.")
        with torch.profiler.profile() as profile:
            for _ in zip(range(PROFILED_STEPS), trial.updates(), strict=False):
                pass
    spent = Counter()
    for event in profile.key_averages():
        kinds = (kind for kind, words in KINDS.items() if any(word in event.key for word in words))
        spent[next(kinds, "dispatch, autograd and the rest")] += event.self_cpu_time_total
    print("A step:", ", ".join(f"{k} {t / spent.total():.0%}" for k, t in spent.most_common()))


if __name__ == "__main__":
    main()
