"""Run every cell of a study with every seed."""

from normlab.experiments.grid.report import GridResult, grid_report
from normlab.experiments.protocol import Driver, Experiment
from normlab.records import Record
from normlab.study.grid import Cell, Study


class Grid(Experiment[GridResult]):
    name, figures = "grid", ("stability", "roads", "balance")
    report = staticmethod(grid_report)

    def __init__(self, study: Study) -> None:
        self.cells, self.seeds = study.cells(), study.seeds

    def first_cells(self) -> list[Cell]:
        return self.cells

    def plan(self, driver: Driver) -> None:
        driver.train([(cell, self.seeds) for cell in self.cells], Record(), preview="seeds")
