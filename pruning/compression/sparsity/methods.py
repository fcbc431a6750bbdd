"""Choosing the weights that one layer keeps: exactly as many as asked, and the same ones each time.

Masks come first, then what a method is given and must return, and then the methods. ADMM is in admm.py.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.compression.base import Constraint

_TIGHTENINGS, _TIGHT_BY = 50, 0.6  # how often the masks are tightened, and over which share of the training
_SALIENCY_POWER = 0.3  # of the mean squared gradient. 0 would be magnitude, and 0.5 Optimal Brain Damage.
_SALIENCY_FLOOR = 1e-3  # of its mean, so that weights which no batch has used yet are still told apart by size

# An embedding's rows count by how often they are looked up, smoothed so that rare words keep something.
_USAGE_PRIOR = 0.1  # of the mean usage, added to every row's
_USAGE_POWER = 0.4
_ROW_RESERVE = 0.15  # of the kept weights, shared evenly among an embedding's rows

Factors = tuple[Tensor, Tensor]

_SPAN = 128  # inputs whose mask is chosen together, as in the paper
_DAMPINGS = (0.01, 0.1, 1.0)  # the paper's, and more where that leaves the matrix singular


@dataclass(frozen=True)
class Pattern:
    """`keep` of every `block` inputs. Those of a convolution are its channels, which lie `kernel` columns apart."""

    keep: int
    block: int
    kernel: int = 1

    def mask(self, scores: Tensor) -> Tensor:
        """Scores and mask are [..., inputs]. Of equal scores, the earlier are kept."""
        blocks = scores.unflatten(-1, (-1, self.block, self.kernel)).mT
        return (ranks_in_rows(blocks) < self.keep).mT.flatten(-3)


def threshold(scores: Tensor, keep: int) -> Tensor:
    """The `keep`-th highest score."""
    flat = scores.flatten()
    if flat.device.type != "cpu":
        return flat.topk(keep, sorted=False).values.min()
    # Several times faster than kthvalue, and without quantile's limit on size.
    return flat.new_tensor(np.partition(flat.numpy(), len(flat) - keep)[len(flat) - keep])


def keep_best(scores: Tensor, keep: int) -> Tensor:
    """A mask of the `keep` highest scores. Of equal scores, the earlier are kept."""
    if keep == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    cut = threshold(scores, keep)
    above, tied = scores > cut, scores == cut
    return above | (tied & (tied.flatten().cumsum(0).reshape(scores.shape) <= keep - above.sum()))


def ranks_in_rows(scores: Tensor) -> Tensor:
    """Each score's place along the last axis; 0 is the best."""
    order = scores.argsort(dim=-1, descending=True, stable=True)
    places = torch.arange(scores.shape[-1], device=scores.device).expand_as(order)
    return torch.empty_like(order).scatter_(-1, order, places)


class GradualMasks(Constraint):
    """Gradual pruning (Zhu and Gupta, 2017): fast at first, while many weights are redundant, and ever more slowly.

    Pruned weights never return. Letting them gained nothing on LeNet-300, and little on the benchmark's LSTM.
    """

    def __init__(self, parameters: list[Tensor], counts: list[int]) -> None:
        self._parameters, self._final_counts = parameters, counts
        self._masks = [(parameter != 0).to(parameter.dtype) for parameter in parameters]
        self._first_counts = [int(mask.count_nonzero()) for mask in self._masks]
        self._curvatures = [torch.zeros_like(parameter) for parameter in parameters]
        self._steps, self._tightenings = 0, 0

    def before_step(self) -> None:
        for parameter, mask in zip(self._parameters, self._masks, strict=True):
            if parameter.grad is not None:
                parameter.grad.mul_(mask)

    def after_step(self, progress: float) -> None:
        self._steps += 1
        weight = max(2 / (self._steps + 1), 1e-3)  # A long memory: some words are rare.
        for parameter, curvature in zip(self._parameters, self._curvatures, strict=True):
            if parameter.grad is not None:
                curvature.mul_(1 - weight).addcmul_(parameter.grad, parameter.grad, value=weight)
        due = math.ceil(min(progress / _TIGHT_BY, 1) * _TIGHTENINGS)
        if due > self._tightenings:
            self._tightenings = due
            self._tighten((1 - due / _TIGHTENINGS) ** 2)
        for parameter, mask in zip(self._parameters, self._masks, strict=True):
            parameter.mul_(mask)  # Momentum would move a weight on after its gradient has been masked.

    def _tighten(self, still_to_go: float) -> None:
        for index, (parameter, mask) in enumerate(zip(self._parameters, self._masks, strict=True)):
            first, final = self._first_counts[index], self._final_counts[index]
            keep, kept = round(final * (first / final) ** still_to_go), mask.flatten().nonzero().flatten()
            if keep < len(kept):
                curvature = self._curvatures[index].take(kept)
                curvature += _SALIENCY_FLOOR * curvature.mean() + 1e-30
                saliency = (parameter.take(kept).abs() * curvature**_SALIENCY_POWER).nan_to_num()
                mask.put_(kept, keep_best(saliency, keep).to(mask.dtype))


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


class SparseGpt(Method):
    """Frantar and Alistarh, 2023: prune input by input, and let the later inputs make up for each error."""

    refits = True

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self._scale = layer.input_scale() * layer.usage_scale()
        self._factor = _inverse_factor(layer)

    def prune(self, keep: int, thorough: bool) -> Tensor:
        layer, factor = self.layer, self._factor
        weight = layer.weight * self._scale
        pivots = factor.diagonal(dim1=1, dim2=2).unsqueeze(1)
        # Each span gets the share of `keep` that it would win now: equal shares would be spent on dead inputs too.
        planned = layer.eligible((weight / pivots).abs(), keep)
        chosen, pattern = layer.best(planned, keep), layer.pattern
        quotas = [int(span.sum()) for span in chosen.sum((0, 1)).cpu().split(_SPAN)]
        for start, quota in zip(range(0, weight.shape[2], _SPAN), quotas, strict=True):
            span = slice(start, start + _SPAN)
            part, local = weight[..., span], factor[:, span, span]
            settled = (planned[..., span] < 0) | planned[..., span].isinf()
            scores = planned[..., span].where(settled, (part / pivots[..., span]).abs())
            if pattern is None:
                kept = keep_best(scores, quota)
            elif _SPAN % (pattern.block * pattern.kernel):  # Its blocks cross the spans.
                kept = chosen[..., span]
            else:
                kept = pattern.mask(scores) & layer.allowed[..., span]
            errors = torch.zeros_like(part)
            for column in range(part.shape[2]):
                this = slice(column, column + 1)
                errors[..., this] = part[..., this].where(~kept[..., this], 0) / local[:, this, this]
                part[..., column:] -= errors[..., this] * local[:, this, column:]
            part.masked_fill_(~kept, 0)
            weight[..., span.stop :] -= errors @ factor[:, span, span.stop :]
        return weight / self._scale


def _inverse_factor(layer: Layer) -> Tensor:
    """The upper Cholesky factor of the inverse Gram matrix, with as little damping as will do."""
    for damping in _DAMPINGS:
        lower, failed = torch.linalg.cholesky_ex(layer.correlation(damping))
        if not failed.any():
            upper, failed = torch.linalg.cholesky_ex(torch.cholesky_inverse(lower), upper=True)
            if not failed.any():
                return upper
    raise IllConditionedError
