"""How much further each round prunes. A step is the log of the ratio between two costs."""

import math

FIRST_STEP = math.log(2)
LEAST_STEP = 0.025
NEAR_MISS = 1.6  # budgets
_SHORTEST_PLANNED = 0.08
_BUDGETS_PER_STEP = 1.8  # Near its end, a budget is spent about this fast by a step of 1.


def step_after_recovery(spent: float, rounds_left: int) -> float:
    """`spent` is the share of the budget that the round used. A miss costs less while rounds remain to retry it."""
    boldness = 1 + 0.4 * min(max(rounds_left - 1, 0), 2)
    return min(boldness * max((1 - spent) / _BUDGETS_PER_STEP, _SHORTEST_PLANNED), FIRST_STEP)


def step_after_miss(step: float, spent_before: float, spent: float) -> float:
    """From the last good round again: a little short of where the line between the two leaves the budget."""
    share = 0.8 * (1 - spent_before) / max(spent - spent_before, 1e-9)
    return step * min(max(share, 0.35), 0.7)


def step_to_target(cost: float, target_cost: float, rounds_left: int) -> float:
    """Early steps are longer, since they are easier to recover from."""
    return math.log(cost / target_cost) * 2 / (rounds_left + 1)
