"""Keeping a long benchmark's runs, so that it can be stopped and continued, and printing what they come to."""

import argparse
import json
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Record = dict[str, Any]


class RunLog:
    """A JSON line for each run, with its `settings` and its `figures`. With no path, nothing is kept.

    It does not know which code made a run, so start a new file when that has changed.
    """

    def __init__(self, path: Path | None) -> None:
        self._path, self._runs = path, list[Record]()
        if path:
            path.touch()  # A path that cannot be written fails now, and not after the first run.
            self._runs = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line]

    def figures(self, settings: Record, measure: Callable[[], Record]) -> Record:
        """Those of the run with these settings, which is made only if the file lacks it."""
        for run in self._runs:
            if run["settings"] == settings:
                return run["figures"]
        self._runs.append({"settings": settings, "figures": measure()})
        line = json.dumps(self._runs[-1])
        print(line, file=sys.stderr, flush=True)
        if self._path:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")
        return self._runs[-1]["figures"]


def markdown_table(columns: list[str], rows: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(cells)} |" for cells in (columns, *rows))
    return "\n".join([header, "|---" * len(columns) + "|", *body])


def comma_separated(kind: Callable[[str], T], choices: Collection[T] = ()) -> Callable[[str], list[T]]:
    """An argparse type for a list such as 0,1,2."""

    def list_of_values(text: str) -> list[T]:
        values = [kind(part) for part in text.split(",")]
        for value in values:
            if choices and value not in choices:
                raise argparse.ArgumentTypeError(f"'{value}' is not one of {', '.join(map(str, choices))}")
        return values

    return list_of_values
