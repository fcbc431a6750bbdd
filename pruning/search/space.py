"""The space that is searched. A point holds each group's log density, and has a cost."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from evoprune.pruning.evaluation.candidates import Candidate
from evoprune.pruning.spec.errors import SpecError, listing, suggest
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.quantities import parse_target
from evoprune.pruning.tasks.scores import Array

LEVEL_SPACING = math.log(2) / 6
_GAINS = {"weights": "fewer prunable weights", "macs": "fewer prunable MACs", "latency": "faster by the table"}


class Space(ABC):
    names: list[str]  # of the groups
    low: Array  # this and the next: the bounds of a point
    high: Array
    minimized: str
    dense_cost: float
    least_cost: float
    most_cost: float
    step_size: float  # a member's first
    first_probes: tuple[int, int]  # how many levels from the top a search for the budget's end begins

    @abstractmethod
    def cost(self, point: Array) -> float: ...

    @abstractmethod
    def rescale(self, point: Array, cost: float) -> Array:
        """Multiply all densities by one factor, as far as the bounds let each go, to reach `cost`."""

    @abstractmethod
    def snap(self, point: Array) -> Array:
        """The nearest levels."""

    @abstractmethod
    def candidate(self, point: Array) -> Candidate: ...

    @abstractmethod
    def candidate_at(self, point: Array, cost: float) -> Candidate:
        """The point rescaled to as near below `cost` as can be, or as near as the bounds allow."""

    @abstractmethod
    def shares(self, point: Array) -> Array:
        """How much of the cost lies with each group, in any unit."""

    @abstractmethod
    def moved(self, point: Array, groups: Sequence[int], moves: Array, random: np.random.Generator) -> Array:
        """The point with these groups moved, each by at least one level."""

    def point(self, rates: Sequence[float] | Array) -> Array:
        return self.clip(np.log(np.maximum(1 - np.asarray(rates), 1e-300)))

    def clip(self, point: Array) -> Array:
        return np.clip(point, self.low, self.high)

    def gain(self, cost: float) -> str:
        """In words."""
        factor = self.dense_cost / cost
        return f"{factor:.{1 if factor >= 3 else 2}f}x {_GAINS[self.minimized]}"

    def check(self, spec: JobSpec) -> None:
        """Raises SpecError unless the spec can be satisfied here."""
        if spec.initial_rate is not None:
            self.initial_rates(spec.initial_rate, np.zeros(len(self.names)))
        if spec.bounds and self.least_cost >= self.dense_cost and spec.structure != "weights":
            raise SpecError(f"bounds: no group can take a rate above 0 and up to {spec.bounds[1]:g}. Widen them.")
        if spec.target and self.dense_cost * parse_target(spec.target) * (1 + 1e-12) + 1e-6 < self.least_cost:
            limits = {"weights": "each group keeps a weight", "channels": "each layer keeps some channels"}
            if spec.minimize == "latency":
                limits["channels"] += " and part of the time does not depend on them"
            raise SpecError(
                f"target: {spec.target} is out of reach. At most {self.dense_cost / self.least_cost:.4g}x is "
                f"possible, since {limits.get(spec.structure, 'the pattern keeps the rest')}, within bounds. "
                "Lower the target or widen the bounds."
            )

    def initial_rates(self, given: float | dict[str, float], default: Array, field: str = "initial_rate") -> Array:
        """That field's rates by group. Groups that a map leaves out get `default`."""
        if not isinstance(given, dict):
            return np.full(len(self.names), given)
        for name in given:
            if name not in self.names:
                raise SpecError(
                    f"{field}: '{name}' is not a group.{suggest(name, self.names)} "
                    f"The groups are {listing(self.names)}."
                )
        return np.array([given.get(name, rate) for name, rate in zip(self.names, default, strict=True)])
