"""The rules, on made-up readings."""

import itertools

import pytest
from normlab.live.sampling import thin

from normlab.core.readings import MOST_READINGS, Reading
from normlab.probe.judging.judge import Judge
from normlab.probe.monitor import next_reading


def reading(step, head=None, signal=(), **fields):
    return Reading(
        step=step, head=head, signal=list(signal), gradient=[], stream=[], likeness=[], **fields
    )


def reading_steps(last):
    step = 0
    while step <= last:
        yield step
        step = next_reading(step)


def statuses(head, loss=lambda _: 6.0, rate=lambda _: 1e-3, last=512, **fields):
    judge, found = Judge(), {}
    for step in reading_steps(last):
        judge.add(reading(step, head(step), loss=loss(step), rate=rate(step), **fields))
        found[step] = judge.status
    return found


def first_collapse(*arguments, **options):
    return next((n for n, s in statuses(*arguments, **options).items() if s == "collapsed"), None)


def test_a_deep_fall_must_last_two_readings():
    assert first_collapse(lambda n: 1e-12 if n >= 4 else 0.5) == 6
    assert first_collapse(lambda n: 1e-12 if n == 4 else 0.5) is None


def test_rounding_in_16_bits_does_not_hide_a_deep_fall():
    def head(step):
        return 3e-7 if step >= 4 else 0.5

    assert first_collapse(head, low_precision=True) == 6 < 100 < first_collapse(head)


def test_a_faint_signal_is_a_collapse_only_on_a_flat_loss_at_the_full_rate():
    def head(step):
        return 1e-5 if step else 0.5

    assert first_collapse(head)
    assert first_collapse(head, rate=lambda n: n * 1e-6) is None
    assert first_collapse(head, loss=lambda n: 6 * 0.998**n) is None
    assert first_collapse(lambda _: 1e-5) is None


def test_learning_needs_a_gain_made_while_the_input_is_read():
    def unigram(step):
        return 6 + 0.8**step

    assert "learning" not in statuses(lambda n: 1e-3 if 8 < n < 64 else 0.5, unigram).values()
    assert statuses(lambda _: 0.5, unigram)[32] == "learning"


def test_a_run_that_comes_back_is_learning_again():
    found = statuses(lambda n: 1e-12 if 0 < n < 64 else 0.5, lambda n: 6 if n < 100 else 5)
    assert [found[n] for n in (48, 64, 128)] == ["collapsed", "plateau", "learning"]


@pytest.mark.parametrize(("at_first", "status"), [(0.5, "collapsed"), (1e-16, "plateau")])
def test_a_stack_can_lose_only_an_input_that_it_once_read(at_first, status):
    judge = Judge([2, 4])
    for step in reading_steps(8):
        judge.add(reading(step, 0.5, [1e-16 if step else at_first] * 2 + [0.5] * 2))
    assert judge.status == status


def test_a_million_steps_keep_few_readings_that_cover_the_whole_run():
    kept = []
    for step in reading_steps(1_000_000):
        kept.append(reading(step))
        thin(kept)
    steps = [each.step for each in kept]
    assert len(steps) == MOST_READINGS and steps[:4] == [0, 2, 4, 6] and steps[-1] > 999_800
    assert max(b - a for a, b in itertools.pairwise(steps)) < 25_000


def test_a_loss_that_is_back_over_its_start_is_not_learning():
    found = statuses(lambda _: 0.5, lambda n: 1.4 if n < 8 else 0.2 if n < 100 else 27)
    assert (found[64], found[128]) == ("learning", "plateau")
