import gc
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import settings

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_hooks_of_other_tests():
    """A warmup that a test leaves unfinished keeps its global hook until it is collected."""
    from torch.nn.modules.module import _global_forward_pre_hooks as hooks

    if hooks:
        gc.collect()


@pytest.fixture(autouse=True)
def _without_compiled_code_of_other_tests():
    """The watcher listens to no pass in a process that has called torch.compile."""
    import torch

    from normlab.probe.internals import has_compiled

    if has_compiled():
        torch.compiler.reset()


@pytest.fixture(autouse=True, scope="module")
def _with_forked_workers(request):
    """Unless the module is marked `fresh_workers`, as those are that test how workers start."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux" and not request.node.get_closest_marker("fresh_workers"):
            from forked_workers import ForkedWorker

            forking = SimpleNamespace(**vars(subprocess) | {"Popen": ForkedWorker})
            patch.setattr("normlab.studies.runner.pool.subprocess", forking)
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from helpers import TEXT, load_corpus

    folder = tmp_path_factory.mktemp("corpus")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return load_corpus(folder / "text.txt", folder, tokenizer="bytes")[0]


@pytest.fixture
def no_figure_files(monkeypatch):
    """Drawing SVG and PNG files takes seconds, and most tests are about something else."""
    monkeypatch.setattr("normlab.reporting.figure.Figure.to_svg", lambda _: "<svg/>")
    monkeypatch.setattr("normlab.reporting.painter.svg_to_png", lambda _: b"")
    monkeypatch.setattr("normlab.reporting.files._PANELS_A_PAINTER", 10**6)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None and not os.environ.get("CI"):
        pytest.skip("Install Chromium, or name it in CHROMIUM, to test the page.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def cli(capsys):
    """Run a command line in this process, and return its exit code, output and errors."""
    from normlab.cli.main import execute

    def run(*arguments):
        code = execute([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run
