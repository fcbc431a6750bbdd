"""The space of single weights, in which a group can keep any number of them."""

import math
from collections.abc import Sequence

import numpy as np

from evoprune.pruning.evaluation.candidates import Candidate
from evoprune.pruning.models.groups import Group
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.search.sharing import Sharing
from evoprune.pruning.search.space import LEVEL_SPACING, Space
from evoprune.pruning.tasks.scores import Array


class DensitySpace(Space):
    step_size = 0.4
    first_probes = 8, 18  # 2.5x and 8x

    def __init__(
        self,
        weights: list[Weight],
        groups: list[Group],
        sharing: list[Sharing],
        bounds: tuple[float, float],
        minimized: str = "weights",
    ) -> None:
        lowest, highest = bounds
        self._groups, self._sharing, self.minimized = groups, sharing, minimized
        self.names = [group.name for group in groups]
        self.sizes = self.by_group([weight.size for weight in weights])
        self._prices = self.by_group([weight.size * weight.price(minimized) for weight in weights]) / self.sizes
        nonzero = self.by_group([weight.nonzero for weight in weights])
        tensors = self.by_group([1] * len(weights))  # No layer is ever emptied.
        self._most = np.clip(np.floor(self.sizes * (1 - lowest) + 1e-9), tensors, nonzero)
        self._least = np.clip(np.ceil(self.sizes * (1 - highest) - 1e-9), tensors, self._most)
        self.low, self.high = np.log(self._least / self.sizes), np.log(self._most / self.sizes)
        self.dense_cost, self.least_cost, self.most_cost = map(self._price, (nonzero, self._least, self._most))

    def by_group(self, values: Sequence[float]) -> Array:
        """The sum of one value per weight over each group."""
        return np.array([sum(values[index] for index in group.members) for group in self._groups], dtype=np.float64)

    def _price(self, keeps: Array) -> float:
        return float((self._prices * keeps).sum())

    def shares(self, point: Array) -> Array:
        return self._prices * self.sizes * np.exp(self.clip(point))

    def cost(self, point: Array) -> float:
        return float(self.shares(point).sum())

    def rescale(self, point: Array, cost: float) -> Array:
        # The cost is linear in the factor between the shifts at which a group meets a bound.
        shifts = np.sort(np.concatenate([self.low - point, self.high - point]))
        costs = (self._prices * self.sizes * np.exp(self.clip(point + shifts[:, None]))).sum(1)
        after = int(costs.searchsorted(cost, side="right"))
        if after in (0, len(costs)):
            return self.clip(point + shifts[min(after, len(costs) - 1)])
        share = (cost - costs[after - 1]) / (costs[after] - costs[after - 1])
        factor = share + (1 - share) * math.exp(shifts[after - 1] - shifts[after])
        return self.clip(point + shifts[after] + math.log(max(factor, 1e-300)))

    def snap(self, point: Array) -> Array:
        return np.where(point >= self.high, self.high, self.clip(np.round(point / LEVEL_SPACING) * LEVEL_SPACING))

    def moved(self, point: Array, groups: Sequence[int], moves: Array, random: np.random.Generator) -> Array:
        child = point.copy()
        child[groups] += np.sign(moves) * np.ceil(np.abs(moves) / LEVEL_SPACING) * LEVEL_SPACING
        return self.clip(child)

    def candidate(self, point: Array) -> Candidate:
        return self._counted(np.round(self.sizes * np.exp(self.clip(point))))

    def candidate_at(self, point: Array, cost: float) -> Candidate:
        total = min(max(math.floor(cost + 1e-6), self.least_cost), self.most_cost)
        exact = self.sizes * np.exp(self.rescale(point, total))
        keeps = np.clip(np.floor(exact + 1e-6), self._least, self._most)
        for group in np.argsort(keeps - exact, kind="stable"):
            keeps[group] += keeps[group] < self._most[group] and self._price(keeps) + self._prices[group] <= total
        return self._counted(keeps)

    def _counted(self, keeps: Array) -> Candidate:
        shares: dict[int, int] = {}
        for group, share, keep in zip(self._groups, self._sharing, keeps, strict=True):
            shares |= zip(group.members, share(int(keep)), strict=True)
        rates = tuple((1 - keeps / self.sizes).tolist())
        return Candidate(rates, tuple(shares[index] for index in sorted(shares)), self._price(keeps))
