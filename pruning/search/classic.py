"""`search: classic`: the published use of NCS for pruning (OLMP: Li and others, IJCAI 2018), kept as a baseline."""

from dataclasses import dataclass

import numpy as np

from evoprune.pruning.compression.base import Recipe
from evoprune.pruning.compression.member import Member
from evoprune.pruning.runtime.scoring import score
from evoprune.pruning.search.context import SearchContext, SearchResult, evolve
from evoprune.pruning.search.ncs import Ncs, gaussian
from evoprune.pruning.tasks.budgets import BudgetCheck
from evoprune.pruning.tasks.scores import Array

_STEP_SIZE, _GENERATIONS = 0.05, 100
_BISECTIONS = 10


@dataclass(frozen=True)
class SparsityWithinBudget:
    """Minus the sparsity within budget, and the loss over the budget outside it."""

    check: BudgetCheck
    size: float

    def fitness(self, member: Member, recipe: Recipe) -> float:
        spent = self.check.spent(score(member.student, member.teacher, member.workload.validation))
        return recipe.cost / self.size - 1 if spent <= 1 else min(spent, 1e30)


def search_classic(context: SearchContext) -> SearchResult:
    """Its points are plain rates."""
    spec, space, evaluator = context.spec, context.space, context.evaluator
    assert context.check is not None
    objective = SparsityWithinBudget(context.check, sum(decision.size for decision in space.compression.decisions))
    low, high = spec.rate_bounds

    def decode(rates: Array) -> Recipe:
        return space.recipe(space.point(rates))

    def mutate(rates: Array, step: float, random: np.random.Generator) -> Array:
        return np.clip(gaussian(rates, step, random), low, high)

    def highest_uniform_rate() -> Array:
        within, over = low, high
        for _ in range(_BISECTIONS):
            middle = (within + over) / 2
            (fitness,) = evaluator.fitness([decode(np.full(len(space.names), middle))], objective)
            within, over = (middle, over) if fitness <= 0 else (within, middle)
            if context.clock.stops(context.deadline):
                break
        return np.full(len(space.names), within)

    if context.start is not None:
        start = 1 - np.exp(context.start)
    else:
        uniform = highest_uniform_rate()
        start = uniform if spec.initial_rate is None else space.named_rates(spec.initial_rate, uniform, "initial_rate")
    points = np.tile(np.clip(start, low, high), (evaluator.workload.plan.population, 1))
    fitness = evaluator.fitness([decode(point) for point in points], objective, as_members=True)
    generations = _GENERATIONS if spec.generations is None else spec.generations
    step_size = spec.step_size or _STEP_SIZE
    ncs = Ncs(points, fitness, step_size, generations, context.seed, mutate, ceiling=0.0)
    evolve(context, ncs, objective, decode)
    point = space.point(evaluator.pool.results.best()[1])
    return SearchResult(
        point,
        space.cost(point),
        origin="classic",
        is_limit=True,
        rule="uniform",
        rule_point=lambda cost: space.rescale(np.zeros_like(point), cost),
        generations=ncs.generation,
        step_size=step_size,
    )
