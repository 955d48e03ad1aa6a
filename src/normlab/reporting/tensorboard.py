"""The stored curves as TensorBoard event files, a folder for each run."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from normlab.analysis.cells import CellRuns
from normlab.errors import InputError
from normlab.records import MEASURES, RunRecord
from normlab.store.files import replacing

_LONGEST_NAME = 100


def export_curves(cells: Sequence[CellRuns], folder: Path) -> int:
    """Returns the number of runs. Exporting again replaces a run's file, and touches no other."""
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
    runs = [(cell, run) for cell in cells for run in cell.runs]
    for cell, run in runs:
        name = re.sub(r"[^\w.,=%+-]+", "_", cell.label.replace(", ", ",")).strip(".")
        # The run's id keeps apart two studies, or two cells, whose labels come out alike.
        place = folder / name[:_LONGEST_NAME] / f"seed-{run.seed}-{run.id[:6]}"
        with (
            replacing(place / "events.out.tfevents.normlab") as partial,
            partial.open("wb") as file,
        ):
            writer = RecordWriter(file)
            writer.write(Event(file_version="brain.Event:2").SerializeToString())
            for step, values in sorted(_scalars(run), key=lambda pair: pair[0]):
                event: Any = Event(step=step)
                for tag, value in values.items():
                    if value is not None:
                        event.summary.value.add(tag=tag, simple_value=value)
                writer.write(event.SerializeToString())
    return len(runs)


def _scalars(run: RunRecord) -> Iterator[tuple[int, dict[str, float | None]]]:
    yield 0, {"validation/loss": run.initial_loss}
    for point in run.curve:
        yield point.step, {"train/loss": point.loss, "train/rate": point.rate}
    for snapshot in run.snapshots:
        for measure in MEASURES:
            values = enumerate(getattr(snapshot, measure), start=1)
            yield snapshot.step, {f"{measure}/block-{block:02}": value for block, value in values}
    if run.steps_trained:
        yield run.steps_trained, {"validation/loss": run.loss}
