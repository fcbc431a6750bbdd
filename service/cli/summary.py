"""A finished job's summary in the terminal."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as Grid
from rich.text import Text

from evoprune.pruning.report.summary import Summary, summarize
from evoprune.pruning.report.tables import Table
from evoprune.pruning.report.wording import Report
from evoprune.service.cli.terminal import console, text

_MOST_ROWS = 20
_TONES = {"held": "bold green", "missed": "bold red"}
_JARGON = ("MACs", "LAMP", "ERK", "global magnitude", "latency table", "divergence")


def print_summary(report: Report, folder: Path | None = None) -> None:
    screen, summary = console(), summarize(report)
    _print_answer(screen, summary)
    for name in ("comparison", "recovery", "rounds", "onnx", "groups"):
        if name in summary.tables:
            screen.print("", grid(summary.tables[name]))
    screen.print()
    skipped = summary.tables["skipped"].rows if "skipped" in summary.tables else []
    for names, reason, *time in skipped[:_MOST_ROWS]:
        screen.print(text(f"Skipped {names}: {reason}{''.join(f' ({each})' for each in time)}.", "dim"))
    for note in ["More are skipped: see report.json."] * (len(skipped) > _MOST_ROWS) + summary.notes:
        screen.print(text(note))
    for term in (each for each in _JARGON if each in summary.glossary):
        screen.print(text(f"{term}: {summary.glossary[term]}", "dim"))
    if folder:
        screen.print(text(f"The checkpoint, load.py and the reports are in {folder}"), soft_wrap=True)


def _print_answer(screen: Console, summary: Summary) -> None:
    """Held or missed, the result beside its rivals, and how to load it."""
    verdict = "" if summary.outcome == "missed" else f" ({summary.verdict})"
    screen.print(text(f"{summary.name}: {summary.headline}{verdict}.", "bold"), soft_wrap=True)
    for line in summary.budgets:
        word = "held" if line.held else "missed"
        screen.print(text(f"{word.upper()} {line.budget}. ", _TONES[word]) + text(line.words))
    screen.print("", grid(summary.beside))
    screen.print(text(" ".join(summary.beside.notes), "dim"))
    screen.print("", text("Load it, in the folder of its files:", "bold"), sep="\n")
    screen.print(text(summary.loading), soft_wrap=True)


def grid(table: Table) -> Grid:
    first, *others = _cells(table.columns)
    columns = Column(first, overflow="fold"), *(Column(each, justify="right", overflow="fold") for each in others)
    made = Grid(*columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)
    for row in table.rows[:_MOST_ROWS]:
        made.add_row(*_cells(row))
    if (more := len(table.rows) - _MOST_ROWS) > 0:
        made.add_row(f"{more} more: see report.html")
    return made


def _cells(row: list[str]) -> list[Text]:
    """What a figure has in brackets goes below it, so that a table fits 80 columns."""
    return [text(row[0]), *(text(cell.replace(" (", "\n(")) for cell in row[1:])]
