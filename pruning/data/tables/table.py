"""A table's cells, by column."""

from dataclasses import dataclass

from evoprune.pruning.spec.errors import SpecError


@dataclass(frozen=True)
class Table:
    columns: dict[str, list[str]]  # Values are text, and a missing one is empty.
    lines: list[int]  # where each row stands in the file
    source: str

    def filled(self, column: str) -> list[str]:
        if "" in (values := self.columns[column]):
            raise SpecError(
                f"{self.source}: {values.count('')} rows have no '{column}', the first in line "
                f"{self.lines[values.index('')]}. Fill or remove them."
            )
        return values
