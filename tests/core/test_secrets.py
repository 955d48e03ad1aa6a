import shlex

import pytest
from hypothesis import given, strategies

from normlab.core.secrets import without_secrets


def shown(line):
    return shlex.join(without_secrets(["normlab", "watch", *shlex.split(line)])[2:])


@pytest.mark.parametrize(
    "line",
    [
        "--out runs/a --stop train.py --lr 3e-4 --epochs=3 -b 32 --fp16 --max_new_tokens 64",
        "torchrun --nproc-per-node 8 src/train.py optim.lr=0.001 +model.bias=false",
        "python -m pkg.train -- --beta2 .95 --offset -1",
        "-m pkg.train",
    ],
)
def test_the_program_the_options_names_and_numbers_are_kept(line):
    assert shown(line) == line


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("--hf-token=hf_abc --api_key sk-abc", "--hf-token=HIDDEN --api_key HIDDEN"),
        ("--db postgres://u:pw@h/db https://h/x.py?sig=abc", "--db HIDDEN HIDDEN"),
        (
            "--password 123456 --pin=1234 wandb.key=42",
            "--password HIDDEN --pin=HIDDEN wandb.key=HIDDEN",
        ),
        (
            "-pHunter2 --token -x --account 4111111111111111",
            "HIDDEN --token HIDDEN --account HIDDEN",
        ),
        ("c2VjcmV0dA== QUJD=x hunter2 --a8f3k2m9x7q1", "HIDDEN QUJD=HIDDEN HIDDEN HIDDEN"),
        ("""--config '{"key": "abc"}' -m abc other.py""", "--config HIDDEN -m HIDDEN HIDDEN"),
    ],
)
def test_any_other_value_is_hidden(typed, kept):
    assert shown(f"train.py {typed}") == f"train.py {kept}" == shown(f"train.py {kept}")


def test_a_command_inside_a_command_is_hidden():
    assert shown("bash -c 'python t.py --key abc --config base.py'") == "bash -c HIDDEN"
    assert (
        shown("env HF_TOKEN=abc sh -c 'python t.py --key abc'")
        == "env HF_TOKEN=HIDDEN HIDDEN -c HIDDEN"
    )


@given(
    strategies.text(), strategies.text(), strategies.sampled_from(["--name {}", "--name={}", "{}"])
)
def test_a_random_token_survives_in_no_spelling(before, after, spelling):
    words = spelling.format(f"{before}Zq7xK29fLm4W{after}").split(" ")
    assert "Zq7xK29fLm4W" not in str(without_secrets(["normlab", "watch", "t.py", *words]))
