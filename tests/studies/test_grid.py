import math
import random

import pytest
from helpers import TWO_BY_TWO, made_up_cells, the_usual_result
from scipy import stats

from normlab.reporting.cells import estimate
from normlab.studies.grid.plan import grid_finding
from normlab.studies.grid.rates import rate_sweeps, windows
from normlab.studies.grid.warmup import interactions


def test_an_interval_is_scipys():
    values = [1.0, 1.4, 0.7, 1.2]
    for comparisons in (1, 5):
        ours = estimate(values, comparisons)
        theirs = stats.ttest_1samp(values, 0).confidence_interval(1 - 0.05 / comparisons)
        assert (ours.low, ours.high) == pytest.approx(tuple(theirs))


def test_the_usual_result():
    finding = grid_finding(made_up_cells(TWO_BY_TWO, the_usual_result))
    assert (
        finding.headline
        == "Here post-norm needs warmup to train; pre-norm trains with or without warmup."
    )
    assert finding.details[0].startswith("Warmup matters more to post-norm than to pre-norm")
    assert "post-norm collapsed in 3 of 3 seeds" in str(finding).lower()
    assert "Warmup still helps" in finding.details[1]
    assert not finding.rates_to_try


def test_the_finding_can_come_out_the_other_way():
    swap = {"pre": "post", "post": "pre"}
    finding = grid_finding(
        made_up_cells(TWO_BY_TWO, lambda p, w, s: the_usual_result(swap[p], w, s))
    )
    assert finding.headline.startswith("Here pre-norm needs warmup")
    assert finding.details[0].startswith("Warmup matters more to pre-norm than to post-norm")


def test_the_interaction_is_paired_by_seed():
    def result(placement, warmup, seed):
        return 20 * 3**seed * (1.1 + seed / 500 if (placement, warmup) == ("post", 0) else 1)

    [interaction] = interactions(made_up_cells(TWO_BY_TWO, result))
    assert interaction.verdict == "matters-more"
    assert math.exp(interaction.difference.mean) == pytest.approx(1.102, abs=1e-4)


def test_with_no_interaction_one_is_claimed_in_one_study_of_twenty():
    noise = random.Random(0).lognormvariate
    studies = (made_up_cells(TWO_BY_TWO, lambda *_: noise(4, 0.05)) for _ in range(600))
    claimed = sum(interactions(cells)[0].verdict != "cannot-tell" for cells in studies)
    assert 15 <= claimed <= 45


def test_one_seed_gives_no_interval_and_says_so():
    cells = made_up_cells(TWO_BY_TWO, the_usual_result, seeds=1)
    assert interactions(cells)[0].verdict == "cannot-tell"
    assert "One seed gives no interval" in str(grid_finding(cells))
    assert "95%" not in str(grid_finding(cells))


def test_when_both_post_norm_cells_train_higher_rates_are_suggested():
    finding = grid_finding(made_up_cells(TWO_BY_TWO, lambda p, w, s: 50 + (len(p) + w + s) % 3))
    assert finding.headline == "Here pre-norm and post-norm train with or without warmup."
    assert finding.details[0].startswith("We cannot tell")
    assert min(finding.rates_to_try) >= 4e-3 < max(finding.rates_to_try)


def test_when_both_post_norm_cells_collapse_nothing_is_claimed_and_lower_rates_are_suggested():
    cells = made_up_cells(TWO_BY_TWO, lambda p, w, s: the_usual_result(p, w * (p == "pre"), s))
    finding = grid_finding(cells)
    assert "post-norm fails with or without warmup" in finding.headline
    assert interactions(cells)[0].verdict == "cannot-tell"
    assert min(finding.rates_to_try) < 4e-3 >= max(finding.rates_to_try)


def test_a_diverged_seed_stays_in_the_mean_at_the_cap():
    [cell] = made_up_cells({}, lambda seed: [64, math.nan, 64][seed])
    assert cell.outcome == "2 of 3 trained, 1 of 3 diverged"
    assert math.exp(cell.loss.mean) == pytest.approx((64 * 1024 * 64) ** (1 / 3))
    assert "1 run diverged" in str(grid_finding([cell]))


def test_missing_runs_are_shown_and_pairs_use_the_seeds_that_all_cells_have():
    def result(placement, warmup, seed):
        return (
            None if (placement, seed) == ("post", 2) else the_usual_result(placement, warmup, seed)
        )

    cells = made_up_cells(TWO_BY_TWO, result)
    assert cells[3].outcome == "2 of 3 trained, 1 of 3 missing"
    assert interactions(cells)[0].difference.seeds == 2
    assert (
        "No run has finished" in grid_finding(made_up_cells(TWO_BY_TWO, lambda *_: None)).headline
    )


def test_any_other_key_gets_a_comparison_that_allows_for_picking_the_extremes():
    clear = grid_finding(
        made_up_cells({"model.depth": [2, 4]}, lambda depth, seed: 200 / depth + seed)
    )
    assert clear.headline.startswith("The cell “depth 4” does better than “depth 2”")
    noise = random.Random(1).lognormvariate
    noisy = [
        grid_finding(made_up_cells({"model.depth": [1, 2, 3, 4]}, lambda *_: noise(4, 0.1)))
        for _ in range(200)
    ]
    assert sum(finding.headline.startswith("The cell") for finding in noisy) <= 14


def test_the_view_across_rates():
    table = {
        ("pre", 0): [90, 70, 60],
        ("pre", 100): [80, 60, 55],
        ("post", 0): [70, 390, math.nan],
        ("post", 100): [65, 50, 390],
    }
    rates = [0.001, 0.003, 0.01]
    cells = made_up_cells(
        TWO_BY_TWO | {"train.lr": rates}, lambda p, w, r, _: table[p, w][rates.index(r)], 1
    )
    sweeps = rate_sweeps(cells)
    assert [sweep.highest_rate for sweep in sweeps] == [0.01, 0.01, 0.001, 0.003]
    assert [sweep.best_is_on_edge for sweep in sweeps] == [True, True, True, False]
    assert sweeps[2].sensitivity == pytest.approx(math.log(70 * 390 * 1030) / 3 - math.log(70))
    assert [window.rates for window in windows(cells)] == [[], [0.003]]
    finding = str(grid_finding(cells))
    assert "0.003 for post-norm" in finding
    assert (
        "post-norm reaches perplexity 50.0 at 0.003; pre-norm reaches perplexity 55.0 at 0.01"
        in finding
    )
    assert "edge of the grid" in finding


def test_an_unfinished_study_claims_and_advises_nothing_that_the_rest_could_overturn():
    def result(placement, warmup, seed):
        return None if (placement, warmup) == ("post", 0) else 50 + seed

    finding = grid_finding(made_up_cells(TWO_BY_TWO, result))
    assert finding.headline == "No finding yet: there is no result for 1 of 4 cells."
    assert not finding.rates_to_try
    first_seed = made_up_cells(TWO_BY_TWO, lambda p, w, s: None if s else the_usual_result(p, w, s))
    assert grid_finding(first_seed).headline.startswith(
        "So far (4 of 12 runs): In this one seed, post-norm needs"
    )


def test_warmup_that_hurts_is_not_said_to_help_the_other_placement():
    cells = made_up_cells(TWO_BY_TWO, lambda p, w, s: s / 9 + (60 if p == "pre" else 50 + w / 2))
    assert grid_finding(cells).details[0].startswith("Warmup hurts post-norm more than pre-norm")


def test_a_warmup_in_the_middle_counts_if_only_it_trains():
    cells = made_up_cells({"train.warmup": [0, 100, 800]}, lambda w, s: 50 + s if w == 100 else 385)
    assert "needs warmup to train" in grid_finding(cells).headline


def test_a_capped_score_is_never_passed_off_as_a_perplexity():
    assert "worse than a uniform guess" in str(grid_finding(made_up_cells({}, lambda _: 1028)))
