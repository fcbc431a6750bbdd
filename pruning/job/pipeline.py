"""A job from start to end."""

import math
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from evoprune.pruning.compression.member import Member, MemberSetup, Sources, calibrate, time_layers
from evoprune.pruning.job import baseline, narrowing
from evoprune.pruning.job.delivery import deliver_weights
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.job.journal import Journal
from evoprune.pruning.job.ladder import Ladder
from evoprune.pruning.job.onnx_export import deliver_onnx, write_dense_onnx
from evoprune.pruning.job.plain_int8 import is_scored
from evoprune.pruning.job.preparation import PreparedJob, hardware_of, prepare_job
from evoprune.pruning.job.serving import OnnxServing
from evoprune.pruning.job.sizing import within_size
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.report.budgets import missed_warning
from evoprune.pruning.report.charts import axes_of
from evoprune.pruning.report.outcome import Delivery, Outcome, Searched, Selection
from evoprune.pruning.report.writing import write_report
from evoprune.pruning.runtime.clock import Clock
from evoprune.pruning.runtime.events import Event, Listener, Phase
from evoprune.pruning.runtime.isolation import isolated
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.snapshots import REPEATED_ROUNDS, REPEATED_SEARCH, Snapshots
from evoprune.pruning.runtime.usage import Usage
from evoprune.pruning.search.classic import search_classic
from evoprune.pruning.search.context import Limit, Search, SearchContext, SearchResult
from evoprune.pruning.search.evaluator import Evaluator
from evoprune.pruning.search.evolution import search_ncs
from evoprune.pruning.search.given import NO_PARENT
from evoprune.pruning.search.limits import bytes_on_disk, cost_of_target, ms_in_torch
from evoprune.pruning.search.rounds import Rounds
from evoprune.pruning.search.rules import search_rules
from evoprune.pruning.search.space import Space
from evoprune.pruning.search.store import CheckpointStore
from evoprune.pruning.spec.quantities import parse_duration, parse_target
from evoprune.pruning.tasks.budgets import BudgetCheck
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.verification.files import OnnxFiles
from evoprune.pruning.verification.held_out import HeldOutTest

SEARCHES: dict[str, Search] = {"ncs": search_ncs, "classic": search_classic, "rules": search_rules}
_CALIBRATION_SHARE, _SEARCH_SHARE = 0.12, 0.3  # under a time limit: of the time that remains


@dataclass(frozen=True)
class Finished:
    report: dict[str, Any]
    dense: DenseModel


def run_job(
    inputs: Inputs, pool: Pool[Member], folder: Path, emit: Listener, started: float, cores: int, snapshots: Snapshots
) -> Finished:
    """Leave the job's artifacts in the empty `folder`. `started` is when the user's wait began."""
    with isolated():
        job = Job(inputs, pool, emit, started, cores, snapshots)
        job.check_and_split()
        context = job.calibrate()
        held_out = HeldOutTest(context, job.dense_search, job.serving)
        if context.cost == math.inf:
            searched, selection = job.leave_unchanged(context)
        elif context.evaluator.workload.plan.recovery_rounds:
            searched, selection = job.narrow_and_verify(context, held_out)
        elif job.spec.epochs:
            searched, selection = job.search_and_retrain(context, held_out)
        else:
            searched, selection = job.search_and_verify(context, held_out)
        selection = job.by_real_files(context, selection, held_out)
        delivery = job.deliver(searched, selection, held_out, folder)
        return Finished(job.report(searched, selection, delivery, folder), job.prepared.workload.dense)


class Job:
    """The stages, and what they share. A job that was cut off runs them all again, and each skips what it has saved."""

    prepared: PreparedJob
    dense_search: Scores
    serving: OnnxServing | None = None
    _check: BudgetCheck | None
    _onnx_files: OnnxFiles

    def __init__(
        self, inputs: Inputs, pool: Pool[Member], emit: Listener, started: float, cores: int, snapshots: Snapshots
    ) -> None:
        snapshots.open(inputs.fingerprints)
        saved = snapshots.state
        self._fingerprint = inputs.fingerprints[0]
        self._inputs = inputs.with_defaults(saved.defaults)
        self.spec, self._pool, self._snapshots = self._inputs.spec, pool, snapshots
        saved.defaults = self._inputs.defaults | saved.defaults
        self._hardware = saved.hardware = saved.hardware or hardware_of(
            self.spec, pool.devices, cores, pool.device_bytes
        )
        limit_seconds = parse_duration(self.spec.time_limit) if self.spec.time_limit else math.inf
        self._clock = Clock(started - saved.seconds, limit_seconds)
        self._clock.intervened = saved.time_limit_reached
        self._journal = Journal(emit, saved, Usage(pool, started))
        snapshots.before_write = self._note_time

    def check_and_split(self) -> None:
        """Load the model and the data, hold some of that out, and score the dense model on the rest."""
        spec, pool, saved = self.spec, self._pool, self._snapshots.state
        resuming = ", to resume from a snapshot" if self._snapshots.resumed else ""
        self._begin("check", f"Loading the model and the data{resuming}")
        device = torch.device(pool.devices[0] if pool.is_local else "cpu")
        self.prepared = prepare_job(self._inputs, self._hardware, saved, device)
        spec = self.spec = self.prepared.spec
        workload, compression = self.prepared.workload, self.prepared.compression
        saved.plan, saved.revision = asdict(workload.plan), workload.dense.revision
        self._journal.warn(self.prepared.warnings)
        if self._snapshots.migrated:
            self._take_over_earlier_rounds()
        pool.load(MemberSetup(workload, compression), workload.plan.population, len(compression.decisions))

        began = time.time()
        self.dense_search, validation = baseline.score_baseline(spec, workload, pool)
        self._clock.reserve_seconds = self._delivery_seconds((time.time() - began) / len(workload.splits["search"]))
        self._journal.warn(baseline.budget_warnings(spec, workload, self.dense_search))
        self._check = None
        if spec.budget:
            rows = workload.splits["holdout"].units
            check = BudgetCheck(workload.budgets, workload.metrics, self.dense_search, spec.confidence, rows)
            self._check = replace(check.without_decoding(), dense=validation)
        if spec.runtime == "onnx":
            self._begin("check", "Writing the dense model as ONNX")
            began = time.time()
            self.serving = OnnxServing(spec, pool)
            self._clock.reserve_seconds += time.time() - began  # Each tested checkpoint is written like that.
        elif spec.export:
            self._begin("check", "Writing the dense model as ONNX")
            self._onnx_files = write_dense_onnx(pool, "export")

    def calibrate(self) -> SearchContext:
        """Record what refits and costs need to know of the dense model."""
        spec, pool, clock, saved = self.spec, self._pool, self._clock, self._snapshots.state
        workload, compression = self.prepared.workload, self.prepared.compression
        doing = f"Recording layers on {len(workload.splits['calibration']):,} examples"
        self._begin("calibrate", doing if workload.plan.calibrates else "Nothing to record")
        self._sources = Sources(workload, pool.scratch, torch.device("cpu"), pool.warnings)
        deadline = clock.share(_CALIBRATION_SHARE)
        calibrate(pool, compression, self._sources.dense, deadline)
        clock.stops(deadline)
        if spec.minimized == "latency":
            if saved.latency_table is None:
                saved.latency_table = self.serving.latency_table() if self.serving else pool.run([time_layers])[0]
            compression = replace(compression, latency_table=saved.latency_table)
        dense_size = self.prepared.facts.dense_size
        compression = replace(compression, dense_size=dense_size)
        self.prepared = replace(self.prepared, compression=compression)
        space = Space(compression, spec.rate_bounds)
        space.check(spec)
        self._snapshots.write()

        cost = parse_target(spec.target).cost(compression.dense_cost) if spec.target else None
        if self._inputs.given:
            cost = space.recipe(self._inputs.given.point(space)).cost
        self._journal.axes = axes_of(spec, space.names, compression.dense_cost, dense_size, list(workload.metrics))
        evaluator = Evaluator(pool, workload, compression, self._sources.dense)
        deadline = clock.share(_SEARCH_SHARE)
        context = SearchContext(
            spec,
            space,
            evaluator,
            self._check,
            clock,
            deadline,
            self._journal.tell,
            self._snapshots,
            limit=self._limit(),
        )
        if context.limit:
            cost = saved.target_cost = saved.target_cost or cost_of_target(context, context.limit)
        self._store = CheckpointStore(replace(context, cost=cost), self._sources)
        return replace(context, cost=cost)

    def leave_unchanged(self, context: SearchContext) -> tuple[Searched, Selection]:
        """The dense model meets the target, and nothing loses less."""
        found = SearchResult(context.space.high, context.space.most_cost, "dense", None, lambda _: context.space.high)
        return Searched(found, 0, 0, 0.0), Selection(found.origin, None, None, [], [], 0, 0.0)

    def narrow_and_verify(self, context: SearchContext, held_out: HeldOutTest) -> tuple[Searched, Selection]:
        """Search, cut and distil in rounds, then test the checkpoints."""
        if given := self._inputs.given:
            self._begin("verify", "Building the given rates and testing them on the held-out data")
            return narrowing.build_given(context, self._store, given, held_out)
        searched, made = narrowing.narrow(context, self._store, self._search, self._check_on_search_data(context))
        self._begin("verify", "Testing the checkpoints on the held-out data")
        return searched, narrowing.choose(context, made, held_out)

    def search_and_verify(self, context: SearchContext, held_out: HeldOutTest) -> tuple[Searched, Selection]:
        """Search for a recipe, then build and distil checkpoints of it, and test them."""
        given, began = self._inputs.given, time.time()
        doing = "Finding the first rates" if self.spec.search == "classic" else "Comparing fixed rules"
        self._begin("search", "Taking the rates as they were given" if given else doing)
        found = self._search(context)
        searched = Searched(found, found.generations, context.evaluator.evaluations, time.time() - began)

        self._begin("verify", "Building final weights and testing them on the held-out data")
        ladder = Ladder(context, held_out)
        if not given:
            return searched, ladder.after_search(found)
        parent = given.parent(context.space, self.prepared.workload.plan)
        selection = ladder.for_given(found, parent)
        if parent and selection.chosen and not selection.chosen.checkpoint.parent:  # Cut short, or not distilled.
            self._journal.warn([NO_PARENT])
        return searched, selection

    def search_and_retrain(self, context: SearchContext, held_out: HeldOutTest) -> tuple[Searched, Selection]:
        """Search and retrain in rounds, then test the rounds."""
        workload = self.prepared.workload
        uses_labels, warnings = baseline.trusts_training_labels(workload, self._pool)
        self._journal.warn(warnings)
        steering = replace(context, check=None) if self.spec.rates else context  # They are reached at any loss.
        check = self._check_on_search_data(steering)
        rounds = Rounds(steering, self._store, self._search, check, uses_labels, self._journal.warn)
        history = rounds.run()

        self._begin("verify", "Testing the rounds, and steps between them, on the held-out data")
        selection = Ladder(context, held_out).after_rounds(rounds, history, check)
        counts = rounds.generations, context.evaluator.evaluations + rounds.evaluations, rounds.search_seconds
        return Searched(history.first, *counts, history.rounds, rounds.epochs), selection

    def by_real_files(self, context: SearchContext, selection: Selection, held_out: HeldOutTest) -> Selection:
        """Costs are estimates of time and bytes. The files themselves have the last word."""
        before = selection.chosen
        is_packed_size = self.spec.target and self.spec.minimized == "bytes" and not self.serving
        if before and (self.spec.target_bytes or is_packed_size):
            selection = within_size(context, self._store, selection, held_out)
        elif self.serving:
            selection = self.serving.fastest(context, selection, held_out)
        chosen = selection.chosen
        if chosen is before:
            return selection
        recovered = narrowing.recovery_of(context, chosen.checkpoint) if chosen and chosen.checkpoint.effort else None
        return replace(selection, rule=None, recovered=recovered)  # Both were about the earlier choice.

    def deliver(self, searched: Searched, selection: Selection, held_out: HeldOutTest, folder: Path) -> Delivery:
        """Write the files, and score them as a user would open them."""
        spec, chosen = self.spec, selection.chosen
        warnings = baseline.broken_holdout(spec, self.prepared.workload, self._pool)
        if chosen and chosen.misses:
            warnings.append(missed_warning(chosen.misses, spec.confidence))
        self._journal.warn(warnings)
        self._begin("export", "Writing the checkpoint, and scoring it as reloaded")
        delivery = deliver_weights(self.prepared, self._pool, chosen, held_out, folder)
        if self.serving:
            delivery = self.serving.deliver(chosen, delivery, held_out, folder)
        trials = [*selection.trials, *filter(None, [selection.rule])]
        built = [*selection.frontier, *(e.checkpoint for e in searched.rounds), *(e.checkpoint for e in trials)]
        unique = {each.path: each for each in built}
        delivery = replace(
            delivery, file_bytes=dict(zip(unique, held_out.file_bytes([*unique.values()]), strict=False))
        )
        if spec.target_ms and (taken_ms := delivery.latency["pruned_ms"]["median"]) > spec.target_ms:
            self._pool.warnings.append(
                f"The result took {taken_ms:.3g} ms in the last measurement, over the target of {spec.target}. "
                "Timings vary with the machine's load: run the job on a quiet one, or give a lower target."
            )
        if chosen and delivery.latency["slower"]:
            advice = (
                "Try bits: auto"
                if spec.minimized == "latency" and len(spec.bit_options) == 1
                else "Try minimize: latency"
            )
            self._pool.warnings.append(
                f"The pruned model was measured to be slower than the dense one. {advice}, or a larger round_to."
            )
        if spec.export and not self.serving:
            self._begin("export", "Writing ONNX, and verifying it in onnxruntime in fp32 and in int8")
            delivery = replace(delivery, onnx=deliver_onnx(self.prepared, self._pool, chosen, self._onnx_files, folder))
        self._journal.warn(self._pool.warnings)
        return replace(delivery, dense={"search": self.dense_search, **delivery.dense})

    def report(self, searched: Searched, selection: Selection, delivery: Delivery, folder: Path) -> dict[str, Any]:
        prepared = self.prepared
        outcome = Outcome(
            spec=self.spec,
            settled=prepared.settled,
            hashes=self._inputs.hashes,
            fingerprint=self._fingerprint,
            workload=prepared.workload,
            compression=prepared.compression,
            facts=prepared.facts,
            searched=searched,
            selection=selection,
            delivery=delivery,
            devices=self._pool.devices,
            usage=self._journal.usage.figures(),
            clock=self._clock,
            warnings=self._journal.warnings,
            history=self._journal.history,
        )
        return write_report(outcome, folder)

    @property
    def _search(self) -> Search:
        return self._inputs.given.search if self._inputs.given else SEARCHES[self.spec.search]

    def _take_over_earlier_rounds(self) -> None:
        """Those of an earlier release's snapshot: all, or none, since each was pruned from the one before."""
        saved, dense = self._snapshots.state, self.prepared.workload.dense.state
        checkpoints = (load_file(self._snapshots.path(each.file)) for each in saved.checkpoints)
        if all(self.prepared.compression.can_continue(dense, each) for each in checkpoints):
            self._journal.warn([REPEATED_SEARCH])
        else:
            saved.checkpoints, saved.files = [], []
            self._journal.warn([REPEATED_ROUNDS])

    def _limit(self) -> Limit | None:
        if self.spec.target_bytes:
            return Limit(self.spec.target_bytes, bytes_on_disk, margin=0.99, near_enough=0.96)
        if self.spec.target_ms:
            return Limit(self.spec.target_ms, self.serving.measure_ms if self.serving else ms_in_torch)
        return None

    def _check_on_search_data(self, context: SearchContext) -> BudgetCheck | None:
        """The search's own check is on the validation rows, and without decoding."""
        return context.check and replace(context.check, budgets=self.prepared.workload.budgets, dense=self.dense_search)

    def _begin(self, phase: Phase, message: str) -> None:
        self._journal.warn(self._pool.warnings)
        self._journal.tell(Event(phase, "phase", message))

    def _note_time(self) -> None:
        self._snapshots.state.seconds = self._clock.elapsed()
        self._snapshots.state.time_limit_reached = self._clock.intervened

    def _delivery_seconds(self, seconds_per_row: float) -> float:
        """What a time limit must leave for the end. The baseline's pass took about twice as long as later ones."""
        rows = {split: len(examples) for split, examples in self.prepared.workload.splits.items()}
        scored = rows["search"] + rows["holdout"] + 2 * rows.get("test", 0)
        if is_scored(self.prepared):
            scored += rows["holdout"]
        seconds = 3 if self.prepared.compression.changes_shapes else 1  # for writing and timing
        if self.spec.export or self.spec.runtime == "onnx":
            scored, seconds = scored + 4 * (rows["holdout"] + rows.get("test", 0)), seconds + 10
        return seconds + seconds_per_row * scored / 2
