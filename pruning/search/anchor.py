"""`search: rules`: the cost at which the budget runs out, and the fixed rule that does best there."""

import math
import time
from dataclasses import dataclass
from functools import partial

from pruning.evaluation.candidates import Candidate
from pruning.evaluation.replica import Replica
from pruning.evaluation.scoring import probe_divergence
from pruning.search.crossing import Crossing
from pruning.search.loop import Found, SearchContext
from pruning.search.rules import RULES, Rules
from pruning.search.space import LEVEL_SPACING

_FINISHING_GAIN = 0.85  # Rungs are refitted more thoroughly than levels, so they reach a lower cost.
_FIRST_PROBES = [8, 18]  # 2.5x and 8x
_TYPICAL_SLOPE = 1.7


@dataclass(frozen=True)
class DivergenceAtCost:
    """The log divergence from the dense model, corrected to `cost`, which levels can only come near."""

    cost: float
    slope: float = _TYPICAL_SLOPE  # how fast log divergence falls as log cost rises

    def fitness(self, replica: Replica, candidate: Candidate) -> float:
        return math.log(min(probe_divergence(replica), 1e30) + 1e-12) + self.slope * math.log(
            candidate.cost / self.cost
        )


def search_rules(context: SearchContext) -> Found:
    space = context.space
    rules = Rules(context.evaluator.workload, space)
    if context.cost is not None:
        cost = max(context.cost, space.least_cost)
        divergences = _divergences(context, rules, cost)
    else:
        position = _last_within_budget(context, rules, RULES[0], _FIRST_PROBES)
        divergences = _divergences(context, rules, cost := _cost(context, position))
        best = min(divergences, key=divergences.__getitem__)
        if best != RULES[0] and not context.clock.stops(context.deadline):
            position = _last_within_budget(context, rules, best, [position + 1, position + 3])
            divergences = _divergences(context, rules, cost := _cost(context, position))
    best = min(divergences, key=divergences.__getitem__)
    return Found(
        rules.point(best, cost),
        cost,
        best,
        rule=best,
        rule_point=partial(rules.point, best),
        rule_divergences=divergences,
    )


def _cost(context: SearchContext, position: int) -> float:
    space, share = context.space, math.exp(-LEVEL_SPACING * max(position, 0)) * _FINISHING_GAIN * context.reach
    return max(space.least_cost, space.most_cost * share)


def _divergences(context: SearchContext, rules: Rules, cost: float) -> dict[str, float]:
    space = context.space
    names = RULES[:1] if context.clock.stops(context.deadline) else RULES
    candidates = [space.candidate(space.snap(rules.point(rule, cost))) for rule in names]
    fitness = context.evaluator.fitness(candidates, DivergenceAtCost(cost))
    return {rule: math.exp(each) for rule, each in zip(names, fitness, strict=True)}


def _last_within_budget(context: SearchContext, rules: Rules, rule: str, first: list[int]) -> int:
    space, evaluator, judge = context.space, context.evaluator, context.judge
    assert judge is not None
    seconds = 0.0

    def measure(positions: list[int]) -> list[float]:
        nonlocal seconds
        started = time.time()
        points = [rules.point(rule, space.most_cost * math.exp(-LEVEL_SPACING * position)) for position in positions]
        scores = evaluator.scores([space.candidate(space.snap(point)) for point in points], evaluator.workload.guide)
        seconds = time.time() - started
        return [judge.spent(each) for each in scores]

    crossing = Crossing(1 + math.ceil(math.log(space.most_cost / space.least_cost) / LEVEL_SPACING), LEVEL_SPACING)

    def near_enough() -> bool:
        return crossing.missed - crossing.passed <= 2 or context.clock.stops(context.deadline, 2 * seconds)

    return crossing.run(first, measure, near_enough)
