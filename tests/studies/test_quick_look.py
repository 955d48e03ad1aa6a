"""The quick look, its search and the advice on a present warmup, on made-up runs."""

import math
import random

import pytest
from made_up_checks import PLATEAU, SLOW, assessed, carried_out, checked, two_arms

from normlab.probe.judging.look import Glance, is_marginal, look_outcome


def look_at(*leads, signals=()):
    """How a look ends that has these leads from step 112 on, after these signals."""
    glances = [Glance(n, signal, False) for n, signal in enumerate(signals)]
    for number, lead in enumerate(leads):
        glances.append(
            Glance(112 + 16 * number, 0.5, False, "trained" if lead else "plateau", lead)
        )
        if status := look_outcome(glances, last_step=96 + 16 * len(leads)):
            return status, number, is_marginal(glances)
    raise AssertionError


def test_a_look_goes_on_until_its_lead_is_wide_and_steady():
    assert look_at(4, 5, 6, 7) == ("trained", 2, False)
    assert look_at(2, 2, 2, 2, 0, 0)[:2] == ("plateau", 5)
    assert look_at(2, 2, 2, 2) == look_at(20, 20, 5, 5) == ("trained", 3, True)


def test_a_look_that_nearly_lost_its_signal_is_marginal_unless_it_began_so_low():
    assert look_at(9, 9, 9, signals=(0.9, 1e-5))[2]
    assert not look_at(9, 9, 9, signals=(5e-5, 2e-5))[2]


def test_seeds_that_disagree_are_told_as_the_edge_and_bound_the_search():
    result = checked(lambda _, rate, seed: PLATEAU if rate >= 4e-3 and seed else 50, quick=True)
    assert result.start == "unclear" and "near its edge: 1 of 2 seeds failed" in result.finding
    assert result.highest_safe_rate < 2e-3


def edge_at(highest):
    return lambda _, rate, __: 50 if rate <= highest else PLATEAU


@pytest.mark.parametrize(
    ("seeds", "start"),
    [
        ((50, 50), "learns"),
        ((5000, PLATEAU), "collapses"),
        ((50, PLATEAU), "unclear"),
        ((5000, 50), "unclear"),
        ((50, SLOW), "unclear"),
        ((50, None), "unclear"),
    ],
)
def test_learns_needs_evidence_from_every_seed(seeds, start):
    result = checked(lambda _, __, seed: seeds[seed], quick=True, search=False)
    assert (result.start, result.verdict, result.highest_safe_rate) == (start, None, None)
    assert result.finding.startswith(f"{start}: at a rate of 0.004")


@pytest.mark.parametrize("edge", [1e-4, 1e-3, 4e-3, 0.02, 0.3])
def test_the_safe_rate_has_its_margin_under_the_edge(edge):
    assert edge / 4 < checked(edge_at(edge), quick=True).highest_safe_rate <= edge / 2


def test_a_whole_trial_that_collapses_overrules_the_looks_at_and_above_its_rate():
    result = checked(lambda warmup, _, seed: PLATEAU if (warmup, seed) == (0, 2) else 50)
    assert result.start == "collapses" and (result.highest_safe_rate or 0) < 4e-3


@pytest.mark.parametrize(
    ("enough", "present", "advice"),
    [
        (0, 5000, "shorten"),
        (40, 5000, "shorten"),
        (40, 100, "keep"),
        (math.inf, 5000, "cannot-tell"),
        (40, 0, None),
    ],
)
def test_the_advice_on_a_present_warmup(enough, present, advice):
    result = checked(lambda warmup, *_: 50 if warmup >= enough else PLATEAU, present_warmup=present)
    assert result.advice == advice


def test_a_warmup_that_failed_a_seed_does_not_suffice():
    result = checked(lambda warmup, _, seed: 50 if warmup and seed != 1 else PLATEAU, search=False)
    assert (result.verdict, result.warmup, result.paste) == ("needs-warmup", None, None)
    assert "does not suffice" in result.finding
    assert "Lengthen it to 600 steps, or lower the rate to 1.3e-3." in result.finding


def test_a_look_alone_never_advises_a_shorter_warmup():
    assert checked(two_arms(50, 50), quick=True, present_warmup=5000).advice == "cannot-tell"


def test_a_safe_verdict_says_what_its_seeds_cannot_exclude():
    # A collapse in 63% of runs spares all of three seeds once in twenty times.
    assert "strikes over 63%" in checked(two_arms(50, 50)).finding


def test_a_start_is_not_passed_off_as_a_good_end():
    assert "may still end far worse" in checked(two_arms(50, 50), quick=True).finding
    assert "may still end" not in checked(two_arms(50, 50)).finding


def test_a_loss_that_falls_to_zero_suggests_a_leak():
    assert "leaks into the input" in checked(two_arms(1.001, 1.001)).finding
    assert "leaks" not in checked(two_arms(2, 2)).finding


def test_the_interval_covers_the_gap_though_seeds_are_added_until_it_decides():
    draw, covered = random.Random(0), 0

    def truth(warmup, *_):
        return 50 * (1 if warmup else 1.05) * math.exp(draw.gauss(0, 0.03))

    for _ in range(200):
        record, cells = carried_out(truth, search=False)
        gap = assessed(record, cells).gap
        covered += not gap.above(math.log(1.05)) and not gap.below(math.log(1.05))
    assert covered >= 0.93 * 200
