import json
import math

from helpers import made_up_run

from normlab.core.records import perplexity


def test_what_json_cannot_hold_is_null():
    assert perplexity(710) is None
    run = made_up_run("id", 0, math.nan)
    assert json.loads(json.dumps(run.model_dump(), allow_nan=False))["loss"] is None
