"""Wanda (Sun, Liu, Bair and Kolter, 2024): weight times input norm, compared within each output. No refit."""

from torch import Tensor

from evoprune.pruning.compression.sparsity.base import Layer, relative
from evoprune.pruning.compression.sparsity.magnitude import WeightedMagnitude
from evoprune.pruning.compression.sparsity.masks import ranks_in_rows


class Wanda(WeightedMagnitude):
    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        scores = relative(layer.weight.abs() * layer.input_scale())
        # Rank first, so that every output keeps as many as any other; the score shares out the remainder.
        order = scores.shape[2] - ranks_in_rows(scores) + (scores / (1 + scores)).double()
        self._order = order.where(layer.allowed, -1)

    def prune(self, keep: int, thorough: bool) -> Tensor:
        if self.layer.usage is not None:
            return super().prune(keep, thorough)
        return self.layer.weight.where(self.layer.best(self._order, keep), 0)
