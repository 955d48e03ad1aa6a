"""How much memory a run needs, and how many runs fit on the machine."""

from collections.abc import Callable, Sequence

import psutil

from normlab.core.errors import InputError
from normlab.core.machine import memory_limit, usable_cores
from normlab.core.spec import RunSpec
from normlab.studies.runner.job import Job

MOST_PARAMETERS = 10_000_000_000
_PROCESS_BYTES = 400_000_000  # Python and torch, before any model
_MOST_SHARING = 4  # runs on one GPU
_SMALL_SHARE = 0.05  # a run that needs more of a GPU's memory keeps it busy alone


def memory_needed(spec: RunSpec, vocab: int) -> int:
    """A rough peak for one worker on a CPU, in bytes."""
    model = spec.model
    # Weights and gradients; training adds two moments, and copies of all three to checkpoint.
    copies = 9 if spec.train.steps else 2
    kept_by_block = 10 * model.width + (4 if model.activation == "swiglu" else 2) * model.hidden
    if model.dropout:  # the fused attention kernel has no dropout on a CPU
        kept_by_block += 3 * model.heads * model.context
    activations = spec.train.batch * model.context * (model.depth * kept_by_block + 3 * vocab)
    return _PROCESS_BYTES + 4 * (copies * model.parameters(vocab) + activations)


def check_fits(spec: RunSpec, vocab: int, in_this_memory: bool) -> None:
    model, parameters = spec.model, spec.model.parameters(vocab)
    size = f"A model of width {model.width:,} and depth {model.depth:,} has {parameters:,} weights"
    needed, limit = memory_needed(spec, vocab), memory_limit()
    if parameters > MOST_PARAMETERS:
        raise InputError(
            f"{size}, and would need about {needed / 1e9:,.1f} GB of memory. The limit is "
            f"{MOST_PARAMETERS:,} weights. Lower model.width or model.depth."
        )
    if in_this_memory and needed > limit:
        raise InputError(
            f"{size}. With batches of {spec.train.batch:,} x {model.context:,} tokens it needs "
            f"about {needed / 1e9:,.1f} GB of memory, and this machine has {limit / 1e9:,.1f} GB. "
            "Lower model.width, model.depth, model.context or train.batch."
        )


def workers_on_cpu(jobs: Sequence[Job], asked: int | None, note: Callable[[str], None]) -> int:
    wanted, needed = min(len(jobs), asked or usable_cores()), _largest_need(jobs)
    free = min(int(psutil.virtual_memory().available), memory_limit() - _PROCESS_BYTES)
    fitting = max(1, free // needed)
    if fitting < wanted:
        note(f"Using {fitting} of {wanted} workers: each needs about {needed / 1e9:.1f} GB.")
    return min(wanted, fitting)


def workers_on_accelerators(jobs: Sequence[Job], asked: int | None, free: Sequence[int]) -> int:
    """One a device, or several if the runs are small and there are cores to feed them."""
    is_small = _largest_need(jobs) <= _SMALL_SHARE * min(free)
    sharing = max(1, min(_MOST_SHARING, usable_cores() // len(free))) if is_small else 1
    return min(len(jobs), asked or sharing * len(free))


def _largest_need(jobs: Sequence[Job]) -> int:
    return max(j.target.bytes_needed if j.target else memory_needed(j.spec, j.vocab) for j in jobs)
