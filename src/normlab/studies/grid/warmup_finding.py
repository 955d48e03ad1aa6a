"""The finding of a study that varies the warmup."""

import math
from collections.abc import Sequence
from statistics import fmean

from normlab.core.labels import cell_label
from normlab.core.spec import WARMUP
from normlab.core.text import listing, number, sentence
from normlab.reporting.cells import CellRuns
from normlab.reporting.finding import HIGHER_RATES, LOWER_RATES, Finding, fate, scaled_rates, within
from normlab.reporting.intervals import over_seeds
from normlab.reporting.summary import Table
from normlab.reporting.tables import INTERVAL, estimate_columns
from normlab.studies.grid.verdict import Interaction, WarmupPair, interactions, warmup_pairs


def about_warmup(cells: Sequence[CellRuns]) -> Finding:
    groups, compared = warmup_pairs(cells), interactions(cells)
    pairs = [pair for group in groups.values() for pair in group]
    details = [_interaction_sentence(each) for each in compared]
    for where, group in groups.items():
        details += [within(where, _pair_sentence(pair)) for pair in group]
    outcomes = dict.fromkeys(_outcomes(group) for group in groups.values())
    if len(outcomes) == 1:
        opening = "in this one seed, " if all(len(p.penalties) == 1 for p in pairs) else "here "
        headline = sentence(opening + next(iter(outcomes)))
    else:
        needy = sum(pair.needs_warmup for pair in pairs)
        headline = (
            f"{needy} of the {len(pairs)} recipes train{'s' * (needy == 1)} only with warmup."
            if needy
            else f"None of the {len(pairs)} recipes is saved by warmup in every seed."
        )
    # The placement that is expected to show the effect tells which way the window lies.
    telling = [pair for pair in pairs if pair.placement == "post"] or pairs
    if any(pair.needs_warmup for pair in telling):
        return Finding(headline, details)
    too_high = any(not pair.long.trains for pair in telling)
    details.append(
        "Warmup decides the outcome only within a window of learning rates, and the window "
        "moves with the text and the model. "
        + ("Try lower rates, or more steps." if too_high else "Try higher rates.")
    )
    rates = scaled_rates(telling[0].long, LOWER_RATES if too_high else HIGHER_RATES)
    return Finding(headline, details, rates)


def _outcomes(pairs: Sequence[WarmupPair]) -> str:
    names: dict[tuple[str, str], list[str]] = {}
    for pair in sorted(pairs, key=lambda pair: not pair.needs_warmup):
        names.setdefault(_outcome(pair), []).append(pair.name)
    clauses = [f"{listing(group)} {verbs[len(group) > 1]}" for verbs, group in names.items()]
    return "; ".join(clauses) + "."


def _outcome(pair: WarmupPair) -> tuple[str, str]:
    """What a placement does, for one subject and for several."""
    has_none = pair.short.spec.train.warmup == 0
    either = "with or without warmup" if has_none else "with either warmup"
    warmup = "warmup" if has_none else "the longer warmup"
    if pair.needs_warmup:
        return f"needs {warmup} to train", f"need {warmup} to train"
    if pair.always_trains:
        return f"trains {either}", f"train {either}"
    if pair.never_trains:
        statuses = {run.status for run in pair.short.runs + pair.long.runs}
        verb = {"collapsed": "collapse", "diverged": "diverge"}.get(statuses.pop(), "fail")
        verb = "fail" if statuses else verb
        return f"{verb}s {either}", f"{verb} {either}"
    if pair.short.trains and pair.long.fails and len(pair.penalties) == 1:
        doubt = f"did not get going with {warmup}, which may be chance or too few steps"
        return doubt, doubt
    if pair.short.trains and pair.long.fails:
        return f"trains only {pair.without}", f"train only {pair.without}"
    return "trains in some seeds and not in others", "train in some seeds and not in others"


def _pair_sentence(pair: WarmupPair) -> str:
    penalty = over_seeds(pair.penalties)
    assert penalty and pair.short.loss and pair.long.loss
    longest = (
        "with it"
        if pair.short.spec.train.warmup == 0
        else f"with {cell_label({WARMUP: pair.long.factors[WARMUP]})}"
    )
    facts = (
        f"{pair.name} {fate(pair.short)} {pair.without} ({pair.short.measure} "
        f"{pair.short.loss.value_text}) and {fate(pair.long)} {longest} "
        f"({pair.long.loss.value_text})."
    )
    if not pair.always_trains or penalty.seeds == 1:
        return facts
    size = f"{pair.without}, {pair.short.measure} is {penalty.value_text} times as high."
    if penalty.above(0):
        return f"{facts} Warmup still helps it: {size}"
    if penalty.below(0):
        return f"{facts} Warmup hurts it: {size}"
    return f"{facts} We cannot tell whether warmup helps it: {size}"


def _interaction_sentence(interaction: Interaction) -> str:
    first, second, difference = interaction.pair, interaction.reference, interaction.difference
    if difference.mean < 0:
        first, second, difference = second, first, -difference
    question = f"we cannot tell whether warmup matters more to {first.name} than to {second.name}"
    if stuck := [pair.name for pair in (first, second) if pair.never_trains]:
        return within(interaction.where, f"{question}: {listing(stuck)} did not train at all.")
    seeds = first.penalties.keys() & second.penalties.keys()
    larger, smaller = (fmean(pair.penalties[seed] for seed in seeds) for pair in (first, second))
    if interaction.verdict == "cannot-tell":
        claim = f"from one seed, {question}" if difference.seeds == 1 else question
    elif larger < -smaller:
        claim = f"warmup hurts {second.name} more than {first.name}"
    else:
        claim = f"warmup matters more to {first.name} than to {second.name}"
    return within(
        interaction.where,
        f"{claim}. {sentence(first.without)}, {first.name} ends {_worse(larger)}; {second.name} "
        f"{_worse(smaller)}.",
    )


def _worse(penalty: float) -> str:
    return f"{number(math.exp(abs(penalty)))} times {'worse' if penalty >= 0 else 'better'}"


def penalty_table(cells: Sequence[CellRuns]) -> Table | None:
    """The intervals behind the sentences."""
    ratios = [
        (within(where, f"{pair.name} {pair.without}, over with it"), over_seeds(pair.penalties))
        for where, pairs in warmup_pairs(cells).items()
        for pair in pairs
    ]
    ratios += [
        (within(i.where, f"{i.pair.name}'s ratio over {i.reference.name}'s"), i.difference)
        for i in interactions(cells)
    ]
    rows = [[name, *estimate_columns(ratio)] for name, ratio in ratios]
    note = (
        "Each ratio compares runs with the same seed. One whose interval includes 1 may be chance."
    )
    return Table("What warmup is worth", ["Ratio", "Value", INTERVAL], rows, note) if rows else None
