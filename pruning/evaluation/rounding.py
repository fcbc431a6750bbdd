"""Whether a pruned model may be trained in bfloat16."""

import math

import torch

from pruning.evaluation.replica import Replica
from pruning.models.outputs import forward
from pruning.models.precision import has_bfloat16

_ROUNDING_SHARE = 0.01  # of the damage that training is to repair: what bfloat16 may add to the divergence


def bfloat16_will_do(replica: Replica, damage: float) -> bool:
    """`damage` is the pruned model's divergence from the dense one."""
    return has_bfloat16(replica.device) and _rounding(replica) < _ROUNDING_SHARE * damage


def _rounding(replica: Replica) -> float:
    """The divergence that bfloat16 alone causes in the dense model."""
    batch, task = replica.batches("probe")[0], replica.workload.task
    outputs = []
    for coarse in (False, True):
        with replica.own_random_state(), torch.autocast(replica.device.type, torch.bfloat16, coarse):
            replica.reset(replica.dense)
            try:
                outputs.append(forward(replica.dense, batch.x))
            except Exception:  # The model's own code may refuse the dtype in any way.
                return math.inf
    exact, rounded = outputs
    return float(task.divergence(rounded, task.reference(exact), batch.y).sum() / task.counts(batch.targets).sum())
