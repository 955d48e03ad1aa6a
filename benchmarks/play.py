"""How soon `normlab play` answers in a browser, and whether its lessons hold in every seed.

    python benchmarks/play.py            # on an idle machine; it needs Chromium and playwright
    python benchmarks/play.py --guide    # every lesson's runs to their ends, with no browser

Times count from the command, and the browser starts with it.
"""

import argparse
import functools
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from measuring import NORMLAB

PORT, SEEDS = 8799, range(8)
RIGHT = "The left learns, and the right has collapsed."


def timed(playwright, seed):
    began = time.monotonic()
    command = [*NORMLAB, "play", "--no-open", "--port", str(PORT)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server, ExitStack() as ending:
        ending.callback(server.terminate)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()

        def until(condition, since):
            page.wait_for_function(f"() => {condition}", polling=50, timeout=60_000)
            return time.monotonic() - since

        server.stdout.readline()
        page.goto(f"http://127.0.0.1:{PORT}/#seed={seed}")
        first = until("document.querySelector('#loss .mark-line path')", began)
        settled = until("document.querySelector('#pair').textContent", began)
        verdict, answers = page.inner_text("#pair"), []
        for key, blocks in (("ArrowLeft", 12), ("End", 24), ("Home", 1), ("ArrowRight", 2)):
            page.wait_for_timeout(300 + 130 * seed)
            pressed = time.monotonic()
            page.locator("[name=depth]").first.press(key)
            shown = "document.querySelector('.road').querySelectorAll('.block').length"
            answers.append(until(f"{shown} === {blocks}", pressed))
        browser.close()
    print(
        f"| {seed} | {first:.1f} s | {settled:.1f} s | {verdict == RIGHT} | {max(answers):.2f} s |"
    )


def follow_guide():
    from normlab.core.spec import DataSpec
    from normlab.play.live_run import LiveRun
    from normlab.play.page import GUIDE
    from normlab.play.settings import Recipe
    from normlab.train.data.corpus import StoredCorpus
    from normlab.train.data.prepare import prepare
    from normlab.train.device import prepare_device

    prepare_device("cpu")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        corpus = StoredCorpus(folder, prepare(DataSpec(), 32, folder, print, print).id).open()

        def note(news, _kind, **fields):
            news.update(fields)

        for recipe in dict.fromkeys(Recipe(**side) for each in GUIDE for side in each["sides"]):
            endings = Counter()
            for seed in SEEDS:
                run = LiveRun(recipe, seed, corpus, folder, functools.partial(note, news := {}))
                for attempt in ("alone", "rescued"):
                    while not run.is_over:
                        run.advance()
                    endings[attempt, news["status"]] += 1
                    run.rescue()
                    if run.is_over:
                        break
            print(recipe, dict(endings), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--guide", action="store_true")
    if parser.parse_args().guide:
        return follow_guide()
    from playwright.sync_api import sync_playwright

    print("| Seed | First points | Verdict | Right | Slowest answer to a control |")
    with sync_playwright() as playwright:
        for seed in SEEDS:
            timed(playwright, seed)
    return None


if __name__ == "__main__":
    main()
