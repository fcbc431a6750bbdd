"""Multi-label classification: any number of labels for each row."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import Batch, Examples
from evoprune.pruning.models.outputs import Outputs
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.metrics import AGREEMENT, KL, MACRO_F1, MICRO_F1
from evoprune.pruning.tasks.base import Observations, Task, are_probabilities
from evoprune.pruning.tasks.divergences import KlDivergence
from evoprune.pruning.tasks.kinds import Classification
from evoprune.pruning.tasks.scores import Array, Scores, f1_of_counts, jackknifed


@dataclass(frozen=True)
class MultiLabel(Task):
    """Outputs are [rows, labels], as logits or probabilities. A label is given from a probability of a half.

    `accuracy` and `agreement` count a row as right only if all its labels are.
    """

    name = "multi-label"
    metrics = (MICRO_F1, MACRO_F1, "accuracy", "loss")
    comparisons = (AGREEMENT, KL)
    suggested = ("micro-f1:1pt", "agreement:3pt")
    f1 = MICRO_F1

    probabilities: bool = False

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor | None, asked: bool) -> Self | None:
        if outputs.dim() != 2 or y is None:
            return cls() if asked and outputs.dim() == 2 else None
        return cls() if y.shape[1:] == outputs.shape[1:] and (asked or bool(((y == 0) | (y == 1)).all())) else None

    def tuned(self, outputs: Tensor) -> Self:
        return replace(self, probabilities=are_probabilities(outputs.reshape(-1, 1)))

    @property
    def divergence(self) -> KlDivergence:
        return KlDivergence(1, self.probabilities)

    def vectors(self, output: Tensor) -> Tensor:
        return output.unsqueeze(1)

    def targets(self, y: Tensor, source: str) -> Tensor:
        if not ((y == 0) | (y == 1)).all():
            raise SpecError(f"{source}: y holds other values than 0 and 1. Give a column of those for each label.")
        return y.long()

    def predict(self, outputs: Tensor) -> Tensor:
        return self.divergence.logits(outputs).argmax(-1)

    def observe(self, outputs: Outputs, batch: Batch) -> Observations:
        y, predicted = batch.targets, self.predict(outputs[0])
        loss = -self.divergence.log_probabilities(outputs[0]).gather(2, y.unsqueeze(2)).mean((1, 2))
        counts = torch.stack([y, predicted, y & predicted], 2) + 0 * loss.view(-1, 1, 1)  # NaN where the outputs are
        right = (predicted == y).all(1) & ~loss.isnan()
        return {"correct": right, "loss": loss, MICRO_F1: counts.sum(1), MACRO_F1: counts}

    def compare(self, outputs: Outputs, dense: Outputs, batch: Batch, metrics: Collection[str]) -> Observations:
        same = (self.predict(outputs[0]) == self.predict(dense[0])) & ~outputs[0].isnan()
        return super().compare(outputs, dense, batch, {*metrics} - {AGREEMENT}) | {AGREEMENT: same.all(1)}

    def finish(self, scores: Scores, examples: Examples, metrics: Collection[str]) -> Scores:
        return jackknifed(scores, {MICRO_F1: f1_of_counts, MACRO_F1: _macro_f1})

    def label_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.divergence.logits(outputs).flatten(0, 1), y.flatten())

    def near_chance(self, scores: Scores, predictions: Tensor, y: Tensor) -> str | None:
        return Classification(1).near_chance(scores, predictions, y)


def _macro_f1(counts: Array) -> Array:
    """Of [..., labels, 3], over the labels that are true or given anywhere."""
    is_present = counts[..., 0] + counts[..., 1] != 0
    return (f1_of_counts(counts) * is_present).sum(-1) / np.maximum(is_present.sum(-1), 1)
