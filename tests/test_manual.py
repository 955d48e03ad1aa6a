"""The manual: its commands run, its links lead somewhere, and its reference is the code's."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from helpers import ROOT

from normlab.core.readings import Code
from normlab.inspection.records import Fault

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TINY = ("train.steps=8", "train.batch=2", "model.context=8", "data.eval_tokens=64")


def text_of(path):
    return path.read_text("utf-8")


def commands_in(name):
    blocks = re.findall(r"```sh\n(.*?)```", text_of(ROOT / "docs" / name), re.DOTALL)
    return [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]


def shortened(words):
    """The same command, with only a few steps to train."""
    if words[0] == "watch" or "--" in words:
        flags = ["--no-search", "--unguarded"] * (words[0] == "check")
        return [words[0], *flags, *words[1:], "--steps", "12"]
    if words[0] not in ("run", "why", "check"):
        return words
    own = ["--no-search"] if words[0] == "check" else ["--set", "model.depth=1"]
    own += ["--set", "train.warmup=[0,2]"] * ("mine.toml" in words)
    own += ["--seeds", "1"] * ("--seeds" not in words)
    return [*words, *own, *(w for change in TINY for w in ("--set", change))]


@pytest.mark.slow
@pytest.mark.parametrize("guide", ["learn.md", "keep-alive.md", "compare.md", "own-model.md"])
def test_every_command_of_a_guide_works(guide, cli, no_figure_files, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(ROOT / "docs/measurements.md", "README.md")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("BROWSER", "true")
    for program, *words in commands_in(guide):
        assert program == "normlab"
        command = [sys.executable, "-m", "normlab", *shortened(words)]
        if words == ["play"]:
            with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE) as server:
                assert b"http://127.0.0.1:" in server.stdout.readline()
                server.terminate()
            assert server.returncode == 0
        elif words[0] == "watch":  # which takes its process's place
            assert subprocess.run(command).returncode == 0
        else:
            code, _, errors = cli(*command[3:])
            assert code == 0, (words, errors)


def test_the_reference_is_what_the_code_gives():
    spec = importlib.util.spec_from_file_location("generator", ROOT / "docs/generate_reference.py")
    spec.loader.exec_module(generator := importlib.util.module_from_spec(spec))
    pages = generator.pages()
    assert {path: text_of(path) for path in generator.FOLDER.iterdir()} == pages
    assert not re.search(
        r"^\| `[\w-]+` \|  \|$", pages[generator.FOLDER / "codes.md"], re.MULTILINE
    )


def test_every_finding_stands_under_a_symptom():
    listed = text_of(ROOT / "docs/symptoms.md")
    assert [code for code in (*get_args(Code), *get_args(Fault)) if f"`{code}`" not in listed] == []


def test_every_link_leads_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md", *(ROOT / "docs/reference").iterdir()]:
        for path, anchor in re.findall(r"\]\(([\w./-]+\.\w+)#?([\w-]*)\)", text_of(page)):
            target = page.parent / path
            assert target.exists(), (page, path)
            titles = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]
            assert not anchor or anchor in anchors, (page, path, anchor)


def test_the_manual_is_short_enough_to_finish():
    assert sum(len(text_of(page).split()) for page in PAGES) <= 9000
