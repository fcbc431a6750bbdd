"""What a structure must give the pipeline."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

if TYPE_CHECKING:  # A workload holds its structure.
    from evoprune.pruning.evaluation.levels import Levels
    from evoprune.pruning.models.checkpoints import State
    from evoprune.pruning.runtime.clock import Deadline
    from evoprune.pruning.runtime.pool import Pool
    from evoprune.pruning.runtime.workload import Workload
    from evoprune.pruning.search.rules import Rules
    from evoprune.pruning.search.space import Space
    from evoprune.pruning.spec.job import JobSpec


class Structure(ABC):
    """Planned once, when a job is checked. It travels to the members with the workload."""

    reshapes: ClassVar[bool] = False  # whether tensors change their shapes
    smooth: ClassVar[bool] = False  # whether a group can take any rate, and its loss follows that smoothly
    tightens: ClassVar[bool] = False  # whether retraining can get to a candidate's counts gradually, with no refit

    @abstractmethod
    def calibrate(self, pool: Pool, workload: Workload, base: Path | None, deadline: Deadline) -> None:
        """Leave the statistics that the levels of this base need."""

    @abstractmethod
    def levels(self, workload: Workload, device: torch.device, folder: Path, notes: list[str]) -> Levels: ...

    @abstractmethod
    def space(self, workload: Workload, spec: JobSpec) -> Space: ...

    @abstractmethod
    def rules(self, workload: Workload, space: Space, folder: Path) -> Rules:
        """`folder` has the statistics."""

    @abstractmethod
    def figures(self, workload: Workload, state: State) -> list[dict[str, Any]]:
        """For the report: each group's `size`, `kept`, `unit` and `weights` in a model with these tensors."""

    def timed(self, pool: Pool, spec: JobSpec, threads: int, known: dict[str, Any] | None) -> Self:
        """The structure with what its costs need to have measured on the job's device, unless that is `known`."""
        return self

    def after(self, state: State, changed: State) -> Self:
        """The structure of the model whose `state` has been changed so."""
        return self

    def changes(self) -> list[str]:
        """The tensors beside the weights that levels change."""
        return []

    def attributes(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        """The values that attributes of modules must have in a model with these tensors."""
        return {}

    def settings(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        """The same for a Hugging Face model's config, as far as that can state them."""
        return {}

    def timings(self) -> dict[str, Any] | None:
        """For the report: what `timed` measured."""
        return None
