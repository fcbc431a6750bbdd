"""A finished job's summary in the terminal."""

from pathlib import Path

from rich import box
from rich.table import Column
from rich.table import Table as Grid
from rich.text import Text

from evoprune.pruning.report.summary import summarize
from evoprune.pruning.report.tables import Table
from evoprune.pruning.report.wording import Report
from evoprune.service.cli.terminal import console, text

_MOST_ROWS = 20


def print_summary(report: Report, folder: Path | None = None) -> None:
    screen, summary = console(), summarize(report)
    screen.print(text(f"{summary.name}: {summary.headline} ({summary.verdict}).", "bold"), soft_wrap=True)
    for name in ("comparison", "recovery", "rounds", "onnx", "groups"):
        if name in summary.tables:
            screen.print("", _grid(summary.tables[name]))
    screen.print()
    skipped = summary.tables["skipped"].rows if "skipped" in summary.tables else []
    for names, reason, *time in skipped[:_MOST_ROWS]:
        screen.print(text(f"Skipped {names}: {reason}{''.join(f' ({each})' for each in time)}.", "dim"))
    for note in ["More are skipped: see report.json."] * (len(skipped) > _MOST_ROWS) + summary.notes:
        screen.print(text(note))
    if folder:
        screen.print(text(f"The checkpoint, load.py and the reports are in {folder}"), soft_wrap=True)


def _grid(table: Table) -> Grid:
    first, *others = _cells(table.columns)
    columns = Column(first, overflow="fold"), *(Column(each, justify="right", overflow="fold") for each in others)
    grid = Grid(*columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)
    for row in table.rows[:_MOST_ROWS]:
        grid.add_row(*_cells(row))
    if (more := len(table.rows) - _MOST_ROWS) > 0:
        grid.add_row(f"{more} more: see report.html")
    return grid


def _cells(row: list[str]) -> list[Text]:
    """What a figure has in brackets goes below it, so that a table fits 80 columns."""
    return [text(row[0]), *(text(cell.replace(" (", "\n(")) for cell in row[1:])]
