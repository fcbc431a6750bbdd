"""The settings of one run of retraining. Defaults are relative to the weights and to the damage."""

import math
from dataclasses import dataclass, replace
from typing import Self

from evoprune.pruning.retraining.optimiser import Kind
from evoprune.pruning.runtime.workload import Workload
from evoprune.pruning.spec.job import JobSpec

_STEP_EPOCHS = 0.25  # of a round's, for a step of the ladder
_LARGEST_RATE, _RATE_PER_DAMAGE = 0.05, 0.2  # over the size of a tensor's kept weights
_SGD_SCALE = 0.6
_DECAY = 0.03  # times the relative rate. It drains weights that do little, so that removing them does little harm.
# Rate times steps. Training that can move the weights further than this does better than a refit at choosing them.
_REFIT_BELOW = 15


@dataclass(frozen=True)
class Training:
    round: int
    epochs: float
    batch_size: int
    optimizer: Kind
    learning_rate: float | None
    clip_norm: float
    labelled: bool
    damage: float  # the divergence that pruning alone would leave
    refits: bool  # whether it starts by pruning at once with a refit, or tightens the masks as it goes
    caution: float = 1.0  # multiplies the learning rate

    @classmethod
    def planned(cls, spec: JobSpec, workload: Workload, round_number: int, labelled: bool, damage: float) -> Self:
        batch_size = workload.effort.train_batch_size
        steps = spec.epochs * len(workload.splits["train"]) / batch_size
        refits = workload.effort.calibrates and steps * _relative_rate(damage) < _REFIT_BELOW
        refits |= not workload.structure.tightens
        clip_norm = 1.0 if spec.clip_norm is None else spec.clip_norm
        optimizer = spec.optimizer or "adamw"
        return cls(
            round_number, spec.epochs, batch_size, optimizer, spec.learning_rate, clip_norm, labelled, damage, refits
        )

    def gentler(self, times: int) -> Self:
        """For after training has done harm so many times."""
        return replace(self, refits=True, caution=0.2**times) if times else self

    def brief(self) -> Self:
        return replace(self, epochs=self.epochs * _STEP_EPOCHS, caution=self.caution / 2)

    def peak_rate(self, size: float) -> float:
        """For a tensor whose kept weights have this root mean square."""
        default = _relative_rate(self.damage) * (_SGD_SCALE if self.optimizer == "sgd" else size)
        return self.caution * (self.learning_rate or default)

    def decay(self, size: float) -> float:
        """The share of a weight that goes in a step at the peak rate."""
        relative = self.peak_rate(size) / (_SGD_SCALE if self.optimizer == "sgd" else size)
        return 0.0 if self.optimizer == "adam" else _DECAY * min(relative, _LARGEST_RATE)


def _relative_rate(damage: float) -> float:
    return min(_LARGEST_RATE, _RATE_PER_DAMAGE * math.sqrt(damage))
