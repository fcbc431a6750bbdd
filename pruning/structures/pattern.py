"""`structure: 2:4`, or any N:M. A group either takes the pattern or stays as it is."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from evoprune.pruning.compression.sparsity.masks import Pattern
from evoprune.pruning.evaluation.levels import Levels
from evoprune.pruning.evaluation.sparse import SparseLevels
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.workload import Keeps, Workload
from evoprune.pruning.search.choices import ChoiceSpace
from evoprune.pruning.search.loop import SearchContext
from evoprune.pruning.search.profile import measured_losses
from evoprune.pruning.search.rules import Rule, Rules
from evoprune.pruning.search.space import Space
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.structures.weights import SingleWeights
from evoprune.pruning.tasks.scores import Array


@dataclass(frozen=True)
class Patterned(SingleWeights):
    smooth: ClassVar[bool] = False
    tightens: ClassVar[bool] = False

    keep: int
    block: int

    def unfit(self, weight: Weight) -> str | None:
        """Why the weight cannot take the pattern."""
        if not weight.layout.multiplies or weight.layout.embeds:
            return f"{self.keep}:{self.block} applies to matrix products and convolutions, outside scripted code"
        if (inputs := weight.shape[0 if weight.layout.transposed else 1]) % self.block:
            return f"{self.keep}:{self.block} needs a number of inputs that {self.block} divides, not {inputs}"
        return None

    def pattern(self, weight: Weight) -> Pattern:
        return Pattern(self.keep, self.block, int(np.prod(weight.shape[2:])))

    def levels(self, workload: Workload, device: torch.device, folder: Path, notes: list[str]) -> Levels:
        return SparseLevels(workload, device, folder, notes, [self.pattern(each) for each in workload.weights])

    def _masked(self, workload: Workload, weight: Weight) -> tuple[int, float]:
        """By magnitude: how many values the pattern keeps, and the share of the squared norm that it loses."""
        squares = weight.layout.matrices(workload.dense.state[weight.name]).double().square()
        kept = self.pattern(weight).mask(squares) & (squares > 0)
        return int(kept.sum()), float(squares[~kept].sum() / squares.sum())

    def space(self, workload: Workload, spec: JobSpec) -> Space:
        weights = workload.weights
        counts = [[self._masked(workload, each)[0] for each in weights], [each.nonzero for each in weights]]
        options = [sorted({tuple(row[i] for i in group.members) for row in counts}) for group in workload.groups]
        prices = np.array([each.price(spec.minimized) for each in weights])

        def price(keeps: Keeps) -> float:
            return float(prices @ keeps)

        sizes = [each.size for each in weights]
        return ChoiceSpace(workload.groups, options, sizes, price, spec.rate_bounds, spec.minimized)

    def rules(self, workload: Workload, space: Space, folder: Path) -> Rules:
        assert isinstance(space, ChoiceSpace)
        lost = [sum(self._masked(workload, workload.weights[i])[1] for i in each.members) for each in workload.groups]
        losses = [np.array([share, 0.0][-len(each) :]) for share, each in zip(lost, space.options, strict=True)]
        return _InOrder(space, losses)


class _InOrder(Rules):
    """Groups take the pattern in the order of what they lose for what that saves."""

    names = ("magnitude",)

    def __init__(self, space: ChoiceSpace, losses: list[Array]) -> None:
        self._space, self._expected = space, losses
        self._priority = self._ordered(losses)

    def _ordered(self, losses: list[Array]) -> Array:
        space = self._space
        saved = [space.most_cost - space.price(space.alone(group, 0)) for group in range(len(losses))]
        ranks = np.argsort(np.argsort([each[0] / max(gain, 1e-9) for each, gain in zip(losses, saved, strict=True)]))
        return (space.low + space.high) / 2 + 0.01 * ranks / len(ranks)

    def point(self, rule: str, cost: float) -> Array:
        return self._space.rescale(self._priority, cost)

    def informed(self, context: SearchContext) -> list[Rule]:
        losses = measured_losses(context, self._expected)
        return [partial(self._space.rescale, self._ordered(losses))] if losses else []
