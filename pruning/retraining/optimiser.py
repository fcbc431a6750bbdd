"""An optimiser that holds only the weights that are still kept, and gives up the least salient of them on demand."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from evoprune.pruning.compression.sparsity.masks import keep_best

_MOMENTUM, _MEMORY = 0.9, 0.99
_SALIENCE_POWER = 0.3  # of the mean squared gradient. 0 would be magnitude, and 0.5 Optimal Brain Damage.
_SALIENCE_FLOOR = 1e-3  # of its mean, so that weights which no batch has used yet are still told apart by size
Kind = Literal["adamw", "adam", "sgd"]


@dataclass
class Entries:
    """The trained entries of one tensor, and what the optimiser remembers of each."""

    tensor: Tensor
    places: Tensor  # flat indices
    rate: float  # the peak learning rate
    decay: float  # per step at that rate

    def __post_init__(self) -> None:
        self.values = self.tensor.detach().flatten()[self.places]
        self.mean, self.square, self.curvature = (torch.zeros_like(self.values) for _ in range(3))
        self.reached = torch.zeros_like(self.values, dtype=torch.bool)  # by a gradient, since this was last cleared

    def shrink_to(self, keep: int) -> None:
        if keep >= len(self.places):
            return
        curvature = self.curvature + _SALIENCE_FLOOR * self.curvature.mean() + 1e-30
        kept = keep_best((self.values.abs() * curvature**_SALIENCE_POWER).nan_to_num(), keep)
        self.tensor.data.put_(self.places, self.values * kept)
        chosen = kept.nonzero().flatten()
        for name in ("places", "values", "mean", "square", "curvature", "reached"):
            setattr(self, name, getattr(self, name)[chosen])


class Optimiser:
    def __init__(self, entries: list[Entries], kind: Kind, clip_norm: float) -> None:
        self.entries, self._kind, self._clip_norm = entries, kind, clip_norm
        self.steps = 0

    def step(self, gradients: list[Tensor], share: float) -> None:
        """`gradients` are those of the whole tensors, and `share` is that of the peak learning rate."""
        self.steps += 1
        slopes = [whole.flatten().index_select(0, e.places) for whole, e in zip(gradients, self.entries, strict=True)]
        if self._clip_norm:
            norm = torch.stack([slope.norm() for slope in slopes]).norm()
            factor = (self._clip_norm / norm).clamp(max=1)
            slopes = [slope.mul_(factor) for slope in slopes]
        unbiased = math.sqrt(1 - _MEMORY**self.steps) / (1 - _MOMENTUM**self.steps)
        for each, slope in zip(self.entries, slopes, strict=True):
            each.mean.lerp_(slope, 1 - _MOMENTUM)
            each.reached |= slope != 0
            square = slope.square_()
            each.curvature.lerp_(square, max(2 / (self.steps + 1), 1e-3))  # A long memory: some words are rare.
            if self._kind == "sgd":
                each.values.add_(each.mean, alpha=-share * each.rate / (1 - _MOMENTUM))
            else:
                each.square.lerp_(square, 1 - _MEMORY)
                each.values.addcdiv_(each.mean, each.square.sqrt().add_(1e-12), value=-share * each.rate * unbiased)
            if each.decay:
                each.values.mul_(1 - share * each.decay)
            each.tensor.data.put_(each.places, each.values)
