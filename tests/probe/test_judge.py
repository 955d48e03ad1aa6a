"""The rules, on made-up numbers."""

import itertools
import random
import subprocess
import sys

import pytest

from normlab.core.readings import MOST_READINGS, Reading, Step, WatchRecord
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
        judge.add_reading(reading(step, head(step), loss=loss(step), rate=rate(step), **fields))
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


def test_a_signal_that_comes_back_ends_the_collapse():
    found = statuses(lambda n: 1e-12 if 0 < n < 64 else 0.5)
    assert found[48] == "collapsed" != found[64]


@pytest.mark.parametrize(("at_first", "status"), [(0.5, "collapsed"), (1e-16, "plateau")])
def test_a_stack_can_lose_only_an_input_that_it_once_read(at_first, status):
    judge = Judge([2, 4])
    for step in reading_steps(8):
        judge.add_reading(reading(step, 0.5, [1e-16 if step else at_first] * 2 + [0.5] * 2))
    assert judge.status == status


def test_a_million_steps_keep_few_readings_that_cover_the_whole_run():
    record = WatchRecord(name="")
    for step in reading_steps(1_000_000):
        record.add(reading(step))
    steps = [each.step for each in record.readings]
    assert len(steps) == MOST_READINGS and steps[:4] == [0, 2, 4, 6] and steps[-1] > 999_800
    assert max(b - a for a, b in itertools.pairwise(steps)) < 25_000


def judged(last, **courses):
    """Each field of a step is a function of its number. By default the run learns."""
    sound = {
        "loss": lambda n: 2 + 4 * 0.97**n,
        "rate": lambda _: 1e-3,
        "gain": lambda _: 2.0,
        "fit": lambda _: 2.0,
        "gradient": lambda _: [1.0, 1.0, 1.0],
        "gradient_norm": lambda _: 2.0,
        "weight_norm": lambda n: 1 + 1e-4 * n,
    }
    judge, seen = Judge([3]), {}
    for n in range(1, last + 1):
        judge.add(Step(step=n, **{name: of(n) for name, of in (sound | courses).items()}))
        seen[n] = judge.status
    return judge, seen


def test_learning_needs_a_gain_beyond_chance_and_weights_that_move():
    draw = random.Random(0)
    assert [judged(40)[1][n] for n in (31, 32)] == ["plateau", "learning"]
    assert "learning" not in judged(250, gain=lambda _: draw.gauss(0, 3))[1].values()
    assert "learning" not in judged(100, weight_norm=lambda _: 1.0)[1].values()
    assert judged(100, gain=lambda _: None)[0].status == "unknown"


@pytest.mark.parametrize(("steep_steps", "expected"), [(2, []), (3, [12])])
def test_a_steep_gradient_must_last_three_steps(steep_steps, expected):
    def gradient(n):
        return [None, 1e-4 if 10 <= n < 10 + steep_steps else 1.0, 1.0]

    judge, seen = judged(100, gradient=gradient, gain=lambda n: 2.0 * (n > 50))
    assert [finding.step for finding in judge.findings] == expected and seen[100] == "learning"


def test_a_loss_that_creeps_back_to_its_start_has_regressed():
    def loss(n):
        return 2 + 4 * 0.97**n + max(0, n - 300) / 100

    judge, seen = judged(700, loss=loss, fit=loss, gain=lambda n: 6 - loss(n))
    assert [finding.code for finding in judge.findings] == ["loss-regressed"]
    assert (seen[300], seen[560], seen[700]) == ("learning", "failing", "failing")


def test_a_loss_that_grows_with_its_targets_has_not():
    def loss(n):
        return 2 + 4 * 0.97**n + max(0, n - 300) / 100

    assert judged(900, loss=loss, fit=loss, gain=loss)[0].findings == []


def test_the_findings_of_a_run_that_keeps_failing_are_bounded():
    judge, _ = judged(2000, carries_gradient=lambda n: n % 20 < 10)
    assert len(judge.findings) < 10 and judge.findings[-1].step > 1980


def test_it_needs_no_torch():
    code = "import sys, normlab.probe.judging.trial; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0


@pytest.mark.parametrize(("level", "expected"), [(2.9, []), (5.5, ["loss-spike"]), (500, [])])
def test_without_a_gain_only_a_leap_most_of_the_way_back_is_a_fault(level, expected):
    judge, _ = judged(
        300, gain=lambda _: None, loss=lambda n: level if n >= 200 else 2 + 4 * 0.97**n
    )
    assert [finding.code for finding in judge.findings] == expected
