"""The finding of any study, chosen by what the study varies."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from normlab.core.records import perplexity
from normlab.core.spec import CONSTANTS, PLACEMENT
from normlab.core.text import count, number, sentence
from normlab.reporting.auto_warmup import auto_sentences, fallback_sentences
from normlab.reporting.cells import CellRuns, grouped
from normlab.reporting.finding import LOWER_RATES, Finding, caveats, fate, scaled_rates, so_far
from normlab.reporting.intervals import Estimate, minus, over_seeds
from normlab.studies.grid.range_test import survival_finding, survivals
from normlab.studies.grid.ranking import Standing, ranking_finding
from normlab.studies.grid.rate_finding import across_rates
from normlab.studies.grid.verdict import rate_sweeps, warmup_pairs, windows
from normlab.studies.grid.warmup_finding import about_warmup

_MOST_DETAILS = 12


def find(cells: Sequence[CellRuns], ranked: Sequence[Standing] = ()) -> Finding:
    """`ranked` is the outcome of a search for the best rates."""
    if not any(cell.runs for cell in cells):
        return Finding("No run has finished, so there is no finding yet.")
    if empty := sum(not cell.runs for cell in cells):
        headline = (
            f"No finding yet: there is no result for {empty:,} of {count(len(cells), 'cell')}."
        )
        return Finding(headline, _facts(cells)[:_MOST_DETAILS])
    return so_far(_with_every_cell(cells, ranked), cells)


def _with_every_cell(cells: Sequence[CellRuns], ranked: Sequence[Standing]) -> Finding:
    scored = [cell for cell in cells if cell.scores]
    if not scored:
        return _at_init(cells)
    if survived := survivals(cells):
        finding = survival_finding(survived)
    elif ranked:
        finding = ranking_finding(ranked)
    elif sweeps := rate_sweeps(cells):
        finding = across_rates(sweeps, windows(cells))
    elif warmup_pairs(cells):
        finding = about_warmup(cells)
    else:
        finding = _best_and_worst(scored)
    comparisons = [*finding.details, *auto_sentences(scored)]
    details = comparisons[:_MOST_DETAILS]
    if len(comparisons) > _MOST_DETAILS:
        details.append("The remaining comparisons are in results.json.")
    details += [*fallback_sentences(scored), *_idle_constants(scored)]
    return Finding(finding.headline, details + caveats(scored), finding.rates_to_try)


def _idle_constants(cells: Sequence[CellRuns]) -> list[str]:
    """A rule may overwrite a constant, or never read it."""
    results: dict[object, list[CellRuns]] = {}
    for cell in (cell for cell in cells if cell.spec.model.placement_args and not cell.is_capped):
        others = {k: v for k, v in cell.record.settings.items() if not k.startswith(CONSTANTS)}
        results.setdefault((*others.items(), *(run.loss for run in cell.runs)), []).append(cell)
    return [
        f"“{first.label}” and “{second.label}” have exactly the same losses. Does the rule use "
        "that constant?"
        for first, second, *_ in [group for group in results.values() if len(group) > 1][:1]
    ]


def _facts(cells: Sequence[CellRuns]) -> list[str]:
    return [
        sentence(
            f"{cell.label} {fate(cell)}: {cell.measure} {cell.loss.value_text}, where "
            f"{_yardstick(cell)}."
        )
        for cell in cells
        if cell.loss
    ]


def _yardstick(cell: CellRuns) -> str:
    if cell.data:
        return f"token frequencies alone give {number(cell.data.baselines.unigram)}"
    return f"it began at {number(perplexity(fmean(map(cell.cap, cell.runs))))}"


def _best_and_worst(cells: Sequence[CellRuns]) -> Finding:
    rates = scaled_rates(cells[0], LOWER_RATES) if all(cell.fails for cell in cells) else []
    facts = _facts(cells)
    if len(cells) == 1:
        return Finding(facts[0], [], rates)
    if len({cell.basis for cell in cells}) > 1:
        return replace(_across_data(cells, facts), rates_to_try=rates)
    if rates:
        return Finding("No cell trained. Try lower rates, or more steps.", facts, rates)
    best, worst = (
        min(cells, key=lambda cell: cell.mean_score),
        max(reversed(cells), key=lambda cell: cell.mean_score),
    )
    gap = over_seeds(minus(worst.scores, best.scores), math.comb(len(cells), 2))
    size = f": the latter's {best.measure} is {gap} the former's." if gap else "."
    return Finding(_comparison(best, worst, gap) + size, facts)


def _across_data(cells: Sequence[CellRuns], facts: list[str]) -> Finding:
    data = [cell.data for cell in cells if cell.data]
    if len(data) < len(cells) or len({cell.basis[1] for cell in cells}) > 1:
        return Finding("The cells learn different tasks, so they are not ranked.", facts)
    texts = {(each.sha256, each.validation_sha256) for each in data}
    if len(texts) > 1 or any(each.bytes_per_token is None for each in data):
        return Finding("The cells are scored on different text, so they are not ranked.", facts)
    log_bits = [
        {s: math.log(each.bits_per_byte(v) or 1e-9) for s, v in cell.scores.items()}
        for cell, each in zip(cells, data, strict=True)
    ]
    order = sorted(range(len(cells)), key=lambda i: sum(log_bits[i].values()) / len(log_bits[i]))
    best, worst = order[0], order[-1]
    gap = over_seeds(minus(log_bits[worst], log_bits[best]), math.comb(len(cells), 2))
    size = f": the latter needs {gap} the bits per byte." if gap else "."
    warning = "Perplexities of different tokenizers cannot be compared; bits per byte can."
    return Finding(_comparison(cells[best], cells[worst], gap) + size, [warning, *facts])


def _comparison(best: CellRuns, worst: CellRuns, gap: Estimate | None) -> str:
    if gap and gap.above(0):
        return f"The cell “{best.label}” does better than “{worst.label}”"
    return f"We cannot tell whether “{best.label}” does better than “{worst.label}”"


def _at_init(cells: Sequence[CellRuns]) -> Finding:
    ratios = [(cell.log_grad_ratio.mean, cell) for cell in cells if cell.log_grad_ratio]
    caveat = (
        "Nothing was trained. The ratio depends on the init as well as the placement, and does "
        "not show whether a model will train."
    )
    if not ratios:
        return Finding("The gradient ratio is undefined: a block gets no gradient.", [caveat])
    (low, lowest), (high, highest) = (pick(ratios, key=lambda r: r[0]) for pick in (min, max))
    span = f"{number(math.exp(low))} times the first block's"
    if lowest is not highest:
        span = (
            f"from {number(math.exp(low))} ({lowest.label}) to {number(math.exp(high))} "
            f"({highest.label}) times the first block's"
        )
    details = [caveat]
    by_placement = [
        {cell.factors.get(PLACEMENT): cell.log_grad_ratio for cell in group}
        for group in grouped(cells, across=[PLACEMENT]).values()
    ]
    both = [
        (post.mean, pre.mean)
        for group in by_placement
        if (post := group.get("post")) and (pre := group.get("pre"))
    ]
    if both:
        details.insert(
            0,
            f"Post-norm's mean ratio is above pre-norm's in {sum(a > b for a, b in both)} of "
            f"{count(len(both), 'setting')}, and is the further from 1 in "
            f"{sum(abs(a) > abs(b) for a, b in both)}.",
        )
    return Finding(f"Before any update, the last block's gradient is {span}.", details)
