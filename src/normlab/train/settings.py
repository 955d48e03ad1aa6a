"""Checks keys and values, and resolves them into the settings of one run."""

import difflib
import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import PurePath
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from normlab.core.errors import InputError, suggest
from normlab.core.records import TargetRecord, Value
from normlab.core.spec import (
    ARGS,
    BUILT_IN_KEYS,
    CONSTANTS,
    KEYS,
    PART_KEYS,
    PRESETS,
    RELEASED_DEFAULTS,
    SECTIONS,
    TARGET_KEYS,
    RunSpec,
    is_own,
)
from normlab.model.placements.built_in import BUILT_IN

_SHARE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*")
OPTIMIZER_SETTINGS = tuple(f"train.{k}" for k in ("beta1", "beta2", "eps", "weight_decay"))
_OF_THE_OPTIMIZER = ("train.optimizer", *OPTIMIZER_SETTINGS)
_OF_UNLABELLED_TEXT = ("data.eval_tokens", "model.task", "train.z_loss")
_OF_TEXT_TASKS = [key for key in KEYS if key.startswith("data.")]
_OF_TEXT_TASKS += ["model.context", "model.task", "train.batch", "train.z_loss"]
_USED_AT_INIT = ("train.steps", "train.batch")
_OF_TRAINING = ["model.dropout", *(k for k in KEYS if "train." in k and k not in _USED_AT_INIT)]
# What people call things, beside the keys' own names.
_OTHER_NAMES = {
    "seeds": "seeds, above the first [section]",
    "title": "title, above the first [section]",
    "candidates": "why.candidates",
    "best_rate": "search.best_rate",
    "highest_rate": "search.highest_rate",
    "eval_every": "train.validate_every",
    "eval_interval": "train.validate_every",
    "learning_rate": "train.lr",
    "batch_size": "train.batch",
    "warmup_steps": "train.warmup",
    "layers": "model.depth",
    "d_model": "model.width",
    "block_size": "model.context",
    "path": "data.source",
}


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def check_key(key: str) -> None:
    is_named = key.startswith((ARGS, CONSTANTS)) and all(map(str.isidentifier, key.split(".")))
    if key in KEYS or is_named:
        return
    if key.startswith(CONSTANTS.rstrip(".")):
        raise InputError(f"There is no key {key}. Name a constant, such as {CONSTANTS}alpha.")
    if key.startswith(ARGS.rstrip(".")):
        raise InputError(f"There is no key {key}. Name an argument, such as {ARGS}depth.")
    name = key.rpartition(".")[2]
    by_name = {known.rpartition(".")[2]: known for known in KEYS} | _OTHER_NAMES
    if near := difflib.get_close_matches(name.lower(), by_name, n=1, cutoff=0.7):
        hint = f"Did you mean {by_name[near[0]]}?"
    else:
        section = key.partition(".")[0]
        siblings = [known for known in KEYS if known.startswith(f"{section}.")]
        hint = suggest(key, siblings) if siblings else "`normlab new FILE` lists every key."
    raise InputError(f"There is no key {key}. {hint}")


def checked_value(key: str, value: Any) -> Value:
    """The value in its proper type, such as 0.001 for "1e-3"."""
    check_key(key)
    if key == "train.warmup" and isinstance(value, str) and (share := _SHARE.fullmatch(value)):
        return f"{share[1]}%"
    if key == "train.warmup" and isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if key.startswith((ARGS, CONSTANTS)):
        return _checked_argument(key, value)
    section, _, name = key.partition(".")
    try:
        checked: Value = getattr(SECTIONS[section].model_validate({name: value}), name)
    except ValidationError as error:
        raise InputError(f"{key} cannot be {value!r}. {_expected(key, value, error)}") from None
    if key == "model.placement" and checked not in BUILT_IN and not is_own(checked):
        raise InputError(
            f"{key} cannot be {value!r}. {suggest(str(checked), BUILT_IN)} "
            "Your own is written file.py:ClassName."
        )
    if key == "data.encoding" and checked:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding=str(checked))
        except (LookupError, ValueError):
            raise InputError(f"{key} cannot be {value!r}. Use one such as cp1252.") from None
    return checked


def _checked_argument(key: str, value: Any) -> Value:
    if isinstance(value, str):  # as typed in Python, or quoted in a study file
        if re.fullmatch(r"\d+\.?\d*[eE][-+]?\d+", value):
            return float(value)
        return {"True": True, "False": False}.get(value, value)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise InputError(
        f"{key} cannot be {value!r}. Give a number, a word, or true or false, and keep anything "
        "larger in the factory or the config."
    )


def choices(key: str) -> tuple[str, ...]:
    annotation = KEYS[key].annotation
    annotation = get_args(annotation)[0] if key in PART_KEYS[1:] else annotation
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def resolve(values: Mapping[str, Value]) -> RunSpec:
    """The run that checked values describe. Raises InputError if they do not go together."""
    sections: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    data, model, train = sections["data"], sections["model"], sections["train"]
    model.update(PRESETS[str(values.get("model.preset", "none"))])
    for key, value in values.items():
        section, _, name = key.partition(".")
        if key.startswith(CONSTANTS):
            model.setdefault("placement_args", {})[key.removeprefix(CONSTANTS)] = value
        elif not key.startswith(ARGS):
            sections[section][name] = value
    if target := model.get("target"):
        # These do nothing to a user's model, so no value or default of theirs may rename its runs.
        model |= {key.removeprefix("model."): RELEASED_DEFAULTS[key] for key in BUILT_IN_KEYS}
        args = {k.removeprefix(ARGS): v for k, v in sorted(values.items()) if k.startswith(ARGS)}
        model["args"] = args
        # A tokenizer trained here would mean nothing to the model's embeddings.
        if (model.get("pretrained") or data.get("label")) and data.get("tokenizer", "bpe") == "bpe":
            path = PurePath(target)
            data["tokenizer"] = str(path.parent) if path.suffix == ".json" else target
    if str(train.get("warmup")).endswith("%"):
        steps = train.get("steps", KEYS["train.steps"].default)
        train["warmup"] = math.ceil(Fraction(train["warmup"].rstrip("%")) * steps / 100)
    spec = RunSpec.model_validate(sections)
    _check_together(spec)
    return spec


def resolve_stored(settings: Mapping[str, Value]) -> RunSpec:
    """The run that a store's settings describe. A key that they lack had its released default."""
    return resolve(RELEASED_DEFAULTS | dict(settings))


def changed_settings(spec: RunSpec, section: str) -> dict[str, Any]:
    """A section's settings that differ from the released defaults. They go into a run's name."""
    return {
        name: value
        for name, value in getattr(spec, section).model_dump(exclude={"preset"}).items()
        if value != RELEASED_DEFAULTS.get(f"{section}.{name}", {})  # `args` were released empty
    }


def idle_keys(spec: RunSpec, target: TargetRecord | None = None) -> dict[str, str]:
    """The keys that do nothing in this run, each with the reason."""
    data, model, train = spec.data, spec.model, spec.train
    has_eps, decays = model.norm in ("layernorm", "rmsnorm"), train.schedule in ("cosine", "linear")
    is_task = target and target.task == "own" and not data.label
    rules: list[tuple[object, Iterable[str], str]] = [  # when, which keys, and why; the last wins
        (model.target, ["train.kernels"], "a target always runs as it is written"),
        (model.target, BUILT_IN_KEYS, f"the model is {model.target}, which takes {ARGS}NAME"),
        (not model.target, [ARGS, *TARGET_KEYS[1:]], "no model.target is set"),
        (data.tokenizer != "bpe", ["data.vocab"], "only the bpe tokenizer is trained"),
        (model.init == "torch", ["model.init_std"], "the torch init has its own scales"),
        (not has_eps, ["model.norm_eps"], f"{model.norm} does not take it"),
        (not decays, ["train.decay_to"], f"the schedule is {train.schedule}"),
        (is_own(train.optimizer), OPTIMIZER_SETTINGS, f"{train.optimizer} has its own settings"),
        (train.optimizer == "sgd", ["train.beta2", "train.eps"], "sgd has no second moment"),
        (data.label, _OF_UNLABELLED_TEXT, "the model predicts a label"),
        (is_task, _OF_TEXT_TASKS, "the task has its own batches and loss"),
        (target and target.optimizer, _OF_THE_OPTIMIZER, "the task has its own optimizer"),
        (train.steps == 0, _OF_TRAINING, "train.steps is 0"),
    ]
    return {key: reason for applies, keys, reason in rules if applies for key in keys}


def used_settings(spec: RunSpec, target: TargetRecord | None = None) -> dict[str, Value]:
    """The settings, less those that a user's model or task takes the place of."""
    settings = spec.flat()
    if not spec.model.target:
        return settings
    replaced = {*BUILT_IN_KEYS, *idle_keys(spec, target).keys() - idle_keys(spec).keys()}
    return {key: value for key, value in settings.items() if key not in replaced}


def _check_together(spec: RunSpec) -> None:
    model, train = spec.model, spec.train
    for_own_model = {
        "model.stand_in": model.stand_in,
        "model.task": model.task == "masked-token",
        "model.pretrained": model.pretrained,
        "data.label": spec.data.label,
    }
    if not model.target and (key := next(filter(for_own_model.get, for_own_model), None)):
        raise InputError(f"{key} is for your own model. Name one with model.target.")
    if model.stand_in and (model.pretrained or spec.data.label):
        raise InputError("A stand-in has its own weights and text, so it cannot be fine-tuned.")
    if model.width % model.heads:
        raise InputError(
            f"model.heads = {model.heads} does not divide model.width = {model.width}. "
            "Change one of them."
        )
    if model.positions == "rotary" and (model.width // model.heads) % 2:
        raise InputError(
            f"Rotary positions need an even head size, and model.width / model.heads is "
            f"{model.width // model.heads}. Change one of them."
        )
    if 0 < train.steps < train.fixed_warmup:
        raise InputError(
            f"train.warmup = {train.warmup} is longer than train.steps = {train.steps}. "
            'Shorten the warmup, or give it as a share such as "10%".'
        )


def _expected(key: str, value: Any, error: ValidationError) -> str:
    if allowed := choices(key):
        own = " Your own is written file.py:name." if key in PART_KEYS else ""
        return suggest(str(value), allowed) + own
    if key == "model.final_norm":
        return "Choose from: auto, true, false."
    problem = error.errors()[0]["msg"].replace("Input should be", "It must be")
    problem = problem.replace("a valid boolean", "true or false").replace("valid ", "")
    problem = problem.replace("a integer", "a whole number")
    if isinstance(value, str) and "," in value:
        return f"{problem}. Decimals take a point, and a list is written [a, b]."
    return f"{problem} ({KEYS[key].description})."
