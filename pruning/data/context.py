"""What the readers of one job share, and what they give back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evoprune.pruning.data.examples import Examples
from evoprune.pruning.data.tables import Table, read_table
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.spec.job import JobSpec


@dataclass(frozen=True)
class RawDataset:
    """One data field as it was read, before it is adapted to the model."""

    examples: Examples
    labels: list[str] | None = None  # as the file writes them, where `y` is yet to be made
    folders: set[str] = field(default_factory=set)  # of an image folder: its classes


@dataclass
class ReadingContext:
    """`data` is read first, and settles the task, the columns and the window for the other fields."""

    spec: JobSpec
    model: Any
    pretrained: Pretrained
    notes: list[str]
    task: str | None  # as far as the spec, the model and the kind of file tell
    settled: dict[str, Any] = field(default_factory=dict)  # the spec's fields that reading used, with their values

    def table(self, path: Path, source: str) -> Table:
        return read_table(path, source, self.spec.encoding, self.spec.seed, self.notes)
