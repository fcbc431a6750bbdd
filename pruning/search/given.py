"""`rates`: the user's own recipe, in place of a search."""

import operator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from evoprune.pruning.compression.base import Recipe
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.search.context import SearchContext, SearchResult
from evoprune.pruning.search.space import Space
from evoprune.pruning.spec.errors import SpecError, listing
from evoprune.pruning.spec.job import Lineage
from evoprune.pruning.tasks.scores import Array

_NEAR = 0.005  # A rate that is built further than this from the one given earns a warning.
NO_PARENT = "trunk: in this job the rates cannot be pruned from it, so they are built from the dense model."


def can_be_child(recipe: Recipe, parent: Recipe, plan: Plan) -> bool:
    """Further from its parent, a checkpoint does better to start from the dense model."""
    within_reach = recipe.cost < parent.cost < plan.parent_reach * recipe.cost
    return within_reach and all(map(operator.le, recipe.options, parent.options))


@dataclass(frozen=True)
class GivenRates:
    rates: dict[str, float]
    parent_rates: dict[str, float] | None  # this and the next: the two forms of the spec's `trunk`
    lineage: Lineage | None = None

    @classmethod
    def of(cls, rates: dict[str, float], trunk: Any) -> Self:
        is_lineage = trunk and isinstance(trunk.get("checkpoints"), list)
        return cls(rates, None, trunk) if is_lineage else cls(rates, trunk)

    def ancestors(self, space: Space) -> list[Recipe]:
        rates = self.lineage["checkpoints"] if self.lineage else []
        return [space.recipe(_point(space, each, "trunk")) for each in rates]

    def point(self, space: Space) -> Array:
        return _point(space, self.rates, "rates")

    def parent(self, space: Space, plan: Plan) -> Recipe | None:
        """If one was given that this job can prune the rates from."""
        if not self.parent_rates:
            return None
        parent = space.recipe(_point(space, self.parent_rates, "trunk"))
        return parent if can_be_child(space.recipe(self.point(space)), parent, plan) else None

    def check(self, space: Space, plan: Plan) -> list[str]:
        """Warnings about the rates. Raises SpecError if they are not for these groups, or remove nothing."""
        recipe, warnings = space.recipe(self.point(space)), []
        if recipe.cost >= space.compression.dense_cost and not np.array(recipe.rates)[space.precisions].any():
            raise SpecError("they remove nothing from this model. Give higher ones.", field="rates")
        if absent := [name for name in space.names if name not in self.rates]:
            warnings.append(f"rates: none is given for {listing(absent)}, so those are pruned as little as can be.")
        built = dict(zip(space.names, recipe.rates, strict=True))
        moved = [f"{name} {built[name]:.1%}" for name, rate in self.rates.items() if abs(built[name] - rate) > _NEAR]
        if moved:
            warnings.append(f"rates: the nearest that the bounds and shapes allow are {listing(moved)}.")
        if (self.parent_rates and not self.parent(space, plan)) or (self.ancestors(space) and not plan.recovery_rounds):
            warnings.append(NO_PARENT)
        if self.lineage and self.lineage["effort"] == "max":
            warnings.append(
                "trunk: this point was trained for as long as time allowed. It now gets thorough's training."
            )
        return warnings

    def search(self, context: SearchContext) -> SearchResult:
        """Rounds of retraining scale the point to each of their costs."""
        assert context.cost is not None
        point = self.point(context.space)
        return SearchResult(point, context.cost, "given", rule=None, rule_point=lambda _: point)


def _point(space: Space, rates: dict[str, float], field: str) -> Array:
    return space.point(space.named_rates(rates, np.zeros(len(space.names)), field))
