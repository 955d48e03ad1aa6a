"""Read a Hugging Face config, within limits that keep a mistake from hanging the machine."""

import json
import re
from pathlib import Path
from typing import Any

from normlab.core.errors import InputError
from normlab.train.data.decoding import identify

LARGEST_CONFIG = 10_000_000  # characters; one with 21,000 class names has 2 million
DEEPEST_NESTING = 32
MOST_LAYERS = 2048  # or experts. Each is built as Python objects, even where it has no weights.
_COUNT_OF_MODULES = re.compile(r"(^|[._])(layers?|blocks|depths?|experts)$")


def read_config(path: Path, target: str) -> Any:
    with identify(path).open() as file:
        text = file.read(LARGEST_CONFIG + 1)
    if len(text) > LARGEST_CONFIG:
        raise InputError(f"{target} is too large: the limit for a config is 10 MB.")
    try:
        config = json.loads(text)
    except RecursionError:
        raise _too_deep(target) from None
    except ValueError as error:
        raise InputError(f"{target} is not valid JSON: {error}.") from None
    check_limits(config, target)
    return config


def check_limits(value: Any, target: str, name: str = "", depth: int = 0) -> None:
    if depth > DEEPEST_NESTING:
        raise _too_deep(target)
    if isinstance(value, dict):
        for key, item in value.items() if name != "label2id" else ():
            check_limits(item, target, key, depth + 1)
    elif isinstance(value, list):
        for item in value:
            check_limits(item, target, name, depth + 1)
    elif isinstance(value, int) and value > MOST_LAYERS and _COUNT_OF_MODULES.search(name):
        raise InputError(f"{target} has {name} = {value:,}, and the limit is {MOST_LAYERS:,}.")


def _too_deep(target: str) -> InputError:
    return InputError(f"{target} is nested too deeply: the limit is {DEEPEST_NESTING} levels.")
