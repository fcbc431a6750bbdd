"""`rates`: the user's own point, in place of a search."""

import numpy as np

from pruning.errors import SpecError, listing
from pruning.metrics.scores import Array
from pruning.search.loop import Found, SearchContext
from pruning.search.space import Space

_NEAR = 0.005


def given_point(space: Space, rates: dict[str, float]) -> Array:
    return space.point(space.initial_rates(rates, np.zeros(len(space.names)), "rates"))


def check_rates(space: Space, rates: dict[str, float]) -> list[str]:
    """Warnings about the rates. Raises SpecError if they are not for these groups, or remove nothing."""
    candidate = space.candidate(given_point(space, rates))
    if candidate.cost >= space.dense_cost:
        raise SpecError("rates: they remove nothing from this model. Give higher ones.")
    absent = [name for name in space.names if name not in rates]
    built = dict(zip(space.names, candidate.rates, strict=True))
    moved = [f"{name} {built[name]:.1%}" for name, rate in rates.items() if abs(built[name] - rate) > _NEAR]
    return [
        *[f"rates: none is given for {listing(absent)}, so those are pruned as little as can be."] * bool(absent),
        *[f"rates: the nearest that the bounds and shapes allow are {listing(moved)}."] * bool(moved),
    ]


def search_given(point: Array, context: SearchContext) -> Found:
    """Rounds of retraining scale the point to each of their costs."""
    assert context.cost is not None
    return Found(point, context.cost, "given", rule=None, rule_point=lambda _: point)
