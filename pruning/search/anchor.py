"""`search: rules`: the cost at which the budget runs out, and the fixed rule that does best there."""

import math
import time
from functools import cache, partial
from typing import Any

import numpy as np

from evoprune.pruning.evaluation.candidates import Candidate
from evoprune.pruning.runtime.events import Event, plain
from evoprune.pruning.search.crossing import Crossing
from evoprune.pruning.search.loop import Found, SearchContext
from evoprune.pruning.search.objective import TYPICAL_SLOPE, DivergenceAtCost
from evoprune.pruning.search.rules import Rule, Rules
from evoprune.pruning.search.space import LEVEL_SPACING
from evoprune.pruning.tasks.budgets import Judge
from evoprune.pruning.tasks.scores import Scores

_FINISHING_GAIN = 0.85  # Rungs are refitted more thoroughly than levels, so they reach a lower cost.
_DISTILLING_GAIN = 0.88  # The last distillation and the search lower it again.


def search_rules(context: SearchContext, informed: bool = False) -> Found:
    """If `informed`, the search's own first guesses compete with the fixed rules."""
    evaluator, step = context.evaluator, context.step("rules")
    rules = evaluator.workload.structure.rules(evaluator.workload, context.space, evaluator.folder)
    if (saved := context.snapshots.get(step)) is None:
        saved = _compared(context, rules, informed) | {"evaluations": evaluator.evaluations}
        context.snapshots.put(step, saved)
    evaluator.evaluations = saved["evaluations"]
    ranked, starts = saved["ranked"], [np.array(each) for each in saved["points"]]
    rule = next((name for name in ranked if name in rules.names), rules.names[0])
    return Found(
        starts[0],
        saved["cost"],
        rule if ranked[0] == rule else "ncs",
        rule=rule,
        rule_point=partial(rules.point, rule),
        rule_divergences={name: float(saved["divergences"][name]) for name in ranked if name in rules.names},
        starts=starts,
    )


def _compared(context: SearchContext, rules: Rules, informed: bool) -> dict[str, Any]:
    space, workload = context.space, context.evaluator.workload
    points: dict[str, Rule] = {name: cache(partial(rules.point, name)) for name in rules.names}
    if informed and len(space.names) > 1:
        points = {f"guess {index}": cache(guess) for index, guess in enumerate(rules.informed(context))} | points
    if context.cost is not None:
        cost = max(context.cost, space.least_cost)
        divergences = _divergences(context, points, cost)
    else:
        position = _last_within_budget(context, points[first := next(iter(points))], _first_probes(context))
        divergences = _divergences(context, points, cost := _cost(context, position))
        best = min(divergences, key=divergences.__getitem__)
        if best != first and not workload.effort.rough_levels and not context.clock.stops(context.deadline):
            ahead = math.log(divergences[first] / divergences[best]) / (TYPICAL_SLOPE * LEVEL_SPACING)
            aimed = position + round(min(ahead, 12))
            position = _last_within_budget(context, points[best], [aimed, aimed + 2])
            finalists = sorted(divergences, key=divergences.__getitem__)[:2]
            cost, before = _cost(context, position), divergences[best]
            again = _divergences(context, {name: points[name] for name in finalists}, cost)
            divergences = {name: each * again[best] / before for name, each in divergences.items()} | again
    ranked = sorted(divergences, key=divergences.__getitem__)
    return {"cost": cost, "ranked": ranked, "divergences": divergences, "points": [points[n](cost) for n in ranked]}


def _first_probes(context: SearchContext) -> list[int]:
    """Levels with no refit get about half as far."""
    return [each // (1 + context.evaluator.workload.effort.rough_levels) for each in context.space.first_probes]


def _cost(context: SearchContext, position: int) -> float:
    space, share = context.space, math.exp(-LEVEL_SPACING * max(position, 0)) * _FINISHING_GAIN * context.reach
    if context.evaluator.workload.branches:
        share *= _DISTILLING_GAIN
    return max(space.least_cost, space.most_cost * share)


def _divergences(context: SearchContext, points: dict[str, Rule], cost: float) -> dict[str, float]:
    space = context.space
    names = list(points)[: 1 if context.clock.stops(context.deadline) else None]
    candidates = [space.candidate(space.snap(points[name](cost))) for name in names]
    fitness = context.evaluator.fitness(candidates, DivergenceAtCost(cost))
    return {name: math.exp(each) for name, each in zip(names, fitness, strict=True)}


def _last_within_budget(context: SearchContext, rule: Rule, first: list[int]) -> int:
    space, evaluator, judge = context.space, context.evaluator, context.judge
    assert judge is not None
    seconds = 0.0

    def measure(positions: list[int]) -> list[float]:
        nonlocal seconds
        started = time.time()
        points = [rule(space.most_cost * math.exp(-LEVEL_SPACING * position)) for position in positions]
        candidates = [space.candidate(space.snap(point)) for point in points]
        scores = evaluator.scores(candidates, evaluator.workload.guide)
        seconds = time.time() - started
        return [_estimated(context, judge, *each) for each in zip(candidates, scores, strict=True)]

    crossing = Crossing(1 + math.ceil(math.log(space.most_cost / space.least_cost) / LEVEL_SPACING), LEVEL_SPACING)

    def near_enough() -> bool:
        width = 4 if evaluator.workload.effort.rough_levels else 2
        return crossing.missed - crossing.passed <= width or context.clock.stops(context.deadline, 2 * seconds)

    return crossing.run(first, measure, near_enough)


def _estimated(context: SearchContext, judge: Judge, candidate: Candidate, scores: Scores) -> float:
    """The share of the budget that it spends, once that has been announced."""
    spent, place = judge.spent(scores), {"round": context.round, "rounds": context.spec.rounds}
    data = place | {"cost": candidate.cost, "budget_spent": spent, "lost": {"search": judge.lost(scores)}}
    message = f"{context.space.gain(candidate.cost)} would spend about {spent:.0%} of the budget"
    context.emit(Event("search", "estimate", message, data=plain(data)))
    return spent
