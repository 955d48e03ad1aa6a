"""The notebook is run for real, and the rest of these tests read what it trained."""

import base64
import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, TWO_BY_TWO, made_up_cells, the_usual_result, write_tiny_study
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import normlab
from normlab.api.requests import Options
from normlab.core.store.folder import Store
from normlab.studies.grid.plan import grid_finding

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shell():
    yield InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    InteractiveShell.clear_instance()


@pytest.fixture(scope="module")
def lesson(shell, tmp_path_factory):
    """Its folder, and the HTML that each cell shows."""
    cells = json.loads((ROOT / "examples/lesson.ipynb").read_text("utf-8"))["cells"]
    folder, shown = tmp_path_factory.mktemp("lesson"), []
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr("normlab.reporting.painter.svg_to_png", lambda _: b"")  # a notebook shows SVG
        for cell in (cell for cell in cells if cell["cell_type"] == "code"):
            outcome = shell.run_cell("".join(cell["source"]))
            outcome.raise_error()
            shown.append(shell.display_formatter.format(outcome.result)[0]["text/html"])
    return folder, shown


@pytest.fixture
def result(lesson, shell, monkeypatch):
    monkeypatch.chdir(lesson[0])
    return shell.user_ns["result"]


def test_the_quick_study_teaches_the_lesson(result, shell):
    assert result.finding.startswith("In this one seed, post-norm needs warmup to train; pre-norm")
    assert [run["status"] for run in shell.user_ns["fixed"].runs] == ["collapsed", "trained"]
    curves = re.findall(r"warmup[ \d]* +([▁-█]{20,})", repr(result))
    assert len(curves) == 4 and max(curves, key=lambda curve: curve[-1]) == curves[2]


@pytest.mark.usefixtures("no_figure_files")
def test_a_study_says_once_when_a_run_loses_its_signal(cli):
    changes = ["model.placement=post", "model.depth=12", "train.warmup=0", "train.steps=40"]
    changes.append("train.lr=[1e-4, 3e-2]")
    errors = cli("run", write_tiny_study(), *(f"--set={change}" for change in changes))[2]
    [said] = [line for line in errors.splitlines() if "no longer depends on its input" in line]
    assert said.startswith("rate 0.03, seed 0: At step ")
    assert errors.index(said) < errors.index("rate 0.03, seed 0: collapsed")


def test_a_notebook_shows_the_finding_the_main_charts_and_a_link(lesson):
    html = lesson[1][0]
    images = [base64.b64decode(data) for data in re.findall(r'base64,([^"]+)"', html)]
    assert "needs warmup" in html and 'href="normlab-runs/quick/report.html"' in html
    assert b"Loss during training" in images[0] and b"share of the input left" in images[1]


def test_only_the_collapsed_model_ignores_the_prompt(result):
    first, second = (result.predict(text).predictions for text in ("If the", "x = (1, 2, 3) and"))
    for a, b in zip(first, second, strict=True):
        odds = [[token["probability"] for token in each["tokens"]] for each in (a, b)]
        assert (odds[0] == pytest.approx(odds[1], abs=1e-3)) == (a["status"] == "collapsed")


def test_kept_weights_predict_what_the_run_itself_did(result):
    store = Store(result.report_path.parent)
    stored = store.read_run(result.runs[0]["id"]).predictions[0]
    tokens = result.predict(stored.prompt).predictions[0]["tokens"]
    assert [token["text"] for token in tokens] == [text for text, _ in stored.tokens]
    assert [t["probability"] for t in tokens] == pytest.approx([p for _, p in stored.tokens], 1e-2)


def test_the_story_is_computed_from_the_runs(result):
    chapters = result._summary.chapters
    texts = (" ".join(part for part in each.parts if isinstance(part, str)) for each in chapters)
    what, does, why, fix, where = texts
    failed = Store(result.report_path.parent).read_run(result.runs[2]["id"])
    last_alive = max(each.step for each in failed.snapshots if each.signal[-1] >= 1e-4)
    lost = next(each for each in failed.snapshots if each.step > last_alive)
    assert "4 small language models" in what and "It ignores what it reads" in does
    assert f"At step {lost.step} in seed 0 of “post-norm, no warmup”" in why and "dips too" in why
    assert "arises during training" in why and "warmup was making up for" in fix
    assert "12 blocks, at a learning rate of 4e-3" in where
    assert result.report_path.stat().st_size < 3_000_000


@pytest.mark.parametrize(("arguments", "cause"), [([""], "Give some text"), (["a", 0], "`top`")])
def test_a_bad_prompt_is_refused(result, arguments, cause):
    with pytest.raises(normlab.InputError, match=cause):
        result.predict(*arguments)


@pytest.mark.usefixtures("no_figure_files")
def test_a_released_run_says_how_to_get_its_weights():
    shutil.copytree(ROOT / "tests/store/format-1/out", "out")
    with pytest.raises(normlab.InputError, match=r"normlab run .* --out with-weights\. "):
        normlab.report("out").predict("The")
    assert "Repeat it" in Path("out/report.html").read_text("utf-8")


def test_bad_input_in_a_notebook_shows_no_traceback(shell, capsys):
    shell.run_cell("import normlab; normlab.run('qiuck')")
    shown = capsys.readouterr().out.strip()
    assert shown.startswith("InputError: The study qiuck") and "\n" not in shown


@pytest.mark.parametrize(
    ("changes", "warmups"),
    [
        ({"train.steps": 100}, [0, 25]),
        ({"train.steps": "100", "train.warmup": [0, 7]}, [0, 7]),
        ({"train.steps": 1600}, [0, 200]),
    ],
)
def test_shortening_a_bundled_study_scales_its_warmup(changes, warmups):
    options = Options(None, changes, None, None, None, "cpu", None, False)
    assert options.for_study("run", "warmup").study.vary["train.warmup"] == warmups


def test_one_seed_gets_no_headline_that_it_cannot_support():
    def backwards(placement, warmup, seed):
        return 380 if placement == "post" and warmup else 60

    headline = grid_finding(made_up_cells(TWO_BY_TWO, backwards, seeds=1)).headline
    assert "only without" not in headline and "may be chance" in headline
    assert grid_finding(made_up_cells(TWO_BY_TWO, the_usual_result)).headline.startswith(
        "Here post-norm"
    )


def test_no_perplexity_interval_reaches_under_one():
    [cell] = made_up_cells({"train.lr": [0.1]}, lambda _, seed: 2 + 300 * seed, seeds=2)
    assert cell.loss.interval_text.startswith("1.00 to ")
