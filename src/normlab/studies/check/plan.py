"""Take a quick look, compare the arms without warmup and with it until that is clear, search."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from normlab.core.errors import InputError, OutOfTimeError
from normlab.core.labels import value_label
from normlab.core.records import Value
from normlab.core.spec import RATE, WARMUP
from normlab.core.text import count, duration, listing, rounded, sentence
from normlab.reporting.cells import CellRuns, by_rate
from normlab.studies.check.finding import search_sentences, start_sentence
from normlab.studies.check.report import CheckResult, check_report
from normlab.studies.check.verdict import (
    HARMLESS_RATE,
    CheckRecord,
    Need,
    Overrun,
    compare_arms,
    fitting_command,
    is_too_slow,
    overrun_sentence,
    suffices,
)
from normlab.studies.design.grid import Cell, Seeded, Study
from normlab.studies.driver import Driver, Experiment
from normlab.studies.ladder import Rung, toward_learning
from normlab.studies.runner.session import Cost, TimingError
from normlab.studies.search import LOOK_SEEDS, Look, blocking_faults, next_rate, split_looks

SEED_COUNTS = (3, 5, 8)  # more are run only while the verdict is open
TRIAL_WARMUP = "25%"
_STRIDE, _MOST_RATES = 10**0.5, 14
_RATES_AT_ONCE = 2  # fixed, so that the answer does not depend on the number of workers
_FEWEST_STEPS = 200  # shorter trials mostly end on the plateau
_FILLED = 0.7  # of a budget, since timings vary and more seeds may follow


class _IncompleteError(Exception):
    """A run has no result, so the plan cannot choose its next step."""


def trial_study(study: Study, has_own_warmup: bool) -> tuple[Study, int]:
    """The study to train, and the user's present warmup, which may be too long for a trial."""
    if study.vary:
        raise InputError(
            f"`check` answers for one recipe, and {next(iter(study.vary))} has several values. "
            "Give one, or compare them with `normlab run --set model.target=...`."
        )
    usual, written = study.changed({WARMUP: TRIAL_WARMUP}), study.fixed[WARMUP]
    if written == "auto":
        return study, 0
    steps = usual.cell({}).spec.train.steps
    present = written if isinstance(written, int) else study.cell({}).spec.train.fixed_warmup
    return study if 0 < present <= steps else usual, present * has_own_warmup


class Check(Experiment[CheckResult]):
    name, figures = "check", ("search",)
    report = staticmethod(check_report)

    def __init__(self, study: Study, rules: CheckRecord, command: Sequence[str] = ()) -> None:
        self.study, self.rules, self.command = study, rules, command
        self.recipe = study.cell({}).spec.train
        if self.recipe.steps == 0 or (self.recipe.warmup in (0, 1) and not rules.quick):
            raise InputError(
                f"`check` compares no warmup with some, and the trial has {self.recipe.steps} "
                f"steps with a warmup of {self.recipe.warmup}. Raise train.steps, or leave "
                "train.warmup at its default."
            )
        self.budget_seconds = 60 * rules.minutes
        self._overrun: Overrun | None = None
        self._searches_first = True

    def first_cells(self) -> list[Cell]:
        return [self.study.cell({WARMUP: warmup}) for warmup in (0, self.recipe.warmup)]

    def outlook(self, cost: Cost) -> str:
        if over := self._overrun_of(cost):
            command = fitting_command(self.command, over, self.rules)
            return f"{sentence(overrun_sentence(over, self.rules))} This fits: {command}"
        return f"More runs may follow, within the budget of {duration(self.budget_seconds)}."

    def cost_note(self, estimate: Callable[[], Cost]) -> str:
        with contextlib.suppress(TimingError):  # the trials will show the same fault
            if not self.rules.quick and (cost := estimate()).missing:
                self._overrun = self._overrun_of(cost)
                self._searches_first = cost.seconds < self.budget_seconds / 2
                purpose = "to go on" if cost.stored else "for a first verdict"
                runs = f"{count(cost.missing, 'run')} {purpose}, about {duration(cost.seconds)}"
                opening = "" if self._overrun else f"Cost: {runs}. "
                return opening + self.outlook(cost)
        return ""

    def _overrun_of(self, cost: Cost) -> Overrun | None:
        """If the trials cannot fit the budget, the steps and the minutes with which they would."""
        minutes, steps, trials = self.rules.minutes, self.recipe.steps, 2 * len(self.study.seeds)
        if self.rules.quick or cost.seconds <= self.budget_seconds:
            return None
        affordable = _FILLED * self.budget_seconds * cost.steps / cost.seconds
        fitting = int((affordable - max(0.0, cost.steps - trials * steps)) / trials) // 50 * 50
        if not _FEWEST_STEPS <= fitting < steps:  # then take short trials, and the time they need
            fitting = min(steps, 2 * _FEWEST_STEPS)
            share = max(cost.steps - trials * (steps - fitting), trials * fitting) / cost.steps
            minutes = max(math.ceil(share * cost.seconds / 60 / _FILLED), minutes)
        return Overrun(seconds=cost.seconds, steps=fitting, minutes=minutes)

    def plan(self, driver: Driver) -> None:
        self.driver = driver
        self.seeded: list[Seeded] = [(cell, ()) for cell in self.first_cells()]
        self.looks: list[Seeded] = []
        # Whoever repeats a command that was over its budget means to go on bit by bit.
        over = None if driver.is_repeat else self._overrun
        stages = [self._find_safe_rate, self._run_trials][: 1 if self.rules.quick or over else 2]
        ending: dict[str, object] = {"overrun": over, "out_of_time": True} if over else {}
        try:
            self._first_look = looks = self._look(self.recipe.lr)
            if self.rules.search or not self.rules.quick:  # else the result itself comes next
                driver.note(f"The quick look says {looks[0].answer}: {start_sentence(looks)}")
            for stage in stages if self._searches_first else reversed(stages):
                with contextlib.suppress(_IncompleteError):
                    stage()
        except OutOfTimeError:
            ending["out_of_time"] = True
        if ending:
            if not self.rules.quick and not self.seeded[0][1]:
                self._seed_arms(self.study.seeds)
            driver.store([*self.seeded, *self.looks], self.rules.model_copy(update=ending))

    def _find_safe_rate(self) -> None:
        looks = self._first_look if self._searches_first else self._train_all()[1]
        while self.rules.search and (rate := next_rate(looks)):
            looks = self._look(rate)
        for text in search_sentences(looks) if self.rules.search and not self.rules.quick else ():
            self.driver.note(text)

    def _look(self, rate: float) -> list[Look]:
        is_asked_for = self.rules.quick and self.rules.most_seeds == len(self.study.seeds)
        seeds = self.study.seeds if is_asked_for else self.study.seeds[:LOOK_SEEDS]
        self.looks.append((replace(self.study.cell({WARMUP: 0, RATE: rate}), until="start"), seeds))
        return self._train_all()[1]

    def _seed_arms(self, seeds: Sequence[int]) -> None:
        self.seeded[:2] = [(cell, seeds) for cell, _ in self.seeded[:2]]

    def _run_trials(self) -> None:
        self._seed_arms(self.study.seeds)
        cells = self._train()
        for seeds in (n for n in SEED_COUNTS if len(self.study.seeds) < n <= self.rules.most_seeds):
            if compare_arms(cells[0], cells[1], self.rules) is not None:
                break
            self.driver.note(f"The verdict is still open. Going on to {seeds} seeds.")
            self._seed_arms(range(seeds))
            cells = self._train()
        if all(run.loss is None for run in cells[1].runs):
            self.driver.note("Trying a harmless rate, in case the model is at fault.")
            self._add({RATE: min(HARMLESS_RATE, self._rate(1e-3))}, self.study.seeds[:1])
            cells = self._train()
        need = Need(self.rules, cells)
        if need.reason == "unguarded":
            self.driver.note("Trying a tenth of the rate, in case both arms are stuck.")
            self._add({RATE: self._rate(0.1)}, self.study.seeds[:1])
            self._train()
        elif need.reason in ("overfit", "faulty"):
            return
        elif need.lacks_a_rate and (self.rules.search or need.reason == "no-rate-trains"):
            self._find_rate(need)
        elif need.shortest and self.rules.search:
            self._find_shortest_warmup()

    def _find_shortest_warmup(self) -> None:
        """Bisect the halvings of the warmup, for the shortest that suffices."""
        halvings = (self.recipe.fixed_warmup >> power for power in itertools.count(1))
        untried = list(itertools.takewhile(lambda warmup: warmup > 1, halvings))
        while untried:
            middle = (len(untried) - 1) // 2
            self.driver.note(f"Trying a warmup of {untried[middle]} steps.")
            self._add({WARMUP: untried[middle]}, self.study.seeds)
            cells = self._train()
            is_enough = suffices(cells[-1], cells[1], self.rules)
            untried = untried[middle + 1 :] if is_enough else untried[:middle]

    def _find_rate(self, need: Need) -> None:
        """Try rates with warmup on one seed, and a promising one on all, until one trains."""
        tried = [need.with_warmup]
        most = 2 * _RATES_AT_ONCE if blocking_faults(tried[0]) else _MOST_RATES
        while len(tried) <= most and (rates := _next_rates(tried)):
            self.driver.note(f"Trying the rates {listing([*map(value_label, rates)])}.")
            added = [self._add({RATE: rate}, self.study.seeds[:1]) for rate in rates]
            cells = self._train()
            tried += [cells[index] for index in added]
            for index in sorted(added, key=lambda index: cells[index].mean_score):
                if cells[index].trains:
                    self.seeded[index] = self.seeded[index][0], self.study.seeds
                    if self._train()[index].trains:
                        return

    def _add(self, change: dict[str, Value], seeds: Sequence[int]) -> int:
        self.seeded.append((self.study.cell({WARMUP: self.recipe.warmup} | change), seeds))
        return len(self.seeded) - 1

    def _train_all(self) -> tuple[list[CellRuns], list[Look]]:
        return split_looks(self.driver.train([*self.seeded, *self.looks], self.rules))

    def _train(self) -> list[CellRuns]:
        cells = self._train_all()[0]
        if not all(cell.is_done for cell in cells):
            raise _IncompleteError
        return cells

    def _rate(self, factor: float) -> float:
        return rounded(self.recipe.lr * factor, 2)


def _next_rates(tried: Sequence[CellRuns]) -> list[float]:
    lowest, *higher = by_rate(tried)
    # A trial on its plateau may have too high a rate, so none counts as slow before the lowest.
    has_floor = bool(higher) and is_too_slow(lowest, higher[0])
    rungs = [
        Rung(cell.rate, "unclear", has_floor and cell.fails and not _diverges(cell))
        for cell in higher
    ]
    rungs.append(Rung(lowest.rate, "unclear", has_floor))
    rates: list[float] = []
    while len(rates) < _RATES_AT_ONCE and (rate := toward_learning(rungs, _STRIDE)):
        rates.append(rate)
        rungs.append(Rung(rate, "unclear", has_floor))
    return rates


def _diverges(cell: CellRuns) -> bool:
    return any(run.status == "diverged" for run in cell.runs)
