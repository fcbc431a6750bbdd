"""Reranking: a score for each pair of a query and a passage. Only the order within a query is scored."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import log_softmax
from torch import Tensor

from evoprune.pruning.data.examples import GROUP, Batch, Examples
from evoprune.pruning.models.outputs import Outputs
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.metrics import AGREEMENT, KL, MRR, NDCG, OUTPUT_ERROR, RECALL, USUAL_DEPTH, depth, family
from evoprune.pruning.tasks.base import Observations, Task
from evoprune.pruning.tasks.divergences import SquaredError
from evoprune.pruning.tasks.scores import Array, Scores, rows_by_group

_SCORE, _DENSE_SCORE, _RELEVANCE = "pair's score", "pair's dense score", "relevance"
_LEAD = "lead"  # of a query: the mean sign of the difference in score, from a more relevant passage to a less


@dataclass(frozen=True)
class Ranking(Task):
    """Outputs are [rows, 1], or [rows, 2] with the relevant class second. Finished scores have a row for each query."""

    name = "ranking"
    metrics = (f"ndcg@{USUAL_DEPTH}", f"mrr@{USUAL_DEPTH}")
    comparisons = (AGREEMENT, KL)
    on_request = (RECALL, OUTPUT_ERROR)
    suggested = (f"ndcg@{USUAL_DEPTH}:1pt", "agreement:5pt")
    learns_from_labels = False

    variance: float = 1.0

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor | None, asked: bool) -> Self | None:
        return cls() if asked and outputs[0].numel() <= 2 and (y is None or y.numel() == len(y)) else None

    def tuned(self, outputs: Tensor) -> Self:
        return replace(self, variance=float(outputs.var(0).mean()) or 1.0)

    @property
    def divergence(self) -> SquaredError:
        """On the scores themselves, so that a threshold on them keeps its meaning."""
        return SquaredError(self.variance)

    def targets(self, y: Tensor, source: str) -> Tensor:
        if y.min() < 0:
            raise SpecError(f"{source}: a relevance is {float(y.min()):g}. Give 0 for none, and more for more.")
        return y.flatten().float()

    def observe(self, outputs: Outputs, batch: Batch) -> Observations:
        return {_SCORE: _score(outputs[0]), _RELEVANCE: batch.targets, GROUP: batch.extras[GROUP]}

    def compare(self, outputs: Outputs, dense: Outputs, batch: Batch, metrics: Collection[str]) -> Observations:
        return {_SCORE: _score(outputs[0]), _DENSE_SCORE: _score(dense[0]), GROUP: batch.extras[GROUP]}

    def finish(self, scores: Scores, examples: Examples, metrics: Collection[str]) -> Scores:
        sums = dict(scores.sums)
        queries, own = rows_by_group(sums.pop(GROUP)), sums.pop(_SCORE)
        dense, relevance = sums.pop(_DENSE_SCORE, None), sums.pop(_RELEVANCE, None)
        figures = [
            {name: each[rows].mean() for name, each in sums.items()}
            | ({} if dense is None else against_dense(own[rows], dense[rows], metrics))
            | ({} if relevance is None else against_labels(own[rows], relevance[rows], metrics))
            for rows in queries
        ]
        broken = 1.0 if np.isfinite(own).all() else np.nan
        sums = {name: broken * np.array([each[name] for each in figures]) for name in figures[0]}
        return Scores(sums, np.ones(len(queries)))

    def near_chance(self, scores: Scores, predictions: Tensor, y: Tensor) -> str | None:
        return "relevant passages come first no more often than last" if scores.mean(_LEAD) <= 0.02 else None


def _score(output: Tensor) -> Tensor:
    output = output.reshape(len(output), -1)
    return output[:, 0] if output.shape[1] == 1 else output[:, 1] - output[:, 0]


def _ranked(values: Array, scores: Array) -> Array:
    """The values from the best score down. Ties count against the model, since files often list positives first."""
    return values[np.lexsort((values, -scores))]


def against_labels(scores: Array, relevance: Array, metrics: Collection[str]) -> dict[str, float]:
    """For one query. Gains are linear, as in trec_eval and scikit-learn. With nothing relevant it scores 0."""
    ranked, discounts = _ranked(relevance, scores), 1 / np.log2(np.arange(len(scores)) + 2)
    better = relevance[:, None] > relevance
    figures = {_LEAD: float(np.sign(scores[:, None] - scores)[better].sum() / max(better.sum(), 1))}
    for name in metrics:
        if family(name) == NDCG:
            best, found = ((each * discounts)[: depth(name)].sum() for each in (np.sort(relevance)[::-1], ranked))
            figures[name] = found / best if best else 0.0
        elif family(name) == MRR:
            places = np.flatnonzero(ranked[: depth(name)] > 0)
            figures[name] = 1 / (places[0] + 1) if len(places) else 0.0
    return figures


def against_dense(scores: Array, dense: Array, metrics: Collection[str]) -> dict[str, float]:
    """For one query. A passage that ties with the dense model's last choice counts as one of its choices."""
    ranked, best = _ranked(dense, scores), np.sort(dense)[::-1]
    logs, wanted = log_softmax(np.nan_to_num(scores)), log_softmax(dense)
    figures = {AGREEMENT: float(ranked[0] == best[0]), KL: max(float(np.exp(wanted) @ (wanted - logs)), 0.0)}
    for name in (name for name in metrics if family(name) == RECALL):
        figures[name] = float(np.mean(ranked[: depth(name)] >= best[: depth(name)][-1]))
    return figures
