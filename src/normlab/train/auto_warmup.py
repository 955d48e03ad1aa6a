"""Let a trial's warmup follow its signal, as normlab.AutoWarmup does in a user's loop."""

from collections.abc import Iterator

import torch

from normlab.probe.blocks import find_stacks
from normlab.probe.ramp import Ramp, Response
from normlab.probe.recorder import SignalRecorder, evaluating, relative_change
from normlab.train.loop import Update
from normlab.train.problem import Problem
from normlab.train.seeding import seed_streams


def advancing(ramp: Ramp, updates: Iterator[Update], problem: Problem) -> Iterator[Update]:
    """The updates, after each of which the ramp moves on."""
    before = _listen(problem).head_stream() if ramp.needs_change else None
    for update in updates:
        if not ramp.is_done:
            response = Response()
            if ramp.is_reading_due:
                after = (recorder := _listen(problem)).head_stream()
                response = Response(recorder.lowest_signal(), relative_change(before, after))
                before = after
            ramp.advance(response)
        yield update


def _listen(problem: Problem) -> SignalRecorder:
    """On the batch of the other measures."""
    ends = [stack[-1] for stack in find_stacks(problem.model)]
    seed_streams(0, "snapshot")
    recorder = SignalRecorder(problem.model, problem.blocks, ends)
    with torch.no_grad(), evaluating(problem.model), recorder:
        for batch in problem.probe_batches():
            problem.loss(batch)
    return recorder
