"""Whether a pruned model may be trained in bfloat16."""

from contextlib import nullcontext

from torch import Tensor

from evoprune.pruning.models.outputs import forward_in_parts
from evoprune.pruning.models.precision import has_bfloat16, in_bfloat16, is_half, widened
from evoprune.pruning.runtime.replica import Replica

# Of the damage that training is to repair: what bfloat16 may add to the divergence. In a hurry, it may add more.
_ROUNDING_SHARE, _HURRIED_SHARE = 0.01, 0.5


def bfloat16_will_do(replica: Replica, damage: float, hurry: bool = False) -> bool:
    """`damage` is the pruned model's divergence from the dense one."""
    if not has_bfloat16(replica.device):
        return False
    dense, batch, task = replica.dense, replica.batches("probe")[0], replica.workload.task
    most = (_HURRIED_SHARE if hurry else _ROUNDING_SHARE) * damage * float(task.counts(batch.targets).sum())

    def outputs(wide: bool, coarse: bool) -> Tensor:
        with replica.own_random_state():
            replica.reset(dense)
            with widened(dense) if wide else nullcontext(), in_bfloat16(replica.device, coarse):
                return forward_in_parts(dense, batch.x, replica.notes)

    # A model in half precision learns widened, and teaches as it is.
    ways = (True, False) if any(map(is_half, dense.parameters())) else (True,)
    try:
        exact = task.reference(outputs(wide=True, coarse=False))
        return all(float(task.divergence(outputs(wide, coarse=True), exact, batch.y).sum()) < most for wide in ways)
    except Exception:  # The model's own code may refuse a dtype in any way.
        return False
