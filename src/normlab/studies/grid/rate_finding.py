"""The finding of a study that varies the learning rate."""

import math
from collections.abc import Sequence

from normlab.core.labels import cell_label, value_label
from normlab.core.spec import PLACEMENT, RATE
from normlab.core.text import first_few, listing, number
from normlab.reporting.cells import grouped
from normlab.reporting.finding import HIGHER_RATES, LOWER_RATES, Finding, scaled_rates, within
from normlab.studies.grid.verdict import RateSweep, Window, model_name


def across_rates(sweeps: Sequence[RateSweep], found: Sequence[Window]) -> Finding:
    all_cells = [cell for sweep in sweeps for cell in sweep.cells]
    if not any(cell.trains for cell in all_cells):
        lowest = min(all_cells, key=lambda cell: cell.spec.train.lr)
        headline = "No rate in the grid trained in every seed. Try lower rates, or more steps."
        return Finding(headline, [], scaled_rates(lowest, LOWER_RATES))
    details = _at_best_rates(sweeps)
    working = [sweep for sweep in sweeps if sweep.highest_rate]
    if on_edge := [sweep for sweep in working if sweep.best_is_on_edge]:
        names = "; ".join(cell_label(dict(sweep.factors)) for sweep in on_edge[:3])
        more = f" and {len(on_edge) - 3} more" if len(on_edge) > 3 else ""
        details.append(
            f"The best rate lies on the edge of the grid for {names}{more}: a wider grid may "
            "find a better one, and change the order."
        )
    if not found:
        return Finding(details[0], details[1:])
    if mixed := sorted({rate for window in found for rate in window.mixed}):
        details.append(
            f"At {listing(list(map(value_label, mixed)))}, some seeds train and others do not, so "
            "warmup may matter there too."
        )
    deciding = [
        listing(list(map(value_label, window.rates)))
        + (f" for {cell_label(dict(window.factors))}" if window.factors else "")
        for window in found
        if window.rates
    ]
    if deciding:
        opening = "Warmup decides whether the model trains at these rates"
        return Finding(f"{opening}: {first_few(deciding, 6)}.", details)
    headline = "At none of these rates does warmup decide in every seed whether a model trains."
    if all(cell.trains for cell in all_cells):
        highest = max(all_cells, key=lambda cell: cell.spec.train.lr)
        return Finding(headline, details, scaled_rates(highest, HIGHER_RATES))
    return Finding(headline, [*details, "The window may lie between two rates of the grid."])


def _at_best_rates(sweeps: Sequence[RateSweep]) -> list[str]:
    """Compare placements, each at its own best rate, within each setting of the other keys."""
    bests = [sweep.best for sweep in sweeps]
    varied = any(PLACEMENT in cell.factors for cell in bests)
    said = []
    for where, group in grouped(bests, across=[RATE, PLACEMENT]).items():
        ranked = sorted(
            (cell for cell in group if not cell.fails), key=lambda cell: cell.mean_score
        )
        if not ranked:
            said.append(within(where, "no rate in the grid trains."))
            continue
        shown = ranked if len(ranked) <= 4 else [*ranked[:3], ranked[-1]]
        parts = [
            f"{model_name(cell)} reaches {cell.measure} "
            f"{number(math.exp(cell.mean_score))} at {value_label(cell.spec.train.lr)}"
            for cell in shown
        ]
        if len(shown) < len(ranked):
            parts[-1] = f"last, {parts[-1]}"
        opening = "each at its own best rate" if varied else "at its best rate"
        said.append(within(where, f"{opening}: {'; '.join(parts)}."))
    return said
