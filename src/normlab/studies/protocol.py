"""What every kind of study implements, and what it may ask of the driver."""

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

from normlab.core.errors import InputError
from normlab.core.records import Record, StudyRecord, TargetRecord
from normlab.reporting.cells import CellRuns
from normlab.reporting.figure import Figure
from normlab.reporting.results import StudyResult
from normlab.studies.design.grid import Cell, Seeded
from normlab.studies.runner.session import Cost

ResultT = TypeVar("ResultT", bound=StudyResult)
_KINDS: dict[str, type["Experiment[Any]"]] = {}


class Driver(Protocol):
    is_repeat: bool  # the output folder's last command was this one

    def train(
        self, seeded: Sequence[Seeded], state: Record, preview: Literal["", "now", "seeds"] = ""
    ) -> list[CellRuns]:
        """Store the plan so far, train what it lacks, and return every cell with its runs.

        `preview` writes an interim report, before training or as seeds complete. A cost estimate
        trains nothing, so its cells may be pending. Raises OutOfTimeError once the budget ends.
        """

    def store(self, seeded: Sequence[Seeded], state: Record) -> None: ...

    def note(self, text: str) -> None: ...

    def target(self, cell: Cell) -> TargetRecord | None: ...


class Experiment(ABC, Generic[ResultT]):
    """A kind of study. It lives in experiments/<name>/plan.py, and registers itself."""

    name: ClassVar[str]
    figures: ClassVar[tuple[str, ...]] = ()  # the names of any beyond the shared ones
    budget_seconds = math.inf
    cost_is_upper_bound = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _KINDS[cls.name] = cls

    @abstractmethod
    def first_cells(self) -> list[Cell]:
        """Checked before any training, so that a bad one costs nothing. Others may follow."""

    @abstractmethod
    def plan(self, driver: Driver) -> None:
        """Ask for runs, stage by stage. It is also called to estimate the cost."""

    @staticmethod
    @abstractmethod
    def report(
        study: StudyRecord, cells: Sequence[CellRuns], notes: list[str]
    ) -> tuple[ResultT, list[Figure]]:
        """Judge what the store holds, finished or not."""

    def outlook(self, cost: Cost) -> str:
        """What a dry run adds to its estimate."""
        return ""

    def cost_note(self, estimate: Callable[[], Cost]) -> str:
        """What to say before training. Calling `estimate` takes a few seconds."""
        return ""


def experiment_named(name: str) -> type[Experiment[StudyResult]]:
    if name in (plan.parent.name for plan in Path(__file__).parent.glob("*/plan.py")):
        importlib.import_module(f"{__package__}.{name}.plan")
    if name not in _KINDS:
        raise InputError(f"This normlab has no study of the kind {name!r}. Upgrade normlab.")
    return _KINDS[name]
