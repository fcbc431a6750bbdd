"""What a job says as it goes, and keeps of that in its snapshot and for its report."""

import math
from dataclasses import replace
from typing import Any

from evoprune.pruning.runtime.events import Event, Listener, Phase
from evoprune.pruning.runtime.snapshots import Snapshot
from evoprune.pruning.runtime.usage import Usage

_MOST_VALUES, _LEAST_ROWS = 4000, 20  # of the history, so that a long search's report stays small


class Journal:
    def __init__(self, emit: Listener, snapshot: Snapshot, usage: Usage) -> None:
        self._emit, self.usage = emit, usage
        self._phase: Phase = "check"
        self.warnings = snapshot.warnings
        self.history = snapshot.history  # each member's fitness by generation
        self.axes: dict[str, Any] = {}  # of the charts. They go with the search's first event.

    def tell(self, event: Event) -> None:
        if event.phase == "search" and self.axes:
            event, self.axes = replace(event, data=event.data | {"plan": self.axes}), {}
        self._phase = event.phase
        self.usage.enter(event.phase)
        if event.kind == "generation":
            self._add_generation(event)
        self._emit(event)

    def warn(self, warnings: list[str]) -> None:
        """Each only once."""
        for warning in sorted(set(warnings) - set(self.warnings)):
            self.warnings.append(warning)
            self._emit(Event(self._phase, "warning", warning))

    def _add_generation(self, event: Event) -> None:
        rows, number, members = self.history, event.data["round"], event.data["member_fitness"]
        if rows and (number, event.generation) <= (rows[-1]["round"], rows[-1]["generation"]):
            return  # A resumed job repeats those since its last snapshot.
        rows.append({"round": number, "generation": event.generation, "member_fitness": members})
        if len(rows) > max(_MOST_VALUES // len(members), _LEAST_ROWS):
            del rows[min(range(1, len(rows) - 1), key=self._gap_without)]

    def _gap_without(self, index: int) -> float:
        before, after = self.history[index - 1], self.history[index + 1]
        return after["generation"] - before["generation"] if before["round"] == after["round"] else math.inf
