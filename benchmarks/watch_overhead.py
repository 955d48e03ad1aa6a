"""What watching, or AutoWarmup, adds to a run of 2,000 steps. Run it on an idle machine.

    python benchmarks/watch_overhead.py default    # about 5 minutes
    python benchmarks/watch_overhead.py bert-base --steps 66
    python benchmarks/watch_overhead.py bert-base --inside
    python benchmarks/watch_overhead.py default --rescue
    python benchmarks/watch_overhead.py bert-base --rescue --inside
    python benchmarks/watch_overhead.py post-norm --auto-warmup

One model takes its steps in pairs, of which the watcher hears one, so that any drift of the machine
hits both alike. Two processes would differ by more than the watcher costs. Its imports and its wait
for the last page count. With fewer steps than 2,000, the rest are filled in from the cost of the
timed steps with and without a reading.
"""

import argparse
import contextlib
import functools
import os
import resource
import statistics
import tempfile
import time
from unittest import mock

import torch
from watch_families import language
from watch_real_size import fresh
from watch_runs import Case, prepare_process, updates

import normlab
from normlab.live.rescuer import Rescuer
from normlab.live.watcher import Watcher
from normlab.model.init import build_model
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.transformer import Transformer
from normlab.probe.judging.marks import Marks
from normlab.probe.judging.thresholds import KEPT_STATES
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


def stepper(shape, warmup=0):
    prepare_process()
    build, lr = SHAPES[shape]
    torch.manual_seed(0)
    return updates(build(), Case(shape, "", lr, warmup, 0.1, 2 * RUN + 4)).__next__


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def of_auto_warmup(shape):
    """Two models take their steps in turn. The steps after both warmups tell how they differ."""
    steppers = stepper(shape, 200), stepper(shape, "auto")
    fixed, automatic = zip(*([*map(timed, steppers)] for _ in range(RUN)), strict=True)
    pace = sum(automatic[EARLY:]) / sum(fixed[EARLY:])
    added = sum(automatic[:EARLY]) - pace * sum(fixed[:EARLY])
    print(f"Late steps differ by {pace - 1:+.1%}. Beyond that, the warmup adds {added:.1f} s:")
    print(f"{added / (pace * sum(fixed)):.1%} of {RUN:,} steps.")


def unheard(watcher, step):
    runs = watcher._runs
    was_armed, help, runs._help = runs.capture._is_armed, runs._help, None
    runs.go_idle()
    seconds = timed(step)
    runs.is_idle, runs._help = False, help
    runs.capture.arm(was_armed)
    return seconds


def inside(shape, steps=30):
    """The CPU time in the watcher's hooks around a backward pass and an update.

    Where a step is long, its own spread hides so small a cost from a comparison.
    """
    step, guarded, spent = stepper(shape), Watcher._guarded, []

    def clocked(*arguments):
        began = time.thread_time()
        result = guarded(*arguments)
        spent[-1] += time.thread_time() - began
        return result

    with mock.patch.object(Watcher, "_guarded", clocked), normlab.watch(out=False):
        began = time.thread_time()
        for _ in range(steps):
            spent.append(0.0)
            step()
        mean = (time.thread_time() - began) / steps
    usual = statistics.fmean(spent[26:30])  # between two readings, with one fetch
    print(
        f"The hooks take {usual * 1e3:.1f} ms of a step of {mean * 1e3:.0f} ms: {usual / mean:.2%}"
    )


def inside_rescue(shape, steps=4):
    """The CPU time that a rescue adds to the watcher's: at each step, and for each kept state."""
    step, consult, spent = stepper(shape), Rescuer.consult, []

    def clocked(rescuer, *arguments):
        began = time.thread_time()
        order = consult(rescuer, *arguments)
        spent.append((order.keeps is not None, time.thread_time() - began))
        return order

    with mock.patch.object(Rescuer, "consult", clocked), normlab.watch(out=False, rescue=True):
        mean = statistics.fmean(timed(step) for _ in range(steps))
        with mock.patch.object(Marks, "is_due", True):  # so that all the room is used, and reused
            for _ in range(2 * KEPT_STATES):
                step()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    usual = statistics.fmean(seconds for is_kept, seconds in spent[1:] if not is_kept)
    states = [seconds for is_kept, seconds in spent if is_kept]
    marks, kept = Marks(), 0
    while marks.path.steps < RUN:
        marks.path.steps, kept = marks.path.steps + marks.gap, kept + 1
    again = statistics.fmean(states[-3:])
    added = RUN * usual + sum(states[: KEPT_STATES + 1]) + (kept - KEPT_STATES - 1) * again
    print(
        f"It adds {usual * 1e3:.1f} ms to a step of {mean * 1e3:.0f} ms, and {again * 1e3:.0f} ms"
    )
    print(f"for each of {kept} states: {added / (RUN * mean):.2%} of {RUN:,} steps.")
    print(f"The process peaked at {peak:.1f} GB.")


def of_watching(shape, steps, rescue):
    step, alone, extra, watchers = stepper(shape), [], [0.0], []
    step(), step()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        watcher = functools.partial(normlab.watch, out=folder, rescue=rescue)
        ends = timed(lambda: watchers.append(stack.enter_context(watcher())))
        for number in range(steps):
            is_first = number % 4 in (0, 3)  # which of the pair is watched
            early = timed(step) if is_first else 0.0
            alone.append(unheard(watchers[0], step))
            extra.append(early + (0.0 if is_first else timed(step)) - alone[-1])
        ends += timed(stack.close) + sum(extra[:4])
    # A reading's work falls into its own step and the next.
    read = {n + late for n in range(1, RUN + 1) if next_reading(n - 1) == n for late in (0, 1)}
    added = variance = 0.0
    for is_read in (False, True):
        costs = [extra[n] for n in range(4, steps + 1) if (n in read) == is_read]
        count = sum((n in read) == is_read for n in range(4, RUN + 1))
        added += count * statistics.fmean(costs)
        variance += count**2 * statistics.variance(costs) / len(costs)
        kind = "around a reading" if is_read else "other"
        print(f"It adds {1e3 * statistics.fmean(costs):.2f} ms to each of {count} {kind} steps,")
    total = RUN * statistics.fmean(alone)
    print(f"and {ends:.2f} s to the start and the end. A step takes {1e3 * total / RUN:.0f} ms.")
    print(f"Of {RUN:,} steps that is {(added + ends) / total:.2%}, ± {variance**0.5 / total:.2%}.")
    print(f"The process that writes the files took {sum(os.times()[2:4]):.1f} s of another core.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--steps", type=int, default=RUN)
    parser.add_argument("--auto-warmup", action="store_true", help="beside 200 fixed steps")
    parser.add_argument("--rescue", action="store_true", help="watch with a rescue at hand")
    parser.add_argument("--inside", action="store_true", help="time the watcher's hooks")
    options = parser.parse_args()
    if options.auto_warmup:
        of_auto_warmup(options.shape)
    elif options.inside and options.rescue:
        inside_rescue(options.shape)
    elif options.inside:
        inside(options.shape)
    else:
        of_watching(options.shape, options.steps, options.rescue)


if __name__ == "__main__":
    main()
