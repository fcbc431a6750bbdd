"""Retraining on the user's training data: distillation from the dense model, with a share of the labels' loss."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from evoprune.pruning.compression.base import Constraint, Recipe, Source
from evoprune.pruning.compression.composition import Compression
from evoprune.pruning.compression.member import Member
from evoprune.pruning.compression.quantization.quantizer import Quantizer
from evoprune.pruning.data.examples import Batch, Rows
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.outputs import moved, tensor_at
from evoprune.pruning.models.precision import in_bfloat16
from evoprune.pruning.models.weights import NORMS, Weight, matches
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.workload import Workload
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.training.distillation import trains_in_bfloat16
from evoprune.pruning.training.loop import FixedMasks, Schedule, Step, adamw, tracking_statistics, typical_size
from evoprune.pruning.training.student import Block, Training, train_student
from evoprune.pruning.training.teacher_outputs import recorded_outputs

# These were tuned on the workloads of benchmarks/retraining.py.
_LABEL_SHARE = 0.3
_RATE_PER_DAMAGE, _LARGEST_RATE = 0.2, 0.05  # relative to a tensor's typical weight
_SGD_SCALE, _MOMENTUM = 0.6, 0.9
_DECAY = 0.03  # times the relative rate. It drains weights that do little, so that removing them does little harm.
_WARM_UP, _DECAY_FROM = 0.05, 0.4
_REFIT_BELOW = 15  # Rate times steps. Training that can move weights further chooses them better than a refit does.

_IDLE_FROM, _IDLE_HALVINGS = 0.6, 4


@dataclass(frozen=True)
class Retraining:
    """The settings of one run."""

    round: int
    epochs: float
    batch_size: int
    optimizer: str
    learning_rate: float | None
    clip_norm: float
    uses_labels: bool
    damage: float  # the divergence that pruning alone would leave
    refits: bool  # whether it prunes at once with a refit, or gradually as it trains
    rate_scale: float = 1.0

    @classmethod
    def planned(
        cls, spec: JobSpec, workload: Workload, compression: Compression, number: int, uses_labels: bool, damage: float
    ) -> Self:
        batch_size = workload.plan.train_batch_size
        reach = _relative_rate(damage) * spec.epochs * len(workload.splits["train"]) / batch_size
        return cls(
            round=number,
            epochs=spec.epochs,
            batch_size=batch_size,
            optimizer=spec.optimizer or "adamw",
            learning_rate=spec.learning_rate,
            clip_norm=1.0 if spec.clip_norm is None else spec.clip_norm,
            uses_labels=uses_labels,
            damage=damage,
            refits=not compression.prunes_gradually or (workload.plan.calibrates and reach < _REFIT_BELOW),
        )

    def gentler(self, times: int) -> Self:
        """For after training has diverged so many times."""
        return replace(self, refits=True, rate_scale=0.2**times) if times else self

    def brief(self) -> Self:
        """For a small step onward from a round's checkpoint."""
        return replace(self, epochs=self.epochs / 4, rate_scale=self.rate_scale / 2)

    def parameter_group(self, parameter: Tensor, size: float, decays: bool) -> dict[str, object]:
        """`size` is the typical weight that the learning rate is relative to."""
        unit = _SGD_SCALE if self.optimizer == "sgd" else size
        rate = self.rate_scale * (self.learning_rate or _relative_rate(self.damage) * unit)
        decay_per_step = _DECAY * min(rate / unit, _LARGEST_RATE) if decays and self.optimizer != "adam" else 0.0
        if self.optimizer == "sgd":  # There momentum multiplies the decay.
            decay_per_step *= 1 - _MOMENTUM
        return {"params": [parameter], "lr": rate, "weight_decay": decay_per_step / rate if rate else 0.0}


def _relative_rate(damage: float) -> float:
    return min(_LARGEST_RATE, _RATE_PER_DAMAGE * math.sqrt(damage))


def trained_vectors(model: nn.Module, dense: DenseModel, weights: list[Weight], exclude: list[str]) -> list[str]:
    """The biases of pruned layers and the parameters of normalisations, unless `exclude` matches them."""
    pruned = {name.rpartition(".")[0] for weight in weights for name in weight.names}
    modules, parameters = dict(model.named_modules(remove_duplicate=False)), dict(model.named_parameters())
    vectors = []
    for names in dense.tied:
        path = names[0].rpartition(".")[0]
        if names[0] not in parameters or names[0] in dense.overlapping or matches(names, exclude):
            continue
        vector = parameters[names[0]]
        belongs = path in pruned or isinstance(modules[path], (_BatchNorm, *NORMS))
        if belongs and vector.dim() == 1 and vector.is_floating_point():
            vectors.append(names[0])
    return vectors


def retrain(
    member: Member, source: Source, recipe: Recipe, settings: Retraining, deadline: Deadline, quantizer: Quantizer
) -> tuple[list[str], float, bool]:
    """Train the student in place. Unless `settings.refits`, it is pruned to the recipe on the way.

    Returns the names of the tensors that changed, the epochs done, and whether the deadline had a say.
    """
    workload, model, compression = member.workload, member.student.model, member.compression
    names = [*(weight.name for weight in compression.weights), *workload.vectors]
    sizes = {weight.name: typical_size(tensor_at(model, weight.name)) or 1.0 for weight in compression.weights}
    examples = workload.splits["train"]
    steps_per_epoch = len(examples.collator.epoch(examples, settings.batch_size, torch.Generator()))
    schedule = Schedule(max(1, round(settings.epochs * steps_per_epoch)), _WARM_UP, _DECAY_FROM)
    # The input's zeros stay zeros, but a bias that an earlier round cleared may be needed again.
    zeros_from = model if compression.changes_shapes else member.teacher.model
    idle = _IdleEntries([tensor_at(model, name) for name in workload.vectors])

    def constraints_for(block: Block) -> list[Constraint]:
        vectors = [name for name in block if name not in sizes]
        constraints = [FixedMasks([block[n] for n in vectors], [tensor_at(zeros_from, n) for n in vectors]), idle]
        if compression.prunes_gradually:
            ((compressor, options),) = compression.split(recipe.options)
            constraints.append(compressor.gradual(source, options, block))
        else:
            constraints.append(FixedMasks([each for name, each in block.items() if name in sizes]))
        return [*constraints, *quantizer.constraints(block, start=_IDLE_FROM)]

    bfloat16 = trains_in_bfloat16(member, settings.damage)
    steps, optimizer_for = _steps(member, settings, bfloat16), partial(_optimizer, settings, sizes)
    training = Training(names, schedule, steps, optimizer_for, constraints_for, bfloat16, settings.clip_norm)
    with tracking_statistics(model, workload.vectors, settings.batch_size) as buffers:
        run = train_student(member, training, deadline)
    names += [name for name in buffers if name in workload.dense.state]
    member.student.keep_buffers(names)  # Any other would not be in the checkpoint's file.
    if not compression.changes_shapes:
        idle.clear(member)
    return names, settings.epochs if run.steps == schedule.steps else run.steps / steps_per_epoch, run.cut_short


def _optimizer(settings: Retraining, sizes: dict[str, float], block: Block) -> torch.optim.Optimizer:
    """`sizes` has each weight's typical value. Vectors move like the smallest."""
    least = min(sizes.values())
    groups = [settings.parameter_group(each, sizes.get(n, least), decays=n in sizes) for n, each in block.items()]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=_MOMENTUM)
    return adamw(groups, list(block.values()), _MOMENTUM)


def _steps(replica: Replica, settings: Retraining, bfloat16: bool) -> Iterator[Step]:
    """On shuffled epochs without end. Their order follows from the seed and the round alone."""
    workload, device = replica.workload, replica.worker.device
    task, examples = workload.task, workload.splits["train"]
    replica.teacher.reset()
    known = recorded_outputs(replica)

    def loss_on(whole: Batch, numbers: Rows, rows: slice) -> Tensor:
        batch = whole[rows].to(device)
        with in_bfloat16(device, bfloat16):
            with torch.no_grad():
                dense = teacher(batch.x) if known is None else moved(tuple(e[numbers][rows] for e in known), device)
            outputs = student(batch.x)
        loss = workload.divergence.loss(outputs, dense, batch.x, task.mask(batch), task.temperature)
        if settings.uses_labels:
            loss = (1 - _LABEL_SHARE) * loss + _LABEL_SHARE * task.label_loss(outputs[0], batch.targets)
        return loss

    is_whole = replica.student.carries_state("train")
    for epoch in count():
        seed = int(np.random.default_rng([workload.seed, settings.round, epoch]).integers(2**62))
        student, teacher = replica.student.forward_for("train"), replica.teacher.forward_for("train")
        for numbers in examples.collator.epoch(examples, settings.batch_size, torch.Generator().manual_seed(seed)):
            replica.data.between_batches()
            batch = examples.collator.batch(examples, numbers)
            loss = partial(loss_on, batch, numbers)
            yield Step.whole(loss) if is_whole else Step(len(batch.x), loss)


class _IdleEntries(Constraint):
    """Finds the biases of units that pruning has left with no way to the output. At 300x they are much of the file."""

    def __init__(self, vectors: list[Tensor]) -> None:
        self._vectors = vectors
        self._reached = [torch.zeros_like(vector, dtype=torch.bool) for vector in vectors]

    def after_step(self, progress: float) -> None:
        for vector, reached in zip(self._vectors, self._reached, strict=True):
            if progress > _IDLE_FROM and vector.grad is not None:  # By then the masks are final.
                reached |= vector.grad != 0

    def clear(self, replica: Replica) -> None:
        """Zero the entries that no gradient reached, if that changes no output on the probe by as much as a bit.

        A ReLU that its bias keeps shut gets no gradient either, hence the test.
        """

        def output_sums() -> list[float]:
            return [float(each.double().sum()) for outputs in replica.student.outputs("probe") for each in outputs]

        def clear(vector: Tensor, indices: Tensor, halvings: int) -> None:
            values = vector[indices]
            vector[indices] = 0
            if output_sums() != before:
                vector[indices] = values
                for half in indices.chunk(2) if halvings and len(indices) > 1 else ():
                    clear(vector, half, halvings - 1)

        before = output_sums()
        for vector, reached in zip(self._vectors, self._reached, strict=True):
            idle = (~reached & (vector != 0)).nonzero().flatten()
            if len(idle):
                clear(vector, idle[vector[idle].argsort(stable=True)], _IDLE_HALVINGS)  # The shut ones lie together.
