"""How much work each stage gets. It follows from the model's cost and never from a clock, so that runs repeat."""

import math
from dataclasses import dataclass

from evoprune.pruning.compression.sparsity import FALLBACK
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.spec.job import JobSpec

_GPU_SPEED = 100  # against one core; cautious
_TARGETS_PER_STEP = 512
_LEAST_USEFUL_STEPS, _MOST_STEPS, _MOST_STEPS_IF_LARGE, _MOST_STEPS_FOR_CHANNELS = 20, 240, 120, 360
_TARGETS_PER_TRAINING_STEP = 640
_TRAINING_STEPS = 500  # Batches shrink so that a round has this many.
_LARGE_FROM_MACS = 1.5e10  # for one step of ADMM over all weights
_BATCH_OUTPUTS = 1 << 24
_VECTORS_PER_INPUT = 5
_REFIT_MACS_PER_SECOND = 2e8  # counted as one step, for a whole thorough refit on a core


@dataclass(frozen=True)
class Cost:
    """Of one example, but for the last three."""

    macs: float
    positions: int  # predicted tokens, or 1
    outputs: int  # numbers
    model_bytes: int
    gpu: bool
    bfloat16: bool  # whether the device has it in hardware

    def affordable(self, macs: float, least: int, most: int) -> int:
        """How many examples that much work buys on a core."""
        return max(least, min(most, int(macs * (_GPU_SPEED if self.gpu else 1) / max(self.macs, 1))))

    @property
    def max_examples(self) -> int:
        return 2 * self.affordable(1e12, max(16, 256 // self.positions), 50_000)


@dataclass(frozen=True)
class Effort:
    batch_size: int
    gradient_batch_size: int
    train_batch_size: int
    latency_batch_size: int
    calibration_rows: int
    statistics_rows: int  # of those
    probe_rows: int
    generations: int
    distill_steps: int
    level_methods: dict[str, str]  # by weight, for the search
    final_methods: dict[str, str]  # by weight, for the rungs
    rough_levels: bool  # whether the search's levels go without the refit that rungs get
    thrifty: bool  # whether rungs are so slow here that they must be fewer, and made more roughly
    large: bool  # whether refitting is too slow for the search's levels, and for more than a few rungs
    unmeasured_seconds: float  # about what a small model's rung spends on the layers that levels do not refit
    channels_last: bool = False  # in the passes whose scores are not reported

    @property
    def calibrates(self) -> bool:
        return set(self.final_methods.values()) != {"magnitude"}


def plan_effort(spec: JobSpec, weights: list[Weight], cost: Cost, train_rows: int) -> Effort:
    speed, positions, affordable = _GPU_SPEED if cost.gpu else 1, cost.positions, cost.affordable
    method = "magnitude" if spec.method == "auto" and spec.search == "classic" else spec.method
    large = sum(map(refit_macs, weights)) > _LARGE_FROM_MACS * speed
    thrifty = large and not cost.bfloat16 and not spec.target
    fitting = max(1, _BATCH_OUTPUTS * (8 if cost.gpu else 1) // cost.outputs)  # rows whose outputs are held at once
    gradient_batch_size = min(fitting, max(4, min(64, _TARGETS_PER_STEP // positions, affordable(4e9, 4, 64))))
    channels = spec.structure == "channels"
    # A narrow model's steps are cheap, and only they can change its filters.
    work, most = (1.5e11, _MOST_STEPS_FOR_CHANNELS) if channels else (5e10, _MOST_STEPS)
    steps = affordable(work / gradient_batch_size, 0, most)
    statistics_rows = affordable(6e10, max(128, 1024 // positions), 8192)
    probe_rows = min(affordable(3e9, max(16, 128 // positions), 2048), 4 * fitting)
    if large:
        gradient_batch_size = min(fitting, affordable(2e10, 1, 32))
        work = 1.1e12 if thrifty else 2e12
        steps = affordable(work / gradient_batch_size, 0, _MOST_STEPS_IF_LARGE) if _room_to_distil(weights, cost) else 0
        statistics_rows = affordable(1.5e12, 16, max(_rows_to_refit(weights), 32))
        probe_rows = min(probe_rows, affordable(8e10, 2, 2048))
    if method != "auto" or steps < _LEAST_USEFUL_STEPS:
        steps = 0
    steps = steps if spec.distill_steps is None else spec.distill_steps
    train_batch_size = min(_TARGETS_PER_TRAINING_STEP // positions, affordable(2e10, 4, 128))
    train_batch_size = max(4, min(train_batch_size, max(16, int(spec.epochs * train_rows / _TRAINING_STEPS))))
    cheap = large and method != "magnitude" and method != "wanda"
    search_macs = 5e10 if spec.structure == "weights" and not large else 3e11  # A survey comes first.
    if channels and large:
        probe_rows = min(3 * probe_rows, 4 * fitting)
    level_methods = {w.name: FALLBACK if cheap else _choose(method, w, 3e9 * speed, FALLBACK) for w in weights}
    final_methods = {w.name: _choose(method, w, 2e10 * speed, "sparsegpt") for w in weights}
    unmeasured = [w for w in weights if level_methods[w.name] != final_methods[w.name] and not (large or channels)]
    return Effort(
        batch_size=min(fitting, affordable(2e10, 1, 64) if large else affordable(6e8, 4, 256)),
        gradient_batch_size=gradient_batch_size,
        train_batch_size=spec.train_batch_size or min(train_batch_size, 2 * fitting),
        latency_batch_size=spec.latency_batch_size or min(affordable(1e11, 1, 64), 4 * fitting),
        calibration_rows=max(statistics_rows, steps * gradient_batch_size if large else 0),
        statistics_rows=statistics_rows,
        probe_rows=probe_rows,
        generations=min(30 + 10 * len(weights), affordable(search_macs / probe_rows, 10, 100)),
        distill_steps=steps,
        level_methods=level_methods,
        final_methods=final_methods,
        rough_levels=cheap and not channels,
        thrifty=thrifty,
        large=large,
        unmeasured_seconds=sum(map(refit_macs, unmeasured)) / (_REFIT_MACS_PER_SECOND * speed),
    )


def refit_macs(weight: Weight) -> float:
    """Of one step of ADMM."""
    return _inputs(weight) * max(weight.size, _inputs(weight) ** 2 / 8) if weight.layout.multiplies else 0


def _inputs(weight: Weight) -> int:
    return weight.shape[0] if weight.layout.transposed else weight.size // weight.shape[0]


def _rows_to_refit(weights: list[Weight]) -> int:
    """For the largest layers to see several vectors per input."""
    largest = max(weight.size for weight in weights)
    vectors = {_inputs(w): w.macs / w.size for w in weights if 2 * w.size >= largest and w.macs}
    return max((math.ceil(_VECTORS_PER_INPUT * inputs / each) for inputs, each in vectors.items()), default=0)


def _room_to_distil(weights: list[Weight], cost: Cost) -> bool:
    """It holds about four fp32 numbers per weight, which a model in half precision has no room for."""
    return 17 * sum(weight.size for weight in weights) <= 2.5 * cost.model_bytes + 5e8


def _choose(method: str, weight: Weight, work: float, cheaper: str) -> str:
    """Under `auto`, ADMM wherever one of its steps costs no more than `work`."""
    return method if method != "auto" else "admm" if refit_macs(weight) <= work else cheaper
