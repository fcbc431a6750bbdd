"""A set of examples, and how its rows reach the model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from evoprune.pruning.models.outputs import ModelInput

PADDING = -100  # PyTorch's ignore_index
Rows = Tensor | slice
_KEPT_BYTES = (128 << 20, 2 << 30)  # of each split: on the CPU, and on a GPU


@dataclass(frozen=True)
class Batch:
    x: ModelInput
    y: Tensor | None

    @property
    def targets(self) -> Tensor:
        assert self.y is not None
        return self.y

    def to(self, device: torch.device) -> "Batch":
        return replace(self, x=self.x.to(device), y=None if self.y is None else self.y.to(device))


@dataclass(frozen=True)
class Collator:
    """Rows that the model takes as they are. Text has forms of its own."""

    def divide(self, examples: "Examples", batch_size: int) -> Sequence[Rows]:
        """Batches of nearly equal size: unless asked for, one of a single row would trip models that squeeze."""
        count = max(1, min(math.ceil(len(examples) / batch_size), len(examples) // min(batch_size, 2)))
        size, larger = divmod(len(examples), count)
        edges = [index * size + min(index, larger) for index in range(count + 1)]
        return [slice(edges[index], edges[index + 1]) for index in range(count)]

    def epoch(self, examples: "Examples", batch_size: int, generator: torch.Generator) -> Sequence[Rows]:
        """The batches of one pass of training. Every epoch has equally many."""
        order = torch.randperm(len(examples), generator=generator)
        return [order[rows] for rows in self.divide(examples, batch_size)]

    def batch(self, examples: "Examples", rows: Rows) -> Batch:
        return Batch(examples.x[rows], None if examples.y is None else examples.y[rows])

    def identity(self, examples: "Examples", row: int) -> bytes:
        """Equal for equal inputs."""
        return row_bytes(examples.x[row])


def row_bytes(row: Tensor) -> bytes:
    return row.contiguous().flatten().view(torch.uint8).numpy().tobytes()


def by_length(lengths: Tensor, order: Tensor, batch_size: int, generator: torch.Generator) -> list[Tensor]:
    """Shuffled batches whose rows have one length. Rows that are near in `order` go together."""
    alike = [order[lengths[order] == length] for length in lengths.unique()]
    parts = [part for rows in alike for part in rows.tensor_split(math.ceil(len(rows) / batch_size))]
    return [parts[index] for index in torch.randperm(len(parts), generator=generator)]


@dataclass(frozen=True)
class Examples:
    x: Tensor  # [rows, ...]
    y: Tensor | None  # [rows, ...]; calibration needs none
    source: str  # how messages name it, as in "data 'valid.npz'"
    given: Tensor | None = None  # `y` as the user gave it, for their own scoring function
    collator: Collator = field(default_factory=Collator)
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

    def inputs(self, batch_size: int) -> list[ModelInput]:
        return [batch.x for batch in self.batches(batch_size)]

    def batches(self, batch_size: int, device: torch.device | None = None) -> "Batches":
        return Batches(self, self.collator.divide(self, batch_size), device)


class Batches:
    """Each is made when it is asked for. The first are then kept, as far as there is room, and so is the last."""

    def __init__(self, examples: Examples, parts: Sequence[Rows], device: torch.device | None) -> None:
        self._examples, self._parts, self._device = examples, parts, device
        self._kept: dict[int, Batch] = {}
        self._room_bytes, self._last = 0 if device is None else _KEPT_BYTES[device.type != "cpu"], -1

    def __len__(self) -> int:
        return len(self._parts)

    def order(self) -> Tensor:
        """The examples' rows as the batches give them."""
        return torch.cat([torch.arange(len(self._examples))[rows] for rows in self._parts])

    def __iter__(self) -> Iterator[Batch]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Batch:
        if index not in self._kept:
            batch = self._examples.collator.batch(self._examples, self._parts[index])
            self._kept[index] = batch = batch if self._device is None else batch.to(self._device)
            self._room_bytes -= batch.x.nbytes if isinstance(batch.x, Tensor) else 0
            if self._device is None or self._room_bytes < 0:
                self._kept.pop(self._last, None)
                self._last = index
        return self._kept[index]
