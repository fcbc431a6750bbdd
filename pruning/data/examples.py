"""A set of examples, and how its rows reach the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pruning.models.outputs import ModelInput

PADDING = -100  # PyTorch's ignore_index
Rows = Tensor | slice


@dataclass(frozen=True)
class Batch:
    x: ModelInput
    y: Tensor | None
    rows: Rows  # of the examples

    @property
    def targets(self) -> Tensor:
        assert self.y is not None
        return self.y

    def to(self, device: torch.device) -> "Batch":
        return replace(self, x=self.x.to(device), y=None if self.y is None else self.y.to(device))


@dataclass(frozen=True)
class Form:
    """Rows that the model takes as they are. Text has forms of its own."""

    def divide(self, examples: "Examples", batch_size: int) -> Sequence[Rows]:
        """Batches of nearly equal size: a last one of a single row would trip models that squeeze."""
        count = max(1, min(math.ceil(len(examples) / batch_size), len(examples) // 2))
        size, larger = divmod(len(examples), count)
        edges = [index * size + min(index, larger) for index in range(count + 1)]
        return [slice(edges[index], edges[index + 1]) for index in range(count)]

    def epoch(self, examples: "Examples", batch_size: int, generator: torch.Generator) -> Sequence[Rows]:
        """The batches of one pass of training. Every epoch has equally many."""
        order = torch.randperm(len(examples), generator=generator)
        return [order[rows] for rows in self.divide(examples, batch_size)]

    def batch(self, examples: "Examples", rows: Rows) -> Batch:
        return Batch(examples.x[rows], None if examples.y is None else examples.y[rows], rows)


@dataclass(frozen=True)
class Examples:
    x: Tensor  # [rows, ...]
    y: Tensor | None  # [rows, ...]; calibration needs none
    source: str  # how messages name it, as in "data 'valid.npz'"
    given: Tensor | None = None  # `y` as the user gave it, for their own scoring function
    form: Form = field(default_factory=Form)
    running: bool = False  # whether each row goes on where the one before it ends
    references: tuple[str, ...] = ()  # of parallel text: each row's translation, with its unknown words

    def __len__(self) -> int:
        return len(self.x)

    @property
    def targets(self) -> Tensor:
        assert self.y is not None, f"{self.source} has no targets"
        return self.y

    def take(self, rows: Sequence[int]) -> "Examples":
        index = torch.tensor(rows, dtype=torch.long)
        y, given = (None if each is None else each[index] for each in (self.y, self.given))
        running = self.running and bool((index.diff() > 0).all())
        references = tuple(self.references[row] for row in rows) if self.references else ()
        return replace(self, x=self.x[index], y=y, given=given, running=running, references=references)

    def batches(self, batch_size: int) -> list[Batch]:
        return [self.form.batch(self, rows) for rows in self.form.divide(self, batch_size)]
