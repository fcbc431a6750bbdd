"""Which of the checkpoints that progressive narrowing made is returned."""

from evoprune.pruning.tasks.budgets import SURELY_WITHIN
from evoprune.pruning.training.checkpoints import Checkpoint
from evoprune.pruning.verification.held_out import HeldOutTest, Trial
from evoprune.pruning.verification.selection import climb


def undominated(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Those that are closer to the dense model than any that costs no more, from the largest to the smallest."""
    front: list[Checkpoint] = []
    for checkpoint in sorted(checkpoints, key=lambda each: (each.recipe.cost, each.validation.divergence)):
        if not front or checkpoint.validation.divergence < front[-1].validation.divergence:
            front.append(checkpoint)
    return front[::-1]


def smallest_within_bound(checkpoints: list[Checkpoint], held_out: HeldOutTest) -> Trial | None:
    """The order of the tests follows from the search data alone, and the first miss ends them."""
    order = undominated(checkpoints)
    # A test takes up to a minute in onnxruntime, so those that are foregone conclusions are left out.
    ranges = [held_out.likely_spent(each) for each in order]
    first = max((place for place, (_, most) in enumerate(ranges) if most <= SURELY_WITHIN), default=0)
    last = max((place for place, (least, _) in enumerate(ranges) if least <= 1), default=0)
    climb(order[first : last + 1], lambda some: [each.spent for each in held_out.test(some)], 2, lambda: False)
    return held_out.smallest_pass()


def smallest_within_estimate(checkpoints: list[Checkpoint], held_out: HeldOutTest) -> Trial | None:
    """The search data must agree, so only those that it passes are tested, from the smallest up."""
    hopeful = sorted(filter(held_out.passes_on_search_data, checkpoints), key=lambda each: each.recipe.cost)
    for start in range(0, len(hopeful), 2):
        held_out.test(hopeful[start : start + 2])
        if chosen := held_out.smallest_pass():
            return chosen
    return None
