"""`evoprune check`: a job's first step alone, and what the rest would take."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from evoprune.pruning.evaluation.effort import refit_macs
from evoprune.pruning.job.baseline import budget_warnings, score_baseline
from evoprune.pruning.job.check import Checked, check_job
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.job.splits import capped
from evoprune.pruning.models.precision import has_bfloat16
from evoprune.pruning.runtime.events import plain
from evoprune.pruning.runtime.pool import InProcessPool
from evoprune.pruning.runtime.replica import isolated
from evoprune.pruning.runtime.scoring import score
from evoprune.pruning.spec.job import LEAST_POPULATION, JobSpec
from evoprune.pruning.spec.quantities import Budget
from evoprune.pruning.tasks.budgets import resolution

PREVIEW_FORMAT = 1
_SCORED_MACS = 1e11
_IDLE_BYTES = 600e6  # of a process that has imported torch


def preview_job(inputs: Inputs, devices: list[str]) -> dict[str, Any]:
    """Raises SpecError for all that would stop the job before its search. Only the search half is scored."""
    with isolated(), tempfile.TemporaryDirectory(prefix="evoprune-") as scratch:
        spec, checked = inputs.spec, check_job(inputs, devices[0] != "cpu", has_bfloat16(torch.device("cpu")))
        whole = checked.workload
        (space := whole.structure.space(whole, spec)).check(spec)
        checked.notes.extend(inputs.given.check(space, checked.workload) if inputs.given else [])
        sample, _ = capped(
            whole.splits["search"], checked.cost.affordable(_SCORED_MACS, 4, 10_000), whole.task, spec.seed
        )
        workload = replace(whole, splits=dict(whole.splits))
        workload.splits["search"] = sample
        workload.splits.pop("guide", None)
        pool = InProcessPool(devices[0], Path(scratch))
        pool.load(workload, 1)
        dense, _ = score_baseline(spec, workload, pool)
        began = time.perf_counter()
        pool.run([lambda replica: score(replica, replica.dense, "probe")])
        seconds_per_row = (time.perf_counter() - began) / len(workload.splits["probe"])
    rows, metrics = len(whole.splits["holdout"]), workload.observed(dense)
    units = {name: "pt" if metric.point == 0.01 or metric.stand_in else "%" for name, metric in metrics.items()}
    finest = [
        resolution(Budget(name, 1, units[name]), each, dense, rows, spec.confidence or 0.95)
        for name, each in metrics.items()
    ]
    return plain(
        {
            "format": PREVIEW_FORMAT,
            "spec": vars(spec) | checked.settled | {"name": spec.label, "task": whole.task.name},
            "examples": {split: len(each) for split, each in whole.splits.items()} | {"scored": len(sample)},
            "dense": {name: metric.value(dense) for name, metric in metrics.items()},
            "classes": checked.classes and {"names": checked.classes.names, "from": checked.classes.origin},
            "parameters": sum(whole.dense.state[name].numel() for name in checked.parameters),
            "groups": [
                {"name": group.name, "size": figures["size"], "unit": figures["unit"]}
                for group, figures in zip(whole.groups, whole.structure.figures(whole, whole.dense.state), strict=True)
            ],
            "prunable_parameters": sum(weight.size for weight in whole.weights),
            "skipped": [{"name": name, "reason": reason} for name, reason in checked.skipped.items()],
            "tightest_budgets": [str(budget) for budget in finest],
            "estimate": {
                "seconds": round(_seconds(spec, checked, seconds_per_row, len(devices))),
                "bytes_per_process": round(_bytes(checked)),
                "devices": devices,
            },
            "warnings": sorted({*checked.notes, *budget_warnings(spec, workload, dense), *pool.notes}),
        }
    )


def _seconds(spec: JobSpec, checked: Checked, seconds_per_row: float, processes: int) -> float:
    """The planned work, counted in forward passes of one row."""
    workload, effort = checked.workload, checked.workload.effort
    rows = {split: len(each) for split, each in workload.splits.items()}
    refit = sum(map(refit_macs, workload.weights)) / checked.cost.macs * effort.calibrates  # one step of ADMM
    generations = effort.generations if spec.generations is None else spec.generations
    candidates = 8 + (spec.population or LEAST_POPULATION) * generations * (spec.search != "rules")
    search = candidates * (rows["probe"] + (0 if effort.large else 8 * refit)) + 8 * rows["search"] * bool(spec.budget)
    refit_steps, rungs = 140, 6 if workload.branches else 8
    if effort.large:
        refit_steps, rungs = (50, 4) if effort.thrifty else (20 if checked.cost.bfloat16 else 90, 6)
    rungs = 2 if spec.rates or spec.target else rungs
    rung = refit_steps * refit + 2.5 * effort.distill_steps * effort.gradient_batch_size
    rung += 2 * rows["search"] + rows["holdout"]
    calibration = 2 * min(effort.statistics_rows, rows["calibration"]) * effort.calibrates
    shared = (
        (search + calibration) * (1 + (spec.rounds - 1) / 2)
        + rungs * rung
        + 3 * rows["search"]
        + 2 * rows.get("test", 0)
    )
    training = 3 * spec.epochs * (spec.rounds + 0.5) * rows.get("train", 0)
    return 8 + seconds_per_row * (shared / min(processes, LEAST_POPULATION) + training)


def _bytes(checked: Checked) -> float:
    """Two copies of the model, what distillation holds per pruned weight, the statistics and the caches."""
    workload, cost = checked.workload, checked.cost
    prunable = sum(weight.size for weight in workload.weights)
    caches = min(6e8, 4 * cost.outputs * len(workload.splits["search"]) + 40 * prunable)
    return _IDLE_BYTES + 2 * cost.model_bytes + (16 if workload.effort.distill_steps else 8) * prunable + caches
