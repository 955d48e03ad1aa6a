"""The names, arguments and flags of release 0.1.0, which every later release keeps."""

import inspect
import re

import pytest

import normlab

TRAINING = (
    "data=None, set=None, seeds=None, out=None, jobs=None, device='cpu', scheduler=None, "
    "trust_remote_code=False, dry_run=False, progress=True"
)
SIGNATURES = {
    "run": f"study='warmup', *, {TRAINING}",
    "why": f"study='warmup', *, step='train.warmup', {TRAINING}",
    "check": "target, lr, *, minutes=15, needs=1.5, helps=1.05, search=True, stand_in=False, "
    + TRAINING,
    "inspect": "model, inputs=None, *, pretrained=False, trust_remote_code=False, expect=None, "
    "against=None, out=None",
    "report": "out, *, tensorboard=None, progress=True",
    "new": "file",
    "catalog": "",
    "Task": "model, batches, loss, optimizer=None, validation=None, in_nats=None",
    "Placement": "number, depth, learned",
}
TRAINING_FLAGS = "data set seeds out jobs device scheduler trust-remote-code dry-run json open"
FLAGS = {
    "run": TRAINING_FLAGS,
    "why": f"step {TRAINING_FLAGS}",
    "check": f"lr minutes needs helps no-search stand-in {TRAINING_FLAGS}",
    "inspect": "pretrained trust-remote-code expect against out json open",
    "report": "tensorboard json open",
    "list": "json",
    "new": "",
}


def test_the_public_names():
    others = {"InputError", "NormlabError", "StorageError", "Result", "__version__"}
    assert set(normlab.__all__) >= {*SIGNATURES, *others}
    assert all(getattr(normlab, name) for name in normlab.__all__)
    assert normlab.InputError.__mro__[1:3] == (normlab.NormlabError, ValueError)
    assert issubclass(normlab.StorageError, normlab.NormlabError)
    assert all(hasattr(normlab.Result, name) for name in ("to_dict", "open", "show", "report_path"))
    members = ("sublayer", "block", "final_norm", "init", "learns")
    assert all(hasattr(normlab.Placement, name) for name in members)


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_keep_their_names_order_and_defaults(name):
    then = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    now = inspect.signature(getattr(normlab, name)).parameters
    for position, (key, old) in enumerate(then.items()):
        assert (now[key].kind, now[key].default) == (old.kind, old.default)
        assert old.kind == old.KEYWORD_ONLY or list(now)[position] == key
    assert all(now[key].default is not inspect.Parameter.empty for key in now.keys() - then.keys())


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(cli, command):
    code, output, _ = cli(command, "--help")
    assert code == 0 and set(re.findall(r"--([a-z-]+)", output)) >= set(FLAGS[command].split())
