"""`why` and the experiment itself, on the smallest real recipe that shows the collapse."""

import json
from pathlib import Path

import pytest
from helpers import TEXT, saved, write_tiny_study

import normlab

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figure_files")]

FRAGILE = {
    "data": {"source": "text.txt", "tokenizer": "bytes"},
    "model": {"depth": 6, "width": 64, "context": 8, "scale_embeddings": True},
    "train": {"steps": 160, "batch": 16, "lr": 8e-3},
    "vary": {"model.placement": ["pre", "post"], "train.warmup": [0, 120]},
}


def test_post_norm_collapses_without_warmup_and_why_finds_the_cure():
    saved(TEXT)
    result = normlab.run(FRAGILE, seeds=1, out="out", progress=False)
    assert [run["status"] for run in result.runs] == ["trained", "trained", "collapsed", "trained"]
    assert result.finding.startswith("In this one seed, post-norm needs warmup to train; pre-")
    stored = [
        json.loads(Path(f"out/normlab-store/runs/{run['id']}.json").read_text())
        for run in result.runs
    ]
    last_block_likeness = [run["content"]["snapshots"][-1]["likeness"][-1] for run in stored]
    assert [likeness > 0.99 for likeness in last_block_likeness] == [False, False, True, False]

    candidates = [{"train.z_loss": 1e-4}, {"model.placement": "pre"}]
    why = normlab.why(
        FRAGILE, set={"why.candidates": candidates}, seeds=2, out="out", progress=False
    )
    assert (why.step, why.recipe) == ("train.warmup", {"model.placement": "post"})
    assert (why.penalty["verdict"], why.fresh_seeds) == ("present", [1000, 1001])
    pre_norm, control = why.candidates
    assert (pre_norm["change"], control["change"]) == (candidates[1], candidates[0])
    assert pre_norm["removed"] > 0.5 > 0.1 > control["removed"]
    assert control["verdict"] not in ("replaces", "reduces")
    assert normlab.report("out", progress=False).to_dict() == why.to_dict()


def test_without_a_penalty_why_says_so_suggests_a_higher_rate_and_stops(cli):
    changes = ["train.clip=1e6", "train.steps=80", "train.lr=0.01", "model.output_bias=true"]
    arguments = ["--step", "clip", "--seeds", 2, "--jobs", 1, "--json"]
    arguments += [word for change in changes for word in ("--set", change)]
    code, output, errors = cli("why", write_tiny_study(), *arguments)
    why = json.loads(output)
    assert (code, why["step"], why["candidates"]) == (0, "train.clip", [])
    assert (why["penalty"]["value"], why["penalty"]["verdict"]) == (1, "absent")
    assert "train.lr=[0.015, 0.025, 0.04]" in why["next_command"]
    assert errors.index("Cost: up to") < errors.index("Training")
