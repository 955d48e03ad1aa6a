"""What warmup is worth to each placement: the comparisons, their sentences and their tables."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from normlab.core.labels import cell_label, factor_label
from normlab.core.spec import PLACEMENT, WARMUP
from normlab.core.text import listing, number, sentence
from normlab.reporting.cells import CellRuns, Estimate, Factors, grouped, minus, over_seeds
from normlab.reporting.finding import (
    HIGHER_RATES,
    LOWER_RATES,
    Answer,
    fate,
    scaled_rates,
    warmup_length,
    within,
)
from normlab.reporting.summary import Table
from normlab.reporting.tables import estimate_columns, table_of


def model_name(cell: CellRuns) -> str:
    if cell.record.target:
        return "the stand-in" if cell.spec.model.stand_in else "the model"
    return cell_label({PLACEMENT: cell.factors.get(PLACEMENT, cell.spec.model.placement)})


@dataclass(frozen=True)
class WarmupPair:
    """One recipe with its shortest warmup, usually none, and with the longest that trains."""

    short: CellRuns
    long: CellRuns

    @property
    def placement(self) -> str:
        name = self.short.factors.get(PLACEMENT, self.short.spec.model.placement)
        return "" if self.short.record.target else str(name)

    @property
    def name(self) -> str:
        return model_name(self.short)

    @property
    def without(self) -> str:
        if self.short.spec.train.warmup == 0:
            return "without warmup"
        return f"with {_level(self.short)}"

    @property
    def penalties(self) -> dict[int, float]:
        return minus(self.short.scores, self.long.scores)

    @property
    def needs_warmup(self) -> bool:
        return self.short.fails and self.long.trains

    @property
    def never_trains(self) -> bool:
        return self.short.fails and self.long.fails


@dataclass(frozen=True)
class Interaction:
    """The penalty of dropping warmup in `pair`, less that in `reference`, paired by seed."""

    where: Factors
    pair: WarmupPair
    reference: WarmupPair
    difference: Estimate

    @property
    def verdict(self) -> Literal["matters-more", "matters-less", "cannot-tell"]:
        # Two failed arms look alike only because a failure cannot get any worse.
        if self.pair.never_trains or self.reference.never_trains:
            return "cannot-tell"
        if self.difference.above(0):
            return "matters-more"
        return "matters-less" if self.difference.below(0) else "cannot-tell"


def warmup_pair(cells: Sequence[CellRuns]) -> WarmupPair | None:
    """The pair among cells that differ in warmup alone. None until a seed has finished in both."""
    automatic = [cell for cell in cells if cell.spec.train.has_auto_warmup]
    fixed = [cell for cell in cells if not cell.spec.train.has_auto_warmup]
    if not fixed:
        return None
    short, *longer = sorted(fixed, key=lambda cell: cell.spec.train.fixed_warmup)
    longer = [cell for cell in longer if cell.spec.train.warmup != short.spec.train.warmup]
    if short.spec.train.warmup == 0:  # beside any other, an automatic one may be the shorter
        longer = automatic + longer
    if not longer:
        return None
    pair = WarmupPair(short, ([cell for cell in longer if cell.trains] or longer)[-1])
    return pair if pair.penalties else None


def warmup_pairs(cells: Sequence[CellRuns]) -> dict[Factors, list[WarmupPair]]:
    """The placements' pairs, under each combination of the other varied keys."""
    found = {
        where: [
            pair for arms in grouped(group, across=[WARMUP]).values() if (pair := warmup_pair(arms))
        ]
        for where, group in grouped(cells, across=[WARMUP, PLACEMENT]).items()
    }
    return {where: pairs for where, pairs in found.items() if pairs}


def interactions(cells: Sequence[CellRuns]) -> list[Interaction]:
    """Each placement against pre-norm, or else the first. The intervals hold together."""
    compared = []
    for where, pairs in warmup_pairs(cells).items():
        reference = next((pair for pair in pairs if pair.placement == "pre"), pairs[0])
        compared += [(where, pair, reference) for pair in pairs if pair is not reference]
    return [
        Interaction(where, pair, reference, difference)
        for where, pair, reference in compared
        if (difference := over_seeds(minus(pair.penalties, reference.penalties), len(compared)))
    ]


def about_warmup(cells: Sequence[CellRuns]) -> Answer:
    groups, compared = warmup_pairs(cells), interactions(cells)
    pairs = [pair for group in groups.values() for pair in group]
    details = [_interaction_sentence(each) for each in compared]
    for where, group in groups.items():
        details += [within(where, _pair_sentence(pair)) for pair in group]
    needy = sum(pair.needs_warmup for pair in pairs)
    headline = f"Warmup decides in every seed whether {needy} of the {len(pairs)} recipes train."
    if len(outcomes := set(map(_outcomes, groups.values()))) == 1:
        opening = "In this one seed," if all(len(p.penalties) == 1 for p in pairs) else "Here"
        headline = f"{opening} {outcomes.pop()}."
    # The placement that is expected to show the effect tells which way the window lies.
    telling = [pair for pair in pairs if pair.placement == "post"] or pairs
    if any(pair.needs_warmup for pair in telling):
        return Answer(headline, details)
    too_high = any(not pair.long.trains for pair in telling)
    details.append(
        "Warmup decides the outcome only within a window of learning rates, and the window "
        "moves with the text and the model. "
        + ("Try lower rates, or more steps." if too_high else "Try higher rates.")
    )
    rates = scaled_rates(telling[0].long, LOWER_RATES if too_high else HIGHER_RATES)
    return Answer(headline, details, rates)


def _outcomes(pairs: Sequence[WarmupPair]) -> str:
    names: dict[str, list[str]] = {}
    for pair in sorted(pairs, key=lambda pair: not pair.needs_warmup):
        names.setdefault(_outcome(pair), []).append(pair.name)
    clauses = (f"{listing(n)} {said.format(s='s' * (len(n) == 1))}" for said, n in names.items())
    return "; ".join(clauses)


def _outcome(pair: WarmupPair) -> str:
    """What a placement does, with {s} for the ending of a verb that has one subject."""
    warmup = "warmup" if pair.short.spec.train.warmup == 0 else "the longer warmup"
    if pair.needs_warmup:
        return f"need{{s}} {warmup} to train"
    if pair.never_trains or (pair.short.trains and pair.long.trains):
        return f"{'fail' if pair.never_trains else 'train'}{{s}} with or without {warmup}"
    if pair.short.trains and pair.long.fails:
        return f"did not get going with {warmup}, which may be chance or too few steps"
    return "train{s} in some seeds and not in others"


def _pair_sentence(pair: WarmupPair) -> str:
    short, long, penalty = pair.short, pair.long, over_seeds(pair.penalties)
    facts = (
        f"{pair.name} {fate(short)} {pair.without} ({short.measure} {short.loss_text}) and "
        f"{fate(long)} with {_level(long)} ({long.loss_text})."
    )
    if not (penalty and penalty.seeds > 1 and short.trains and long.trains):
        return facts
    claim = "Warmup still helps" if penalty.above(0) else "We cannot tell whether warmup helps"
    claim = "Warmup hurts" if penalty.below(0) else claim
    return f"{facts} {claim} it: the ratio is {penalty.value_text}."


def _interaction_sentence(interaction: Interaction) -> str:
    more, less = interaction.pair, interaction.reference
    if interaction.difference.mean < 0:
        more, less = less, more
    seeds = more.penalties.keys() & less.penalties.keys()
    larger, smaller = (fmean(pair.penalties[seed] for seed in seeds) for pair in (more, less))
    claim = f"warmup matters more to {more.name} than to {less.name}"
    if interaction.verdict == "cannot-tell":
        claim = f"we cannot tell whether {claim}"
    elif larger < -smaller:
        claim = f"warmup hurts {less.name} more than {more.name}"
    ends = [
        f"{pair.name} ends {number(math.exp(abs(gap)))} times {'better' if gap < 0 else 'worse'}"
        for pair, gap in ((more, larger), (less, smaller))
    ]
    return within(interaction.where, f"{claim}. {sentence(more.without)}, {listing(ends)}.")


def penalty_table(cells: Sequence[CellRuns], with_pairs: bool) -> Table:
    """The ratios behind the finding. Without `with_pairs`, only those of automatic warmups."""
    paired = cells if with_pairs else []
    ratios = [
        (within(where, f"{pair.name} {pair.without}, over with it"), over_seeds(pair.penalties))
        for where, pairs in warmup_pairs(paired).items()
        for pair in pairs
    ]
    ratios += [
        (within(i.where, f"{i.pair.name}'s ratio over {i.reference.name}'s"), i.difference)
        for i in interactions(paired)
    ]
    ratios += [
        (sentence(f"{cell.label}, over the best fixed choice, {_level(rival)}"), cell.gap_to(rival))
        for cell, rival in _beside_best_fixed(cells)
        if rival
    ]
    rows = [{"Ratio": name, **estimate_columns("Value", ratio)} for name, ratio in ratios]
    note = "Ratios are paired by seed. One whose interval includes 1 may be chance."
    return table_of("What warmup is worth", rows, note)


def auto_sentences(cells: Sequence[CellRuns]) -> Iterator[str]:
    for cell, rival in _beside_best_fixed(cells):
        said = (
            f"the automatic warmup took {warmup_length(cell)}, and the model {fate(cell)} "
            f"({cell.measure} {cell.loss_text})."
        )
        if rival and not rival.trains:
            said += " Even the best fixed choice failed in some seed."
        elif rival:
            said += f" The best fixed choice, {_level(rival)}, gave {rival.loss_text}."
        yield within(tuple(item for item in cell.factors.items() if item[0] != WARMUP), said)


def _beside_best_fixed(cells: Sequence[CellRuns]) -> Iterator[tuple[CellRuns, CellRuns | None]]:
    for arms in grouped((cell for cell in cells if cell.scores), across=[WARMUP]).values():
        fixed = [cell for cell in arms if not cell.spec.train.has_auto_warmup]
        best = min(fixed, key=lambda cell: cell.mean_score, default=None)
        yield from ((cell, best) for cell in arms if cell.spec.train.has_auto_warmup)


def _level(cell: CellRuns) -> str:
    return factor_label(WARMUP, cell.factors[WARMUP])
