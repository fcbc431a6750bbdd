"""A target in milliseconds or bytes. A recipe's cost only estimates those, so the recipes themselves are measured."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from evoprune.pruning.compression.base import Recipe, Refit, to_stored
from evoprune.pruning.compression.member import Member
from evoprune.pruning.export.base import compressed_model
from evoprune.pruning.export.weight_files import packed_bytes
from evoprune.pruning.models.outputs import forward
from evoprune.pruning.models.precision import with_mantissa
from evoprune.pruning.runtime.timing import in_turns, latency_batch, using_threads
from evoprune.pruning.search.context import Limit, SearchContext
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.quantities import FLOAT_BITS
from evoprune.pruning.tasks.scores import Array

_TRIES, SECONDS_EACH = 5, 0.25


def cost_of_target(context: SearchContext, limit: Limit) -> float:
    """In the search's terms. It is infinite if the dense model meets it. Raises SpecError if no recipe can."""
    space, plan, spec = context.space, context.evaluator.workload.plan, context.spec
    smallest = min(space.low, space.with_bits(space.low, FLOAT_BITS), key=space.cost)
    unchanged = space.compression.recipe(tuple(each.dense_option for each in space.compression.decisions))
    least, dense = measured(context, limit, [space.recipe(smallest), unchanged])
    if spec.target_bytes:
        if packed_bytes(compressed_model(context.evaluator.workload.dense, space.compression, {})) <= limit.amount:
            return np.inf
    elif dense <= limit.highest and not spec.rate_bounds[0] and len(spec.bit_options) != 1:
        return np.inf
    if least > limit.amount and spec.target_bytes:
        raise SpecError(
            f"{spec.target} is out of reach. The smallest possible file still takes {least:,.0f} bytes, with "
            "what is not pruned. Give a target well above that, or name more weights in include.",
            field="target",
        )
    if least > limit.amount:
        threads = f"{plan.latency_threads} thread{'s' * (plan.latency_threads > 1)}"
        raise SpecError(
            f"{spec.target} is out of reach. For a batch of {plan.latency_batch_size} on {threads}, "
            f"the dense model takes {dense:.3g} ms, and the smallest possible one still takes {least:.3g} ms. "
            "Give a target well above that, or the latency_batch_size that you serve.",
            field="target",
        )
    guess = float(np.interp(limit.highest, [least, dense], [space.least_cost, space.most_cost]))
    point = space.with_bits(space.high, 4 if spec.target_bytes else 8)
    return within_limit(context, limit, point, min(guess, limit.margin * space.compression.dense_cost)).cost


def within_limit(context: SearchContext, limit: Limit, point: Array, cost: float) -> Recipe:
    """The point, scaled from that cost until it is measured to be just inside the limit."""
    space, taken = context.space, dict[Recipe, float]()
    for _ in range(_TRIES):
        recipe = space.recipe_at(point, min(cost, 0.999 * space.compression.dense_cost))
        if recipe not in taken:
            (taken[recipe],) = measured(context, limit, [recipe])
        if limit.near_enough * limit.amount <= taken[recipe] <= limit.highest:
            break
        cost *= (limit.margin + limit.near_enough) / 2 * limit.amount / taken[recipe]
    within = [recipe for recipe, amount in taken.items() if amount <= limit.highest]
    return max(within, key=lambda recipe: recipe.cost) if within else space.recipe_at(point, 0.9 * cost)


def measured(context: SearchContext, limit: Limit, recipes: Sequence[Recipe]) -> list[float]:
    """One after another, and always on the first device, while the others rest."""
    path, pool = context.evaluator.source.path, context.evaluator.pool
    return [pool.run([partial(limit.measure, path, recipe)], members=[0])[0] for recipe in recipes]


def ms_in_torch(path: Path | None, recipe: Recipe, member: Member) -> float:
    member.become(member.sources.of(path), recipe)
    call = partial(forward, member.student.model, latency_batch(member.data))
    with using_threads(member.workload.plan.latency_threads):
        return float(np.median(in_turns({"": call}, member.worker.device, SECONDS_EACH)[""]))


def bytes_on_disk(path: Path | None, recipe: Recipe, member: Member) -> float:
    """With a quick refit and quick rounding. Training changes it by a few percent."""
    dense, tensors = member.workload.dense, member.apply(member.sources.of(path), recipe, Refit())
    tensors = member.quantizer(recipe).nearest(tensors, tensors)
    for name in member.student.vectors if member.compression.quantization else ():
        vector = tensors.get(name, dense.state[name])
        tensors[name] = to_stored(with_mantissa(vector, 5), vector.dtype)
    return packed_bytes(compressed_model(dense, member.compression, {n: each.cpu() for n, each in tensors.items()}))
