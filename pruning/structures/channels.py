"""`structure: channels`: channels, neurons and heads are cut out, and the layers that read them are refitted."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from evoprune.pruning.compression.channels.calibrating import collect_sums, rank_set
from evoprune.pruning.compression.channels.costs import LatencyTable, Prices
from evoprune.pruning.compression.channels.cutting import attribute_values, axis_masks
from evoprune.pruning.compression.channels.levels import KEPT, SHARDS, ChannelLevels, ranking_path
from evoprune.pruning.compression.channels.plan import Plan
from evoprune.pruning.compression.channels.timing import time_layers
from evoprune.pruning.evaluation.levels import Levels
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.workload import Keeps, Workload
from evoprune.pruning.search.choices import ChoiceSpace
from evoprune.pruning.search.loop import SearchContext
from evoprune.pruning.search.profile import measured_losses
from evoprune.pruning.search.rules import Rule, Rules
from evoprune.pruning.search.space import Space
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.structures.base import Structure
from evoprune.pruning.tasks.scores import Array


@dataclass(frozen=True)
class Channels(Structure):
    """A candidate's `keeps` count the units of each set, and a group's members are sets."""

    reshapes: ClassVar[bool] = True

    plan: Plan
    prices: Prices

    def calibrate(self, pool: Pool, workload: Workload, base: Path | None, deadline: Deadline) -> None:
        if workload.effort.calibrates:
            pool.run([partial(collect_sums, base, deadline, shard) for shard in range(SHARDS)])
        pool.run([partial(rank_set, base, index) for index in range(len(self.plan.sets))])

    def levels(self, workload: Workload, device: torch.device, folder: Path, notes: list[str]) -> Levels:
        return ChannelLevels(workload, device, folder, notes, self.plan)

    def timed(self, pool: Pool, spec: JobSpec, threads: int, known: dict[str, Any] | None) -> Self:
        if spec.minimized != "latency":
            return self
        table = LatencyTable.from_json(known) if known else pool.run([partial(time_layers, self.plan, threads)])[0]
        return replace(self, prices=replace(self.prices, table=table))

    def timings(self) -> dict[str, Any] | None:
        table: LatencyTable | None = self.prices.table
        return table.as_json([each.name for each in self.plan.sets]) if table else None

    def space(self, workload: Workload, spec: JobSpec) -> Space:
        options = [self._options(group.members) for group in workload.groups]
        price = partial(self.prices.of, spec.minimized)
        return ChoiceSpace(workload.groups, options, self.plan.dense_units, price, spec.rate_bounds, spec.minimized)

    def _options(self, members: tuple[int, ...]) -> list[Keeps]:
        """Each width of each member, with the others as near to the same share as they can get."""
        plan = self.plan
        widths = [np.array([w for w in plan.widths[i] if w <= plan.sets[i].units]) for i in members]
        shares = [np.log(each / plan.dense_units[i]) for each, i in zip(widths, members, strict=True)]
        return sorted(
            {
                tuple(int(each[np.abs(own - share).argmin()]) for each, own in zip(widths, shares, strict=True))
                for share in np.concatenate(shares)
            }
        )

    def rules(self, workload: Workload, space: Space, folder: Path) -> Rules:
        assert isinstance(space, ChoiceSpace)
        curves = [load_file(ranking_path(folder, i))["losses"].numpy() for i in range(len(self.plan.sets))]
        losses = [
            np.array([sum(curves[i][keep] for i, keep in zip(group.members, each, strict=True)) for each in options])
            for group, options in zip(workload.groups, space.options, strict=True)
        ]
        return _Uniform(space, losses)

    def after(self, state: State, changed: State) -> Self:
        if KEPT not in changed:
            return self
        kept = changed[KEPT].split(self.plan.dense_units)
        masks = axis_masks(self.plan.sets, kept, state)
        sets = [each.renumbered(units, masks) for each, units in zip(self.plan.sets, kept, strict=True)]
        return replace(self, plan=replace(self.plan, sets=sets))

    def changes(self) -> list[str]:
        return self.plan.tensors

    def attributes(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        return attribute_values(self.plan.attributes, tensors)

    def settings(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        return attribute_values(self.plan.settings, tensors)

    def figures(self, workload: Workload, state: State) -> list[dict[str, Any]]:
        masks = state[KEPT].split(self.plan.dense_units) if KEPT in state else None
        kept = [int(each.sum()) for each in masks] if masks else self.plan.dense_units
        rows = []
        for group in workload.groups:
            sets = [self.plan.sets[index] for index in group.members]
            heads = all(each.heads for each in sets)
            counted = [1 if heads else each.channels_each for each in sets]
            names = (name for each in sets for name, _ in (*each.producers, *each.consumers))
            rows.append(
                {
                    "size": sum(n * each.units for n, each in zip(counted, sets, strict=True)),
                    "kept": sum(n * kept[index] for n, index in zip(counted, group.members, strict=True)),
                    "unit": "heads" if heads else "channels",
                    "weights": list(dict.fromkeys(names)),
                }
            )
        return rows


class _Uniform(Rules):
    names = ("uniform",)

    def __init__(self, space: ChoiceSpace, losses: list[Array]) -> None:
        self._space, self._expected = space, losses

    def point(self, rule: str, cost: float) -> Array:
        return self._space.rescale(np.zeros(len(self._space.names)), cost)

    def informed(self, context: SearchContext) -> list[Rule]:
        space, losses = self._space, measured_losses(context, self._expected)
        return [lambda cost: space.rescale(space.descend(losses, cost), cost)] if losses else []
