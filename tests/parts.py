"""A job's parts, for tests that need no whole job."""

import itertools
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from evoprune.pruning.compression.base import Refit
from evoprune.pruning.compression.member import MemberSetup, calibrate
from evoprune.pruning.export.base import compressed_model
from evoprune.pruning.job.baseline import budget_warnings, score_baseline
from evoprune.pruning.job.preparation import hardware_of, prepare_job
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.isolation import isolated
from evoprune.pruning.runtime.memory import write_tensors
from evoprune.pruning.runtime.pool import InProcessPool
from evoprune.pruning.search.evaluator import Evaluator
from evoprune.pruning.search.space import Space
from evoprune.pruning.training.checkpoints import build
from evoprune.service import library

_SCRATCH = tempfile.TemporaryDirectory()


def inputs_of(model, data, budget=None, **options):
    """From the arguments of `evoprune.prune`. With no goal, it is a target of 2x."""
    goal = {"budget": budget} if budget or options.keys() & {"target", "rates"} else {"target": "2x"}
    return library._inputs(model, {"data": data, **goal, **options}, None, Path(tempfile.mkdtemp(dir=_SCRATCH.name)))


def prepare(model, data, budget=None, device="cpu", **options):
    """The model and the data, loaded, checked and split. The plan is that of a CPU without bfloat16, or of a GPU."""
    inputs = inputs_of(model, data, budget, **options)
    with isolated():
        return prepare_job(inputs, hardware_of(inputs.spec, [device], 1).model_copy(update={"bfloat16": False}))


def with_plan(job, **numbers):
    return replace(job, workload=replace(job.workload, plan=replace(job.workload.plan, **numbers)))


def load(pool, job, members=2):
    pool.load(MemberSetup(job.workload, job.compression), members, len(job.compression.decisions))


class Started:
    """A prepared job on a device in this process, calibrated. Use it without gradients, as the `start` fixture does."""

    def __init__(self, job, parent, device="cpu"):
        self.job, self.workload, self.compression = job, job.workload, job.compression
        self.pool = InProcessPool(device, Path(tempfile.mkdtemp(dir=parent)))
        load(self.pool, job, job.workload.plan.population)
        (self.member,) = self.pool.run([lambda member: member])
        self.source, self.space = self.member.sources.dense, Space(job.compression, job.spec.rate_bounds)
        calibrate(self.pool, self.compression, self.source, Deadline())
        self.evaluator = Evaluator(self.pool, self.workload, self.compression, self.source)
        self._numbers = itertools.count()

    @property
    def warnings(self):
        return sorted({*self.job.warnings, *self.pool.warnings})

    def recipe(self, rates):
        """From a tuple of options, one rate for all decisions, or a map of rates in which the others get 0."""
        if isinstance(rates, tuple):
            return self.compression.recipe(rates)
        return self.space.recipe(self.space.point(self.space.named_rates(rates, [0] * len(self.space.names), "rates")))

    def refitted(self, rates):
        """The module with these rates and a full refit."""
        path = self._path()
        write_tensors(self.member.apply(self.source, self.recipe(rates), Refit("full")), path)
        return self.module(path)

    def checkpoint(self, rates, deadline=None):
        """Refitted, and distilled if the plan has steps for that."""
        return self.pool.run([partial(build, None, True, self.recipe(rates), self._path(), deadline or Deadline())])[0]

    def module(self, path):
        return compressed_model(self.workload.dense, self.compression, load_file(path)).build()

    def _path(self):
        return self.pool.scratch / f"test-{next(self._numbers)}.safetensors"


def checked(model, data, budget=None, **options):
    """The warnings of a job's first step. Raises what that raises."""
    job = prepare(model, data, budget, **options)
    with isolated(), tempfile.TemporaryDirectory() as scratch:
        load(pool := InProcessPool("cpu", Path(scratch)), job)
        dense, _ = score_baseline(job.spec, job.workload, pool)
        return [*job.warnings, *budget_warnings(job.spec, job.workload, dense)]
