"""A study, and the cells that it expands into."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from normlab.core.errors import InputError, suggest
from normlab.core.records import Until, Value
from normlab.core.spec import (
    ARGS,
    BUILT_IN_KEYS,
    CONSTANTS,
    KEYS,
    OPTIMIZER,
    PLACEMENT,
    PRESETS,
    RATE,
    RunSpec,
    is_own,
)
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.placements.holdings import Constants, constants
from normlab.train.settings import OPTIMIZER_SETTINGS, check_key, checked_value, flatten, resolve

MOST_CELLS = 10_000
MOST_SEEDS = 1_000
MOST_RUNS = 100_000
BEST_RATE, HIGHEST_RATE = "search.best_rate", "search.highest_rate"
SEARCHES = {
    BEST_RATE: "extend a varied train.lr until each recipe's best is inside",
    HIGHEST_RATE: "find each recipe's highest rate that starts without warmup",
}


@dataclass(frozen=True)
class Cell:
    factors: dict[str, Value]
    spec: RunSpec
    until: Until = "end"


Seeded = tuple[Cell, Sequence[int]]  # a cell, and the seeds to run it with


@dataclass(frozen=True)
class Study:
    name: str
    title: str = ""
    seeds: tuple[int, ...] = (0, 1, 2)
    fixed: dict[str, Value] = field(default_factory=dict)
    vary: dict[str, list[Value]] = field(default_factory=dict)
    candidates: list[dict[str, Value]] | None = None  # for `why`, in place of its own
    overridden: tuple[str, ...] = ()  # keys that its file both sets and varies
    search: frozenset[str] = frozenset()  # the keys of SEARCHES that are on
    own_constants: Mapping[str, Constants] = field(default_factory=dict)  # by a user's placement

    @property
    def searches(self) -> frozenset[str]:
        """The searches that apply: each starts from varied rates, and needs runs that train."""
        is_trained = 0 not in self.levels("train.steps")
        return self.search if RATE in self.vary and is_trained else frozenset()

    @property
    def constant_keys(self) -> list[str]:
        changes: list[Collection[str]] = [self.fixed, self.vary, *(self.candidates or [])]
        return [key for keys in changes for key in keys if key.startswith(CONSTANTS)]

    def levels(self, key: str) -> list[Value]:
        """Every value that the study or its candidates give a key."""
        changed = [change[key] for change in self.candidates or [] if key in change]
        return [*self.vary.get(key, [self.fixed[key]] if key in self.fixed else []), *changed]

    def placements(self) -> list[str]:
        presets = [PRESETS[str(name)] for name in self.levels("model.preset") or ["none"]]
        usual = [preset.get("placement", KEYS[PLACEMENT].default) for preset in presets]
        is_set = PLACEMENT in self.fixed or PLACEMENT in self.vary
        return [*dict.fromkeys(map(str, self.levels(PLACEMENT) + ([] if is_set else usual)))]

    def check_constants(self) -> None:
        """Refuse a constant that no placement of the study has, or a value of the wrong kind."""
        known = {name: self._constants(name) for name in self.placements()}
        for key in self.constant_keys:
            name = key.removeprefix(CONSTANTS)
            defaults = [own[name] for own in known.values() if name in own]
            if not defaults or self.has_target:
                names = [] if self.has_target else [n for own in known.values() for n in own]
                hint = suggest(name, names) if names else "Write it in the class, as `alpha = 1.0`."
                raise InputError(f"{key}: no placement in this study has that constant. {hint}")
            for default, value in itertools.product(defaults, self.levels(key)):
                if _kind(value) != _kind(default):
                    raise InputError(f"{key} cannot be {value!r}. It must be {_kind(default)}.")

    def _constants(self, placement: str) -> Constants:
        if placement in BUILT_IN:
            return constants(BUILT_IN[placement])
        return self.own_constants[placement]

    def changed(self, changes: Mapping[str, Any]) -> "Study":
        """The study with these changes. One value fixes a key, and a list varies it."""
        study = self
        for key, value in changes.items():
            if key == "seeds":
                study = replace(study, seeds=_checked_seeds(value))
            elif key == "title":
                study = replace(study, title=str(value))
            elif key == "why.candidates":
                study = replace(study, candidates=_checked_candidates(value))
            elif key in SEARCHES:
                if str(value).lower() not in ("true", "false"):
                    raise InputError(f"{key} cannot be {value!r}. It must be true or false.")
                is_on = str(value).lower() == "true"
                study = replace(study, search=study.search - {key} | ({key} if is_on else set()))
            elif isinstance(value, list | tuple):
                vary = study.vary | {key: _levels(key, value)}
                study = replace(study.without([key]), vary=vary)
            else:
                fixed = study.fixed | {key: checked_value(key, value)}
                study = replace(study.without([key]), fixed=fixed)
        return study

    def cells(self) -> list[Cell]:
        """Every combination of the varied keys, with the last key changing fastest."""
        count = math.prod(len(levels) for levels in self.vary.values())
        if count > MOST_CELLS or count * len(self.seeds) > MOST_RUNS:
            raise InputError(
                f"The study has {count:,} cells and {count * len(self.seeds):,} runs. The limits "
                f"are {MOST_CELLS:,} cells and {MOST_RUNS:,} runs. Vary fewer keys or levels."
            )
        cells = {}
        for levels in itertools.product(*self.vary.values()):
            cell = self.cell(dict(zip(self.vary, levels, strict=True)))
            # A user's model has no placement to be labelled with, and normlab's has no arguments.
            arguments = [key for key in self.vary if key.startswith(ARGS)]
            foreign = BUILT_IN_KEYS if cell.spec.model.target else arguments
            factors = {key: level for key, level in cell.factors.items() if key not in foreign}
            cells[tuple(factors.items())] = Cell(factors, cell.spec)
        return list(cells.values())

    def idle_notes(self, idle: Sequence[Mapping[str, str]]) -> list[str]:
        """A warning for each key that was set but does nothing, given each cell's idle keys.

        Varying a key that a user's model ignores would pass one model off as two, and is refused.
        """
        notes = [f"{key} is set, but [vary] overrides it." for key in self.overridden]
        unsearched = sorted(self.search - self.searches)
        notes += [f"{key} has no effect here: no learning rate is varied." for key in unsearched]
        chosen = [k for k, v in self.fixed.items() if k not in KEYS or v != KEYS[k].default]
        for key in [*chosen, *self.vary]:
            name = ARGS if key.startswith(ARGS) else key
            if all(name in keys for keys in idle):
                if key in self.vary and (name == ARGS or self.has_target):
                    raise InputError(f"{key} is varied, but has no effect: {idle[0][name]}.")
                notes.append(f"{key} has no effect here: {idle[0][name]}.")
            elif key in OPTIMIZER_SETTINGS and any(map(is_own, self.levels(OPTIMIZER))):
                notes.append(
                    f"{key} does not reach your own optimizer, which has its own settings."
                )
        return notes

    @property
    def has_target(self) -> bool:
        """Whether every cell trains a user's model."""
        return all(self.vary.get("model.target", [self.fixed.get("model.target")]))

    def without(self, keys: Collection[str]) -> "Study":
        fixed = {key: value for key, value in self.fixed.items() if key not in keys}
        vary = {key: levels for key, levels in self.vary.items() if key not in keys}
        return replace(self, fixed=fixed, vary=vary)

    def cell(self, factors: dict[str, Value]) -> Cell:
        """The cell with these levels, less any constant that its placement lacks."""
        try:
            values = self.fixed | factors
            if given := [key for key in values if key.startswith(CONSTANTS)]:
                model = resolve({k: v for k, v in values.items() if k not in given}).model
                own = {} if model.target else self._constants(model.placement)
                lacking = [key for key in given if key.removeprefix(CONSTANTS) not in own]
                values = {key: value for key, value in values.items() if key not in lacking}
            return Cell({key: values[key] for key in factors if key in values}, resolve(values))
        except InputError as error:
            if not factors:
                raise
            where = ", ".join(f"{key} = {value}" for key, value in factors.items())
            raise InputError(f"In the cell {where}: {error}") from None


def _kind(value: Value) -> str:
    kinds = {bool: "true or false", str: "a word"}
    return kinds.get(type(value), "a number")


def _levels(key: str, values: Sequence[Any]) -> list[Value]:
    check_key(key)
    if not 0 < len(values) <= MOST_CELLS:
        raise InputError(
            f"{key} varies over {len(values):,} levels. Give from 1 to {MOST_CELLS:,} of them."
        )
    levels = [checked_value(key, value) for value in values]
    if len(set(levels)) < len(levels):
        twice = next(level for level in levels if levels.count(level) > 1)
        raise InputError(f"{key} lists {twice!r} twice. Give each level once.")
    return levels


def _checked_candidates(value: Any) -> list[dict[str, Value]]:
    tables = value if isinstance(value, list | tuple) else []
    if not 0 < len(tables) <= MOST_CELLS or not all(isinstance(t, Mapping) and t for t in tables):
        raise InputError(
            f"why.candidates cannot be {value!r}. Give a list of changes, such as "
            '[{model.qk_norm = true}, {model.placement = "pre"}].'
        )
    return [{key: checked_value(key, item) for key, item in flatten(table)} for table in tables]


def _checked_seeds(value: Any) -> tuple[int, ...]:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int and 1 <= value <= MOST_SEEDS:
        return tuple(range(value))
    if (
        isinstance(value, list | tuple)
        and all(type(seed) is int and 0 <= seed < 2**63 for seed in value)
        and 1 <= len(set(value)) == len(value) <= MOST_SEEDS
    ):
        return tuple(value)
    raise InputError(
        f"seeds cannot be {value!r}. Give a count from 1 to {MOST_SEEDS:,}, or a list of "
        "different seeds such as [3, 4, 5]."
    )
