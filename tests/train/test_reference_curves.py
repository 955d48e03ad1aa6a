"""Stored runs are reused by name, so neither the names nor the training may drift unnoticed.

If a change moves these curves on purpose, raise NUMERICS in version.py and record them anew.
"""

import pytest
from helpers import DATA, built_in_trial

from normlab.core.spec import RunSpec
from normlab.core.store.files import digest
from normlab.studies.design.grid import Cell
from normlab.studies.runner.planner import run_id
from normlab.train.settings import resolve
from normlab.train.user_models.resolved import BuiltInModel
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
FORMAT_1_KEYS = {"data": 7, "model": 24, "train": 17}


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


def test_no_default_has_changed():
    """Names leave defaults out. A key added later is appended to its section, and skipped here."""
    sections = RunSpec().model_dump()
    defaults = [list(sections[name].items())[:count] for name, count in FORMAT_1_KEYS.items()]
    assert digest(defaults).startswith("357eb3300b05c133")
