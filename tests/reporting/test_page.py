import csv
import io
import os
import random
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import ROOT, TWO_BY_TWO, made_up_study, simulated_why, the_usual_result
from playwright.sync_api import sync_playwright
from watched import fresh, train

import normlab
from normlab.experiments.protocol import experiment_named
from normlab.experiments.publish import output_names, publish
from normlab.store.folder import Store

HOSTILE = '=1+1</script><img src="http://127.0.0.1:9/x" onerror="alert(1)">\x1b[2J & \'é\''
RATES = {"train.lr": [0.001, 0.003, 0.01]}


def published(study, runs, exports=False):
    store = Store(Path("out"))
    for run in runs.values():
        store.write_run(run)
    return publish(store, study, pytest.fail, exports)._summary


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None and not os.environ.get("CI"):
        pytest.skip("Install Chromium, or name it in CHROMIUM, to test the page.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Open the report. The test fails on any console message, dialog or request."""
    trouble, context = [], browser.new_context(offline=True)

    def visit(width=1200):
        page, address = context.new_page(), Path("out/report.html").resolve().as_uri()
        page.set_viewport_size({"width": width, "height": 900})
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda happening: trouble.append(str(happening)))
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.goto(address)
        page.wait_for_selector("body[data-drawn]", timeout=120_000)
        assert page.locator(".chart > svg").count() == page.locator(".chart").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield visit
    context.close()
    assert trouble == []


def test_the_page_opens_with_the_finding_and_every_chart_has_a_reading_and_tooltips(visit):
    summary = published(*made_up_study(TWO_BY_TWO, the_usual_result))
    page = visit()
    assert page.inner_text(".headline") == summary.finding.headline
    assert page.locator("table").first.bounding_box()["y"] < 700
    assert page.inner_text("tr.alarming").startswith("post-norm, no warmup\tcollapsed")
    assert page.locator("figure").count() == page.locator("figcaption").count() == 7
    assert page.locator("#placements svg").count() == 2
    assert page.locator(".sample").count() == 4
    for mark, text in (
        ("#likeness .mark-rect path", "mean cosine"),
        ("#loss .mark-symbol path", "post-norm"),
    ):
        page.locator(mark).last.hover(force=True)
        assert text in page.inner_text("#vg-tooltip-element")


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
    assert visit(width=360).locator("section:has(figure)").first.get_attribute("id") == first
    foreseen = output_names(experiment_named(study.experiment[0]))
    assert {f"figures/{path.name}" for path in Path("out/figures").iterdir()} <= set(foreseen)
    assert Path(f"out/figures/{first}.png").stat().st_size > 10_000


def test_a_watched_runs_page_opens_with_its_finding_and_fits_a_phone(visit):
    model, optimizers = fresh()
    model.__class__ = type(HOSTILE, (type(model),), {})
    with normlab.watch(out="out", progress=False) as watcher:
        train(model, optimizers, 24)
    page = visit(width=360)
    assert watcher.result().findings[0]["message"] in page.inner_text("body")
    assert page.locator("figure").count() == 9 and page.locator("img").count() == 0
    page.locator("#signal .mark-rect path").last.hover(force=True)
    assert "signal" in page.inner_text("#vg-tooltip-element")


def test_text_from_the_user_stays_text_everywhere(visit):
    study, runs = made_up_study({"data.source": [HOSTILE, "plain"]}, lambda *_: 50, seeds=1)
    study = study.model_copy(update={"title": HOSTILE, "notes": [HOSTILE], "command": [HOSTILE]})
    runs = {name: run.model_copy(update={"sample": HOSTILE}) for name, run in runs.items()}
    published(study, runs, exports=True)
    page, shown = visit(), HOSTILE.replace("\x1b", "\ufffd")
    assert page.inner_text("h1") == page.inner_text(".notes") == shown
    assert page.locator(".sample").first.inner_text() == f"Once{shown}"
    assert page.locator("img").count() == 0
    for figure in Path("out/figures").glob("*.svg"):
        assert not [node for node in ElementTree.parse(figure).iter() if node.tag.endswith("img")]
    rows = list(csv.reader(io.StringIO(Path("out/results.csv").read_text("utf-8"))))
    assert [row[0] for row in rows] == ["data.source", f"'{shown}", "plain"]


def test_an_inspected_model_gets_the_same_diagram_and_charts(visit, cli):
    assert cli("inspect", f"{ROOT}/examples/encoder.py:stock", "--out", "out")[0] == 0
    page = visit(width=360)
    assert "missing-final-norm" in page.inner_text(".finding")
    assert "x + MLP(LayerNorm(x))" in page.locator("#placements svg").text_content()
    assert page.locator(".chart").count() == 3
    assert Path("out/figures/branch-to-skip.png").exists()
