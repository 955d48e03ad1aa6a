"""From the arguments of `run`, `why` and `check` to a request, and the command that repeats it."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from normlab.core.errors import InputError
from normlab.core.labels import value_label
from normlab.core.paths import user_path
from normlab.core.spec import BUILT_IN_KEYS, PART_KEYS, PLACEMENT, TARGET, WARMUP, is_own
from normlab.core.task import Task
from normlab.model.placements.holdings import constants
from normlab.studies.design.files import bundled_studies, load_study, study_from_table, toml_value
from normlab.studies.design.grid import Study
from normlab.studies.runner.planner import Request, with_fine_tune_defaults
from normlab.train.settings import flatten
from normlab.train.user_models.bundle import resolve_target
from normlab.train.user_models.importing import UserCode
from normlab.train.user_models.parts import load_part

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Options:
    """What every function that trains takes."""

    data: PathLike | None
    changes: Mapping[str, Any] | None
    seeds: int | Sequence[int] | None
    out: PathLike | None
    jobs: int | None
    device: str
    scheduler: Any
    trust_remote_code: bool
    objects: dict[str, object] = field(default_factory=dict)  # Python targets, by their labels

    def for_study(self, verb: str, study: PathLike | Mapping[str, Any]) -> Request:
        if isinstance(study, Mapping):
            loaded = study_from_table("study", self._with_labels(study))
            return self.request(loaded, ["normlab", verb, "study.toml"])
        loaded, options = load_study(study), self
        if str(study) in bundled_studies() and not user_path(study).is_file():
            options = replace(self, changes=_with_scaled_warmup(loaded, self.changes or {}))
        return options.request(loaded, ["normlab", verb, os.fspath(study)])

    def request(self, study: Study, command: list[str]) -> Request:
        changes = dict(flatten(self._with_labels(self.changes or {})))
        changes |= {} if self.data is None else {"data.source": os.fspath(self.data)}
        if self.seeds is not None:
            changes["seeds"] = list(self.seeds) if isinstance(self.seeds, range) else self.seeds
        if TARGET in changes and not study.has_target and study.changed(changes).has_target:
            study = _for_own_model(study, changes[TARGET])
        command = command + [word for change in changes.items() for word in _flag(*change)]
        device, trusts = str(self.device), self.trust_remote_code  # it may be a torch.device
        command += flags(out=self.out, device=device != "cpu" and device, trust_remote_code=trusts)
        out = Path("normlab-runs", study.name) if self.out is None else user_path(self.out)
        study = self._with_constants(with_fine_tune_defaults(study.changed(changes), self.objects))
        return Request(study, command, out, self.jobs, device, self.scheduler, self.objects, trusts)

    def _with_constants(self, study: Study) -> Study:
        """The study, with the constants of the user's placements loaded and checked."""
        if study.constant_keys:
            known = {}
            for name in filter(is_own, study.placements()):
                with UserCode(resolve_target(name, self.objects)) as code:
                    known[name] = constants(load_part(PLACEMENT, code))
            study = replace(study, own_constants=known)
            study.check_constants()
        return study

    def label(self, target: Any, is_model: bool = True) -> str:
        """A target as text. A Python object is kept, under a label such as <build>."""
        if isinstance(target, str | os.PathLike):
            return str(os.fspath(target))
        named = target.model if isinstance(target, Task) else getattr(target, "func", target)
        name = getattr(named, "__name__", type(named).__name__)
        name = name.replace("<lambda>", "model" if is_model else "lambda")
        for key, value in () if is_model else getattr(target, "keywords", {}).items():
            name += f" {key}={value}" if isinstance(value, int | float | tuple) else ""
        label, number = f"<{name}>", 1
        while self.objects.setdefault(label, target) is not target:
            label = f"<{name} {(number := number + 1)}>"
        return label

    def _with_labels(self, table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        labelled = {}
        for key, value in table.items():
            name = f"{prefix}{key}".removeprefix("vary.")
            if name in (TARGET, *PART_KEYS):
                is_list = isinstance(value, list | tuple)
                items = [
                    self.label(item, name == TARGET) if name == TARGET or callable(item) else item
                    for item in (value if is_list else [value])
                ]
                value = items if is_list else items[0]
            elif isinstance(value, Mapping):
                value = self._with_labels(value, f"{prefix}{key}.")
            labelled[key] = value
        return labelled


def flags(**options: Any) -> list[str]:
    """Options as typed. True is a bare flag, a list repeats it, and None and False add nothing."""
    words = []
    for name, given in options.items():
        for value in given if isinstance(given, list) else [given]:
            if value is not None and value is not False:
                words.append(f"--{name.replace('_', '-')}")
                words += [] if value is True else [value_label(value)]
    return words


def check_positive(**options: Any) -> None:
    for name, value in options.items():
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not is_number or not 0 < value < math.inf:
            raise InputError(f"--{name} cannot be {value!r}. Give a number above 0.")


def short_name(target: str) -> str:
    """A target as the name of a folder."""
    path = Path(target)
    name = path.parent.resolve().name if path.name == "config.json" else path.name
    return "-".join(re.findall(r"\w+", re.sub(r"\.(py|json)\b", "", name)))[:60] or "model"


def _with_scaled_warmup(study: Study, changes: Mapping[str, Any]) -> Mapping[str, Any]:
    """The changes, with a warmup that keeps its share of the steps if they shorten the study."""
    given = dict(flatten(changes))
    if WARMUP in given or "train.steps" not in given or not study.fixed.get("train.steps"):
        return changes
    shortened = Study("").changed({"train.steps": given["train.steps"]})
    levels = shortened.vary.get("train.steps") or [shortened.fixed["train.steps"]]
    share = Fraction(min(map(int, levels)), int(study.fixed["train.steps"]))
    warmups = study.vary.get(WARMUP) or [study.fixed.get(WARMUP, 0)]
    if not 0 < share < 1 or not any(warmups):
        return changes
    scaled = [each if isinstance(each, str) else math.ceil(each * share) for each in warmups]
    return {**changes, WARMUP: scaled if WARMUP in study.vary else scaled[0]}


def _for_own_model(study: Study, target: str | list[str]) -> Study:
    """What is left of a study once a user's model takes the place of normlab's."""
    name = f"{study.name}-{short_name(target)}" if isinstance(target, str) else study.name
    return replace(study.without([*BUILT_IN_KEYS, *study.constant_keys]), name=name, title="")


def _flag(key: str, value: Any) -> list[str]:
    if key == "data.source" and isinstance(value, str):
        return [f"--data={value}"] if value.startswith("-") else ["--data", value]
    if key == "seeds" and isinstance(value, int):
        return ["--seeds", str(value)]
    is_bare_word = isinstance(value, str) and value.replace("-", "").isalpha()
    return ["--set", f"{key}={value if is_bare_word else toml_value(value)}"]
