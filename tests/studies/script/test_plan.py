"""The course of a check, with a command that only pretends to train, and so starts at once."""

import sys

import pytest
from helpers import posix_only, saved

import normlab

pytestmark = [posix_only, pytest.mark.usefixtures("no_figure_files")]

# It tells of itself as a probe does, and learns best at 0.01.
PRETENDS = """
import json, math, os, time
plan = json.loads(os.environ["NORMLAB_WATCH"])["probe"]
rate = plan["peak"] or 0.01
gain = 0.8 - 0.04 * math.log(rate / 0.01) ** 2
seen = dict(peak=plan["peak"], planned=100, steps=100, run_steps=800, own_peak=0.01, gain=gain)
seen |= dict(start="learns", losses=[1 - gain] * 100, own_rates=[0.01] * 3, code=[__file__])
def tell(**more):
    with open(plan["file"] + ".new", "w") as file:
        json.dump(seen | more, file)
    os.replace(file.name, plan["file"])
tell()
{}
tell(is_over=True), time.sleep(600)
"""


def check(line=None, **options):
    if line is not None:
        saved(PRETENDS.format(line), "a.py")
    return normlab.check_command([sys.executable, "a.py"], unguarded=True, out="out", **options)


def after_each_probe(monkeypatch, act):
    def note(_, text):
        if text.startswith("["):
            act()

    monkeypatch.setattr("normlab.studies.runner.progress.Observer.note", note)


def test_a_script_that_raises_at_a_high_rate_has_failed_at_that_rate(capsys):
    result = check("assert rate < 0.05, 'it blew up'")
    starts = {probe["rate"]: probe["start"] for probe in result.probes}
    assert (starts[0.03], starts[0.09], result.verdict) == ("learns", "collapses", "settled")
    assert result.recommended_rate == pytest.approx(0.01, rel=0.1)
    assert "failure of that rate: AssertionError: it blew up" in capsys.readouterr().err
    assert "The command crashed at 9e-2 and 5.2e-2" in str(normlab.report("out"))


@pytest.mark.parametrize("condition", ["False", "rate >= 0.01"])
def test_a_crash_that_no_higher_rate_explains_is_shown(condition):
    with pytest.raises(normlab.InputError, match=r"(?s)middle of a probe.*a bug"):
        check(f"assert {condition}, 'a bug'")


def test_a_fault_is_told_without_a_search_too():
    fault = {"code": "gradients-pile-up", "message": "They pile up.", "remedy": "Zero them."}
    result = check(f"seen['findings'] = [{fault}]", search=False)
    assert result.finding.startswith("inconclusive: no rate can mend gradients-pile-up. They pile")


def test_the_report_of_an_interrupted_check_says_that_it_stopped(monkeypatch):
    after_each_probe(monkeypatch, sys.exit)
    with pytest.raises(SystemExit):
        check("")
    assert normlab.report("out").finding.startswith("inconclusive: the check stopped before")


def test_code_that_is_edited_during_a_check_is_not_mixed_with_the_old(monkeypatch, capsys):
    lines = iter(["", "seen['gain'] /= 2"])
    with monkeypatch.context() as patch:
        after_each_probe(patch, lambda: saved(PRETENDS.format(next(lines)), "a.py"))
        with pytest.raises(normlab.InputError, match="code has changed since the check began"):
            check("")
    assert check(search=False).probes[0]["gain"] == 0.4 and "anew" in capsys.readouterr().err
