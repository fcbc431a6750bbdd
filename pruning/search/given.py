"""`rates`: the user's own point, in place of a search."""

from dataclasses import dataclass

import numpy as np

from evoprune.pruning.evaluation.candidates import Candidate
from evoprune.pruning.runtime.workload import Workload
from evoprune.pruning.search.loop import Found, SearchContext
from evoprune.pruning.search.space import Space
from evoprune.pruning.spec.errors import SpecError, listing
from evoprune.pruning.tasks.scores import Array

_NEAR = 0.005
NO_TRUNK = "trunk: in this job the rates cannot be cut from it, so they are built from the dense model."


@dataclass(frozen=True)
class Given:
    rates: dict[str, float]
    trunk_rates: dict[str, float] | None

    def point(self, space: Space) -> Array:
        return _point(space, self.rates, "rates")

    def trunk(self, space: Space, workload: Workload) -> Candidate | None:
        """If one was given that this job can cut the rates from."""
        trunk = space.candidate(_point(space, self.trunk_rates, "trunk")) if self.trunk_rates else None
        fits = trunk and workload.branches and space.candidate(self.point(space)).can_branch_from(trunk)
        return trunk if fits else None

    def check(self, space: Space, workload: Workload) -> list[str]:
        """Warnings about the rates. Raises SpecError if they are not for these groups, or remove nothing."""
        candidate = space.candidate(self.point(space))
        if candidate.cost >= space.dense_cost:
            raise SpecError("rates: they remove nothing from this model. Give higher ones.")
        absent = [name for name in space.names if name not in self.rates]
        built = dict(zip(space.names, candidate.rates, strict=True))
        moved = [f"{name} {built[name]:.1%}" for name, rate in self.rates.items() if abs(built[name] - rate) > _NEAR]
        return [
            *[f"rates: none is given for {listing(absent)}, so those are pruned as little as can be."] * bool(absent),
            *[f"rates: the nearest that the bounds and shapes allow are {listing(moved)}."] * bool(moved),
            *[NO_TRUNK] * bool(self.trunk_rates and not self.trunk(space, workload)),
        ]

    def search(self, context: SearchContext) -> Found:
        """Rounds of retraining scale the point to each of their costs."""
        assert context.cost is not None
        point = self.point(context.space)
        return Found(point, context.cost, "given", rule=None, rule_point=lambda _: point)


def _point(space: Space, rates: dict[str, float], field: str) -> Array:
    return space.point(space.initial_rates(rates, np.zeros(len(space.names)), field))
