"""A job's events as a progress bar on standard error, or as plain lines where that is no terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.table import Column

from evoprune.pruning.runtime.events import Event, Kind, Listener, Phase
from evoprune.service.cli.terminal import console, text
from evoprune.service.progress import Progress

if TYPE_CHECKING:
    from evoprune.service.records import EventRecord

_LINE_EVERY = 10  # generations


def as_event(row: "EventRecord") -> Event:
    return Event(cast(Phase, row.phase), cast(Kind, row.kind), row.message, row.generation, row.data)


@contextmanager
def show_progress(visible: bool = True) -> Iterator[Listener]:
    if not visible:
        yield lambda event: None
        return
    screen = console(stderr=True)
    message = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True))
    columns = SpinnerColumn(), BarColumn(16), TimeElapsedColumn(), message
    with Bar(
        *columns, console=screen, expand=True, transient=True, redirect_stdout=False, disable=not screen.is_terminal
    ) as bar:
        task, progress, warned = bar.add_task("Starting", total=1), Progress(), set[str]()

        def show(event: Event) -> None:
            if event.kind == "status":  # The command itself says how the job has ended.
                if event.data["status"] == "queued":
                    screen.print(text(event.message), soft_wrap=True)
                return
            if event.kind == "warning":
                if event.message not in warned:  # A new attempt may repeat the last one's.
                    screen.print(text(f"Warning: {event.message}", "yellow"), soft_wrap=True)
                warned.add(event.message)
                return
            bar.update(task, completed=progress.after(event)["done"], description=text(event.message).plain)
            worth_a_line = (event.generation or 0) % _LINE_EVERY == 0 and event.data.get("done", 0.5) == 0.5
            if event.kind == "round" or (worth_a_line and event.kind != "estimate" and not screen.is_terminal):
                screen.print(text(f"[{event.phase}] {event.message}"), soft_wrap=True)

        yield show
