"""What watching, or AutoWarmup, adds to a run of 2,000 steps. Run it on an idle machine.

    python benchmarks/watch_overhead.py default    # about 5 minutes
    python benchmarks/watch_overhead.py bert-base --steps 132
    python benchmarks/watch_overhead.py post-norm --auto-warmup

Two processes take their steps in turn, and one is watched, so that any drift of the machine hits
both. They differ by a percent or so, which steps before and after the watching measure. The
watcher's imports and its wait for the last page count. With fewer steps than 2,000, the rest are
filled in from the cost of the timed steps with and without a reading.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time

import psutil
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


def serve(pipe, shape, steps, folder=None, warmup=0, spare=0):
    """Takes each step on request, and answers with the seconds that it took.

    Watching starts after `spare` steps, and ends that many before the last.
    """
    prepare_process()
    first, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [first])
    build, lr = SHAPES[shape]
    torch.manual_seed(0)
    step = updates(build(), Case(shape, "", lr, warmup, 0.1, RUN + 2 * spare)).__next__
    stack = contextlib.ExitStack()

    def start():
        if folder:
            stack.enter_context(normlab.watch(out=folder))

    pipe.send("ready")
    plan = (*[step] * spare, start, *[step] * steps, stack.close, *[step] * spare)
    for number, work in enumerate(plan):
        pipe.recv()
        began = time.perf_counter()
        work()
        seconds = time.perf_counter() - began
        for scribe in psutil.Process().children() if folder and spare < number < spare + 4 else ():
            scribe.cpu_affinity(others)  # where it is, on any machine with a core to spare
        pipe.send(seconds)
    pipe.send(sum(os.times()[2:4]))


def in_turn(shape, steps, plain, changed, spare=0):
    """The seconds of each step, the start and the end, under two sets of options.

    The last number is the CPU time of the process's children.
    """
    context, pipes, seconds = multiprocessing.get_context("spawn"), [], ([], [])
    for options in (plain, changed):
        own, theirs = context.Pipe()
        arguments = {"args": (theirs, shape, steps), "kwargs": options | {"spare": spare}}
        context.Process(target=serve, **arguments).start()
        own.recv()
        pipes.append(own)
    for _ in range(steps + 2 + 2 * spare):
        for pipe, times in zip(pipes, seconds, strict=True):
            pipe.send("go")
            times.append(pipe.recv())
    return [[*times, pipe.recv()] for pipe, times in zip(pipes, seconds, strict=True)]


def of_auto_warmup(shape):
    fixed, automatic = in_turn(shape, RUN, {"warmup": 200}, {"warmup": "auto"})
    print(f"{RUN:,} steps: {sum(fixed):.1f} s fixed, and {sum(automatic):.1f} s automatic.")
    pace = sum(automatic[EARLY:]) / sum(fixed[EARLY:])
    added = sum(automatic[:EARLY]) - pace * sum(fixed[:EARLY])
    print(f"Late steps differ by {pace - 1:+.1%}. Beyond that, the warmup adds {added:.1f} s:")
    print(f"{added / (pace * sum(fixed)):.1%} of the run.")


def of_watching(shape, steps):
    spare = max(12, steps // 10)
    with tempfile.TemporaryDirectory() as folder:
        (*alone, _), (*watched, scribe) = in_turn(shape, steps, {}, {"folder": folder}, spare)
    unwatched = [*range(2, spare), *range(-spare, 0)]
    pace = statistics.median(watched[n] / alone[n] for n in unwatched)
    alone = [pace * seconds for seconds in alone[spare:-spare]]
    extra = [b - a for a, b in zip(alone, watched[spare:-spare], strict=True)]
    # A reading's work falls into its own step and the next.
    read = {n + late for n in range(1, RUN + 1) if next_reading(n - 1) == n for late in (0, 1)}
    timed, rest = range(4, steps + 1), range(steps + 1, RUN + 1)
    step = statistics.fmean(alone[n] for n in timed)
    cost = {
        is_read: statistics.fmean(extra[n] for n in timed if (n in read) == is_read)
        for is_read in (True, False)
    }
    added = sum(extra) + sum(cost[n in read] for n in rest)
    total = sum(alone) + step * len(rest)
    print(f"Unwatched, the two processes differ by {pace - 1:+.1%}, which is taken out.")
    print(f"A step takes {step * 1e3:.0f} ms. Watching adds {cost[False] * 1e3:.2f} ms to it,")
    print(f"{2e3 * (cost[True] - cost[False]):.0f} ms for each of {len(read) // 2} readings,")
    print(f"and {sum(extra[:4]) + extra[-1]:.2f} s to the start and the end.")
    print(f"Of {RUN:,} steps in {total:.0f} s, that is {added:.1f} s: {added / total:.2%}")
    print(f"The process that writes the files took {scribe:.1f} s of another core.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--steps", type=int, default=RUN)
    parser.add_argument("--auto-warmup", action="store_true", help="beside 200 fixed steps")
    options = parser.parse_args()
    if options.auto_warmup:
        of_auto_warmup(options.shape)
    else:
        of_watching(options.shape, options.steps)


if __name__ == "__main__":
    main()
