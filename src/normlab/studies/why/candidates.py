"""The step that `why` removes, and the changes that it tries in the step's place."""

from collections.abc import Collection, Iterator

from normlab.core.errors import InputError
from normlab.core.records import Value
from normlab.core.spec import ARGS, BUILT_IN_KEYS, KEYS, ModelSpec, RunSpec
from normlab.studies.design.grid import Study
from normlab.train.settings import check_key, resolve

Change = dict[str, Value]

PRE_NORM: Change = {"model.placement": "pre"}
# z-loss cures a failure late in training, so it should do nothing for an early one.
CONTROL: Change = {"train.z_loss": 1e-4}

OFF_VALUES: dict[str, Value] = {
    "train.warmup": 0,
    "train.clip": 0.0,
    "train.weight_decay": 0.0,
    "train.z_loss": 0.0,
    "train.beta1": 0.0,
    "train.schedule": "constant",
    "model.dropout": 0.0,
    "model.final_norm": False,
    **{key: False for key, field in KEYS.items() if isinstance(field.default, bool)},
}
# None of these is a step of a recipe.
del OFF_VALUES["model.stand_in"], OFF_VALUES["model.pretrained"], OFF_VALUES["train.compile"]


def off_value(step: str, on: Value | None = None) -> Value:
    if step.startswith(ARGS):
        return 0 if type(on) is int else 0.0 if type(on) is float else False
    return OFF_VALUES[step]


def step_key(name: str) -> str:
    """The key for a step named as "train.clip" or just as "clip"."""
    key = next((key for key in KEYS if key.partition(".")[2] == name), name)
    check_key(key)
    if key not in OFF_VALUES and not key.startswith(ARGS):
        raise InputError(
            f"--step {key}: this key has no off value. Choose from: {', '.join(OFF_VALUES)}."
        )
    return key


def on_value(study: Study, step: str) -> Value:
    """The step as the recipe has it; its strongest level if the study varies it."""
    first = {key: levels[0] for key, levels in study.vary.items()}

    def resolved(level: Value) -> Value:
        value: Value = study.cell(first | {step: level}).spec.flat().get(step, False)
        return value

    if study.has_target and step in BUILT_IN_KEYS:
        raise InputError(f"--step {step} is a key of normlab's own model. Name {ARGS}NAME.")
    written = study.fixed.get(step, study.cell(first).spec.flat().get(step, False))
    used = [v for v in study.vary.get(step, [written]) if resolved(v) != off_value(step)]
    if step.startswith(ARGS) and any(isinstance(level, str) for level in used):
        raise InputError(f"--step {step}: a word has no off value. Name a switch or a number.")
    if not used:
        raise InputError(
            f"The study does not use {step}, so there is nothing to remove. Turn it on with "
            f"--set {step}=VALUE, or name another --step."
        )
    return max(used, key=lambda level: 0 if isinstance(v := resolved(level), str) else v)


def candidates_for(
    study: Study, recipe: Change, step: str, on: Value, idle: Collection[str] = ()
) -> list[Change]:
    """The study's own candidates, or the default ones, less any that would change nothing.

    `idle` are the keys that a user's task ignores.
    """
    values = study.fixed | recipe | {step: on}
    original = resolve(values)
    kept, seen = [], [original]
    for change in study.candidates or _defaults(original):
        if study.candidates:
            _check_own(change, step)
        try:
            changed = resolve(values | change)
        except InputError as error:
            raise InputError(f"In the candidate {change}: {error}") from None
        if step not in change and changed not in seen and not all(key in idle for key in change):
            kept.append(change)
            seen.append(changed)
    if not kept:
        raise InputError("None of why.candidates would change the recipe. List others.")
    return kept


def _check_own(change: Change, step: str) -> None:
    if step in change:
        raise InputError(f"The candidate {change} sets {step}, the step itself. Leave it out.")
    if any(key.startswith("data.") for key in change):
        raise InputError(
            f"The candidate {change} changes the data, so its perplexity could not be compared "
            "with the recipe's. Change model and train keys only."
        )


def _defaults(spec: RunSpec) -> Iterator[Change]:
    model, train = spec.model, spec.train
    if model.target:
        for name, value in model.args.items():
            if isinstance(value, bool):
                yield {ARGS + name: not value}
    else:
        yield from _model_changes(model)
    yield {"train.lr": float(f"{train.lr / 2:.6g}")}
    yield {"train.optimizer": "radam"}
    if not train.warmup:
        yield {"train.warmup": "10%"}
    yield CONTROL


def _model_changes(model: ModelSpec) -> Iterator[Change]:
    yield PRE_NORM
    for placement in ("sandwich", "branch-post", "keel", "rezero"):
        yield {"model.placement": placement}
    # DeepNorm is a rule and an init: try them together, and each alone.
    own_init = "normal" if model.init == "auto" else model.init
    yield {"model.placement": "deepnorm", "model.init": "deepnorm"}
    yield {"model.placement": "deepnorm", "model.init": own_init}
    yield {"model.init": "deepnorm"}
    yield {"model.init": "gpt2"}
    yield {"model.qk_norm": True}
    yield {"model.output_bias": True}
    yield {"model.scale_embeddings": not model.scale_embeddings}
    yield {"model.depth": max(1, model.depth // 3)}
