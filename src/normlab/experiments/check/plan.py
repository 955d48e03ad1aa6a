"""Compare the arms without warmup and with it, add seeds until that is clear, then search."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from normlab.analysis.cells import CellRuns
from normlab.analysis.labels import count, duration, listing, value_label
from normlab.errors import InputError, OutOfTimeError
from normlab.experiments.check.report import CheckResult, check_report
from normlab.experiments.check.verdict import (
    CheckRecord,
    Need,
    assess,
    compare_arms,
    is_too_slow,
    suffices,
)
from normlab.experiments.protocol import Driver, Experiment
from normlab.records import Value
from normlab.runner.execute import TimingError
from normlab.runner.session import Cost
from normlab.spec import RATE, WARMUP
from normlab.study.grid import Cell, Seeded, Study

LOOKS = (3, 5, 8)  # seeds; more are run only while the verdict is open
_RATE_STEPS = (3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5)
_RATES_AT_ONCE = 2  # fixed, so that the answer does not depend on the number of workers


class _IncompleteError(Exception):
    """A run has no result, so the plan cannot choose its next step."""


class Check(Experiment[CheckResult]):
    name, figures = "check", ("search",)
    report = staticmethod(check_report)

    def __init__(self, study: Study, rules: CheckRecord) -> None:
        if study.vary:
            raise InputError(
                f"`check` answers for one recipe, and {next(iter(study.vary))} has several values. "
                "Give one, or compare them with `normlab run --set model.target=...`."
            )
        self.study, self.rules, self.recipe = study, rules, study.cell({}).spec.train
        if self.recipe.steps == 0 or self.recipe.warmup < 2:
            raise InputError(
                f"`check` compares no warmup with some, and the trial has {self.recipe.steps} "
                f"steps with a warmup of {self.recipe.warmup}. Raise train.steps, or leave "
                "train.warmup at its default."
            )
        self.budget_seconds, minutes = 60 * rules.minutes, count(math.ceil(rules.minutes), "minute")
        self.outlook = f"More seeds or a search may follow, within {minutes}."

    def first_cells(self) -> list[Cell]:
        return [self.study.cell({WARMUP: warmup}) for warmup in (0, self.recipe.warmup)]

    def cost_note(self, estimate: Callable[[], Cost]) -> str:
        with contextlib.suppress(TimingError):  # the trials will show the same fault
            if (cost := estimate()).missing:
                outlook = (
                    "That is over the budget, so expect `inconclusive`: raise --minutes, or run "
                    "the same command again to go on."
                    if cost.seconds > self.budget_seconds
                    else "More seeds or a search may follow, within the budget."
                )
                trials = count(cost.missing, "trial")
                purpose = "to go on" if cost.stored else "for a first verdict"
                return (
                    f"Cost: {trials} {purpose}, about {duration(cost.seconds)}"
                    f" of a budget of {duration(self.budget_seconds)}. {outlook}"
                )
        return ""

    def plan(self, driver: Driver) -> None:
        self.driver = driver
        self.seeded: list[Seeded] = [(cell, self.study.seeds) for cell in self.first_cells()]
        try:
            with contextlib.suppress(_IncompleteError):
                self._compare_and_search()
        except OutOfTimeError:
            driver.store(self.seeded, self.rules.model_copy(update={"out_of_time": True}))

    def _compare_and_search(self) -> None:
        cells = self._train()
        for seeds in (n for n in LOOKS if len(self.study.seeds) < n <= self.rules.most_seeds):
            if compare_arms(cells[0], cells[1], self.rules) is not None:
                break
            self.driver.note(f"The verdict is still open. Going on to {seeds} seeds.")
            self.seeded[:2] = [(cell, range(seeds)) for cell, _ in self.seeded[:2]]
            cells = self._train()
        need = assess(self.rules, cells)
        if need.reason == "unguarded":
            self.driver.note("Trying a tenth of the rate, in case both arms are stuck.")
            self._add({RATE: self._rate(0.1)}, self.study.seeds[:1])
            self._train()
        elif need.reason == "overfit":
            return
        elif not cells[1].trains and (self.rules.search or need.reason == "no-rate-trains"):
            self._find_rate(need)
        elif need.verdict in ("needs-warmup", "warmup-helps") and self.rules.search:
            self._find_shortest_warmup()

    def _find_shortest_warmup(self) -> None:
        """Bisects the halvings of the warmup."""
        halvings = (self.recipe.warmup >> power for power in itertools.count(1))
        untried = list(itertools.takewhile(lambda warmup: warmup > 1, halvings))
        while untried:
            middle = (len(untried) - 1) // 2
            self.driver.note(f"Trying a warmup of {untried[middle]} steps.")
            self._add({WARMUP: untried[middle]}, self.study.seeds)
            cells = self._train()
            is_enough = suffices(cells[-1], cells[1], self.rules)
            untried = untried[middle + 1 :] if is_enough else untried[:middle]

    def _find_rate(self, need: Need) -> None:
        """Looks downwards until the trial gets too slow, and then upwards until it diverges."""
        start = need.with_warmup

        def diverges(cell: CellRuns, _before: CellRuns) -> bool:
            return any(run.status == "diverged" for run in cell.runs)

        found = self._try_rates((1 / step for step in _RATE_STEPS), start, is_too_slow)
        if not found and start.fails and not diverges(start, start):
            self._try_rates(iter(_RATE_STEPS), start, diverges)

    def _try_rates(
        self,
        factors: Iterator[float],
        last: CellRuns,
        is_dead_end: Callable[[CellRuns, CellRuns], bool],
    ) -> bool:
        """Tries rates with warmup on one seed, and a promising one on all. True if one trains."""
        while rates := [self._rate(f) for f in itertools.islice(factors, _RATES_AT_ONCE)]:
            self.driver.note(f"Trying the rates {listing([*map(value_label, rates)])}.")
            added = [self._add({RATE: rate}, self.study.seeds[:1]) for rate in rates]
            cells = self._train()
            for index in sorted(added, key=lambda index: cells[index].mean_score):
                if cells[index].trains:
                    self.seeded[index] = self.seeded[index][0], self.study.seeds
                    if self._train()[index].trains:
                        return True
            if is_dead_end(cells[-1], last):
                return False
            last = cells[-1]
        return False

    def _add(self, change: dict[str, Value], seeds: Sequence[int]) -> int:
        self.seeded.append((self.study.cell({WARMUP: self.recipe.warmup} | change), seeds))
        return len(self.seeded) - 1

    def _train(self) -> list[CellRuns]:
        cells = self.driver.train(self.seeded, self.rules)
        if not all(cell.is_done for cell in cells):
            raise _IncompleteError
        return cells

    def _rate(self, factor: float) -> float:
        return float(f"{self.recipe.lr * factor:.2g}")
