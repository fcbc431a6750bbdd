"""Which levels one member computes for all, and leaves in a file."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from evoprune.pruning.evaluation.sparse import SparseLevels
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.workload import Keeps, Workload

LevelKey = tuple[int, int]  # a weight's place, and how many of its values are kept
_MOST_BYTES = 16 << 30


class SharedLevels:
    def __init__(self, workload: Workload, devices: int, scratch: Path) -> None:
        self._weights = workload.weights
        self._worthwhile = devices > 1 and workload.effort.calibrates and not workload.structure.reshapes
        self._room_bytes = min(_MOST_BYTES, shutil.disk_usage(scratch).free // 4)
        self._there: set[LevelKey] = set()

    def plan(self, candidates: Sequence[Keeps]) -> tuple[list[LevelKey], list[list[int]]]:
        """The levels to compute, the largest first, and for each candidate the places of those that it needs."""
        lacking = [self._lacking(each) for each in candidates]
        levels = sorted(set().union(*lacking), key=lambda level: (-self._weights[level[0]].size, level))
        places = {level: place for place, level in enumerate(levels)}
        return levels, [[places[level] for level in each] for each in lacking]

    def add(self, levels: Sequence[LevelKey], size_bytes: int) -> None:
        self._there.update(levels)
        self._room_bytes -= size_bytes

    def _lacking(self, keeps: Keeps) -> set[LevelKey]:
        if not self._worthwhile or self._room_bytes <= 0:
            return set()
        return {(index, keep) for index, keep in enumerate(keeps) if keep < self._weights[index].nonzero} - self._there


def share(index: int, keep: int, replica: Replica) -> int:
    assert isinstance(replica.levels, SparseLevels)
    return replica.levels.share(index, keep)
