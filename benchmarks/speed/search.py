"""One search on the dense model, by several optimisers with equally many evaluations; and a check of its fitness."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import optuna
from scipy.stats import spearmanr

from benchmarks.peers.optimisers import Greedy
from benchmarks.peers.session import session
from benchmarks.records import Record
from benchmarks.speed.subjects import Subject
from evoprune.pruning.compression.base import Recipe
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.snapshots import Snapshots
from evoprune.pruning.search import evolution
from evoprune.pruning.search.context import SearchContext, SearchResult
from evoprune.pruning.search.evaluator import LOG_DIVERGENCE, DivergenceAtCost
from evoprune.pruning.search.rules import search_rules
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.tasks.scores import Array
from evoprune.pruning.training.checkpoints import try_briefly

_GENERATIONS, _REACH = 30, 1.0  # The second is in the log of each share, either way from the start.
_TRAINING, _SAMPLED = 0.12, 16  # the work of a finalist; and the recipes whose fitness is checked
Optimiser = Callable[[SearchContext, SearchResult], Array]


def compare_searches(subject: Subject, target: str, seed: int) -> Record:
    """All start from the same guesses and rules. Divergences are after brief training, over that of the best rule."""
    spec = JobSpec(**subject.fields, structure="blocks,channels", target=target, seed=seed, generations=_GENERATIONS)
    tpe = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
    optimisers: dict[str, Optimiser] = {
        "best rule": lambda _, found: found.rule_point(found.cost),
        "NCS": _ncs,
        "NCS without diversity": _without_diversity,
        "(1+1)": _one_plus_one,
        "TPE": partial(_by_optuna, tpe),
        "CMA-ES": partial(_by_optuna, optuna.samplers.CmaEsSampler(seed=seed)),
    }
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with session(spec, processes=2) as context:
        found = search_rules(context, with_guesses=True)
        recipes = [context.space.recipe_at(each(context, found), found.cost) for each in optimisers.values()]
        fitness, trained = np.exp(context.evaluator.fitness(recipes, LOG_DIVERGENCE)), _trained(context, recipes)
    return {
        "fitness": dict(zip(optimisers, (fitness / fitness[0]).tolist(), strict=True)),
        "trained": dict(zip(optimisers, (trained / trained[0]).tolist(), strict=True)),
    }


def check_fitness(subject: Subject, target: str, seed: int) -> Record:
    """Rank correlations with the divergence after training, over the rules and random neighbours at one cost."""
    spec = JobSpec(**subject.fields, structure="blocks,channels", target=target, seed=seed)
    with session(spec, processes=2) as context:
        space, found, random = context.space, search_rules(context, with_guesses=True), np.random.default_rng(seed)
        points = [found.starts[each % len(found.starts)] for each in range(_SAMPLED)]
        points = [evolution.mutate(space, found.cost, point, 0.4, random) for point in points]
        recipes = list({space.recipe_at(point, found.cost): None for point in points})
        predictions = {
            "fitness": context.evaluator.fitness(recipes, LOG_DIVERGENCE),
            "plain divergence": [each.divergence for each in context.evaluator.scores(recipes)],
        }
        trained = _trained(context, recipes)
    return {name: float(spearmanr(each, trained).statistic) for name, each in predictions.items()}


def _trained(context: SearchContext, recipes: list[Recipe]) -> Array:
    distinct = list(dict.fromkeys(recipes))
    left = context.evaluator.pool.run([partial(try_briefly, None, each, _TRAINING, Deadline()) for each in distinct])
    return np.array([left[distinct.index(each)] for each in recipes])


def _ncs(context: SearchContext, found: SearchResult) -> Array:
    context.evaluator.pool.results.clear()
    snapshots = Snapshots()
    snapshots.state = context.snapshots.state.model_copy(deep=True)  # It has the rules, and no generation yet.
    return evolution.search_ncs(replace(context, snapshots=snapshots)).point


def _without_diversity(context: SearchContext, found: SearchResult) -> Array:
    with patch.object(evolution, "Ncs", Greedy):
        return _ncs(context, found)


def _one_plus_one(context: SearchContext, found: SearchResult) -> Array:
    """With the same mutations."""
    space, objective, random = context.space, DivergenceAtCost(found.cost), np.random.default_rng(context.seed)
    best, least = space.snap(found.point), math.inf
    for step in range(_evaluations(context)):
        child = evolution.mutate(space, found.cost, best, 0.2, random) if step else best
        (fitness,) = context.evaluator.fitness([space.recipe(child)], objective)
        if fitness < least:
            best, least = child, fitness
    return best


def _by_optuna(sampler: optuna.samplers.BaseSampler, context: SearchContext, found: SearchResult) -> Array:
    space, objective, study = context.space, DivergenceAtCost(found.cost), optuna.create_study(sampler=sampler)
    start, population = space.snap(found.point), context.evaluator.workload.plan.population
    study.enqueue_trial(dict.fromkeys(space.names, 0.0))

    def point(trial: optuna.Trial | optuna.trial.FrozenTrial) -> Array:
        moves = [trial.suggest_float(name, -_REACH, _REACH) for name in space.names]
        return space.snap(space.rescale(start + np.array(moves), found.cost))

    for _ in range(_evaluations(context) // population):
        trials = [study.ask() for _ in range(population)]
        scores = context.evaluator.fitness([space.recipe(point(each)) for each in trials], objective)
        for each, score in zip(trials, scores, strict=True):
            study.tell(each, score)
    return point(study.best_trial)


def _evaluations(context: SearchContext) -> int:
    return (_GENERATIONS + 1) * context.evaluator.workload.plan.population
