"""A space in which each group has a few options: the widths of channels, or a pattern and none."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from evoprune.pruning.evaluation.candidates import Candidate
from evoprune.pruning.models.groups import Group
from evoprune.pruning.runtime.workload import Keeps
from evoprune.pruning.search.space import Space
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.tasks.scores import Array

Picks = tuple[int, ...]  # an option of each group
_JITTER = 0.02
_LOOK_AHEAD = 4  # options: a width may be no faster than the one above it
_EDGE = 1e-9


class ChoiceSpace(Space):
    """A point stands for the options that are nearest to it. Where it lies between them decides who gives way first."""

    step_size = 0.2
    first_probes = 3, 9  # 1.4x and 2.8x

    def __init__(
        self,
        groups: list[Group],
        options: list[list[Keeps]],  # by group, in rising order: what its members keep
        sizes: Sequence[int],  # by member: what the dense model has
        price: Callable[[Keeps], float],
        bounds: tuple[float, float],
        minimized: str,
    ) -> None:
        self._groups, self._count, self.minimized = groups, len(sizes), minimized
        self.names = [group.name for group in groups]
        self.price = cache(lambda picks: price(self._keeps(picks, self.options)))
        self.dense_cost = price(self._keeps([-1] * len(groups), options))
        self.options, self._logs = list[list[Keeps]](), list[Array]()
        for group, each in zip(groups, options, strict=True):
            rates = {keeps: 1 - sum(keeps) / sum(sizes[index] for index in group.members) for keeps in each}
            within = [keeps for keeps, rate in rates.items() if bounds[0] - _EDGE <= rate <= bounds[1] + _EDGE]
            if not within and rates[each[-1]] < bounds[0]:
                raise SpecError(
                    f"bounds: {group.name} can take no rate from {bounds[0]:g} to {bounds[1]:g}. Widen them."
                )
            self.options.append(within or [each[-1]])
            self._logs.append(np.log([1 - rates[keeps] for keeps in self.options[-1]]))
        self._edges = [np.array([(a + b) / 2 for a, b in pairwise(logs)]) for logs in self._logs]
        self.low, self.high = (np.array([logs[end] for logs in self._logs]) for end in (0, -1))
        self._top = self._picks(self.high)
        self.least_cost, self.most_cost = self.cost(self.low), self.cost(self.high)
        self.least_cost = min(self.least_cost, self.most_cost)  # Timings are noisy.

    def _keeps(self, picks: Sequence[int], options: list[list[Keeps]]) -> Keeps:
        keeps: dict[int, int] = {}
        for group, own, pick in zip(self._groups, options, picks, strict=True):
            keeps |= zip(group.members, own[pick], strict=True)
        return tuple(keeps[index] for index in range(self._count))

    def _picks(self, point: Array) -> Picks:
        return tuple(int(edges.searchsorted(value)) for edges, value in zip(self._edges, point, strict=True))

    def at(self, picks: Picks) -> Array:
        return np.array([logs[pick] for logs, pick in zip(self._logs, picks, strict=True)])

    def alone(self, group: int, pick: int) -> Picks:
        """That option, with all other groups at their most."""
        return _with(self._top, group, pick)

    def nearest(self, group: int, density: float) -> int:
        """The option that keeps about this share of the group's most."""
        return int(self._edges[group].searchsorted(self.high[group] + np.log(density)))

    def cost(self, point: Array) -> float:
        return self.price(self._picks(point))

    def snap(self, point: Array) -> Array:
        return self.at(self._picks(point))

    def rescale(self, point: Array, cost: float) -> Array:
        """What is then left of the cost goes to the groups that are nearest to their next option."""
        cost *= 1 + 1e-12
        low, high = float((self.low - point).min()), float((self.high - point).max())
        for _ in range(44):
            middle = (low + high) / 2
            low, high = (low, middle) if self.cost(point + middle) > cost else (middle, high)
        point = point + low
        picks = self._picks(point)
        rising = [group for group, pick in enumerate(picks) if pick < self._top[group]]
        for group in sorted(rising, key=lambda group: self._edges[group][picks[group]] - point[group]):
            if self.price(wider := _with(picks, group, picks[group] + 1)) <= cost:
                point[group], picks = self._edges[group][picks[group]] + _EDGE, wider
        return point

    def descend(self, losses: list[Array], cost: float) -> Array:
        """From the top, always take the step that loses least for what it saves."""
        picks = self._top
        while self.price(picks) > cost:
            steps = [
                ((losses[group][lower] - losses[group][pick]) / saved, _with(picks, group, lower))
                for group, pick in enumerate(picks)
                for lower in range(max(pick - _LOOK_AHEAD, 0), pick)
                if (saved := self.price(picks) - self.price(_with(picks, group, lower))) > 0
            ]
            if not steps:
                break
            picks = min(steps)[1]
        return self.at(picks)

    def shares(self, point: Array) -> Array:
        picks = self._picks(point)
        costs = np.array([self.price(picks) - self.price(_with(picks, group, 0)) for group in range(len(picks))])
        return np.maximum(costs, 0) + 0.2 * self.price(picks) / len(picks)

    def moved(self, point: Array, groups: Sequence[int], moves: Array, random: np.random.Generator) -> Array:
        """All others are shaken a little, so that it is not always the same one that gives way."""
        picks, child = self._picks(point), self.snap(point)
        for group, move in zip(groups, moves, strict=True):
            logs, pick = self._logs[group], picks[group]
            move = abs(move) if pick == 0 else -abs(move) if pick == self._top[group] else move
            beside = logs[min(max(pick + int(np.sign(move)), 0), self._top[group])]
            child[group] = max(logs[pick] + move, beside) if move > 0 else min(logs[pick] + move, beside)
        return self.clip(child) + _JITTER * random.standard_normal(len(child))

    def candidate(self, point: Array) -> Candidate:
        picks = self._picks(point)
        rates = tuple((1 - np.exp(self.at(picks))).tolist())
        return Candidate(rates, self._keeps(picks, self.options), self.price(picks))

    def candidate_at(self, point: Array, cost: float) -> Candidate:
        return self.candidate(self.rescale(point, cost))


def _with(picks: Picks, group: int, pick: int) -> Picks:
    return (*picks[:group], pick, *picks[group + 1 :])
