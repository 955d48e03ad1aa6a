"""An answer in plain sentences. Each is computed, and can come out the other way."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from normlab.core.labels import cell_label
from normlab.core.text import count, listing, rounded, sentence
from normlab.probe.ramp import FALLBACKS
from normlab.reporting.cells import CellRuns, Factors, share_done

GO_ON = "The same command goes on from here, and --minutes gives it longer."
HIGHER_RATES, LOWER_RATES = (1, 1.5, 2.5, 4), (0.2, 0.4, 0.7, 1)


@dataclass(frozen=True)
class Answer:
    headline: str
    details: list[str] = field(default_factory=list)
    rates_to_try: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        return " ".join([self.headline, *self.details])


def so_far(finding: Answer, cells: Sequence[CellRuns]) -> Answer:
    share = share_done(cells)
    return replace(finding, headline=f"So far ({share}): {finding.headline}") if share else finding


def scaled_rates(cell: CellRuns, factors: Iterable[float]) -> list[float]:
    return [rounded(cell.rate * factor, 3) for factor in factors]


def caveats(cells: Sequence[CellRuns]) -> list[str]:
    said = []
    if all(len(cell.scores) == 1 for cell in cells):
        said.append("One seed gives no interval, so chance is not ruled out. Add seeds to tell.")
    cap = "a uniform guess" if cells[0].data else "the model at init"
    if diverged := sum(run.status == "diverged" for cell in cells for run in cell.runs):
        said.append(
            f"{count(diverged, 'run')} diverged. Such a run stays in every mean, scored as {cap}."
        )
    elif any(cell.is_capped for cell in cells):
        said.append(
            f"Some runs ended worse than {cap}, and are scored as that here. Their own losses "
            "are in results.csv."
        )
    baselines = [cell.data.baselines for cell in cells if cell.data]
    if any(each.bigram >= 0.95 * each.unigram for each in baselines):
        said.append(
            "On this data a bigram does little better than token frequencies, so even a healthy "
            "model may seem stuck on the plateau. Give it more text, or richer text."
        )
    return said


def fate(cell: CellRuns) -> str:
    verbs = Counter(run.status.replace("plateau", "stayed on the plateau") for run in cell.runs)
    if (seeds := len(cell.runs)) == 1:
        return next(iter(verbs))
    return listing([f"{verb} in {n} of {seeds} seeds" for verb, n in verbs.items()])


def within(where: Factors, text: str) -> str:
    return f"With {cell_label(dict(where))}, {text}" if where else sentence(text)


def warmup_length(cell: CellRuns) -> str:
    """The warmup, such as "100 steps", or "80 to 120 steps" where each seed chose its own."""
    if not cell.spec.train.has_auto_warmup:
        return count(cell.spec.train.fixed_warmup, "step")
    ended = [run.warmup_steps for run in cell.runs if run.warmup_steps]
    if not ended:
        return "the whole run"
    if len(ended) < len(cell.runs):
        return f"{min(ended):,} steps to the whole run"
    shortest = f"{min(ended):,} to " if min(ended) < max(ended) else ""
    return shortest + count(max(ended), "step")


def fallback_sentences(cells: Sequence[CellRuns]) -> Iterator[str]:
    for reason, said in FALLBACKS.items():
        if runs := sum(run.warmup_fallback == reason for cell in cells for run in cell.runs):
            yield sentence(f"in {count(runs, 'run')}, {said}")
