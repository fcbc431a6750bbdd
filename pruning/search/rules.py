"""Fixed rules that share a cost among the groups without looking at data."""

import math
from functools import cached_property

import numpy as np

from pruning.evaluation.workload import Workload
from pruning.metrics.catalog import Array
from pruning.search.space import Space

RULES = ("lamp", "uniform", "erk", "global")
_CURVE_POINTS = 512


class Rules:
    def __init__(self, workload: Workload, space: Space) -> None:
        self._workload, self._space = workload, space

    def point(self, rule: str, cost: float) -> Array:
        if rule == "uniform":
            shape = np.zeros(len(self._space.names))
        elif rule == "erk":  # Erdos-Renyi-Kernel (Evci and others, 2020)
            shape = np.log(self._space.by_group([sum(w.shape) for w in self._workload.weights]) / self._space.sizes)
        else:
            shape = self._above_one_threshold(self._curves[rule], cost)
        return self._space.rescale(shape, cost)

    @cached_property
    def _curves(self) -> dict[str, list[tuple[Array, Array]]]:
        """For each tensor, log count against the log score of the last weight kept, in rising order of score."""
        curves: dict[str, list[tuple[Array, Array]]] = {"global": [], "lamp": []}
        for weight in self._workload.weights:
            values = self._workload.dense.state[weight.name].flatten().float().abs().numpy()
            squares = np.sort(values)[::-1][: weight.nonzero].astype(np.float64) ** 2 + 1e-300
            keeps = np.unique(np.geomspace(1, weight.nonzero, _CURVE_POINTS).round().astype(np.int64))[::-1]
            # LAMP (Lee and others, 2021) divides each square by the sum of those that are at least as large.
            for rule, scores in (("global", squares), ("lamp", squares / squares.cumsum())):
                curves[rule].append((np.log(scores[keeps - 1]), np.log(keeps)))
        return curves

    def _above_one_threshold(self, curves: list[tuple[Array, Array]], cost: float) -> Array:
        def point(threshold: float) -> Array:
            keeps = [math.exp(np.interp(threshold, scores, counts)) for scores, counts in curves]
            return np.log(self._space.by_group(keeps) / self._space.sizes)

        low, high = min(scores[0] for scores, _ in curves) - 1, max(scores[-1] for scores, _ in curves) + 1
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (middle, high) if self._space.cost(point(middle)) > cost else (low, middle)
        return point(low)
