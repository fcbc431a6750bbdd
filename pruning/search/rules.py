"""`search: rules`: the cost at which the budget runs out, and the fixed rule that does best there."""

import math
import time
from functools import cache, partial

import numpy as np

from evoprune.pruning.runtime.events import Event, plain
from evoprune.pruning.runtime.snapshots import RuleComparison
from evoprune.pruning.search.allocation import PointAtCost, allocate, fixed_rules, profile
from evoprune.pruning.search.context import SearchContext, SearchResult, share_of_budget
from evoprune.pruning.search.crossing import Crossing
from evoprune.pruning.search.evaluator import LOG_DIVERGENCE, TYPICAL_SLOPE, DivergenceAtCost
from evoprune.pruning.search.precision import starting_bits
from evoprune.pruning.search.space import GRID
from evoprune.pruning.tasks.budgets import BudgetCheck
from evoprune.pruning.tasks.scores import Array, Scores

# Checkpoints get further than candidates. The search still stays this near to where candidates spend the budget, since
# far beyond it their divergences say little.
LEAST_SEARCHED_GAIN = 0.75
_WORTH_COMPARING_AGAIN, _COLLAPSED = 0.8, 2.0  # in cost


def search_rules(context: SearchContext, with_guesses: bool = False) -> SearchResult:
    """`with_guesses` lets the search's own first guesses compete with the fixed rules."""
    space, record = context.space, context.record
    tops = starting_bits(context)
    rules = {name: cache(rule) for name, rule in fixed_rules(space, context.evaluator.source, tops).items()}
    rules = {name: rule for name, rule in rules.items() if name in (context.rules or rules)} or rules
    if record.rules is None:
        guesses = _guesses(context, next(iter(rules.values())), tops) if with_guesses and len(space.names) > 1 else []
        named: dict[str, PointAtCost] = {f"guess {index}": cache(each) for index, each in enumerate(guesses)}
        record.rules = _compare(context, named | rules)
        context.save()
    context.evaluator.evaluations = record.evaluations
    ranked, starts = list(record.rules.divergences), [np.array(point) for point in record.rules.points]
    rule = next((name for name in ranked if name in rules), next(iter(rules)))
    return SearchResult(
        point=starts[0],
        cost=record.rules.cost,
        origin=rule if ranked[0] == rule else "ncs",
        rule=rule,
        rule_point=rules[rule],
        rule_divergences={name: value for name, value in record.rules.divergences.items() if name in rules},
        starts=starts,
        finalists=[(name if name in rules else "ncs", point) for name, point in zip(ranked, starts, strict=True)],
        allowed_divergence=record.rules.allowed_divergence,
    )


def _compare(context: SearchContext, points: dict[str, PointAtCost]) -> RuleComparison:
    space, allowed_divergence = context.space, None
    if context.cost is not None:
        cost = max(context.cost, space.least_cost)
        divergences = _divergences(context, points, cost)
    else:
        assert context.check is not None
        likeliest = next(iter(points))
        end, allowed_divergence = _end_of_budget(context, context.check, points[likeliest])
        cost = end * context.reach * max(context.evaluator.workload.plan.finishing_gain, LEAST_SEARCHED_GAIN)
        cost = max(min(cost, math.exp(-GRID) * space.most_cost), space.least_cost)
        divergences = _divergences(context, points, cost)
        # Where another rule does much better than the likeliest, the budget lasts further. But a model can collapse
        # within a step, as when a class loses its last path, and to beat a rule that has collapsed shows nothing.
        expected = max(allowed_divergence * (end / max(cost, 1e-9)) ** TYPICAL_SLOPE, 1e-12)
        further = (min(divergences.values()) / min(divergences[likeliest], expected)) ** (1 / TYPICAL_SLOPE)
        if (further < _WORTH_COMPARING_AGAIN or further > _COLLAPSED) and not context.clock.stops(context.deadline):
            other_cost = min(max(cost * max(further, 0.25), space.least_cost), max(end, cost))
            other = _divergences(context, points, other_cost)
            if further > 1 or min(other.values()) < expected * _COLLAPSED**TYPICAL_SLOPE:
                cost, divergences = other_cost, other
        # A round aims past the budget's end. If nothing of the model is left there, no rule or search can tell good
        # rates from bad, and retraining finds no path to repair.
        if context.reach < 1 and space.is_smooth and cost < end and not context.clock.stops(context.deadline):
            (emptied,) = context.evaluator.fitness([space.recipe(space.low)], LOG_DIVERGENCE)
            if min(divergences.values()) > math.exp(emptied) / 2:
                cost = math.sqrt(cost * end)
                divergences = _divergences(context, points, cost)
    ranked = sorted(divergences, key=divergences.__getitem__)
    return RuleComparison(
        cost=cost,
        allowed_divergence=allowed_divergence,
        divergences={name: divergences[name] for name in ranked},
        points=[points[name](cost).tolist() for name in ranked],
    )


def _divergences(context: SearchContext, points: dict[str, PointAtCost], cost: float) -> dict[str, float]:
    space = context.space
    names = list(points)[:1] if context.clock.stops(context.deadline) else list(points)
    recipes = [space.recipe(space.snap(points[name](cost))) for name in names]
    fitness = context.evaluator.fitness(recipes, DivergenceAtCost(cost))
    return {name: math.exp(each) for name, each in zip(names, fitness, strict=True)}


def _end_of_budget(context: SearchContext, check: BudgetCheck, rule: PointAtCost) -> tuple[float, float]:
    """The cost at which the rule's candidates are expected to spend the budget, and their divergence there.

    A point of accuracy is lost in the noise of a few thousand rows. So this looks for a candidate whose loss stands
    clear of the noise, and works back from it by the divergence, which is smooth and in proportion to the loss.
    """
    space, evaluator = context.space, context.evaluator
    scored: dict[int, tuple[float, Scores]] = {}  # by position on the grid: the candidate's cost and scores
    seconds = 0.0

    def measure(positions: list[int]) -> list[float]:
        nonlocal seconds
        started = time.time()
        recipes = [space.recipe(space.snap(rule(space.most_cost * math.exp(-GRID * each)))) for each in positions]
        for position, recipe, scores in zip(positions, recipes, evaluator.scores(recipes), strict=True):
            scored[position] = recipe.cost, scores
            _announce(context, check, recipe.cost, scores)
        seconds = time.time() - started
        return [check.clearly_spent(scored[position][1]) for position in positions]

    def near_enough() -> bool:
        return crossing.missed - crossing.passed <= 5 or context.clock.stops(context.deadline, 2 * seconds)

    crossing = Crossing(1 + math.ceil(math.log(space.most_cost / max(space.least_cost, 1e-9)) / GRID), GRID)
    by_bits = space.most_cost / space.unpruned_cost
    first = [round(math.log(by_bits * each) / GRID) for each in evaluator.workload.plan.first_estimates]
    crossing.run(first, measure, near_enough)
    nearest = [scored[position][1] for position in (crossing.passed, crossing.missed) if position in scored]
    allowed = check.allowed_divergence(nearest)
    return cost_at_divergence([(cost, scores.divergence) for cost, scores in scored.values()], allowed), allowed


def cost_at_divergence(known: list[tuple[float, float]], divergence: float) -> float:
    """From the costs and divergences of a few points along one line: between them, or beyond at the typical slope."""
    costs, divergences = np.log(np.clip(sorted(known, reverse=True), 1e-12, 1e30)).T
    divergences, wanted = np.maximum.accumulate(divergences), math.log(max(divergence, 1e-12))
    beyond = wanted - min(max(wanted, divergences[0]), divergences[-1])
    return math.exp(np.interp(wanted, divergences, costs) - beyond / TYPICAL_SLOPE)


def _announce(context: SearchContext, check: BudgetCheck, cost: float, scores: Scores) -> None:
    spent, lost = check.spent(scores), {"search": check.lost(scores)}
    data = {"round": context.round, "rounds": context.spec.rounds, "cost": cost, "budget_spent": spent, "lost": lost}
    message = f"{context.space.compression.gain(cost)} would spend {share_of_budget(spent)}"
    context.emit(Event("search", "estimate", message, data=plain(data)))


def _guesses(context: SearchContext, likeliest: PointAtCost, tops: dict[str, Array]) -> list[PointAtCost]:
    """From what each decision does to the outputs. The likeliest comes first."""
    space, source = context.space, context.evaluator.source
    if expected := space.compression.expected_losses(source):
        # It is the same for every search on this source, and costs two candidates for each decision.
        losses = source.remembered("profile", partial(profile, context, expected))
        return [partial(allocate, space, losses, top) for top in list(tops.values())[:2]] if losses else []
    saliency = None if source.plan.survey_size else space.compression.saliency_rule(source)  # A survey guesses better.
    if saliency is None:
        return []
    by_saliency = partial(space.rule_at, saliency, next(iter(tops.values())))
    # Saliencies hold only for small changes, so the first guess goes half way back to the likeliest rule.
    return [lambda cost: space.rescale((by_saliency(cost) + likeliest(cost)) / 2, cost), by_saliency]
