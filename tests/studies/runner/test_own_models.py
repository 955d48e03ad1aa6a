"""`check`, `run` and `why` on a user's model, through real workers."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from helpers import OWN_MODEL, ROOT, TEXT, saved

import normlab

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figure_files")]

TINY = {"data.tokenizer": "bytes", "model.context": 8, "train.steps": 40, "train.batch": 8}
TINY_FLAGS = ["--data", "text.txt", "--jobs", "1", "--out", "out", "--json"]
TINY_FLAGS += [word for key, value in TINY.items() for word in ("--set", f"{key}={value}")]


@pytest.fixture(autouse=True)
def _files():
    saved(TEXT), saved(OWN_MODEL, "model.py")


@pytest.mark.parametrize(
    ("target", "changes"),
    [
        ("language_model.py:LanguageModel", ["model.args.depth=2", "model.args.width=16"]),
        ("small-llama", ["model.args.num_hidden_layers=2", "model.args.vocab_size=256"]),
    ],
)
def test_the_language_examples_are_checked_and_their_reports_redrawn(cli, target, changes):
    sets = [word for change in changes for word in ("--set", change)]
    arguments = [ROOT / "examples" / target, "--lr", "1e-2", "--seeds", "2", "--no-search", *sets]
    code, output, errors = cli("check", *arguments, *TINY_FLAGS)
    result = json.loads(output)
    assert code == 0 and errors.index("Cost: 6 runs") < errors.index("Training")
    assert [run["loss"] < run["initial_loss"] - 1 for run in result["runs"]] == [True] * 4
    assert result["steps_trained"] == 160 and result["gap"]["interval"]
    assert result["holds_for"] == {
        "lr": 0.01,
        "steps": 40,
        "batch": 8,
        "context": 8,
        "seeds": [0, 1],
        "clip": 1.0,
        "schedule": "cosine",
    }
    assert json.loads(cli("report", "out", "--json")[1]) == result


def test_the_picture_example_needs_warmup_at_a_high_rate():
    changes = {"train.steps": 120, "train.warmup": 90, "model.args.depth": 4}
    target = ROOT / "examples/shapes.py:task"
    result = normlab.check(target, 1.5e-2, set=changes, search=False, seeds=1, jobs=1)
    assert (result.verdict, result.start) == ("needs-warmup", "collapses")
    assert result.rule_of_thumb == 100
    assert result.data is None and "the task's AdamW" in result.finding


def test_a_notebooks_task_is_checked_in_its_own_units():
    scale = 1e6

    def batch(_step):
        x = torch.randn(64, 4)
        return x, x.sum(1, keepdim=True) + torch.randn(64, 1)

    def loss(model, batch):
        return scale * (model(batch[0]) - batch[1]).square().mean()

    task = normlab.Task(lambda: torch.nn.Linear(4, 1), batch, loss)
    result = normlab.check(task, 0.1, set={"train.steps": 100}, search=False, jobs=1)
    assert result.verdict == "not-needed" and "(loss " in result.finding
    assert all(run["perplexity"] is None for run in result.runs)
    assert [run["loss"] / scale for run in result.runs[:2]] == pytest.approx([1, 1], abs=0.15)
    assert "at init" in result.report_path.read_text("utf-8")


def test_a_rate_far_too_high_fails_either_way_and_a_better_one_is_found(cli):
    result = json.loads(cli("check", "model.py:Model", "--lr", "1000", *TINY_FLAGS)[1])
    assert (result["verdict"], result["warmup"]) == ("fails-either-way", None)
    assert result["rate_that_trains"] < 10


def test_when_the_budget_ends_the_verdict_is_inconclusive(cli):
    arguments = ["model.py:Model", "--lr", "0.01", "--minutes", "0.1", *TINY_FLAGS]
    arguments += ["--no-search", "--set", "train.steps=100000000"]
    cli("check", *arguments)
    code, output, _ = cli("check", *arguments)  # again, it starts on the trials
    result = json.loads(output)
    assert (code, result["verdict"], result["out_of_time"]) == (0, "inconclusive", True)
    assert "budget of 6 s ended" in result["finding"] and "--minutes 0.1" in result["command"]


def test_a_users_exception_has_its_line_and_the_other_runs_are_kept(cli):
    varied = ["--set", "model.target=model.py:Model", "--set", "model.args.fails_at=[0,30]"]
    arguments = [*varied, "--set", "train.warmup=5", "--seeds", "1", *TINY_FLAGS]
    code, output, _ = cli("run", *arguments)
    good, bad = json.loads(output)["runs"]
    assert (code, good["loss"] < good["initial_loss"], bad["status"]) == (1, True, "failed")
    assert bad["error"].endswith("model.py, line 13: ZeroDivisionError: on purpose")
    code, output, _ = cli(
        "check", "model.py:Model", "--lr", "1e-2", *TINY_FLAGS, "--set", "model.args.fails_at=2"
    )
    assert (code, json.loads(output)["verdict"]) == (1, "inconclusive")
    assert "line 13" in output


def test_runs_are_reused_until_the_code_or_a_file_that_it_reads_changes(cli):
    saved("8", "width.txt")
    factory = "make = lambda vocab: model.Model(vocab + 0 * int(open('width.txt').read()))"
    saved(f"import model\n{factory}", "factory.py")
    command = ["run", "--set", "model.target=factory.py:make", "--set", "train.warmup=5"]
    command += ["--seeds", "1", *TINY_FLAGS]

    def trains():
        code, output, errors = cli(*command)
        assert code == 0 and shlex.split(json.loads(output)["command"])[:2] == ["normlab", "run"]
        return "Nothing to train" not in errors

    assert [trains(), trains()] == [True, False]
    saved(OWN_MODEL.replace("0.1", "0.2"), "model.py")
    assert trains()
    saved("9", "width.txt")
    assert trains()
    assert not list(Path().rglob("__pycache__"))
    stored = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert b"factory.py:make" in stored and b"class Model" not in stored


@pytest.mark.fresh_workers
def test_a_run_is_not_reused_after_a_variable_that_its_code_reads_has_changed(monkeypatch):
    factory = "make = lambda vocab: model.Model(vocab + 0 * len(os.getenv('DROPOUT', '')))"
    saved(f"import model, os\n{factory}", "factory.py")

    def name_with(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        changes = TINY | {"model.target": "factory.py:make", "train.warmup": 0, "train.steps": 2}
        options = {"data": "text.txt", "seeds": 1, "jobs": 1, "out": "out", "progress": False}
        return normlab.run(set=changes, **options).runs[0]["id"]

    first = name_with(DROPOUT="0.1")
    assert name_with(DROPOUT="0.2") != first == name_with(DROPOUT="0.1", UNRELATED="1")


def test_why_finds_which_argument_of_a_users_model_replaces_warmup():
    class Fragile(torch.nn.Sequential):
        """Dies for good if its first update is a large one, unless it is `guarded`."""

        def __init__(self, vocab, guarded=False):
            super().__init__(torch.nn.Embedding(vocab, 16), torch.nn.Linear(16, vocab))
            self.guarded, self.calls, self.alive = guarded, 0, True
            torch.nn.init.zeros_(self[1].bias)

        def forward(self, tokens):
            self.calls += self.training
            if self.training and self.calls == 2 and not self.guarded:
                self.alive = bool(self[1].bias.abs().max() < 0.04)
            return self[1](self[0](tokens) * self.alive)

    study = {
        "data": {"source": "text.txt", "tokenizer": "bytes"},
        "model": {"target": Fragile, "context": 8, "args": {"guarded": False}},
        "train": {"steps": 50, "lr": 0.05, "warmup": 5},
    }
    result = normlab.why(study, seeds=4, jobs=1)
    verdicts = {next(iter(each["change"])): each["verdict"] for each in result.candidates}
    assert verdicts["model.args.guarded"] == "replaces" and verdicts["train.z_loss"] == "no-effect"
    assert not any(key == "model.placement" for key in verdicts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "model.py:Model"], "--lr"),
        (["check", "model.py:Model", "--lr", "0"], "train.lr cannot be"),
        (["check", "model.py:Model", "--lr", "1", "--minutes", "0"], "--minutes"),
        (["check", "model.py:Model", "--lr", "1", "--helps", "2"], "must rise"),
        (["check", "model.py:Model", "--lr", "1", "--set", "train.batch=[1,2]"], "one recipe"),
        (
            ["check", "model.py:Model", "--lr", "1", "--set", "train.warmup=1"],
            "no warmup with some",
        ),
        (["check", "model.py:Modle", "--lr", "1"], "Did you mean Model"),
        (["check", "gone.py:Model", "--lr", "1"], "does not exist"),
        (["run", "--set", "model.args.depth=[1,2]"], "no model.target"),
        (
            ["run", "--set", "model.target=model.py:Model", "--set", "model.depth=[1,2]"],
            "model.args",
        ),
    ],
)
def test_bad_input_exits_2_with_the_cause(cli, arguments, message):
    code, _, errors = cli(*arguments)
    assert code == 2 and message in errors
