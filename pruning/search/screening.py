"""Teaching the surrogate before the first generation, and choosing children by it."""

import math
from collections.abc import Sequence

import numpy as np

from evoprune.pruning.search.loop import Found, SearchContext
from evoprune.pruning.search.ncs import Mutation
from evoprune.pruning.search.objective import DivergenceAtCost, plausible_slope
from evoprune.pruning.search.space import LEVEL_SPACING
from evoprune.pruning.search.surrogate import Surrogate
from evoprune.pruning.tasks.scores import Array

_REACH = 3 * LEVEL_SPACING  # A survey needs only two new levels of each group.
_PER_GROUP, _MOST_SURVEYED, _WAVE = 3, 160, 64
_STRIDES = (1.0, 1.6)  # The prior holds the estimate back.
_PROPOSALS = 6


class Screen:
    def __init__(self, context: SearchContext, found: Found) -> None:
        self._space = space = context.space
        centre = space.snap(found.point if context.start is None else space.rescale(context.start, found.cost))
        self._surrogate = Surrogate(centre, space.shares(centre))
        self.state, self.restore = self._surrogate.state, self._surrogate.restore
        if saved := context.snapshots.get(step := context.step("survey")):
            self.restore(saved["learnt"])
            context.evaluator.evaluations = saved["evaluations"]
        else:
            self._survey(context, centre)
            context.snapshots.put(step, {"learnt": self.state(), "evaluations": context.evaluator.evaluations})
        dearer, cheaper = ends = np.stack([space.clip(centre + move) for move in (_REACH, -_REACH)])
        span = max(math.log(space.cost(dearer) / space.cost(cheaper)), 1e-9)
        self.objective = DivergenceAtCost(found.cost, plausible_slope(np.diff(self._surrogate.predict(ends))[0] / span))

    def _survey(self, context: SearchContext, centre: Array) -> None:
        """Score points at which every group is moved at once, which tells more per score than moving one."""
        space, count = self._space, min(_PER_GROUP * (len(centre) + 2), _MOST_SURVEYED)
        moves = np.random.default_rng([context.seed, 1]).integers(-1, 2, (count, len(centre)))
        points = np.stack([centre, *(space.snap(centre + _REACH * move) for move in moves[1:])])
        wave = 2 * len(context.evaluator.pool.devices) if context.spec.time_limit else _WAVE
        log_divergence, deadline, values = DivergenceAtCost(1, slope=0), context.deadline.share(0.5), list[float]()
        while len(values) < count and not context.clock.stops(deadline):
            candidates = [space.candidate(each) for each in points[len(values) :][:wave]]
            values += context.evaluator.fitness(candidates, log_divergence)
        self._surrogate.learn(points[: len(values)], np.array(values))

    def guesses(self) -> list[Array]:
        return [self._space.rescale(self._surrogate.best(stride), self.objective.cost) for stride in _STRIDES]

    def choose(self, mutate: Mutation, point: Array, step: float, random: np.random.Generator) -> Array:
        """Of a few children, the one that is expected to do best."""
        children = np.stack([mutate(point, step, random) for _ in range(_PROPOSALS)])
        expected = self._surrogate.predict(children) + self._corrections(children)
        return children[np.where((children == point).all(1), np.inf, expected).argmin()]

    def hear(self, points: Array, fitness: Sequence[float]) -> None:
        self._surrogate.learn(points, np.array(fitness) - self._corrections(points))

    def _corrections(self, points: Array) -> Array:
        return np.array([self.objective.correction(self._space.cost(each)) for each in points])
