"""A workload that is loaded and calibrated once, so that several searches can share its processes and its caches."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn

from benchmarks.jobs import ESTIMATE
from benchmarks.workloads import BUDGETS, Workload, lost
from evoprune.pruning.compression.base import Recipe
from evoprune.pruning.compression.member import Member
from evoprune.pruning.job.builder import Builder
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.job.pipeline import Job
from evoprune.pruning.runtime.isolation import isolated
from evoprune.pruning.runtime.snapshots import Snapshots
from evoprune.pruning.search.context import SearchContext
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.quantities import parse_budget
from evoprune.workers.folders import scratch_folder
from evoprune.workers.processes import ProcessPool

Point = tuple[float, float]  # compression, and the loss on the test file in the budget's unit


@dataclass(frozen=True)
class Trial:
    """One workload under one seed. Only `test_loss` looks at the test file, and no search sees its answer."""

    workload: Workload
    seed: int

    @property
    def allowed(self) -> float:
        return parse_budget(BUDGETS[self.workload.name]).amount

    def spec(self, **changes: Any) -> JobSpec:
        flags = dict(flag.removeprefix("--").split("=", 1) for flag in self.workload.flags())
        goal = {"budget": BUDGETS[self.workload.name], "confidence": ESTIMATE, "seed": self.seed}
        return JobSpec(**flags | goal | changes)

    @cached_property
    def _dense_scores(self) -> dict[str, float]:
        return self.workload.score(self.workload.dense(), "test")

    def test_loss(self, model: nn.Module) -> float:
        return lost(BUDGETS[self.workload.name], self._dense_scores, self.workload.score(model, "test"))


@contextmanager
def session(spec: JobSpec, processes: int) -> Iterator[SearchContext]:
    """A job, stopped where its search would begin."""
    with isolated(), scratch_folder() as scratch, ProcessPool[Member](["cpu"] * processes, scratch) as pool:
        job = Job(Inputs(spec), pool, lambda _: None, time.time(), processes, Snapshots())
        job.check_and_split()
        yield job.calibrate()


class Finisher:
    """Builds checkpoints as a job does, and scores them on the test file."""

    def __init__(self, trial: Trial, context: SearchContext) -> None:
        self._trial, self._context = trial, context
        self.builder = Builder(context)
        self._parameters = sum(each.numel() for each in trial.workload.dense().parameters())

    def cost_at(self, compression: float) -> float:
        """How many prunable weights are left when all parameters are so many times fewer."""
        unprunable = self._parameters - self._context.space.compression.dense_cost
        return self._parameters / compression - unprunable

    def measure(self, recipes: Sequence[Recipe]) -> list[Point]:
        built = self.builder.build(recipes)
        losses = self._context.evaluator.pool.run([partial(_test_loss, self._trial, each.path) for each in built])
        return [(self._parameters / each.nonzero, loss) for each, loss in zip(built, losses, strict=True)]


_TRIALS: dict[str, Trial] = {}  # in a member's process, so that it reads the test file once


def _test_loss(trial: Trial, path: Path, _: Member) -> float:
    trial = _TRIALS.setdefault(trial.workload.name, trial)
    model = trial.workload.dense()
    model.load_state_dict(load_file(path), strict=False)
    return trial.test_loss(model)
