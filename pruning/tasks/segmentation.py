"""Semantic segmentation: a class for each pixel."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import PADDING, Batch, Examples
from evoprune.pruning.models.outputs import Outputs
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.metrics import AGREEMENT, KL, MASK_AGREEMENT, MIOU
from evoprune.pruning.tasks.base import Observations, Task, are_probabilities, is_whole
from evoprune.pruning.tasks.divergences import KlDivergence
from evoprune.pruning.tasks.scores import Array, Scores, jackknifed

_VOID = 255  # how image files mark a pixel that has no label
_KAPPA = "kappa"


@dataclass(frozen=True)
class Segmentation(Task):
    """Outputs are [rows, classes, height, width], where one class stands for two. `y` is [rows, height, width].

    The scores are resized to the masks, which are often larger.
    """

    name = "segmentation"
    metrics = (MIOU, "accuracy")
    comparisons = (AGREEMENT, MASK_AGREEMENT, KL)
    suggested = ("miou:1pt", "mask-agreement:5pt")

    width: int
    probabilities: bool = False

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor | None, asked: bool) -> Self | None:
        if outputs.dim() != 4 and not (asked and outputs.dim() == 3):
            return None
        fits = y is None or ((y.dim() == 3 or (y.dim() == 4 and 1 in y.shape[1::2])) and (asked or is_whole(y)))
        return cls(outputs.shape[1] if outputs.dim() == 4 else 1) if fits else None

    @property
    def classes(self) -> int:
        return max(self.width, 2)

    def tuned(self, outputs: Tensor) -> Self:
        return replace(self, probabilities=are_probabilities(self.divergence.by_position(outputs)))

    @property
    def divergence(self) -> KlDivergence:
        return KlDivergence(self.width, self.probabilities, class_axis=1)

    def targets(self, y: Tensor, source: str) -> Tensor:
        """As small whole numbers, since masks are large. Whatever is no class is void."""
        y = y if y.dim() == 3 else y.squeeze(1) if y.shape[1] == 1 else y.squeeze(3)
        values = set(y.unique().tolist())
        if self.classes == 2 and values <= {0, _VOID}:  # black and white
            return (y != 0).to(torch.uint8)
        wrong = sorted(values - {*range(self.classes), _VOID, PADDING, -1})
        if wrong:
            raise SpecError(
                f"{source}: a mask holds {wrong[0]:g}, but the model has {self.classes} classes. Number them from 0 to "
                f"{self.classes - 1} as in training, with {_VOID} for pixels that have no label."
            )
        return y if y.dtype == torch.uint8 else y.to(torch.int16)

    def _logits(self, output: Tensor, size: torch.Size) -> Tensor:
        """[rows, classes, *size]"""
        logits = self.divergence.logits(output).mT.unflatten(2, output.shape[-2:])
        return logits if size == logits.shape[2:] else nn.functional.interpolate(logits, size, mode="bilinear")

    def _counts(self, output: Tensor, wanted: Tensor) -> Tensor:
        """[rows, classes, 3]: the pixels that are wanted in each class, are predicted as it, and both."""
        counts = []
        for scores, y in zip(output.split(1), wanted.long(), strict=True):  # One at a time: resized, they are large.
            labelled = (y >= 0) & (y < self.classes)
            y, predicted = y[labelled], self._logits(scores, y.shape)[0].argmax(0)[labelled]
            sides = y, predicted, y[y == predicted]
            counts.append(torch.stack([each.bincount(minlength=self.classes) for each in sides], 1))
        return torch.stack(counts).double() * (torch.nan if output.isnan().any() else 1)

    def observe(self, outputs: Outputs, batch: Batch) -> Observations:
        return dict.fromkeys((MIOU, "correct", _KAPPA), self._counts(outputs[0], batch.targets))

    def compare(self, outputs: Outputs, dense: Outputs, batch: Batch, metrics: Collection[str]) -> Observations:
        counts = self._counts(outputs[0], self._logits(dense[0], dense[0].shape[-2:]).argmax(1))
        return super().compare(outputs, dense, batch, metrics) | {MASK_AGREEMENT: counts}

    def finish(self, scores: Scores, examples: Examples, metrics: Collection[str]) -> Scores:
        return jackknifed(scores, {MIOU: _mean_iou, MASK_AGREEMENT: _mean_iou, "correct": _accuracy, _KAPPA: _kappa})

    def label_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        y = y.long().where((y >= 0) & (y.long() < self.classes), PADDING)
        total = nn.functional.cross_entropy(self._logits(outputs, y.shape[1:]), y, reduction="sum")
        return total / (y != PADDING).sum().clamp(min=1)

    def near_chance(self, scores: Scores, predictions: Tensor, y: Tensor) -> str | None:
        return f"a mean IoU of {scores.mean(MIOU):.1%}" if scores.mean(_KAPPA) < 0.1 else None


def _mean_iou(counts: Array) -> Array:
    """Of [..., classes, 3], over the classes that are wanted or predicted anywhere."""
    union = counts[..., 0] + counts[..., 1] - counts[..., 2]
    return (counts[..., 2] / np.maximum(union, 1)).sum(-1) / np.maximum((union != 0).sum(-1), 1)


def _accuracy(counts: Array) -> Array:
    return counts[..., 2].sum(-1) / np.maximum(counts[..., 0].sum(-1), 1)


def _kappa(counts: Array) -> Array:
    """Cohen's: 0 for guessing, however common the background is."""
    chance = (counts[..., 0] * counts[..., 1]).sum(-1) / np.maximum(counts[..., 0].sum(-1), 1) ** 2
    return (_accuracy(counts) - chance) / np.maximum(1 - chance, 1e-12)
