"""The user's own scoring function."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from evoprune.pruning.spec.errors import SpecError, describe
from evoprune.pruning.spec.metrics import METRICS, OWN_SCORE, Metric
from evoprune.pruning.tasks.scores import Array

_BLOCKS = 32


@dataclass(frozen=True)
class OwnScore:
    function: Callable[[Tensor, Tensor], Any]  # (outputs, y) of a whole split -> one number, or one per row
    higher_is_better: bool

    @property
    def metric(self) -> Metric:
        return replace(METRICS[OWN_SCORE], higher_is_better=self.higher_is_better)

    def observe(self, outputs: Tensor, y: Tensor) -> Array:
        """[rows] whose mean is the score and whose spread gives its standard error."""
        if not outputs.isfinite().all():
            return torch.full((len(y),), math.nan).double().numpy()
        score = self._call(outputs, y)
        if score.numel() == len(y):
            return score.numpy()
        if score.numel() != 1:
            raise SpecError(
                f"score: it returned {score.numel()} numbers for {len(y)} rows. Return one, or one per row."
            )
        # A score such as F1 is no mean over rows. Jackknife pseudo-values over blocks stand in for them.
        blocks = min(_BLOCKS, len(y))
        block = torch.arange(len(y)) % blocks
        without = torch.cat([self._call(outputs[block != each], y[block != each]) for each in range(blocks)])
        widening = math.sqrt(1 + 3 / blocks)  # for the few degrees of freedom that so few blocks give
        deviations = (-(blocks - 1) * math.sqrt(len(y) / blocks) * widening * without)[block]
        return (score + deviations - deviations.mean()).numpy()

    def _call(self, outputs: Tensor, y: Tensor) -> Tensor:
        try:
            return torch.as_tensor(self.function(outputs, y), dtype=torch.float64).flatten()
        except Exception as error:
            raise SpecError(f"score: it raised {describe(error)}. It is called as score(outputs, y).") from error
