"""Whole studies, trained by real worker processes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TEXT, saved, write_tiny_study

import normlab

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figure_files")]

CRASHING = """\
from pathlib import Path
from normlab import Placement
calls = iter(range(10**6))  # the crash comes after the rehearsal

class Fragile(Placement):
    def sublayer(self, x, f, norm):
        print("chatter")
        if self.training and len(x) == 4 and next(calls) > 30 and not Path("mended").exists():
            raise MemoryError("no room")
        return x + f(norm(x))
"""


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        normlab.run(write_tiny_study(), out="out", jobs=1, progress=False)
    return folder


@pytest.fixture
def before(finished_study):
    """The results of the tiny study, which is now stored in the working folder."""
    shutil.copytree(finished_study, ".", dirs_exist_ok=True)
    return json.loads(Path("out/results.json").read_text())


def again(cli, *arguments):
    code, output, errors = cli(
        "run", "tiny.toml", "--out", "out", "--jobs", 1, "--json", *arguments
    )
    assert code == 0, errors
    return json.loads(output), errors


def by_id(document):
    return {run["id"]: run["loss"] for run in document["runs"]}


def test_the_output_folder_has_everything_and_no_optimizer_state(before):
    assert {path.name for path in Path("out").iterdir()} == {
        "report.html",
        "results.json",
        "results.csv",
        "curves.csv",
        "blocks.csv",
        "figures",
        "normlab-store",
    }
    assert Path("out/figures/loss.png").read_bytes().startswith(b"\x89PNG")
    assert "unigram" in Path("out/figures/loss.svg").read_text(encoding="utf-8")
    assert not list(Path("out").rglob("checkpoints/*"))
    assert before["format"] == 1
    assert set(before["data"]) >= {"sha256", "train_tokens", "validation_tokens", "baselines"}
    run = before["runs"][1]
    assert (run["factors"], run["seed"], run["resumed_from_step"]) == ({"train.warmup": 4}, 0, 0)
    assert run["bits_per_byte"] == pytest.approx(run["loss"] / 0.693147)
    assert run["environment"]["threads"] == 1


def test_the_same_command_trains_nothing_and_report_prints_the_same(before, cli):
    document, errors = again(cli)
    assert document == before == json.loads(cli("report", "out", "--json")[1])
    assert "Nothing to train" in errors


def test_seeds_may_be_a_range_and_the_device_torchs_own(before):
    result = normlab.run("tiny.toml", out="out", seeds=range(1), device=torch.device("cpu"))
    assert result.runs == before["runs"] and result.command.endswith("'seeds=[0]' --out out")


def test_a_new_level_and_a_new_seed_reuse_the_rest_and_report_early(before, cli):
    Path("text.txt").rename("moved.txt")
    changes = ["--set", "train.warmup=[2, 30%, 0]", "--seeds", 2, "--data", "moved.txt"]
    document, errors = again(cli, *changes)
    assert "Training 4 runs on 1 worker; 2 already stored" in errors
    assert by_id(before).items() <= by_id(document).items()
    assert errors.index("seed 0") < errors.index("Report so far") < errors.rindex("[2/4]")


def test_changed_text_or_settings_never_reuse_a_run(before, cli):
    saved(TEXT.replace("miller", "millet", 1), "edited.txt")
    varied = [
        "data.source=[text.txt, edited.txt]",
        "data.eval_tokens=[64, 65536]",
        "train.warmup=0",
    ]
    document, errors = again(cli, *(word for change in varied for word in ("--set", change)))
    assert "Training 3 runs" in errors
    assert len(by_id(document)) == 4
    assert "different text" in document["finding"]
    assert any("capped at 64 of" in note for note in document["notes"])


def test_tokenizers_are_compared_in_bits_per_byte(before, cli):
    document, _ = again(cli, "--set", "data.tokenizer=[bytes, bpe]", "--set", "train.warmup=0")
    assert "the bits per byte" in document["finding"]
    assert len(document["datasets"]) == 2


def test_every_damaged_file_is_named_and_redone(before, cli):
    store = Path("out/normlab-store")
    damaged = [next(store.glob("runs/*")), store / "study.json", store / "outputs.json"]
    for path in damaged:
        path.write_text(path.read_text().replace('content":{', 'content":{"a":1,'))
    code, _, errors = cli("report", "out")
    assert (code, "study.json is damaged" in errors) == (2, True)
    document, errors = again(cli)
    assert all(f"{path} is damaged" in errors for path in damaged)
    assert "Training 1 run" in errors
    assert by_id(document) == by_id(before)
    assert document["notes"] == before["notes"]


def test_report_on_an_unfinished_study_says_what_is_missing(before, cli):
    first, second = (Path(f"out/normlab-store/runs/{run['id']}.json") for run in before["runs"])
    second.unlink()
    code, output, _ = cli("report", "out")
    assert (code, "1 of 2 runs missing: warmup 4, seed 0" in output) == (0, True)
    first.write_bytes(first.read_bytes()[:-40])
    document = json.loads(cli("report", "out", "--json")[1])
    assert (document["complete"], document["runs"], len(document["missing"])) == (False, [], 2)
    assert f"{first} is damaged" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("command", [["report", "out"], ["run", "tiny.toml", "--out", "out"]])
def test_a_newer_format_is_refused_and_left_alone(before, cli, command):
    path = Path("out/normlab-store/study.json")
    path.write_text(newer := path.read_text().replace('"format":1', '"format":2'))
    code, _, errors = cli(*command)
    assert (code, "newer format 2" in errors, path.read_text()) == (2, True, newer)


def test_a_crash_stops_no_other_run_and_is_tried_again(before, cli):
    saved(CRASHING, "mine.py")
    changes = ["--set", "train.warmup=2", "--set", "model.placement=[mine.py:Fragile, pre]"]
    code, output, _ = cli("run", "tiny.toml", "--out", "out", "--jobs", 1, "--json", *changes)
    failed, fine = json.loads(output)["runs"]
    assert (code, failed["status"], failed["loss"]) == (1, "failed", None)
    assert failed["error"] == "mine.py, line 9: MemoryError: no room"
    Path("mended").touch()
    document, errors = again(cli, *changes)
    assert "Training 1 run" in errors
    assert [run["loss"] for run in document["runs"]] == [fine["loss"]] * 2
    assert 'aria-label="mine.py:Fragile: x + F(Norm(x))"' in Path("out/report.html").read_text(
        "utf-8"
    )

    saved(CRASHING.replace("x + f", "0.5 * x + f"), "mine.py")
    assert again(cli, *changes)[0]["runs"][0]["loss"] != fine["loss"]


def test_a_dry_run_lists_the_cells_and_writes_nothing(before, cli):
    files = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}
    plan, _ = again(cli, "--dry-run", "--seeds", 3, "--set", "train.steps=[12, 4000]")
    assert (len(plan["cells"]), plan["runs_stored"], plan["runs_to_train"]) == (4, 2, 10)
    assert plan["estimated_seconds"] > 6 * 4000 * 1e-4
    assert files == {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}


def test_a_result_in_python_and_in_a_notebook(before):
    result = normlab.report("out", progress=False)
    assert (result.to_dict(), result.runs) == (before, before["runs"])
    assert "<table>" in result._repr_html_()
    assert "no warmup" in repr(result)
    assert not hasattr(result, "_ipython_canary_method_should_not_exist_")


def test_the_study_stored_in_format_1_opens_whole_and_resumes():
    shutil.copytree(ROOT / "tests/store/format-1", ".", dirs_exist_ok=True)
    then = json.loads(Path("results-then.json").read_text())
    now = normlab.report("out", progress=False).to_dict()
    assert now["data"].items() >= then["data"].items()
    assert len(now["runs"]) == len(now["missing"]) == 1
    assert now["runs"][0].items() >= then["runs"][0].items()
    finished = normlab.run("tiny.toml", out="out", jobs=1, progress=False)
    assert finished.runs[0].items() >= then["runs"][0].items()
    assert finished.runs[1]["resumed_from_step"] == 5


def test_a_check_stored_in_format_1_opens():
    shutil.copytree(ROOT / "tests/store/format-1", ".", dirs_exist_ok=True)
    then = json.loads(Path("check-then.json").read_text())
    now = normlab.report("check", progress=False).to_dict()
    assert [now[key] for key in ("verdict", "warmup", "gap")] == [
        then[key] for key in ("verdict", "warmup", "gap")
    ]
    assert all(
        new.items() >= old.items() for new, old in zip(now["runs"], then["runs"], strict=True)
    )
