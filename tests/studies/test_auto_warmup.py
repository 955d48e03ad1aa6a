import json

import pytest
from helpers import made_up_study, write_tiny_study
from made_up_checks import PLATEAU, checked, two_arms

from normlab.core.errors import InputError
from normlab.reporting.cells import gather
from normlab.studies.grid.plan import grid_finding
from normlab.studies.grid.warmup import penalty_table
from normlab.train.settings import checked_value

OFFER = "--set train.warmup=auto"


def cells_with(perplexities, **chosen):
    """`chosen` has a field of the automatic runs, by seed."""
    levels = {"train.warmup": list(perplexities)}
    study, runs = made_up_study(levels, lambda level, seed: perplexities[level] * (1 + seed / 99))
    [automatic] = [cell for cell in study.cells if cell.factors["train.warmup"] == "auto"]
    for seed, name in automatic.runs.items():
        runs[name] = runs[name].model_copy(update={k: v[seed] for k, v in chosen.items()})
    return gather(study, runs)


def test_it_is_a_level_like_any_other():
    finding = grid_finding(cells_with({0: 385, "auto": 55}, warmup_steps=[80, 120, 90]))
    assert "needs warmup to train" in finding.headline
    assert "automatic warmup took 80 to 120 steps" in str(finding)


def test_it_is_compared_with_the_best_fixed_level():
    cells = cells_with({0: 385, 40: 50, 200: 60, "auto": 55}, warmup_steps=[90, 90, 90])
    [[name, ratio, _]] = penalty_table(cells, with_pairs=False).rows
    assert name.endswith("warmup 40") and float(ratio) == 1.1


def test_it_is_said_when_the_fixed_levels_fail():
    finding = grid_finding(cells_with({0: 385, 200: 386, "auto": 55}, warmup_steps=[90, 90, 90]))
    assert "Even the best fixed choice failed" in str(finding)


def test_a_fallback_and_an_unfinished_warmup_are_said():
    cells = cells_with(
        {0: 385, "auto": 55}, warmup_steps=[90, None, 70], warmup_fallback=[None, "plateau", None]
    )
    assert "70 steps to the whole run" in str(grid_finding(cells)) and "In 1 run, " in str(
        grid_finding(cells)
    )


def test_its_spelling():
    assert checked_value("train.warmup", " Auto") == "auto"
    with pytest.raises(InputError, match='"auto"'):
        checked_value("train.warmup", "automatic")


def test_check_offers_it_only_where_warmup_is_the_cure():
    assert OFFER in checked(two_arms(PLATEAU, 55)).finding
    assert OFFER in checked(two_arms(PLATEAU, 55), quick=True).finding
    assert OFFER not in checked(two_arms(55, 55)).finding
    assert OFFER not in checked(two_arms(PLATEAU, PLATEAU)).finding


def test_check_tries_it_and_gives_its_lines():
    result = checked(lambda warmup, *_: 55 if warmup else PLATEAU, changes={"train.warmup": "auto"})
    assert (result.verdict, result.warmup) == ("needs-warmup", None)
    assert "automatic warmup" in result.finding and OFFER not in result.finding
    assert "normlab.AutoWarmup(optimizer, model, decay=scheduler)" in result.paste["pytorch"]


@pytest.mark.usefixtures("no_figure_files")
def test_a_real_study_records_and_shows_what_it_chose(cli, tmp_path):
    levels = ["--set", 'train.warmup=[0, "auto"]', "--set", "train.steps=120"]
    code, output, _ = cli("run", write_tiny_study(), *levels, "--json", "--out", "out")
    fixed, automatic = json.loads(output)["runs"]
    assert (code, fixed["warmup_steps"], automatic["warmup_fallback"]) == (0, None, None)
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert f"automatic warmup took {automatic['warmup_steps']} steps" in page
    assert "An automatic warmup has a line for each seed" in page
