"""The ladder: one point scaled to a row of costs, from cautious to bold."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from evoprune.pruning.evaluation.candidates import Candidate, Evaluator
from evoprune.pruning.evaluation.rungs import Rung, build_branch, build_rung
from evoprune.pruning.runtime.clock import Clock, Deadline
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.workload import Keeps
from evoprune.pruning.search.space import Space
from evoprune.pruning.tasks.scores import Array

RUNG_SPACING = -math.log(0.95)
_HURRIED_START = 16  # rungs before the centre
_TIME_SHARE = 0.22  # of what remains, for one wave of rungs
Recipe = Callable[[Candidate, Path, Deadline, Replica], Rung]


def ladder_through(space: Space, point: Array, cost: float, boldest: bool) -> tuple[list[Candidate], int]:
    """Candidates about 5% apart in cost, over all that the bounds allow, and the position of the one at `cost`."""
    above = math.ceil(math.log(max(space.most_cost / cost, 1)) / RUNG_SPACING)
    below = 0 if boldest else math.ceil(math.log(max(cost / space.least_cost, 1)) / RUNG_SPACING)
    scaled = (space.candidate_at(point, cost * math.exp(-RUNG_SPACING * step)) for step in range(-above, below + 1))
    by_cost = {candidate.cost: candidate for candidate in scaled if candidate.cost < space.dense_cost}
    return list(by_cost.values()), max(0, sum(each > cost + 1e-6 for each in by_cost) - (cost < space.least_cost))


def thinned(count: int, centre: int, most: float = math.inf) -> list[int]:
    """Every position near `centre`, and ever fewer on the way there, for a ladder that is climbed rung by rung.

    If there is time for no more than `most` rungs, about that many lead up to the centre.
    """
    positions, gap = list(range(max(centre - 4, 0), count)), 2.0
    while positions and positions[0] > 0:
        positions.insert(0, max(positions[0] - int(gap), 0))
        gap *= 1.7
    if most >= sum(position <= centre for position in positions):
        return positions
    behind = np.geomspace(_HURRIED_START, 2, max(int(most), 2)).round() - 2
    return sorted({max(centre - int(each), 0) for each in behind} | set(range(centre, count)))


class Builder:
    """Builds a rung when it is first needed. Its weights follow from its rates and its recipe, whenever that is."""

    def __init__(self, evaluator: Evaluator, clock: Clock, refit_seconds: float) -> None:
        self._pool, self._clock, self._branches = evaluator.pool, clock, evaluator.workload.branches
        self.built: dict[Keeps, Rung] = {}
        self.recipes: dict[Keeps, Recipe] = {}  # for the rungs that are not refitted from the dense model
        self.wave_seconds = 0.0  # for two rungs, without their distillation
        self.rung_seconds = 1e-3  # of wall time for each rung of a wave, with it
        # Several waves of thorough refits must fit.
        self.thorough = not clock.stops(clock.share(_TIME_SHARE), refit_seconds)

    def branch(self, trunk: Candidate, candidates: Sequence[Candidate]) -> None:
        """Have those of the candidates that allow it cut from the trunk, if it has something to hand down.

        A hurried one may have skipped refits, which its branches would have no time for either.
        """
        rung = self.built.get(trunk.keeps)
        if self._branches and rung and rung.sound and rung.distilled and not (rung.hurried or rung.trunk):
            self.recipes |= {c.keeps: partial(build_branch, rung) for c in candidates if c.can_branch_from(trunk)}

    def build(self, candidates: Sequence[Candidate]) -> list[Rung]:
        new = list({each.keeps: each for each in candidates if each.keeps not in self.built}.values())
        calls, turns = [], math.ceil(len(new) / len(self._pool.devices))
        for index, each in enumerate(new):
            path = self._pool.scratch / f"rung-{len(self.built) + index}.safetensors"
            deadline = self._clock.share(_TIME_SHARE * (1 + index // len(self._pool.devices)) / turns)
            calls.append(
                partial(self.recipes.get(each.keeps, partial(build_rung, None, self.thorough)), each, path, deadline)
            )
        started = time.time()
        for rung in self._pool.run(calls):
            self.rung_seconds = (time.time() - started) / turns / min(len(self._pool.devices), 2)
            self.built[rung.candidate.keeps] = rung
            self._clock.intervened |= rung.hurried
            self.wave_seconds = rung.fixed_seconds * math.ceil(2 / len(self._pool.devices))
        return [self.built[each.keeps] for each in candidates]
