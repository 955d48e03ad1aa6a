"""Whether removing a recipe step costs anything, and whether a change removes that cost.

Every quantity is a difference of capped losses, paired by seed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from normlab.core.labels import factor_label
from normlab.core.records import Record, Value
from normlab.reporting.cells import BySeed, CellRuns, Estimate, estimate, minus, over_seeds

SMALLEST_PENALTY = math.log(1.05)
PLAIN_PENALTY = math.log(1.5)  # so large that one seed is reason enough to go on
WIDEST_MARGIN = math.log(1.10)
FIRST_SEEDS = 3  # of the fresh ones; a change whose verdict they settle gets no more
_EARLY_STRICTNESS = 10  # a verdict on fewer than all the seeds may err a tenth as often

ChangeVerdict = Literal[
    "replaces",  # as `reduces`, and what is left of the penalty is surely under the margin
    "reduces",  # the penalty really shrinks, because the arm without the step improves
    "no-effect",  # the penalty stays within the margin, or that arm fails just as before
    "harms",  # an arm really gets worse, with no gain in the other that makes up for it
    "inconclusive",  # anything else, and every change that was only screened
]
PenaltyVerdict = Literal["present", "absent", "fails-either-way", "inconclusive"]


class CandidateRecord(Record, frozen=False):
    """A change that `why` tries, and the cells (by index) that cross it with the step."""

    change: dict[str, Value]
    without_step: int
    with_step: int | None = None  # only a candidate chosen for confirmation has this cell


class WhyRecord(Record, frozen=False):
    """How far a `why` study has been planned. Cells are given by their index."""

    step: str
    on: Value
    off: Value
    recipes: list[tuple[int, int]]  # each combination of the varied keys: without, with the step
    explained: int | None = None  # index into `recipes`
    candidates: list[CandidateRecord] = []
    fresh_seeds: list[int] = []


@dataclass(frozen=True)
class Arms:
    """One recipe's scores without the step and with it."""

    without_step: BySeed
    with_step: BySeed
    never_trains: bool = False  # without the step

    @property
    def penalties(self) -> dict[int, float]:
        return minus(self.without_step, self.with_step)


@dataclass(frozen=True)
class Effects:
    """What a change does. `gap` compares it, without the step, to the original with the step."""

    verdict: ChangeVerdict
    gap: Estimate | None
    remaining_penalty: Estimate | None = None


@dataclass(frozen=True)
class Candidate:
    change: dict[str, Value]
    effects: Effects
    removed: float | None  # share of the penalty; over 1 if the change beats the step
    without_step: CellRuns
    with_step: CellRuns | None  # only if it was confirmed on fresh seeds
    may_help: bool = True  # False once its failures rule that out
    is_settled: bool = False  # further seeds would not change its verdict

    @property
    def label(self) -> str:
        return " + ".join(factor_label(key, value) for key, value in self.change.items())


def margin_for(penalty: float) -> float:
    """What counts as no difference. It shrinks with the penalty, or any change would fit it."""
    return min(WIDEST_MARGIN, max(penalty, SMALLEST_PENALTY) / 3)


def judge_penalty(without_step: CellRuns, with_step: CellRuns) -> PenaltyVerdict:
    penalty = without_step.gap_to(with_step)
    if penalty is None:
        return "inconclusive"
    if with_step.fails and without_step.fails:
        return "fails-either-way"
    if penalty.mean >= PLAIN_PENALTY or (penalty.above(0) and penalty.mean >= SMALLEST_PENALTY):
        return "present"
    return "absent" if penalty.below(SMALLEST_PENALTY) else "inconclusive"


def judge_change(original: Arms, changed: Arms, margin: float, comparisons: int) -> Effects:
    gap, remaining, reduction, gain, damage = (
        over_seeds(differences, comparisons)
        for differences in (
            minus(changed.without_step, original.with_step),
            changed.penalties,
            minus(original.penalties, changed.penalties),
            minus(original.without_step, changed.without_step),
            minus(changed.with_step, original.with_step),
        )
    )

    def is_real(effect: Estimate) -> bool:
        return effect.above(0) and effect.mean > margin

    def is_nil(effect: Estimate) -> bool:
        return effect.above(-margin) and effect.below(margin)

    is_loss = gain is not None and gain.below(0) and gain.mean < -margin
    if gain and changed.never_trains and not changed.with_step:
        unchanged: ChangeVerdict = "no-effect" if is_nil(gain) else "inconclusive"
        return Effects("harms" if is_loss else unchanged, gap)
    if not (gap and remaining and reduction and gain and damage):
        return Effects("inconclusive", gap, remaining)
    # A smaller penalty is not enough: ruining the arm with the step shrinks the penalty too.
    verdict: ChangeVerdict = "inconclusive"
    # Nor is a collapse in place of a divergence a gain.
    ruins = damage.mean > (reduction.mean + remaining.mean) / 2  # half of the penalty
    if is_real(reduction) and is_real(gain) and not ruins and not changed.never_trains:
        verdict = "replaces" if remaining.below(margin) and gap.below(margin) else "reduces"
    elif is_loss or (is_real(damage) and (ruins or gain.below(margin))):
        verdict = "harms"
    elif is_nil(reduction):
        verdict = "no-effect"
    return Effects(verdict, gap, remaining)


def is_erratic(original: Arms, changed: CellRuns, seeds: int, comparisons: int) -> bool:
    """True if it helps in some seeds, and fails in so many that no others could show a gain."""
    gains = [*minus(original.without_step, changed.scores).values()]
    if changed.trains or changed.fails or max(gains, default=0) < WIDEST_MARGIN:
        return False
    at_best = estimate(gains + [max(gains)] * (seeds - len(gains)), comparisons)
    return at_best is not None and not at_best.above(0)


def largest_penalty(plan: WhyRecord, cells: Sequence[CellRuns]) -> int:
    """The index of the recipe that loses most without the step, among those that train with it."""

    def rank(index: int) -> tuple[bool, float]:
        without_step, with_step = (cells[i] for i in plan.recipes[index])
        penalty = without_step.gap_to(with_step)
        return not with_step.fails, penalty.mean if penalty else -math.inf

    return max(range(len(plan.recipes)), key=rank)


class Explanation:
    """The penalty, and every candidate's verdict, best first.

    Verdicts use the fresh seeds alone, since the earlier ones chose what to confirm.
    """

    def __init__(self, plan: WhyRecord, cells: Sequence[CellRuns]) -> None:
        recipe = plan.explained if plan.explained is not None else largest_penalty(plan, cells)
        pair = [cells[index] for index in plan.recipes[recipe]]
        earlier_seeds = pair[0].record.runs.keys() - plan.fresh_seeds
        early = [cell.on_seeds(earlier_seeds) for cell in pair]
        fresh = [cell.on_seeds(plan.fresh_seeds) for cell in pair]
        early_arms, fresh_arms = (Arms(off.scores, on.scores) for off, on in (early, fresh))
        self.without_step, self.with_step = fresh if fresh_arms.penalties else early
        self.penalty = self.without_step.gap_to(self.with_step)
        self.penalty_verdict = judge_penalty(self.without_step, self.with_step)
        self.margin = margin_for(self.penalty.mean if self.penalty else 0)
        comparisons = sum(each.with_step is not None for each in plan.candidates)

        def judged(each: CandidateRecord) -> Candidate:
            off = cells[each.without_step].on_seeds(plan.fresh_seeds)
            if each.with_step is None or not minus(off.scores, fresh_arms.penalties):
                off = cells[each.without_step].on_seeds(earlier_seeds)
                effects = Effects("inconclusive", off.gap_to(early[1]))
                removed = _share_removed(early_arms, off.scores)
                return Candidate(each.change, effects, removed, off, None)
            on, seeds = cells[each.with_step], len(plan.fresh_seeds)
            is_early = len(off.scores) < seeds
            changed = Arms(off.scores, on.scores, off.fails and not is_early)
            strictness = comparisons * (_EARLY_STRICTNESS if is_early else 1)
            effects = judge_change(fresh_arms, changed, self.margin, strictness)
            erratic = is_erratic(fresh_arms, off, seeds, comparisons)
            if erratic and effects.gap:  # its scores lie in two heaps, which no interval describes
                effects = Effects("inconclusive", Estimate(effects.gap.mean, effects.gap.seeds))
            cannot_replace = effects.gap is not None and effects.gap.mean > 2 * self.margin
            is_clear = effects.verdict != "inconclusive" and cannot_replace
            return Candidate(
                each.change,
                effects,
                _share_removed(fresh_arms, off.scores),
                off,
                on,
                may_help=bool(on.runs) or not (erratic or off.fails),  # both arms share their seeds
                is_settled=erratic or is_clear,
            )

        self.candidates = sorted(map(judged, plan.candidates), key=_rank)
        self.confirmed = [each for each in self.candidates if each.with_step]


def _share_removed(original: Arms, changed: BySeed) -> float | None:
    seeds = changed.keys() & original.penalties.keys()
    penalty = sum(original.penalties[seed] for seed in seeds)
    gain = sum(original.without_step[seed] - changed[seed] for seed in seeds)
    return gain / penalty if penalty > 0 else None


def _rank(candidate: Candidate) -> tuple[int, float]:
    tier = {"replaces": 0, "reduces": 1}.get(candidate.effects.verdict, 2)
    return tier, math.inf if candidate.removed is None else -candidate.removed
