"""What a model was observed to do on a split, row by row.

Confidence bounds need one number for each row, whose mean is the metric and whose spread gives its standard error.
Macro-F1, the worst recall, BLEU and a user's own score are no means over rows, so they get jackknife pseudo-values.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evoprune.pruning.spec.errors import SpecError, describe
from evoprune.pruning.spec.quantities import MACRO_F1, METRICS, OWN_SCORE, WORST_RECALL, Metric

Array = NDArray[np.float64]
Labels = NDArray[np.int64]
DIVERGENCE = "divergence"
_OWN_SCORE_BLOCKS = 32  # Each costs a call of the user's function.
_BLEU_ORDER = 4


@dataclass(frozen=True)
class Scores:
    """One model's observations on one split. A row is an example, a sentence or a whole window of text."""

    sums: dict[str, Array]  # [rows]: each observation summed over the row's targets
    counts: Array  # [rows]: how many targets the row has

    def mean(self, observation: str) -> float:
        return float(self.sums[observation].sum() / self.counts.sum())

    def value(self, metric: Metric) -> float:
        return metric.from_mean(self.mean(metric.observation))

    @property
    def divergence(self) -> float:
        """Distance from the dense model's outputs; infinite where an output was not a number."""
        mean = self.mean(DIVERGENCE)
        return max(mean, 0.0) if math.isfinite(mean) else math.inf


def _pseudo_values(whole: float, left_out: Array, scale: float) -> Array:
    """`left_out` has, for each row, the metric without that row."""
    return whole - scale * (left_out - left_out.mean())


def class_counts(y: Labels, predicted: Labels, classes: int) -> Array:
    """[3, classes]: how many are of each class, are predicted as it, and both."""
    return np.array([np.bincount(each, minlength=classes) for each in (y, predicted, y[y == predicted])], np.float64)


def class_figures(counts: Array) -> dict[str, Array]:
    true, predicted, right = counts
    ratios = {"recall": (right, true), "precision": (right, predicted), "f1": (2 * right, true + predicted)}
    return {name: part / np.maximum(whole, 1) for name, (part, whole) in ratios.items()}


def observe_classes(y: Labels, predicted: Labels, classes: int) -> dict[str, Array]:
    """Macro-F1 and the worst class's recall, as scikit-learn has them."""
    counts = class_counts(y, predicted, classes)
    # Rows in one cell of the confusion matrix are alike, so each cell is left out only once.
    cells, cell_of_row = np.unique(y * classes + predicted, return_inverse=True)
    without = [counts - class_counts(cell[None] // classes, cell[None] % classes, classes) for cell in cells]
    return {
        name: _pseudo_values(metric(counts), np.array([metric(each) for each in without])[cell_of_row], len(y) - 1)
        for name, metric in ((MACRO_F1, _macro_f1), (WORST_RECALL, _worst_recall))
    }


def _macro_f1(counts: Array) -> float:
    return float(class_figures(counts)["f1"][counts[0] + counts[1] > 0].mean())


def _worst_recall(counts: Array) -> float:
    return float(class_figures(counts)["recall"][counts[0] > 0].min())


def observe_bleu(hypotheses: list[str], references: list[str], tokenizer: str = "none") -> Array:
    """sacrebleu's corpus BLEU, from 0 to 100."""
    from sacrebleu.metrics.bleu import BLEU  # Only translation needs it, and it is slow to import.

    def corpus_score(counts: list[int]) -> float:
        matches, totals, lengths = counts[:_BLEU_ORDER], counts[_BLEU_ORDER:-2], counts[-2:]
        return BLEU.compute_bleu(matches, totals, lengths[0], lengths[1], smooth_method="exp").score

    metric = BLEU(tokenize=tokenizer, effective_order=True)
    sentences = (metric.sentence_score(said, [meant]) for said, meant in zip(hypotheses, references, strict=True))
    counts = np.array([[*each.counts, *each.totals, each.sys_len, each.ref_len] for each in sentences])
    total = counts.sum(0)
    left_out = np.array([corpus_score((total - row).tolist()) for row in counts])
    return _pseudo_values(corpus_score(total.tolist()), left_out, len(counts) - 1)


@dataclass(frozen=True)
class OwnScore:
    """The user's own scoring function."""

    function: Callable[[Tensor, Tensor], Any]  # (outputs, y) of a whole split -> one number, or one per row
    higher_is_better: bool

    @property
    def metric(self) -> Metric:
        return replace(METRICS[OWN_SCORE], higher_is_better=self.higher_is_better)

    def observe(self, outputs: Tensor, y: Tensor) -> Array:
        if not outputs.isfinite().all():
            return np.full(len(y), math.nan)
        score = self._call(outputs, y)
        if score.numel() == len(y):
            return score.numpy()
        if score.numel() != 1:
            raise SpecError(
                f"score: it returned {score.numel()} numbers for {len(y)} rows. Return one, or one per row."
            )
        blocks = min(_OWN_SCORE_BLOCKS, len(y))
        block = torch.arange(len(y)) % blocks
        left_out = torch.cat([self._call(outputs[block != each], y[block != each]) for each in range(blocks)])
        widening = math.sqrt(1 + 3 / blocks)  # for the few degrees of freedom that so few blocks give
        scale = (blocks - 1) * math.sqrt(len(y) / blocks) * widening
        return _pseudo_values(float(score), left_out[block].numpy(), scale)

    def _call(self, outputs: Tensor, y: Tensor) -> Tensor:
        try:
            return torch.as_tensor(self.function(outputs, y), dtype=torch.float64).flatten()
        except Exception as error:
            raise SpecError(f"score: it raised {describe(error)}. It is called as score(outputs, y).") from error
