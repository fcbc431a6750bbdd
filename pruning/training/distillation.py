"""The short distillation that ends a checkpoint: its kept weights move towards the dense model's outputs.

It needs no labels, and masks and shapes stay as they are.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from evoprune.pruning.compression.base import Constraint
from evoprune.pruning.compression.quantization.quantizer import Quantizer
from evoprune.pruning.data.examples import Batch
from evoprune.pruning.models.outputs import Outputs, forward_all
from evoprune.pruning.models.precision import has_bfloat16, in_bfloat16, is_half, widened
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.spec.errors import is_out_of_memory
from evoprune.pruning.training.loop import FixedMasks, Schedule, Step, TrainingRun, adamw, typical_size
from evoprune.pruning.training.student import Block, Training, train_student

# The peak learning rate, relative to a tensor's typical weight, grows with the root of the divergence to be repaired.
# Both numbers were tuned on the four small workloads of benchmarks/peers.
_RATE_PER_DAMAGE, _LARGEST_RATE = 0.08, 0.03
_WARM_UP = 0.1


def distill(
    replica: Replica,
    names: list[str],
    steps: int,
    damage: float,
    deadline: Deadline,
    bfloat16: bool,
    quantizer: Quantizer,
) -> TrainingRun:
    """Train those parameters of the student in place. `damage` is its divergence from the dense model."""
    plan = replica.workload.plan
    rate = plan.distill_rate_scale * min(_LARGEST_RATE, _RATE_PER_DAMAGE * math.sqrt(damage))

    def optimizer_for(block: Block) -> torch.optim.Optimizer:
        groups: list[dict[str, object]] = [{"params": [p], "lr": rate * typical_size(p)} for p in block.values()]
        return adamw(groups, list(block.values()), plan.distill_momentum)

    def constraints_for(block: Block) -> list[Constraint]:
        return [FixedMasks(list(block.values())), *quantizer.constraints(block, start=_WARM_UP)]

    schedule = Schedule(steps, _WARM_UP, decay_from=0.0)
    training = Training(names, schedule, _steps(replica, bfloat16), optimizer_for, constraints_for, bfloat16)
    return train_student(replica, training, deadline)


def _steps(replica: Replica, bfloat16: bool) -> Iterator[Step]:
    """On the calibration batches, round and round."""
    workload, teacher, forward = replica.workload, replica.teacher, replica.student.forward_for("calibration")
    temperature = min(workload.task.temperature, workload.plan.max_temperature)

    def loss(batch: Batch, dense: Outputs) -> Tensor:
        with in_bfloat16(replica.worker.device, bfloat16):
            outputs = forward(batch.x)
        return workload.divergence.loss(outputs, dense, batch.x, workload.task.mask(batch), temperature)

    def loss_on(index: int, batch: Batch, rows: slice) -> Tensor:
        ask = partial(teacher.answer, batch.x[rows], "calibration", index, bfloat16)
        key = "outputs", index, rows.start, rows.stop, bfloat16
        return loss(batch[rows], teacher.remembered(key, ask, workload.plan.teacher_cache_bytes))

    while True:
        in_order = teacher.cached_outputs("calibration", bfloat16) if teacher.carries_state("calibration") else None
        for index, batch in enumerate(replica.data.batches("calibration")):
            replica.data.between_batches()
            if in_order is None:
                yield Step(len(batch.x), partial(loss_on, index, batch))
            else:
                yield Step(1, partial(lambda batch, dense, _: loss(batch, dense), batch, next(in_order)))


def trains_in_bfloat16(replica: Replica, damage: float) -> bool:
    """Whether the hardware has it, and the dense model's rounding in it is small beside the damage to be repaired."""
    device, workload, teacher = replica.worker.device, replica.workload, replica.teacher
    if not has_bfloat16(device):
        return False
    if device.type == "cuda" and any(isinstance(each, nn.RNNBase) for each in teacher.model.modules()):
        return False  # cuDNN may autocast those to float16, in which small gradients vanish.
    is_stored_in_half = any(map(is_half, teacher.model.parameters()))
    if is_stored_in_half and workload.plan.keeps_half_precision:  # The trial would need it in fp32.
        return True
    batch, divergence = replica.data.batches("probe")[0], workload.divergence

    def outputs(in_fp32: bool, bfloat16: bool) -> Outputs:
        with replica.worker.fork_rng():
            teacher.reset()
            with widened(teacher.model) if in_fp32 else nullcontext(), in_bfloat16(device, bfloat16):
                return forward_all(teacher.model, batch.x, divergence.axes)

    def rounding(in_fp32: bool) -> float:
        rounded = outputs(in_fp32, bfloat16=True)
        main = divergence.main.per_row(rounded[0], exact[0], workload.task.mask(batch))
        further = [each.mean() for each in divergence.further_errors(rounded, exact, batch.x)]
        return float(main.sum() / workload.task.counts(batch).sum() + divergence.weighted(further))

    # A model that is stored in half precision learns widened to fp32, and teaches as it is.
    ways = (True, False) if is_stored_in_half else (True,)
    try:
        with torch.no_grad():
            exact = divergence.target(outputs(in_fp32=True, bfloat16=False))
            return all(rounding(in_fp32) < workload.plan.bfloat16_tolerance * damage for in_fp32 in ways)
    except Exception as error:  # The model's own code may refuse a dtype in any way.
        if is_out_of_memory(error):
            raise
        return False
