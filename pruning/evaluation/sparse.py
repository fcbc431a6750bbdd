"""Levels of single weights, and their cache. A level is one weight pruned to one count, and refitted."""

import shutil
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

import torch
from safetensors.torch import load_file
from torch import Tensor

from evoprune.pruning.compression.sparsity import FALLBACK, METHODS
from evoprune.pruning.compression.sparsity.base import Factors, IllConditionedError, Layer, Method
from evoprune.pruning.compression.sparsity.masks import Pattern
from evoprune.pruning.evaluation.levels import Levels, statistics_path, to_stored, write_tensors
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.runtime.workload import Keeps, Workload

_LEAST_FREE_BYTES = 2 << 30
STATISTICS = ("inputs", "outputs")


@dataclass(frozen=True)
class Level:
    places: Tensor  # flat indices of the kept values
    values: Tensor  # in the stored dtype

    @classmethod
    def of(cls, weight: Tensor) -> "Level":
        places = weight.flatten().nonzero().flatten()
        return cls(places.int() if weight.numel() < 2**31 else places, weight.flatten()[places])

    @property
    def size_bytes(self) -> int:
        return self.places.nbytes + self.values.nbytes

    def expand(self, shape: tuple[int, ...]) -> Tensor:
        weight = self.values.new_zeros(shape)
        weight.view(-1)[self.places] = self.values
        return weight


class SparseLevels(Levels):
    """Keeps the most recently used, up to `capacity_bytes`. Others go to disk."""

    def __init__(
        self,
        workload: Workload,
        device: torch.device,
        folder: Path,
        notes: list[str],
        patterns: list[Pattern] | None = None,
    ) -> None:
        super().__init__(workload, device, folder, notes)
        self._patterns = patterns
        self._cache: OrderedDict[tuple[int, int], Level] = OrderedDict()
        self._methods: dict[tuple[int, str], Method] = {}
        self.size_bytes = 0

    def marks(self, keeps: Keeps | None) -> list[Hashable]:
        return list(keeps or self.workload.dense_keeps)

    def quick(self, keeps: Keeps, stale: list[int]) -> Iterator[tuple[str, Tensor]]:
        for index in stale:
            weight = self.workload.weights[index]
            if keeps[index] < weight.nonzero:
                yield weight.name, self.get(index, keeps[index]).expand(weight.shape)
            else:
                yield weight.name, self.workload.dense.state[weight.name]

    def final(self, keeps: Keeps, hurried: Callable[[], bool] = lambda: False, near: bool = False) -> State:
        weights = self.workload.weights
        pruned = [index for index, keep in enumerate(keeps) if keep < weights[index].nonzero]
        # Each rung in an order of its own, so that members which work side by side find each other's factorisations.
        order = Random(hash(keeps)).sample(pruned, len(pruned))
        tensors = {index: self.prune(index, keeps[index], final=not hurried(), near=near) for index in order}
        return {weights[index].name: tensors[index] for index in pruned}

    def get(self, index: int, keep: int) -> Level:
        if (index, keep) not in self._cache:
            if (path := self._path(index, keep)).exists():
                level = Level(**load_file(path, device=str(self._device)))
            else:
                level = Level.of(self.prune(index, keep, final=False))
            self._cache[index, keep] = level
            self.size_bytes += level.size_bytes
        self._cache.move_to_end((index, keep))
        while self.size_bytes > self.capacity_bytes and len(self._cache) > 1:
            self._spill(*self._cache.popitem(last=False))
        return self._cache[index, keep]

    def clear(self) -> None:
        self._cache.clear()
        self.size_bytes = 0

    def _spill(self, key: tuple[int, int], level: Level) -> None:
        self.size_bytes -= level.size_bytes
        if not self._path(*key).exists() and shutil.disk_usage(self.folder).free > _LEAST_FREE_BYTES:
            write_tensors(vars(level), self._path(*key))

    def share(self, index: int, keep: int) -> int:
        """Compute a level for all members. Returns its size in bytes."""
        level = self.get(index, keep)
        write_tensors(vars(level), self._path(index, keep))
        return level.size_bytes

    def prune(self, index: int, keep: int, final: bool, near: bool = False) -> Tensor:
        """The weight with exactly `keep` non-zero values, in its stored shape and dtype."""
        weight, effort = self.workload.weights[index], self.workload.effort
        dense = self.workload.dense.state[weight.name].to(self._device)
        name = (effort.final_methods if final else effort.level_methods)[weight.name]
        method, thorough = self._method(index, name), final and not near
        pruned = weight.layout.stored(method.prune(keep, thorough), weight.shape)
        if not method.refits:
            return dense.where(pruned != 0, 0)
        if (stored := to_stored(pruned, dense.dtype)).isfinite().all():
            return stored
        self._notes.append(f"{weight.name}: its refit overflowed {dense.dtype}, so it was pruned by {FALLBACK}.")
        pruned = weight.layout.stored(self._method(index, FALLBACK).prune(keep, thorough), weight.shape)
        return dense.where(pruned != 0, 0)

    def _path(self, index: int, keep: int) -> Path:
        return self.folder / f"level-{index}-{keep}.safetensors"

    def _method(self, index: int, name: str) -> Method:
        if self.workload.effort.large:  # Kept, they would take several times the model's memory.
            return self._prepare(index, name)
        if (index, name) not in self._methods:
            self._methods[index, name] = self._prepare(index, name)
        return self._methods[index, name]

    def _prepare(self, index: int, name: str) -> Method:
        weight = self.workload.weights[index]
        kind = METHODS[name]
        layer = self._layer(index, kind.refits)
        if name != "magnitude" and layer.energy is None and layer.usage is None:
            self._notes.append(f"{weight.name}: its inputs could not be recorded, so it was pruned by magnitude.")
            return METHODS["magnitude"](layer)
        if kind.refits and layer.gram is None:
            if layer.energy is not None:
                self._notes.append(f"{weight.name}: it is too wide to refit, so it was pruned by {FALLBACK}.")
            return METHODS[FALLBACK](layer)
        if kind.refits and layer.scarcity > 1:
            self._notes.append(
                f"{weight.name}: it has more inputs than there are calibration examples, so its refit was damped "
                "more. Give more data as train."
            )
        try:
            return kind(layer)
        except IllConditionedError:
            self._notes.append(f"{weight.name}: its inputs determine no refit, so it was pruned by {FALLBACK}.")
            return METHODS[FALLBACK](layer)

    def _layer(self, index: int, whole: bool) -> Layer:
        weight = self.workload.weights[index]
        statistics: dict[str, Tensor] = {}
        for kind in STATISTICS:
            if (path := statistics_path(self.folder, kind, index)).exists():
                found = {
                    key: value.to(self._device)
                    for key, value in load_file(path).items()
                    if whole or key not in ("gram", "fisher")
                }
                if all(value.isfinite().all() for value in found.values()):
                    statistics |= found
        dense = self.workload.dense.state[weight.name].to(self._device, torch.float32)
        layer = Layer(weight.layout.matrices(dense).contiguous(), **statistics)  # type: ignore[arg-type]
        effort, pattern = self.workload.effort, self._patterns[index] if self._patterns else None
        remember = partial(self._remember, index)
        return replace(layer, pattern=pattern, large=effort.large, thrifty=effort.thrifty, remember=remember)

    def _remember(self, index: int, name: str, compute: Callable[[], Factors]) -> Factors:
        if not (path := statistics_path(self.folder, name, index)).exists():
            write_tensors(dict(zip("ab", compute(), strict=True)), path)
        found = load_file(path, device=str(self._device))
        return found["a"].clone(), found["b"].clone()  # Products with a mapped file's unaligned values are slower.
