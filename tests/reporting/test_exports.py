"""Frames, single figures, and the files for a paper."""

import csv
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
from helpers import TWO_BY_TWO, made_up_cells, the_usual_result, write_tiny_study

import normlab
from normlab import InputError
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.placements.describe import wirings
from normlab.reporting.diagram import normed_blocks, roads_figure
from normlab.reporting.heatmaps import depth_figures
from normlab.reporting.lines import loss_figure
from normlab.reporting.painter import svg_of, svg_size
from normlab.reporting.paper import _in_a_column, to_tex
from normlab.reporting.summary import Table
from normlab.studies.grid.story import first_failure, story

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    changes = {"train.warmup": [0, "auto"], "train.validate_every": 5}
    study = write_tiny_study(folder)
    return normlab.run(study, set=changes, seeds=2, out=folder / "out", progress=False)


@pytest.mark.parametrize(("name", "file"), [("runs", "results"), ("curves",) * 2, ("blocks",) * 2])
def test_a_frame_has_typed_columns_and_equals_its_csv_file(result, name, file):
    table = pyarrow.table(result.frame(name))
    assert set(table["train.warmup"].to_pylist()) == {"0", "auto"}
    with result.report_path.with_name(f"{file}.csv").open(newline="") as text:
        rows = list(csv.DictReader(text))
    assert rows == [
        {key: "" if value is None else str(value) for key, value in row.items()}
        for row in table.to_pylist()
    ]


def test_the_frames_hold_what_the_runs_measured(result):
    run = result.runs[0]
    curves, blocks = (
        [row for row in pyarrow.table(result.frame(name)).to_pylist() if row["id"] == run["id"]]
        for name in ("curves", "blocks")
    )
    validation = {r["step"]: r["validation_loss"] for r in curves if r["validation_loss"]}
    assert list(validation) == [0, 5, 10, 12]
    assert (validation[0], validation[12]) == (run["initial_loss"], run["loss"])
    assert validation[0] > validation[5] > validation[10]
    first, last = (row["gradient"] for row in blocks if row["step"] == 0)
    assert last / first == pytest.approx(run["grad_ratio"], rel=1e-4)


@pytest.mark.usefixtures("no_figure_files")
def test_validating_changes_no_update():
    changes = {"train.warmup": 0, "model.dropout": 0.2, "train.validate_every": [0, 1]}
    first, second = normlab.run(write_tiny_study(), set=changes, progress=False).frame()["loss"]
    assert first == second


def test_one_figure_is_saved_in_each_format(result):
    figure = result.figure("validation")
    for name, start in [("a.svg", b"<svg"), ("b.PNG", b"\x89PNG"), ("new/c.pdf", b"%PDF")]:
        assert figure.save(name).read_bytes().startswith(start)
    assert figure.to_vega_lite()["concat"]
    for wrong, message in [
        (lambda: figure.save("d.jpg"), "Use .svg"),
        (lambda: result.figure("nope"), "It has: loss, validation"),
        (lambda: result.frame("curve"), "Did you mean curves"),
        (lambda: normlab.report(result.report_path, format="docx"), "not 'docx'"),
    ]:
        with pytest.raises(InputError, match=message):
            wrong()


@pytest.mark.usefixtures("no_figure_files")
def test_a_papers_files_are_a_column_wide_and_outlast_later_reports(result):
    paper = shutil.copytree(result.report_path.parent, Path("out")) / "paper"
    for formats in ("pdf,tex", ["tex"], ()):
        normlab.report("out", format=formats, progress=False)
    assert {path.stem for path in paper.glob("*.pdf")} == {
        path.stem for path in Path("out/figures").glob("*.svg")
    }
    for path in paper.glob("*.pdf"):
        assert re.search(rb"/MediaBox \[0 0 234 ", path.read_bytes())
        assert b"/Subtype /Image" not in path.read_bytes()
    assert r"\toprule" in (paper / "validation-perplexity.tex").read_text(encoding="utf-8")


def test_in_print_18_panels_fit_a_page_and_share_their_axis_titles():
    cells = made_up_cells({"model.placement": list(BUILT_IN)}, lambda *_: 60)
    drawing = _in_a_column(loss_figure(cells))
    assert all(f">{cell.label}<" in drawing for cell in cells) and svg_size(drawing)[1] < 950
    assert (drawing.count(">step<"), drawing.count(">loss (nats per token)<")) == (2, 1)


def test_a_band_spans_every_seed_though_the_page_draws_five():
    cells = made_up_cells(TWO_BY_TWO, the_usual_result, seeds=8)[:2]
    figure = loss_figure(cells)
    page, printed = (figure.sheet(flag)["concat"][0]["layer"][1]["data"] for flag in (False, True))
    assert len({row["seed"] for row in page["values"]}) == 5
    assert ">pre-norm, warmup 100<" in svg_of(figure.sheet(for_print=True))  # the legend
    ends, last = [run.curve[-1].loss for run in cells[1].runs], printed["values"][-1]
    expected = min(ends), statistics.fmean(ends), max(ends)
    assert (last["low"], last["loss"], last["high"]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("text", "escaped"),
    [
        ("a_b & 5% #1 $x$", r"a\_b \& 5\% \#1 \$x\$"),
        (r"\input{x}", r"\texttt{\char92}input\{x\}"),
        ("[1] --set", "{[}1{]} -{}-set"),
        ("^^5c\n\n<a>", r"\texttt{\char94}\texttt{\char94}5c  \textless{}a\textgreater{}"),
    ],
)
def test_users_text_stays_text_in_latex(text, escaped):
    assert to_tex(Table(text, [text], [[text]], text)).count(escaped) == 4


def one_seed_escapes():
    return made_up_cells(
        TWO_BY_TWO, lambda p, w, seed: 385 if (p, w, seed) == ("post", 0, 0) else 60, 2
    )


def test_each_cell_has_a_band_of_its_own_where_two_share_a_colour():
    svg = _in_a_column(loss_figure(made_up_cells(TWO_BY_TWO, the_usual_result)))
    assert svg.count('aria-roledescription="area mark"') == 4


def test_a_heatmap_does_not_hide_a_lost_seed_behind_a_healthy_one():
    panel = depth_figures(one_seed_escapes())[0].panels[2]
    last = next(row for row in panel["data"]["values"] if (row["step"], row["block"]) == (800, 2))
    assert last["value"] == pytest.approx((1e-12 / 2 * 0.9 / 3) ** 0.5, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "depth", "normed"),
    [("pre", 8, []), ("post", 3, [1, 2, 3]), ("mix", 8, [1, 2]), ("mix", 4, []), ("hyper", 8, [])],
)
def test_bands_mark_the_blocks_that_a_diagram_of_eight_shows_to_be_normed(name, depth, normed):
    assert normed_blocks(wirings(name, BUILT_IN[name], 8), depth) == normed


def test_a_reports_road_has_bands_where_only_some_blocks_are_post_norm():
    cells = made_up_cells({"model.placement": ["mix"]}, lambda *_: 60, seeds=1)
    figure = roads_figure(cells, wirings("mix", BUILT_IN["mix"], 2), None)
    assert figure.controls["runs"][0]["normed"] == [1]


def test_the_story_says_which_seed_it_tells_of_and_how_the_others_end():
    cells = one_seed_escapes()
    chapters = story(cells, first_failure(cells), [], [])
    told = " ".join(part for each in chapters for part in each.parts if isinstance(part, str))
    assert "At step 800 in seed 0 of “post-norm, no warmup”" in told
    assert "Seed 1 ends with 30%" in told and "window of rates and depths" in told


def test_many_panels_drawn_by_other_processes_are_the_same_files(result, monkeypatch):
    folder = result.report_path.parent
    before = {path: path.read_bytes() for path in folder.glob("figures/*.png")}
    monkeypatch.setattr("normlab.reporting.files._PANELS_A_PAINTER", 1)
    monkeypatch.setattr("normlab.reporting.files.usable_cores", lambda: 2)
    normlab.report(folder, progress=False)
    assert before and before == {path: path.read_bytes() for path in folder.glob("figures/*.png")}


@pytest.mark.skipif(sys.platform != "linux", reason="ulimit -v")
def test_under_a_limit_on_the_address_space_the_results_are_written_and_the_cause_named(result):
    shutil.copytree(result.report_path.parent, "out", ignore=shutil.ignore_patterns("results.*"))
    command = f"ulimit -c 0 -v 16000000; {sys.executable} -m normlab report out"
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    assert done.returncode == 0 and Path("out/results.json").exists()
    assert "ulimit -v" in done.stderr and "ulimit -v" in Path("out/report.html").read_text()
