import base64
import os
import pickle
import subprocess
import sys
import threading

import pytest
from helpers import saved

from normlab import InputError, Placement, Task
from normlab.train.user_models.bundle import resolve_target
from normlab.train.user_models.importing import UserCode


def name_of(target):
    return resolve_target(target).id


@pytest.mark.parametrize("target", ["code/model.py:make", "project.model:make"])
@pytest.mark.parametrize("edited", ["project/model.py", "project/parts/mlp.py", "constants.py"])
def test_editing_any_file_that_a_target_imports_renames_it(target, edited):
    saved("def make():\n    import project.model", "code/model.py")
    saved("from .parts import mlp", "project/model.py")
    saved("import constants, json", "project/parts/mlp.py")
    saved("WIDTH = 1", "constants.py")
    before = name_of(target)
    saved("", "unrelated.py")
    assert name_of(target) == before
    saved("WIDTH = 2", edited)
    assert name_of(target) != before


@pytest.mark.parametrize("form", ["crlf", "bom", "moved"])
def test_the_same_code_has_the_same_name_however_it_is_saved(form):
    source = "def make():\n    return 'é'\n"
    content = {"crlf": source.replace("\n", "\r\n"), "bom": "\ufeff" + source, "moved": source}
    saved(source, "a.py"), saved(content[form], "elsewhere/b.py")
    assert name_of("a.py:make") == name_of("elsewhere/b.py:make")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_as_windows_saves_it(encoding):
    saved('{"model_type": "gpt2", "n_layer": 2}', "a/config.json")
    saved('{\r\n"n_layer": 2, "model_type": "gpt2"}'.encode(encoding), "B.JSON")
    assert name_of("a") == name_of("B.JSON")


@pytest.mark.parametrize(
    ("target", "content", "message"),
    [
        ("gone.py:make", None, "does not exist"),
        ("model.py", "", "Name the function"),
        ("config.json", '{"model_type": ', "not valid JSON.*line 1"),
        ("config.json", "[1]", "no Hugging Face config"),
        ("<model>", None, "from Python"),
        ("nobody/nothing", None, "Cannot read the config"),
    ],
)
def test_a_target_that_cannot_be_read_is_refused(target, content, message):
    if content is not None:
        saved(content, target)
    with pytest.raises(InputError, match=message):
        name_of(target)


def test_an_object_that_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be sent"):
        resolve_target("<f>", {"<f>": lambda: lock})


@pytest.fixture
def imported(monkeypatch):
    monkeypatch.syspath_prepend(".")
    yield lambda source: saved(source, "mine.py") and __import__("mine")
    del sys.modules["mine"]


def test_what_a_notebook_changed_in_a_module_travels_with_it(imported):
    mine = imported(
        "import functools\nDEPTH = 1\nmake = lambda: depth()\n"
        "@functools.cache\ndef depth():\n    return DEPTH"
    )
    before = resolve_target("<f>", {"<f>": mine.make})
    mine.DEPTH = 24
    after = resolve_target("<f>", {"<f>": mine.make})
    built = [pickle.loads(base64.b64decode(bundle.content))() for bundle in (before, after)]
    assert built == [1, 24] and before.id != after.id and not after.notes


def test_a_module_that_cannot_travel_is_imported_and_the_user_is_told(imported):
    mine = imported("import threading\nLOCK = threading.Lock()\ndef make():\n    return LOCK")
    bundle = resolve_target("<f>", {"<f>": mine.make})
    assert "mine" in bundle.modules and "does not count" in bundle.notes[0]


def test_a_file_with_relative_imports_is_told_to_be_named_as_a_module():
    saved("from . import parts", "package/model.py")
    code = UserCode(resolve_target("package/model.py:make"))
    with pytest.raises(InputError, match=r"as a module, such as package\.model:build"), code:
        code.load()


NOTEBOOK = """
import torch
from normlab.train.user_models.bundle import resolve_target

def name(cell, scale=2, value=1.0, body="x"):
    names = {"__name__": "__main__", "torch": torch, "SCALE": scale, "DATA": torch.tensor([value])}
    code = f'''
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
    def forward(self, x):
        return {body} * SCALE if "a" in {{"a", "b", "c"}} else DATA
def make():
    return Model()
'''
    exec(compile("\\n" * cell + code, f"<cell {cell}>", "exec"), names)
    return resolve_target("<make>", {"<make>": names["make"]}).id

print(name(1), name(7), name(1, scale=3), name(1, value=2.0), name(1, body="-x"))
"""


def test_a_notebooks_function_is_named_by_its_content_in_any_process():
    def names(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", NOTEBOOK]
        return subprocess.check_output(command, env=environment, text=True).split()

    first, run_again, *edited = in_one_process = names("1")
    assert first == run_again and len({first, *edited}) == 4
    assert names("2") == in_one_process


def test_an_object_that_refers_to_normlab_keeps_its_released_name():
    names = [resolve_target("<a>", {"<a>": each}).id for each in (Task(dict, [1], max), Placement)]
    assert names == ["b6e48900ed53434fd467", "aa4ac13d155cad8976a9"]
