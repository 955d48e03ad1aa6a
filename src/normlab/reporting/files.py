"""The files of a report: results.json, the tables as CSV, the figures and those for a paper."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from normlab.core.store.folder import PAGE, Store
from normlab.core.store.outputs import write_outputs
from normlab.core.text import count
from normlab.reporting.cells import CellRuns
from normlab.reporting.figure import Figure, svg_to_png
from normlab.reporting.frames import to_csv
from normlab.reporting.page import render_page
from normlab.reporting.paper import FOLDER, paper_files
from normlab.reporting.results import Result

ResultT = TypeVar("ResultT", bound=Result)
CSV_FILES = {"runs": "results.csv", "curves": "curves.csv", "blocks": "blocks.csv"}


def write_report(
    store: Store,
    result: ResultT,
    figures: Sequence[Figure],
    warn: Callable[[str], None],
    table: str | None = None,
    cells: Sequence[CellRuns] = (),
    exports: bool = True,
) -> ResultT:
    """The page, results.json, `table` as results.csv and, with `exports`, all other files."""
    texts = {"results.json": to_json(result.to_dict())} | ({"results.csv": table} if table else {})
    frames = (name for name in result._frames if exports or name == "runs")
    texts |= {CSV_FILES[name]: to_csv(result.frame(name)) for name in frames}
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    for figure in figures if exports else ():
        svg = figure.to_svg()
        files[f"figures/{figure.name}.svg"] = svg.encode()
        files[f"figures/{figure.name}.png"] = svg_to_png(svg)
    files[PAGE] = render_page(result._summary, figures, cells, [*files]).encode(errors="replace")
    for warning in write_outputs(store, files, lambda name: not name.startswith(FOLDER)):
        warn(warning)
    return replace(result, report_path=store.out / PAGE, _figures=figures)


def write_paper(
    store: Store, result: Result, formats: Collection[str], warn: Callable[[str], None]
) -> None:
    """Write the files for a paper. Only another call with their format replaces them."""
    files = paper_files(result._figures, result._summary.tables, formats)
    endings = tuple(f".{name}" for name in formats)
    for warning in write_outputs(
        store, files, lambda n: n.startswith(FOLDER) and n.endswith(endings)
    ):
        warn(warning)
    warn(f"Wrote {count(len(files), 'file')} for a paper: {store.out / FOLDER}")


def to_json(document: Any) -> str:
    """JSON in ASCII, which survives any terminal's encoding."""
    return json.dumps(document, indent=1, allow_nan=False) + "\n"
