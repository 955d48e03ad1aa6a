"""Plain words for settings and cells."""

from collections.abc import Mapping
from pathlib import PurePath

from normlab.core.records import Value
from normlab.core.spec import PART_KEYS, PLACEMENT, is_own

_SHORT_NAMES = {"train.lr": "rate", "data.source": "text"}


def value_label(value: Value) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def key_label(key: str) -> str:
    return _SHORT_NAMES.get(key, key.rpartition(".")[2])


def factor_label(key: str, value: Value) -> str:
    if key in PART_KEYS and is_own(value):
        name = PurePath(str(value)).name.replace("<", "").replace(">", "")
        return name if key == PLACEMENT else f"{key_label(key)} {name}"
    if key == "model.target":
        path = PurePath(str(value))
        return str(value if path.name == "config.json" else path.name) or "normlab's model"
    if key == "model.placement":
        return f"{value}-norm" if value in ("pre", "post") else str(value)
    if key == "train.warmup" and value in (0, "0%"):
        return "no warmup"
    if key == "train.warmup" and value == "auto":
        return "automatic warmup"
    if isinstance(value, bool):
        return key_label(key) if value else f"no {key_label(key)}"
    return f"{key_label(key)} {value_label(value)}".strip()


def cell_label(factors: Mapping[str, Value]) -> str:
    return ", ".join(factor_label(key, value) for key, value in factors.items()) or "the recipe"
