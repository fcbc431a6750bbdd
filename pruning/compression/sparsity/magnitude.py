"""Keeping the largest weights as they are."""

from torch import Tensor

from evoprune.pruning.compression.sparsity.base import Method


class Magnitude(Method):
    """Uses no statistics at all."""

    def prune(self, keep: int, thorough: bool) -> Tensor:
        weight = self.layer.weight
        return weight.where(self.layer.best(weight.abs(), keep), 0)


class WeightedMagnitude(Method):
    """Weighs by input norm or by an embedding's usage. It stands in where another method has nothing to refit on."""

    def prune(self, keep: int, thorough: bool) -> Tensor:
        layer = self.layer
        return layer.weight.where(layer.mask(layer.weight.abs() * layer.input_scale() * layer.usage_scale(), keep), 0)
