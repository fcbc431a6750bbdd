"""Which checkpoints are tested, and in what order. These rules see only positions and the shares of a budget spent.

A position counts steps of 5% in cost, towards smaller models.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from evoprune.pruning.search.crossing import Crossing

T = TypeVar("T")
SPACING = -math.log(0.95)
# Around the position at which the budget is expected to run out. The first miss ends a climb, so it starts far inside
# the budget, and takes long steps there, since each test costs a checkpoint.
_LEAD_IN = (-45, -18, -8, -4, -2)
_SAFE_DISTANCE = 8


def climbing_order(last: int, affordable: float = math.inf) -> list[int]:
    """Positions up to `last`, where 0 is expected to be the last that passes.

    If there is time for only so many checkpoints, about that many lead up to 0.
    """
    lead_in = [*_LEAD_IN, 0]
    if affordable < len(lead_in):
        lead_in = [lead_in[round(index)] for index in np.linspace(1, len(lead_in) - 1, max(int(affordable), 2))]
    order = list(lead_in)
    while order[-1] < last:
        order.append(order[-1] + 1 + (len(order) - len(lead_in)) // 3)  # The further out, the longer the steps.
    return [*(position for position in order if position < last), last]


def climb(order: Sequence[T], test: Callable[[list[T]], list[float]], at_once: int, stop: Callable[[], bool]) -> None:
    """Test in an order that was fixed beforehand, up to the first miss. `test` gives the share that each spends.

    A wrong result needs the first checkpoint that is truly over budget to pass its test. So the confidence of one test
    holds for the whole sequence, however long that is (fixed-sequence testing; Maurer, Hothorn and Lehmacher, 1995).
    """
    for start in range(0, len(order), at_once):
        if (start and stop()) or max(test(list(order[start : start + at_once]))) > 1:
            return


def bisect(
    positions: int, first: list[int], test: Callable[[list[int]], list[float]], stop: Callable[[bool], bool]
) -> None:
    """Narrow down where the estimated loss leaves the budget. `stop` is told whether any has passed yet."""
    crossing = Crossing(positions, SPACING)
    passed = crossing.run(first, test, lambda: stop(crossing.passed >= 0))
    if passed < 0 < crossing.missed:  # Time is up, but any result is better than none.
        test([max(crossing.missed - 2 * _SAFE_DISTANCE, 0)])
