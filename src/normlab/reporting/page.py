"""The report as one HTML file that needs no network, and its short form for a notebook."""

import base64
import contextlib
import functools
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup
from platformdirs import user_cache_path

from normlab.core.errors import NormlabError, StorageError
from normlab.core.labels import value_label
from normlab.core.paths import command_line
from normlab.core.store.files import read_document, write_document
from normlab.core.text import count, number, printable
from normlab.reporting.cells import CellRuns
from normlab.reporting.figure import VIRIDIS, Figure, require_chart_library
from normlab.reporting.summary import FigureName, Summary, Table
from normlab.version import __version__

_MOST_SAMPLES, _MAIN_FIGURES = 24, 2


def render_page(
    summary: Summary, figures: Sequence[Figure], cells: Sequence[CellRuns], files: Sequence[str]
) -> str:
    """The whole page. It links to `files`, which lie beside it."""
    told = [part for chapter in summary.chapters for part in chapter.parts]
    sampled = [(cell, run) for cell in cells for run in cell.runs[:1] if run.prompt or run.sample]
    template = templates().get_template("page.html")
    return template.render(
        summary=summary,
        figures={figure.name: figure for figure in figures},
        other_figures=[figure for figure in figures if FigureName(figure.name) not in told],
        other_tables=[table for table in summary.tables if table not in told],
        charts={figure.name: figure.for_page() for figure in figures if figure.panels},
        files=files,
        vega=Markup(vega_script()) if any(figure.panels for figure in figures) else "",
        ramp=", ".join(VIRIDIS),
        samples=sampled[:_MOST_SAMPLES],
        samples_left_out=max(0, len(sampled) - _MOST_SAMPLES),
        command=command_line(summary.command),
        facts=[_data_table(cells), _settings_table(cells)] if cells else [],
        environments=_environments(cells),
        version=__version__,
    )


def render_fragment(summary: Summary, figures: Sequence[Figure], page: Path | None) -> str:
    """The short form for a notebook. Charts are images, since it may run no script."""
    images = [(f, base64.b64encode(f.to_svg().encode()).decode()) for f in figures[:_MAIN_FIGURES]]
    # A notebook's server follows a link only within its own folder.
    is_near = page and page.resolve().is_relative_to(Path.cwd())
    link = page and (
        quote(os.path.relpath(page).replace(os.sep, "/")) if is_near else page.resolve().as_uri()
    )
    template = templates().get_template("fragment.html")
    return template.render(summary=summary, images=images, link=link, page=str(page))


@functools.cache
def templates() -> jinja2.Environment:
    def finalize(value: Any) -> Any:
        return printable(value) if type(value) is str else value

    return jinja2.Environment(
        loader=jinja2.PackageLoader("normlab.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=finalize,
    )


@functools.cache
def vega_script() -> str:
    """The charts' library. It is cached, since bundling it takes seconds."""
    folder = os.environ.get("NORMLAB_CACHE") or user_cache_path("normlab")
    path = Path(folder, f"vega-{version('vl-convert-python')}.json")
    with contextlib.suppress(OSError, NormlabError):
        return str(read_document(path))
    import vl_convert

    require_chart_library()
    bundle = vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")
    script = bundle.replace("</script", "<\\/script")
    with contextlib.suppress(StorageError):
        write_document(path, script)
    return script


def _data_table(cells: Sequence[CellRuns]) -> Table:
    rows = []
    models = {target.id: (cell, target) for cell in cells if (target := cell.record.target)}
    for cell, target in list(models.values())[:_MOST_SAMPLES]:
        size = count(target.parameters, "weight")
        rows.append(["Model", f"{cell.spec.model.target}: {size}, {target.task} task"])
    for data in {cell.data.id: cell.data for cell in cells if cell.data}.values():
        specs = [cell.spec for cell in cells if cell.record.data == data.id]
        seen = max(
            s.train.steps * s.train.batch * s.train.accumulate * s.model.context for s in specs
        )
        passes = number(seen / data.train_tokens)
        capped = f"capped: {data.scored_tokens:,} scored"
        scored = capped if data.scored_tokens < data.validation_tokens else "all scored"
        rows += [
            ["Source", specs[0].data.source],
            ["SHA-256", data.sha256],
            ["Vocabulary", count(data.vocab, "token")],
            ["Training", f"{count(data.train_tokens, 'token')}; {passes} passes"],
            ["Validation", f"{count(data.validation_tokens, 'token')}; {scored}"],
            ["Baselines", ", ".join(f"{name} {number(value)}" for name, value in data.baselines)],
        ]
    return Table("Data", ["Fact", "Value"], rows)


def _settings_table(cells: Sequence[CellRuns]) -> Table:
    values: dict[str, dict[str, None]] = {}
    for cell in cells:
        for key, value in cell.record.settings.items():
            values.setdefault(key, {})[value_label(value)] = None
    used = {str(run.environment.get("kernels")): None for cell in cells for run in cell.runs}
    if values.get("train.kernels", {}).keys() == {"fast"} and "plain" in used:
        values["train.kernels"] = {"fast where they apply; these runs used the plain ones": None}
    return Table("Every setting", ["Key", "Values"], [[k, ", ".join(v)] for k, v in values.items()])


def _environments(cells: Sequence[CellRuns]) -> list[str]:
    described = (
        ", ".join(f"{name} {value_label(value)}" for name, value in run.environment.items())
        for cell in cells
        for run in cell.runs
    )
    return list(dict.fromkeys(described))
