"""What a probe of `check` reads off a script, and how it shields the script's files."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

from helpers import posix_only, saved
from torch.utils.data import DataLoader

from normlab.live.launch import watched_environment
from normlab.live.script_probe import planned_steps


def test_a_loader_of_unknown_length_gives_no_hint():
    class Buckets:
        def __iter__(self):
            yield [0, 1]

    script = saved("epochs = 30\nsteps = update()", "train.py").absolute()
    given = {"update": lambda: planned_steps()}
    given["bucketed"] = DataLoader(range(40), batch_sampler=Buckets())
    assert runpy.run_path(str(script), given)["steps"] is None
    given["plain"] = DataLoader(range(40), batch_size=4)
    assert runpy.run_path(str(script), given)["steps"] == 300


@posix_only
def test_paths_may_be_passed_by_their_names(tmp_path):
    saved("old", "project/a"), Path("shadow").mkdir()
    shadow = {"root": str(tmp_path / "shadow"), "writable": [], "outside": []}
    environment = watched_environment({}) | {"NORMLAB_SHADOW": json.dumps(shadow)}
    code = "import os; os.replace(src='a', dst='b'), os.link(src='b', dst='c'); print(os.listdir())"
    options = {"cwd": "project", "env": environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", code], **options)
    assert (done.stdout, done.stderr) == ("['b', 'c']\n", "")
    assert [each.name for each in Path("project").iterdir()] == ["a"]
