"""A result as words, tables and figures, ready for a page, a terminal or a notebook."""

from dataclasses import dataclass, field

from normlab.core.labels import value_label
from normlab.core.paths import command_line
from normlab.reporting.finding import Answer


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    note: str = ""
    alarming: frozenset[int] = frozenset()  # rows to draw the eye to

    @property
    def is_wide(self) -> bool:
        """True if it is too wide for a phone, by its columns or by a long word among several."""
        words = (word for row in self.rows for cell in row for word in cell.split())
        return len(self.headers) + any(len(word) > 20 for word in words) > 4


@dataclass(frozen=True)
class Chapter:
    """A part of a page's story: paragraphs, tables and figures' names, in reading order."""

    title: str
    parts: list["str | Table | FigureName"]


@dataclass(frozen=True)
class FigureName:
    name: str


@dataclass(frozen=True)
class Summary:
    title: str
    finding: Answer
    tables: list[Table]
    notes: list[str]
    command: list[str] = field(default_factory=list)
    study_file: str = ""  # TOML that repeats the study
    paste: str = ""  # settings that the result recommends
    alert: Answer | None = None  # comes before all else
    chapters: list[Chapter] = field(default_factory=list)  # on the page only
    curves: dict[str, list[float]] = field(default_factory=dict)  # of the loss; in a terminal only
    fitting_command: str = ""  # in place of one that is over its budget
    is_alarming: bool = False
    updated: float | None = None  # when a watched run last sent news
    is_running: bool = False

    @property
    def next_purpose(self) -> str:
        return "This fits" if self.fitting_command else "To vary the learning rate"

    @property
    def next_command(self) -> str | None:
        """The same study within its budget, or over the rates that its finding suggests."""
        if self.fitting_command:
            return self.fitting_command
        rates = ", ".join(map(value_label, self.finding.rates_to_try))
        return command_line([*self.command, "--set", f"train.lr=[{rates}]"]) if rates else None
