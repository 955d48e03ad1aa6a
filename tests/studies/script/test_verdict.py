import math
import random

import pytest

from normlab.core.readings import ProbeRecord
from normlab.studies.script.verdict import ScriptRecord, Verdict

RUN = 1600


def checked(own, best=3e-3, edge=2e-2, **options):
    """A made-up script, whose loss is a parabola in the rate's logarithm, up to a cliff."""

    def probe(peak):
        rate = peak or own
        gain = max(0.0, 0.8 - 0.04 * math.log(rate / best) ** 2) * (rate < edge)
        start = "collapses" if rate >= edge else "learns" if gain > 0.04 else "unclear"
        steps = 20 if start == "collapses" else 200
        seen = {"losses": [1 - gain] * steps, "gain": gain, "update": rate, "own_peak": own}
        return ProbeRecord(peak=peak, planned=200, steps=steps, start=start, run_steps=RUN, **seen)

    record = ScriptRecord(command=[], probes=[probe(None)], **options)
    while rate := Verdict(record).next_rate:
        record.probes.append(probe(rate))
    return Verdict(record)


@pytest.mark.parametrize("own", [3e-5, 3e-4, 3e-3, 1e-2, 0.5])
def test_it_finds_the_best_rate_from_far_on_either_side_within_one_run(own):
    verdict = checked(own)
    assert 2e-3 < verdict.recommended_rate < 6.1e-3 and verdict.spent <= RUN


@pytest.mark.parametrize("seed", range(40))
def test_a_safe_rate_keeps_its_margin_and_no_answer_is_past_the_edge(seed):
    draw = random.Random(seed)
    own, best = 10 ** draw.uniform(-6, 0), 10 ** draw.uniform(-4, -1)
    verdict = checked(own, best, edge := best * draw.uniform(1.1, 30))
    assert verdict.spent <= RUN
    assert (verdict.recommended_rate or 0) <= (verdict.highest_safe_rate or 0) < edge / 1.4
    assert verdict.start != "learns" or own < edge / 1.4


@pytest.mark.parametrize(
    ("own", "start"), [(3e-3, "learns"), (1.6e-2, "unclear"), (0.1, "collapses")]
)
def test_without_a_search_a_script_near_the_edge_is_unclear(own, start):
    verdict = checked(own, search=False)
    assert (verdict.start, verdict.highest_safe_rate) == (start, None) and verdict.spent <= 400


def test_a_quick_check_finds_the_edge_and_recommends_nothing():
    verdict = checked(1e-2, quick=True)
    assert verdict.recommended_rate is None and verdict.highest_safe_rate > 5e-3
    assert verdict.spent < checked(1e-2).spent


def test_a_best_rate_with_no_worse_one_above_it_is_no_recommendation():
    verdict = checked(1e-12, best=1.0, edge=10.0)
    assert verdict.recommended_rate is None and verdict.spent <= RUN
