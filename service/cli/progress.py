"""A job's events as a progress bar on standard error, or as plain lines where that is no terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

from pruning.events import Event, Listener
from service.cli.terminal import console, text

# Where each phase begins and ends on the bar, by the time that they typically take.
_SPANS = {"check": (0, 5), "calibrate": (5, 12), "search": (12, 55), "verify": (55, 95), "export": (95, 100)}
_LINE_EVERY = 10  # generations


@contextmanager
def show_progress(visible: bool = True) -> Iterator[Listener]:
    if not visible:
        yield lambda event: None
        return
    screen = console(stderr=True)
    message = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True))
    columns = SpinnerColumn(), BarColumn(16), TimeElapsedColumn(), message
    with Progress(
        *columns, console=screen, expand=True, transient=True, redirect_stdout=False, disable=not screen.is_terminal
    ) as bar:
        task = bar.add_task("Starting", total=100)

        def show(event: Event) -> None:
            start, end = _SPANS[event.phase]
            if event.kind == "warning":
                screen.print(text(f"Warning: {event.message}", "yellow"), soft_wrap=True)
                return
            if event.generation:
                start += (end - start) * event.generation // event.data["generations"]
            elif event.kind == "rung":  # How many will be tested is not known, so each covers a part of what is left.
                start = round(0.75 * bar.tasks[0].completed + 0.25 * end)
            bar.update(task, completed=start, description=event.message)
            if not screen.is_terminal and (event.generation or 0) % _LINE_EVERY == 0:
                screen.print(text(f"[{event.phase}] {event.message}"), soft_wrap=True)

        yield show
