"""The files of a report: results.json, the tables as CSV, the figures and those for a paper."""

import base64
import json
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from normlab.core.machine import usable_cores
from normlab.core.store.folder import PAGE, Store
from normlab.core.store.outputs import write_outputs
from normlab.core.text import count
from normlab.reporting import painter
from normlab.reporting.cells import CellRuns
from normlab.reporting.figure import DrawingError, Figure, require_chart_library
from normlab.reporting.frames import to_csv
from normlab.reporting.page import render_page
from normlab.reporting.paper import FOLDER, paper_files
from normlab.reporting.results import Result

ResultT = TypeVar("ResultT", bound=Result)
CSV_FILES = {"runs": "results.csv", "curves": "curves.csv", "blocks": "blocks.csv"}
_PANELS_A_PAINTER = 40  # fewer are drawn before another process has started


def write_report(
    store: Store,
    result: ResultT,
    figures: Sequence[Figure],
    warn: Callable[[str], None],
    table: str | None = None,
    cells: Sequence[CellRuns] = (),
    exports: bool = True,
) -> ResultT:
    """Write the page, results.json, `table` as results.csv and, with `exports`, all other files."""
    summary = result._summary
    with ThreadPoolExecutor(1) as aside:  # the tables are made while other processes paint
        painting = aside.submit(list, _painted(figures) if exports else ())
        files = _data_files(result, table, exports)
    try:
        for figure, svg, png in painting.result():
            files |= {f"figures/{figure.name}.svg": svg.encode(), f"figures/{figure.name}.png": png}
        page = render_page(summary, figures, cells, [*files])
    except DrawingError as error:
        warn(str(error))
        summary = replace(summary, notes=[*dict.fromkeys([*summary.notes, str(error)])])
        page = render_page(summary, [each for each in figures if each.drawings], cells, [*files])
    files[PAGE] = page.encode(errors="replace")
    for warning in write_outputs(store, files, lambda name: not name.startswith(FOLDER)):
        warn(warning)
    return replace(result, report_path=store.out / PAGE, _figures=figures)


def _data_files(result: Result, table: str | None, exports: bool) -> dict[str, bytes]:
    texts = {"results.json": to_json(result.to_dict())} | ({"results.csv": table} if table else {})
    frames = (name for name in result._frames if exports or name == "runs")
    texts |= {CSV_FILES[name]: to_csv(result.frame(name)) for name in frames}
    return {name: text.encode(errors="replace") for name, text in texts.items()}


def _painted(figures: Sequence[Figure]) -> Iterator[tuple[Figure, str, bytes]]:
    """Each figure with its SVG and its PNG. Many panels are shared out among processes."""
    require_chart_library()
    painters = min(usable_cores(), sum(len(each.panels) for each in figures) // _PANELS_A_PAINTER)
    if painters < 2:
        for figure in figures:
            yield figure, (svg := figure.to_svg()), painter.svg_to_png(svg)
        return

    def paint(share: Sequence[Figure]) -> list[tuple[Figure, str, bytes]]:
        sheets = json.dumps([figure.for_painter() for figure in share]).encode()
        command = [sys.executable, "-P", painter.__file__]
        done = subprocess.run(command, input=sheets, capture_output=True)
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise DrawingError(f"The chart library failed with code {done.returncode}. {said}")
        drawn = zip(share, json.loads(done.stdout), strict=True)
        return [(figure, svg, base64.b64decode(png)) for figure, (svg, png) in drawn]

    by_size = sorted(figures, key=lambda figure: -len(figure.panels))
    with ThreadPoolExecutor(painters) as pool:
        for share in pool.map(paint, [by_size[first::painters] for first in range(painters)]):
            yield from share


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
