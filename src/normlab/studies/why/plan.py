"""Three stages: measure the penalty of removing the step, screen candidates, confirm the best."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from normlab.core.errors import InputError
from normlab.core.labels import cell_label
from normlab.core.text import count, duration
from normlab.reporting.cells import CellRuns
from normlab.studies.design.grid import Cell, Seeded, Study
from normlab.studies.protocol import Driver, Experiment
from normlab.studies.runner.session import Cost
from normlab.studies.why.candidates import (
    CONTROL,
    PRE_NORM,
    Change,
    candidates_for,
    off_value,
    on_value,
    step_key,
)
from normlab.studies.why.report import WhyResult, why_report
from normlab.studies.why.verdict import CandidateRecord, WhyRecord, explain, largest_penalty
from normlab.train.settings import idle_keys

FEWEST_FRESH_SEEDS = 5  # with fewer, corrected intervals are rarely inside the margin
_CONFIRMED_BEST = 3
_FIRST_FRESH_SEED = 1000  # fixed, so that asking for more seeds reuses the earlier ones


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
        arms = [
            self._cell(recipe, has_step) for recipe in self.recipes for has_step in (False, True)
        ]
        if any(cell.spec.train.steps == 0 for cell in arms):
            raise InputError("`why` has to train, and train.steps is 0. Set it above 0.")
        return arms + [self._cell(r | c, False) for r in self.recipes for c in self._changes(r)]

    def outlook(self, cost: Cost) -> str:
        return "The measurements will decide which of the changes get further seeds."

    def cost_note(self, estimate: Callable[[], Cost]) -> str:
        cost = estimate()
        return f"Cost: up to {count(cost.missing, 'run')} to train, about {duration(cost.seconds)}."

    def plan(self, driver: Driver) -> None:
        """Where results are pending, as in a cost estimate, it takes the longest way."""
        self.seeded: list[Seeded] = []
        first = self.study.seeds[:1]
        pairs = [(self._add(r, False, first), self._add(r, True, first)) for r in self.recipes]
        state = WhyRecord(step=self.step, on=self.on, off=self.off, recipes=pairs)
        idle = self._idle_keys(driver)
        targets = (driver.target(cell) for cell, _ in self.seeded)
        self.is_text = not any(target and target.task == "own" for target in targets)

        driver.note(f"Measuring the penalty of removing {self.step}.")
        cells = driver.train(self.seeded, state)
        if _pending(cells) or explain(state, cells).penalty_verdict != "present":
            self._add_seeds(range(len(self.seeded)), self.study.seeds[1:])
            cells = driver.train(self.seeded, state)
        if not _pending(cells) and explain(state, cells).penalty_verdict != "present":
            return

        state.explained = len(pairs) - 1 if _pending(cells) else largest_penalty(state, cells)
        recipe = self.recipes[state.explained]
        changes = self._changes(recipe, idle)
        state.candidates = [
            CandidateRecord(change=change, without_step=self._screen(recipe | change))
            for change in changes
        ]
        driver.note(
            f"Screening {count(len(changes), 'change')} to {cell_label(recipe)}, one run each."
        )
        cells = driver.train(self.seeded, state)
        ranking = [change for change in changes if change not in (PRE_NORM, CONTROL)]
        if not _pending(cells):
            ranking = [each.change for each in explain(state, cells).candidates]

        state.fresh_seeds = self.fresh_seeds
        self._add_seeds(pairs[state.explained], self.fresh_seeds)
        for each in state.candidates:
            if each.change in (*ranking[:_CONFIRMED_BEST], PRE_NORM, CONTROL):
                self._add_seeds([each.without_step], self.fresh_seeds)
                each.with_step = self._add(recipe | each.change, True, self.fresh_seeds)
        driver.note(f"Confirming the best on {count(len(self.fresh_seeds), 'fresh seed')}.")
        driver.train(self.seeded, state, preview="now")

    def _idle_keys(self, driver: Driver) -> set[str]:
        """The keys that a user's task ignores."""
        cell = self.seeded[0][0]
        idle = idle_keys(cell.spec, driver.target(cell))
        if cell.spec.model.target and self.step in idle:
            raise InputError(f"--step {self.step} has no effect: {idle[self.step]}.")
        return idle.keys() - idle_keys(cell.spec).keys()

    def _changes(self, recipe: Change, idle: Collection[str] = ()) -> list[Change]:
        return candidates_for(self.study, recipe, self.step, self.on, idle)

    def _cell(self, factors: Change, has_step: bool) -> Cell:
        return self.study.cell(factors | {self.step: self.on if has_step else self.off})

    def _add(self, factors: Change, has_step: bool, seeds: Sequence[int]) -> int:
        self.seeded.append((self._cell(factors, has_step), seeds))
        return len(self.seeded) - 1

    def _screen(self, factors: Change) -> int:
        """Only on text is it known where a collapsed run would have ended: at the unigram."""
        cell = self._cell(factors, False)
        if self.is_text:
            cell = replace(cell, until="collapse", whole_seeds=self.fresh_seeds)
        self.seeded.append((cell, self.study.seeds[:1]))
        return len(self.seeded) - 1

    def _add_seeds(self, indices: Sequence[int], seeds: Sequence[int]) -> None:
        for index in indices:
            cell, own = self.seeded[index]
            self.seeded[index] = cell, [*own, *seeds]


def _pending(cells: Sequence[CellRuns]) -> bool:
    return any(cell.is_pending for cell in cells)
