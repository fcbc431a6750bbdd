"""What the search minimises."""

import math
from dataclasses import dataclass

from evoprune.pruning.evaluation.candidates import Candidate
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import probe_divergence

TYPICAL_SLOPE = 1.7


@dataclass(frozen=True)
class DivergenceAtCost:
    """The log divergence from the dense model, corrected to `cost`, which levels can only come near."""

    cost: float
    slope: float = TYPICAL_SLOPE  # how fast log divergence falls as log cost rises

    def fitness(self, replica: Replica, candidate: Candidate) -> float:
        return math.log(min(probe_divergence(replica), 1e30) + 1e-12) + self.correction(candidate.cost)

    def correction(self, cost: float) -> float:
        return self.slope * math.log(cost / self.cost)


def plausible_slope(measured: float) -> float:
    return min(max(measured, 0.5), 4.0)
