"""Times one study in normlab and in plain loops over other libraries' layers.

python benchmarks/speed.py [--shape default|full] [--steps N] [--seeds N] [--repeats N]
                           [--loops LIBRARY ...]

It needs the `benchmarks` extra, and an idle machine. Every time is a whole process's. normlab's
includes tokenizing, its measurements, the text samples and the report; the loops get their tokens
ready made, and evaluate once. The Dask cluster is local, and is up before its clock starts.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from distributed import LocalCluster
from measuring import NORMLAB, measure

from normlab.core.machine import usable_cores
from normlab.studies.design.files import load_study
from normlab.train.data.corpus import StoredCorpus
from normlab.train.data.prepare import prepare

STUDIES = {"default": "warmup", "full": "warmup-full"}
LOOPS = ("torch.nn", "transformers", "x-transformers")
ON_DASK = "normlab, on Dask"


def product_rate(_worker):
    """The best that one thread does on large float32 matrices, in operations a second."""
    import torch

    from normlab.model import fast

    torch.set_num_threads(1)
    layer, x = torch.nn.Linear(1024, 1024, bias=False), torch.randn(1024, 1024)
    best = 0.0
    for use_onednn in (False, fast.has_onednn()):
        if use_onednn:
            fast.use_onednn(layer)
        for _ in range(40):
            started = time.perf_counter()
            layer(x)
            best = max(best, 2 * 1024**3 / (time.perf_counter() - started))
    return best


def training_operations(spec, vocab):
    """Of one run's matrix products: each is done once forwards and twice backwards."""
    model, train = spec.model, spec.train
    weights = model.parameters(vocab) - model.context * model.width
    per_token = weights + 2 * model.depth * model.context * model.width
    return 6 * per_token * model.context * train.batch * train.steps


def commands(name, spec, seeds, libraries, folder):
    corpus = StoredCorpus(
        folder, prepare(spec.data, spec.model.context, folder, print, print).id
    ).open()
    tokens = folder / "tokens.npz"
    np.savez(tokens, train=corpus.train.astype(np.int64), validation=corpus.scored.astype(np.int64))
    shape = json.dumps(spec.model.model_dump() | spec.train.model_dump() | {"seeds": seeds})
    ours = [*NORMLAB, "run", name, "--data", "python-docs", "--seeds", str(seeds), "--json"]
    ours += ["--set", f"train.steps={spec.train.steps}", "--set", 'train.warmup=[0, "25%"]']
    loops = [sys.executable, str(Path(__file__).with_name("plain_loops.py"))]
    return {
        "normlab": ours,
        "normlab, plain kernels": [*ours, "--set", "train.kernels=plain"],
        ON_DASK: ours,
        **{library: [*loops, library, str(tokens), shape] for library in libraries},
    }


def measure_on_dask(command):
    quiet = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=usable_cores(), **quiet) as cluster:
        return measure([*command, "--scheduler", cluster.scheduler_address])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=STUDIES, default="default")
    parser.add_argument("--steps", type=int, help="in place of the study's")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=LOOPS)
    options = parser.parse_args()
    changes = {"data.source": "python-docs", "train.warmup": 0}
    changes |= {"train.steps": options.steps} if options.steps else {}
    spec = load_study(STUDIES[options.shape]).changed(changes).cells()[0].spec
    with ProcessPoolExecutor(usable_cores()) as pool:
        rate = sum(pool.map(product_rate, range(usable_cores())))
    with tempfile.TemporaryDirectory() as scratch:
        study = STUDIES[options.shape]
        contenders = commands(study, spec, options.seeds, options.loops, Path(scratch))
        measured = {name: [] for name in contenders}
        for repeat in range(options.repeats):
            for name in sorted(contenders, reverse=repeat % 2 == 1):
                out = ["--out", f"{scratch}/{name}{repeat}"] if name not in LOOPS else []
                timer = measure_on_dask if name == ON_DASK else measure
                measured[name].append(timer([*contenders[name], *out]))
                print(f"{name}: {measured[name][-1].seconds:.1f} s", file=sys.stderr, flush=True)
    medians = {name: statistics.median(m.seconds for m in each) for name, each in measured.items()}
    fastest = min(medians[name] for name in options.loops)
    operations = 4 * options.seeds * training_operations(spec, spec.data.vocab)
    print(f"{4 * options.seeds} runs of {spec.train.steps} steps. Matrix products alone: ", end="")
    print(f"{rate / 1e9:.0f} GFLOP/s on {usable_cores()} cores.\n")
    print("| | Seconds | Speed | Peak memory | Of the matrix-product rate |")
    print("|---|---|---|---|---|")
    for name, each in measured.items():
        memory = "" if name == ON_DASK else f"{max(m.peak_bytes for m in each) / 1e9:.2f} GB"
        print(
            f"| {name} | {', '.join(f'{m.seconds:.0f}' for m in each)} "
            f"| {fastest / medians[name]:.2f} | {memory} "
            f"| {operations / medians[name] / rate:.0%} |"
        )


if __name__ == "__main__":
    main()
