"""What watching, or AutoWarmup, adds to a run of 2,000 steps. Run it on an idle machine.

    python benchmarks/watch_overhead.py default    # about 5 minutes
    python benchmarks/watch_overhead.py bert-base --steps 132
    python benchmarks/watch_overhead.py post-norm --auto-warmup

Two processes take their steps in turn, and one is watched, so that any drift of the machine
hits both. The watcher's imports and files count. With fewer steps than 2,000, the rest are
filled in from the cost of the timed steps with and without a reading.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time

import torch
from watch_families import language
from watch_real_size import fresh
from watch_runs import Case, prepare_process, updates

import normlab
from normlab.model.init import build_model
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.transformer import Transformer
from normlab.probe.monitor import next_reading
from normlab.train.settings import resolve

RUN, EARLY = 2000, 250


def default_shape():
    spec = resolve({"model.placement": "pre"})
    return language(Transformer(spec.model, BUILT_IN["pre"], 1024), spec.train.batch)


def post_norm():
    spec = resolve({"model.placement": "post"})
    return language(build_model(spec.model, BUILT_IN["post"], torch.ones(1024), 0))


SHAPES = {
    "post-norm": (post_norm, 4e-3),
    "default": (default_shape, 1e-3),
    "bert-base": (lambda: fresh("bert", is_decoder=True), 5e-5),
}


def serve(pipe, shape, steps, folder=None, warmup=0):
    """Start, take each step and end, each on request, and answer with the seconds that it took."""
    prepare_process()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    build, lr = SHAPES[shape]
    torch.manual_seed(0)
    losses = updates(build(), Case(shape, "", lr, warmup, 0.1, RUN))
    stack = contextlib.ExitStack()

    def start():
        if folder:
            stack.enter_context(normlab.watch(out=folder))

    pipe.send("ready")
    for work in (start, *[losses.__next__] * steps, stack.close):
        pipe.recv()
        began = time.perf_counter()
        work()
        pipe.send(time.perf_counter() - began)


def in_turn(shape, steps, plain, changed):
    """The seconds of the start, of each step and of the end, under two sets of options."""
    context, pipes, seconds = multiprocessing.get_context("spawn"), [], ([], [])
    for options in (plain, changed):
        own, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, shape, steps), kwargs=options).start()
        own.recv()
        pipes.append(own)
    for _ in range(steps + 2):
        for pipe, times in zip(pipes, seconds, strict=True):
            pipe.send("go")
            times.append(pipe.recv())
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--steps", type=int, default=RUN)
    parser.add_argument("--auto-warmup", action="store_true", help="beside 200 fixed steps")
    options = parser.parse_args()
    if options.auto_warmup:
        fixed, automatic = in_turn(options.shape, RUN, {"warmup": 200}, {"warmup": "auto"})
        print(f"{RUN:,} steps: {sum(fixed):.1f} s fixed, and {sum(automatic):.1f} s automatic.")
        # Two processes differ by a few percent. The steps after both warmups measure that.
        pace = sum(automatic[EARLY:]) / sum(fixed[EARLY:])
        added = sum(automatic[:EARLY]) - pace * sum(fixed[:EARLY])
        print(f"Late steps differ by {pace - 1:+.1%}. Beyond that, the warmup adds {added:.1f} s:")
        print(f"{added / (pace * sum(fixed)):.1%} of the run.")
        return
    with tempfile.TemporaryDirectory() as folder:
        alone, watched = in_turn(options.shape, options.steps, {}, {"folder": folder})
    extra = [b - a for a, b in zip(alone, watched, strict=True)]
    read = {step for step in range(1, RUN + 1) if next_reading(step - 1) == step}
    timed, rest = range(3, options.steps + 1), range(options.steps + 1, RUN + 1)
    step = statistics.fmean(alone[n] for n in timed)
    cost = {
        is_read: statistics.fmean(extra[n] for n in timed if (n in read) == is_read)
        for is_read in (True, False)
    }
    added = sum(extra) + sum(cost[n in read] for n in rest)
    total = sum(alone) + step * len(rest)
    print(f"A step takes {step * 1e3:.0f} ms. Watching adds {cost[False] * 1e3:.2f} ms to it,")
    print(f"or {cost[True] * 1e3:.0f} ms to each of the {len(read)} with a reading,")
    print(f"and {sum(extra[:3]) + extra[-1]:.2f} s to the start and the end.")
    print(f"Of {RUN:,} steps in {total:.0f} s, that is {added:.1f} s: {added / total:.1%}")


if __name__ == "__main__":
    main()
