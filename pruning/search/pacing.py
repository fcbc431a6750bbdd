"""Where the next round of narrowing should aim. These rules see only costs and divergences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Measured = tuple[float, float]  # a checkpoint's cost and divergence
# How fast the log of a distilled checkpoint's divergence rises with the harshness of its cut. The usual slope is
# only a prior: a job's own checkpoints soon outweigh it.
_USUAL_SLOPE, _PRIOR_WEIGHT, _SLOPES = 0.8, 0.3, (0.35, 2.5)
_FURTHEST = 2.5  # in harshness, from what has been measured
FIRST_HARSHNESS = math.log(3)


@dataclass(frozen=True)
class Scale:
    """The *harshness* of a cut is the log of what is removed over what could still be. It has no end on either side."""

    least_cost: float
    dense_cost: float

    def harshness(self, cost: float) -> float:
        span = self.dense_cost - self.least_cost
        return math.log(
            max(self.dense_cost - cost, 1e-3 * span, 1e-12) / max(cost - self.least_cost, 1e-3 * span, 1e-12)
        )

    def cost(self, harshness: float) -> float:
        return self.least_cost + (self.dense_cost - self.least_cost) / (1 + math.exp(harshness))


def harshness_at(scale: Scale, earlier: Sequence[Measured], latest: Sequence[Measured], divergence: float) -> float:
    """Where checkpoints should reach that divergence, going on from the latest with the slope that all of them show."""
    levels, logs = np.array(
        [(scale.harshness(cost), math.log(max(each, 1e-12))) for cost, each in [*earlier, *latest]]
    ).T
    spread = levels - levels.mean()
    slope = np.clip((spread @ logs + _PRIOR_WEIGHT * _USUAL_SLOPE) / (spread @ spread + _PRIOR_WEIGHT), *_SLOPES)
    onward = (math.log(min(max(divergence, 1e-12), 1e12)) - logs[-len(latest) :].mean()) / slope
    return float(levels[-len(latest) :].mean() + np.clip(onward, -_FURTHEST, _FURTHEST))


def next_cost(cost: float, aim: float, rounds_left: int) -> float:
    """Early steps are longer, since they are easier to recover from."""
    return cost * (aim / cost) ** (2 / (rounds_left + 1))
