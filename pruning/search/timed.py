"""A target in milliseconds. The latency table is only a guide to it, so the recipes themselves are timed."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from evoprune.pruning.compression.base import Recipe
from evoprune.pruning.compression.composition import Member
from evoprune.pruning.models.outputs import forward
from evoprune.pruning.runtime.timing import in_turns, latency_batch, using_threads
from evoprune.pruning.search.context import SearchContext
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.tasks.scores import Array

_MARGIN, _NEAR_ENOUGH = 0.95, 0.88  # of the target. The first leaves room for the noise of the final measurement.
_TRIES, _SECONDS = 5, 0.25


def cost_of_target(context: SearchContext, target_ms: float) -> float:
    """In the table's terms. It is infinite if the dense model meets it. Raises SpecError if no recipe can."""
    space, plan = context.space, context.evaluator.workload.plan
    least_ms, dense_ms = measured_ms(context, [space.recipe(space.low), space.recipe(space.high)])
    if dense_ms <= _MARGIN * target_ms and space.most_cost >= space.compression.dense_cost:
        return math.inf
    if least_ms > target_ms:
        threads = f"{plan.latency_threads} thread{'s' * (plan.latency_threads > 1)}"
        raise SpecError(
            f"target: {context.spec.target} is out of reach. For a batch of {plan.latency_batch_size} on {threads}, "
            f"the dense model takes {dense_ms:.3g} ms, and the smallest possible one still takes {least_ms:.3g} ms. "
            "Give a target well above that, or the latency_batch_size that you serve."
        )
    guess = np.interp(_MARGIN * target_ms, [least_ms, dense_ms], [space.least_cost, space.most_cost])
    return within_time(context, space.high, target_ms, min(float(guess), _MARGIN * space.most_cost)).cost


def within_time(context: SearchContext, point: Array, target_ms: float, cost: float) -> Recipe:
    """The point, scaled from that cost until it is measured to be just inside the target."""
    space, timed = context.space, dict[Recipe, float]()
    for _ in range(_TRIES):
        recipe = space.recipe_at(point, min(cost, 0.999 * space.compression.dense_cost))
        if recipe not in timed:
            (timed[recipe],) = measured_ms(context, [recipe])
        if _NEAR_ENOUGH * target_ms <= timed[recipe] <= _MARGIN * target_ms:
            break
        cost *= (_MARGIN + _NEAR_ENOUGH) / 2 * target_ms / timed[recipe]
    within = [recipe for recipe, ms in timed.items() if ms <= _MARGIN * target_ms]
    return max(within, key=lambda recipe: recipe.cost) if within else space.recipe_at(point, 0.9 * cost)


def measured_ms(context: SearchContext, recipes: Sequence[Recipe]) -> list[float]:
    """One after another, and always on the first device, while the others rest."""
    path, pool = context.evaluator.source.path, context.evaluator.pool
    return [pool.run([partial(_median_ms, path, recipe)], members=[0])[0] for recipe in recipes]


def _median_ms(path: Path | None, recipe: Recipe, member: Member) -> float:
    member.become(member.sources.of(path), recipe)
    call = partial(forward, member.student.model, latency_batch(member.data))
    with using_threads(member.workload.plan.latency_threads):
        return float(np.median(in_turns({"": call}, member.worker.device, _SECONDS)[""]))
