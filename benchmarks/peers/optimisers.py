"""What the search earns, beside its ablation and Optuna's optimisers. All start from the best rule."""

import math
import time
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import optuna

from benchmarks.peers.curves import fitted
from benchmarks.peers.session import Finisher, Point, Trial, session
from evoprune.pruning.runtime.snapshots import Snapshots
from evoprune.pruning.search import evolution
from evoprune.pruning.search.context import SearchContext, SearchResult
from evoprune.pruning.search.evaluator import DivergenceAtCost
from evoprune.pruning.search.ncs import Ncs
from evoprune.pruning.search.rules import search_rules
from evoprune.pruning.tasks.scores import Array

OURS, RULE, GREEDY = "evoprune", "best rule, our refit", "evoprune without diversity"
_REACH = 1.5  # in log density, either way from the best rule
_SIZES = (0.8, 0.88, 1.0, 1.13)  # of each method's checkpoints, over the default job's compression


class Greedy(Ncs):
    """Without the diversity term."""

    def _accepts(self, member: int, child: Array, fitness: float) -> bool:
        return bool(fitness < self.fitness[member])


def _searched(context: SearchContext) -> tuple[Array, float]:
    """Our search's point and its seconds, less those of the comparison of rules, which the snapshot has."""
    context.evaluator.pool.results.clear()
    snapshots = Snapshots()
    snapshots.state = context.snapshots.state.model_copy(deep=True)
    started = time.perf_counter()
    found = evolution.search_ncs(replace(context, snapshots=snapshots))
    return found.point, time.perf_counter() - started


def _by_optuna(
    context: SearchContext, found: SearchResult, sampler: optuna.samplers.BaseSampler, seconds: float
) -> Array:
    space, objective, study = context.space, DivergenceAtCost(found.cost), optuna.create_study(sampler=sampler)
    study.enqueue_trial(dict.fromkeys(space.names, 0.0))
    ends = time.perf_counter() + seconds

    def point(trial: optuna.Trial | optuna.trial.FrozenTrial) -> Array:
        moves = [trial.suggest_float(name, -_REACH, _REACH) for name in space.names]
        return space.snap(space.rescale(found.point + np.array(moves), found.cost))

    while time.perf_counter() < ends:
        trials = [study.ask() for _ in range(context.evaluator.workload.plan.population)]
        scores = context.evaluator.fitness([space.recipe(point(each)) for each in trials], objective)
        for each, score in zip(trials, scores, strict=True):
            study.tell(each, score)
    return point(study.best_trial)


def _curves(
    finisher: Finisher, context: SearchContext, found: SearchResult, points: dict[str, Array], compression: float
) -> dict[str, list[Point]]:
    """As in a job: each method's first checkpoint is built, and the smaller ones are pruned from it.

    A method takes the rule's checkpoints if the rule's first is closer to the dense model than its own.
    """
    costs = [finisher.cost_at(compression * each) for each in _SIZES]
    recipes = {
        name: [context.space.recipe_at(found.rule_point(cost) if name == RULE else point, cost) for cost in costs]
        for name, point in points.items()
    }
    parents = dict(zip(recipes, finisher.builder.build([each[0] for each in recipes.values()]), strict=True))
    taken = {name: min(name, RULE, key=lambda each: parents[each].validation.divergence) for name in recipes}
    for parent, *children in recipes.values():
        finisher.builder.prune_from(parent, children)
    finisher.builder.build([each for name in taken.values() for each in recipes[name][1:]])  # Side by side.
    curves = {name: finisher.measure(recipes[name][1:]) for name in dict.fromkeys(taken.values())}
    return {name: curves[taken[name]] for name in recipes}


def compare_searches(trial: Trial, processes: int, compression: float) -> dict[str, dict[str, float]]:
    """`compression` is the default job's. Divergences are of candidates, on the search data, over the best rule's."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with session(trial.spec(), processes) as context:
        space, found = context.space, search_rules(context)
        points = {RULE: found.point}
        points[OURS], seconds = _searched(context)
        with patch.object(evolution, "Ncs", Greedy):
            points[GREEDY], _ = _searched(context)
        tpe = optuna.samplers.TPESampler(seed=trial.seed, multivariate=True, constant_liar=True)
        cma = optuna.samplers.CmaEsSampler(seed=trial.seed)
        for name, sampler in {"TPE, our refit": tpe, "CMA-ES, our refit": cma}.items():
            points[name] = _by_optuna(context, found, sampler, seconds)
        recipes = [space.recipe_at(point, found.cost) for point in points.values()]
        divergences = [each.divergence for each in context.evaluator.scores(recipes)]
        finalists = {name: point for name, point in points.items() if name != GREEDY}
        curves = _curves(Finisher(trial, context), context, found, finalists, compression)
    return {
        "compression": fitted(curves, trial.allowed),
        "divergence": {name: each / divergences[0] for name, each in zip(points, divergences, strict=True)},
    }


def geometric_mean(values: list[float]) -> float:
    return math.exp(sum(map(math.log, values)) / len(values))
