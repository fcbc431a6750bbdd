"""Training the student's parameters: all at once where the device has room for that, or else a block at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from evoprune.pruning.compression.base import Constraint
from evoprune.pruning.models.modes import differentiable
from evoprune.pruning.models.outputs import tensor_at
from evoprune.pruning.models.precision import is_half
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.memory import runs_within
from evoprune.pruning.runtime.plan import TRAINING_BYTES_PER_WEIGHT
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.teams import team_of
from evoprune.pruning.training.loop import Schedule, Step, TrainingRun, train

Block = dict[str, Tensor]  # parameters by name


@dataclass(frozen=True)
class Training:
    names: list[str]  # of the parameters
    schedule: Schedule
    steps: Iterator[Step]
    optimizer_for: Callable[[Block], torch.optim.Optimizer]
    constraints_for: Callable[[Block], list[Constraint]]
    bfloat16: bool  # whether the steps run under autocast
    clip_norm: float = 0.0


def train_student(replica: Replica, training: Training, deadline: Deadline) -> TrainingRun:
    """In place, and with the call's team if it has one.

    Blocks take turns from the first layers to the last, each with its share of the steps, on the whole model's loss
    (as in BAdam; Luo and others, 2024). Only the block whose turn it is has gradients, fp32 values and Adam's state.
    """
    student, worker = replica.student, replica.worker
    steps, cut_short = 0, False
    with team_of(worker) as team:
        student.is_training = True
        blocks = _blocks(replica, training.names, room_bytes=-team.largest(-student.training_bytes))
        whole = training.schedule
        schedule = Schedule(math.ceil(whole.steps / len(blocks)), whole.warm_up, whole.decay_from)
        for done, block in enumerate(blocks):

            def report(progress: float, done: int = done) -> None:
                worker.report_progress((done + progress) / len(blocks))

            with _trainable(replica, list(block.values()), training.bfloat16):
                team.require_same([schedule, *((name, each.shape, each.dtype) for name, each in block.items())])
                team.follow_leader(list(block.values()))
                run = train(
                    training.optimizer_for(block),
                    training.steps,
                    schedule,
                    training.constraints_for(block),
                    clip_norm=training.clip_norm,
                    deadline=deadline.share(1 / (len(blocks) - done)),
                    team=team,
                    on_progress=report,
                    on_shrinking=replica.note_smaller_batches,
                )
            steps, cut_short = steps + run.steps, cut_short or run.cut_short
        student.is_training = False
    return TrainingRun(min(steps, whole.steps), cut_short)


def _blocks(replica: Replica, names: list[str], room_bytes: float) -> list[Block]:
    model = replica.student.model
    sizes = {name: TRAINING_BYTES_PER_WEIGHT * each.numel() for name, each in model.named_parameters() if name in names}
    # As few as fit, and of about one size: each gets as many steps, and the largest sets the peak of memory.
    even_bytes = sum(sizes.values()) / max(len(runs_within(sizes, room_bytes)), 1) + max(sizes.values(), default=0)
    runs = runs_within(sizes, min(room_bytes, even_bytes))
    return [{name: tensor_at(model, name) for name in names if len(runs) == 1 or name in run} for run in runs]


@contextmanager
def _trainable(replica: Replica, parameters: list[Tensor], bfloat16: bool) -> Iterator[None]:
    """Under autocast, the matrices that are not trained can stay in half precision."""
    student, plan = replica.student, replica.workload.plan
    trained = {id(each) for each in parameters}
    frozen = [each for each in student.model.parameters() if each.dim() > 1 and id(each) not in trained]
    spared = list(filter(is_half, frozen)) if bfloat16 and plan.keeps_half_precision else []
    with (
        student.placement.differentiating(parameters, student.activation_bytes),
        differentiable(student.model, parameters, spared),
    ):
        yield
