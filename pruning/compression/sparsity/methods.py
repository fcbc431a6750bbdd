"""What a method of pruning one layer is given and must return, and the methods that do not refit."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from evoprune.pruning.compression.sparsity.masks import Pattern, keep_best, ranks_in_rows

# An embedding's rows count by how often they are looked up, smoothed so that rare words keep something.
_USAGE_PRIOR = 0.1  # of the mean usage, added to every row's
_USAGE_POWER = 0.4
_ROW_RESERVE = 0.15  # of the kept weights, shared evenly among an embedding's rows

Factors = tuple[Tensor, Tensor]


class IllConditionedError(ArithmeticError):
    """The statistics do not determine a refit, even with more damping."""


@dataclass(frozen=True)
class Layer:
    """One weight as matrices, with the statistics that calibration could collect for it."""

    weight: Tensor  # [blocks, outputs, inputs] in fp32
    gram: Tensor | None = None
    energy: Tensor | None = None
    vectors: Tensor | None = None
    usage: Tensor | None = None
    fisher: Tensor | None = None
    sensitivity: Tensor | None = None
    common: Tensor | None = None
    pattern: Pattern | None = None  # which the kept weights must follow
    admm_schedule: tuple[int, float] = (60, 0.05)  # of a thorough refit: its steps, and the first penalty
    bfloat16_macs: float = 1e7  # as the plan's `admm_bfloat16_macs`
    # Gives what the function would, perhaps from another device's call under that name.
    shared: Callable[[str, Callable[[], Factors]], Factors] = field(default=lambda _, compute: compute())

    @cached_property
    def allowed(self) -> Tensor:
        """The input's own zeros never return."""
        return self.weight != 0

    @cached_property
    def scarcity(self) -> float:
        """Inputs per calibration vector. From about 1 up, a refit can fit the calibration data and nothing else."""
        return 0.0 if self.vectors is None else self.weight.shape[2] / max(float(self.vectors.min()), 1.0)

    def input_scale(self) -> Tensor:
        """[blocks, 1, inputs]: each input's norm over the typical one. Dead inputs score low, but not zero."""
        if self.energy is None:
            return self.weight.new_ones(1, 1, 1)
        floor = 1e-6 + 0.02 * min(self.scarcity, 1.0) ** 2 + (0.0 if self.usage is None else 1.0)
        return (relative(self.energy) + floor).sqrt().unsqueeze(1)

    def usage_scale(self) -> Tensor:
        """[1, rows, 1]: how often an embedding's rows are looked up, smoothed. One for other layers."""
        if self.usage is None or len(self.usage) != self.weight.shape[1]:
            return self.weight.new_ones(1, 1, 1)
        return (relative(self.usage) + _USAGE_PRIOR).pow(_USAGE_POWER).view(1, -1, 1)

    def correlation(self, damping: float) -> Tensor:
        """[blocks, inputs, inputs]: the Gram matrix of inputs divided by `input_scale`, with a damped unit diagonal."""
        assert self.gram is not None
        scale = self.input_scale()
        matrix = self.gram / self.gram.diagonal(dim1=1, dim2=2).mean().clamp(min=1e-30) / scale / scale.mT
        matrix.diagonal(dim1=1, dim2=2).fill_(1 + damping + 0.1 * min(self.scarcity, 10.0))
        return matrix

    def eligible(self, scores: Tensor, keep: int) -> Tensor:
        """The scores, with zeros ruled out and each embedding row's best few ruled in, so that unseen rows survive."""
        rows = self.weight.shape[1]
        if self.usage is not None and keep >= rows:
            best = scores.where(self.allowed, -1).topk(max(1, int(_ROW_RESERVE * keep / rows))).indices
            scores = scores.scatter(2, best, torch.inf)
        return scores.where(self.allowed, -1)

    def mask(self, scores: Tensor, keep: int) -> Tensor:
        return self.best(self.eligible(scores, keep), keep)

    def best(self, scores: Tensor, keep: int) -> Tensor:
        """A pattern decides by itself how many are kept."""
        return self.pattern.mask(scores) & self.allowed if self.pattern else keep_best(scores, keep)


def relative(values: Tensor) -> Tensor:
    return values / values.mean().clamp(min=1e-30)


class Method(ABC):
    """Prunes one layer at any rate. The constructor does the work that all rates share."""

    refits = False  # whether it needs `gram`

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    @abstractmethod
    def prune(self, keep: int, thorough: bool) -> Tensor:
        """The layer's matrices with `keep` non-zero weights. `thorough` buys a better answer with more time."""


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


class Wanda(WeightedMagnitude):
    """Sun, Liu, Bair and Kolter, 2024: weight times input norm, compared within each output."""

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
