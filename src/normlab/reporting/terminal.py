"""Results as text. Nothing from a user's files is ever read as markup or as a control code."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from normlab.core.text import printable
from normlab.reporting.summary import Summary, Table

_MOST_ROWS = 60
_PIPE_WIDTH = 160


def new_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal and not console.is_jupyter:
        console.width = _PIPE_WIDTH
    return console


def say(console: Console, text: str, style: str = "") -> None:
    """Print one unbroken line, so that a path or a command can be copied."""
    console.print(_text(console, text, style), soft_wrap=True)


def show_table(console: Console, table: Table) -> None:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in table.headers:
        grid.add_column(_text(console, header), overflow="fold")
    for index, row in enumerate(table.rows[:_MOST_ROWS]):
        style = "bold dark_orange" if index in table.alarming else ""
        grid.add_row(*(_text(console, cell) for cell in row), style=style)
    console.print()
    say(console, table.title, "bold")
    console.print(grid)
    if len(table.rows) > _MOST_ROWS:
        say(console, f"... and {len(table.rows) - _MOST_ROWS:,} more rows.")
    if table.note:
        _paragraph(console, table.note, "dim")


def show_summary(console: Console, summary: Summary) -> None:
    if summary.alert:
        _paragraph(console, summary.alert.headline, "bold dark_orange")
        for detail in summary.alert.details:
            _paragraph(console, f"- {detail}")
    for table in summary.tables:
        if table is summary.tables[0] or len(table.rows) <= _MOST_ROWS:
            show_table(console, table)
    if any(summary.curves.values()):
        show_table(console, _curve_table(summary.curves, console.encoding.startswith("utf")))
    if summary.notes:
        console.print()
    for note in summary.notes:
        say(console, note, "yellow")
    console.print()
    _paragraph(console, summary.finding.headline, "bold")
    for detail in summary.finding.details:
        _paragraph(console, detail)
    if summary.next_command:
        say(console, f"{summary.next_purpose}: {summary.next_command}")
    if summary.paste:
        say(console, f"\nSettings to paste:\n{summary.paste}")


def _curve_table(curves: dict[str, list[float]], has_unicode: bool) -> Table:
    """Curves as bars on one scale. It ends at the highest start, so a divergence flattens none."""
    bars = "▁▂▃▄▅▆▇█" if has_unicode else "_.,-=+*#"
    low = min(loss for curve in curves.values() for loss in curve)
    span = max(curve[0] for curve in curves.values() if curve) - low or 1.0
    rows = [
        [label, "".join(bars[min(7, int(8 * (loss - low) / span))] for loss in curve)]
        for label, curve in curves.items()
    ]
    return Table("Training loss, first seed", ["Cell", "From the first step to the last"], rows)


def _paragraph(console: Console, text: str, style: str = "") -> None:
    console.print(_text(console, text, style), soft_wrap=not console.is_terminal)


def _text(console: Console, text: str, style: str = "") -> Text:
    encodable = printable(text)
    if not console.encoding.startswith("utf"):
        encodable = encodable.translate({ord("“"): '"', ord("”"): '"'})
        encodable = encodable.encode(console.encoding, "backslashreplace").decode(console.encoding)
    return Text(encodable, style)
