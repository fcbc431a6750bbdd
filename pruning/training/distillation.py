"""The short distillation that ends a checkpoint: its kept weights move towards the dense model's outputs.

It needs no labels, and masks and shapes stay as they are.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from evoprune.pruning.compression.quantization.quantizer import Quantizer
from evoprune.pruning.models.outputs import Outputs, differentiable, forward_all, tensor_at
from evoprune.pruning.models.precision import has_bfloat16, in_bfloat16, is_half, widened
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.training.loop import FixedMasks, Schedule, TrainingRun, adamw, train, typical_size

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
    plan, model = replica.workload.plan, replica.student.model
    parameters = [tensor_at(model, name) for name in names]
    rate = plan.distill_rate_scale * min(_LARGEST_RATE, _RATE_PER_DAMAGE * math.sqrt(damage))
    with differentiable(model, parameters):
        groups: list[dict[str, object]] = [{"params": [each], "lr": rate * typical_size(each)} for each in parameters]
        optimizer = adamw(groups, parameters, plan.distill_momentum)
        schedule = Schedule(steps, _WARM_UP, decay_from=0.0)
        constraints = [FixedMasks(parameters), *quantizer.constraints(start=_WARM_UP)]
        return train(optimizer, _losses(replica, bfloat16), schedule, constraints, deadline=deadline)


def _losses(replica: Replica, bfloat16: bool) -> Iterator[Tensor]:
    """On the calibration batches, round and round."""
    workload, forward = replica.workload, replica.student.forward_for("calibration")
    temperature = min(workload.task.temperature, workload.plan.max_temperature)
    while True:
        teacher_outputs = replica.teacher.cached_outputs("calibration", bfloat16)
        for batch, dense in zip(replica.data.batches("calibration"), teacher_outputs, strict=True):
            replica.data.between_batches()
            with in_bfloat16(replica.worker.device, bfloat16):
                outputs = forward(batch.x)
            yield workload.divergence.loss(outputs, dense, batch.x, workload.task.mask(batch), temperature)


def trains_in_bfloat16(replica: Replica, damage: float) -> bool:
    """Whether the hardware has it, and the dense model's rounding in it is small beside the damage to be repaired."""
    device, workload, teacher = replica.worker.device, replica.workload, replica.teacher
    if not has_bfloat16(device):
        return False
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
    ways = (True, False) if any(map(is_half, teacher.model.parameters())) else (True,)
    try:
        with torch.no_grad():
            exact = divergence.target(outputs(in_fp32=True, bfloat16=False))
            return all(rounding(in_fp32) < workload.plan.bfloat16_tolerance * damage for in_fp32 in ways)
    except Exception:  # The model's own code may refuse a dtype in any way.
        return False
