"""The stored curves as TensorBoard event files, a folder for each run."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from normlab.core.errors import InputError
from normlab.core.readings import scalars
from normlab.core.records import RunRecord
from normlab.core.store.files import replacing
from normlab.reporting.cells import CellRuns

_LONGEST_NAME = 100

Scalars = list[tuple[int, dict[str, float | None]]]  # steps, each with its values by tag


def export_scalars(runs: Mapping[str, Scalars], folder: Path) -> None:
    """Write an event file for each run. Exporting again replaces those, and touches no other."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError as error:
        raise InputError(
            "--tensorboard needs normlab's `tensorboard` extra. Add it with: "
            "pip install tensorboard"
        ) from error
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--tensorboard {folder}: this is a file. Name a folder.")
    now = time.time()  # a run does not store when its steps were taken
    for place, steps in runs.items():
        with (
            replacing(folder / place / "events.out.tfevents.normlab") as partial,
            partial.open("wb") as file,
        ):
            writer = RecordWriter(file)
            writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
            for step, values in sorted(steps, key=lambda pair: pair[0]):
                event: Any = Event(wall_time=now, step=step)
                for tag, value in values.items():
                    if value is not None:
                        event.summary.value.add(tag=tag, simple_value=value)
                writer.write(event.SerializeToString())


def study_scalars(cells: Sequence[CellRuns]) -> dict[str, Scalars]:
    runs = {}
    for cell in cells:
        name = re.sub(r"[^\w.,=%+-]+", "_", cell.label.replace(", ", ",")).strip(".") or "_"
        # The run's id keeps apart two studies, or two cells, whose labels come out alike.
        for run in cell.runs:
            runs[f"{name[:_LONGEST_NAME]}/seed-{run.seed}-{run.id[:6]}"] = [*_scalars(run)]
    return runs


def _scalars(run: RunRecord) -> Iterator[tuple[int, dict[str, float | None]]]:
    for step, loss in run.validation_losses.items():
        yield step, {"validation/loss": loss}
    for point in run.curve:
        yield point.step, {"train/loss": point.loss, "train/rate": point.rate}
    for snapshot in run.snapshots:
        yield snapshot.step, scalars(snapshot)
