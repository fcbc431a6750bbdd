"""Tasks that need no labels at all: any outputs, and embeddings."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import Batch, Examples
from evoprune.pruning.data.padding import Padding
from evoprune.pruning.models.outputs import Outputs
from evoprune.pruning.spec.metrics import AGREEMENT, COSINE, KL, OUTPUT_ERROR, RECALL, USUAL_DEPTH, depth, family
from evoprune.pruning.tasks.base import Observations, Task
from evoprune.pruning.tasks.divergences import Disagreement, Divergence, SquaredError
from evoprune.pruning.tasks.scores import Array, Scores

_VECTORS, _DENSE_VECTORS = "vectors", "dense vectors"
_QUERIES_AT_ONCE = 512
_LARGEST_INDEX = 10_000  # A larger split is searched in parts of about this size, since the work grows with the square.


@dataclass(frozen=True)
class AnyOutputs(Task):
    """Any model, compared with its dense self. `job/outputs.py` fits the fields to it."""

    name = "outputs"
    on_request: ClassVar[tuple[str, ...]] = (AGREEMENT, KL, COSINE)
    learns_from_labels = False

    distance: Divergence = field(default_factory=SquaredError)
    padding: Padding | None = None  # where the main output has a position for each of the input's
    time_axis: int = 1

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor | None, asked: bool) -> Self | None:
        return cls()

    @property
    def divergence(self) -> Divergence:
        return self.distance

    def mask(self, batch: Batch) -> Tensor | None:
        return self.padding.mask(batch.x) if self.padding else None

    def vectors(self, output: Tensor) -> Tensor:
        if self.padding is None:
            return output.reshape(len(output), 1, -1)
        return output.movedim(self.time_axis, 1).reshape(len(output), output.shape[self.time_axis], -1)

    def compare(self, outputs: Outputs, dense: Outputs, batch: Batch, metrics: Collection[str]) -> Observations:
        if outputs[0].shape != dense[0].shape:  # as where a detector finds another number of boxes
            return {name: torch.full((len(batch.x),), torch.nan) for name in self.on_request if name in metrics}
        found = super().compare(outputs, dense, batch, metrics)
        if isinstance(self.distance, Disagreement) and AGREEMENT in metrics:  # The model gives its answers itself.
            differing = 2 * self.distance.per_row(outputs[0], (dense[0],), self.mask(batch))
            found[AGREEMENT] = self.counts(batch).to(differing.device) - differing
        return found


@dataclass(frozen=True)
class Embedding(AnyOutputs):
    """One vector for each row. Distillation minimises their squared error, so they stay in the dense model's space."""

    name = "embedding"
    comparisons = (COSINE, f"recall@{USUAL_DEPTH}")
    on_request = (OUTPUT_ERROR,)
    suggested = ("", "cosine:0.02abs")

    similarity: str = "cosine"  # by which an index finds neighbours: that, dot, euclidean or manhattan

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor | None, asked: bool) -> Self | None:
        return cls() if sum(size > 1 for size in outputs.shape[1:]) == 1 else None

    def compare(self, outputs: Outputs, dense: Outputs, batch: Batch, metrics: Collection[str]) -> Observations:
        vectors = {_VECTORS: outputs[0].flatten(1), _DENSE_VECTORS: dense[0].flatten(1)}
        return super().compare(outputs, dense, batch, metrics) | vectors

    def finish(self, scores: Scores, examples: Examples, metrics: Collection[str]) -> Scores:
        sums = dict(scores.sums)
        queries, index = sums.pop(_VECTORS), sums.pop(_DENSE_VECTORS)
        parts = -(-len(index) // _LARGEST_INDEX)
        for name in (name for name in metrics if family(name) == RECALL):
            sums[name] = np.empty(len(index))
            for rows in (slice(part, None, parts) for part in range(parts)):
                sums[name][rows] = neighbours_kept(queries[rows], index[rows], depth(name), self.similarity)
        return Scores(sums, scores.counts)


def neighbours_kept(queries: Array, index: Array, count: int, similarity: str = "cosine") -> Array:
    """[rows]: the share of each row's dense neighbours that its new vector finds among the other dense vectors.

    That is what a user sees who keeps an existing index. A neighbour that ties with the last true one counts as true.
    """
    if not np.isfinite(queries).all():
        return np.full(len(index), np.nan)
    new, dense = torch.from_numpy(queries), torch.from_numpy(index)
    if similarity == "cosine":
        new, dense = nn.functional.normalize(new), nn.functional.normalize(dense)

    def nearness(vectors: Tensor, rows: Tensor) -> Tensor:
        norm = {"euclidean": 2, "manhattan": 1}.get(similarity)
        near = -torch.cdist(vectors[rows], dense, norm) if norm else vectors[rows] @ dense.T
        return near.scatter_(1, rows.unsqueeze(1), -torch.inf)  # Finding oneself is too easy.

    kept, count = [], min(count, len(index) - 1)
    for rows in torch.arange(len(index)).split(_QUERIES_AT_ONCE):
        true, found = nearness(dense, rows), nearness(new, rows).topk(count).indices
        last = true.topk(count).values[:, -1:]
        kept.append((true.gather(1, found) >= last - 1e-9 * last.abs()).double().mean(1))
    return torch.cat(kept).numpy()
