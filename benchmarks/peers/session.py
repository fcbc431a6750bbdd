"""A workload that is loaded and calibrated once, so that several searches can run on the same members and levels."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from benchmarks.workloads import BUDGETS, Workload, lost
from evoprune.pruning.evaluation.calibrating import calibrate
from evoprune.pruning.evaluation.candidates import Candidate, Evaluator
from evoprune.pruning.job.baseline import score_baseline
from evoprune.pruning.job.check import check_job
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.models.precision import has_bfloat16
from evoprune.pruning.runtime.clock import Clock, Deadline
from evoprune.pruning.runtime.replica import Replica, isolated
from evoprune.pruning.runtime.snapshots import Snapshots
from evoprune.pruning.search.loop import SearchContext
from evoprune.pruning.spec.job import LEAST_POPULATION, JobSpec
from evoprune.pruning.spec.quantities import parse_budget
from evoprune.pruning.tasks.budgets import Judge
from evoprune.pruning.verification.ladder import Builder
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
        return JobSpec(**flags | {"budget": BUDGETS[self.workload.name], "seed": self.seed} | changes)

    @cached_property
    def _dense_scores(self) -> dict[str, float]:
        return self.workload.score(self.workload.dense(), "test")

    def test_loss(self, model: nn.Module) -> float:
        return lost(BUDGETS[self.workload.name], self._dense_scores, self.workload.score(model, "test"))


@contextmanager
def session(spec: JobSpec, processes: int) -> Iterator[SearchContext]:
    with isolated(), tempfile.TemporaryDirectory() as scratch, ProcessPool(["cpu"] * processes, Path(scratch)) as pool:
        workload = check_job(Inputs(spec), False, has_bfloat16(torch.device("cpu"))).workload
        pool.load(workload, LEAST_POPULATION)
        _, guide = score_baseline(spec, workload, pool)
        calibrate(pool, workload, None, Deadline())
        yield SearchContext(
            spec=spec,
            space=workload.structure.space(workload, spec),
            evaluator=Evaluator(pool, workload),
            judge=Judge(spec.budgets, workload.metrics, guide),
            population=LEAST_POPULATION,
            clock=Clock(time.time()),
            deadline=Deadline(),
            emit=lambda _: None,
            snapshots=Snapshots(),
        )


class Finisher:
    """Builds final weights as a job does, and scores them on the test file."""

    def __init__(self, trial: Trial, context: SearchContext) -> None:
        self._trial, self._context = trial, context
        self.builder = Builder(context.evaluator, context.clock, refit_seconds=0)
        self._parameters = sum(each.numel() for each in trial.workload.dense().parameters())

    def cost_at(self, compression: float) -> float:
        return self._parameters / compression - (self._parameters - self._context.space.dense_cost)

    def measure(self, candidates: Sequence[Candidate]) -> list[Point]:
        rungs = self.builder.build(candidates)
        losses = self._context.evaluator.pool.run([partial(_test_loss, self._trial, rung.path) for rung in rungs])
        return [(self._parameters / rung.nonzero, loss) for rung, loss in zip(rungs, losses, strict=True)]


_TRIALS: dict[str, Trial] = {}  # in a member's process, so that it reads the test file once


def _test_loss(trial: Trial, path: Path, _: Replica) -> float:
    trial = _TRIALS.setdefault(trial.workload.name, trial)
    model = trial.workload.dense()
    model.load_state_dict(load_file(path), strict=False)
    return trial.test_loss(model)
