"""The checkpoints that later rounds start from: keeping them in the snapshot, and searching on them."""

import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from safetensors.torch import load_file

from evoprune.pruning.compression.base import Recipe
from evoprune.pruning.compression.member import Member, Sources, calibrate, sharing_refits
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.pool import Progress
from evoprune.pruning.runtime.snapshots import CheckpointRecord, Purpose
from evoprune.pruning.runtime.teams import run_in_teams
from evoprune.pruning.search.context import SearchContext
from evoprune.pruning.search.evaluator import Evaluator
from evoprune.pruning.search.space import Space
from evoprune.pruning.tasks.budgets import BudgetCheck
from evoprune.pruning.training.checkpoints import Checkpoint, build, descended_from, open_checkpoint

T = TypeVar("T")
Build = Callable[[Path, Deadline, Member], Checkpoint]


def side_by_side(
    calls: Sequence[Callable[[Deadline, Member], T]], end: Deadline, devices: int
) -> list[Callable[[Member], T]]:
    """Each with its deadline. Where they must take turns on the devices, each turn gets an equal share of the time."""
    turns = math.ceil(len(calls) / devices)
    return [partial(call, end.share((1 + place // devices) / turns)) for place, call in enumerate(calls)]


class CheckpointStore:
    def __init__(self, context: SearchContext, sources: Sources) -> None:
        self._context, self._sources, self._snapshots = context, sources, context.snapshots
        self._pool, self._workload = context.evaluator.pool, context.evaluator.workload
        self._compression = context.space.compression

    def space_on(self, base: Checkpoint) -> Space:
        """What can still be removed from that checkpoint."""
        left = self._compression.measure(self._workload.dense.state | load_file(base.path))
        return Space(self._compression, self._context.spec.rate_bounds, left.options)

    def calibrate(self, base: Checkpoint | None, deadline: Deadline) -> None:
        """Unless that has been done."""
        calibrate(self._pool, self._compression, self._sources.of(base.path if base else None), deadline)

    def context_on(self, base: Checkpoint | None, deadline: Deadline) -> SearchContext:
        """For a new search that starts from that checkpoint or the dense model. `deadline` is for its calibration."""
        self.calibrate(base, deadline)
        evaluator = Evaluator(
            self._pool, self._workload, self._compression, self._sources.of(base.path if base else None)
        )
        return replace(self._context, space=self.space_on(base) if base else self._context.space, evaluator=evaluator)

    def refitted(self, base: Path | None, recipe: Recipe, deadline: Deadline, path: Path) -> Checkpoint:
        """One checkpoint by itself, with a full refit and the plan's short distillation."""
        plan, call = self._workload.plan, partial(build, base, True, recipe, path, deadline)
        with sharing_refits(self._pool, self._compression, self._sources.of(base), [recipe], deadline):
            return run_in_teams(self._pool, [call], plan.most_trainers if plan.distill_steps else 1)[0]

    def records(self, number: int, purpose: Purpose = "recovery", divergences: int = 0) -> list[CheckpointRecord]:
        """Of that round, if it was finished before the job was cut off."""
        wanted = purpose, number, divergences
        return [e for e in self._snapshots.state.checkpoints if (e.purpose, e.round, e.divergences) == wanted]

    def kept(self, purpose: Purpose, number: int, divergences: int, make: Callable[[Path], Checkpoint]) -> Checkpoint:
        """That checkpoint from the snapshot, or else a new one, which goes into the snapshot."""
        path = self._pool.scratch / f"{purpose}-{number}-{divergences}.safetensors"
        if records := self.records(number, purpose, divergences):
            return self._reopened(records, [path])[0]
        return self._keep(purpose, number, divergences, [make(path)])[0]

    def kept_together(
        self,
        number: int,
        base: Checkpoint | None,
        effort: str,
        builds: Sequence[Build],
        end: Deadline,
        progress: Progress,
    ) -> list[Checkpoint]:
        """The same for several that are cut from `base`, and built side by side."""
        paths = [self._pool.scratch / f"recovery-{number}-{place}.safetensors" for place in range(len(builds))]
        if records := self.records(number):
            return [descended_from(base, effort, each) for each in self._reopened(records, paths)]
        self.calibrate(base, end.share(0.2))
        writing = [partial(each, path) for each, path in zip(builds, paths, strict=True)]
        calls, trainers = side_by_side(writing, end, len(self._pool.devices)), self._workload.plan.most_trainers
        return self._keep("recovery", number, 0, run_in_teams(self._pool, calls, trainers, progress))

    def described(self, checkpoint: Checkpoint, status: str, check: BudgetCheck | None) -> dict[str, Any]:
        """The data of the event that ends its round."""
        cost = checkpoint.recipe.cost
        return {
            "status": status,
            "factor": self._compression.factor(cost, checkpoint.nonzero),
            "budget_spent": check.spent(checkpoint.search) if check else math.nan,
            "search": self._workload.values(checkpoint.search),
            "cost": cost,
            "gain": self._compression.gain(cost, checkpoint.nonzero),
            "lost": {"search": check.lost(checkpoint.search)} if check else {},
        }

    def _reopened(self, records: list[CheckpointRecord], paths: list[Path]) -> list[Checkpoint]:
        calls = []
        for record, path in zip(records, paths, strict=True):
            shutil.copyfile(self._snapshots.path(record.file), path)
            if record.options is None:
                recipe = self._compression.measure(self._workload.dense.state | load_file(path))
            else:
                recipe = self._compression.recipe(tuple(record.options))
            calls.append(partial(open_checkpoint, recipe, path))
        self._context.clock.intervened |= any(record.cut_short for record in records)
        pairs = zip(self._pool.run(calls), records, strict=True)
        return [
            replace(each, epochs=record.epochs, steps=record.steps, cut_short=record.cut_short)
            for each, record in pairs
        ]

    def _keep(self, purpose: Purpose, number: int, divergences: int, made: list[Checkpoint]) -> list[Checkpoint]:
        for checkpoint in made:
            record = CheckpointRecord(
                purpose=purpose,
                round=number,
                divergences=divergences,
                options=list(checkpoint.recipe.options),
                file=self._snapshots.keep(checkpoint.path),
                epochs=checkpoint.epochs,
                steps=checkpoint.steps,
                cut_short=checkpoint.cut_short,
            )
            self._snapshots.state.checkpoints.append(record)
            self._context.clock.intervened |= checkpoint.cut_short
        self._snapshots.save(urgent=True)
        return made
