"""Recovery: the long distillation of a narrowed model, from the dense model's outputs and hidden states.

It needs no labels, and shapes stay as they are.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.compression.base import Constraint, Recipe
from evoprune.pruning.compression.member import Member
from evoprune.pruning.compression.quantization.quantizer import Quantizer
from evoprune.pruning.data.examples import Batch
from evoprune.pruning.data.mixing import mixed
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.modes import unfused
from evoprune.pruning.models.outputs import ModelInput, Outputs, tensor_at
from evoprune.pruning.models.precision import in_bfloat16
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.training.hidden_states import States, kept_of_streams, state_loss, watched_modules, watching
from evoprune.pruning.training.loop import (
    FixedMasks,
    Schedule,
    Step,
    TrainingRun,
    adamw,
    tracking_statistics,
    typical_size,
)
from evoprune.pruning.training.student import Block, Training, train_student

_WARM_UP, _DECAY_FROM, _MOMENTUM = 0.06, 0.2, 0.9
_FULL_RATE_FROM_STEPS, _FULL_RATE_FROM_DAMAGE = 200, 0.05  # With less of either, the peak rate falls with its root.
_STATE_WEIGHT = 1.0
_ROUNDED_FROM = 0.6  # of the steps. By then gradual masks are final.
_READS_PER_COPY = 3  # of a batch in one round, before the dense model is asked about a newly mixed copy of it
_LEAST_STEPS, _LEAST_STEP_COST = 8, 0.1  # The second is a share of the dense model's: what does not shrink with widths.


@dataclass(frozen=True)
class Recovery:
    """The settings of one run."""

    steps: int
    damage: float  # the divergence that pruning alone leaves
    generation: int  # how many checkpoints lie between it and the dense model. It varies the order of the batches.
    kept: dict[tuple[int, int], Tensor]  # as `state_loss` takes it
    prunes_to: Recipe | None = None  # where it begins with more weights than that, and loses them as it trains

    @classmethod
    def planned(
        cls, member: Member, recipe: Recipe, tensors: State, work: float, damage: float, generation: int
    ) -> "Recovery":
        """`work` is over that of a normal round. It buys a narrow model more steps."""
        plan, compression, dense = member.workload.plan, member.compression, member.workload.dense.state
        affordable = plan.recovery_steps / (compression.macs_share(recipe) + _LEAST_STEP_COST)
        masks = [mask for each in compression.compressors for mask in each.kept_indices(dense, tensors).values()]
        kept = kept_of_streams(masks)
        return cls(max(round(work * min(affordable, plan.most_recovery_steps)), _LEAST_STEPS), damage, generation, kept)


def recover(
    member: Member, settings: Recovery, deadline: Deadline, bfloat16: bool, quantizer: Quantizer
) -> tuple[list[str], TrainingRun]:
    """Train the student in place. Also gives the names of the tensors that changed."""
    workload, model, plan = member.workload, member.student.model, member.workload.plan
    names = [*(weight.name for weight in member.compression.weights), *workload.vectors]
    names = [name for name in names if tensor_at(model, name).numel()]
    eased = min(settings.steps / _FULL_RATE_FROM_STEPS, 1) * min(settings.damage / _FULL_RATE_FROM_DAMAGE, 1)
    rate = plan.recovery_rate * math.sqrt(eased)
    sizes = {name: typical_size(each) for name in names if (each := tensor_at(model, name)).dim() > 1}
    # Biases and scales may be all zeros or all ones, so they move like the smallest weights.
    vector_size = min([*sizes.values(), 1.0])

    def optimizer_for(block: Block) -> torch.optim.Optimizer:
        groups: list[dict[str, object]] = [
            {"params": [each], "lr": rate * sizes.get(name, vector_size)} for name, each in block.items()
        ]
        return adamw(groups, list(block.values()), _MOMENTUM)

    def constraints_for(block: Block) -> list[Constraint]:
        return [*_masks(member, settings, block), *quantizer.constraints(block, start=_ROUNDED_FROM)]

    schedule, steps = Schedule(settings.steps, _WARM_UP, _DECAY_FROM), _steps(member, settings, bfloat16)
    training = Training(names, schedule, steps, optimizer_for, constraints_for, bfloat16)
    with tracking_statistics(model, workload.vectors, plan.gradient_batch_size) as buffers:
        run = train_student(member, training, deadline)
    names += [name for name in buffers if name in workload.dense.state]
    member.student.keep_buffers(names)
    return names, run


def _masks(member: Member, settings: Recovery, block: Block) -> list[Constraint]:
    if settings.prunes_to is None:
        return [FixedMasks(list(block.values()))]
    ((compressor, options),) = member.compression.split(settings.prunes_to.options)
    vectors = [each for name, each in block.items() if name in member.workload.vectors]
    return [compressor.gradual(member.sources.dense, options, block), FixedMasks(vectors)]


def _steps(member: Member, settings: Recovery, bfloat16: bool) -> Iterator[Step]:
    workload, student, device = member.workload, member.student, member.worker.device
    batches, forward = member.data.batches("calibration"), student.forward_for("calibration")
    paths = watched_modules(student.model)
    copies = math.ceil(settings.steps / (_READS_PER_COPY * len(batches)))

    def loss_on(key: tuple[int, int], whole: Batch, rows: slice) -> Tensor:
        batch = whole[rows]
        ask, room_bytes = partial(_ask_teacher, member, batch.x, paths, bfloat16), workload.plan.recovery_cache_bytes
        dense, dense_states = member.teacher.remembered((*key, rows.start, rows.stop, bfloat16), ask, room_bytes)
        with in_bfloat16(device, bfloat16), watching(student.model, paths) as states:
            outputs = forward(batch.x)
        loss = workload.divergence.loss(outputs, dense, batch.x, workload.task.mask(batch), workload.task.temperature)
        return loss + _STATE_WEIGHT * state_loss(states, dense_states, settings.kept)

    is_whole = student.carries_state("calibration")
    for epoch in count():
        random = np.random.default_rng([workload.seed, settings.generation, epoch])
        for index in random.permutation(len(batches)).tolist():
            member.data.between_batches()
            copy = (index + epoch) % copies
            batch = _copy_of_batch(member, index, copy)
            loss = partial(loss_on, (index, copy), batch)
            yield Step.whole(loss) if is_whole else Step(len(batch.x), loss)


def _copy_of_batch(member: Member, index: int, copy: int) -> Batch:
    batch, plan = member.data.batches("calibration")[index], member.workload.plan
    seed = int(np.random.default_rng([member.workload.seed, index, copy]).integers(2**62))
    share = plan.later_mixed_share if copy else plan.mixed_share
    return replace(batch, x=mixed(batch.x, share, torch.Generator().manual_seed(seed)))


@torch.no_grad()
def _ask_teacher(member: Member, x: ModelInput, paths: list[str], bfloat16: bool) -> tuple[Outputs, States]:
    teacher, worker = member.teacher, member.worker
    with (
        worker.fork_rng(),
        unfused(teacher.model),
        in_bfloat16(worker.device, bfloat16),
        watching(teacher.model, paths) as states,
    ):
        teacher.reset()
        outputs = teacher.forward_for("calibration")(x)
    return outputs, {path: state.bfloat16() for path, state in states.items()}
