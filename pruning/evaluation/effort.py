"""How much work each stage gets. It follows from the model's cost and never from a clock, so that runs repeat."""

from dataclasses import dataclass

from pruning.methods import FALLBACK
from pruning.models.weights import Weight
from pruning.spec.job import JobSpec

_GPU_SPEED = 100  # against one core; cautious
_TARGETS_PER_STEP = 512
_LEAST_USEFUL_STEPS = 20
_TARGETS_PER_TRAINING_STEP = 640
_TRAINING_STEPS = 500  # Batches shrink so that a round has this many.


@dataclass(frozen=True)
class Effort:
    batch_size: int
    gradient_batch_size: int
    train_batch_size: int
    calibration_rows: int
    probe_rows: int
    generations: int
    distill_steps: int
    level_methods: dict[str, str]  # by weight, for the search
    final_methods: dict[str, str]  # by weight, for the rungs

    @property
    def calibrates(self) -> bool:
        return set(self.final_methods.values()) != {"magnitude"}


def plan_effort(
    spec: JobSpec, weights: list[Weight], macs: float, positions: int, train_rows: int, gpu: bool
) -> Effort:
    """`macs` and `positions` (predicted tokens, or 1) are those of one example."""
    speed = _GPU_SPEED if gpu else 1
    macs = max(macs, sum(weight.size for weight in weights) / 8)

    def affordable(work: float, least: int, most: int) -> int:
        return max(least, min(most, int(work * speed / macs)))

    method = "magnitude" if spec.method == "auto" and spec.search == "classic" else spec.method
    gradient_batch_size = max(4, min(64, _TARGETS_PER_STEP // positions, affordable(4e9, 4, 64)))
    steps = affordable(5e10 / gradient_batch_size, 0, 120)
    if method != "auto" or steps < _LEAST_USEFUL_STEPS:
        steps = 0
    probe_rows = affordable(3e9, max(16, 128 // positions), 2048)
    train_batch_size = min(_TARGETS_PER_TRAINING_STEP // positions, affordable(2e10, 4, 128))
    train_batch_size = max(4, min(train_batch_size, max(16, int(spec.epochs * train_rows / _TRAINING_STEPS))))
    return Effort(
        batch_size=affordable(6e8, 4, 256),
        gradient_batch_size=gradient_batch_size,
        train_batch_size=spec.train_batch_size or train_batch_size,
        calibration_rows=affordable(6e10, max(128, 1024 // positions), 8192),
        probe_rows=probe_rows,
        generations=min(30 + 10 * len(weights), affordable(3e11 / probe_rows, 10, 100)),
        distill_steps=steps if spec.distill_steps is None else spec.distill_steps,
        level_methods={w.name: _choose(method, w, 3e9 * speed, FALLBACK) for w in weights},
        final_methods={w.name: _choose(method, w, 2e10 * speed, "sparsegpt") for w in weights},
    )


def _choose(method: str, weight: Weight, work: float, cheaper: str) -> str:
    """Under `auto`, ADMM wherever one of its steps costs no more than `work`."""
    if method != "auto":
        return method
    inputs = weight.shape[0] if weight.layout.transposed else weight.size // weight.shape[0]
    return "admm" if not weight.layout.multiplies or inputs * max(weight.size, inputs**2 / 8) <= work else cheaper
