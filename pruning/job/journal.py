"""What a job says as it goes, and keeps of that for its report."""

from dataclasses import replace
from typing import Any

from evoprune.pruning.report.history import SearchHistory
from evoprune.pruning.runtime.events import Event, Listener, Phase


class Journal:
    def __init__(self, emit: Listener, earlier: dict[str, Any]) -> None:
        """`earlier` is a snapshot's `state`, or empty."""
        self._emit = emit
        self._phase: Phase = "check"
        self.warnings: list[str] = earlier.get("warnings", [])
        self.history = SearchHistory(earlier.get("history", []))
        self.plan: dict[str, Any] = {}  # goes with the search's first event, so that the later ones can be charted

    def state(self) -> dict[str, Any]:
        return {"warnings": self.warnings, "history": self.history.rows}

    def tell(self, event: Event) -> None:
        if event.phase == "search" and self.plan:
            event, self.plan = replace(event, data=event.data | {"plan": self.plan}), {}
        self._phase = event.phase
        self.history.add(event)
        self._emit(event)

    def warn(self, notes: list[str]) -> None:
        """Each only once."""
        for note in sorted(set(notes) - set(self.warnings)):
            self.warnings.append(note)
            self._emit(Event(self._phase, "warning", note))
