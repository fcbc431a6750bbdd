"""The result tensor: one row per member, with its best fitness and the rates that gave it."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor


class ResultTensor:
    """A view of a float64 tensor [members, 1 + groups], which may lie in shared memory.

    Only a member writes its row, and readers look between generations, so no lock is needed.
    """

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows

    @classmethod
    def empty(cls, members: int, groups: int) -> Self:
        (results := cls(torch.empty(members, 1 + groups, dtype=torch.float64))).clear()
        return results

    def rows(self) -> list[list[float]]:
        return self._rows.tolist()

    def restore(self, rows: list[list[Any]]) -> None:
        self._rows.copy_(torch.tensor([list(map(float, row)) for row in rows], dtype=torch.float64))

    def clear(self) -> None:
        self._rows.zero_()
        self._rows[:, 0] = torch.inf

    def offer(self, member: int, fitness: float, rates: Sequence[float]) -> None:
        """Keep the rates if they are the member's best so far. Lower fitness is better."""
        if fitness < self._rows[member, 0]:
            self._rows[member] = torch.tensor([fitness, *rates], dtype=torch.float64)

    @property
    def fitness(self) -> list[float]:
        return self._rows[:, 0].tolist()

    def rates(self, member: int) -> list[float]:
        return self._rows[member, 1:].tolist()

    def best(self) -> tuple[float, list[float]]:
        """The lowest fitness and its rates. The first member wins a tie."""
        member = self.fitness.index(min(self.fitness))
        return self.fitness[member], self.rates(member)
