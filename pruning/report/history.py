"""Each member's fitness by generation, thinned so that a long search stays small."""

from typing import Any

from evoprune.pruning.runtime.events import Event

_MOST_VALUES, _LEAST_ROWS = 4000, 20


class SearchHistory:
    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows

    def add(self, event: Event) -> None:
        """Generations that a resumed job repeats are kept once."""
        if event.kind != "generation":
            return
        number, members = event.data["round"], event.data["member_fitness"]
        if self.rows and (number, event.generation) <= (self.rows[-1]["round"], self.rows[-1]["generation"]):
            return
        self.rows.append({"round": number, "generation": event.generation, "member_fitness": members})
        if len(self.rows) > max(_MOST_VALUES // len(members), _LEAST_ROWS):
            del self.rows[min(range(1, len(self.rows) - 1), key=self._gap_without)]

    def _gap_without(self, index: int) -> float:
        before, after = self.rows[index - 1], self.rows[index + 1]
        return after["generation"] - before["generation"] if before["round"] == after["round"] else float("inf")
