import json

import pytest
from helpers import saved

from normlab.api.requests import Options


def settings_of(config, changes):
    """The context and beta2 of each cell of a study of a model with this config."""
    target = saved(json.dumps({"model_type": "bert"} | config), "config.json")
    study = {"model.target": str(target), "model.pretrained": True}
    options = Options(None, changes, None, None, None, "cpu", None, False)
    cells = options.for_study("run", study).study.cells()
    return [(cell.spec.model.context, cell.spec.train.beta2) for cell in cells]


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({}, 128),
        ({"max_position_embeddings": 512}, 128),
        ({"max_position_embeddings": 66}, 64),
        ({"n_positions": 16}, 16),
    ],
)
def test_a_fine_tune_reads_128_tokens_or_as_many_as_its_model_can(config, context):
    assert settings_of(config, {}) == [(context, 0.999)]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model.context": 32, "train.beta2": 0.95}, [(32, 0.95)]),
        ({"train.beta2": [0.9, 0.99]}, [(128, 0.9), (128, 0.99)]),
        ({"model.pretrained": False}, [(32, 0.95)]),
        ({"model.pretrained": [False, True]}, [(128, 0.999)] * 2),
        ({"train.optimizer": "sgd"}, [(128, 0.95)]),
    ],
)
def test_those_defaults_yield_to_the_user_and_hold_for_the_whole_study(changes, expected):
    assert settings_of({}, changes) == expected
