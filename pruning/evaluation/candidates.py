"""Scoring candidates that are made of levels."""

import operator
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from pruning.evaluation.levels import levels_folder
from pruning.evaluation.pool import Call, Pool, T
from pruning.evaluation.replica import Replica
from pruning.evaluation.scoring import score
from pruning.evaluation.sparse import SparseLevels
from pruning.evaluation.workload import Keeps, Split, Workload
from pruning.metrics.scores import Scores

_LONGEST_BRANCH = 2.5  # in cost. Further from its trunk, a rung does better to start from the dense model.


@dataclass(frozen=True)
class Candidate:
    rates: tuple[float, ...]  # by group
    keeps: Keeps
    cost: float = 0.0

    def can_branch_from(self, trunk: "Candidate") -> bool:
        return self.cost < trunk.cost < _LONGEST_BRANCH * self.cost and all(map(operator.le, self.keeps, trunk.keeps))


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
        """With `as_members`, candidate i is member i's, and is offered to its row."""
        if objective is not self._objective:
            self._objective, self._known = objective, {}
        keys = [(i if as_members else None, each.keeps) for i, each in enumerate(candidates)]
        new = {key: each for key, each in zip(keys, candidates, strict=True) if key not in self._known}
        calls = [partial(_fitness, each, objective, member) for (member, _), each in new.items()]
        members = [member for member, _ in new if member is not None] if as_members else None
        self._known |= zip(new, self._run(list(new.values()), calls, members), strict=True)
        return [self._known[key] for key in keys]

    def _run(self, candidates: Sequence[Candidate], calls: Sequence[Call[T]], members: list[int] | None) -> list[T]:
        started, calls = time.time(), [partial(_on, self.base, call) for call in calls]
        lacking = [self._unshared(each) for each in candidates]
        levels = sorted(set().union(*lacking), key=lambda level: (-self.workload.weights[level[0]].size, level))
        # Members that share devices take any that is free, unless theirs holds costly passes that they can reuse.
        if len(self.pool.results.fitness) > len(self.pool.devices) and not self.workload.effort.large:
            members = None
        # Candidates that lack nothing fill the time until the last level is there.
        early = [index for index, each in enumerate(lacking) if not each and members is None]
        late = [index for index in range(len(calls)) if index not in early]
        first: list[Call[Any]] = [partial(_on, self.base, partial(_share, *level)) for level in levels]
        first += [calls[index] for index in early]
        answers = self.pool.run(first)
        self._disk_bytes -= sum(answers[: len(levels)])
        self._shared.update(levels)
        answers = answers[len(levels) :] + self.pool.run([calls[index] for index in late], members)
        self.evaluations += len(calls)
        self.slowest_seconds = max(self.slowest_seconds, (time.time() - started) * 2 / max(len(calls), 2))
        return [answer for _, answer in sorted(zip([*early, *late], answers, strict=True), key=operator.itemgetter(0))]

    def _unshared(self, candidate: Candidate) -> set[tuple[int, int]]:
        """Those of its levels that should first be computed for all members."""
        cheap = self.workload.structure.reshapes or not self.workload.effort.calibrates
        if len(self.pool.devices) == 1 or self._disk_bytes <= 0 or cheap:
            return set()
        weights = self.workload.weights
        return {(i, keep) for i, keep in enumerate(candidate.keeps) if keep < weights[i].nonzero} - self._shared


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
