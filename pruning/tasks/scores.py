"""What a model was observed to do on a split."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
DIVERGENCE = "divergence"


@dataclass(frozen=True)
class Scores:
    """One model's observations on one split. A row (an example, or a whole window of text) is one observation."""

    sums: dict[str, Array]  # [rows]: each observation summed over the row's targets
    counts: Array  # [rows]: how many targets the row has

    def mean(self, observation: str) -> float:
        return float(self.sums[observation].sum() / self.counts.sum())

    @property
    def divergence(self) -> float:
        """Distance from the dense model's outputs; infinite where an output was not a number."""
        mean = self.mean(DIVERGENCE)
        return max(mean, 0.0) if math.isfinite(mean) else math.inf
