"""Masks of the best-scoring weights: exactly as many as asked, and the same ones each time."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.compression.base import Constraint

_TIGHTENINGS, _TIGHT_BY = 50, 0.6  # how often the masks are tightened, and over which share of the training
_SALIENCY_POWER = 0.3  # of the mean squared gradient. 0 would be magnitude, and 0.5 Optimal Brain Damage.
_SALIENCY_FLOOR = 1e-3  # of its mean, so that weights which no batch has used yet are still told apart by size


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
