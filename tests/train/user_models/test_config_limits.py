"""Configs that cannot be used are refused quickly, and with the cause."""

import json
import subprocess
import sys

import pytest
from helpers import saved

import normlab

# A cap on memory and on the time of the CPU, so that a missing limit fails and does not hang.
CAPPED = """
import resource, sys, normlab
from normlab.train.user_models.bundle import resolve_target
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for name in sys.argv[1:]:
    try:
        resolve_target(name)
    except normlab.InputError as error:
        print(error)
"""
CONFIGS = {
    "num_hidden_layers = 1,000,000": '"num_hidden_layers": 1000000',
    "n_layer = 5,000": '"text_config": {"n_layer": 5000}',
    "depths = 9,999": '"depths": [2, 9999]',
    "nested too deeply": '"a": ' + "[" * 100_000 + "]" * 100_000,
    "32 levels": '"a": ' + "[" * 40 + "]" * 40,
    "10 MB": '"a": "' + "x" * 10**7 + '"',
}


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_each_limit_is_named():
    contents = (f'{{"model_type": "llama", {fields}}}' for fields in CONFIGS.values())
    files = [saved(content, f"{number}.json") for number, content in enumerate(contents)]
    refusals = subprocess.check_output([sys.executable, "-c", CAPPED, *files], text=True)
    for cause, refusal in zip(CONFIGS, refusals.splitlines(), strict=True):
        assert cause in refusal


def test_a_setting_is_held_to_the_same_limits():
    path = saved(json.dumps({"model_type": "llama"}), "config.json")
    with pytest.raises(normlab.InputError, match="the limit is 2,048"):
        normlab.inspect(str(path), set={"model.args.num_hidden_layers": 10**6})


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    def refuse(*_):
        raise OSError("401 Client Error.\n\nCannot access gated repo for url ...")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(normlab.InputError, match=r"is gated.*hf auth login"):
        normlab.inspect("someone/model")
