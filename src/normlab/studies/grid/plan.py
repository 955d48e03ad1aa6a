"""Run every cell of a study with every seed, or search each recipe's rates from its grid on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from normlab.core.records import Value
from normlab.core.spec import RATE, WARMUP
from normlab.reporting.cells import CellRuns, grouped
from normlab.studies.design.grid import BEST_RATE, HIGHEST_RATE, Cell, Seeded, Study
from normlab.studies.driver import Driver, Experiment, Preview
from normlab.studies.grid.rates import best_cell
from normlab.studies.grid.report import GridRecord, GridResult, grid_report
from normlab.studies.runner.session import Cost
from normlab.studies.search import Step, looks_by_recipe, toward_best, toward_highest


class Grid(Experiment[GridResult]):
    name, figures = "grid", ("stability", "best", "validation", "roads", "balance")
    report = staticmethod(grid_report)

    def __init__(self, study: Study) -> None:
        self.study, self.cells, self.seeds = study, study.cells(), study.seeds
        self.seeks_best = BEST_RATE in study.searches
        self.seeks_highest = HIGHEST_RATE in study.searches

    def first_cells(self) -> list[Cell]:
        return self.cells

    def outlook(self, cost: Cost) -> str:
        return "The search adds more runs as these end." if self.study.searches else ""

    def plan(self, driver: Driver) -> None:
        state = GridRecord(seeks_best=self.seeks_best)
        planned: dict[object, Seeded] = {}
        added = [
            self._trial(c.factors, self.seeds[:1]) if self.seeks_best else (c, self.seeds)
            for c in self.cells
        ]
        while added:
            preview: Preview = "" if planned else "seeds"
            planned |= {(cell.until, *cell.factors.items()): (cell, seeds) for cell, seeds in added}
            cells = driver.train([*planned.values()], state, preview)
            added = [*self._next_cells(cells)] if self.study.searches else []

    def _next_cells(self, cells: Sequence[CellRuns]) -> Iterator[Seeded]:
        """One more step for each recipe. A recipe with a crashed or missing run goes no further."""
        trials = [cell for cell in cells if not cell.is_look]
        looks = looks_by_recipe(cells)
        for shared, group in grouped(trials, across=[RATE, WARMUP]).items():
            if not all(c.is_done for c in group + [look.cell for look in looks.get(shared, [])]):
                continue
            recipes, given = grouped(group, across=[RATE]).values(), len(self.study.vary[RATE])
            steps = [
                self._trial(recipe[0].factors | {RATE: step[0]}, step[1])
                for recipe in recipes
                if self.seeks_best and (step := toward_best(recipe, self.seeds, given))
            ]
            yield from steps
            if self.seeks_highest and not steps and any(cell.trains for cell in group):
                first: Step = best_cell(group).rate, self.seeds[:1]
                step = toward_highest(looks[shared], self.seeds) if shared in looks else first
                if step:
                    yield self._look(dict(shared) | {RATE: step[0]}), step[1]

    def _trial(self, factors: dict[str, Value], seeds: Sequence[int]) -> Seeded:
        return replace(self.study.cell(factors), until="collapse"), seeds

    def _look(self, factors: dict[str, Value]) -> Cell:
        """A quick look. It has no warmup, since it is too short to reach the peak of one."""
        return Cell(factors, self.study.cell(factors | {WARMUP: 0}).spec, until="start")
