"""The dense model's outputs for all of `train`. The devices record them once, for every round of retraining."""

from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file

from evoprune.pruning.models.outputs import Outputs, concatenated, moved
from evoprune.pruning.runtime.memory import tensor_bytes, write_tensors
from evoprune.pruning.runtime.placement import HOST
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.replica import Replica

_FILE = "teacher-outputs.safetensors"
_MOST_BYTES = 1 << 28
_PARTS = 16  # It is fixed, so that the batches do not depend on the number of devices.


def record_outputs(pool: Pool[Any], rows: int) -> None:
    """Only where each row's are small and of one shape."""
    ranges = [range(rows * part // _PARTS, rows * (part + 1) // _PARTS) for part in range(_PARTS)]
    parts = pool.run([partial(_outputs_for, each) for each in ranges if each])
    if all(parts) and _have_one_shape(parts):
        write_tensors({str(place): each for place, each in enumerate(concatenated(parts))}, pool.scratch / _FILE)


def recorded_outputs(replica: Replica) -> Outputs | None:
    """In the order of the rows."""
    path = replica.worker.scratch / _FILE
    tensors = load_file(path) if path.exists() else {}
    return tuple(tensors[str(place)] for place in range(len(tensors))) or None


@torch.no_grad()
def _outputs_for(rows: range, replica: Replica) -> Outputs:
    """Empty where they cannot be kept."""
    if None in replica.workload.divergence.axes.values():  # Such an output belongs to its whole batch.
        return ()
    examples = replica.workload.splits["train"]
    one = [output[0] for output in next(replica.teacher.outputs("probe"))]
    if examples.running or any(each.dim() > 1 for each in one) or tensor_bytes(one) * len(examples) > _MOST_BYTES:
        return ()
    replica.teacher.reset()
    batches = examples.take(list(rows)).batches(replica.workload.plan.batch_size).divided(replica.data.most_rows)
    forward = replica.teacher.forward_for("train")
    parts = [moved(forward(batch.x.to(replica.worker.device)), HOST) for batch in batches]
    return tuple(output[batches.order().argsort()] for output in concatenated(parts)) if _have_one_shape(parts) else ()


def _have_one_shape(parts: list[Outputs]) -> bool:
    return len({tuple(each.shape[1:] for each in part) for part in parts}) == 1
