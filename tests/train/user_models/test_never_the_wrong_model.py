"""A result is about the model that was named, as it was when it was named."""

import json
import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND, OWN_MODEL, ROOT, TEXT, saved, write_tiny_study
from torch import nn

import normlab
from normlab.core.spec import TrainSpec
from normlab.core.store.folder import Store
from normlab.probe.blocks import find_blocks
from normlab.train.optimizer import standard_optimizer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figure_files")]

TINY = {"data.source": "text.txt", "data.tokenizer": "bytes", "model.context": 8, "train.batch": 4}
TINY |= {"train.steps": 6, "data.eval_tokens": 256}
LANGUAGE_MODEL = f"{ROOT}/examples/language_model.py:LanguageModel"


@pytest.fixture(autouse=True)
def _text():
    saved(TEXT)


def study(**changes):
    return TINY | {key.replace("__", "."): v for key, v in changes.items()}


SWITCHES = """
from torch import nn

class Model(nn.Sequential):
    def __init__(self, vocab, first=True, second=False):
        super().__init__(nn.Embedding(vocab, 16), nn.Linear(16, vocab))
        self.reads = first or second

    def forward(self, tokens):
        return self[1](self[0](tokens) * (1 if self.reads else 1e-6))
"""


def test_why_confirms_one_argument_in_place_of_another_on_the_users_model():
    saved(SWITCHES, "model.py")
    recipe = study(model__target="model.py:Model", model__args__first=True, train__steps=60)
    recipe |= {"train.lr": 0.05, "why.candidates": [{"model.args.second": True}]}
    result = normlab.why(recipe, step="model.args.first", seeds=3, jobs=1)
    assert {run["parameters"] for run in result.runs} == {256 * 16 + 16 * 256 + 256}
    assert [each["verdict"] for each in result.candidates] == ["replaces"]


LAYERS = """
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.f = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x):
        return {}
"""
PRE, POST = LAYERS.format("x + self.f(self.norm(x))"), LAYERS.format("self.norm(x + self.f(x))")
BUILD = "import layers, torch\nbuild = lambda: torch.nn.Sequential(layers.Block(), layers.Block())"


def test_two_models_each_get_their_own_neighbour_and_an_edit_is_seen(cli):
    for folder, layers in (("a", PRE), ("b", POST)):
        saved(BUILD, f"{folder}/model.py"), saved(layers, f"{folder}/layers.py")
    command = ["inspect", "a/model.py:build", "--against", "b/model.py:build"]
    code, output, _ = cli(*command)
    assert code == 1 and "Mismatch" in output
    saved(POST, "a/layers.py")
    assert cli(*command)[0] == 0


@pytest.mark.parametrize(
    "opening", ["", "import sys, pathlib\nsys.path.insert(0, str(pathlib.Path(__file__).parent))"]
)
def test_a_placement_imports_its_neighbour_and_is_retrained_when_that_changes(opening):
    rule = "class Mine(Placement):\n    def sublayer(self, x, f, norm):\n"
    rule += "        return norm(ALPHA * x + f(x))"
    saved(
        f"{opening}\nfrom normlab import Placement\nfrom scales import ALPHA\n{rule}", "p/rule.py"
    )
    recipe = study(model__placement="p/rule.py:Mine", model__depth=2, model__width=16)

    def run_with(alpha):
        saved(f"ALPHA = {alpha}", "p/scales.py")
        return normlab.run(recipe, seeds=1).runs[0]

    first, second = run_with(2), run_with(3)
    assert first["id"] != second["id"] and first["loss"] != second["loss"]
    assert run_with(2) == first


EDITS_ITS_CONFIG = """
import json, pathlib, model

def make(vocab):
    if list(pathlib.Path("out").glob("*/runs/*.json")):  # the first seed has finished
        pathlib.Path("cfg.json").write_text('{"width": 16}')
    return model.Model(vocab, **json.loads(pathlib.Path("cfg.json").read_text()))
"""


def test_a_config_that_is_edited_after_the_first_seed_is_refused():
    saved(OWN_MODEL, "model.py"), saved(EDITS_ITS_CONFIG, "f.py"), saved('{"width": 8}', "cfg.json")
    with pytest.raises(normlab.InputError, match=r"cfg\.json, which the model reads, has changed"):
        normlab.run(study(model__target="f.py:make"), seeds=2, jobs=1, out="out")
    left = normlab.report("out")
    assert not left.complete and [run["seed"] for run in left.runs] == [0]


def test_a_frozen_config_is_left_as_it_was():
    class Frozen(dict):
        def update(self, *_):
            raise TypeError("frozen")

    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model.config = Frozen(width=8)
    assert normlab.inspect(model).placement == "post" and model.config == {"width": 8}


@pytest.mark.parametrize(
    "source",
    [
        "import sys\n\nsys.exit(0)",
        "import sys\ndef build():\n    sys.exit(0)",
        "import sys, torch\nclass build(torch.nn.Linear):\n    forward = lambda *_: sys.exit(0)\n"
        "    __init__ = lambda self: torch.nn.Linear.__init__(self, 2, 2)",
    ],
    ids=["import", "factory", "forward"],
)
def test_a_model_that_exits_does_not_pass_a_check(cli, source):
    saved(source, "model.py")
    code, _, errors = cli("inspect", "model.py:build", "--expect", "post")
    assert code == 2 and "model.py, line 3: SystemExit" in errors


def test_inspect_takes_the_targets_that_check_takes():
    assert normlab.inspect(LANGUAGE_MODEL).placement == "post"
    assert normlab.inspect(LANGUAGE_MODEL, set={"model.args.norm_first": True}).placement == "pre"
    assert normlab.inspect(f"{ROOT}/examples/shapes.py:task").sublayers


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_inspect_reads_a_config_as_windows_saves_it(encoding):
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 99}
    saved(json.dumps(config).encode(encoding), "config.json")
    assert normlab.inspect("config.json").placement == "pre"


def test_blocks_of_two_classes_are_all_measured_and_all_go_to_muon():
    class A(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(8, 8), nn.Linear(8, 8))

    class B(A):
        pass

    def make(vocab):
        blocks = nn.ModuleList(kind() for kind in (A, A, B, A, A, B))
        return nn.Sequential(nn.Embedding(vocab, 8), nn.Sequential(*blocks), nn.Linear(8, vocab))

    recipe = study(model__target=make, train__optimizer="muon")
    run = Store(Path("out")).read_run(normlab.run(recipe, seeds=1, out="out").runs[0]["id"])
    assert len(run.snapshots[0].gradient) == 6

    model = make(9)
    optimizer = standard_optimizer(model, find_blocks(model), TrainSpec(optimizer="muon"))
    assert len(optimizer.state()[0]["param_groups"][0]["params"]) == 12


def test_a_users_model_beside_normlabs_has_no_placement_label():
    changes = {"model.target": ["", LANGUAGE_MODEL], "model.placement": ["pre", "post"]}
    result = normlab.run(study(model__depth=2, model__args__depth=2), set=changes, seeds=1)
    assert [cell["factors"] for cell in result.cells] == [
        {"model.target": "", "model.placement": "pre"},
        {"model.target": "", "model.placement": "post"},
        {"model.target": LANGUAGE_MODEL},
    ]


def test_a_damaged_list_of_outputs_is_named_and_written_again(cli):
    command = ["run", write_tiny_study(), "--out", "out", "--jobs", "1"]
    cli(*command)
    saved("{", "out/normlab-store/outputs.json")
    code, _, errors = cli(*command, "--seeds", "2")
    assert code == 0 and "outputs.json is damaged, and was written again" in errors
    code, _, errors = cli("report", "out")
    assert code == 0 and "damaged" not in errors


def test_what_a_model_writes_to_descriptor_1_stays_out_of_the_json():
    saved(PRE, "layers.py")
    noise = "import atexit, os\nos.write(1, b'a')\natexit.register(os.write, 1, b'b')"
    saved(f"{noise}\n{BUILD}", "model.py")
    output = subprocess.check_output([*COMMAND, "inspect", "model.py:build", "--json"])
    assert json.loads(output)["placement"] == "pre"


def test_a_second_study_from_a_dict_says_that_it_replaces_the_firsts_report(capsys):
    for depth, is_noted in ((1, False), (1, False), (2, True)):
        normlab.run(study(model__depth=depth, model__width=16), seeds=1)
        assert ("This replaces the report" in capsys.readouterr().err) == is_noted
