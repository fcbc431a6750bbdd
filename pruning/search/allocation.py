"""Sharing out a cost without a search: by the fixed rules, or by what each decision is expected to lose."""

from collections.abc import Callable
from functools import partial

import numpy as np

from evoprune.pruning.compression.base import Options, Rule, Source
from evoprune.pruning.search.context import SearchContext
from evoprune.pruning.search.evaluator import LOG_DIVERGENCE
from evoprune.pruning.search.space import Space
from evoprune.pruning.tasks.scores import Array

PointAtCost = Callable[[float], Array]
_DEPTH_SHARES = {"half": 0.5, "mostly": 0.85}  # of the log of the cut, that a rule takes in whole blocks
_BISECTIONS = 20


def fixed_rules(space: Space, source: Source, tops: dict[str, Array]) -> dict[str, PointAtCost]:
    """The likeliest comes first. Each goes with each of the `tops`, which are unpruned and differ in their bits."""
    return {
        f"{name}, {bits}" if bits else name: rule
        for bits, top in tops.items()
        for name, rule in _pruning_rules(space, source, top).items()
    }


def _pruning_rules(space: Space, source: Source, top: Array) -> dict[str, PointAtCost]:
    """Where both can be chosen, each rule for blocks goes with each rule for widths."""
    compression, stated = space.compression, space.compression.rules(source)
    if not compression.changes_shapes:
        return {name: partial(space.rule_at, rule, top) for name, rule in stated.items()}
    for_blocks = {name: rule for name, rule in stated.items() if rule(1.0)[space.switches].any()}
    if (space.switches | space.precisions).all():
        return {name: partial(_by_depth, space, rule, top) for name, rule in for_blocks.items()}

    for_widths: dict[str, Callable[[Array, float], Array]] = {"uniform": space.rescale}
    if expected := compression.expected_losses(source):
        # Blocks have no expected loss in the unit of the widths', so here they stay as they are.
        losses = [
            np.zeros(0) if each else curve for each, curve in zip(space.switches, _listed(space, expected), strict=True)
        ]
        for_widths["global-importance"] = partial(allocate, space, losses)
    rules: dict[str, PointAtCost] = {name: partial(rule, top) for name, rule in for_widths.items()}
    for depth, by_depth in for_blocks.items():
        for word, share in _DEPTH_SHARES.items():
            for width, by_width in for_widths.items():
                rules[f"{word} {depth}, then {width}"] = partial(_by_both, space, by_depth, share, by_width, top)
    return rules


def _by_depth(space: Space, rule: Rule, top: Array, cost: float) -> Array:
    """The fewest blocks go, in the rule's order, that meet the cost."""
    for strength in np.linspace(0, 1, 1 + space.switches.sum()):
        point = top + rule(strength)
        if space.cost(point) <= cost:
            break
    return point


def _by_both(
    space: Space, by_depth: Rule, share: float, by_width: Callable[[Array, float], Array], top: Array, cost: float
) -> Array:
    wanted = space.cost(top) * (cost / space.cost(top)) ** share
    points = [top + by_depth(strength) for strength in np.linspace(0, 1, 1 + space.switches.sum())]
    return by_width(min(points, key=lambda point: abs(np.log(space.cost(point) / wanted))), cost)


def allocate(space: Space, losses: list[Array], start: Array, cost: float) -> Array:
    """The point that loses least at that cost, if losses add up. They are by listed option.

    Each decision takes the option that is best at a common price for a unit of cost, which is found by bisection. A
    block with no losses stays as it is in `start`, and so do the bits.
    """
    point = space.rescale(start, cost)
    for _ in range(2):  # What an option costs depends on the widths around it, so it is priced again near the answer.
        costs = _option_costs(space, np.where(space.switches, start, point))
        scale = np.log(max(sum(np.ptp(each) for each in losses if len(each)), 1e-300) / space.most_cost)
        low, high = scale - 14, scale + 14
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            is_over = space.cost(_at_price(space, losses, costs, start, np.exp(middle))) > cost
            low, high = (middle, high) if is_over else (low, middle)
        point = _at_price(space, losses, costs, start, np.exp(high))
    return space.rescale(point, cost)


def _option_costs(space: Space, point: Array) -> list[Array]:
    return [
        np.array([space.cost(space.with_option(point, index, pick)) for pick in range(len(options))])
        for index, options in enumerate(space.listed)
    ]


def _at_price(space: Space, losses: list[Array], costs: list[Array], start: Array, price: float) -> Array:
    point, chosen = start, np.zeros(len(start))
    for index in np.flatnonzero(~space.switches & ~space.precisions).tolist():
        pick = int((losses[index] + price * costs[index]).argmin())
        point, chosen[index] = space.with_option(point, index, pick), losses[index][pick]
    whole = point
    for index in np.flatnonzero(space.switches & space.can_move(start)).tolist():
        saved = space.cost(whole) - space.cost(space.with_option(whole, index, 0))
        # Without the block, what its widths lose is part of its own loss.
        if len(losses[index]) and losses[index][0] - chosen[space.inside[index]].sum() < price * saved:
            point = space.with_option(point, index, 0)
    return point


def profile(context: SearchContext, expected: list[Array]) -> list[Array] | None:
    """The expected loss of each allowed option, bent to pass through what a few really lose. None if time runs out.

    Each decision is tried alone, as if their losses added up.
    """
    space, losses = context.space, _listed(context.space, expected)
    shares = context.evaluator.workload.plan.profiled_shares
    tried = {
        int(index): sorted({_nearest(tuple(space.listed[index]), share) for share in shares})
        for index in np.flatnonzero(space.can_move(space.high) & ~space.precisions)
    }
    points = [space.high, *(space.with_option(space.high, i, pick) for i, picks in tried.items() for pick in picks)]
    at_once, fitness = 2 * len(context.evaluator.pool.devices) if context.spec.time_limit else 64, list[float]()
    while len(fitness) < len(points):
        if context.clock.stops(context.deadline):
            return None
        fitness += context.evaluator.fitness(list(map(space.recipe, points[len(fitness) :][:at_once])), LOG_DIVERGENCE)
    measured = iter(np.exp(np.minimum(fitness, 14)))
    floor = next(measured)
    for index, picks in tried.items():
        curve = losses[index] + 1e-12 * losses[index].max() + 1e-300
        # After a round the floor is above zero, and noise may put a measurement below it.
        added = np.maximum([next(measured) - floor for _ in picks], 0.02 * floor + 1e-12)
        losses[index] = curve * np.exp(np.interp(range(len(curve)), picks, np.log(added / curve[picks])))
    return losses


def _listed(space: Space, expected: list[Array]) -> list[Array]:
    """For the options that the space allows."""
    triples = zip(expected, space.compression.decisions, space.listed, strict=False)
    curves = [curve[[decision.options.index(option) for option in options]] for curve, decision, options in triples]
    return curves + [np.zeros(0)] * space.precisions.sum()


def _nearest(options: Options, share: float) -> int:
    """The place of the option that keeps about that share of the last, but not the last itself."""
    kept = np.maximum(options[:-1] or options, 0.5) / max(options[-1], 1)
    return int(np.abs(np.log(kept / share)).argmin())
