import math
import random
from pathlib import Path

import pytest

from normlab.core.readings import ProbeRecord
from normlab.core.store.folder import Store
from normlab.studies.script.report import save_script_check
from normlab.studies.script.verdict import ScriptRecord, ScriptVerdict

RUN = 1600


def checked(own, best=3e-3, edge=2e-2, longer_edge=None, plateau=0, **options):
    """A made-up script, whose loss is a parabola in the rate's logarithm, up to a cliff."""
    usual_edge = edge

    def probe(peak, planned=200):
        rate, edge = peak or own, usual_edge if planned == 200 else longer_edge or usual_edge
        gain = (
            max(0.0, 0.8 - 0.04 * math.log(rate / best) ** 2) * (rate < edge) * (planned > plateau)
        )
        start = "collapses" if rate >= edge else "learns" if gain > 0.04 else "unclear"
        steps = 20 if start == "collapses" else planned
        seen = {"losses": [1 - gain] * steps, "gain": gain, "update": rate, "own_peak": own}
        return ProbeRecord(
            peak=peak, planned=planned, steps=steps, start=start, run_steps=RUN, **seen
        )

    record = ScriptRecord(command=[], probes=[probe(None)], **options)
    while wanted := ScriptVerdict(record).next_probe:
        record.probes.append(probe(*wanted))
    return ScriptVerdict(record)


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


def test_a_longer_probe_gets_past_an_edge_that_only_a_short_warmup_sets():
    short, longer = (checked(1e-3, best=0.1, edge=4e-3, longer_edge=e) for e in (None, 0.1))
    assert short.recommended_rate < 3e-3 < longer.recommended_rate
    assert longer.warmup >= longer.longer.planned / 2 and longer.spent <= RUN


def test_a_longer_probe_outlasts_a_plateau(no_figure_files):
    verdict = checked(3e-2, plateau=300)
    assert 1e-3 < verdict.recommended_rate < 6e-3 and verdict.spent <= RUN
    result = save_script_check(Store(Path("out")), verdict.record, print)
    assert "a longer probe at" in result.finding and result.probes[-1]["steps"] == 600
    line, dots, *_ = result.figure("rates").to_vega_lite()["concat"][0]["layer"]
    assert dots["data"]["values"][len(line["data"]["values"])]["outcome"] == "learns"
    assert checked(3e-2, plateau=RUN).recommended_rate is None
