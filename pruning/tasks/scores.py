"""What a model was observed to do on a split, row by row.

Confidence bounds need one number for each row, whose mean is the metric and whose spread gives its standard error.
F1, IoU, the worst recall, BLEU and a user's own score are no means over rows, so they get jackknife pseudo-values.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evoprune.pruning.spec.metrics import MACRO_F1, WORST_RECALL, Metric

Array = NDArray[np.float64]
Labels = NDArray[np.int64]
DIVERGENCE = "divergence"
_BLEU_ORDER = 4


@dataclass(frozen=True)
class Scores:
    """One model's observations on one split. A row is an example, a window of text, a query or a passage."""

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


def pseudo_values(whole: float, left_out: Array, scale: float) -> Array:
    """`left_out` has, for each row, the metric without that row."""
    return whole - scale * (left_out - left_out.mean())


def weighted(observations: Array, counts: Array) -> Array:
    """Scores are weighted by each row's targets. These sums have the observations' own mean and spread all the same."""
    mean = np.mean(observations)
    return mean * counts + (observations - mean) * counts.mean()


def jackknifed(scores: Scores, metrics: Mapping[str, Callable[[Array], Array]]) -> Scores:
    """For those observations that are counts, [rows, ...]. Each function takes their totals, with any axes ahead."""
    sums = dict(scores.sums)
    for name in metrics.keys() & sums.keys():
        total = sums[name].sum(0)
        values = pseudo_values(float(metrics[name](total)), metrics[name](total - sums[name]), len(scores.counts) - 1)
        sums[name] = weighted(values, scores.counts)
    return Scores(sums, scores.counts)


def f1_of_counts(counts: Array) -> Array:
    """Of [..., 3]: how many are true, found, and both. Finding none where there are none is right."""
    total = counts[..., 0] + counts[..., 1]
    return np.where(total == 0, 1.0, 2 * counts[..., 2] / np.maximum(total, 1))


def ratio_of_counts(counts: Array) -> Array:
    return counts[..., 0] / np.maximum(counts[..., 1], 1)


def rows_by_group(groups: Array) -> list[Labels]:
    order = groups.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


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
        name: pseudo_values(metric(counts), np.array([metric(each) for each in without])[cell_of_row], len(y) - 1)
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
    return pseudo_values(corpus_score(total.tolist()), left_out, len(counts) - 1)
