"""The bits with which the fixed rules and the search begin."""

import math

import numpy as np

from evoprune.pruning.search.context import SearchContext
from evoprune.pruning.search.evaluator import LOG_DIVERGENCE
from evoprune.pruning.spec.quantities import FLOAT_BITS
from evoprune.pruning.tasks.scores import Array

_UNIFORM_BITS = 4, 3, 5, 2, 6, 8  # the likeliest first
_FLOAT_COMPETES_WITHIN = 2.0  # Where int8 gains less on the dense model, narrow layers may be faster in float.
_BREAKS_FROM, _MENDED_TO = 0.6, 0.25  # of the budget, as far as the search data can tell it from noise
_BREAKING_DIVERGENCE = 0.05  # stands for a budget where the job has a target


def starting_bits(context: SearchContext) -> dict[str, Array]:
    """By name, points that prune nothing. The likeliest comes first."""
    space, spec = context.space, context.spec
    if len(spec.bit_options) < 2:
        return {"": space.high}
    if spec.minimized == "bytes":
        return {f"{bits} bits": space.with_bits(space.high, bits) for bits in _UNIFORM_BITS}
    saved = context.snapshots.state
    if saved.float_groups is None:  # The first search is on the dense model, and its answer serves the later ones.
        saved.float_groups = _broken_groups(context)
    bits = np.where(np.isin(space.names, saved.float_groups), FLOAT_BITS, 8)
    tops = {"int8": _without_slow_groups(context, space.with_bits(space.high, bits)), "float": space.high}
    ordered = sorted(tops, key=lambda name: space.cost(tops[name]))
    least = space.cost(tops[ordered[0]])
    return {name: tops[name] for name in ordered if space.cost(tops[name]) < _FLOAT_COMPETES_WITHIN * least}


def _without_slow_groups(context: SearchContext, point: Array) -> Array:
    """Each group goes back to float if that is faster, beside its neighbours as they are."""
    space = context.space
    for index in np.flatnonzero(space.precisions & space.can_move(point)).tolist():
        point = min(point, space.with_option(point, index, 1), key=space.cost)
    return point


def _broken_groups(context: SearchContext) -> list[str]:
    """None, unless int8 alone loses much. Then those that lose most by themselves, as where inputs have outliers."""
    space, evaluator = context.space, context.evaluator
    (scores,) = evaluator.scores([space.recipe(space.with_bits(space.high, 8))])
    spent = context.check.clearly_spent(scores) if context.check else scores.divergence / _BREAKING_DIVERGENCE
    if spent <= _BREAKS_FROM or context.clock.stops(context.deadline):
        return []
    groups = np.flatnonzero(space.precisions & space.can_move(space.high))
    alone = [space.recipe(space.with_option(space.high, index, 0)) for index in groups.tolist()]
    divergences = np.exp(evaluator.fitness(alone, LOG_DIVERGENCE))
    mildest_first = np.argsort(divergences, kind="stable")
    allowed = divergences.sum() * _MENDED_TO / spent if math.isfinite(spent) else np.median(divergences)
    return [space.names[index] for index in groups[mildest_first[divergences[mildest_first].cumsum() > allowed]]]
