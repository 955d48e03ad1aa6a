"""The search for each recipe's best rate, and the range test, on made-up runs."""

import math

import pytest
from helpers import MadeUpDriver, made_up_study

from normlab.core.records import CurvePoint
from normlab.reporting.cells import gather
from normlab.studies.design.grid import Study
from normlab.studies.grid.plan import Grid, grid_report

BEST = {"pre": 0.064, "post": 0.001, "keel": 0.008}
FLOOR = {"pre": 50, "post": 40, "keel": 50}
CEILING = {"pre": 0.3, "post": 0.0007, "keel": 0.01}  # without warmup


def bowl(factors, seed):
    name, rate = factors["model.placement"], factors["train.lr"]
    luck = (seed - 1) * (3 if name == "keel" else 0.1)
    return FLOOR[name] + 5 * math.log(rate / BEST[name]) ** 2 + luck


def searched(perplexity_of, **changes):
    grid = {"model.placement": list(BEST), "train.lr": [0.004, 0.008], "train.warmup": 100}
    study = Study("map").changed(grid | {"search.best_rate": True} | changes)
    driver = MadeUpDriver(Grid(study), perplexity_of)
    return grid_report(driver.study, gather(driver.study, driver.runs), [])


def by_placement(entries, field):
    return {each["factors"]["model.placement"]: each[field] for each in entries}


def test_rates_are_added_until_each_best_is_inside_and_only_it_gets_every_seed():
    result, figures = searched(bowl)
    assert by_placement(result.rate_sweeps, "best_rate") == BEST
    assert not any(sweep["best_rate_on_edge"] for sweep in result.rate_sweeps)
    later = [run for run in result.runs if run["seed"]]
    assert len(later) == 6 and all(
        run["factors"]["train.lr"] == BEST[run["factors"]["model.placement"]] for run in later
    )
    assert len(result.runs) - len(later) == 6 + 5 + 5  # keel's seeds differ more than its rates
    assert "At the best rate, post-norm reaches perplexity 40.0 at 0.001" in result.finding
    assert "clearly better: post-norm; too close to call with these seeds: keel" in result.finding
    assert "further out" not in result.finding
    assert [figure.name for figure in figures[:2]] == ["best", "stability"]


def test_a_dip_that_is_smaller_than_the_seeds_spread_does_not_end_the_search():
    curve = {0.002: 150, 0.004: 95, 0.008: 100, 0.016: 97, 0.032: 85, 0.064: 76, 0.128: 120}

    def perplexity_of(factors, seed):
        return curve[factors["train.lr"]] + seed * (12 if factors["train.lr"] < 0.01 else 1)

    result, _ = searched(perplexity_of, **{"model.placement": ["pre"]})
    assert [sweep["best_rate"] for sweep in result.rate_sweeps] == [0.064]
    assert "further out" not in result.finding


def test_a_rate_at_which_a_later_seed_fails_gives_way_to_the_next_best():
    def unlucky(factors, seed):
        return (
            390
            if seed == 2 and factors["train.lr"] == 0.001
            else bowl(factors, seed) + 100 * factors["train.lr"]
        )

    result, _ = searched(unlucky)
    assert by_placement(result.rate_sweeps, "best_rate")["post"] == 0.0005
    assert not by_placement(result.rate_sweeps, "best_rate_on_edge")["post"]


@pytest.mark.parametrize(
    ("perplexity_of", "said"),
    [
        (lambda factors, seed: 390, "No rate that was tried trained"),
        (lambda factors, seed: 100 - math.log(factors["train.lr"]), "on the edge of the grid"),
        (lambda factors, seed: 50 + 9 * seed + (factors["train.lr"] != 0.004), "lie further out"),
    ],
)
def test_a_search_that_finds_no_best_ends_and_says_so(perplexity_of, said):
    result, _ = searched(perplexity_of)
    assert said in result.finding
    assert len(result.cells) == 3 * (2 + 6)


def test_the_highest_rate_without_warmup_is_bracketed_by_short_runs():
    class Looking(Grid):
        def _look(self, factors):
            cell = super()._look(factors)
            assert cell.spec.train.warmup == 0
            looked.add(id(cell.factors)), kept.append(cell)
            return cell

    def perplexity_of(factors, seed):
        is_over = factors["train.lr"] > CEILING[factors["model.placement"]]
        return 390 if id(factors) in looked and is_over else bowl(factors, seed)

    looked, kept = set(), []
    grid = {"model.placement": list(BEST), "train.lr": [0.004, 0.008], "train.warmup": 100}
    study = Study("map").changed(grid | {"search.best_rate": True, "search.highest_rate": True})
    driver = MadeUpDriver(Looking(study), perplexity_of)
    result, _ = grid_report(driver.study, gather(driver.study, driver.runs), [])
    for name, rate in by_placement(result.highest_safe_rates, "rate").items():
        assert CEILING[name] / 4 < rate <= CEILING[name] / 2
    assert result.start_runs and by_placement(result.rate_sweeps, "best_rate") == BEST


def test_each_variant_of_a_placement_is_compared_with_pre_norm():
    changes = {"model.placement": ["pre", "layerscale"], "model.placement_args.start": [0.1, 1.0]}

    def perplexity_of(factors, seed):
        penalty = 10 * factors.get("model.placement_args.start", 0.5)
        return bowl(factors | {"model.placement": "post"}, seed) + penalty

    finding = searched(perplexity_of, **changes)[0].finding
    assert "better: layerscale, start 0.1; clearly worse: layerscale, start 1." in finding


def test_a_range_test_gives_the_rate_at_which_each_run_stops_gaining():
    ramp = {"train.lr": 0.1, "train.warmup": "100%", "train.validate_every": 8}
    study, runs = made_up_study({"model.placement": ["pre", "post"], **ramp}, lambda *_: 390)
    for cell, turn in zip(study.cells, (800, 80), strict=True):
        losses = {step: 4 + abs(math.log(step / turn)) for step in range(8, 801, 8)}
        points = [CurvePoint(step=s, rate=s / 8000, loss=loss) for s, loss in losses.items()]
        for name in cell.runs.values():
            runs[name] = runs[name].model_copy(update={"validation": points})
    result, figures = grid_report(study, gather(study, runs), [])
    rates = by_placement(result.survived_rates, "rate")
    assert (rates["pre"]["value"], rates["post"]["value"]) == pytest.approx((0.096, 0.01))
    assert "ramp ends too low to tell for “pre-norm”." in result.finding
    assert "validation" in [figure.name for figure in figures]


@pytest.mark.parametrize("loss", [6.93, 5000.0, None])
def test_a_run_that_never_gains_survives_no_rate(loss):
    ramp = {"train.warmup": "100%", "train.validate_every": 400}
    study, runs = made_up_study(ramp, lambda seed: 1030)
    points = [CurvePoint(step=400, rate=0.002, loss=loss)]
    runs = {name: run.model_copy(update={"validation": points}) for name, run in runs.items()}
    result, _ = grid_report(study, gather(study, runs), [])
    assert result.survived_rates[0]["rate"] is None
    assert result.finding.startswith("A run of “the recipe” never gained")
