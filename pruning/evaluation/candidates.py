"""Scoring candidates that are made of levels."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from pruning.evaluation.levels import levels_folder
from pruning.evaluation.pool import Call, Pool, T
from pruning.evaluation.replica import Replica
from pruning.evaluation.scoring import score
from pruning.evaluation.sparse import SparseLevels
from pruning.evaluation.workload import Keeps, Split, Workload
from pruning.metrics.scores import Scores


@dataclass(frozen=True)
class Candidate:
    rates: tuple[float, ...]  # by group
    keeps: Keeps
    cost: float = 0.0


class Objective(Protocol):
    def fitness(self, replica: Replica, candidate: Candidate) -> float:
        """Of the candidate that `replica.model` now is. Lower is better."""


class Evaluator:
    """Hands candidates to a pool and counts them. No level is computed twice, and no member scores a point twice."""

    def __init__(self, pool: Pool, workload: Workload, base: Path | None = None) -> None:
        """`workload` has the weights of `base`, the rung that levels are cut from."""
        self.pool, self.workload, self.base = pool, workload, base
        self.folder = levels_folder(pool.scratch, base)
        self.evaluations = 0
        self.slowest_seconds = 0.0  # for two candidates: about what it takes when none of their levels is cached
        self._shared: set[tuple[int, int]] = set()
        self._disk_bytes = min(16 << 30, shutil.disk_usage(pool.scratch).free // 4)
        self._objective: Objective | None = None
        self._known: dict[tuple[int | None, Keeps], float] = {}  # under that objective

    def scores(self, candidates: Sequence[Candidate], split: Split, divergence: bool = False) -> list[Scores]:
        return self._run(candidates, [partial(_scores, candidate, split, divergence) for candidate in candidates], None)

    def fitness(self, candidates: Sequence[Candidate], objective: Objective, as_members: bool = False) -> list[float]:
        """With `as_members`, candidate i is member i's: it is scored on that member's device and offered to its row."""
        if objective is not self._objective:
            self._objective, self._known = objective, {}
        keys = [(i if as_members else None, each.keeps) for i, each in enumerate(candidates)]
        new = {key: each for key, each in zip(keys, candidates, strict=True) if key not in self._known}
        calls = [partial(_fitness, each, objective, member) for (member, _), each in new.items()]
        members = [member for member, _ in new if member is not None] if as_members else None
        self._known |= zip(new, self._run(list(new.values()), calls, members), strict=True)
        return [self._known[key] for key in keys]

    def _run(self, candidates: Sequence[Candidate], calls: Sequence[Call[T]], members: list[int] | None) -> list[T]:
        started = time.time()
        self._share_levels(candidates)
        answers = self.pool.run([partial(_on, self.base, call) for call in calls], members)
        self.evaluations += len(calls)
        self.slowest_seconds = max(self.slowest_seconds, (time.time() - started) * 2 / max(len(calls), 2))
        return answers

    def _share_levels(self, candidates: Sequence[Candidate]) -> None:
        cheap = self.workload.structure.reshapes or not self.workload.effort.calibrates
        if len(self.pool.devices) == 1 or self._disk_bytes <= 0 or cheap:
            return
        weights = self.workload.weights
        needed = {(i, keep) for each in candidates for i, keep in enumerate(each.keeps) if keep < weights[i].nonzero}
        missing = sorted(needed - self._shared, key=lambda level: (-weights[level[0]].size, level))
        self._disk_bytes -= sum(self.pool.run([partial(_on, self.base, partial(_share, *level)) for level in missing]))
        self._shared |= needed


def _on(base: Path | None, call: Call[T], replica: Replica) -> T:
    replica.start_from(base)
    return call(replica)


def _share(index: int, keep: int, replica: Replica) -> int:
    assert isinstance(replica.levels, SparseLevels)
    return replica.levels.share(index, keep)


def _scores(candidate: Candidate, split: Split, divergence: bool, replica: Replica) -> Scores:
    replica.swap_in(candidate.keeps)
    return score(replica, replica.model, split, divergence=divergence, rough=True)


def _fitness(candidate: Candidate, objective: Objective, member: int | None, replica: Replica) -> float:
    replica.swap_in(candidate.keeps)
    fitness = objective.fitness(replica, candidate)
    if member is not None:
        replica.results.offer(member, fitness, candidate.rates)
    return fitness
