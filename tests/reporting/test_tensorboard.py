import shutil
import time
from pathlib import Path

import pytest
from helpers import ROOT, saved
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from normlab.core.store.folder import Store

pytestmark = pytest.mark.usefixtures("no_figure_files")


@pytest.fixture(autouse=True)
def _stored_study():
    shutil.copytree(ROOT / "tests/store/format-1/out", "out")


def test_tensorboard_reads_back_every_curve_once_however_often_it_is_exported(cli):
    mine = saved("mine", "logs/notes.txt")
    assert [cli("report", "out", "--tensorboard", "logs")[0] for _ in range(2)] == [0, 0]
    events = EventMultiplexer().AddRunsFromDirectory("logs").Reload()
    store = Store(Path("out"))
    runs = [store.read_run(i) for cell in store.read_study().cells for i in cell.runs.values()]
    runs = [run for run in runs if run]
    assert len(events.Runs()) == len(runs) and mine.read_text() == "mine"
    for run in runs:
        [name] = [name for name in events.Runs() if name.endswith(run.id[:6])]
        losses = events.Scalars(name, "train/loss")
        assert [event.step for event in losses] == [point.step for point in run.curve]
        assert [event.value for event in losses] == pytest.approx([p.loss for p in run.curve])
        assert events.Scalars(name, "validation/loss")[-1].value == pytest.approx(run.loss)
        assert losses[0].wall_time == pytest.approx(time.time(), abs=3600)
        first_block = events.Scalars(name, "gradient/block-01")
        assert first_block[0].value == pytest.approx(run.snapshots[0].gradient[0])


def test_the_flag_alone_is_refused_with_the_command_to_type(cli):
    code, _, errors = cli("report", "--tensorboard", "out")
    assert code == 2 and not Path("out/tensorboard").exists()
    assert cli(*errors.partition("as in: normlab ")[2].split())[0] == 0
    assert list(Path("out/tensorboard").rglob("events.out.tfevents.*"))


def test_a_file_in_the_way_is_refused(cli):
    code, _, errors = cli("report", "out", "--tensorboard", saved("mine", "logs"))
    assert code == 2 and "is a file" in errors
