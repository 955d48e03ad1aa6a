"""The tables of a study."""

from collections.abc import Sequence

from normlab.core.records import COLLAPSE_MARGIN
from normlab.core.text import number
from normlab.reporting.cells import LEVEL, CellRuns, Estimate
from normlab.reporting.summary import Table

INTERVAL = f"{LEVEL:.0%} interval"
_PLATEAU = "A collapsed one no longer reads its input; one on the plateau may only need longer."


def estimate_columns(estimate: Estimate | None, capped: bool = False) -> list[str]:
    if estimate is None:
        return ["n/a", "n/a"]
    return [
        estimate.value_text + " (capped)" * capped,
        "one seed" if estimate.low is None else estimate.interval_text,
    ]


def cell_table(cells: Sequence[CellRuns]) -> Table:
    if all(cell.spec.train.steps == 0 for cell in cells):
        return Table(
            "Gradient at init",
            ["Cell", "Last block / first", INTERVAL, "Status"],
            [[c.label, *estimate_columns(c.log_grad_ratio), c.outcome] for c in cells],
            "The gradient norm of the last block over the first block's, before any update: "
            "the geometric mean over seeds.",
        )
    rows = [
        [
            cell.label,
            cell.outcome,
            *estimate_columns(cell.loss, capped=cell.is_capped),
            number(cell.bits_per_byte(cell.loss.mean if cell.loss else None)),
        ]
        for cell in cells
    ]
    measure = cells[0].measure
    columns = 5 if any(cell.basis[1] == "next-token" for cell in cells) else 4
    return Table(
        f"Validation {measure}",
        ["Cell", "Status", measure.capitalize(), INTERVAL, "Bits/byte"][:columns],
        [row[:columns] for row in rows],
        "Lower is better; the geometric mean over seeds. " + baselines_note(cells),
        frozenset(i for i, cell in enumerate(cells) if cell.stored and not cell.trains),
    )


def baselines_note(cells: Sequence[CellRuns]) -> str:
    meaning = f"A trained run beats the unigram by {COLLAPSE_MARGIN:.0%}."
    if any(run.status == "plateau" for cell in cells for run in cell.runs):
        meaning += f" {_PLATEAU}"
    if len({cell.basis for cell in cells}) > 1:
        return f"Each text, tokenizer and task has its own baselines. {meaning}"
    if cells[0].data is None:
        if all(run.baseline is None for cell in cells for run in cell.runs):
            return f"With no baseline, a trained run beats its start by {COLLAPSE_MARGIN:.0%}."
        return (
            "The baseline is each run's loss with its predictions shuffled among the examples. A "
            f"trained run clearly beats it. {_PLATEAU}"
        )
    baselines = cells[0].data.baselines
    if cells[0].basis[1] == "masked-token":
        meaning += " Each token is predicted from both sides, and the bigram sees only one."
    return (
        f"Baselines: uniform {number(baselines.uniform)}, unigram (token frequencies) "
        f"{number(baselines.unigram)}, bigram {number(baselines.bigram)}. {meaning}"
    )
