"""The table of a study's cells, and the helpers that its other tables share."""

from collections.abc import Iterable, Sequence

from normlab.core.records import COLLAPSE_MARGIN
from normlab.core.text import number
from normlab.reporting.cells import LEVEL, CellRuns, Estimate
from normlab.reporting.summary import Table

INTERVAL = f"{LEVEL:.0%} interval"


def table_of(
    title: str, rows: Sequence[dict[str, str]], note: str = "", alarming: Iterable[bool] = ()
) -> Table:
    """A table from rows that map headers to text. `alarming` has a flag for each row."""
    headers = list(dict.fromkeys(header for row in rows for header in row))
    texts = [[row.get(header, "") for header in headers] for row in rows]
    return Table(title, headers, texts, note, frozenset(n for n, on in enumerate(alarming) if on))


def estimate_columns(header: str, estimate: Estimate | None) -> dict[str, str]:
    if estimate is None:
        return {header: "n/a", INTERVAL: "n/a"}
    return {header: estimate.value_text, INTERVAL: estimate.interval_text}


def cell_table(cells: Sequence[CellRuns]) -> Table:
    rows = [{"Cell": cell.label, "Status": cell.outcome} for cell in cells]
    if all(cell.spec.train.steps == 0 for cell in cells):
        for cell, row in zip(cells, rows, strict=True):
            row |= estimate_columns("Last block / first", cell.log_grad_ratio)
        note = "The ratio of the gradient norms before any update: the geometric mean over seeds."
        return table_of("Gradient at init", rows, note)
    for cell, row in zip(cells, rows, strict=True):
        row |= estimate_columns(cell.measure.capitalize(), cell.loss)
        row[cell.measure.capitalize()] += " (capped)" * cell.is_capped
        if cell.loss and (bits := cell.bits_per_byte(cell.loss.mean)):
            row["Bits/byte"] = number(bits)
    note = f"Lower is better; the geometric mean over seeds. {_what_trained_means(cells)}"
    if any(run.status == "plateau" for cell in cells for run in cell.runs):
        note += " A collapsed one no longer reads its input; one on the plateau may need longer."
    failed = (bool(cell.stored) and not cell.trains for cell in cells)
    return table_of(f"Validation {cells[0].measure}", rows, note, failed)


def _what_trained_means(cells: Sequence[CellRuns]) -> str:
    if len({cell.basis for cell in cells}) > 1:
        return "Each text, tokenizer and task has its own baselines."
    if data := cells[0].data:
        levels = ", ".join(f"{name} {number(value)}" for name, value in data.baselines)
        return f"Baselines: {levels}. A trained run beats the unigram by {COLLAPSE_MARGIN:.0%}."
    if all(run.baseline is None for cell in cells for run in cell.runs):
        return f"With no baseline, a trained run beats its start by {COLLAPSE_MARGIN:.0%}."
    return "A trained run clearly beats its own loss with its predictions shuffled among examples."
