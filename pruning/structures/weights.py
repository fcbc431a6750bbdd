"""`structure: weights`: single weights become zeros."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from evoprune.pruning.evaluation.calibrating import calibrate_inputs, calibrate_outputs
from evoprune.pruning.evaluation.levels import Levels
from evoprune.pruning.evaluation.sparse import SparseLevels
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.workload import Workload
from evoprune.pruning.search.densities import DensitySpace
from evoprune.pruning.search.rules import Rules
from evoprune.pruning.search.sharing import sharing_in
from evoprune.pruning.search.space import Space
from evoprune.pruning.search.thresholds import WeightRules
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.structures.base import Structure


@dataclass(frozen=True)
class SingleWeights(Structure):
    smooth: ClassVar[bool] = True
    tightens: ClassVar[bool] = True

    def calibrate(self, pool: Pool, workload: Workload, base: Path | None, deadline: Deadline) -> None:
        effort = workload.effort
        wanted = {calibrate_inputs: effort.calibrates, calibrate_outputs: "admm" in effort.final_methods.values()}
        pool.run([partial(call, base, deadline) for call, needed in wanted.items() if needed])

    def levels(self, workload: Workload, device: torch.device, folder: Path, notes: list[str]) -> Levels:
        return SparseLevels(workload, device, folder, notes)

    def space(self, workload: Workload, spec: JobSpec) -> Space:
        sharing = [sharing_in(group, workload) for group in workload.groups]
        return DensitySpace(workload.weights, workload.groups, sharing, spec.rate_bounds, spec.minimized)

    def rules(self, workload: Workload, space: Space, folder: Path) -> Rules:
        assert isinstance(space, DensitySpace)
        return WeightRules(workload, space, folder)

    def figures(self, workload: Workload, state: State) -> list[dict[str, Any]]:
        return [
            {
                "size": sum(weight.size for weight in weights),
                "kept": sum(int(state[weight.name].count_nonzero()) for weight in weights),
                "unit": "weights",
                "weights": [weight.name for weight in weights],
            }
            for weights in ([workload.weights[index] for index in group.members] for group in workload.groups)
        ]
