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
_SAFE_DISTANCE = 8


def climbing_order(last: int, noise: float = 0.0, affordable: float = math.inf) -> list[int]:
    """Positions up to `last`, where 0 is expected to be the last that passes.

    The first miss ends a climb, so it starts far inside the budget, and takes long steps there since each test costs a
    checkpoint. `noise` is the share of the budget that the bound's margin takes. The more it is, the less 0 can be
    trusted, and the more chances short steps give for a miss by chance. If there is time for only so many checkpoints,
    about that many lead up to 0.
    """
    lead_in = [-45, -18, -8, -3, -1] if noise > 0.4 else [-18, -8, -3, -1]
    if affordable < len(lead_in):
        lead_in = [lead_in[round(index)] for index in np.linspace(-4, -1, max(int(affordable), 2))]
    order, stride = list(lead_in), 2 if noise > 0.15 else 1
    while order[-1] < last:
        order.append(order[-1] + stride + (len(order) - len(lead_in)) // 4)  # The further out, the longer the steps.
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
