"""What a warmup that set itself chose, and how it fared beside the fixed ones."""

from collections.abc import Iterator, Sequence

from normlab.core.labels import factor_label
from normlab.core.spec import WARMUP
from normlab.core.text import count, sentence
from normlab.probe.ramp import FALLBACKS
from normlab.reporting.cells import CellRuns, grouped
from normlab.reporting.finding import fate, within
from normlab.reporting.intervals import minus, over_seeds
from normlab.reporting.summary import Table
from normlab.reporting.tables import INTERVAL, estimate_columns


def warmup_length(cell: CellRuns) -> str:
    """Such as "100 steps", or "80 to 120 steps" where each seed chose its own."""
    if not cell.spec.train.has_auto_warmup:
        return count(cell.spec.train.fixed_warmup, "step")
    ended = [run.warmup_steps for run in cell.runs if run.warmup_steps]
    if not ended:
        return "the whole run"
    if len(ended) < len(cell.runs):
        return f"{min(ended):,} steps to the whole run"
    shortest = f"{min(ended):,} to " if min(ended) < max(ended) else ""
    return shortest + count(max(ended), "step")


def auto_sentences(cells: Sequence[CellRuns]) -> Iterator[str]:
    for cell, rival in _beside_best_fixed(cells):
        assert cell.loss
        said = (
            f"the automatic warmup took {warmup_length(cell)}, and the model {fate(cell)} "
            f"({cell.measure} {cell.loss.value_text})."
        )
        if rival and not rival.trains:
            said += " Even the best fixed choice failed in some seed."
        elif rival and rival.loss:
            said += f" The best fixed choice, {_level(rival)}, gave {rival.loss.value_text}."
        yield within(tuple(item for item in cell.factors.items() if item[0] != WARMUP), said)


def fallback_sentences(cells: Sequence[CellRuns]) -> Iterator[str]:
    for reason, said in FALLBACKS.items():
        if runs := sum(run.warmup_fallback == reason for cell in cells for run in cell.runs):
            yield sentence(f"in {count(runs, 'run')}, {said}")


def auto_table(cells: Sequence[CellRuns]) -> Table | None:
    pairs = list(_beside_best_fixed(cells))
    if not any(rival for _, rival in pairs):  # the finding then says it all
        return None
    rows = [
        [
            cell.label,
            warmup_length(cell),
            _level(rival) if rival else "n/a",
            *estimate_columns(over_seeds(minus(cell.scores, rival.scores)) if rival else None),
        ]
        for cell, rival in pairs
    ]
    headers = ["Cell", "It took", "Best fixed", "Ratio", INTERVAL]
    note = "The ratio is over the best fixed level, chosen with hindsight. Under 1 is better."
    return Table("The automatic warmup", headers, rows, note)


def _beside_best_fixed(cells: Sequence[CellRuns]) -> Iterator[tuple[CellRuns, CellRuns | None]]:
    for arms in grouped((cell for cell in cells if cell.scores), across=[WARMUP]).values():
        fixed = [cell for cell in arms if not cell.spec.train.has_auto_warmup]
        best = min(fixed, key=lambda cell: cell.mean_score, default=None)
        yield from ((cell, best) for cell in arms if cell.spec.train.has_auto_warmup)


def _level(cell: CellRuns) -> str:
    return factor_label(WARMUP, cell.factors[WARMUP])
