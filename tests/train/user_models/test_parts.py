"""A user's norm, optimizer and schedule, each against the built-in one that it copies."""

import pytest
from helpers import OWN_MODEL, made_up_cells, saved, write_tiny_study

import normlab
from normlab import InputError
from normlab.studies.check.report import pytorch_lines, transformers_lines

pytestmark = pytest.mark.usefixtures("no_figure_files")

PARTS = """\
import math
import torch

def norm(width):
    return torch.nn.LayerNorm(width)

def adam(model, lr):
    return torch.optim.AdamW(model.parameters(), lr, betas=(0.9, 0.95), weight_decay=0)

def cosine(step, steps):
    return 0.1 + 0.9 * math.cos(math.pi / 2 * step / steps) ** 2

def matrices_only(parameters, lr):
    return torch.optim.SGD([weight for weight in parameters if weight.ndim == 2], lr)

def nothing(*arguments):
    return None

def across_time(width):
    return torch.nn.Softmax(dim=1)
"""


SHORT = {"train.warmup": 4, "data.eval_tokens": 128}


def run(**changes):
    saved(PARTS, "parts.py")
    return normlab.run(write_tiny_study(), set=SHORT | changes, progress=False)


def test_own_parts_that_copy_the_built_in_ones_give_their_losses():
    result = run(
        **{
            "model.norm": ["layernorm", "parts.py:norm"],
            "train.optimizer": ["adamw", "parts.py:adam"],
            "train.schedule": ["cosine", "parts.py:cosine"],
        }
    )
    runs = result.frame()
    assert len(set(runs["id"])) == 8
    assert runs["loss"] == pytest.approx([runs["loss"][0]] * 8, rel=1e-4)
    assert len({each["baseline"] for each in result.runs}) == 1 and result.runs[0]["baseline"]


def test_an_edit_of_a_part_trains_again_and_an_optimizer_class_is_taken_as_it_is():
    before = run(**{"train.optimizer": ["parts.py:adam", "torch.optim:Adagrad"]}).runs
    saved(PARTS.replace("0.95", "0.5"), "parts.py")
    changes = SHORT | {"train.optimizer": "parts.py:adam"}
    [after] = normlab.run("tiny.toml", set=changes, progress=False).runs
    assert len({each["id"] for each in (*before, after)}) == 3
    assert len({each["loss"] for each in (*before, after)}) == 3


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("model.norm", "nothing", "gave NoneType"),
        ("model.norm", "across_time", "later tokens"),
        ("train.optimizer", "nothing", "optimizer parts.py:nothing"),
        ("train.schedule", "nothing", "gives None at step"),
        ("train.schedule", "math", "is a module"),
    ],
)
def test_a_part_of_the_wrong_form_is_named(key, name, message):
    with pytest.raises(InputError, match=message):
        run(**{key: f"parts.py:{name}"})


def test_weights_that_an_optimizer_omits_are_named():
    notes = run(**{"train.optimizer": "parts.py:matrices_only"}).notes
    assert any("does not hold norms.0.weight, norms.0.bias" in note for note in notes)


def test_check_takes_an_own_optimizer_and_schedule():
    write_tiny_study()
    saved(PARTS, "parts.py"), saved(OWN_MODEL, "model.py")
    changes = {"train.optimizer": "parts.py:adam", "train.schedule": "parts.py:cosine"}
    changes |= {"data.tokenizer": "bytes", "train.steps": 20}
    options = {"data": "text.txt", "set": changes, "seeds": 2, "search": False, "progress": False}
    result = normlab.check("model.py:Model", 0.03, **options)
    assert "with parts.py:adam," in result.finding and "beta2" not in result.finding


def test_the_lines_to_paste_call_an_own_schedule_and_invent_no_optimizer():
    own = {"train.optimizer": "parts.py:adam", "train.schedule": "parts.py:cosine"}
    [cell] = made_up_cells(own, lambda seed: 50)
    assert "return cosine(step - warmup, steps - warmup)" in pytorch_lines(cell)
    assert "AdamW" not in pytorch_lines(cell)
    assert "no schedule like this one" in transformers_lines(cell)
