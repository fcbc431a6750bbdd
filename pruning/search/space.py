"""The space that is searched. A point holds each group's log density; its cost is the number of weights it keeps."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from pruning.errors import SpecError, listing, suggest
from pruning.evaluation.candidates import Candidate
from pruning.evaluation.workload import Workload
from pruning.metrics.catalog import Array
from pruning.models.groups import Group
from pruning.models.weights import Weight
from pruning.search.sharing import Sharing, sharing_in
from pruning.spec.job import JobSpec
from pruning.spec.quantities import parse_target

LEVEL_SPACING = math.log(2) / 6


class Space:
    def __init__(
        self, weights: list[Weight], groups: list[Group], sharing: list[Sharing], bounds: tuple[float, float]
    ) -> None:
        lowest, highest = bounds
        self._groups, self._sharing = groups, sharing
        self.names = [group.name for group in groups]
        self.sizes = self.by_group([weight.size for weight in weights])
        nonzero = self.by_group([weight.nonzero for weight in weights])
        tensors = self.by_group([1] * len(weights))  # No layer is ever emptied.
        self._most = np.clip(np.floor(self.sizes * (1 - lowest) + 1e-9), tensors, nonzero)
        self._least = np.clip(np.ceil(self.sizes * (1 - highest) - 1e-9), tensors, self._most)
        self._low, self._high = np.log(self._least / self.sizes), np.log(self._most / self.sizes)
        self.dense_cost = int(nonzero.sum())
        self.least_cost, self.most_cost = int(self._least.sum()), int(self._most.sum())

    @classmethod
    def of(cls, workload: Workload, bounds: tuple[float, float]) -> Self:
        return cls(workload.weights, workload.groups, [sharing_in(each, workload) for each in workload.groups], bounds)

    @classmethod
    def for_spec(cls, spec: JobSpec, workload: Workload) -> Self:
        """The search space, once the spec is known to be satisfiable in it."""
        space = cls.of(workload, spec.rate_bounds)
        if spec.initial_rate is not None:
            space.initial_rates(spec.initial_rate, np.zeros(len(space.names)))
        if spec.target and space.dense_cost * parse_target(spec.target) + 1e-6 < space.least_cost:
            raise SpecError(
                f"target: {spec.target} is out of reach. At most {space.dense_cost / space.least_cost:.4g}x is "
                "possible, since each group keeps a weight, within bounds. Lower the target or widen the bounds."
            )
        return space

    def by_group(self, values: Sequence[float]) -> Array:
        """The sum of one value per weight over each group."""
        return np.array([sum(values[index] for index in group.members) for group in self._groups], dtype=np.float64)

    def point(self, rates: Sequence[float] | Array) -> Array:
        return self.clip(np.log(np.maximum(1 - np.asarray(rates), 1e-300)))

    def clip(self, point: Array) -> Array:
        return np.clip(point, self._low, self._high)

    def cost(self, point: Array) -> float:
        return float((self.sizes * np.exp(self.clip(point))).sum())

    def rescale(self, point: Array, cost: float) -> Array:
        """Multiply all densities by one factor, as far as the bounds let each go, to reach `cost`."""
        low, high = float((self._low - point).min()), float((self._high - point).max())
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (low, middle) if self.cost(point + middle) > cost else (middle, high)
        return self.clip(point + low)

    def snap(self, point: Array) -> Array:
        """The nearest levels."""
        return np.where(point >= self._high, self._high, self.clip(np.round(point / LEVEL_SPACING) * LEVEL_SPACING))

    def candidate(self, point: Array) -> Candidate:
        return self._counted(np.round(self.sizes * np.exp(self.clip(point))))

    def candidate_at(self, point: Array, cost: float) -> Candidate:
        """The point rescaled to keep exactly `cost` weights, rounded down, or as near as the bounds allow."""
        total = min(max(math.floor(cost + 1e-6), self.least_cost), self.most_cost)
        exact = self.sizes * np.exp(self.rescale(point, total))
        keeps = np.clip(np.floor(exact + 1e-6), self._least, self._most)
        open_groups = [group for group in np.argsort(keeps - exact, kind="stable") if keeps[group] < self._most[group]]
        keeps[open_groups[: max(0, total - int(keeps.sum()))]] += 1
        return self._counted(keeps)

    def initial_rates(self, given: float | dict[str, float], default: Array) -> Array:
        """`initial_rate` by group. Groups that a map leaves out get `default`."""
        if not isinstance(given, dict):
            return np.full(len(self.names), given)
        for name in given:
            if name not in self.names:
                raise SpecError(
                    f"initial_rate: '{name}' is not a group.{suggest(name, self.names)} "
                    f"The groups are {listing(self.names)}."
                )
        return np.array([given.get(name, rate) for name, rate in zip(self.names, default, strict=True)])

    def _counted(self, keeps: Array) -> Candidate:
        shares: dict[int, int] = {}
        for group, share, keep in zip(self._groups, self._sharing, keeps, strict=True):
            shares |= zip(group.members, share(int(keep)), strict=True)
        return Candidate(tuple((1 - keeps / self.sizes).tolist()), tuple(shares[index] for index in sorted(shares)))
