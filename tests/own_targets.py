"""Validate and train a user's model in this process, as a worker would."""

from pathlib import Path

from normlab.train.settings import resolve
from normlab.train.trial import Trial
from normlab.train.user_models.bundle import resolve_target
from normlab.train.user_models.importing import UserCode
from normlab.train.user_models.validation import validate, validated_problem

TINY = {"model.context": 8, "train.steps": 12, "train.batch": 4}


def resolved(target, changes):
    name = target if isinstance(target, str) else "<model>"
    bundle = resolve_target(name, {} if name is target else {name: target})
    return UserCode(bundle), resolve(TINY | {"model.target": name} | (changes or {}))


def validated(target, corpus, changes=None, memory=10**10):
    code, spec = resolved(target, changes)
    with code:
        return validate(code, "", spec, corpus, "cpu", memory).record


def trained(target, corpus, changes=None, stop_at=None, seed=0, notes=None):
    (code, spec), steps = resolved(target, changes), []
    with code:
        model = validate(code, "", spec, corpus, "cpu", 10**10)
        trial = Trial(validated_problem(model, code, spec, corpus, seed, "cpu"), spec.train, seed)
        return trial.run(
            "id",
            Path("saved"),
            lambda step, _: steps.append(step),
            (notes if notes is not None else []).append,
            lambda: steps[-1] == stop_at,
        )
