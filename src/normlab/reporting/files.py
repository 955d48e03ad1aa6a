"""The files of a report: results.json, results.csv and the figures."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from normlab.analysis.cells import CellRuns
from normlab.reporting.figure import Figure, svg_to_png
from normlab.reporting.page import render_page
from normlab.reporting.results import Result
from normlab.reporting.summary import printable
from normlab.store.folder import Store
from normlab.store.outputs import write_outputs

ResultT = TypeVar("ResultT", bound=Result)
PAGE = "report.html"
_MEASURED = ("loss", "perplexity", "bits_per_byte", "grad_ratio", "initial_loss", "steps_trained")
_CSV_FIELDS = ("seed", "status", *_MEASURED, "resumed_from_step", "seconds", "id", "error")
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_report(
    store: Store,
    result: ResultT,
    figures: Sequence[Figure],
    warn: Callable[[str], None],
    table: str | None = None,
    cells: Sequence[CellRuns] = (),
    exports: bool = True,
) -> ResultT:
    """The page, results.json, `table` as results.csv and, with `exports`, each figure's files."""
    texts = {"results.json": to_json(result.to_dict())} | ({"results.csv": table} if table else {})
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    for figure in figures if exports else ():
        svg = figure.to_svg()
        files[f"figures/{figure.name}.svg"] = svg.encode()
        files[f"figures/{figure.name}.png"] = svg_to_png(svg)
    files[PAGE] = render_page(result._summary, figures, cells, [*files]).encode(errors="replace")
    for warning in write_outputs(store, files):
        warn(warning)
    return replace(result, report_path=store.out / PAGE, _figures=figures)


def to_json(document: Any) -> str:
    """ASCII, so that it survives any terminal's encoding."""
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def to_csv(runs: Sequence[dict[str, Any]]) -> str:
    factors = list(dict.fromkeys(key for run in runs for key in run["factors"]))
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow([*factors, *_CSV_FIELDS])
    for run in runs:
        row = [*map(run["factors"].get, factors), *map(run.get, _CSV_FIELDS)]
        table.writerow(map(_inert, row))
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text[:1] == "\t" else text
