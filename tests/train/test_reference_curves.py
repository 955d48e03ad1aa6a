"""Stored runs are reused by name, so neither the names nor the training may drift unnoticed.

If a change moves these curves on purpose, raise NUMERICS in version.py and record them anew.
"""

import pytest
from helpers import DATA, built_in_trial

from normlab.core.spec import KEYS, RELEASED_DEFAULTS, SECTIONS, RunSpec
from normlab.core.store.files import digest
from normlab.studies.design.grid import Cell
from normlab.studies.runner.planner import run_id
from normlab.train.settings import resolve, resolve_stored
from normlab.train.user_models.parts import BuiltInModel
from normlab.version import NUMERICS

SMALL = {"model.depth": 2, "model.width": 16, "model.context": 8, "train.steps": 30}
RECIPES = {
    "pre": {"train.warmup": 10},
    "post": {"model.placement": "post", "model.scale_embeddings": True},
    "llama": {"model.preset": "llama", "model.qk_norm": True, "train.optimizer": "radam"},
    "2017": {"model.preset": "2017", "train.schedule": "inverse-sqrt", "train.warmup": 5},
}
# By numerics version: the training loss at steps 1, 10, 20 and 30, then the validation loss.
CURVES = {
    1: {
        "pre": [5.5576, 5.202, 4.3902, 4.1895, 4.1558],
        "post": [5.5522, 4.8393, 4.1913, 4.1091, 4.0792],
        "llama": [5.5436, 5.4793, 5.2688, 5.1517, 5.138],
        "2017": [5.5367, 4.959, 4.3748, 4.095, 4.0141],
    }
}
ADDED_SINCE_B3F83BF = {}  # each key with its released default


def curve(corpus, name, kernels):
    trial = built_in_trial(SMALL | RECIPES[name] | {"train.kernels": kernels}, corpus)
    losses = [u.loss.item() for u in trial.updates() if u.step in (1, 10, 20, 30)]
    return [*losses, trial.problem.score()]


@pytest.mark.parametrize("kernels", ["fast", "plain"])
@pytest.mark.parametrize("name", RECIPES)
def test_training_follows_the_reference_curve(corpus, name, kernels):
    assert curve(corpus, name, kernels) == pytest.approx(CURVES[NUMERICS][name], abs=5e-4)


def test_a_runs_name_is_stable():
    cell = Cell({}, resolve(RECIPES["post"]))
    assert run_id(cell, 0, DATA, BuiltInModel(), {}) == "06bc3b0ac13a447c3f61"


def test_the_released_defaults_are_frozen_and_cover_every_key():
    earlier = [pair for pair in RELEASED_DEFAULTS.items() if pair[0] not in ADDED_SINCE_B3F83BF]
    assert digest(earlier).startswith("12fd9e2c479fe826")
    assert RELEASED_DEFAULTS.items() >= ADDED_SINCE_B3F83BF.items()
    assert RELEASED_DEFAULTS.keys() == KEYS.keys()


def name_of(spec):
    return run_id(Cell({}, spec), 0, DATA, BuiltInModel(), {})


@pytest.fixture
def change_defaults():
    """Gives a function after which the defaults are those of an imagined later release."""

    def rebuild():
        for model in (*SECTIONS.values(), RunSpec):
            model.model_rebuild(force=True)

    def change(defaults):
        for key, value in defaults.items():
            patch.setattr(KEYS[key], "default", value)
        rebuild()

    with pytest.MonkeyPatch.context() as patch:
        yield change
    rebuild()


def test_a_new_default_gets_new_names_and_leaves_the_released_ones(change_defaults):
    released = resolve(RECIPES["post"])
    name, own_model = name_of(released), name_of(resolve({"model.target": "a.py:b"}))
    change_defaults({"model.depth": 6})
    assert name_of(resolve({"model.target": "a.py:b"})) == own_model
    change_defaults({"train.beta2": 0.99})
    improved = resolve(RECIPES["post"])
    assert (improved.model.depth, improved.train.beta2) == (6, 0.99)
    assert name_of(improved) != name
    assert name_of(resolve(RECIPES["post"] | {"model.depth": 12, "train.beta2": 0.95})) == name
    for stored in (released.flat(), RECIPES["post"]):  # an older store lacks the later keys
        assert resolve_stored(stored) == released
