"""A candidate's narrower tensors. Each consumer is refitted by itself, on the base's statistics."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from cachetools import LRUCache
from safetensors.torch import load_file
from torch import Tensor

from evoprune.pruning.compression.channels.consumers import Consumer
from evoprune.pruning.compression.channels.cutting import axis_masks, cut
from evoprune.pruning.compression.channels.plan import Plan
from evoprune.pruning.compression.channels.refit import refit_columns
from evoprune.pruning.compression.channels.statistics import Statistics, Sums
from evoprune.pruning.evaluation.levels import Levels, statistics_path, to_stored
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.runtime.workload import Keeps, Workload

KEPT = "#kept"  # beside a rung's tensors: a mask over the dense model's units, set after set
SHARDS = 2  # Calibration batches are dealt out to so many calls, however many devices there are.


def ranking_path(folder: Path, index: int) -> Path:
    return statistics_path(folder, "ranking", index)


def sums_path(folder: Path, shard: int, index: int) -> Path:
    return statistics_path(folder, f"sums{shard}", index)


class ChannelLevels(Levels):
    def __init__(self, workload: Workload, device: torch.device, folder: Path, notes: list[str], plan: Plan) -> None:
        super().__init__(workload, device, folder, notes)
        self.plan = plan
        self._refits, self._statistics = (LRUCache[Hashable, Any](self.capacity_bytes, _bytes) for _ in range(2))
        names = [{name for name, _ in each.places} for each in plan.sets]
        self._touching = [[i for i, own in enumerate(names) if weight.name in own] for weight in workload.weights]

    def marks(self, keeps: Keeps | None) -> list[Hashable]:
        keeps = keeps or tuple(each.units for each in self.plan.sets)
        return [tuple(keeps[index] for index in sets) for sets in self._touching]

    def quick(self, keeps: Keeps, stale: list[int]) -> Iterable[tuple[str, Tensor]]:
        return self.final(keeps).items() if stale else ()

    def final(self, keeps: Keeps, hurried: Callable[[], bool] = lambda: False, near: bool = False) -> State:
        state, kept = self.workload.dense.state, [ranks < keep for ranks, keep in zip(self._ranks, keeps, strict=True)]
        masks, tensors = axis_masks(self.plan.sets, kept, state), {name: state[name] for name in self.plan.tensors}
        for index, consumer in enumerate(self.plan.consumers):
            if not masks[consumer.axis].all() and (refitted := self._refitted(index, masks[consumer.axis])):
                tensors[consumer.name], missing = refitted
                del masks[consumer.axis]
                if consumer.shift:
                    name, sign = consumer.shift
                    tensors[name] = to_stored(state[name].to(missing) + sign * missing, state[name].dtype)
        earlier = state.get(KEPT, torch.ones(sum(self.plan.dense_units), dtype=torch.bool))
        return tensors | cut(tensors, masks) | {KEPT: earlier.masked_scatter(earlier, torch.cat(kept))}

    def clear(self) -> None:
        self._refits.clear()

    def matrix(self, consumer: Consumer) -> Tensor:
        return consumer.matrix(self.workload.dense.state[consumer.name].to(self._device, torch.float32))

    def statistics(self, index: int) -> Statistics | None:
        """Of the consumer at that place, if it has any."""
        if index in self._statistics:
            return self._statistics[index]
        sums: Sums = {}
        for path in filter(Path.exists, (sums_path(self.folder, shard, index) for shard in range(SHARDS))):
            sums |= {key: sums.get(key, 0) + each for key, each in load_file(path, device=str(self._device)).items()}
        found = Statistics.of(self.plan.consumers[index], sums)
        if found is None and self.workload.effort.calibrates:
            name = self.plan.consumers[index].name
            self._notes.append(f"{name}: its inputs could not be recorded, so they were cut by norm, with no refit.")
        return _remembered(self._statistics, index, found)

    @cached_property
    def _ranks(self) -> list[Tensor]:
        return [load_file(ranking_path(self.folder, index))["ranks"] for index in range(len(self.plan.sets))]

    def _refitted(self, index: int, mask: Tensor) -> tuple[Tensor, Tensor] | None:
        """The consumer's weight with only those inputs, and the constant that each output then lacks."""
        if (key := (index, mask.numpy().tobytes())) in self._refits:
            return self._refits[key]
        if (statistics := self.statistics(index)) is None:
            return None
        consumer = self.plan.consumers[index]
        dense, matrix = self.workload.dense.state[consumer.name], self.matrix(consumer)
        kept = torch.zeros(matrix.shape[1], dtype=torch.bool).index_fill_(0, consumer.columns(mask.nonzero()[:, 0]), 1)
        matrix, missing = refit_columns(matrix, kept.to(self._device), statistics)
        weight = to_stored(consumer.stored(matrix, dense), dense.dtype)
        if not weight.isfinite().all():
            self._notes.append(f"{consumer.name}: its refit overflowed {dense.dtype}, so it was only cut.")
            return None
        return _remembered(self._refits, key, (weight, missing.view(-1, consumer.taps).sum(1)))


def _remembered(cache: LRUCache[Hashable, Any], key: Hashable, value: Any) -> Any:
    with suppress(ValueError):  # It is larger than the whole cache.
        cache[key] = value
    return value


def _bytes(value: Statistics | tuple[Tensor, Tensor] | None) -> int:
    return 1 if value is None else (value.covariance if isinstance(value, Statistics) else value[0]).nbytes
