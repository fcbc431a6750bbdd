"""Choosing a job's plan. It follows from the model's cost and never from a clock, so that runs repeat.

Amounts of work are in multiply-adds on one CPU core, where 1e10 take about a second. They were set so that the
benchmark's small models take under a minute on two cores, and DistilBERT and distilgpt2 about a quarter of an hour.
"""

import math
from dataclasses import dataclass, replace

from evoprune.pruning.compression.composition import Compression
from evoprune.pruning.job.device_memory import Footprint, fitted_to_device, host_training_bytes
from evoprune.pruning.models.inspection import Activations
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.runtime.snapshots import Hardware
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.metrics import COSINE, KL, OUTPUT_ERROR
from evoprune.pruning.spec.quantities import EFFORTS
from evoprune.pruning.tasks.budgets import ESTIMATE
from evoprune.pruning.training.loop import LEAST_BATCH_NORM_ROWS

_GPU_SPEED = 100  # in cores. It is a cautious guess, and has not been measured.
_SLOW_REFIT_MACS = 1.5e10  # for one step of ADMM over all weights, as from DistilBERT up
_REFIT_MACS_PER_SECOND = 2e8  # counted as one step, for a whole thorough refit on a core
_LEAST_USEFUL_STEPS = 20  # of distillation
_VECTORS_PER_INPUT = 5  # that a large layer must see for its refit not to overfit
_SURVEY_MACS = 5e12  # It pays for a whole survey of ResNet-18 on small images.
_MOST_WORK = 1000  # under effort: max, where the time limit ends each distillation
# Progressive narrowing at normal effort. These keep DistilBERT under 20 minutes on two cores, and ResNet-14 under 10.
_RECOVERY_MACS, _COSTLY_BELOW_STEPS = 2.2e13, 600  # of a pass; the steps are those of the dense model
_SEARCH_MACS = 2e12  # this and the following: of a round
_MOST_RECOVERY_STEPS, _MOST_RECOVERY_ROWS = 1600, 100_000
_SMALL_BATCH_MACS = 4e8
_GAIN_IN_DISTANCE, _GAIN_IN_ANSWERS = 2.5, 4.0  # about what MiniLM's cosine and DistilBERT's classes show
_VECTORS_PER_PRODUCT = 512  # With fewer, a CPU spends its time on reading the weights.
_SPARSE_RATE = 0.6  # of the rate for narrow models; chosen on LeNet-300 and ResNet-14
_ROWS_FOR_A_DISTANCE, _MOST_GROUP_FACTOR = 2400, 2
# What each device of a team must have to do in a step: vectors through each weight, and multiply-adds. The figures for
# a CPU are from benchmarks/devices. That for a GPU is a guess from NVLink's rated speed.
_VECTORS_PER_TRAINER, _GPU_VECTORS_PER_TRAINER, _MACS_PER_TRAINER = 512, 2048, 1e8
_STRETCH_ROWS = 8
_LARGE_GPU_DISTILLATION_MACS = 1e14  # Large products keep a GPU busy: this is at most three minutes of an H100.
_MB = 1 << 20


@dataclass(frozen=True)
class ModelCost:
    """Of one example, but for the model's bytes."""

    macs: float
    positions: int  # predicted tokens, or 1
    outputs: int  # numbers
    model_bytes: int
    hardware: Hardware
    activations: Activations
    has_batch_norm: bool = False
    carries_state: bool = False  # from one window of running text to the next
    rows_per_unit: float = 1.0  # such as the passages of a query, which count as one example in a bound

    @property
    def speed(self) -> int:
        return _GPU_SPEED if self.hardware.gpu else 1

    @property
    def fitting_rows(self) -> int:
        """Whose outputs may be held at once."""
        return max(1, (128 if self.hardware.gpu else 16) * _MB // self.outputs)

    def rows(self, macs: float, least: int, most: int) -> int:
        """How many examples that much work buys."""
        return max(least, min(most, int(macs * self.speed / max(self.macs, 1))))


def search_share(spec: JobSpec, has_labels: bool = True) -> float:
    """A bound is tighter the more rows are held out. Where `train` serves for calibration, the search needs few."""
    if not spec.train and not _counts_answers(spec) and (spec.is_label_free or not has_labels):
        return 0.8  # Most of that is distilled on.
    needs_few = spec.train and not spec.epochs and spec.search != "classic"
    return 0.25 if needs_few and spec.budget and spec.confidence > ESTIMATE and not spec.holdout else 0.5


def _counts_answers(spec: JobSpec) -> bool:
    """A share of right answers needs thousands of rows, where a mean distance is known from hundreds."""
    return any(each.metric not in (COSINE, KL, OUTPUT_ERROR) for each in spec.budgets)


def max_examples(spec: JobSpec, cost: ModelCost, has_labels: bool = True) -> int:
    most = 2 * cost.rows(1e12, max(16, 256 // cost.positions), 50_000)
    if (spec.is_label_free or not has_labels) and not _counts_answers(spec):
        most = min(most, _ROWS_FOR_A_DISTANCE)
    return spec.max_examples or math.ceil(most * min(cost.rows_per_unit, _MOST_GROUP_FACTOR))


def make_plan(spec: JobSpec, compression: Compression, cost: ModelCost, train_rows: int) -> Plan:
    plan = _plan_of_work(spec, compression, cost, train_rows)
    trained_rows = plan.gradient_batch_size if plan.distill_steps or plan.recovery_rounds else 0
    trained_rows = plan.train_batch_size if spec.epochs else trained_rows
    plan = replace(plan, most_trainers=_most_trainers(compression, cost, trained_rows))
    if cost.hardware.gpu:
        is_gradual = compression.prunes_gradually and (spec.epochs or plan.recovery_rounds)
        is_constrained = bool(is_gradual or compression.quantization)
        footprint = Footprint(cost.model_bytes, compression.layers, cost.activations, cost.outputs, is_constrained)
        plan = fitted_to_device(plan, footprint, cost.hardware.device_bytes, trained_rows)
        plan = replace(
            plan,
            latency_batch_size=spec.latency_batch_size or min(plan.latency_batch_size, plan.most_rows),
            stretch_rows=_STRETCH_ROWS if cost.carries_state else 0,
            caches_masks=False,  # A GPU masks a layer sooner than the host can read one.
        )
    return replace(plan, held_out_batch_size=plan.latency_batch_size if spec.runtime == "onnx" else plan.batch_size)


def _most_trainers(compression: Compression, cost: ModelCost, rows: int) -> int:
    """Each must compute for longer than it takes them to sum their gradients."""
    if cost.carries_state:
        return 1
    by_rows = rows // (LEAST_BATCH_NORM_ROWS if cost.has_batch_norm else 1)
    return max(1, min(by_rows, int(rows / _rows_per_trainer(compression, cost))))


def _rows_per_trainer(compression: Compression, cost: ModelCost) -> float:
    vectors = _GPU_VECTORS_PER_TRAINER if cost.hardware.gpu else _VECTORS_PER_TRAINER
    weights = sum(weight.size for weight in compression.weights)
    return max(vectors * weights, _MACS_PER_TRAINER * cost.speed) / cost.macs


def _plan_of_work(spec: JobSpec, compression: Compression, cost: ModelCost, train_rows: int) -> Plan:
    plan = _standard_plan(spec, compression, cost, train_rows)
    if sum(weight.refit_macs for weight in compression.weights) > _SLOW_REFIT_MACS * cost.speed:
        plan = _with_slow_refits(plan, spec, compression, cost)

    can_train = plan.distill_steps or not plan.trim_heap_every  # A large model may have no time for it.
    by_default = plan.method == "auto" and spec.distill_steps is None and not spec.epochs
    if compression.changes_shapes and by_default and can_train:
        plan = _with_recovery(plan, compression, cost, train_rows)
        if spec.is_label_free:  # A few rows then tell where the budget ends.
            return replace(plan, first_round_gain=_GAIN_IN_ANSWERS if _counts_answers(spec) else _GAIN_IN_DISTANCE)
        return plan
    if compression.coded_size and compression.prunes_gradually and by_default and not plan.trim_heap_every:
        in_rounds = _with_recovery(plan, compression, cost, train_rows)
        if in_rounds.spare_rounds:  # A costly model's few steps would gain little over its refits.
            return replace(in_rounds, recovery_rate=_SPARSE_RATE * in_rounds.recovery_rate)

    steps = plan.distill_steps if plan.method == "auto" and plan.distill_steps >= _LEAST_USEFUL_STEPS else 0
    work = min(EFFORTS[spec.effort], _MOST_WORK)
    steps = math.ceil(work * steps) if spec.distill_steps is None else spec.distill_steps
    if plan.survey_size and steps and not spec.epochs:  # Rounds of retraining have their own steps onward.
        plan = replace(plan, parent_reach=2.5, finishing_gain=0.88 * plan.finishing_gain)
    generations = cost.rows((5e10 if plan.survey_size else 3e11) / plan.probe_rows, 10, 100)
    # A deeper model has more decisions and dearer candidates, so a survey's time would grow with the square of its
    # depth. One with fewer points than decisions tells little, and the saliencies guess in its place.
    survey_size = cost.rows(max(work, 1) * _SURVEY_MACS / plan.probe_rows, 0, plan.survey_size)
    return replace(
        plan,
        survey_size=survey_size if survey_size >= min(len(compression.decisions), plan.survey_size) else 0,
        distill_steps=steps,
        generations=math.ceil(min(work, EFFORTS["thorough"]) * min(30 + 10 * len(compression.weights), generations)),
    )


def _with_recovery(plan: Plan, compression: Compression, cost: ModelCost, train_rows: int) -> Plan:
    """For progressive narrowing, in which most of the work is training."""
    fast = cost.hardware.gpu or cost.hardware.bfloat16
    batch_size = min(cost.fitting_rows, max(4, min(64, 768 // cost.positions, cost.rows(3e10, 4, 64))))
    pass_steps = cost.rows(_RECOVERY_MACS / (3 * batch_size) / (1 if fast else 2.2), 2, 10**6)
    # A costly model's rounds would go mostly into searching and scoring, so it gets few, with long training.
    is_costly = pass_steps < _COSTLY_BELOW_STEPS
    rounds = 2 if is_costly else 4
    steps, most_steps = pass_steps // rounds, _MOST_RECOVERY_STEPS
    if not is_costly:  # Short of that, a round's time grows slowly with the model.
        most_steps = math.ceil(most_steps * min(1, _SMALL_BATCH_MACS * cost.speed / (cost.macs * batch_size)) ** 0.4)
    weights = sum(weight.size for weight in compression.weights)
    rows = max(plan.calibration_rows, min(train_rows, 4 * pass_steps * batch_size, _MOST_RECOVERY_ROWS))
    # Such a model knows its few training rows by heart, so that its answers to them teach little.
    is_scarce = weights > 100 * rows * cost.positions
    probe_rows = min(cost.rows(1.2e11, 8, 512), plan.probe_rows) if is_costly else plan.probe_rows
    filling_rows = min(batch_size, math.ceil(_VECTORS_PER_PRODUCT * weights / cost.macs)) if is_costly else 0
    return replace(
        plan,
        calibration_rows=rows,
        statistics_rows=min(plan.statistics_rows, cost.rows(6e11, 16, 8192)),
        probe_rows=probe_rows,
        batch_size=max(plan.batch_size, filling_rows),
        fisher_batch_size=max(plan.fisher_batch_size, filling_rows // 2),
        gradient_batch_size=batch_size,
        profiled_shares=(0.3,) if is_costly else plan.profiled_shares,
        search_in_bfloat16=is_costly and fast,
        generations=cost.rows(_SEARCH_MACS / (plan.population * probe_rows), 2, 15),
        survey_size=0,
        distill_steps=0,
        recovery_rounds=rounds,
        spare_rounds=0 if is_costly else 2,
        finalists=2 if is_costly else 4,
        gain_of_a_pass=0.1 if is_scarce else 0.4,
        recovery_steps=steps,
        most_recovery_steps=min(most_steps, max(_MOST_RECOVERY_STEPS // 10, 6 * train_rows // batch_size)),
        # Large models are pretrained on far more than we have, and forget it at a rate that suits small ones.
        recovery_rate=0.04 * min(1, 3e5 / weights) ** 0.7,
        mixed_share=1.0 if is_scarce else 0.0,
        later_mixed_share=1.0 if is_scarce else 0.5,
        recovery_cache_bytes=1024 * _MB,
    )


def _standard_plan(spec: JobSpec, compression: Compression, cost: ModelCost, train_rows: int) -> Plan:
    method = "magnitude" if spec.method == "auto" and spec.search == "classic" else spec.method
    positions, narrows = cost.positions, compression.changes_shapes
    smooth = all(isinstance(decision.options, range) for decision in compression.decisions)
    statistics_rows = cost.rows(6e10, max(128, 1024 // positions), 8192)
    gradient_batch_size = min(cost.fitting_rows, max(4, min(512 // positions, cost.rows(4e9, 4, 64))))
    # A narrow model's steps are cheap, and only they can change its filters.
    distill_macs, most_steps = (1.5e11, 360) if narrows else (5e10, 240)
    # Batches shrink so that a round of retraining has 500 steps.
    train_batch_size = min(640 // positions, cost.rows(2e10, 4, 128), max(16, int(spec.epochs * train_rows / 500)))
    search_refit_macs = 3e9 * cost.speed if method == "auto" else math.inf
    unrefitted = [] if narrows else [each for each in compression.weights if each.refit_macs >= search_refit_macs]
    return Plan(
        search_share=search_share(spec),
        max_examples=max_examples(spec, cost),
        calibration_rows=statistics_rows,
        statistics_rows=statistics_rows,
        probe_rows=min(cost.rows(3e9, max(16, 128 // positions), 2048), 4 * cost.fitting_rows),
        batch_size=min(cost.fitting_rows, cost.rows(6e8, 4, 256)),
        held_out_batch_size=0,
        gradient_batch_size=gradient_batch_size,
        fisher_batch_size=_fisher_batch_size(gradient_batch_size, statistics_rows, least=2),
        train_batch_size=spec.train_batch_size or min(max(4, train_batch_size), 2 * cost.fitting_rows),
        most_rows=1 << 20,
        stretch_rows=0,
        channels_last=False,
        method=method,
        search_refit_macs=search_refit_macs,
        final_admm_macs=2e10 * cost.speed,
        admm_steps=60,
        admm_first_penalty=0.05,
        admm_bfloat16_macs=1e7,
        caches_masks=True,
        extra_refit_seconds=sum(each.refit_macs for each in unrefitted) / (_REFIT_MACS_PER_SECOND * cost.speed),
        population=cost.hardware.population,
        generations=0,
        survey_size=160 if smooth else 0,
        first_estimates=(2.5, 8.0) if smooth else (1.4, 2.8),
        profiled_shares=(0.2, 0.55),
        search_in_bfloat16=False,
        finishing_gain=0.88,
        distill_steps=cost.rows(distill_macs / gradient_batch_size, 0, most_steps),
        distill_rate_scale=0.6 if narrows else 1.0,  # Where no weight is zero, more of them move each output.
        distill_momentum=0.6,
        max_temperature=math.inf,
        bfloat16_tolerance=0.01,
        recovery_rounds=0,
        spare_rounds=0,
        finalists=0,
        gain_of_a_pass=0.0,
        first_round_gain=0.0,
        recovery_steps=0,
        most_recovery_steps=0,
        recovery_rate=0.0,
        mixed_share=0.0,
        later_mixed_share=0.0,
        parent_reach=1.0,
        max_checkpoints=1000,
        rule_margin=math.inf,
        latency_batch_size=spec.latency_batch_size or min(cost.rows(1e11, 1, 64), 4 * cost.fitting_rows),
        latency_threads=cost.hardware.latency_threads,
        calibration_calls=2,
        most_trainers=1,
        resident_models=2,
        keeps_half_precision=False,
        offload_window_bytes=0,
        statistics_bytes=max(2048 * _MB, cost.model_bytes // 2),
        calibration_activation_bytes=0,
        training_bytes=host_training_bytes(cost.model_bytes),
        training_activation_bytes=0,
        expected_peak_bytes=None,
        tensor_cache_bytes=1024 * _MB,
        statistics_cache_bytes=2048 * _MB,
        probe_cache_bytes=512 * _MB,
        teacher_cache_bytes=512 * _MB,
        recovery_cache_bytes=0,
        trim_heap_every=0,
    )


def _with_slow_refits(plan: Plan, spec: JobSpec, compression: Compression, cost: ModelCost) -> Plan:
    """Where one checkpoint takes minutes, and copies of the model's tensors fill the memory."""
    weights, narrows = compression.weights, compression.changes_shapes
    # Without bfloat16, all takes about twice as long. A target needs only two checkpoints, so it can afford that.
    slower_still = not (cost.hardware.gpu or cost.hardware.bfloat16 or spec.target)
    batch_size = min(cost.fitting_rows, cost.rows(2e10, 1, 32))
    steps = cost.rows((1.1e12 if slower_still else 2e12) / batch_size, 0, 120)
    trained_rows = batch_size
    if cost.hardware.gpu:  # Two checkpoints are built at once, so half of the devices can train each.
        trained_rows = max(batch_size, cost.hardware.population // 2 * math.ceil(_rows_per_trainer(compression, cost)))
        trained_rows = min(trained_rows, 4 * cost.fitting_rows, 256)
        steps = cost.rows(_LARGE_GPU_DISTILLATION_MACS / trained_rows, 0, 120)
    if spec.distill_steps is not None:
        steps = spec.distill_steps
    statistics_rows = cost.rows(1.5e12, 16, max(_rows_to_refit(weights), 32))
    probe_rows = min(plan.probe_rows, cost.rows(8e10, 2, 2048))
    plan = replace(
        plan,
        calibration_rows=max(statistics_rows, steps * trained_rows),
        statistics_rows=statistics_rows,
        probe_rows=min(3 * probe_rows, 4 * cost.fitting_rows) if narrows else probe_rows,
        batch_size=min(cost.fitting_rows, cost.rows(2e10, 1, 64)),
        gradient_batch_size=trained_rows,
        fisher_batch_size=_fisher_batch_size(batch_size, statistics_rows, least=4),
        admm_steps=16 if slower_still else 32,
        admm_first_penalty=0.15 if slower_still else 0.07,
        admm_bfloat16_macs=0,
        keeps_half_precision=True,
        calibration_calls=cost.hardware.population if cost.hardware.gpu else 2,
        extra_refit_seconds=0.0,
        survey_size=0,
        distill_steps=steps,
        distill_rate_scale=0.1 * plan.distill_rate_scale,  # Batches are tiny, and a step adds up over wide layers.
        distill_momentum=0.9,
        max_temperature=1.0,
        bfloat16_tolerance=0.5,
        tensor_cache_bytes=256 * _MB,
        statistics_cache_bytes=256 * _MB if narrows else 0,
        probe_cache_bytes=256 * _MB,
        teacher_cache_bytes=32 * _MB,
        trim_heap_every=4,
    )
    if narrows or plan.method in ("magnitude", "wanda"):
        return plan
    # The search only masks single weights. Refitted, the same layers get about twice as far.
    return replace(
        plan,
        search_refit_macs=0,
        first_estimates=(math.sqrt(plan.first_estimates[0]), math.sqrt(plan.first_estimates[1])),
        finishing_gain=0.62 * plan.finishing_gain,
        max_checkpoints=4 if slower_still else 6,
        rule_margin=1.3,
    )


def _fisher_batch_size(most: int, statistics_rows: int, least: int) -> int:
    """The Fisher matrix gets a third of the rows. Each batch is one random draw, and fewer than 64 are noisy."""
    return min(most, max(least, min(most // 2, statistics_rows // 3 // 64)))


def _rows_to_refit(weights: list[Weight]) -> int:
    largest = max(weight.size for weight in weights)
    needed = [_VECTORS_PER_INPUT * w.inputs * w.size / w.macs for w in weights if 2 * w.size >= largest and w.macs]
    return math.ceil(max(needed, default=0))
