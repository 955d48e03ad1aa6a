import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import optimization

from normlab.core.schedule import Schedule

DECAYS = ["constant", "cosine", "linear", "inverse-sqrt"]


@pytest.mark.parametrize("decay", DECAYS)
def test_warmup_starts_above_zero_and_reaches_the_peak(decay):
    schedule = Schedule(peak=1, steps=4, warmup=4, decay=decay, floor=0.1)
    assert [schedule.rate(step) for step in range(4)] == [0.25, 0.5, 0.75, 1]


@given(st.sampled_from(DECAYS), st.integers(1, 300), st.floats(0, 1), st.floats(0, 1))
def test_rates_are_positive_and_rise_to_the_peak_then_never_rise(decay, steps, share, floor):
    warmup = int(share * steps)
    rates = [Schedule(0.5, steps, warmup, decay, floor).rate(step) for step in range(steps)]
    top = max(0, warmup - 1)
    assert all(0 < rate <= 0.5 + 1e-12 for rate in rates)
    assert rates[top] == pytest.approx(0.5)
    assert rates[: top + 1] == sorted(rates[: top + 1])
    assert all(b <= a + 1e-12 for a, b in zip(rates[top:], rates[top + 1 :], strict=False))


@pytest.mark.parametrize("decay", ["cosine", "linear"])
def test_decay_matches_transformers(decay):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = optimization.get_scheduler(decay, optimizer, 10, 100).lr_lambdas[0]
    ours = Schedule(peak=1, steps=100, warmup=10, decay=decay, floor=0)
    assert [ours.rate(s) for s in range(10, 100)] == pytest.approx(
        list(map(theirs, range(10, 100)))
    )


def test_inverse_sqrt_is_the_2017_schedule():
    ours = Schedule(peak=4000**-0.5, steps=40_000, warmup=4000, decay="inverse-sqrt", floor=0)
    for step in (1, 100, 4000, 4001, 40_000):
        assert ours.rate(step - 1) == pytest.approx(min(step**-0.5, step * 4000**-1.5))


def test_inverse_sqrt_without_warmup_decays_like_its_pair():
    without, with_warmup = (Schedule(1, 1000, w, "inverse-sqrt", 0) for w in (0, 100))
    assert without.rate(0) == 1
    assert without.rate(999) == with_warmup.rate(999) == pytest.approx(math.sqrt(0.1))
