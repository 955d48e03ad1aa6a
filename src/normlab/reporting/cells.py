"""A study's cells with the runs that the store has for them, and estimates over their seeds.

All cells of a seed start alike and see the same batches, so differences are paired by seed. A run's
score is its loss, capped at a uniform guess's, so that diverged runs stay in. Intervals are
Student's t at 95%, widened to hold together. They cover the seed alone: not the text, the size or
the machine.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev

from normlab.core.labels import cell_label
from normlab.core.records import (
    CellRecord,
    DataRecord,
    Issue,
    RunRecord,
    StudyRecord,
    Value,
    perplexity,
    score_of,
)
from normlab.core.spec import RunSpec
from normlab.core.text import number
from normlab.train.settings import resolve_stored

LEVEL = 0.95

BySeed = Mapping[int, float]
Factors = tuple[tuple[str, Value], ...]


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, with Student's t interval. One seed gives no interval.

    With so few seeds, a bootstrap would be far too narrow.
    """

    mean: float
    seeds: int
    low: float | None = None
    high: float | None = None

    def above(self, bound: float) -> bool:
        return self.low is not None and self.low > bound

    def below(self, bound: float) -> bool:
        return self.high is not None and self.high < bound

    @property
    def value_text(self) -> str:
        return number(perplexity(self.mean))

    @property
    def interval_text(self) -> str:
        if self.low is None:
            return "no interval"
        return f"{number(perplexity(self.low))} to {number(perplexity(self.high))}"

    @property
    def text(self) -> str:
        """The value with its interval, such as "1.02 (0.98 to 1.06)"."""
        return f"{self.value_text} ({self.interval_text})"

    def __str__(self) -> str:
        if self.low is None:
            return f"{self.value_text} times (one seed, so no interval)"
        return f"{self.value_text} times ({LEVEL:.0%} interval {self.interval_text})"


def estimate(values: Sequence[float], comparisons: int = 1) -> Estimate | None:
    """Estimate a mean so that the intervals of all `comparisons` hold together (Bonferroni)."""
    if not values:
        return None
    mean = fmean(values)
    if len(values) == 1:
        return Estimate(mean, 1)
    from scipy.special import stdtrit  # slow to import, and one seed does not need it

    quantile = float(stdtrit(len(values) - 1, 1 - (1 - LEVEL) / 2 / comparisons))
    half = quantile * stdev(values) / math.sqrt(len(values))
    return Estimate(mean, len(values), mean - half, mean + half)


def minus(first: BySeed, second: BySeed) -> dict[int, float]:
    """Differences paired by seed, over the seeds that both have."""
    return {seed: value - second[seed] for seed, value in first.items() if seed in second}


def over_seeds(values: BySeed, comparisons: int = 1) -> Estimate | None:
    return estimate(list(values.values()), comparisons)


@dataclass(frozen=True)
class CellRuns:
    """One cell of a study, with its stored runs and what they add up to."""

    record: CellRecord
    data: DataRecord | None  # a user's own task has none
    stored: dict[int, RunRecord]  # by seed; with failed runs, without missing ones

    @property
    def factors(self) -> dict[str, Value]:
        return self.record.factors

    @cached_property
    def spec(self) -> RunSpec:
        return resolve_stored(self.record.settings)

    @property
    def label(self) -> str:
        return cell_label(self.factors)

    @property
    def rate(self) -> float:
        return self.spec.train.lr

    @property
    def is_look(self) -> bool:
        """True if its runs stop as soon as their outcome is known."""
        return self.record.until == "start"

    @property
    def findings(self) -> list[Issue]:
        """What `inspect` found in a user's model."""
        return self.record.target.findings if self.record.target else []

    @cached_property
    def runs(self) -> list[RunRecord]:
        """The runs that have a result, which a crashed one has not."""
        return [run for run in self.stored.values() if run.status != "failed"]

    @cached_property
    def scores(self) -> dict[int, float]:
        """Each seed's score, capped so that diverged runs stay in."""
        return {
            run.seed: min(self.cap(run), self._final_score(run))
            for run in self.runs
            if run.status != "untrained"
        }

    def _final_score(self, run: RunRecord) -> float:
        if run.stopped_early and self.record.until == "collapse" and self.data:
            return math.log(self.data.baselines.unigram)  # where it would have ended
        return math.inf if run.loss is None else self.score(run.loss)

    @property
    def mean_score(self) -> float:
        return fmean(self.scores.values())

    @property
    def is_capped(self) -> bool:
        runs = self.runs if self.scores else []
        return any(run.loss is None or self.score(run.loss) > self.cap(run) for run in runs)

    @property
    def in_nats(self) -> bool:
        return self.record.target is None or self.record.target.in_nats

    @property
    def measure(self) -> str:
        """The name for the exponential of a score: "perplexity" or "loss"."""
        return "perplexity" if self.in_nats else "loss"

    @property
    def basis(self) -> tuple[str, str]:
        """The data and the task. Scores can be compared only between cells that share them."""
        task = self.record.target.task if self.record.target else "next-token"
        return self.data.id if self.data else self.spec.model.target, task

    def score(self, loss: float) -> float:
        return score_of(loss, self.in_nats)

    def bits_per_byte(self, loss: float | None) -> float | None:
        is_causal = self.basis[1] == "next-token"
        return self.data.bits_per_byte(loss) if self.data and is_causal else None

    def cap(self, run: RunRecord) -> float:
        """The score of a uniform guess; for a task with no baselines, that of the model at init."""
        if self.data:
            return math.log(self.data.baselines.uniform)
        return self.score(1.0 if run.initial_loss is None else run.initial_loss)

    @cached_property
    def loss(self) -> Estimate | None:
        """The mean score. Its interval stops at 0, since a cross-entropy is never negative."""
        loss = over_seeds(self.scores)
        is_bounded = loss and self.in_nats and min(self.scores.values()) >= 0
        return replace(loss, low=max(0.0, loss.low)) if loss and loss.low and is_bounded else loss

    @property
    def loss_text(self) -> str:
        return self.loss.value_text if self.loss else "n/a"

    def gap_to(self, other: "CellRuns", comparisons: int = 1) -> Estimate | None:
        """This cell's scores less those of `other`, paired by seed."""
        return over_seeds(minus(self.scores, other.scores), comparisons)

    @cached_property
    def log_grad_ratio(self) -> Estimate | None:
        return estimate([math.log(run.grad_ratio) for run in self.runs if run.grad_ratio])

    @property
    def is_done(self) -> bool:
        return len(self.runs) == len(self.record.runs)

    @property
    def is_pending(self) -> bool:
        """Whether a run has yet to be tried."""
        return len(self.stored) < len(self.record.runs)

    @property
    def trains(self) -> bool:
        return bool(self.runs) and all(run.status == "trained" for run in self.runs)

    @property
    def fails(self) -> bool:
        failures = ("plateau", "collapsed", "diverged")
        return bool(self.runs) and all(run.status in failures for run in self.runs)

    @property
    def outcome(self) -> str:
        """The seeds' statuses, such as "collapsed", or "2 of 3 trained, 1 of 3 diverged"."""
        planned = self.record.runs
        counts = Counter(self.stored[s].status if s in self.stored else "missing" for s in planned)
        if len(counts) == 1:
            return next(iter(counts))
        return ", ".join(f"{n} of {len(planned)} {status}" for status, n in counts.items())

    def has_measured(self, measure: str) -> bool:
        at_init = (getattr(run.snapshots[0], measure) for run in self.runs)
        return any(value is not None for values in at_init for value in values)

    def factors_among(self, keys: Iterable[str]) -> dict[str, Value]:
        """The cell's levels of these keys. Where models are mixed, it lacks the other kind's."""
        return {key: self.factors[key] for key in keys if key in self.factors}

    def relabelled(self, factors: dict[str, Value]) -> "CellRuns":
        return replace(self, record=self.record.model_copy(update={"factors": factors}))

    def on_seeds(self, seeds: Collection[int]) -> "CellRuns":
        runs = {seed: run_id for seed, run_id in self.record.runs.items() if seed in seeds}
        stored = {seed: run for seed, run in self.stored.items() if seed in seeds}
        return CellRuns(self.record.model_copy(update={"runs": runs}), self.data, stored)


def gather(study: StudyRecord, runs: Mapping[str, RunRecord]) -> list[CellRuns]:
    return [
        CellRuns(
            cell,
            study.data[cell.data] if cell.data else None,
            {seed: runs[run_id] for seed, run_id in cell.runs.items() if run_id in runs},
        )
        for cell in study.cells
    ]


def by_rate(cells: Iterable[CellRuns]) -> list[CellRuns]:
    return sorted(cells, key=lambda cell: cell.rate)


def varied_keys(cells: Iterable[CellRuns]) -> list[str]:
    return list(dict.fromkeys(key for cell in cells for key in cell.factors))


def share_done(cells: Iterable[CellRuns]) -> str:
    """The progress, such as "5 of 12 runs", or nothing if every run has a result."""
    done, planned = map(sum, zip(*((len(c.runs), len(c.record.runs)) for c in cells), strict=True))
    return f"{done:,} of {planned:,} runs" if done < planned else ""


def grouped(cells: Iterable[CellRuns], *, across: Collection[str]) -> dict[Factors, list[CellRuns]]:
    """Cells that differ only in the keys `across`, under the factors that they share."""
    groups: dict[Factors, list[CellRuns]] = {}
    for cell in cells:
        shared = tuple(item for item in cell.factors.items() if item[0] not in across)
        groups.setdefault(shared, []).append(cell)
    return groups
