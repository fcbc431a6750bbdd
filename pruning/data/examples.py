"""A set of examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Examples:
    x: Tensor  # [rows, ...]
    y: Tensor | None  # [rows, ...]; calibration needs none
    source: str  # how messages name it, as in "data 'valid.npz'"
    given: Tensor | None = None  # `y` as the user gave it, for their own scoring function; stays on the CPU

    def __len__(self) -> int:
        return len(self.x)

    @property
    def targets(self) -> Tensor:
        assert self.y is not None, f"{self.source} has no targets"
        return self.y

    def take(self, rows: Sequence[int]) -> "Examples":
        index = torch.tensor(rows, dtype=torch.long)
        y, given = (None if each is None else each[index] for each in (self.y, self.given))
        return replace(self, x=self.x[index], y=y, given=given)

    def to(self, device: torch.device) -> "Examples":
        return replace(self, x=self.x.to(device), y=None if self.y is None else self.y.to(device))


def batches(tensor: Tensor, batch_size: int) -> tuple[Tensor, ...]:
    """Batches of nearly equal size: a last one of a single row would trip models that squeeze."""
    return tensor.tensor_split(max(1, min(math.ceil(len(tensor) / batch_size), len(tensor) // 2)))
