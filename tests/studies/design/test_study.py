import math
import tomllib
from pathlib import Path

import pytest
from helpers import TINY_STUDY, saved, write_tiny_study
from hypothesis import given
from hypothesis import strategies as st

import normlab
from normlab import InputError
from normlab.core.spec import KEYS
from normlab.studies.design.files import (
    bundled_studies,
    load_study,
    parse_assignment,
    study_from_table,
    to_toml,
)
from normlab.studies.design.grid import Study
from normlab.studies.why.plan import candidates_for, on_value, step_key
from normlab.train.settings import idle_keys

LEVELS = {
    "model.placement": st.sampled_from(["pre", "post", "keel"]),
    "model.depth": st.integers(1, 9),
    "model.qk_norm": st.booleans(),
    "train.lr": st.floats(1e-6, 1),
    "train.warmup": st.integers(0, 800),
}
GRIDS = st.fixed_dictionaries(
    {}, optional={k: st.lists(v, min_size=1, max_size=3, unique=True) for k, v in LEVELS.items()}
)


@given(GRIDS)
def test_a_study_expands_into_every_combination_once(vary):
    cells = Study("any").changed(vary).cells()
    assert len({cell.spec for cell in cells}) == len(cells) == math.prod(map(len, vary.values()))
    for cell in cells:
        assert cell.factors == {key: cell.spec.flat()[key] for key in vary}


@given(GRIDS, st.text(), st.lists(st.integers(0, 99), min_size=1, unique=True))
def test_a_study_survives_being_written_and_read(vary, title, seeds):
    changes = {"title": title, "seeds": seeds, "why.candidates": [{"model": {"qk_norm": True}}]}
    study = Study("any").changed(vary | changes)
    assert study_from_table("any", tomllib.loads(to_toml(study))) == study


def test_one_value_fixes_a_varied_key_and_a_list_varies_a_fixed_one():
    study = load_study("warmup").changed({"train.warmup": "10%", "train.steps": [50, 205]})
    assert list(study.vary) == ["model.placement", "train.steps"]
    assert [cell.spec.train.warmup for cell in study.cells()] == [5, 21, 5, 21]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("train.lr=1e-3", 0.001),
        ("train.lr = '1e-3'", 0.001),
        ("train.steps=1e3", 1000),
        ("model.placement=branch-post", "branch-post"),
        ("model.placement=[pre, post]", ["pre", "post"]),
        ("train.warmup=[0, 10%]", [0, "10%"]),
        ("model.qk_norm=True", True),
        ("model.preset=2017", "2017"),
        ("data.source=2024-01-02", "2024-01-02"),
        ("data.source=a=b.txt", "a=b.txt"),
    ],
)
def test_set_takes_toml_or_bare_words(text, value):
    key, parsed = parse_assignment(text)
    study = Study("any").changed({key: parsed})
    assert (study.fixed | study.vary) == {key: value}


@pytest.mark.parametrize(
    "content",
    [
        TINY_STUDY.encode("utf-8-sig"),
        TINY_STUDY.replace("\n", "\r\n").encode("utf-16"),
        TINY_STUDY.replace("\n", "\r"),
        ("# café\n" + TINY_STUDY).encode("cp1252"),
        TINY_STUDY.replace("steps = 12", 'steps = "12"').replace("seeds = 1", 'seeds = "1"'),
        TINY_STUDY.replace("train.warmup", '"train.warmup"'),
    ],
)
def test_a_study_file_as_people_save_it(content):
    expected = load_study(write_tiny_study())
    assert load_study(saved(content, "tiny.toml")) == expected


def test_paths_in_a_study_file_start_from_its_folder():
    Path("project").mkdir()
    assert load_study(write_tiny_study(Path("project"))).fixed["data.source"] == "project/text.txt"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seeds = 1\n[model]\nplacement = post\n", "line 3.*straight double quotes"),
        ('seeds = 1\ntitle = "open', "line 2"),
        ("[train]\nwarmpu = 5", "train.warmpu. Did you mean train.warmup"),
        ("[model]\nlr = 5", "Did you mean train.lr"),
        ("[train]\nseeds = 5", "above the first"),
        ("[train]\nlr = [1, 2]", r"under \[vary\]"),
        ("[vary]\ntrain.lr = 1", "needs a list"),
        ("[vary]\ntrain.lr = []", "0 levels"),
        ('[vary]\ntrain.lr = [0.001, "1e-3"]', "twice"),
        ("vary = 3", "vary must be a table"),
        ("[train]\nlr = nan", "train.lr cannot be nan"),
        ('[train]\nlr = "0,001"', "Decimals take a point"),
        ("[train]\nsteps = true", "whole number"),
        ("[train]\nsteps = 2.5", "whole number"),
        ("[train]\nwarmup = -1", "greater than or equal to 0"),
        ('[train]\nschedule = "cosin"', "Did you mean cosine"),
        ('[model]\nplacement = "prenorm"', "model.placement cannot be 'prenorm'.*pre"),
        ('[data]\nencoding = "klingon"', "data.encoding cannot be"),
        ("seeds = 0", "seeds cannot be 0"),
        ("[model]\ndepth = 1000000", "less than or equal to 2048"),
        ("[why]\ncandidates = [1]", "Give a list of changes"),
        ("#" * 1_000_001, "the limit for a study file is 1,000,000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_study_file_is_refused_with_its_name_and_the_remedy(content, message):
    with pytest.raises(InputError, match=f"(?s)bad.toml.*{message}"):
        load_study(saved(content, "bad.toml"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.steps": 99}, "cell model.placement = pre, train.warmup = 200: .* longer than"),
        ({"train.warmup": "101%"}, "longer than"),
        ({"model.heads": 5}, "does not divide"),
        ({"model.heads": 64, "model.positions": "rotary"}, "even head size"),
        ({"model.depth": list(range(1, 100)), "train.batch": list(range(1, 100))}, "39,204 cells"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        load_study("warmup").changed(changes).cells()


def idle_notes(study):
    return study.idle_notes([idle_keys(cell.spec) for cell in study.cells()])


def test_a_key_that_does_nothing_is_pointed_out():
    study = Study("any").changed({"train.beta2": 0.99, "train.optimizer": "sgd"})
    assert idle_notes(study) == ["train.beta2 has no effect here: sgd has no second moment."]
    study = study.changed({"train.optimizer": ["sgd", "adamw"]})
    assert idle_notes(study) == []


def test_a_key_that_is_both_set_and_varied_is_pointed_out():
    study = load_study(saved("train.warmup = 5\n[vary]\ntrain.warmup = [0, 9]", "warmup"))
    assert idle_notes(study) == ["train.warmup is set, but [vary] overrides it."]


def test_a_preset_fills_in_only_what_the_study_leaves_out():
    [cell] = Study("any").changed({"model.norm": "dyt", "model.preset": "llama"}).cells()
    assert (cell.spec.model.norm, cell.spec.model.positions) == ("dyt", "rotary")


@pytest.mark.parametrize("name", bundled_studies())
def test_bundled_studies_are_valid_and_have_no_idle_key(name):
    study = load_study(name)
    assert idle_notes(study) == []


def test_a_new_study_is_the_default_one_with_every_key_and_overwrites_nothing():
    text = normlab.new("mine.toml").read_text()
    assert load_study("mine.toml").cells() == load_study("warmup").cells()
    assert all(f"{key.partition('.')[2]} = " in text for key in KEYS)
    uncommented = "\n".join(
        line[2:] if line.startswith("# ") and " = " in line else line for line in text.splitlines()
    )
    assert load_study(saved(uncommented, "all.toml")).cells() == load_study("warmup").cells()
    with pytest.raises(InputError, match="already exists"):
        normlab.new("all.toml")


def test_why_takes_the_strongest_level_of_its_step():
    study = load_study("warmup").changed({"train.warmup": [0, "50%", 100]})
    assert on_value(study, "train.warmup") == "50%"
    assert on_value(study, step_key("clip")) == 1
    with pytest.raises(InputError, match=r"does not use train\.weight_decay"):
        on_value(study, "train.weight_decay")
    with pytest.raises(InputError, match="has no off value"):
        step_key("train.lr")


def test_default_candidates_leave_out_what_the_recipe_has_and_the_step_itself():
    study = load_study("warmup")
    for_post = candidates_for(study, {"model.placement": "post"}, "train.warmup", 100)
    assert {"model.placement": "pre"} in for_post
    assert {"train.z_loss": 1e-4} in for_post
    for_pre = candidates_for(study, {"model.placement": "pre"}, "model.qk_norm", True)
    assert {"model.placement": "pre"} not in for_pre
    assert not any("model.qk_norm" in change for change in for_pre)
    with pytest.raises(InputError, match="changes the data"):
        candidates_for(
            study.changed({"why.candidates": [{"data.vocab": 300}]}), {}, "train.clip", 1
        )
