"""Scoring candidates on the pool's devices. A candidate is a recipe with only a quick refit."""

import math
import shutil
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from evoprune.pruning.compression.base import Options, Recipe, Refit, Source
from evoprune.pruning.compression.composition import Compression
from evoprune.pruning.compression.member import Member, on_source
from evoprune.pruning.runtime.pool import Members, Pool
from evoprune.pruning.runtime.scoring import probe_divergence, score
from evoprune.pruning.runtime.workload import Workload
from evoprune.pruning.search.fitness import recoverable_divergence
from evoprune.pruning.tasks.scores import Scores

T = TypeVar("T")
TYPICAL_SLOPE = 1.7  # how fast log divergence falls as log cost rises, on the benchmark's models
_MOST_SHARED_BYTES = 16 << 30


class Objective(Protocol):
    def fitness(self, member: Member, recipe: Recipe) -> float:
        """Of the candidate that the member's student now is. Lower is better."""


@dataclass(frozen=True)
class DivergenceAtCost:
    """The log divergence from the dense model, corrected to `cost`, which a candidate can only come near."""

    cost: float
    slope: float = TYPICAL_SLOPE

    def fitness(self, member: Member, recipe: Recipe) -> float:
        measure = recoverable_divergence if member.workload.plan.recovery_rounds else probe_divergence
        return math.log(min(max(measure(member), 0.0), 1e30) + 1e-12) + self.correction(recipe.cost)

    def correction(self, cost: float) -> float:
        return self.slope * math.log(max(cost, 1e-9) / self.cost)


LOG_DIVERGENCE = DivergenceAtCost(cost=1.0, slope=0.0)


def plausible_slope(measured: float) -> float:
    return min(max(measured, 0.5), 4.0)


class Evaluator:
    """Hands candidates to a pool and counts them. Devices share costly work, and none scores a candidate twice."""

    def __init__(self, pool: Pool[Member], workload: Workload, compression: Compression, source: Source) -> None:
        self.pool, self.workload, self.source, self._compression = pool, workload, source, compression
        self.evaluations = 0
        self.slowest_seconds = 0.0  # for two candidates: about what it takes when nothing of them is cached
        self._objective: Objective | None = None
        self._known: dict[tuple[int | None, Options], float] = {}  # under that objective
        self._shared: set[Hashable] = set()
        self._room_bytes = min(_MOST_SHARED_BYTES, shutil.disk_usage(pool.scratch).free // 4)

    def scores(self, recipes: Sequence[Recipe]) -> list[Scores]:
        """On the validation rows."""
        return self._run(recipes, [_validation_scores] * len(recipes))

    def fitness(self, recipes: Sequence[Recipe], objective: Objective, as_members: bool = False) -> list[float]:
        """With `as_members`, recipe i is member i's, who offers it to its row of the result tensor."""
        if objective is not self._objective:
            self._objective, self._known = objective, {}
        keys = [(index if as_members else None, recipe.options) for index, recipe in enumerate(recipes)]
        new = {key: recipe for key, recipe in zip(keys, recipes, strict=True) if key not in self._known}
        calls = [partial(_fitness, objective, row, recipe) for (row, _), recipe in new.items()]
        # Members that share devices take any that is free, unless theirs has cached a transformer's activations.
        placed = len(self.pool.results.fitness) <= len(self.pool.devices) or self.workload.dense.by_keywords
        members = [row for row, _ in new] if placed else []
        self._known |= zip(new, self._run(list(new.values()), calls, members), strict=True)
        return [self._known[key] for key in keys]

    def _run(self, recipes: Sequence[Recipe], calls: Sequence[Callable[[Member], T]], members: Members = ()) -> list[T]:
        """The shared work that is lacking comes first. A candidate waits only for its own."""
        started, path = time.time(), self.source.path
        lacking = [self._lacking(recipe) for recipe in recipes]
        work = dict(sorted({key: call for each in lacking for key, call in each.items()}.items()))
        places = {key: place for place, key in enumerate(work)}
        everything: list[Callable[[Member], Any]] = [partial(on_source, path, call) for call in work.values()]
        everything += [partial(_as_candidate, path, *pair) for pair in zip(recipes, calls, strict=True)]
        needs = [*[[]] * len(work), *([places[key] for key in each] for each in lacking)]
        answers = self.pool.run(everything, [*[None] * len(work), *members], needs=needs)
        self._shared.update(work)
        self._room_bytes -= sum(answers[: len(work)])
        self.evaluations += len(calls)
        self.slowest_seconds = max(self.slowest_seconds, (time.time() - started) * 2 / max(len(calls), 2))
        return answers[len(work) :]

    def _lacking(self, recipe: Recipe) -> dict[Any, Callable[[Source], int]]:
        first, *later = self._compression.compressors
        # A later compressor's source exists only on the device that makes it.
        if later or len(self.pool.devices) == 1 or self._room_bytes <= 0:
            return {}
        work = first.shared_work(self.source, recipe.options[: len(first.decisions)], Refit())
        return {key: call for key, call in work.items() if key not in self._shared}


def _as_candidate(path: Path | None, recipe: Recipe, call: Callable[[Member], T], member: Member) -> T:
    member.become(member.sources.of(path), recipe)
    return call(member)


def _validation_scores(member: Member) -> Scores:
    return score(member.student, member.teacher, member.workload.validation, divergence=True, fast=True)


def _fitness(objective: Objective, row: int | None, recipe: Recipe, member: Member) -> float:
    fitness = objective.fitness(member, recipe)
    if row is not None:
        member.worker.results.offer(row, fitness, recipe.rates)
    return fitness
