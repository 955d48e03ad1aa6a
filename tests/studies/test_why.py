"""Simulated `why` studies with known effects, planned and judged by the real code."""

import math
import random
from dataclasses import replace

import pytest
from helpers import MadeUpDriver, simulated_why

from normlab.reporting.cells import gather
from normlab.studies.design.grid import Study
from normlab.studies.why.plan import Why
from normlab.studies.why.report import why_finding, why_report
from normlab.studies.why.verdict import Arms, Explanation, WhyRecord, judge_change, margin_for


def simulate(truth, noise, draw):
    study, runs = simulated_why(truth, noise, draw)
    cells = gather(study, runs)
    result = Explanation(WhyRecord(**study.why), cells)
    return WhyRecord(**study.why), result, why_finding(WhyRecord(**study.why), result, cells)


def test_with_no_true_effect_few_studies_claim_one_and_the_intervals_hold_together():
    draw, claims, misses = random.Random(0), 0, 0
    for _ in range(300):
        _, result, _ = simulate(lambda f: 50 if f["train.warmup"] else 100, noise=0.15, draw=draw)
        claims += any(c.effects.verdict in ("replaces", "reduces") for c in result.candidates)
        gaps = [c.effects.gap for c in result.confirmed]
        misses += not all(gap.low <= math.log(2) <= gap.high for gap in gaps)
    assert claims <= 0.05 * 300
    assert 3 <= misses <= 22  # 15 are expected at most; far fewer would mean useless intervals


def test_known_effects_get_their_verdicts_and_their_rank():
    def truth(factors):
        without, with_step = 380, 50
        if factors.get("model.qk_norm"):
            without, with_step = 50, 50
        elif factors.get("model.placement") == "pre":
            without, with_step = 70, 55
        elif factors.get("model.depth"):
            without, with_step = 90, 90
        return with_step if factors["train.warmup"] else without

    plan, result, finding = simulate(truth, noise=0.01, draw=random.Random(0))
    verdicts = {next(iter(c.change)): c.effects.verdict for c in result.confirmed}
    assert list(verdicts.items()) == [
        ("model.qk_norm", "replaces"),
        ("model.placement", "reduces"),
        ("model.depth", "reduces"),
        ("train.z_loss", "no-effect"),
    ]
    assert result.candidates[0].removed == pytest.approx(1, abs=0.02)
    screened = [c for c in result.candidates if c not in result.confirmed]
    assert {(c.effects.verdict, c.effects.gap.low) for c in screened} == {("inconclusive", None)}
    assert not set(plan.fresh_seeds) & {0, 1, 2}
    assert finding.headline == "In this recipe, “qk_norm” makes warmup unnecessary."
    assert not any("not tried on fresh seeds" in detail for detail in finding.details)


def test_a_change_that_screens_as_well_as_the_step_is_named_though_three_beat_it():
    def truth(factors):
        without = {"keel": 49, "rezero": 50, "sandwich": 51, "branch-post": 70}.get(
            factors.get("model.placement"), 53 if factors.get("model.qk_norm") else 380
        )
        return 50 if factors["train.warmup"] else without

    _, _, finding = simulate(truth, noise=0.001, draw=random.Random(0))
    [advice] = [detail for detail in finding.details if "why.candidates" in detail]
    assert "not tried on fresh seeds: “qk_norm”." in advice


def test_a_change_gets_no_more_runs_than_its_verdict_needs():
    def perplexity_of(factors, seed):
        without = {"pre": 72, "keel": 50, "rezero": 380 if seed % 2 else 49}.get(
            factors.get("model.placement"), 380
        )
        return (50 if factors["train.warmup"] else without) * math.exp(draw.gauss(0, 0.003))

    draw, study = random.Random(0), Study("made-up").changed({"train.warmup": 100})
    study = replace(study, candidates=[{"model.placement": p} for p in ("pre", "keel", "rezero")])
    study.candidates.append({"train.z_loss": 1e-4})
    why = Why(study.changed({"model.placement": "post"}), "train.warmup", fresh_seeds=5)
    driver = MadeUpDriver(why, perplexity_of)
    result = Explanation(WhyRecord(**driver.study.why), gather(driver.study, driver.runs))
    assert {
        c.label: (c.effects.verdict, len(c.without_step.runs), len(c.with_step.runs))
        for c in result.confirmed
    } == {
        "keel": ("replaces", 5, 5),
        "pre-norm": ("reduces", 3, 3),
        "rezero": ("inconclusive", 3, 0),
        "z_loss 0.0001": ("no-effect", 5, 0),
    }
    assert {c.without_step.record.until for c in result.confirmed} == {"collapse"}


def verdict(original, changed, noise=0.005, seeds=5):
    gauss = random.Random(0).gauss
    arms = [{s: math.log(p) + gauss(0, noise) for s in range(seeds)} for p in (*original, *changed)]
    margin = margin_for(math.log(original[0] / original[1]))
    return judge_change(Arms(*arms[:2]), Arms(*arms[2:]), margin, comparisons=5).verdict


def test_a_change_that_makes_both_arms_bad_replaces_nothing():
    assert verdict((380, 50), (380, 380)) == "harms"
    assert verdict((100, 50), (1024, 1024)) == "harms"
    assert verdict((1024, 55), (385, 385)) == "harms"


def test_a_change_that_helps_both_arms_alike_does_not_touch_the_penalty():
    assert verdict((100, 50), (50, 25)) == "no-effect"


def test_a_small_penalty_is_not_replaced_by_doing_nothing():
    assert verdict((53.5, 50), (53.5, 50), noise=0.001) == "no-effect"


def test_too_little_evidence_is_inconclusive():
    assert verdict((380, 50), (50, 50), seeds=1) == "inconclusive"
    assert verdict((100, 50), (80, 50), noise=0.3) == "inconclusive"


def test_an_unfinished_study_ranks_only_what_has_run():
    study, runs = simulated_why(lambda f: 50 if f["train.warmup"] else 380, 0.01, random.Random(0))
    cells = gather(study, {cell.runs[0]: runs[cell.runs[0]] for cell in study.cells[:2]})
    headline = why_report(study, cells, [])[0]._summary.finding.headline
    assert headline.startswith("So far (2 of ")
    assert headline.endswith("No change has been tried yet.")
