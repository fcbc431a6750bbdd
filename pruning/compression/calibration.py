"""What the kinds of compression share when they record a model on the calibration rows, and refit it."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from evoprune.pruning.data.mixing import mixed
from evoprune.pruning.models.outputs import ModelInput
from evoprune.pruning.models.precision import has_bfloat16
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.replica import Replica

TALLEST_FISHER = 1024  # With more outputs, their coupling costs more in each refit than it earns.


def calibration_inputs(
    replica: Replica, rows: int, batch_size: int, deadline: Deadline, shard: int = 0, shards: int = 1
) -> Iterator[ModelInput]:
    """The first rows in batches, of which one shard is taken. There is always one batch, however late it is."""
    examples = replica.workload.splits["calibration"]
    batches = examples.take(range(min(len(examples), rows))).batches(batch_size)
    for index in range(shard, len(batches), shards):
        replica.data.between_batches()
        x, share = batches[index].x.to(replica.worker.device), replica.workload.plan.mixed_share
        yield mixed(x, share, torch.Generator().manual_seed(index)) if share else x
        if deadline.passed():
            return


def keeps_bfloat16(replica: Replica) -> bool:
    """Whether a bfloat16 model is differentiated as it is. Widened, it would take twice the memory."""
    return replica.workload.plan.fisher_in_bfloat16 and has_bfloat16(replica.worker.device)


def conjugate_gradients(
    multiply: Callable[[Tensor], Tensor], start: Tensor, residual: Tensor, steps: int, axis: int | None = None
) -> Tensor:
    """Improve `start` as a solution of the linear system `multiply`. With `axis`, each vector along it is its own."""
    solution, direction, size = start, residual, residual.square().sum(axis, keepdim=True)
    for _ in range(steps):
        bent = multiply(direction)
        length = size / (direction * bent).sum(axis, keepdim=True).clamp(min=1e-30)
        solution, residual = solution + length * direction, residual - length * bent
        before, size = size, residual.square().sum(axis, keepdim=True)
        direction = residual + size / before.clamp(min=1e-30) * direction
    return solution
