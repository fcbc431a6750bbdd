"""A job's events as a progress bar on standard error, or as plain lines where that is no terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

from pruning.events import Event, Listener
from service.cli.terminal import console, text

# Where each phase begins and ends on the bar, by the time that they typically take.
_SPANS = {"check": (0, 5), "calibrate": (5, 12), "search": (12, 55), "verify": (55, 95), "export": (95, 100)}
_ROUND_SPANS = {"search": (0.0, 0.35), "retrain": (0.35, 1.0)}  # within one round
_ROUNDS_END = 85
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
        task, retraining = bar.add_task("Starting", total=100), False

        def show(event: Event) -> None:
            nonlocal retraining
            if event.kind == "warning":
                screen.print(text(f"Warning: {event.message}", "yellow"), soft_wrap=True)
                return
            retraining |= event.kind == "phase" and "round" in event.data
            start, end = _span(event, retraining)
            if event.generation:
                start += (end - start) * event.generation / event.data["generations"]
            elif event.kind in ("training", "round"):
                start += (end - start) * event.data.get("done", 1)
            elif event.kind == "rung":  # How many will be tested is not known, so each covers a part of what is left.
                start = round(0.75 * bar.tasks[0].completed + 0.25 * end)
            bar.update(task, completed=start, description=event.message)
            worth_a_line = (event.generation or 0) % _LINE_EVERY == 0 and event.data.get("done", 0.5) == 0.5
            if event.kind == "round" or (worth_a_line and not screen.is_terminal):
                screen.print(text(f"[{event.phase}] {event.message}"), soft_wrap=True)

        yield show


def _span(event: Event, retraining: bool) -> tuple[float, float]:
    if not retraining or event.phase == "export":
        return _SPANS[event.phase]
    if event.phase == "verify":
        return _ROUNDS_END, _SPANS["verify"][1]
    width = (_ROUNDS_END - _SPANS["search"][0]) / event.data["rounds"]
    start, end = (_SPANS["search"][0] + width * (event.data["round"] - 1 + each) for each in _ROUND_SPANS[event.phase])
    return start, end
