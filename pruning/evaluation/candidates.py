"""Scoring candidates that are made of levels."""

import operator
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from evoprune.pruning.evaluation.levels import levels_folder
from evoprune.pruning.evaluation.shared_levels import SharedLevels, share
from evoprune.pruning.runtime.pool import Call, Members, Pool, T
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import score
from evoprune.pruning.runtime.workload import Keeps, Split, Workload
from evoprune.pruning.tasks.scores import Scores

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
    """Hands candidates to a pool and counts them. Members share costly levels, and none scores a point twice."""

    def __init__(self, pool: Pool, workload: Workload, base: Path | None = None) -> None:
        """`workload` has the weights of `base`, the rung that levels are cut from."""
        self.pool, self.workload, self.base = pool, workload, base
        self.folder = levels_folder(pool.scratch, base)
        self.evaluations = 0
        self.slowest_seconds = 0.0  # for two candidates: about what it takes when none of their levels is cached
        self._shared = SharedLevels(workload, len(pool.devices), pool.scratch)
        self._objective: Objective | None = None
        self._known: dict[tuple[int | None, Keeps], float] = {}  # under that objective

    def scores(self, candidates: Sequence[Candidate], split: Split, divergence: bool = False) -> list[Scores]:
        return self._run(candidates, [partial(_scores, candidate, split, divergence) for candidate in candidates])

    def fitness(self, candidates: Sequence[Candidate], objective: Objective, as_members: bool = False) -> list[float]:
        """With `as_members`, candidate i is member i's, and is offered to its row."""
        if objective is not self._objective:
            self._objective, self._known = objective, {}
        keys = [(i if as_members else None, each.keeps) for i, each in enumerate(candidates)]
        new = {key: each for key, each in zip(keys, candidates, strict=True) if key not in self._known}
        calls = [partial(_fitness, each, objective, member) for (member, _), each in new.items()]
        # Members that share devices take any that is free, unless theirs holds costly passes that they can reuse.
        placed = len(self.pool.results.fitness) <= len(self.pool.devices) or self.workload.effort.large
        members = [member for member, _ in new] if placed else []
        self._known |= zip(new, self._run(list(new.values()), calls, members), strict=True)
        return [self._known[key] for key in keys]

    def _run(self, candidates: Sequence[Candidate], calls: Sequence[Call[T]], members: Members = ()) -> list[T]:
        """The levels that are lacking come first. A candidate waits only for its own."""
        started = time.time()
        levels, needs = self._shared.plan([each.keeps for each in candidates])
        everything: list[Call[Any]] = [*(partial(share, *level) for level in levels), *calls]
        answers = self.pool.run(
            [partial(_on, self.base, call) for call in everything],
            [*[None] * len(levels), *members],
            needs=[*[()] * len(levels), *needs],
        )
        self._shared.add(levels, sum(answers[: len(levels)]))
        self.evaluations += len(calls)
        self.slowest_seconds = max(self.slowest_seconds, (time.time() - started) * 2 / max(len(calls), 2))
        return answers[len(levels) :]


def _on(base: Path | None, call: Call[T], replica: Replica) -> T:
    replica.start_from(base)
    return call(replica)


def _scores(candidate: Candidate, split: Split, divergence: bool, replica: Replica) -> Scores:
    replica.swap_in(candidate.keeps)
    return score(replica, replica.model, split, divergence=divergence, rough=True)


def _fitness(candidate: Candidate, objective: Objective, member: int | None, replica: Replica) -> float:
    replica.swap_in(candidate.keeps)
    fitness = objective.fitness(replica, candidate)
    if member is not None:
        replica.results.offer(member, fitness, candidate.rates)
    return fitness
