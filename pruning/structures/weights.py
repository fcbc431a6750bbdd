"""`structure: weights`: single weights become zeros."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from pruning.evaluation.calibrating import calibrate_inputs, calibrate_outputs
from pruning.evaluation.clock import Deadline
from pruning.evaluation.levels import Levels
from pruning.evaluation.pool import Pool
from pruning.evaluation.sparse import SparseLevels
from pruning.evaluation.workload import Workload
from pruning.models.checkpoints import State
from pruning.search.densities import DensitySpace
from pruning.search.rules import Rules
from pruning.search.sharing import sharing_in
from pruning.search.space import Space
from pruning.search.thresholds import WeightRules
from pruning.spec.job import JobSpec
from pruning.structures.base import Structure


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
