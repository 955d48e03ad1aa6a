import math
import random

import numpy as np
import pytest

from normlab.probe.ramp import FALLBACK_STEPS, Ramp, Response


def ramped(signal=lambda _: 1.0, change_at_peak=10.0, steps=5000, later_change=0.1):
    """A made-up model, whose output moves in proportion to the rate at first."""
    ramp = Ramp()
    while not ramp.is_done and len(ramp.shares) <= steps:
        change = change_at_peak * ramp.share if ramp.is_seeking else later_change
        response = Response(signal(len(ramp.shares)), change)
        ramp.advance(response if ramp.is_reading_due else Response())
    return ramp


def test_with_a_whole_signal_it_climbs_from_the_foothold_by_the_stated_formula():
    ramp = ramped()
    assert ramp.shares[:5] == [2**-10, 2**-9, 2**-8, 2**-7, 2**-6]
    assert ramp.shares[5:9] == pytest.approx([0.01 * (n / 12) ** 1.5 for n in range(13, 17)])
    assert ramp.length == 5 + math.ceil(12 * 100 ** (2 / 3)) - 13
    assert len(ramp.shares) == ramp.length + 32


def test_a_higher_peak_takes_the_same_rates_for_longer():
    low, high = ramped(change_at_peak=5), ramped(change_at_peak=20)
    assert [4 * share for share in high.shares[4:100]] == pytest.approx(low.shares[6:102])
    assert high.length > 2 * low.length


@pytest.mark.parametrize("change_at_peak", [0.01, 0.0])
def test_a_mild_peak_is_reached_in_ten_steps(change_at_peak):
    assert ramped(change_at_peak=change_at_peak).length == 10


def test_a_model_that_changes_wholly_at_any_rate_reaches_the_peak_within_500_steps():
    assert 400 < ramped(change_at_peak=1e6).length < 500


def test_a_deep_dip_lowers_the_rate_and_it_comes_back_gently():
    ramp = ramped(lambda step: 1e-8 if 20 <= step < 60 else 1.0)
    assert ramp.shares[22] < ramp.shares[18] / 5
    assert max(np.diff(np.log(ramp.shares[22:]))) < math.log(1.2) and ramp.is_done


def test_updates_that_move_the_output_far_slow_the_climb_and_never_lower_the_rate():
    usual, wide, wild = (ramped(later_change=change) for change in (0.15, 0.2, 5.0))
    assert usual.shares == ramped().shares and wild.is_done
    assert wide.length == pytest.approx(usual.length * (0.2 / 0.15) ** 3, rel=0.05)
    assert (
        wild.length == pytest.approx(8 * usual.length, rel=0.05)
        and min(np.diff(wild.shares[6:])) >= 0
    )


def test_a_dip_soon_after_the_peak_is_still_answered():
    ramp = ramped(lambda step: 1e-8 if 25 <= step < 60 else 1.0, change_at_peak=0.09)
    assert ramp.shares[20] == 1 and ramp.shares[30] < 0.5 and ramp.length > 60


@pytest.mark.parametrize(
    ("signal", "fallback"), [(math.nan, "unmeasured"), (1e-16, "unmeasured"), (1e-9, "plateau")]
)
def test_it_never_holds_the_rate_low_for_ever(signal, fallback):
    ramp = ramped(lambda _: signal)
    assert ramp.fallback == fallback and ramp.is_done and ramp.length < 2020
    assert np.diff(ramp.shares[-500:-1]) == pytest.approx(1 / FALLBACK_STEPS)


def test_one_batch_of_identical_examples_is_no_collapse():
    assert ramped(lambda step: 1e-16 if step in (19, 20) else 1.0).shares == ramped().shares
    assert ramped(lambda step: 1e-16 if 19 <= step < 23 else 1.0).shares != ramped().shares


def test_the_lines_of_an_unfinished_warmup_reach_the_peak():
    assert ", 1.0]" in ramped(steps=20).as_code()


def test_one_lost_reading_is_no_news():
    lossy = ramped(lambda step: math.nan if step > 30 and step % 3 else 0.5)
    assert lossy.shares == ramped(lambda _: 0.5).shares


@pytest.mark.parametrize("seed", range(10))
def test_any_course_ends_and_its_pasted_lines_follow_it(seed):
    draw = random.Random(seed)
    ramp = ramped(lambda _: 10 ** draw.uniform(-10, 0), 10 ** draw.uniform(-2, 3))
    assert ramp.is_done and all(0 < share <= 1 for share in ramp.shares)
    names = {}
    exec(ramp.as_code().rpartition("\n")[0].replace(", torch", ""), names)
    pasted = [names["warmup"](step) for step in range(len(ramp.shares))]
    assert pasted == pytest.approx(ramp.shares, rel=0.15) and names["warmup"](10**6) == 1
