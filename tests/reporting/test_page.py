import contextlib
import csv
import io
import random
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import ROOT, TWO_BY_TWO, made_up_cells, made_up_study, simulated_why, the_usual_result
from pages import BROKEN_WORDS, CUT_OFF, HOSTILE, LOWEST_CONTRAST, guarded, opened
from playwright.sync_api import expect
from watched import fresh, train

import normlab
from normlab.core.labels import cell_label
from normlab.core.store.folder import Store
from normlab.reporting import page as report_page
from normlab.reporting.figure import PALETTE
from normlab.reporting.files import write_report
from normlab.reporting.heatmaps import depth_figures
from normlab.reporting.lines import schedule_figure
from normlab.studies.driver import experiment_named, output_names, publish

pytestmark = pytest.mark.slow

RATES = {"train.lr": [0.001, 0.003, 0.01]}


def published(study, runs, exports=False, out=Path("out")):
    store = Store(out)
    for run in runs.values():
        store.write_run(run)
    return publish(store, study, pytest.fail, exports)


def published_alone(name, study, runs, exports=False):
    """A page with only that figure, which a browser draws far sooner."""
    result = published(study, runs)
    figures = [figure for figure in result._figures if figure.name == name]
    write_report(Store(Path("out")), result, figures, pytest.fail, exports=exports)


@contextlib.contextmanager
def visiting(browser):
    """Gives a function that opens a report, and checks that all of it is drawn and fits."""
    addresses = []

    def is_own(request):
        return request.url in addresses or request.url.startswith(("data:", "blob:"))

    def visit(width=1200, path=Path("out/report.html")):
        addresses.append(path.resolve().as_uri())
        page = opened(context.new_page(), addresses[-1], width)
        assert page.locator(".chart > svg").count() == page.locator(".chart").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(CUT_OFF) == page.evaluate(BROKEN_WORDS) == []
        return page

    with guarded(browser, is_own, offline=True, has_touch=True) as context:
        yield visit


@pytest.fixture
def visit(browser):
    with visiting(browser) as visit:
        yield visit


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """The result of a study in which post-norm collapses without warmup."""
    study, runs = made_up_study(TWO_BY_TWO, the_usual_result)
    return published(study, runs, out=tmp_path_factory.mktemp("usual"))


@pytest.fixture(scope="module")
def _usual_page(browser, usual):
    with visiting(browser) as visit:
        yield visit(path=usual.report_path)


@pytest.fixture
def page(_usual_page):
    """That result's page on a wide screen. Tests share it, so each undoes what it changes."""
    _usual_page.emulate_media(media="screen", color_scheme="light")
    return _usual_page


def test_the_page_opens_with_the_finding_and_every_chart_has_a_reading_and_tooltips(page, usual):
    assert page.inner_text(".headline") == usual._summary.finding.headline
    titles = ["What happened", "What the failed model does", "Why it fails", "What fixes it"]
    titles.append("Where this holds")
    assert page.locator(".chapter > h2").all_inner_texts() == [
        f"{number}. {title}" for number, title in enumerate(titles, start=1)
    ]
    assert page.inner_text("tr.alarming").startswith("post-norm, no warmup\tcollapsed")
    assert page.locator("figure").count() == page.locator("figcaption").count() == 10
    assert page.locator("#placements svg").count() == 2
    assert page.locator(".sample").count() == 4
    page.locator("#likeness .mark-rect path").last.hover(force=True)
    assert "block: 1\nmean cosine: 0.1" in page.inner_text("#tip")
    links = page.locator("a").evaluate_all("links => links.map((a) => a.getAttribute('href'))")
    assert links == ["results.json", "results.csv"]


def test_a_study_in_which_nothing_fails_says_so(visit):
    published(*made_up_study(TWO_BY_TWO, lambda *_: 60))
    text = visit().inner_text("main")
    assert "No run collapsed" in text and "Why it fails" not in text


@pytest.mark.parametrize("is_tapped", [False, True])
def test_each_point_gives_its_own_series_and_value_where_lines_lie_close(visit, is_tapped):
    perplexities = {("pre", 0): 60, ("pre", 100): 56, ("post", 0): 64, ("post", 100): 52}
    study, runs = made_up_study(TWO_BY_TWO, lambda *cell: perplexities[cell[:2]], seeds=1)
    published_alone("loss", study, runs)
    page = visit(width=390 if is_tapped else 1200)
    points = page.locator("#loss .mark-symbol.role-mark path").all()
    assert len(points) == 12
    for cell, point in zip(study.cells, points[1::3], strict=True):
        point.scroll_into_view_if_needed()
        box = point.bounding_box()
        centre = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        (page.touchscreen.tap if is_tapped else page.mouse.move)(*centre)
        loss = runs[cell.runs[0]].curve[1].loss
        facts = [f"cell: {cell_label(cell.factors)}", "seed: 0", "steps: 2 to 400"]
        assert page.inner_text("#tip").splitlines() == [*facts, f"mean loss: {loss:.4g}"]


def test_the_pointer_marks_the_nearest_point_and_its_tip_does_not_outlast_a_turn(visit, usual):
    page = visit(800, usual.report_path)
    for chart in page.locator(".chart").all():
        chart.scroll_into_view_if_needed()
        page.wait_for_timeout(50)  # a scroll hides the tip
        chart.hover(position={"x": chart.bounding_box()["width"] - 9, "y": 9})
        assert page.locator("#tip").is_visible() and page.locator("#ring").bounding_box()
    page.set_viewport_size({"width": 360, "height": 800})
    expect(page.locator("#tip")).to_be_hidden()


def test_the_roads_export_what_they_show_and_agree_with_their_controls_after_back(visit):
    published_alone("roads", *made_up_study(TWO_BY_TWO, the_usual_result), exports=True)
    page = visit()
    page.get_by_role("combobox", name="seed").select_option("seed 2")
    page.get_by_role("slider").press("ArrowLeft")
    with page.expect_download() as download:
        page.locator("#roads .files a").first.click()
    assert "post-norm, no warmup, seed 2, step 400" in download.value.path().read_text()
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("body[data-drawn]")
    shown = float(page.locator(".road .signal").first.get_attribute("data-value"))
    seed = int(page.get_by_role("combobox", name="seed").input_value().split()[1])
    assert shown in [pytest.approx(left / (2 + seed), rel=1e-3) for left in (1e-3, 0.9)]


def test_axes_and_diagrams_can_be_read_in_the_dark(page):
    page.emulate_media(color_scheme="dark")
    labels = page.locator("#balance .role-axis-label text").all_text_contents()
    assert "1e10" in labels or "1e12" in labels
    assert max(map(len, labels)) <= 5
    assert (
        page.locator("#placements .paper").first.evaluate("e => getComputedStyle(e).fill") == "none"
    )


def test_the_key_picks_out_one_line_until_it_is_pressed_again(page):
    lines = page.locator("#loss .mark-line path")
    for unfaded in (3, 12):
        page.locator("#loss .legend button").first.press("Enter")
        opacities = lines.evaluate_all("l => l.map(e => e.style.opacity)")
        assert (opacities.count(""), len(opacities)) == (unfaded, 12)


def test_the_roads_show_the_stored_values_by_keyboard_and_when_played(visit, usual):
    study, runs = made_up_study(TWO_BY_TWO, the_usual_result)
    page = visit(390, usual.report_path)

    def check(cells, seed, moment):
        for road, cell in zip(page.locator(".road").all(), cells, strict=True):
            snapshot = runs[study.cells[cell].runs[seed]].snapshots[moment]
            for name in ("signal", "gradient"):
                shown = road.locator(f".{name}").evaluate_all("l => l.map(e => +e.dataset.value)")
                assert shown[::-1] == pytest.approx(getattr(snapshot, name), rel=1e-3, abs=0)
        assert page.inner_text("#roads output") == f"step {snapshot.step}"

    check((0, 2), seed=0, moment=2)  # it opens on the collapse
    assert [road.locator(".normed").count() for road in page.locator(".road").all()] == [0, 2]
    page.get_by_role("radio", name="no warmup").press("ArrowRight")
    page.get_by_role("combobox", name="seed").select_option("seed 2")
    check((1, 3), seed=2, moment=2)
    page.get_by_role("slider").press("ArrowLeft")
    check((1, 3), seed=2, moment=1)
    page.get_by_role("button", name="Play").press("Space")
    page.wait_for_function("() => document.querySelector('#roads output').value === 'step 800'")
    check((1, 3), seed=2, moment=2)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_can_be_read_in_both_themes(page, scheme):
    page.emulate_media(color_scheme=scheme)
    is_white = (
        page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    )
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5 and is_white == (scheme == "light")


def test_charts_drawn_for_a_wide_screen_fit_on_paper_with_their_keys(page):
    page.emulate_media(media="print", color_scheme="dark")
    page.evaluate("document.querySelector('main').style.width = '680px'")  # nothing is redrawn
    widths = page.locator(".chart svg").evaluate_all("l => l.map(e => e.clientWidth)")
    assert max(widths) <= 680 and page.evaluate(CUT_OFF) == []
    assert page.locator("#loss .legend").is_visible() and page.evaluate(LOWEST_CONTRAST) >= 4.5
    assert (
        page.locator(".ramp i").first.evaluate("e => getComputedStyle(e).printColorAdjust")
        == "exact"
    )
    page.evaluate("document.querySelector('main').style.width = ''")


def test_a_large_studys_heatmaps_show_every_level_and_its_colours_keep_their_meaning():
    vary = {
        "model.placement": ["pre", "post"],
        "train.lr": [1, 2, 3, 4, 5, 6],
        "train.warmup": [0, 9],
    }
    cells = made_up_cells(vary, lambda *_: 60, seeds=1)
    titles = [panel["title"] for panel in depth_figures(cells)[0].panels]
    assert len(titles) == 18 and sum("no warmup" in title for title in titles) == 9
    assert {line.colour for line in schedule_figure(cells).lines}.isdisjoint(PALETTE)


@pytest.mark.parametrize("kind", ["rates", "why"])
def test_the_other_pages_fit_a_phone_and_export_their_figures(visit, kind):
    if kind == "rates":
        study, runs = made_up_study(
            TWO_BY_TWO | RATES, lambda p, w, _, s: the_usual_result(p, w, s)
        )
    else:
        study, runs = simulated_why(
            lambda f: 50 if f["train.warmup"] or "model.qk_norm" in f else 380,
            0.01,
            random.Random(0),
        )
    published(study, runs, exports=True)
    first = {"rates": "stability", "why": "ranking"}[kind]
    assert visit(width=360).locator(".figure").first.get_attribute("id") == first
    foreseen = output_names(experiment_named(study.experiment[0]))
    assert {f"figures/{path.name}" for path in Path("out/figures").iterdir()} <= set(foreseen)
    assert Path(f"out/figures/{first}.png").stat().st_size > 10_000


def test_a_watched_runs_page_opens_with_its_finding_and_fits_a_phone(visit):
    model, optimizers = fresh(dropout=0.0)
    model.__class__ = type(HOSTILE, (type(model),), {})
    with normlab.watch(out="out", progress=False) as watcher:
        train(model, optimizers, 24)
    page = visit(width=360)
    assert watcher.result().findings[0]["message"] in page.inner_text("body")
    assert page.locator("figure").count() == 11 and page.locator("img").count() == 0
    page.locator("#signal .mark-rect path").last.hover(force=True)
    assert "signal" in page.inner_text("#tip")


def test_an_open_page_of_a_run_says_its_age_keeps_current_and_shows_a_crash(visit):
    with contextlib.suppress(ZeroDivisionError), normlab.watch(out="out", progress=False):
        train(*fresh(2e-3, depth=2, dropout=0.0), 12)
        while not Path("out/report.html").exists():
            time.sleep(0.1)
        page = visit()
        assert "It is running. Its last news came" in page.inner_text("#age")
        assert page.locator(".finding.alarming").count() == 0
        scale = page.locator("#signal .ramp span").all_inner_texts()
        page.clock.install()
        page.clock.set_system_time(time.time() + 3600)
        page.reload()
        expect(page.locator("#age")).to_contain_text("No news since 1 hour ago")
        raise ZeroDivisionError
    page.clock.fast_forward(16_000)
    expect(page.locator(".finding.alarming")).to_contain_text("Crashed with ZeroDivisionError")
    assert (scale[0], scale[-1]) == ("1e-12", "1")


def test_text_from_the_user_stays_text_everywhere(visit):
    study, runs = made_up_study({"data.source": [HOSTILE, "plain"]}, lambda *_: 50, seeds=1)
    study = study.model_copy(update={"title": HOSTILE, "notes": [HOSTILE], "command": [HOSTILE]})
    runs = {name: run.model_copy(update={"sample": HOSTILE}) for name, run in runs.items()}
    published(study, runs, exports=True)
    page, shown = visit(), HOSTILE.replace("\x1b", "\ufffd")
    assert page.inner_text("h1") == page.inner_text(".notes") == shown
    assert page.locator(".sample").first.text_content() == f"Once{shown}"
    assert page.locator("img").count() == 0
    for figure in Path("out/figures").glob("*.svg"):
        assert not [node for node in ElementTree.parse(figure).iter() if node.tag.endswith("img")]
    rows = list(csv.reader(io.StringIO(Path("out/results.csv").read_text("utf-8"))))
    assert [row[0] for row in rows] == ["data.source", f"'{shown}", "plain"]


def test_an_inspected_model_gets_the_same_diagram_and_charts(visit, cli):
    assert cli("inspect", f"{ROOT}/examples/encoder.py:stock", "--out", "out")[0] == 0
    page = visit(width=360)
    assert "missing-final-norm" in page.inner_text(".alert")
    assert "x + MLP(LayerNorm(x))" in page.locator("#placements svg").text_content()
    assert page.locator(".chart").count() == 3
    assert Path("out/figures/branch-to-skip.png").exists()


@pytest.mark.parametrize("damage", [lambda path: path.write_text("{"), lambda path: None])
def test_the_cached_chart_script_is_used_only_if_it_is_whole(monkeypatch, damage):
    monkeypatch.setenv("NORMLAB_CACHE", "cache")
    monkeypatch.setattr("vl_convert.javascript_bundle", lambda _: "first")
    uncached = report_page.vega_script.__wrapped__
    assert uncached() == "first"
    damage(path := next(Path("cache").iterdir()))
    expected = "second" if path.read_text() == "{" else "first"
    monkeypatch.setattr("vl_convert.javascript_bundle", lambda _: "second")
    assert uncached() == expected
