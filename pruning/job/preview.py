"""`evoprune check`: a job's first step alone, and what the rest would take."""

import math
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from evoprune.pruning.compression.member import Member, MemberSetup
from evoprune.pruning.job.baseline import (
    NOISE_SHARE,
    USUAL_SHARE,
    budget_warnings,
    in_place_of_noise,
    resolving_confidence,
    score_baseline,
)
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.job.preparation import PreparedJob, hardware_of, prepare_job
from evoprune.pruning.job.splits import capped
from evoprune.pruning.runtime.events import plain
from evoprune.pruning.runtime.isolation import isolated
from evoprune.pruning.runtime.pool import InProcessPool
from evoprune.pruning.runtime.scoring import score
from evoprune.pruning.search.narrowing_round import Pass
from evoprune.pruning.spec.job import LEAST_POPULATION
from evoprune.pruning.spec.metrics import is_metric
from evoprune.pruning.spec.quantities import EFFORTS, Budget, parse_budget, parse_duration
from evoprune.pruning.tasks.budgets import tightest_budget
from evoprune.pruning.tasks.inference import suggested_budget

PREVIEW_FORMAT = 1
_SCORED_MACS = 1e11
_IDLE_BYTES = 600e6  # of a process that has imported torch


def preview_job(inputs: Inputs, devices: list[str]) -> dict[str, Any]:
    """Raises SpecError for all that would stop the job before its search. Only search data is scored."""
    with isolated(), tempfile.TemporaryDirectory(prefix="evoprune-") as scratch:
        job = prepare_job(inputs, hardware_of(inputs.spec, devices, len(devices)))
        spec, splits, compression = job.spec, job.workload.splits, job.compression
        sample, _ = capped(splits["search"], job.cost.rows(_SCORED_MACS, 4, 10_000), job.workload.task, spec.seed)
        workload = replace(job.workload, splits={name: each for name, each in splits.items() if name != "validation"})
        workload.splits["search"] = sample
        pool = InProcessPool[Member](devices[0], Path(scratch))
        pool.load(MemberSetup(workload, compression), 1, len(compression.decisions))
        dense, _ = score_baseline(spec, workload, pool, len(splits["search"]))
        began = time.perf_counter()
        pool.run([lambda member: score(member.teacher, member.teacher, "probe")])
        seconds_per_row = (time.perf_counter() - began) / len(splits["probe"])

    values, tightest = {name: value for name, value in workload.values(dense).items() if is_metric(name)}, []
    for name in values:
        metric = workload.metrics[name]
        if metric.label_free and metric.spread is None:  # A distance has no least step.
            continue
        budget = Budget(name, 1, "pt" if metric.point == 0.01 or metric.stand_in else "%")
        budget = tightest_budget(budget, metric, dense, splits["holdout"].units, resolving_confidence(spec))
        tightest.append(str(in_place_of_noise(workload, dense, name, NOISE_SHARE) or budget))
    suggested = suggested_budget(workload.task, splits["search"].y is not None)
    absolute = in_place_of_noise(workload, dense, parse_budget(suggested).metric, USUAL_SHARE)
    classes = job.facts.classes
    examples = {"guide" if name == "validation" else name: len(each) for name, each in splits.items()}
    preview = {
        "format": PREVIEW_FORMAT,
        "spec": dict(spec) | job.settled,
        "examples": examples | {"scored": len(sample)},
        "dense": values,
        "other_outputs": list(workload.divergence.axes),
        "classes": classes and {"names": classes.names, "from": classes.origin},
        "parameters": job.facts.dense_size["parameters"],
        "groups": [{"name": each.name, "size": each.size, "unit": each.unit} for each in compression.decisions],
        "prunable_parameters": sum(weight.size for weight in compression.weights),
        "skipped": [{"name": name, "reason": reason} for name, reason in compression.skipped.items()],
        "tightest_budgets": tightest,
        "suggested_budget": str(absolute or suggested),
        "estimate": {
            "seconds": round(_seconds(job, seconds_per_row, len(devices))),
            "bytes_per_process": round(_bytes(job)),
            "devices": devices,
        },
        "warnings": sorted({*job.warnings, *budget_warnings(spec, workload, dense), *pool.warnings}),
    }
    return plain(preview)


def _seconds(job: PreparedJob, seconds_per_row: float, processes: int) -> float:
    """The planned work, counted in forward passes of one row. The factors were fitted to the benchmark's jobs."""
    spec, plan = job.spec, job.workload.plan
    rows = {split: len(each) for split, each in job.workload.splits.items()}
    admm_step = calibration = 0.0
    if plan.calibrates:
        admm_step = sum(weight.refit_macs for weight in job.compression.weights) / job.cost.macs
        calibration = 2 * min(plan.statistics_rows, rows["calibration"])

    generations = plan.generations if spec.generations is None else spec.generations
    if plan.recovery_rounds:
        return _narrowing_seconds(job, calibration, generations, seconds_per_row / min(processes, 2))
    candidates = 8 if spec.search == "rules" else 8 + plan.population * generations
    search = candidates * (rows["probe"] + (8 * admm_step if plan.search_refit_macs else 0))
    if spec.budget:
        search += 8 * rows["search"]
    checkpoints = 2 if spec.rates or spec.target else min(plan.max_checkpoints, 6 if plan.parent_reach > 1 else 8)
    in_bfloat16 = job.cost.hardware.bfloat16 and not plan.admm_bfloat16_macs
    checkpoint = (0.6 if in_bfloat16 else 2.5) * plan.admm_steps * admm_step + 2 * rows["search"] + rows["holdout"]
    checkpoint += 2.5 * plan.distill_steps * plan.gradient_batch_size

    shared = (search + calibration) * (1 + (spec.rounds - 1) / 2) + checkpoints * checkpoint
    shared += 3 * rows["search"] + 2 * rows.get("test", 0)
    training = 3 * spec.epochs * (spec.rounds + 0.5) * rows.get("train", 0)
    return 8 + seconds_per_row * (shared / min(processes, LEAST_POPULATION) + training)


def _narrowing_seconds(job: PreparedJob, calibration: float, generations: int, seconds_per_row: float) -> float:
    """As if the checkpoints took about half of the dense model's time."""
    spec, plan, splits = job.spec, job.workload.plan, job.workload.splits
    steps = min(plan.recovery_steps / 0.5, plan.most_recovery_steps)
    passes = [Pass.of(effort, plan) for effort in EFFORTS if EFFORTS[effort] <= EFFORTS[spec.effort]]
    training = 2.5 * 1.5 * steps * plan.gradient_batch_size  # for two checkpoints and the finalists
    search = plan.population * generations * len(splits["probe"])
    each_round = calibration + 2 * len(job.compression.decisions) * len(splits["probe"]) + 2 * len(splits["search"])
    rows = sum(each.rounds * each.round_work * (training + search) + each.rounds * each_round / 2 for each in passes)
    seconds = 8 + seconds_per_row * (rows + len(splits["calibration"]) + 4 * len(splits["holdout"]))
    limit = parse_duration(spec.time_limit) if spec.time_limit else math.inf
    return limit if spec.effort == "max" else min(seconds, limit)


def _bytes(job: PreparedJob) -> float:
    """Two copies of the model, what distillation holds for each pruned weight, the statistics and the caches."""
    prunable = sum(weight.size for weight in job.compression.weights)
    caches = min(6e8, 4 * job.cost.outputs * len(job.workload.splits["search"]) + 40 * prunable)
    trains = job.workload.plan.distill_steps or job.workload.plan.recovery_rounds
    return _IDLE_BYTES + 2 * job.cost.model_bytes + (20 if trains else 8) * prunable + caches
