"""A job from start to end: check, calibrate, search, verify, export."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from evoprune.pruning.evaluation.calibrating import calibrate, score_dense
from evoprune.pruning.evaluation.candidates import Evaluator
from evoprune.pruning.export.artifacts import PAGE
from evoprune.pruning.export.model_folder import ModelFolder
from evoprune.pruning.export.packed import Packed
from evoprune.pruning.job.baseline import broken_holdout, budget_warnings, score_baseline, trusts_training_labels
from evoprune.pruning.job.check import check_job
from evoprune.pruning.job.files import compressed_model, measure_latency, score_reloaded
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.job.journal import Journal
from evoprune.pruning.job.onnx_comparison import export_dense, export_pruned
from evoprune.pruning.job.outcome import Outcome, Pruning
from evoprune.pruning.job.report import write_report
from evoprune.pruning.models.precision import has_bfloat16
from evoprune.pruning.report.charts import plan_of
from evoprune.pruning.report.page import write_page
from evoprune.pruning.retraining.rounds import Rounds
from evoprune.pruning.runtime.clock import Clock
from evoprune.pruning.runtime.events import Event, Listener, Phase
from evoprune.pruning.runtime.pool import Call, Pool
from evoprune.pruning.runtime.replica import isolated
from evoprune.pruning.runtime.snapshots import Snapshots
from evoprune.pruning.runtime.workload import Split, Workload
from evoprune.pruning.search.anchor import search_rules
from evoprune.pruning.search.classic import search_classic
from evoprune.pruning.search.default import search_ncs
from evoprune.pruning.search.given import NO_TRUNK
from evoprune.pruning.search.loop import Search, SearchContext
from evoprune.pruning.spec.errors import JobError
from evoprune.pruning.spec.job import LEAST_POPULATION
from evoprune.pruning.spec.quantities import parse_duration, parse_target
from evoprune.pruning.tasks.budgets import Judge, without_decoding
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.verification.rounds import RoundsVerifier
from evoprune.pruning.verification.verify import Verifier

SEARCHES: dict[str, Search] = {
    "ncs": search_ncs,
    "classic": search_classic,
    "rules": search_rules,
}
# Shares of the time that remains under a time limit.
_CALIBRATION_SHARE, _SEARCH_SHARE = 0.12, 0.3
_SLOWER = (
    "The pruned model was measured to be slower than the dense one. "
    "Try structure: channels with minimize: latency, or a larger round_to."
)
_MISSED = "These rates miss the budget {}. They were built all the same, so the verdict is measured."


@dataclass(frozen=True)
class Finished:
    report: dict[str, Any]
    workload: Workload


def run_job(
    inputs: Inputs, pool: Pool, folder: Path, emit: Listener, started: float, cores: int, snapshots: Snapshots
) -> Finished:
    """Leave the job's artifacts in the empty `folder`. `started` is when the user's wait began."""
    with isolated():
        return _Job(inputs, pool, emit, started, cores, snapshots).run(folder)


class _Job:
    def __init__(
        self, inputs: Inputs, pool: Pool, emit: Listener, started: float, cores: int, snapshots: Snapshots
    ) -> None:
        self._inputs, self._spec, self._pool, self._snapshots = inputs, inputs.spec, pool, snapshots
        earlier = snapshots.open(lambda: inputs.fingerprint)
        limit_seconds = parse_duration(self._spec.time_limit) if self._spec.time_limit else math.inf
        self._clock = Clock(started - earlier.get("seconds", 0), limit_seconds)
        self._clock.intervened = earlier.get("time_limit_reached", False)
        gpus = sum(device != "cpu" for device in pool.devices)
        # What follows from the devices is fixed at the first start, since the next may get others.
        self._fixed = earlier.get("fixed") or {
            "population": self._spec.population or max(LEAST_POPULATION, gpus),
            "gpu": gpus > 0,
            "bfloat16": has_bfloat16(torch.device("cpu")),
            "latency_threads": self._spec.latency_threads or cores,
            "timings": None,
        }
        self._population = self._fixed["population"]
        self._journal = Journal(emit, earlier)
        snapshots.about_job = lambda: {
            "fixed": self._fixed,
            "seconds": self._clock.elapsed(),
            "time_limit_reached": self._clock.intervened,
            **self._journal.state(),
        }

    def run(self, folder: Path) -> Finished:
        spec, pool, clock = self._spec, self._pool, self._clock
        self._begin("check", "Loading the model and the data" + ", to resume from a snapshot" * self._snapshots.resumed)
        checked = check_job(self._inputs, self._fixed["gpu"], self._fixed["bfloat16"])
        workload, threads = checked.workload, self._fixed["latency_threads"]
        (space := workload.structure.space(workload, spec)).check(spec)
        self._journal.warn(checked.notes + (given.check(space, workload) if (given := self._inputs.given) else []))
        pool.load(workload, self._population)
        dense_search, judge = self._baseline(workload)
        if spec.export:
            self._begin("check", "Writing the dense model as ONNX")
            export_dense(pool)
        self._calibrate(workload)
        workload = replace(workload, structure=workload.structure.timed(pool, spec, threads, self._fixed["timings"]))
        (space := workload.structure.space(workload, spec)).check(spec)
        self._fixed["timings"] = workload.structure.timings()
        self._snapshots.write()

        evaluator, deadline = Evaluator(pool, workload), clock.share(_SEARCH_SHARE)
        context = SearchContext(
            spec, space, evaluator, judge, self._population, clock, deadline, self._journal.tell, self._snapshots
        )
        search, cost = SEARCHES[spec.search], space.dense_cost * parse_target(spec.target) if spec.target else None
        if given:
            search, cost = given.search, space.candidate(given.point(space)).cost
        self._journal.plan = plan_of(spec, space.names, space.dense_cost, checked.dense_size, list(workload.metrics))
        prune = self._in_rounds if spec.epochs else self._at_once
        verifier, pruning = prune(replace(context, cost=cost), search, dense_search)
        verified = pruning.verified
        missed = verified.chosen is not None and verified.chosen.spent > 1
        self._journal.warn(broken_holdout(spec, workload, pool) + [_MISSED.format(" and ".join(spec.budget))] * missed)

        self._begin("export", "Writing the checkpoint, and scoring it as reloaded")
        checkpoint = verified.chosen.rung.path if verified.chosen else None
        model = compressed_model(workload, load_file(checkpoint) if checkpoint else {})
        folder.mkdir(parents=True, exist_ok=True)
        Packed().write(model, folder)
        ModelFolder(checked.pretrained).write(model, folder)
        dense, pruned = self._final_scores(workload, folder)
        if verified.chosen and not missed and verifier.spent(pruned["search"], pruned["holdout"]) > 1:
            raise JobError(
                "The reloaded model misses the budget that its weights met before. The model must give the same "
                "outputs for the same weights: look for state outside its state_dict."
            )
        (latency,) = pool.run([partial(measure_latency, folder, threads)])
        if spec.export:
            self._begin("export", "Writing ONNX, and comparing it with int8 in onnxruntime")
        onnx = export_pruned(pool, checkpoint, folder, threads) if spec.export else None
        self._journal.warn([*pool.notes, *([_SLOWER] if latency["slower"] and verified.chosen else [])])
        outcome = Outcome(
            spec=spec.model_copy(update=checked.settled | {"population": self._population, "latency_threads": threads}),
            fingerprint=self._inputs.fingerprint,
            checked=replace(checked, workload=workload),
            dense_cost=space.dense_cost,
            pruning=pruning,
            state=model.changed | model.state,
            dense={"search": dense_search, "holdout": verified.dense_holdout, **dense},
            pruned=pruned,
            latency=latency,
            onnx=onnx,
            devices=pool.devices,
            clock=clock,
            notes=self._journal.warnings,
            history=self._journal.history.rows,
        )
        write_page(report := write_report(outcome, folder), folder / PAGE)
        return Finished(report, workload)

    def _at_once(self, context: SearchContext, search: Search, dense_search: Scores) -> tuple[Verifier, Pruning]:
        spec, began = self._spec, time.time()
        doing = "Comparing fixed rules" if spec.search != "classic" else "Finding the first rates"
        self._begin("search", "Taking the rates as they were given" if spec.rates else doing)
        found = search(context)
        seconds = time.time() - began
        self._begin("verify", "Building final weights and testing them on the held-out half")
        verifier = Verifier(context, dense_search)
        given = self._inputs.given
        trunk = given.trunk(context.space, context.evaluator.workload) if given else None
        verified = verifier.verify_given(found, trunk) if given else verifier.verify(found)
        if trunk and verified.chosen and not verified.chosen.rung.trunk:  # It was hurried, or not distilled.
            self._journal.warn([NO_TRUNK])
        evaluations = context.evaluator.evaluations + len(verifier.builder.built)
        return verifier, Pruning(found, verified, found.generations, evaluations, seconds)

    def _in_rounds(self, context: SearchContext, search: Search, dense_search: Scores) -> tuple[Verifier, Pruning]:
        labelled, warnings = trusts_training_labels(context.evaluator.workload, self._pool)
        self._journal.warn(warnings)
        steering = replace(context, judge=None) if self._spec.rates else context  # They are reached at any loss.
        judge = steering.judge and replace(steering.judge, budgets=self._spec.budgets, dense=dense_search)
        rounds = Rounds(steering, search, judge, labelled, lambda note: self._journal.warn([note]))
        history = rounds.run()
        self._begin("verify", "Testing the rounds, and steps between them, on the held-out half")
        verifier = RoundsVerifier(context, dense_search)
        verified = verifier.verify_rounds(history, judge)
        evaluations = context.evaluator.evaluations + rounds.evaluations + len(verifier.builder.built)
        counts = rounds.generations, evaluations, rounds.search_seconds
        return verifier, Pruning(history.first, verified, *counts, history.rounds, rounds.epochs + verifier.step_epochs)

    def _begin(self, phase: Phase, message: str) -> None:
        self._journal.warn(self._pool.notes)
        self._journal.tell(Event(phase, "phase", message))

    def _baseline(self, workload: Workload) -> tuple[Scores, Judge | None]:
        spec, began = self._spec, time.time()
        search, guide = score_baseline(spec, workload, self._pool)
        # Export scores each split once more, and the test data twice.
        rows = sum(len(workload.splits.get(split, ())) for split in ("search", "holdout", "test", "test"))
        rows += sum(4 * len(workload.splits.get(split, ())) for split in ("holdout", "test") if spec.export)
        self._clock.reserve_seconds = (
            1
            + 2 * workload.structure.reshapes
            + 10 * len(spec.export)
            + (time.time() - began) * rows / len(workload.splits["search"]) / 2
        )
        self._journal.warn(budget_warnings(spec, workload, search))
        if not spec.budget:
            return search, None
        budgets = without_decoding(spec.budgets, workload.metrics, search)
        return search, Judge(budgets, workload.metrics, guide, spec.confidence, len(workload.splits["holdout"]))

    def _calibrate(self, workload: Workload) -> None:
        effort = workload.effort
        rows = len(workload.splits["calibration"])
        self._begin("calibrate", f"Recording layers on {rows:,} examples" if effort.calibrates else "Nothing to record")
        deadline = self._clock.share(_CALIBRATION_SHARE)
        calibrate(self._pool, workload, None, deadline)
        self._clock.stops(deadline)

    def _final_scores(self, workload: Workload, folder: Path) -> tuple[dict[Split, Scores], dict[Split, Scores]]:
        """The dense model on the test data, which is first scored here, and the reloaded files on every split."""
        test: list[Split] = ["test"] if "test" in workload.splits else []
        splits: list[Split] = [*test, "search", "holdout"]
        calls: list[Call[Scores]] = [partial(score_dense, split) for split in test]
        calls += [partial(score_reloaded, folder, split) for split in splits]
        scores = self._pool.run(calls)
        return dict(zip(test, scores, strict=False)), dict(zip(splits, scores[len(test) :], strict=True))
