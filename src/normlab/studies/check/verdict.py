"""Whether a model needs warmup, from its runs without warmup and with it.

A safe verdict asks for more evidence than a cautious one: a needless warmup costs a few steps,
and a missing one costs the run.

The gap is the perplexity without warmup over that with it. Seeds are added, from 3 to 8, while the
verdict is open, and the interval is widened for that. A plateau is not yet a collapse, and
overfitting is no failure to train. A task with rare labels or no baseline is called safe only after
further tests.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from normlab.core.paths import command_line
from normlab.core.records import COLLAPSE_MARGIN, Record, RunRecord
from normlab.core.spec import RATE
from normlab.core.text import duration
from normlab.reporting.cells import CellRuns, minus
from normlab.studies.search import blocking_faults, never_read_input

Verdict = Literal[
    "needs-warmup",  # a run without it fails where its pair trains, or the gap is surely over 1.5
    "warmup-helps",  # every run without it trains, and the gap lies between 1.05 and 1.5
    "not-needed",  # every run without it trains, and the gap is surely under 1.05
    "fails-either-way",  # every run fails, and not for want of steps
    "inconclusive",  # anything else; the finding says why, and what to try
]
Reason = Literal[
    "rescued",  # a run without warmup failed where its pair trained
    "gap",
    "too-high",
    "unfinished",
    "noisy",
    "too-low",  # only a higher rate trains within a trial
    "no-rate-trains",
    "faulty",  # no rate helps, and there is evidence against the model
    "unguarded",  # a task without a baseline, whose run at a lower rate is still to come
    "stuck",
    "little-learned",
    "small-losses",  # the perplexities agree, and the losses themselves do not
    "overfit",
]
_LITTLE_PROGRESS = 0.25  # of the loss at init
_SOLVED = 0.005  # nats; under the entropy of a label that is true once in a thousand times
HARMLESS_RATE = 1e-7  # too small to make any loss overflow
_WIDE_SEARCH = 1000  # the highest rate tried, over the lowest


class Overrun(Record):
    """What the whole trials would take, and the steps and budget with which they would fit."""

    seconds: float
    steps: int
    minutes: float


class CheckRecord(Record):
    """The rules of a `check`. Its first two cells are the arms without warmup and with it."""

    needs: float  # the ratio over which warmup is needed
    helps: float  # the ratio over which it helps
    most_seeds: int
    minutes: float
    search: bool = True
    out_of_time: bool = False
    quick: bool = False  # the arms then have no seeds
    comparisons: int = 1  # how often the gap may be looked at as seeds are added
    present_warmup: int = 0  # the user's own
    overrun: Overrun | None = None  # the whole trials were left out


class Need:
    """What the whole trials of a `check` show: the verdict, and the cells that it rests on."""

    def __init__(self, rules: CheckRecord, cells: Sequence[CellRuns]) -> None:
        off, on, *others = cells
        self.rules, self.without_warmup, self.with_warmup = rules, off, on
        self.gap = off.gap_to(on, rules.comparisons)
        self.lacks_a_rate = not (off.trains or on.trains)
        self.other_rates = [cell for cell in others if RATE in cell.factors]
        self.shorter = [cell for cell in others if RATE not in cell.factors]  # warmups
        self.shorter.sort(key=lambda cell: -cell.spec.train.fixed_warmup)
        training = [cell for cell in self.other_rates if cell.trains and cell.is_done]
        better = max(training, key=lambda cell: (len(cell.runs), -cell.mean_score), default=None)
        self.verdict, self.reason = self._judge(better)
        self.better_rate = better if not on.trains or self.reason in ("stuck", "too-high") else None
        self.shortest: CellRuns | None = None  # the shortest warmup that sufficed
        if self.verdict in ("needs-warmup", "warmup-helps") and on.trains:
            self.shortest = [on, *(cell for cell in self.shorter if suffices(cell, on, rules))][-1]

    def _judge(self, better: CellRuns | None) -> tuple[Verdict, Reason]:
        off, on, rules, rates = self.without_warmup, self.with_warmup, self.rules, self.other_rates
        verdict = compare_arms(off, on, rules) if off.runs and off.is_done and on.is_done else None
        if verdict is None:
            return "inconclusive", "unfinished"
        if verdict == "inconclusive":
            return verdict, "noisy"
        if _is_overfit(verdict, off, on, rules):
            return "inconclusive", "overfit"
        if verdict == "needs-warmup":
            return verdict, "rescued" if rescued(off, on, rules) else "gap"
        if verdict == "fails-either-way":
            if suspicion([on, *rates]):
                is_proven = not any(run.status == "plateau" for run in on.runs)
                return verdict if is_proven else "inconclusive", "faulty"
            # Two arms on a plateau may only be early, unless a lower rate gets off it.
            is_diverged = any(run.status == "diverged" for run in on.runs)
            if is_diverged or (better and better.rate < on.rate):
                return verdict, "too-high"
            return "inconclusive", "too-low" if better else "no-rate-trains"
        if on.data:
            return verdict, "gap"
        if any(run.baseline is None for run in on.runs) and (doubt := _doubt(on, rules, rates)):
            return "fails-either-way" if doubt == "too-high" else "inconclusive", doubt
        pairs = [(off.stored[run.seed], run) for run in on.runs]
        if on.in_nats and any(_is_many_times(a.loss, b.loss, rules.needs) for a, b in pairs):
            return "inconclusive", "small-losses"
        return verdict, "gap"


def rescued(failing: CellRuns, other: CellRuns, rules: CheckRecord) -> list[int]:
    """The seeds in which the first arm failed, or fell far short, and the other trained."""

    def is_rescued(run: RunRecord, pair: RunRecord, gap: float) -> bool:
        if run.status == "trained":
            return gap > math.log(rules.needs) and 2 * _progress(run) < _progress(pair)
        if run.status == "collapsed" and not run.is_judged_by_loss_alone:
            return gap > 0
        if run.status == "diverged" or gap > math.log(rules.needs):
            return gap > math.log(rules.helps)
        # If its pair has only just left the plateau, this run may simply be a little later.
        lead = failing.score(_loss_near(run, 1.0)) - other.score(_loss_near(pair, 0.5))
        return min(gap, lead) > math.log(rules.helps)

    return [
        seed
        for seed, gap in minus(failing.scores, other.scores).items()
        if other.stored[seed].status == "trained"
        and is_rescued(failing.stored[seed], other.stored[seed], gap)
    ]


def compare_arms(off: CellRuns, on: CellRuns, rules: CheckRecord) -> Verdict | None:
    """The verdict from the two arms alone. None while more seeds could settle it."""
    gap = off.gap_to(on, rules.comparisons)
    assert gap
    if off.fails and on.fails:
        return "fails-either-way"
    saved, lost = len(rescued(off, on, rules)), len(rescued(on, off, rules))
    if saved - lost >= (1 if on.trains or off.fails else 2):
        return "needs-warmup"
    helps, needs = math.log(rules.helps), math.log(rules.needs)
    if gap.above(needs):
        return "needs-warmup"
    if off.trains and gap.below(helps):
        return "not-needed"
    if off.trains and gap.above(helps) and gap.below(needs):
        return "warmup-helps"
    if gap.seeds < rules.most_seeds:
        return None
    # With no seeds left, an interval may straddle a threshold if the error would be cautious.
    if gap.mean > needs and gap.above(helps):
        return "needs-warmup"
    if off.trains and gap.mean > helps and gap.above(0) and gap.below(needs):
        return "warmup-helps"
    return "inconclusive"


def suffices(shorter: CellRuns, longest: CellRuns, rules: CheckRecord) -> bool:
    gap = shorter.gap_to(longest)
    if gap is None or not (shorter.is_done and shorter.trains):
        return False
    return gap.mean <= math.log(rules.helps) and not rescued(shorter, longest, rules)


def is_too_slow(cell: CellRuns, at_higher_rate: CellRuns) -> bool:
    """Whether a yet lower rate is pointless: this one hardly moved, or lost to a higher one."""
    run, margin = cell.runs[0], math.log(1 + COLLAPSE_MARGIN)
    if run.status == "diverged" or run.loss is None or run.initial_loss is None:
        return False
    moved = cell.score(run.initial_loss) - cell.score(run.loss)
    higher = at_higher_rate.runs[0]
    lost = higher.loss is not None and cell.score(run.loss) > cell.score(higher.loss) + margin
    return lost or (0 <= moved < margin and _never_jumped(run))


def _is_overfit(verdict: Verdict, off: CellRuns, on: CellRuns, rules: CheckRecord) -> bool:
    """Whether the verdict comes from memorising: the training losses tell another story."""
    needs = math.log(rules.needs)

    def fit(run: RunRecord) -> float:
        return on.score(_loss_near(run, 1.0))

    def memorised(run: RunRecord) -> bool:
        plateau = math.log(on.data.baselines.unigram) if on.data else on.cap(run)
        return run.loss is not None and fit(run) + needs < min(plateau, on.score(run.loss))

    if not all(map(memorised, (off if verdict == "needs-warmup" else on).runs)):
        return False
    # One arm's losses are now known to be finite, so no infinities of both signs meet here.
    gap = fmean(fit(off.stored[run.seed]) - fit(run) for run in on.runs)
    if verdict == "needs-warmup":
        return gap < math.log(rules.helps)
    return verdict == "fails-either-way" or (verdict == "not-needed" and gap > needs)


def _doubt(on: CellRuns, rules: CheckRecord, rates: Sequence[CellRuns]) -> Reason | None:
    """Why a task without a baseline cannot be trusted to have trained, going by a lower rate.

    Two arms that collapsed alike would otherwise pass for two that trained alike.
    """
    if not rates or not rates[0].runs:
        return "unguarded"
    control = rates[0].runs[0]
    run = on.stored[control.seed]
    is_far_better = on.scores[run.seed] - rates[0].scores[run.seed] > math.log(rules.needs)
    if is_far_better and _progress(control) > 2 * _progress(run):
        return "too-high"
    if is_far_better and _progress(control) > (1 + _LITTLE_PROGRESS) * _progress(run):
        return "stuck"
    start = run.initial_loss or 0.0
    learned = on.score(start) - on.scores[run.seed]
    if learned < math.log(rules.needs) and _progress(run) < _LITTLE_PROGRESS * abs(start):
        return "little-learned"
    if on.in_nats and _is_many_times(run.loss, control.loss, rules.needs):
        return "small-losses"
    return None


def _is_many_times(loss: float | None, other: float | None, ratio: float) -> bool:
    """Whether the losses differ by `ratio` though the perplexities, being near 1, do not."""
    if loss is None or other is None or other < 0:
        return False
    return ratio * other < loss < math.log(ratio) + other and loss > other + _SOLVED


def _progress(run: RunRecord) -> float:
    if run.loss is None or run.initial_loss is None:
        return 0.0
    return max(0.0, run.initial_loss - run.loss)


def _loss_near(run: RunRecord, share: float) -> float:
    """The mean training loss over the fifth of the run that ends at this share of it."""
    end = share * run.steps_trained
    losses = [point.loss for point in run.curve if end - run.steps_trained / 5 < point.step <= end]
    finite = [loss for loss in losses if loss is not None]
    return fmean(finite) if finite else math.inf


def _never_jumped(run: RunRecord) -> bool:
    """True unless the loss leapt, as it does at too high a rate before it settles again."""
    first = run.curve[0].loss or 0.0
    return all(
        point.loss is not None and point.loss <= first + abs(first) / 2 for point in run.curve
    )


def suspicion(cells: Sequence[CellRuns]) -> str:
    """Why the model is to blame, given its runs at each rate. Empty if it may not be."""
    runs = [run for cell in cells for run in cell.runs]
    rates = {cell.rate for cell in cells if cell.runs}
    if not runs or any(run.status == "trained" for run in runs):
        return ""
    if all(map(never_read_input, runs)):
        return (
            "Its predictions are the same for every example, from the first step on. Check that "
            "the input reaches the output."
        )
    if len(rates) > 1 and (faults := blocking_faults(cells[0])):
        return f"It has the fault {faults[0].code}. {faults[0].message} {faults[0].remedy}"
    is_wide = min(rates) <= HARMLESS_RATE or max(rates) >= _WIDE_SEARCH * min(rates)
    steps = [run.steps_trained for run in runs]
    # If the rate were to blame, a far lower one would at least last longer.
    if is_wide and all(run.loss is None for run in runs) and max(steps) <= 2 * min(steps) + 2:
        return (
            f"Its loss stops being finite by step {max(steps):,} at every rate down to "
            f"{min(rates):g}. Look for a root, a logarithm or a division that meets zero; "
            "`normlab watch` on your script names the layer."
        )
    return ""


def overrun_sentence(over: Overrun, rules: CheckRecord) -> str:
    return (
        f"the whole trials would take about {duration(over.seconds)}, and cannot fit the budget "
        f"of {duration(60 * rules.minutes)}."
    )


def fitting_command(command: Sequence[str], over: Overrun, rules: CheckRecord) -> str:
    words = list(command)
    for index in reversed(range(1, len(words))):
        is_steps = words[index - 1] == "--set" and words[index].startswith("train.steps=")
        if is_steps or (words[index - 1] == "--minutes" and over.minutes != rules.minutes):
            del words[index - 1 : index + 1]
    words += ["--minutes", f"{over.minutes:g}"] * (over.minutes != rules.minutes)
    return command_line([*words, "--set", f"train.steps={over.steps}"])
