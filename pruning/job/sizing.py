"""Holding a result to a target in bytes, by the size of its real file."""

from dataclasses import replace
from functools import partial

from evoprune.pruning.report.outcome import Selection
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.search.context import SearchContext
from evoprune.pruning.search.store import CheckpointStore
from evoprune.pruning.spec.errors import JobError
from evoprune.pruning.spec.quantities import parse_target
from evoprune.pruning.training.checkpoints import build, build_recovered
from evoprune.pruning.verification.held_out import HeldOutTest

_TRIES, _MARGIN, _WORK = 6, 0.985, 0.5  # The last is of a normal round: the cut is slight.


def within_size(context: SearchContext, store: CheckpointStore, first: Selection, held_out: HeldOutTest) -> Selection:
    """A recipe's bytes are an estimate, and training moves them. A result that is too large is pruned a little further.

    Where a factor is out of reach the first result stands, and the report says that it missed.
    """
    spec, pool, selection, chosen = context.spec, context.evaluator.pool, first, first.chosen
    assert chosen is not None
    assert spec.target is not None
    dense_bytes = context.evaluator.workload.dense.size_bytes  # A header only adds to the factor.
    target_bytes = spec.target_bytes or parse_target(spec.target).cost(dense_bytes)
    for attempt in range(1, _TRIES + 2):
        if chosen.cost <= target_bytes:
            break
        if attempt > _TRIES and not spec.target_bytes:
            return first
        if attempt > _TRIES:
            raise JobError(
                f"the file stayed at {chosen.cost:,.0f} bytes, over {spec.target}. Give a larger one.", field="target"
            )
        base, path = chosen.checkpoint, pool.scratch / f"smaller-{attempt}.safetensors"
        space = store.context_on(base, context.clock.share(0.1)).space
        point = space.point(base.recipe.rates)
        recipe = space.recipe_at(point, space.cost(point) * (_MARGIN * target_bytes / chosen.cost) ** attempt)
        deadline: Deadline = context.clock.share(0.3)
        if base.effort:
            call = partial(build_recovered, base, recipe, base.effort, _WORK, path, deadline)
        else:
            call = partial(build, base.path, True, recipe, path, deadline)
        (chosen,) = held_out.measure(pool.run([call]))
        selection = replace(
            selection, chosen=chosen, frontier=[*selection.frontier, chosen.checkpoint], built=selection.built + 1
        )
    return selection
