"""What a compressed model costs, from the shapes that it is left with.

Costs do not add across kinds of compression: half the width at half the density is a quarter. So each kind states the
share that it leaves of every layer, the shares are multiplied, and only then priced.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from evoprune.pruning.models.weights import Weight
from evoprune.pruning.tasks.scores import Array

FIRST_AXIS, SECOND_AXIS, VALUES = range(3)  # the columns of what remains


class CostModel(Protocol):
    def __call__(self, remaining: Array) -> float:
        """`remaining` is [layers, 3]."""


@dataclass(frozen=True)
class CountedCost:
    """In weights or multiply-adds. Zeros count as free."""

    dense: Array  # [layers]

    @classmethod
    def of(cls, weights: list[Weight], minimized: str) -> "CountedCost":
        return cls(np.array([weight.size if minimized == "weights" else weight.macs for weight in weights], float))

    def __call__(self, remaining: Array) -> float:
        return float(remaining.prod(1) @ self.dense)
