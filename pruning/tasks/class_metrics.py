"""Macro-F1 and the worst class's recall, as scikit-learn has them. Both follow from the counts of each class."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from evoprune.pruning.spec.metrics import MACRO_F1, WORST_RECALL
from evoprune.pruning.tasks.scores import Array

Labels = NDArray[np.int64]


def class_counts(y: Labels, predicted: Labels, classes: int) -> Array:
    """[3, classes]: how many are of each class, are predicted as it, and both."""
    return np.array([np.bincount(each, minlength=classes) for each in (y, predicted, y[y == predicted])], np.float64)


def class_figures(counts: Array) -> dict[str, Array]:
    true, said, right = counts
    ratios = {"recall": (right, true), "precision": (right, said), "f1": (2 * right, true + said)}
    return {name: part / np.maximum(whole, 1) for name, (part, whole) in ratios.items()}


def _macro_f1(counts: Array) -> float:
    return float(class_figures(counts)["f1"][counts[0] + counts[1] > 0].mean())


def _worst_recall(counts: Array) -> float:
    return float(class_figures(counts)["recall"][counts[0] > 0].min())


def observe_classes(y: Labels, predicted: Labels, classes: int) -> dict[str, Array]:
    """By metric, [rows] whose mean is its value and whose spread gives its standard error: jackknife pseudo-values."""
    counts = class_counts(y, predicted, classes)
    kinds, kind_of_row = np.unique(y * classes + predicted, return_inverse=True)

    def observe(metric: Callable[[Array], float]) -> Array:
        rows = ((kind[None] // classes, kind[None] % classes) for kind in kinds)
        without = [metric(counts - class_counts(label, said, classes)) for label, said in rows]
        deviations = -(len(y) - 1) * np.array(without)[kind_of_row]
        return metric(counts) + deviations - deviations.mean()

    return {MACRO_F1: observe(_macro_f1), WORST_RECALL: observe(_worst_recall)}
