"""The rules for single weights. Most give every weight a score, and keep those above one threshold."""

import math
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from safetensors import safe_open
from torch import Tensor

from evoprune.pruning.evaluation.levels import statistics_path
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.workload import Workload
from evoprune.pruning.search.densities import DensitySpace
from evoprune.pruning.search.loop import SearchContext
from evoprune.pruning.search.rules import Rule, Rules
from evoprune.pruning.tasks.scores import Array

_CURVE_POINTS, _SAMPLED_FROM, _SAMPLE = 512, 1 << 22, 1 << 20
_DAMPING = 0.3  # of the mean, added to each input's and each output's share
Curve = tuple[Array, Array]  # log count against the log score of the last weight kept, in rising order of score


class WeightRules(Rules):
    names = ("lamp", "uniform", "erk", "global")

    def __init__(self, workload: Workload, space: DensitySpace, folder: Path) -> None:
        self._workload, self._space, self._folder = workload, space, folder

    def point(self, rule: str, cost: float) -> Array:
        if rule == "uniform":
            shape = np.zeros(len(self._space.names))
        elif rule == "erk":  # Erdos-Renyi-Kernel (Evci and others, 2020)
            shape = np.log(self._space.by_group([sum(w.shape) for w in self._workload.weights]) / self._space.sizes)
        else:
            return self._above_one_threshold(self._curves[rule], cost)
        return self._space.rescale(shape, cost)

    def informed(self, context: SearchContext) -> list[Rule]:
        """Optimal Brain Damage (LeCun and others, 1990), with the curvature that calibration found.

        That holds only for small changes, so the first guess goes half way back to LAMP. Where levels are quick
        enough for a survey, that guesses better.
        """
        if self._workload.surveys:
            return []
        curves = []
        for index, weight in enumerate(self._workload.weights):
            energy, sensitivity = self._stored("inputs", index, "energy"), self._stored("outputs", index, "sensitivity")
            if energy is None or sensitivity is None or weight.layout.embeds:
                return []
            # The sensitivities already hold the inputs' total energy.
            inputs, outputs = (each + _DAMPING * each.mean() for each in (energy / energy.sum(), sensitivity))
            squares = weight.layout.matrices(self._workload.dense.state[weight.name]).float().square()
            saliences = _falling(squares * inputs.unsqueeze(1) * outputs.unsqueeze(2), weight)
            curves.append(_curve(saliences / weight.price(self._space.minimized), weight))
        damage = partial(self._above_one_threshold, curves)
        return [lambda cost: self._space.rescale((damage(cost) + self.point("lamp", cost)) / 2, cost), damage]

    def _stored(self, kind: str, index: int, key: str) -> Tensor | None:
        if not (path := statistics_path(self._folder, kind, index)).exists():
            return None
        with safe_open(path, "pt") as file:
            found = file.get_tensor(key) if key in set(file.keys()) else None
        return found if found is not None and found.isfinite().all() and found.any() else None

    @cached_property
    def _curves(self) -> dict[str, list[Curve]]:
        curves: dict[str, list[Curve]] = {"global": [], "lamp": []}
        for weight in self._workload.weights:
            squares = _falling(self._workload.dense.state[weight.name], weight) ** 2 + 1e-300
            curves["global"].append(_curve(squares, weight))
            # LAMP (Lee and others, 2021) divides each square by the sum of those that are at least as large.
            curves["lamp"].append(_curve(squares / squares.cumsum() * (len(squares) / weight.nonzero), weight))
        return curves

    def _above_one_threshold(self, curves: list[Curve], cost: float) -> Array:
        def point(threshold: float) -> Array:
            keeps = [math.exp(np.interp(threshold, scores, counts)) for scores, counts in curves]
            return np.log(self._space.by_group(keeps) / self._space.sizes)

        low, high = min(scores[0] for scores, _ in curves) - 1, max(scores[-1] for scores, _ in curves) + 1
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (middle, high) if self._space.cost(point(middle)) > cost else (low, middle)
        return self._space.rescale(point(low), cost)


def _falling(scores: Tensor, weight: Weight) -> Array:
    """The sizes of the scores of the non-zero values. Of billions, sorting all would take longer than the search."""
    flat = scores.flatten()
    if weight.nonzero > _SAMPLED_FROM:
        flat = flat[np.sort(np.random.default_rng(0).integers(0, len(flat), _SAMPLE))]
    count = max(1, round(weight.nonzero * len(flat) / weight.size))
    return np.sort(flat.float().abs().numpy())[::-1][:count].astype(np.float64)


def _curve(falling: Array, weight: Weight) -> Curve:
    keeps = np.unique(np.geomspace(1, len(falling), _CURVE_POINTS).round().astype(np.int64))[::-1]
    return np.log(falling[keeps - 1] + 1e-300), np.log(keeps * (weight.nonzero / len(falling)))
