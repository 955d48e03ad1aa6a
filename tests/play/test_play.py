"""`normlab play` as a student has it: the real command, in a real browser."""

import contextlib
import csv
import http.client
import json
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from pages import BROKEN_WORDS, CUT_OFF, HOSTILE, LOWEST_CONTRAST, guarded, opened
from playwright.sync_api import expect

from normlab.play.live_run import LiveRun
from normlab.play.settings import Recipe

pytestmark = pytest.mark.slow
expect.set_options(timeout=90_000)
SMALL = "left.depth=1&right.depth=1"
PAUSED = f"guide=2&{SMALL}"


@contextlib.contextmanager
def playing(folder):
    command = [sys.executable, "-m", "normlab", "play", "--no-open", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r"127\.0\.0\.1:(\d+)/", process.stdout.readline())[1])
            yield SimpleNamespace(process=process, port=port, folder=folder)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with playing(tmp_path_factory.mktemp("play")) as running:
        yield running


@pytest.fixture
def visit(browser, server):
    """Gives a function that opens the page, and collects the server's news in `page.news`."""
    homes = []

    def visit(settings="", port=server.port, width=1280, **media):
        homes.append(f"http://127.0.0.1:{port}/")
        page = context.new_page()
        page.news = []
        page.on(
            "websocket",
            lambda own: own.on("framereceived", lambda text: page.news.append(json.loads(text))),
        )
        return opened(page, f"{homes[-1]}#{settings}", width, **media)

    with guarded(browser, lambda request: request.url.startswith(tuple(homes))) as context:
        yield visit


def verdict(page, side):
    return page.locator(".verdict").nth(side)


def losses(page, side):
    """Of that side's last run, by step."""
    points = [each for each in page.news if each["kind"] == "point" and each["side"] == side]
    return {each["step"]: each["loss"] for each in points if each["run"] == points[-1]["run"]}


def is_idle(server):
    def spent():
        return sum(each.cpu_times().user for each in psutil.Process(server.process.pid).children())

    before = spent()
    time.sleep(1)
    return spent() - before < 0.05


def test_the_default_pair_parts_and_a_rescue_brings_the_collapsed_run_back(visit):
    page = visit()
    expect(page.locator("#pair")).to_have_text("The left learns, and the right has collapsed.")
    expect(verdict(page, 1)).to_contain_text("no longer depends on the input")
    expect(page.locator("#map .window")).to_have_count(1)
    assert [road.locator(".normed").count() for road in page.locator(".road").all()] == [0, 16]
    assert page.locator(".sample mark").count() == 2
    page.locator("[name=depth]").first.press("Home")  # one block leaves its core to the other run
    page.get_by_label("Rescue the right run").press("Enter")
    expect(page.locator("#pair")).to_have_text("Each learns.")
    assert "right.warmup=auto" in page.url
    assert page.locator("#loss .mark-line path").count() == 3  # one is undone


def test_a_rate_dragged_too_high_is_rescued_to_where_the_run_was_learning(visit):
    page = visit("left.depth=1&right.depth=2")
    expect(verdict(page, 1).locator("strong")).to_have_text("learning")
    page.locator(".side [name=rate]").last.press("End")
    expect(page.get_by_label("Rescue the right run")).to_have_attribute("aria-disabled", "false")
    page.get_by_label("Rescue the right run").click()
    expect(verdict(page, 1)).to_contain_text("still learning, and goes on at a rate of 4e-3")
    expect(verdict(page, 1)).to_contain_text("learning step 400 of 400")
    assert "right.rate=0.004" in page.url


def test_a_rescue_finds_its_state_though_the_run_learned_only_now_and_then(corpus, monkeypatch):
    news = {}

    def made_up_verdict(_):
        return "learning" if news.get("step") in (32, 160) else "diverged", ""

    monkeypatch.setattr(LiveRun, "_verdict", made_up_verdict)
    recipe = Recipe(placement="pre", depth=1, rate=4e-3, warmup=0)
    run = LiveRun(recipe, 0, corpus, Path(), lambda _, **fields: news.update(fields))
    for _ in range(168):
        run.advance()
    run.rescue()
    assert news["step"] == 32


@pytest.mark.usefixtures("no_figure_files")
def test_a_kept_study_has_the_curves_that_were_seen_and_its_command_repeats_it(
    visit, server, monkeypatch, cli
):
    page = visit(f"{PAUSED}&seed=3")
    page.get_by_text("Use your own text").click()
    text = "".join(f"{HOSTILE} {n**3}\n" for n in range(200))
    for pasted, answer in [
        ("", "That text has 0 characters."),
        ("Too short.", "That text has 10 characters."),
        (" " * 6000, "That text is empty: it has only white space. Paste another."),
        ("🙂" * 6000, re.compile(r"Both read your 6,000 characters\. Warning.* memorizing\.$")),
        (text, f"Both read your {len(text):,} characters."),
    ]:
        page.get_by_label("Your text").fill(pasted)
        page.click("#read")
        expect(page.locator("#text-news")).to_contain_text(answer)
    for button in ("#step", "#pause", "#pause", "#step", "#pause"):  # these change no loss
        page.click(button)
    page.click("#keep")
    expect(page.get_by_role("link", name="Open its report")).to_be_visible()
    for side in (0, 1):
        expect(verdict(page, side)).to_contain_text("step 400 of 400")
    assert page.locator("img").count() == 0
    link = page.get_by_role("link", name="Open its report").get_attribute("href")
    assert (
        "Kept from normlab play" in page.request.get(f"http://127.0.0.1:{server.port}{link}").text()
    )
    monkeypatch.chdir(server.folder)
    words = shlex.split(page.inner_text("#kept pre"))
    code, _, errors = cli(*words[1:])
    assert (code, "Training" in errors) == (0, False)
    curves = [*csv.DictReader(Path(words[-1], "curves.csv").read_text().splitlines())]
    for side, placement in enumerate(("pre", "post")):
        rows = (row for row in curves if row["model.placement"] == placement and row["train_loss"])
        kept = {int(row["step"]): float(row["train_loss"]) for row in rows}
        seen = losses(page, side)
        pairs = {n: (seen[n - 1] + seen[n]) / 2 if n > 16 else seen[n] for n in kept}
        assert kept == pairs and len(kept) > 200


def test_after_quick_changes_only_the_last_counts_and_a_reload_keeps_it(visit):
    page = visit(PAUSED)
    for name in ("sandwich", "keel", "rezero", "post", "deepnorm"):
        page.locator("[name=placement]").first.select_option(name)
        page.locator("[name=depth]").first.press("ArrowRight")
    for _ in range(3):
        page.click("#step")
    expect(verdict(page, 0)).to_contain_text("step 3 of 400")
    assert page.locator(".road").first.locator(".block").count() == 12
    before, address = losses(page, 0), page.url
    page.news.clear()
    page.reload()
    expect(page.locator(".road").first.locator(".block")).to_have_count(12)
    assert page.locator("[name=placement]").first.input_value() == "deepnorm"
    page.click("#step")
    expect(verdict(page, 0)).to_contain_text("step 1 of 400")
    assert (losses(page, 0), page.url) == ({1: before[1]}, address)


def test_two_tabs_are_apart_a_third_is_refused_and_a_closed_one_stops_its_runs(visit, server):
    paused, running = visit(PAUSED), visit("left.depth=24&right.depth=24")
    expect(verdict(running, 0)).to_contain_text(re.compile(r"step [1-9]"))
    third = visit(PAUSED)
    expect(third.locator("#trouble")).to_contain_text("4 runs are open in other tabs")
    assert "step 0 of 400" in verdict(paused, 0).inner_text()
    running.close()
    third.reload()
    expect(third.locator(".road .block")).to_have_count(2)
    assert any(is_idle(server) for _ in range(8))


def test_an_address_out_of_bounds_is_refused_with_the_cause_and_ends_that_sides_run(visit, server):
    page = visit("left.placement=mix&left.depth=24&right.depth=1")
    expect(page.locator(".road .normed")).to_have_count(6 + 1)
    for setting, refusal in [
        ("depth=4000", "The depth cannot be “4000”: it should be less than or equal to 24."),
        ("rate=fast", "The rate cannot be “fast”: it should be a valid number."),
        ("placement=evil.py:<img>", "The placement cannot be “evil.py:<img>”: choose from"),
    ]:
        page.evaluate("hash => (location.hash = hash)", f"guide=2&right.depth=1&left.{setting}")
        expect(verdict(page, 0)).to_contain_text(refusal)
        expect(page.locator(".road .block")).to_have_count(1)
    assert any(is_idle(server) for _ in range(5))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_guide_can_be_followed_on_a_phone_by_keyboard(visit, scheme):
    page = visit(PAUSED, width=360, color_scheme=scheme)
    expect(page.locator(".road .block")).to_have_count(2)
    assert page.evaluate(CUT_OFF) == page.evaluate(BROKEN_WORDS) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    for key in ["Tab"] * 6 + ["Enter"] * 3:
        page.keyboard.press(key)
    assert page.inner_text("#lesson h2").startswith("5.") and "right.depth=2" in page.url
    page.get_by_label("4 blocks at 1e-3", exact=False).first.press("Enter")
    assert "right.depth=4" in page.url and "right.rate=0.001" in page.url
    assert page.evaluate("document.activeElement.ariaCurrent") == "true"


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/", {}, 200),
        ("/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),  # a link
        ("/", {"Host": "school.example"}, 403),
        ("/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}, 403),
        ("/runs", {"Origin": "http://school.example"}, 403),
        ("/runs", {"Origin": "null"}, 403),
        ("/kept/99/report.html", {}, 404),
        ("/kept/0/../../../pyproject.toml", {}, 404),
    ],
)
def test_only_its_own_page_is_answered(server, path, headers, status):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as line:
        line.request("GET", path, headers=headers)
        assert line.getresponse().status == status
    listening = psutil.Process(server.process.pid).net_connections()
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_a_port_in_use_is_named(server, cli):
    code, _, errors = cli("play", "--no-open", "--port", server.port)
    assert code == 2 and f"Cannot listen on port {server.port}" in errors


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_server_leaves_no_process_and_its_page_says_so(visit, ending):
    with playing(Path.cwd()) as own:
        page = visit(port=own.port)
        expect(verdict(page, 0)).to_contain_text(re.compile(r"step [1-9]"))
        workers = psutil.Process(own.process.pid).children(recursive=True)
        own.process.send_signal(ending)
        assert own.process.wait(30) == (0 if ending == signal.SIGINT else -ending)
    expect(page.locator("#trouble")).to_contain_text("has lost its server")
    left = psutil.wait_procs(workers, timeout=10)[1]
    assert len(workers) == 2 and all(each.status() == psutil.STATUS_ZOMBIE for each in left)
