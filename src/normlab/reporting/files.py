"""The files of a report: results.json, results.csv and the figures."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from normlab.reporting.figure import Figure, svg_to_png
from normlab.reporting.results import Result
from normlab.reporting.summary import printable
from normlab.store.folder import Store
from normlab.store.outputs import write_outputs

PAGE = "report.html"
_MEASURED = ("loss", "perplexity", "bits_per_byte", "grad_ratio", "initial_loss", "steps_trained")
_CSV_FIELDS = ("seed", "status", *_MEASURED, "resumed_from_step", "seconds", "id", "error")
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_report(
    store: Store, result: Result, texts: dict[str, str], figures: Sequence[Figure]
) -> list[str]:
    """Returns any warnings."""
    texts = texts | {"results.json": to_json(result.to_dict())}
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    for figure in figures:
        svg = figure.to_svg()
        files[f"figures/{figure.name}.svg"] = svg.encode()
        files[f"figures/{figure.name}.png"] = svg_to_png(svg)
    return write_outputs(store, files)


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
