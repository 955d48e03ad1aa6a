"""What the Python functions return. A result's fields are its JSON document."""

import copy
import io
import os
import webbrowser
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from rich.console import Console

from normlab.core.errors import InputError, suggest
from normlab.core.paths import command_line, user_path
from normlab.core.records import COLLAPSE_MARGIN, StudyRecord, perplexity
from normlab.core.store.files import replacing
from normlab.reporting.cells import CellRuns, Estimate
from normlab.reporting.figure import Figure, Spec
from normlab.reporting.frames import Frame, Frames, run_fields, study_frames
from normlab.reporting.page import render_fragment
from normlab.reporting.painter import svg_to_png
from normlab.reporting.paper import to_pdf
from normlab.reporting.summary import Summary
from normlab.reporting.terminal import show_summary
from normlab.version import FORMAT


class Plot:
    """One figure of a result, to show in a notebook, to save or to restyle."""

    def __init__(self, figure: Figure) -> None:
        self._figure = figure
        self.name, self.title, self.caption = figure.name, figure.title, figure.caption

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Save it as .svg or .png, or as .pdf at a column's width with bands for the seeds."""
        file = user_path(path)
        writers = {
            ".svg": lambda: self._figure.to_svg().encode(),
            ".png": lambda: svg_to_png(self._figure.to_svg()),
            ".pdf": lambda: to_pdf(self._figure),
        }
        if file.suffix.lower() not in writers:
            raise InputError(f"Cannot save a figure as {file.name}. Use .svg, .png or .pdf.")
        with replacing(file) as partial:
            partial.write_bytes(writers[file.suffix.lower()]())
        return file

    def to_vega_lite(self) -> Spec:
        """The specification with its data, to restyle."""
        if not self._figure.panels:
            raise InputError(f"The figure {self.name} is a drawing. Use its save(path).")
        return self._figure.sheet()

    def _repr_svg_(self) -> str:
        return self._figure.to_svg()

    def __repr__(self) -> str:
        return f"<normlab figure {self.name!r}: {self.title}>"


class EstimateFields(TypedDict):
    value: float | None
    interval: list[float | None] | None
    seeds: int


@dataclass(frozen=True, repr=False, kw_only=True)
class Result:
    """A finding with its tables. It prints as text, and shows with its charts in a notebook."""

    _summary: Summary
    _figures: Sequence[Figure] = ()
    _frames: Frames = field(default_factory=dict, compare=False)
    report_path: Path | None = None
    format: int = FORMAT

    def to_dict(self) -> dict[str, Any]:
        """The document that the command prints with --json."""
        names = (each.name for each in fields(self) if not each.name.startswith("_"))
        return {name: getattr(self, name) for name in names if name != "report_path"}

    def frame(self, name: str = "runs") -> Frame:
        """`runs`, `curves` or `blocks`, as columns for pandas.DataFrame or polars.DataFrame."""
        if name not in self._frames:
            hint = suggest(name, self._frames) if self._frames else "It has none."
            raise InputError(f"This result has no frame {name!r}. {hint}")
        return self._frames[name]()

    def figure(self, name: str) -> Plot:
        """One of the report's figures, by the name of its file."""
        figures = {figure.name: figure for figure in self._figures}
        if name not in figures:
            names = ", ".join(figures) or "none"
            raise InputError(f"This result has no figure {name!r}. It has: {names}.")
        return Plot(figures[name])

    def open(self) -> bool:
        """Open the report in a browser. Returns whether there was one."""
        if self.report_path is None:
            raise InputError("This result has no report, because nothing was written.")
        return webbrowser.open(self.report_path.resolve().as_uri())

    def show(self, console: Console) -> None:
        show_summary(console, self._summary)

    def __repr__(self) -> str:
        text = io.StringIO()
        self.show(Console(file=text, width=160, force_jupyter=False, force_terminal=False))
        return text.getvalue().strip()

    def _repr_html_(self) -> str:
        return render_fragment(self._summary, self._figures, self.report_path)

    if not TYPE_CHECKING:  # a type checker would take any name for a field

        def __getattribute__(self, name: str) -> Any:
            """Lists and dicts are copies, so that editing one leaves the result as it was."""
            value = object.__getattribute__(self, name)
            is_mutable = isinstance(value, list | dict) and not name.startswith("_")
            return copy.deepcopy(value) if is_mutable else value


@dataclass(frozen=True, repr=False, kw_only=True)
class StudyResult(Result):
    study: str
    title: str
    command: str  # that repeats the study
    finding: str
    next_command: str | None  # that the finding suggests
    complete: bool  # every run has a result
    notes: list[str]
    collapse_margin: float
    # the first cell's hashes, token counts and `baselines`; null for a task
    data: dict[str, Any] | None
    datasets: list[dict[str, Any]]
    # each with its `factors`, `outcome`, `settings`, `target`, and the estimates `perplexity` and
    # `grad_ratio`. An estimate has a `value`, a 95% `interval` and its `seeds`
    cells: list[dict[str, Any]]
    # each with its `factors`, `perplexity`, `bits_per_byte` and the fields of a run
    runs: list[dict[str, Any]]
    missing: list[dict[str, Any]]


def exponentiated(estimate: Estimate | None) -> EstimateFields | None:
    """A loss as a perplexity, or a difference of losses as a ratio of perplexities."""
    if estimate is None:
        return None
    interval = None if estimate.low is None else [*map(perplexity, (estimate.low, estimate.high))]
    return {"value": perplexity(estimate.mean), "interval": interval, "seeds": estimate.seeds}


def study_result(study: StudyRecord, cells: Sequence[CellRuns], summary: Summary) -> StudyResult:
    """The fields that every kind of study has. Runs are listed seed by seed."""
    planned = [(cell, seed) for seed in study.seeds for cell in cells if seed in cell.record.runs]
    runs = [(cell, cell.stored[seed]) for cell, seed in planned if seed in cell.stored]
    return StudyResult(
        _summary=summary,
        _frames=study_frames(runs),
        study=study.name,
        title=study.title,
        command=command_line(study.command),
        finding=str(summary.finding),
        next_command=summary.next_command,
        complete=all(cell.is_done for cell in cells),
        notes=summary.notes,
        collapse_margin=COLLAPSE_MARGIN,
        data=cells[0].data.model_dump() if cells[0].data else None,
        datasets=[data.model_dump() for data in study.data.values()],
        cells=[_cell(cell) for cell in cells],
        runs=[run_fields(cell, run) for cell, run in runs],
        missing=[{"factors": c.factors, "seed": s} for c, s in planned if s not in c.stored],
    )


def _cell(cell: CellRuns) -> dict[str, Any]:
    target = cell.record.target
    return {
        "factors": cell.factors,
        "outcome": cell.outcome,
        "perplexity": exponentiated(cell.loss),
        "grad_ratio": exponentiated(cell.log_grad_ratio),
        "data": cell.record.data,
        "target": target.model_dump(exclude={"notes", "findings"}) if target else None,
        "settings": cell.record.settings,
    }
