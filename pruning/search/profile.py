"""The search's first guess where groups have few options: try each group alone, and assume that losses add up."""

from dataclasses import dataclass

import numpy as np

from evoprune.pruning.evaluation.candidates import Candidate
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import probe_divergence
from evoprune.pruning.search.choices import ChoiceSpace
from evoprune.pruning.search.loop import SearchContext
from evoprune.pruning.tasks.scores import Array

_DENSITIES = (0.2, 0.55)
_TINY = 1e-12


@dataclass(frozen=True)
class _Divergence:
    def fitness(self, replica: Replica, candidate: Candidate) -> float:
        return probe_divergence(replica)


def measured_losses(context: SearchContext, expected: list[Array]) -> list[Array] | None:
    """The expected loss of each option, bent to pass through what a few really lose. None if time runs out."""
    space, objective, losses = context.space, _Divergence(), []
    assert isinstance(space, ChoiceSpace)
    (floor,) = context.evaluator.fitness([space.candidate(space.high)], objective)
    for group, curve in enumerate(expected):
        if context.clock.stops(context.deadline):
            return None
        picks = sorted({max(min(space.nearest(group, each), len(curve) - 2), 0) for each in _DENSITIES})
        candidates = [space.candidate(space.at(space.alone(group, pick))) for pick in picks]
        found = np.nan_to_num(context.evaluator.fitness(candidates, objective), nan=1e6, posinf=1e6)
        # After a round the floor is above zero, and noise may put a measurement below it.
        added = np.maximum(found - floor, 0.02 * abs(floor) + _TINY)
        curve = curve + _TINY * curve.max() + 1e-300
        losses.append(curve * np.exp(np.interp(range(len(curve)), picks, np.log(added / curve[picks]))))
    return losses
