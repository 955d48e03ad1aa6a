"""When no rate helps, the model is suspect: the evidence against it."""

import math
from collections.abc import Sequence

from normlab.core.records import Issue, RunRecord
from normlab.reporting.cells import CellRuns

# The faults that can keep a model from learning at any rate. Others only make it worse.
_BLOCKING = (
    "backward-fails",
    "broken-norm",
    "detached-skip",
    "logits-too-large",
    "mixes-batch",
    "non-finite",
    "output-is-softmax",
    "skip-bypasses-sublayer",
    "skip-counted-twice",
    "unregistered-weights",
)
HARMLESS_RATE = 1e-7  # too small to make any loss overflow
_WIDE_SEARCH = 1000  # the highest rate tried, over the lowest


def findings_of(cell: CellRuns) -> list[Issue]:
    return cell.record.target.findings if cell.record.target else []


def blocking_faults(cell: CellRuns) -> list[Issue]:
    return [issue for issue in findings_of(cell) if issue.code in _BLOCKING]


def suspicion(cells: Sequence[CellRuns]) -> str:
    """Why the model is to blame, given its runs at each rate. Empty if it may not be."""
    runs = [run for cell in cells for run in cell.runs]
    rates = {cell.spec.train.lr for cell in cells if cell.runs}
    if not runs or any(run.status == "trained" for run in runs):
        return ""
    if all(map(never_read_input, runs)):
        return (
            "Its predictions are the same for every example, from the first step on. Check that "
            "the input reaches the output."
        )
    if len(rates) > 1 and (faults := blocking_faults(cells[0])):
        return f"It has the fault {faults[0].code}. {faults[0].message} {faults[0].remedy}"
    is_wide = min(rates) <= HARMLESS_RATE or max(rates) >= _WIDE_SEARCH * min(rates)
    steps = [run.steps_trained for run in runs]
    # If the rate were to blame, a far lower one would at least last longer.
    if is_wide and all(run.loss is None for run in runs) and max(steps) <= 2 * min(steps) + 2:
        return (
            f"Its loss stops being finite by step {max(steps):,} at every rate down to "
            f"{min(rates):g}. Look for a root, a logarithm or a division that meets zero; "
            "`normlab watch` on your script names the layer."
        )
    return ""


def never_read_input(run: RunRecord) -> bool:
    if run.loss is None or run.baseline is None or run.signal is not None:
        return False
    head = run.snapshots[0].head
    return math.isclose(run.baseline, run.loss, rel_tol=1e-6) or (head or 1) < 1e-12


def leak_warning(cells: Sequence[CellRuns]) -> str:
    for run in (run for cell in cells if cell.in_nats for run in cell.runs):
        if run.loss is not None and 0 <= run.loss < (run.initial_loss or 0) / 100:
            return (
                f"The loss fell almost to zero, from {run.initial_loss:.3g} to {run.loss:.2g}. "
                "Unless the task is that easy, the answer leaks into the input: check that the "
                "labels are shifted, and hidden from the model."
            )
    return ""
