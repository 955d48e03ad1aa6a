"""Three stages: measure the penalty of removing the step, screen candidates, confirm the best.

The recipe that loses most without the step is explained. Each candidate change gets one run without
the step. The best three, pre-norm and a control are then trained on fresh seeds, with the step and
without. A run stops once it has collapsed, and a change gets no more runs than its verdict needs.
The margin is 10% of perplexity, or a third of the penalty. The intervals hold together; one that
settles a verdict early is made ten times as strict.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from normlab.core.errors import InputError
from normlab.core.labels import cell_label
from normlab.core.records import Value
from normlab.core.spec import ARGS, BUILT_IN_KEYS, KEYS, RunSpec
from normlab.core.text import count, duration, rounded
from normlab.reporting.cells import CellRuns
from normlab.studies.design.grid import Cell, Seeded, Study
from normlab.studies.driver import Driver, Experiment, Preview
from normlab.studies.runner.session import Cost
from normlab.studies.why.report import WhyResult, why_report
from normlab.studies.why.verdict import (
    FIRST_SEEDS,
    CandidateRecord,
    Explanation,
    WhyRecord,
    largest_penalty,
)
from normlab.train.settings import check_key, idle_keys, resolve

FEWEST_FRESH_SEEDS = 5  # with fewer, corrected intervals are rarely inside the margin
_CONFIRMED_BEST = 3
_FIRST_FRESH_SEED = 1000  # fixed, so that asking for more seeds reuses the earlier ones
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


class Why(Experiment[WhyResult]):
    name, figures = "why", ("ranking",)
    report = staticmethod(why_report)
    cost_is_upper_bound = True

    def __init__(self, study: Study, step: str, fresh_seeds: int) -> None:
        self.study, self.step = study, step_key(step)
        self.on = on_value(study, self.step)
        self.off = off_value(self.step, self.on)
        self.recipes = [cell.factors for cell in study.changed({self.step: self.on}).cells()]
        unused = (seed for seed in itertools.count(_FIRST_FRESH_SEED) if seed not in study.seeds)
        self.fresh_seeds = list(itertools.islice(unused, fresh_seeds))

    def first_cells(self) -> list[Cell]:
        arms = [self._cell(r, has_step) for r in self.recipes for has_step in (False, True)]
        if any(cell.spec.train.steps == 0 for cell in arms):
            raise InputError("`why` has to train, and train.steps is 0. Set it above 0.")
        return arms + [self._cell(r | c, False) for r in self.recipes for c in self._changes(r)]

    def outlook(self, cost: Cost) -> str:
        return "The measurements will decide which of the changes get further seeds."

    def cost_note(self, estimate: Callable[[], Cost]) -> str:
        cost = estimate()
        return f"Cost: up to {count(cost.missing, 'run')} to train, about {duration(cost.seconds)}."

    def plan(self, driver: Driver) -> None:
        """Measure, screen and confirm. While results are pending, assume that all three follow."""
        self.seeded: list[Seeded] = []
        idle, first = self._idle_keys(driver), self.study.seeds[:1]
        targets = (driver.target(self._cell(recipe, False)) for recipe in self.recipes)
        self.is_text = not any(target and target.task == "own" for target in targets)
        pairs = [(self._add(r, False, first), self._add(r, True, first)) for r in self.recipes]
        state = WhyRecord(step=self.step, on=self.on, off=self.off, recipes=pairs)

        driver.note(f"Measuring the penalty of removing {self.step}.")
        cells = driver.train(self.seeded, state)
        if _pending(cells) or Explanation(state, cells).penalty_verdict != "present":
            self._add_seeds(range(len(self.seeded)), self.study.seeds[1:])
            cells = driver.train(self.seeded, state)
        if not _pending(cells) and Explanation(state, cells).penalty_verdict != "present":
            return

        state.explained = len(pairs) - 1 if _pending(cells) else largest_penalty(state, cells)
        recipe = self.recipes[state.explained]
        changes = self._changes(recipe, idle)
        state.candidates = [
            CandidateRecord(change=change, without_step=self._add(recipe | change, False, first))
            for change in changes
        ]
        driver.note(f"Screening {count(len(changes), 'change')} to {cell_label(recipe)}.")
        cells = driver.train(self.seeded, state)
        ranking = [change for change in changes if change not in (PRE_NORM, CONTROL)]
        if not _pending(cells):
            ranking = [each.change for each in Explanation(state, cells).candidates]

        state.fresh_seeds = self.fresh_seeds
        self._add_seeds(pairs[state.explained], self.fresh_seeds)
        for each in state.candidates:
            if each.change in (*ranking[:_CONFIRMED_BEST], PRE_NORM, CONTROL):
                each.with_step = self._add(recipe | each.change, True, [])
        driver.note(f"Confirming the best on up to {count(len(self.fresh_seeds), 'fresh seed')}.")
        self._confirm(driver, state)

    def _confirm(self, driver: Driver, state: WhyRecord) -> None:
        """Confirm in two rounds of seeds, first without the step, since that may settle all."""
        arms = [(c.change, c.without_step, c.with_step) for c in state.candidates if c.with_step]
        preview: Preview = "now"
        for seeds in (self.fresh_seeds[:FIRST_SEEDS], self.fresh_seeds):
            self._add_seeds([without_step for _, without_step, _ in arms], seeds)
            cells = driver.train(self.seeded, state, preview)
            judged = Explanation(state, cells).candidates
            futile = [] if _pending(cells) else [c.change for c in judged if not c.may_help]
            self._add_seeds([on for change, _, on in arms if change not in futile], seeds)
            cells, preview = driver.train(self.seeded, state), ""
            if not _pending(cells):
                settled = [c.change for c in Explanation(state, cells).candidates if c.is_settled]
                arms = [each for each in arms if each[0] not in settled]

    def _idle_keys(self, driver: Driver) -> set[str]:
        """The keys that a user's task ignores."""
        cell = self._cell(self.recipes[0], False)
        idle = idle_keys(cell.spec, driver.target(cell))
        if cell.spec.model.target and self.step in idle:
            raise InputError(f"--step {self.step} has no effect: {idle[self.step]}.")
        return idle.keys() - idle_keys(cell.spec).keys()

    def _changes(self, recipe: Change, idle: Collection[str] = ()) -> list[Change]:
        return candidates_for(self.study, recipe, self.step, self.on, idle)

    def _cell(self, factors: Change, has_step: bool) -> Cell:
        return self.study.cell(factors | {self.step: self.on if has_step else self.off})

    def _add(self, factors: Change, has_step: bool, seeds: Sequence[int]) -> int:
        """Add an arm. On text, a run without the step stops at a collapse, whose end is known."""
        cell = self._cell(factors, has_step)
        may_stop = self.is_text and not has_step
        self.seeded.append((replace(cell, until="collapse") if may_stop else cell, seeds))
        return len(self.seeded) - 1

    def _add_seeds(self, indices: Sequence[int], seeds: Sequence[int]) -> None:
        for index in indices:
            cell, own = self.seeded[index]
            self.seeded[index] = cell, [*dict.fromkeys([*own, *seeds])]


def _pending(cells: Sequence[CellRuns]) -> bool:
    return any(cell.is_pending for cell in cells)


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
        if study.candidates and (step in change or any(key.startswith("data.") for key in change)):
            raise InputError(
                f"The candidate {change} sets the step itself or changes the data, so it cannot "
                "be compared with the recipe. Change other model and train keys only."
            )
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


def _defaults(spec: RunSpec) -> Iterator[Change]:
    model, train = spec.model, spec.train
    if model.target:
        for name, value in model.args.items():
            if isinstance(value, bool):
                yield {ARGS + name: not value}
    else:
        for placement in ("pre", "sandwich", "branch-post", "keel", "rezero"):
            yield {"model.placement": placement}
        # DeepNorm is a rule and an init: try them together, and each alone.
        for init in ("deepnorm", "normal" if model.init == "auto" else model.init):
            yield {"model.placement": "deepnorm", "model.init": init}
        yield {"model.init": "deepnorm"}
        yield {"model.init": "gpt2"}
        yield {"model.qk_norm": True}
        yield {"model.output_bias": True}
        yield {"model.scale_embeddings": not model.scale_embeddings}
        yield {"model.depth": max(1, model.depth // 3)}
    yield {"train.lr": rounded(train.lr / 2, 6)}
    yield {"train.optimizer": "radam"}
    if not train.warmup:
        yield {"train.warmup": "10%"}
    yield CONTROL
