"""`search: ncs`: at a fixed cost, find the rates that keep the model's outputs closest to the dense model's."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from evoprune.pruning.search.anchor import search_rules
from evoprune.pruning.search.loop import Found, SearchContext, evolve
from evoprune.pruning.search.ncs import Mutation, Ncs
from evoprune.pruning.search.objective import DivergenceAtCost, plausible_slope
from evoprune.pruning.search.screening import Screen
from evoprune.pruning.search.space import LEVEL_SPACING, Space
from evoprune.pruning.tasks.scores import Array

_TIE_BREAK = 1e-6  # Groups of equal density give way in the order that they had at the start.
_TOLERANCE = 0.02  # in log divergence: members roam within 2% of the best
_STRAGGLER_MARGIN, _STRAGGLER_PERIOD = 0.04, 4
_MOST_CHANGED = 3
_LATER_ROUNDS_SHARE = 3


def search_ncs(context: SearchContext) -> Found:
    spec, space, evaluator = context.spec, context.space, context.evaluator
    found = search_rules(context, informed=True)
    if not context.snapshots.get(context.step("generations")) and context.clock.stops(context.deadline):
        return found
    mutate: Mutation = partial(_mutate, space, found.cost)
    screen = None
    if evaluator.workload.surveys and len(space.names) > 1 and spec.generations != 0:
        screen = Screen(context, found)
        objective, mutate = screen.objective, partial(screen.choose, mutate)
        points = _starts(context, found, screen.guesses())
    else:
        objective, points = DivergenceAtCost(found.cost, _slope(context, found)), _starts(context, found, [])
    fitness = evaluator.fitness([space.candidate(point) for point in points], objective, as_members=True)
    generations, patience = spec.generations, math.inf
    if generations is None:
        generations = evaluator.workload.effort.generations if len(space.names) > 1 else 0
        patience = 10 + 2 * len(space.names)
        if context.start is not None:  # The last rates are a good start.
            generations, patience = generations // _LATER_ROUNDS_SHARE, patience / 2
    step_size = spec.step_size or space.step_size
    ncs = Ncs(points, fitness, step_size, generations, context.seed, mutate, _TOLERANCE)
    evolve(context, ncs, objective, space.candidate, patience, _restart_stragglers, screen)
    best, rates = evaluator.pool.results.best()
    point = space.rescale(space.point(rates) + _TIE_BREAK * found.point, found.cost)
    lead = min(found.rule_divergences.values(), default=0.0) / math.exp(best)
    return replace(found, point=point, origin="ncs", lead=lead, generations=ncs.generation, step_size=step_size)


def _slope(context: SearchContext, found: Found) -> float:
    space = context.space
    dearer, cheaper = (space.candidate(space.snap(found.point + steps * LEVEL_SPACING)) for steps in (2, -2))
    if dearer.cost == cheaper.cost:
        return DivergenceAtCost.slope
    low, high = context.evaluator.fitness([dearer, cheaper], DivergenceAtCost(found.cost, slope=0.0))
    return plausible_slope((high - low) / math.log(dearer.cost / cheaper.cost))


def _starts(context: SearchContext, found: Found, guesses: list[Array]) -> Array:
    """The last round's rates or the user's, the guesses, then the rules from best to worst, round and round."""
    space, points = context.space, [*guesses, *found.starts]
    if context.start is not None:
        points.insert(0, space.rescale(context.start, found.cost))
    elif context.spec.initial_rate is not None:
        rates = space.initial_rates(context.spec.initial_rate, 1 - np.exp(space.clip(found.point)))
        points.insert(0, space.rescale(space.point(rates), found.cost))
    return np.stack([space.snap(points[member % len(points)]) for member in range(context.population)])


def _mutate(space: Space, cost: float, point: Array, step: float, random: np.random.Generator) -> Array:
    """Move a few groups by whole levels, then rescale all so that the cost stays put."""
    child = point
    for _ in range(8):  # A move may run into a bound, or be undone by the rescaling.
        # Groups that hold more of the cost are moved more often: small ones can gain little.
        odds = np.sqrt(space.shares(point))
        count = random.integers(1, min(_MOST_CHANGED, len(point)) + 1)
        groups = random.choice(len(point), count, replace=False, p=odds / odds.sum())
        moved = space.moved(point, groups.tolist(), step * random.standard_normal(count), random)
        child = space.snap(space.rescale(moved, cost))
        if not np.array_equal(child, point):
            break
    return child


def _restart_stragglers(ncs: Ncs) -> None:
    if ncs.generation % _STRAGGLER_PERIOD == 0:
        ncs.restart_stragglers(_STRAGGLER_MARGIN)
