"""Let a trial's warmup follow its signal, as normlab.AutoWarmup does in a user's loop."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from normlab.probe.aside import SidePass, relative_change
from normlab.probe.ramp import Ramp, Response
from normlab.probe.recorder import Recorder
from normlab.train.loop import Update
from normlab.train.problem import Problem


def advancing(ramp: Ramp, updates: Iterator[Update], problem: Problem) -> Iterator[Update]:
    """The updates, after each of which the ramp moves on."""
    probe = SidePass(problem.model, problem.blocks)

    def listen() -> list[Recorder]:
        return probe.listen(partial(problem.loss, batch) for batch in problem.fixed_batches())

    def head_before() -> Tensor | None:
        return listen()[-1].head_stream if ramp.is_reading_due and not ramp.is_done else None

    before = head_before()
    for update in updates:
        if not ramp.is_done:
            response = Response()
            if ramp.is_reading_due:
                after = (recorders := listen())[-1].head_stream
                response = Response(probe.lowest_signal(recorders), relative_change(before, after))
            ramp.advance(response)
            before = head_before()
        yield update
