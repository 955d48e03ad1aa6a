"""Whether a run that begins is an earlier one that goes on, and from which step."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from normlab.core.errors import NormlabError
from normlab.core.readings import Step, WatchRecord
from normlab.core.store.folder import Store
from normlab.live.folder import default_name, stored_record

_UNSTORED_STEPS = 1024  # by which a checkpoint may be ahead of a record whose writer was killed
_NEAR = 0.25  # of the way from the last loss back to the first


def resumed_step(
    earlier: WatchRecord, record: WatchRecord, first: Step, is_same_place: bool
) -> int:
    """The step of `earlier` from which a run goes on, or 0. `first` is that run's first step.

    An optimizer that has made updates before is proof. Without one, a loss that is where it was
    left off counts only in the same folder or process, since a fine-tune looks the same.
    """
    if (earlier.model, earlier.parameters) != (record.model, record.parameters):
        return 0
    if first.setup and first.setup.earlier_updates:
        step = first.setup.earlier_updates - earlier.updates_ahead
        return step if earlier.readings and 0 < step <= earlier.steps + _UNSTORED_STEPS else 0
    if first.setup and first.setup.had_state and not first.setup.counts_updates:
        return earlier.steps  # SGD's momentum does not tell its step
    losses = [each.loss for each in earlier.readings if each.loss is not None]
    if not is_same_place or first.loss is None or len(losses) < 2:
        return 0
    fall = losses[0] - losses[-1]
    is_near = fall > _NEAR * abs(losses[0]) / 2 and first.loss < losses[-1] + _NEAR * fall
    return earlier.steps * is_near


def find_earlier(
    out: Path | None, home: Path, record: WatchRecord, first: Step
) -> list[tuple[Path, WatchRecord, int]]:
    """Each folder whose record a run may be continuing, with that record and the step."""
    if out is None and not (first.setup and first.setup.had_state):
        return []
    found = []
    for folder in [out] if out else _default_folders(home, default_name(record)):
        with contextlib.suppress(OSError, NormlabError):
            earlier = stored_record(Store(folder))
            if step := resumed_step(earlier, record, first, out is not None):
                found.append((folder, earlier, step))
    return found


def _default_folders(home: Path, name: str) -> Iterator[Path]:
    folders = (home / "normlab-runs").glob("watch-*")
    return (each for each in folders if re.fullmatch(rf"{re.escape(name)}(-\d+)?", each.name))
